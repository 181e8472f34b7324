"""Hopper's product of a few rows and 4- or 8-bit weights, decoded a word at a time. See `docs/kernels.md`."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.decoding_plan import Plan, Scaling, twice
from ...interop.word_plan import QUADS, Tiling, WordBits, choose_tiling, step_of
from ..targets import mosaic_threads as threads
from ..targets.base import LIST, Block, Ref, Scalar, iota
from ..targets.gpu import Access
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram
from ..targets.mosaic_threads import Place, Register
from .decoding import as_floats, as_scales
from .projection import Projection

# For each tile of the tensor cores, a thread's four sums.
type Sums = list[list[Array]]
# For each of a thread's rows, some registers.
type Table = list[list[Array]]


def project(target: MosaicGpu, job: Projection, plan: Plan) -> Array:
    """Run a `job` that `by_words` allows. It may have a bias, but nothing else follows its sums."""
    tiling = choose_tiling(job.x.shape[0], job.width, job.inputs, step_of(plan), target.processors)

    def words_kernel(p: MosaicProgram, x: Ref, weights: Ref, bias: Ref, *refs: Ref) -> None:
        *scalings, out = refs
        thread = _Thread(p, job, plan, tiling, Scaling(*scalings))
        pl.run_scoped(
            functools.partial(thread.finish, thread.sum_up(x, weights), bias, out),
            plgpu.SMEM((tiling.warps * thread.rows * thread.pitch,), jnp.float32),
            collective_axes=WARPGROUP_AXIS if tiling.warps > 4 else (),
        )

    assert job.quantization
    inputs = (job.x, job.weights, None if job.bias is None else job.bias[:, :, None], *job.quantization.scaling)
    [out] = dataclasses.replace(target, warpgroups=tiling.warps // 4).launch(
        words_kernel,
        grid=(pl.cdiv(job.width, tiling.columns),),
        tile=LIST,
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out


class _Thread:
    """Each turn, a thread has a quarter of its quad's step, in a few rows of weights and of `x`."""

    def __init__(self, p: MosaicProgram, job: Projection, plan: Plan, tiling: Tiling, scaling: Scaling) -> None:
        self.p, self.job, self.plan, self.tiling, self.scaling = p, job, plan, tiling, scaling
        self.bits, self.kind = WordBits.of(plan), "bf16" if plan.dtype == "bfloat16" else "f16"
        self.own, self.per_byte = tiling.step // 4, 8 // plan.weights.bits
        self.rows, self.first_column = job.x.shape[0], p.ids[0] * tiling.columns
        self.first_thread = LIST[1] * lax.axis_index(WARPGROUP_AXIS) if tiling.warps > 4 else 0
        self.index = self.first_thread + iota(LIST, 1)
        self.warp, self.quad, self.in_quad = self.index >> 5, self.index >> 2 & 7, self.index & 3
        self.slice = self.quad & (tiling.slices - 1)
        own, apart = _divided(self.quad, tiling.slices), QUADS // tiling.slices
        # Columns and rows past the end repeat the last.
        self.outputs = [self.first_column + first + own for first in range(0, tiling.columns, apart)]
        if job.width % tiling.columns:
            self.outputs = [jnp.minimum(output, job.width - 1) for output in self.outputs]
        self.x_rows = [jnp.minimum(first + own, self.rows - 1) for first in range(0, self.rows, apart)]
        # For each tile of the tensor cores, the places of the upper of its two outputs, and of its row.
        self.tiles = list(itertools.product(range(0, len(self.outputs), 2), range(len(self.x_rows))))
        # Between rows of sums in shared memory. The 4 puts those that a quad stores in different banks.
        self.pitch = tiling.columns * tiling.slices + 4

    def sum_up(self, x: Ref, weights: Ref) -> Sums:
        """The sums of this warp's steps."""
        p, tiling, inputs = self.p, self.tiling, self.job.inputs
        turns, overhangs = pl.cdiv(inputs, tiling.turn), inputs % tiling.turn != 0
        first = (self.warp * tiling.slices + self.slice) * tiling.step + self.in_quad * self.own

        def add_turn(turn: Scalar, sums: Sums) -> Sums:
            # Bytes are counted apart, so that the compiler sees each address advance by a constant.
            start = first + turn * tiling.turn
            byte = _divided(first, self.per_byte) + turn * (tiling.turn // self.per_byte)
            inside = start < inputs
            if overhangs:
                start, byte = jnp.minimum(start, inputs - self.own), jnp.minimum(byte, inputs // self.per_byte - 16)
            codes = [threads.load_words(p, Place(weights.ref, (0, row, byte)), once=True) for row in self.outputs]
            scales, zeros = ([self._entries(array, row, start) for row in self.outputs] for array in self.scaling[:2])
            words = [self._inputs(Place(x.ref, (row, start))) for row in self.x_rows]
            added = self._add_step(sums, codes, words, scales, zeros)
            return jax.tree.map(functools.partial(jnp.where, inside), added, sums) if overhangs else added

        for array in self.scaling[:2]:
            if array is not None:
                self._prefetch(array)
        # Mosaic GPU cannot hand PTX a constant tile. Adding to -0 changes nothing, so the assembler drops that.
        nothing = [threads.instruction(p, "mov.f32 $0, $1;", [-0.0], [jnp.float32]) * 4] * len(self.tiles)
        return lax.fori_loop(0, turns, add_turn, nothing) if turns > 1 else add_turn(0, nothing)

    def finish(self, sums: Sums, bias: Ref, out: Ref, shared: Ref) -> None:
        """Add up the sums of all warps and slices, and store them. `shared` is `[warps, rows, columns, slices]`."""
        slices = self.tiling.slices
        for (upper, row_tile), four in zip(self.tiles, sums, strict=True):
            for i, total in enumerate(four):
                left, right = (upper + i // 2) * QUADS + self.quad, row_tile * QUADS + 2 * self.in_quad + i % 2
                row = _divided(right, slices)
                wanted = (row < self.rows) & (right & (slices - 1) == self.slice) if slices > 1 else row < self.rows
                threads.store_shared(self.p, shared, (self.warp * self.rows + row) * self.pitch + left, total, wanted)
        threads.barrier(self.p)
        count = self.rows * self.tiling.columns * slices
        for first in range(0, count, 32 * self.tiling.warps):
            store = functools.partial(self._store, first + self.index, shared, bias, out)
            pl.when(first + self.first_thread < count)(store)

    def _store(self, entry: Array, shared: Ref, bias: Ref, out: Ref) -> None:
        """Each thread adds up one entry of `[rows, columns, slices]` over the warps, and the first slice's stores."""
        p, (columns, slices, warps, _) = self.p, self.tiling
        row, left = _divided(entry, columns * slices), entry & (columns * slices - 1)
        place = jnp.minimum(row, self.rows - 1) * self.pitch + left
        parts = [threads.load_shared(p, shared, place, warp * self.rows * self.pitch) for warp in range(warps)]
        result = threads.sum_of_lanes(p, functools.reduce(operator.add, parts), slices) * self.bits.sum_factor
        column = self.first_column + _divided(left, slices)
        own = self.job.outputs(p, 0, 0, column, columns)
        if self.scaling.output_scales is not None:
            result *= own.for_sums(self.scaling.output_scales, LIST)
        if bias is not None:
            result += own.for_sums(bias, LIST).astype(jnp.float32)
        stored = (row < self.rows) & (column < self.job.width)
        stored = stored & (left & (slices - 1) == 0) if slices > 1 else stored
        p.scatter(Access(out.ref, LIST, (row, column), stored, run=1, ways=1), [result.astype(out.dtype)])

    def _prefetch(self, array: Ref) -> None:
        """The assembler puts off loading scales until they are needed, so they should at least be in L2."""
        (_, down, across), columns, per_fetch = array.shape, self.tiling.columns, 32 // array.dtype.itemsize
        output = jnp.minimum(self.first_column + (self.index & (columns - 1)), self.job.width - 1)
        row = _divided(output, self.plan.weights.rows) if down > 1 else 0
        for first in range(0, across, per_fetch * 32 * self.tiling.warps // columns):
            entry = first + _divided(self.index, columns) * per_fetch
            threads.prefetch(self.p, Place(array.ref, (0, row, entry)), entry < across)

    def _entries(self, array: Ref, output: Array, start: Array) -> list[Array]:
        """The scale or zero point of each run of this thread's inputs."""
        if array is None:
            return []
        how, runs, (_, down, across) = self.plan.weights, max(self.own // self.bits.run, 1), array.shape
        index = (0, _divided(output, how.rows) if down > 1 else 0, _divided(start, how.group) if across > 1 else 0)
        if array.dtype == jnp.float8_e4m3fn:
            return threads.load_fp8(self.p, Place(array.ref, index), runs)
        return list(self.p.gather(Access(array.ref, LIST, index, None, run=runs, ways=runs)))

    def _inputs(self, start: Place) -> list[Array]:
        return [word for byte in range(0, 2 * self.own, 16) for word in threads.load_words(self.p, start, byte)]

    def _add_step(self, sums: Sums, codes: Table, x: Table, scales: Table, zeros: Table) -> Sums:
        scales = [[as_scales(entry, entry.dtype) for entry in row] for row in scales]
        values = [self._values(*row) for row in zip(codes, scales, zeros, strict=True)]
        inputs, added = [self._in_order_of_codes(words) for words in x], []
        for (upper, row_tile), old in zip(self.tiles, sums, strict=True):
            operands = values[upper], values[upper + 1], inputs[row_tile]
            if self.bits.run < self.tiling.step:
                added.append(self._multiply(*operands, old))
            else:
                new = self._multiply(*operands, [0.0] * 4)
                added.append([old[i] + new[i] * scales[upper + i // 2][0] for i in range(4)])
        return added

    def _in_order_of_codes(self, words: Sequence[Array]) -> list[Array]:
        """Pair the inputs of the two halves of each word of codes."""
        apart = self.per_byte
        choices = itertools.product(range(0, len(words), 2 * apart), range(apart), (0x5410, 0x7632))
        return [
            self._word("prmt.b32 $0, $1, $2, $3;", words[at + i], words[at + i + apart], half)
            for at, i, half in choices
        ]

    def _values(self, words: Sequence[Array], scales: Sequence[Array], zeros: Sequence[Array]) -> list[Array]:
        """Pairs of weights, with the scales of runs that are shorter than a step."""
        bits, pairs, product = self.bits, [], f"mul.rn.{self.kind}x2 $0, $1, $2;"
        offsets = [self._twice(as_floats(zero) * bits.per_zero) for zero in zeros]
        factors = [self._twice(scale * bits.scale_factor) for scale in scales if bits.run < self.tiling.step]
        for i, word in enumerate(word ^ bits.flip for word in words):
            run = 4 * self.per_byte * i // bits.run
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


def _divided(index: Array, size: int) -> Array:
    """For indices that are not negative, which the compiler cannot know."""
    return lax.div(index, size) if size.bit_count() > 1 else index >> (size.bit_length() - 1)
