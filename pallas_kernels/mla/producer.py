"""The warpgroup that brings blocks of rows to Hopper's tensor cores, thread by thread.

The copy engine cannot follow a list. Rows of the operands' dtype are copied asynchronously, and codes are decoded in
registers. A row that is not used arrives as zeros: it may hold NaN, which a weight of 0 would not remove.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.formats import FP8
from ...interop.plans.latent import E2M1, HOPPER_KEYS, RUN, Piece, widen_e4m3
from ..matmul.decoding import small_floats
from ..targets import mosaic_rows
from ..targets.base import LIST, Ref, Scalar, iota
from ..targets.mosaic import MosaicProgram
from ..targets.mosaic_threads import Place, instruction, load_words, store_shared
from ..targets.sources import Source
from .problem import Problem

STAGES = 2
_THREADS = LIST[1]
# A swizzled buffer is made of atoms of 8 rows by 64 columns. A thread moves 16 bytes at a time.
_ATOM_BYTES, _ATOM_COLUMNS, _MOVE_BYTES = 1024, 64, 16
_LINE_BYTES, _RUNS = 128, _ATOM_COLUMNS // RUN
_PAIR_OF_ONES = 0x3F803F80


class Row(NamedTuple):
    """Each thread's row of a block. One that is not `used` stands at the cache's first."""

    used: Array
    page: Array
    row: Array | int


class Ring(NamedTuple):
    """The slots that a program's blocks take in turn, one for each step."""

    rows: Ref
    biases: Ref | None  # for each key of a list: 0, or -inf if it is not used
    arrived: Ref
    released: Ref

    def await_slot(self, step: Array) -> None:
        """Wait until both consumers are done with what a step's slot held."""
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(self.released.at[slot_of(step)]))

    def deliver(self, p: MosaicProgram, step: Array, offsets: list[Array], rows: list[Row], speaks: Array) -> None:
        """Tell the leader of a block. One thread `speaks` for each row."""
        if self.biases is not None:
            for offset, row in zip(offsets, rows, strict=True):
                bias = jnp.where(row.used, jnp.float32(0), -jnp.inf)
                store_shared(p, self.biases, slot_of(step) * HOPPER_KEYS + offset, bias, speaks)
        plgpu.barrier_arrive(self.arrived.at[slot_of(step)])


def slot_of(step: Scalar) -> Array:
    """Where a step's block lies in the ring."""
    return jnp.int32(step) & (STAGES - 1)


def produce(problem: Problem, sources: list[Source], ring: Ring) -> None:
    """Bring the blocks of each source."""
    p, step = MosaicProgram((), LIST), jnp.int32(0)
    for source in sources:
        (_copy_blocks if problem.stored == problem.operands else _decode_blocks)(p, problem, source, ring, step)
        step += source.end - source.begin
    mosaic_rows.finish_copies()


