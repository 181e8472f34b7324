"""Listed rows on their way to and from Hopper's tensor cores. The copy engine cannot follow a list, so threads do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax._src.pallas.mosaic_gpu import core as mosaic_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from . import mosaic_memory
from .base import Listed, Ref, Scalar, iota
from .gpu import View
from .mosaic import MosaicProgram, swizzled

# What a thread moves at once, and a row of the swizzle.
_RUN_BYTES, _SWIZZLE_BYTES = 16, 128
_QUAD = 4


def row_copier(source: View, rows: Listed, depth: int) -> Callable[[Array, Ref, Ref, Array], None]:
    """Look up 8- or 16-bit rows once, and return `copy(first column, ring, barriers, slot)`.

    That starts copying `depth` columns of each into a slot of a `swizzled` ring. The warpgroup arrives at the slot's
    barrier when they have landed. A row that the list does not name keeps its old contents.
    """
    shape = (rows.count, depth)
    itemsize = source.dtype.itemsize
    copier = MosaicProgram((), (rows.count, _SWIZZLE_BYTES // itemsize), _RUN_BYTES // itemsize)
    access, layout = copier.listed(source.at[:, :depth], rows, shape), copier.layout
    swizzled_offset = _swizzled_offsets(shape, itemsize)
    where, where_types = mosaic_memory.operands_of(access, layout)
    scalar = plgpu.Layout.WG_SPLAT(())

    def copy(first_column: Array, ring: Ref, barriers: Ref, slot: Array) -> None:
        ring_type = plgpu.RefType(swizzled(ring.shape, ring.dtype).transforms)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types, scalar, ring_type, layout, scalar))
        def start(_: Any, far: ir.Value, where: Any, far_shift: Any, near: ir.Value, nears: Any, shift: Any) -> None:
            far_shift = arith.extui(ir.IntegerType.get_signless(64), far_shift.registers.item())
            for place in np.ndindex(nears.registers.shape):
                [(offset, valid, _)] = mosaic_memory.runs_of(access, nears.layout, far, where, place)
                origin = mosaic_memory.pointer_to(far, arith.addi(offset, far_shift))
                near_offset = arith.addi(mosaic_memory.element_of(nears, place, 0), shift.registers.item())
                llvm.inline_asm(
                    ir.Type.parse("!llvm.void"),
                    [valid, mosaic_memory.pointer_to(near, near_offset), _as_global(origin)],
                    "@$0 cp.async.cg.shared.global [$1], [$2], 16;",
                    "b,r,l",
                    has_side_effects=True,
                )

        start(access.ref, where, first_column, ring, swizzled_offset, slot * (rows.count * depth))
        arrive_after_copies(barriers, slot)

    return copy


def copy_or_clear(source: View, rows: Listed, ring: Ref, slot: Array) -> None:
    """Start copying 8- or 16-bit rows into a slot of a `swizzled` ring. One that the list does not name becomes zeros.

    No barrier is involved: see `close_copies`.
    """
    shape, itemsize = (rows.count, source.shape[1]), source.dtype.itemsize
    copier = MosaicProgram((), (rows.count, _SWIZZLE_BYTES // itemsize), _RUN_BYTES // itemsize)
    access, layout = copier.listed(source, rows, shape), copier.layout
    where, where_types = mosaic_memory.operands_of(access, layout)
    ring_type = plgpu.RefType(swizzled(ring.shape, ring.dtype).transforms)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types, ring_type, layout))
    def start(_: Any, far: ir.Value, where: Any, near: ir.Value, nears: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for place in np.ndindex(nears.registers.shape):
            [(offset, valid, _)] = mosaic_memory.runs_of(access, nears.layout, far, where, place)
            target = mosaic_memory.pointer_to(near, mosaic_memory.element_of(nears, place, 0))
            read = arith.select(valid, mgpu.c(_RUN_BYTES, i32), mgpu.c(0, i32))
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [target, _as_global(mosaic_memory.pointer_to(far, offset)), read],
                "cp.async.cg.shared.global [$0], [$1], 16, $2;",
                "r,l,r",
                has_side_effects=True,
            )

    start(access.ref, where, ring, slot * (shape[0] * shape[1]) + _swizzled_offsets(shape, itemsize))


def close_copies() -> None:
    """Make a group of the copies that this thread has started since the last."""
    _emit("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    """Wait for all but this thread's `pending` latest groups of copies."""
    _emit(f"cp.async.wait_group {pending};")


