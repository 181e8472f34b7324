"""Hopper's product of a few rows and 4-bit weights, decoded a word at a time. `docs/kernels.md` has the schedule."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.decoding_plan import Plan, Scaling, twice
from ...interop.word_plan import STEP, WordBits
from ..targets import mosaic_threads as threads
from ..targets.base import LIST, Block, Ref, Scalar, iota
from ..targets.gpu import Access
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram
from ..targets.mosaic_threads import Place, Register
from .decoding import IndexedRows, as_floats, as_scales
from .projection import Projection

# The tensor cores multiply 16 rows of weights by 8 of `x`. A quad of threads holds two of those and one of these.
_COLUMNS, _ROWS, _QUAD = 16, 8, 4
_OWN = STEP // _QUAD

# For each tile of the tensor cores, a thread's four sums.
type Sums = list[list[Array]]
# For each of a thread's rows, some registers.
type Table = list[list[Array]]


class Tiling(NamedTuple):
    """Launch settings. A program has `columns` rows of weights, and each warp takes `unroll` steps of them a turn."""

    columns: int
    warpgroups: int
    unroll: int
    stages: int

    @property
    def warps(self) -> int:
        """Those of a program."""
        return 4 * self.warpgroups


def choose_tiling(job: Projection, processors: int) -> Tiling:
    """At least 16 warps for each processor, if the sums are long enough, with 128 bytes in flight for each thread."""
    # Every program reads all of `x`, which from 4 rows on outweighs 16 rows of codes.
    columns, unroll = (16, 2) if job.x.shape[0] < 4 else (32, 1)
    warpgroups = min(pl.cdiv(3 * processors, pl.cdiv(job.width, columns)), pl.cdiv(job.inputs, 4 * unroll * STEP), 4)
    return Tiling(columns, warpgroups, unroll, stages=3)


def project(target: MosaicGpu, job: Projection, plan: Plan) -> Array:
    """Run a `job` that `by_words` allows. It may have a bias, but nothing else follows its sums."""
    tiling = choose_tiling(job, target.processors)

    def words_kernel(p: MosaicProgram, x: Ref, weights: Ref, bias: Ref, *refs: Ref) -> None:
        *scalings, out = refs
        thread = _Thread(p, job, plan, tiling, Scaling(*scalings))
        ring_words = tiling.stages * tiling.unroll * tiling.warps * tiling.columns * STEP // 8
        sums = threads.with_shared(lambda ring: thread.sum_up(x, weights, ring), ring_words, jnp.int32, tiling.warps)
        thread.store(threads.sum_over_warps(p, sums, tiling.warps), bias, out)

    assert job.quantization
    inputs = (job.x, job.weights, None if job.bias is None else job.bias[:, :, None], *job.quantization.scaling)
    [out] = dataclasses.replace(target, warpgroups=tiling.warpgroups).launch(
        words_kernel,
        grid=(pl.cdiv(job.width, tiling.columns),),
        tile=LIST,
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out


class _Thread:
    """Of each of its warp's steps, a thread has 32 adjacent inputs: in every eighth row of weights, and of `x`."""

    def __init__(self, p: MosaicProgram, job: Projection, plan: Plan, tiling: Tiling, scaling: Scaling) -> None:
        self.p, self.job, self.plan, self.tiling, self.scaling = p, job, plan, tiling, scaling
        self.bits, self.steps, self.rows = WordBits.of(plan), job.inputs // STEP, job.x.shape[0]
        self.kind = "bf16" if plan.dtype == "bfloat16" else "f16"
        self.index = iota(LIST, 1) + (LIST[1] * lax.axis_index(WARPGROUP_AXIS) if tiling.warpgroups > 1 else 0)
        self.warp, quad, self.in_quad = self.index >> 5, self.index >> 2 & 7, self.index & 3
        self.columns = [p.ids[0] * tiling.columns + first + quad for first in range(0, tiling.columns, _COLUMNS // 2)]
        # Columns and rows past the end repeat the last.
        self.outputs = [jnp.minimum(column, job.width - 1) for column in self.columns]
        self.x_rows = [jnp.minimum(first + quad, self.rows - 1) for first in range(0, self.rows, _ROWS)]
        # For each tile of the tensor cores, the places of its upper output and of its row.
        self.tiles = list(itertools.product(range(0, len(self.outputs), 2), range(len(self.x_rows))))

    def sum_up(self, x: Ref, weights: Ref, ring: Ref) -> Sums:
        """The sums of this warp's steps. Codes come through stages in shared memory, where a thread has its own."""
        p, tiling, per_turn = self.p, self.tiling, self.tiling.warps * self.tiling.unroll

        def staged(turn: Scalar, part: int, output: int) -> Place:
            run = (lax.rem(jnp.int32(turn), tiling.stages) * tiling.unroll + part) * len(self.outputs) + output
            return Place(ring, (4 * (run * 32 * tiling.warps + self.index),), is_shared=True)

        def steps_of(turn: Scalar) -> list[Array]:
            return [turn * per_turn + part * tiling.warps + self.warp for part in range(tiling.unroll)]

        def fetch(turn: Scalar) -> None:
            for (part, step), (i, output) in itertools.product(enumerate(steps_of(turn)), enumerate(self.outputs)):
                source = Place(weights.ref, (0, output, step * (STEP // 2) + self.in_quad * (_OWN // 2)))
                threads.start_copy(p, source, staged(turn, part, i), step < self.steps)

        def add_turn(turn: Array, sums: Sums) -> Sums:
            fetch(turn + tiling.stages - 1)
            steps, overhangs = steps_of(turn), self.steps % per_turn != 0
            operands = [self._load(x, jnp.minimum(step, self.steps - 1) if overhangs else step) for step in steps]
            threads.end_batch(unfinished=tiling.stages - 1)
            for part, step in enumerate(steps):
                codes = [threads.load_words(p, staged(turn, part, i)) for i in range(len(self.outputs))]
                added = self._add_step(sums, codes, *operands[part])
                sums = (
                    jax.tree.map(functools.partial(jnp.where, step < self.steps), added, sums) if overhangs else added
                )
            return sums

        for turn in range(tiling.stages - 1):
            fetch(turn)
            threads.end_batch()
        for array in (self.scaling.scales, self.scaling.zeros):
            if array is not None:
                self._prefetch(array)
        zeros = [[jnp.zeros(LIST, jnp.float32)] * 4] * len(self.tiles)
        return lax.fori_loop(0, pl.cdiv(self.steps, per_turn), add_turn, zeros)

    def store(self, totals: Sequence[Array], bias: Ref, out: Ref) -> None:
        """Finish and store the one of each tile's four sums that `sum_over_warps` gave this warp."""
        for (upper, row_tile), total in zip(self.tiles, totals, strict=True):
            row, column = (
                row_tile * _ROWS + 2 * self.in_quad + (self.warp & 1),
                self.columns[upper] + 4 * (self.warp & 2),
            )
            own, result = self.job.outputs(self.p, 0, 0, column, self.tiling.columns), total * self.bits.sum_factor
            if self.scaling.output_scales is not None:
                result *= own.for_sums(self.scaling.output_scales, LIST)
            if bias is not None:
                result += own.for_sums(bias, LIST).astype(jnp.float32)
            stored = (self.warp < 4) & (row < self.rows) & (column < self.job.width)
            self.p.scatter(Access(out.ref, LIST, (row, column), stored, run=1, ways=1), [result.astype(out.dtype)])

    def _prefetch(self, array: Ref) -> None:
        """The loop waits for scales and zero points, so they should at least be in L2."""
        (_, down, across), per_fetch = array.shape, 32 // array.dtype.itemsize
        for output, first in itertools.product(self.outputs, range(0, across, per_fetch * _QUAD * self.tiling.warps)):
            entry = jnp.minimum(first + per_fetch * (_QUAD * self.warp + self.in_quad), across - 1) if across > 1 else 0
            row = lax.div(output, self.plan.weights.rows) if down > 1 else 0
            threads.prefetch(self.p, Place(array.ref, (0, row, entry)))

    def _load(self, x: Ref, step: Array) -> tuple[Table, Table, Table]:
        """The words of each row of `x`, and each output's scales and zero points."""
        how, start = self.plan.weights, step * STEP + self.in_quad * _OWN
        firsts = [start + first for first in range(0, _OWN, self.bits.run)]
        groups = [lax.div(first, how.group) if how.group else 0 for first in firsts]

        def entries(array: Ref, output: Array) -> list[Array]:
            row = IndexedRows(self.p, self.job.inputs, output, 0)
            return [] if array is None else [row.for_sums(array, LIST, how.rows, group) for group in groups]

        def words(row: Array) -> list[Array]:
            places = (Place(x.ref, (row, start + first)) for first in range(0, _OWN, 8))
            return [word for place in places for word in threads.load_words(self.p, place)]

        scales, zeros = ([entries(array, output) for output in self.outputs] for array in self.scaling[:2])
        return [words(row) for row in self.x_rows], scales, zeros

    def _add_step(self, sums: Sums, codes: Table, x: Table, scales: Table, zeros: Table) -> Sums:
        scales = [[as_scales(entry, self.scaling.scales.dtype) for entry in row] for row in scales]
        values = [self._values(*row) for row in zip(codes, scales, zeros, strict=True)]
        inputs, added = [self._in_order_of_codes(words) for words in x], []
        for (upper, row_tile), old in zip(self.tiles, sums, strict=True):
            operands = values[upper], values[upper + 1], inputs[row_tile]
            if self.bits.run < STEP:
                added.append(self._multiply(*operands, old))
            else:
                new = self._multiply(*operands, [0.0] * 4)
                added.append([old[i] + new[i] * scales[upper + i // 2][0] for i in range(4)])
        return added

    def _in_order_of_codes(self, words: Sequence[Array]) -> list[Array]:
        """Pair inputs `i` and `i + 4` of every eight."""
        choices = itertools.product(range(0, len(words), 4), (0, 1), (0x5410, 0x7632))
        return [
            self._word("prmt.b32 $0, $1, $2, $3;", words[at + i], words[at + i + 2], half) for at, i, half in choices
        ]

    def _values(self, words: Sequence[Array], scales: Sequence[Array], zeros: Sequence[Array]) -> list[Array]:
        """Pairs of weights, with the scales of runs that are shorter than a step."""
        bits, pairs, product = self.bits, [], f"mul.rn.{self.kind}x2 $0, $1, $2;"
        offsets = [self._twice(as_floats(zero) * bits.per_zero) for zero in zeros]
        factors = [self._twice(scale * bits.scale_factor) for scale in scales if bits.run < STEP]
        for i, word in enumerate(word ^ bits.flip for word in words):
            run = 8 * i // bits.run
            for how in bits.pairs:
                pair = _shifted(word, how.shift) & how.mask | _shifted(word, how.sign_shift) & how.sign_mask
                if how.factor != 1:
                    offset = offsets[run] if offsets else self._twice(bits.offset)
                    pair = self._word(f"fma.rn.{self.kind}x2 $0, $1, $2, $3;", pair, self._twice(how.factor), offset)
                if bits.code_factor != 1:
                    pair = self._word(product, pair, self._twice(bits.code_factor))
                pairs.append(self._word(product, pair, factors[run]) if factors else pair)
        return pairs

    def _multiply(
        self, upper: list[Array], lower: list[Array], x: list[Array], sums: Sequence[Register]
    ) -> list[Array]:
        """Add products to four sums, which go by the upper and the lower output, and then by two adjacent rows."""
        code = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.kind}.{self.kind}.f32"
        code += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        for i in range(0, len(x), 2):
            operands = [upper[i], lower[i], upper[i + 1], lower[i + 1], x[i], x[i + 1], *sums]
            sums = added = threads.instruction(self.p, code, operands, [jnp.float32] * 4)
        return added

    def _twice(self, number: Array | float) -> Register:
        if isinstance(number, float):
            return twice(int(np.array(number, jnp.dtype(self.plan.dtype)).view(np.uint16)))
        return self._word(f"cvt.rn.{self.kind}x2.f32 $0, $1, $1;", number)

    def _word(self, code: str, *operands: Register) -> Array:
        return threads.instruction(self.p, code, operands, [jnp.int32])[0]


def _shifted(word: Array, shift: int) -> Array:
    return word << shift if shift >= 0 else word >> -shift