def _copy_blocks(p: MosaicProgram, problem: Problem, source: Source, ring: Ring, first_step: Array) -> None:
    """Eight threads share a row, so that together they ask for whole lines."""
    lane, offsets = _threads_by_row(8)
    atoms = range(problem.head_size // _ATOM_COLUMNS)
    code = " ".join(f"cp.async.cg.shared.global [$0+{_ATOM_BYTES * i}], [$1+{_LINE_BYTES * i}], 16, $2;" for i in atoms)
    address_of = _addresses(ring.rows)

    @pl.loop(source.begin, source.end)
    def _(block: Array) -> None:
        step, keys = first_step + block - source.begin, [block * HOPPER_KEYS + offset for offset in offsets]
        rows = [_row_of(source, key, source.look_up(p, key)) for key in keys]
        ring.await_slot(step)
        for offset, (used, page, row) in zip(offsets, rows, strict=True):
            far = Place(source.cache.ref, (page, row * problem.head_size + 8 * lane))
            instruction(p, code, [address_of(step, offset, lane), far, used.astype(jnp.int32) * _MOVE_BYTES])
        mosaic_rows.arrive_after_copies(ring.arrived, slot_of(step))
        ring.deliver(p, step, offsets, rows, lane == 0)


def _decode_blocks(p: MosaicProgram, problem: Problem, source: Source, ring: Ring, first_step: Array) -> None:
    """A whole block of codes waits in registers for its slot, which makes a third stage.

    A thread has a run of each piece. With four threads to a row, their stores to shared memory meet in no bank.
    """
    run, offsets = _threads_by_row(_RUNS)
    address_of = _addresses(ring.rows)

    def look_up(block: Array) -> list[Array]:
        return [source.look_up(p, block * HOPPER_KEYS + offset) for offset in offsets]

    def rows_of(block: Array, entries: list[Array]) -> list[Row]:
        return [_row_of(source, block * HOPPER_KEYS + offsets[i], entry) for i, entry in enumerate(entries)]

    def decode(block: Array, entries: list[Array]) -> list[Array]:
        step, following, rows = first_step + block - source.begin, look_up(block + 1), rows_of(block, entries)
        fetched = [list(_fetch(p, problem, source, row, run)) for row in rows]
        ring.await_slot(step)
        for row in rows_of(block + 1, following):
            _prefetch(p, source, row, run)
        for offset, row, pieces in zip(offsets, rows, fetched, strict=True):
            addresses = [address_of(step, offset, 2 * run + half) for half in range(2)]
            for piece, (words, scale) in zip(problem.pieces, pieces, strict=True):
                factor = _factor(problem, scale, row.used)
                instruction(p, _decoder(problem, piece), [*addresses, factor, *words], in_order=True)
        mosaic_rows.order_after_copies()
        ring.deliver(p, step, offsets, rows, run == 0)
        return following

    lax.fori_loop(source.begin, source.end, decode, look_up(source.begin))


def _threads_by_row(threads: int) -> tuple[Array, list[Array]]:
    """Each thread's place among those of a row, and its rows."""
    thread = iota(LIST, 1)
    first = thread >> threads.bit_length() - 1
    return thread & (threads - 1), [first + later for later in range(0, HOPPER_KEYS, _THREADS // threads)]


def _row_of(source: Source, key: Array, entry: Array) -> Row:
    used = source.is_used(key, entry)
    return Row(used, *source.place(key, jnp.where(used, entry, 0)))


def _addresses(ring: Ref) -> Callable[[Array, Array, Array], Array]:
    """From a step, a row and one of its first eight 16 bytes, to their address in shared memory."""
    base, (_, keys, width) = mosaic_rows.address_of(ring), ring.shape

    def address_of(step: Array, row: Array, part: Array) -> Array:
        within = (row >> 3) * (16 * width) + (row & 7) * _LINE_BYTES + (part ^ row & 7) * _MOVE_BYTES
        return base + slot_of(step) * (2 * keys * width) + within

    return address_of


def _prefetch(p: MosaicProgram, source: Source, row: Row, run: Array) -> None:
    """Call a row of the next block into L2, a line at a time. L1 has no room to wait for a whole block."""
    size = source.strips[0].stride
    for first in range(0, size, _RUNS * _LINE_BYTES):
        byte = row.row * size + jnp.minimum(first + run * _LINE_BYTES, size - 1)
        instruction(p, "prefetch.global.L2 [$0];", [Place(source.cache.ref, (row.page, byte))])


def _fetch(
    p: MosaicProgram, problem: Problem, source: Source, row: Row, run: Array
) -> Iterator[tuple[list[Array], Array | None]]:
    """For each piece, the words of a thread's run, and the bits of its scale."""
    record, cache, scales = problem.record, source.cache.ref, dict[int, Array]()
    for piece in problem.pieces:
        size = RUN // 2 if piece.stored == E2M1 else RUN * jnp.dtype(piece.stored).itemsize
        codes = Place(cache, (row.page, row.row * piece.stride + run * size))
        if piece.stored == E2M1:
            words = instruction(p, f"ld.global.v2.b32 {{$0, $1}}, [$2+{piece.start}];", [codes], [jnp.int32] * 2)
        else:
            words = [
                word for first in range(0, size, _MOVE_BYTES) for word in load_words(p, codes, piece.start + first)
            ]
        if record is None or not piece.scaled:
            yield words, None
            continue
        field, first = record.scales, piece.first // record.group
        if first not in scales:
            group = first if record.group >= piece.width else first + (run >> (record.group // RUN).bit_length() - 1)
            byte = field.offset(row.row, source.page_size) + field.itemsize * record.scale_place(group)
            load = f"ld.global.u{8 * field.itemsize} $0, [$1];"
            [scales[first]] = instruction(p, load, [Place(cache, (row.page, byte))], [jnp.int32])
        yield words, scales[first]


def _factor(problem: Problem, scale: Array | None, used: Array) -> Array:
    """The bits of what a run is multiplied by: a pair of bfloat16, or a float32 that would not fit one.

    For a row that is not used, it is 0. That clears any code, since none is decoded as NaN.
    """
    bits: Array | int = _PAIR_OF_ONES
    if scale is not None and problem.record is not None:
        bits, dtype = scale, problem.record.scales.dtype
        if dtype != "float32":
            bits = scale << 23 if dtype == "uint8" else lax.bitcast_convert_type(small_floats(scale, 8), jnp.int32)
        if problem.record.rounds_up:
            half = lax.shift_right_logical(bits + 0x8000, jnp.full_like(bits, 16))
            bits = half << 16 | half
    return used.astype(jnp.int32) * bits


def _decoder(problem: Problem, piece: Piece) -> str:
    """PTX that stores a run as bfloat16 at the addresses $0 and $1, given its factor in $2 and its words from $3."""
    if piece.stored == FP8:
        steps = [widen_e4m3(f"pair{2 * i}", f"pair{2 * i + 1}", f"${3 + i}") for i in range(4)]
    elif piece.stored == E2M1:
        steps = [_widen_e2m1(f"pair{i}", f"${3 + i // 4}", i % 4) for i in range(8)]
    else:  # NaN's bits must go too, which a product would keep.
        steps = [f"setp.ne.b32 used, $2, 0; selp.b32 pair{i}, ${3 + i}, 0, used;" for i in range(8)]
    if piece.scaled and problem.record is not None and not problem.record.rounds_up:
        steps += [_times_float32(f"pair{i}", "$2") for i in range(8)]
    elif piece.stored in (FP8, E2M1):
        steps += [f"mul.rn.bf16x2 pair{i}, pair{i}, $2;" for i in range(8)]
    for half in range(2):
        pairs = ", ".join(f"pair{4 * half + i}" for i in range(4))
        steps += [f"st.shared.v4.b32 [${half}+{piece.first // _ATOM_COLUMNS * _ATOM_BYTES}], {{{pairs}}};"]
    return f"{{ .reg .b32 pair<8>; .reg .pred used; {' '.join(steps)} }}"


def _widen_e2m1(pair: str, word: str, byte: int) -> str:
    """As `widen_e4m3` does, for the two codes of one byte."""
    return f"""{{ .reg .b32 both, bits;
        bfe.u32 both, {word}, {8 * byte}, 8; mul.lo.u32 both, both, 0x1001;
        shl.b32 bits, both, 6; and.b32 bits, bits, 0x01C001C0;
        shl.b32 both, both, 12; and.b32 both, both, 0x80008000; or.b32 bits, bits, both;
        mov.b32 both, 0x7E807E80; mul.rn.bf16x2 {pair}, bits, both; }}"""


def _times_float32(pair: str, factor: str) -> str:
    return f"""{{ .reg .b32 low, high;
        shl.b32 low, {pair}, 16; and.b32 high, {pair}, 0xFFFF0000;
        mul.f32 low, low, {factor}; mul.f32 high, high, {factor}; cvt.rn.bf16x2.f32 {pair}, high, low; }}"""