def stage(p: MosaicProgram, ring: Ref, first_row: Array, tile: Array) -> None:
    """Write a tile in the layout of `p` into a `swizzled` ring, whose slots' rows count as one axis."""
    itemsize, depth = ring.dtype.itemsize, tile.shape[1]
    ring_type = plgpu.RefType(swizzled(ring.shape, ring.dtype).transforms)

    @plgpu.inline_mgpu(arg_types=(ring_type, p.layout, p.layout))
    def write(_: Any, near: ir.Value, offsets: Any, tile: Any) -> None:
        length = tile.layout.vector_length
        words = ir.VectorType.get((length * itemsize // 4,), ir.IntegerType.get_signless(32))
        for place in np.ndindex(tile.registers.shape):
            packed = vector.bitcast(words, tile.registers[place])
            for lane in range(0, length, _RUN_BYTES // itemsize):
                pointer = mosaic_memory.pointer_to(near, mosaic_memory.element_of(offsets, place, lane))
                run = [mosaic_memory.lane_of(packed, lane * itemsize // 4 + word) for word in range(_RUN_BYTES // 4)]
                llvm.store(mosaic_memory.vector_of(run), pointer, alignment=_RUN_BYTES)

    write(ring, first_row * depth + _swizzled_offsets(tile.shape, itemsize), tile.astype(ring.dtype))


def _swizzled_offsets(shape: Sequence[int], itemsize: int) -> Array:
    """Where each element of a tile lies in a `swizzled` buffer of its width."""
    row, column, width = iota(shape, 0), iota(shape, 1), _SWIZZLE_BYTES // itemsize
    tile = (row >> 3) * (shape[1] // width) + (column >> width.bit_length() - 1)
    return (tile * 8 + (row & 7)) * width + ((column & (width - 1)) ^ ((row & 7) * (_RUN_BYTES // itemsize)))


def address_of(ring: Ref) -> Array:
    """Where a `swizzled` buffer starts in shared memory."""
    ring_type = plgpu.RefType(swizzled(ring.shape, ring.dtype).transforms)
    scalar = plgpu.ShapeDtypeStruct((), np.dtype(np.int32), layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(ring_type,), return_type=scalar)
    def address(_: Any, near: ir.Value) -> mgpu.FragmentedArray:
        start = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(near))
        return mgpu.FragmentedArray.splat(start, (), is_signed=True)

    return address(ring)


def arrive_after_copies(barriers: Ref, slot: Array) -> None:
    """Have the warpgroup arrive at a slot's barrier when its threads' copies have landed."""
    _arrive_after_copies_p.bind(barriers, slot)


def order_after_copies() -> None:
    """Make rows that threads copied visible to the tensor cores, which read shared memory by another path."""
    _emit("fence.proxy.async.shared::cta;")


def finish_copies() -> None:
    """Wait for this thread's copies, which must not outlive it."""
    _emit("cp.async.wait_all;")


def row_storer(out: View, rows: Listed, columns: int) -> Callable[[Array, Array], None]:
    """Look up rows once, and return `store(first column, tile)` for tiles as the tensor cores leave them."""
    widened = out.dtype.itemsize == 2 and columns % (_QUAD * _RUN_BYTES // 2) == 0
    storer = MosaicProgram((), None)
    if widened:
        storer.layout = plgpu.Layout.WGMMA_UPCAST_4X
    access = storer.listed(out.at[:, :columns], rows, (rows.count, columns))

    def store(first_column: Array, tile: Array) -> None:
        row, column = access.indices
        column += first_column
        assert access.mask is not None
        mask = access.mask & (column < out.shape[1]) if out.shape[1] % columns else access.mask
        tile = tile.astype(out.dtype)
        storer.scatter(access._replace(indices=(row, column), mask=mask), [_widen_runs(tile) if widened else tile])

    return store


class WideningProgram(MosaicProgram):
    """Has the tensor cores' layout, but stores 16-bit rows 16 bytes at a time."""

    def __init__(self) -> None:
        super().__init__((), None)

    def store_rows(self, ref: View, first: Scalar, end: Scalar, tile: Array) -> None:
        storer = MosaicProgram((), None)
        if ref.dtype.itemsize == 2 and tile.shape[1] % (_QUAD * _RUN_BYTES // 2) == 0:
            storer.layout, tile = plgpu.Layout.WGMMA_UPCAST_4X, _widen_runs(tile.astype(ref.dtype))
        storer.store_rows(ref, first, end, tile)


def _widen_runs(sums: Array) -> Array:
    """Give each thread 8 adjacent 16-bit columns, enough for a 16-byte store. The tensor cores leave it 2."""
    wide = plgpu.Layout.WGMMA_UPCAST_4X

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout=wide)
    )
    def widen(_: Any, tile: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # Both layouts index their registers by row tile, column tile, and then the same half of the warp's rows.
        halves = tile.registers.reshape(-1, _QUAD, 2).transpose(0, 2, 1)
        registers = np.empty(halves.shape[:2], object)
        for place in np.ndindex(registers.shape):
            registers[place] = mgpu.utils.vector_concat(_transpose_in_quad(list(halves[place])))
        layout = wide.to_mgpu()
        shaped = registers.reshape(layout.registers_shape(sums.shape))
        return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=None)

    return widen(sums)


def _transpose_in_quad(words: list[ir.Value]) -> list[ir.Value]:
    """Among four adjacent threads, thread `t`'s word `w` becomes thread `w`'s word `t`."""
    i32, pair = ir.IntegerType.get_signless(32), words[0].type
    words = [mgpu.utils.bitcast(word, i32) for word in words]
    for bit in (1, 2):
        upper = arith.cmpi(arith.CmpIPredicate.ne, arith.andi(mgpu.thread_idx(), mgpu.c(bit, i32)), mgpu.c(0, i32))
        for low in (word for word in range(_QUAD) if not word & bit):
            first, second = words[low], words[low | bit]
            received = mgpu.utils.shfl_bfly(arith.select(upper, first, second), bit)
            words[low], words[low | bit] = arith.select(upper, received, first), arith.select(upper, second, received)
    return [mgpu.utils.bitcast(word, pair) for word in words]


def _emit(instruction: str) -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.utils.inline_ptx(instruction))()


def _as_global(pointer: ir.Value) -> ir.Value:
    return llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer)


# A primitive of its own, since `inline_mgpu` cannot be given a barrier.
_arrive_after_copies_p = Primitive("arrive_after_copies")
_arrive_after_copies_p.multiple_results = True
_arrive_after_copies_p.def_effectful_abstract_eval(lambda *_: ((), {mosaic_core._memory_effect}))


@lowering.register_lowering_rule(_arrive_after_copies_p, mgpu.LoweringSemantics.Warpgroup)
def _arrive_after_copies(_: Any, barriers: Any, slot: ir.Value) -> tuple[()]:
    nvvm.cp_async_mbarrier_arrive(barriers[slot].get_ptr(), noinc=True)
    return ()
