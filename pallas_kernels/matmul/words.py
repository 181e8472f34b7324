"""Hopper's product of a few rows, whose words go straight from memory to the tensor cores. See `docs/kernels.md`."""

import abc
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.plans.decoding import twice
from ...interop.plans.word import FETCH_BYTES, QUADS, Product, Tiling, WordBits, choose_tiling
from ..targets import mosaic_threads as threads
from ..targets.base import LIST, Block, Ref, Scalar, divide, iota
from ..targets.gpu import Access
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram, await_inputs
from ..targets.mosaic_threads import Place, Register
from . import hopper_schedule
from .decoding import IndexedRows, Operand, as_floats, as_scales, operands, rescaled
from .projection import Projection

# For each tile of the tensor cores, a thread's four sums.
type Sums = list[list[Array]]
# For each of a thread's rows, some registers.
type Table = list[list[Array]]
# Adds the products of a step whose loads are under way.
type Adder = Callable[[Sums], Sums]

# PTX's name for each dtype, and how many inputs of it the tensor cores take at a time.
_KINDS = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "s8"}
_DEPTHS = {"tf32": 8, "bf16": 16, "f16": 16, "e4m3": 32, "s8": 32}


def suits(target: MosaicGpu, job: Projection, product: Product) -> bool:
    """Only a bias may follow the sums. With many rows and outputs, the block kernel reads `x` less often."""
    has_tiles = hopper_schedule.supports(job) and not product.decoding and product.outputs > 8 * target.processors
    return job.formula is None and job.addend is None and not (product.rows > QUADS and has_tiles)


def project(target: MosaicGpu, job: Projection, product: Product) -> Array:
    """Run a `job` that `by_words` allows."""
    tiling = choose_tiling(product, target.processors, target.card, "pallas.words")

    def words_kernel(p: MosaicProgram, x: Ref, weights: Ref, bias: Ref, *refs: Ref) -> None:
        *scalings, out = refs
        kind = _DecodingThread if product.decoding else _PlainThread
        thread = kind(p, job, product, tiling, *operands(product.plan, x, weights, scalings), bias)
        thread.start()
        pl.run_scoped(
            functools.partial(thread.finish, thread.sum_up(), out),
            plgpu.SMEM((tiling.warps * thread.rows * thread.pitch,), jnp.float32),
            collective_axes=WARPGROUP_AXIS if tiling.warps > 4 else (),
        )

    inputs = (job.x, job.weights, None if job.bias is None else job.bias[:, :, None], *job.scalings())
    [out] = MosaicGpu(target.processors, warpgroups=tiling.warps // 4, early_start=True).launch(
        words_kernel,
        grid=(tiling.programs(product),),
        tile=LIST,
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(job.out)],
    )
    return out


class _Thread(abc.ABC):
    """A thread has a quarter of each of its quad's steps, in a few rows of weights and of `x`."""

    def __init__(
        self,
        p: MosaicProgram,
        job: Projection,
        product: Product,
        tiling: Tiling,
        x: Operand,
        weights: Operand,
        bias: Ref,
    ) -> None:
        self.p, self.job, self.product, self.tiling = p, job, product, tiling
        self.x, self.weights, self.bias = x, weights, bias
        self.own, self.per_element = product.step // 4, max(8 // product.bits, 1)
        self.rows, across = min(tiling.rows, product.rows), pl.cdiv(job.width, tiling.columns)
        row_tile = divide(p.ids[0], across) if self.rows < product.rows else 0
        self.first_row, self.first_column = row_tile * self.rows, (p.ids[0] - row_tile * across) * tiling.columns
        self.first_thread = LIST[1] * lax.axis_index(WARPGROUP_AXIS) if tiling.warps > 4 else 0
        self.index = self.first_thread + iota(LIST, 1)
        self.warp, self.quad, self.in_quad = self.index >> 5, self.index >> 2 & 7, self.index & 3
        self.slice = self.quad & (tiling.slices - 1)
        own, apart = _divided(self.quad, tiling.slices), QUADS // tiling.slices
        self.outputs = [self._output(first + own) for first in range(0, tiling.columns, apart)]
        self.x_rows = [self._x_row(first + own) for first in range(0, self.rows, apart)]
        # For each tile of the tensor cores, the places of the upper of its two outputs, and of its row.
        self.tiles = list(itertools.product(range(0, len(self.outputs), 2), range(len(self.x_rows))))
        # Between rows of sums in shared memory. The 4 puts those that a quad stores in different banks.
        self.pitch = tiling.columns * tiling.slices + 4

    def start(self) -> None:
        """Call the first weights into L2, and all that the assembler would load too late, and wait for `x`."""
        weights, scaling, how = self.weights
        arrays = [(array, how.rows) for array in scaling[:2]] if scaling and how else []

        @pl.when(self.first_row == 0)
        def _() -> None:
            self._prefetch(weights, 1, self.tiling.ahead // weights.dtype.itemsize)
            for array, down in (*arrays, (self.bias, 1)):
                if array is not None:
                    self._prefetch(array, down, array.shape[2])

        await_inputs()

    def sum_up(self) -> Sums:
        """The sums of this warp's steps."""
        tiling, inputs, step = self.tiling, self.job.inputs, self.product.step
        stride = tiling.warps * tiling.slices * step
        first = (self.warp * tiling.slices + self.slice) * step + self.in_quad * self.own
        turns = pl.cdiv(inputs, tiling.depth * stride)

        def load(done: Scalar, overhangs: bool) -> Adder:
            # Elements are counted apart, so that the compiler sees each address advance by a constant.
            start = first + done * stride
            element = _divided(first, self.per_element) + done * (stride // self.per_element)
            inside, last = start < inputs, inputs - self.own
            if overhangs:
                start, element = jnp.minimum(start, last), jnp.minimum(element, last // self.per_element)
            places = (Place(self.weights.codes.ref, (0, output, element)) for output in self.outputs)
            add = self._load_step([threads.load_words(self.p, place, once=True) for place in places], start)
            if not overhangs:
                return add
            return lambda sums: jax.tree.map(functools.partial(jnp.where, inside), add(sums), sums)

        def add_turn(turn: Scalar, sums: Sums) -> Sums:
            whole = inputs // stride - (turns - 1) * tiling.depth
            for add in [load(turn * tiling.depth + i, i >= whole) for i in range(tiling.depth)]:
                sums = add(sums)
            return sums

        # Mosaic GPU cannot hand PTX a constant tile. Adding to -0 changes nothing, so the assembler drops that.
        zero = 0 if self.product.x_dtype == "int8" else -0.0
        [empty] = threads.instruction(self.p, "mov.b32 $0, $1;", [zero], [jnp.result_type(zero)])
        nothing = [[empty] * 4] * len(self.tiles)
        return lax.fori_loop(0, turns, add_turn, nothing) if turns > 1 else add_turn(0, nothing)

    def finish(self, sums: Sums, out: Ref, shared: Ref) -> None:
        """Add up the sums of all warps and slices, and store them. `shared` is `[warps, rows, columns, slices]`."""
        slices = self.tiling.slices
        for (upper, row_tile), four in zip(self.tiles, sums, strict=True):
            for i, total in enumerate(four):
                left, right = (upper + i // 2) * QUADS + self.quad, row_tile * QUADS + 2 * self.in_quad + i % 2
                row = _divided(right, slices)
                wanted = (row < self.rows) & (right & (slices - 1) == self.slice) if slices > 1 else row < self.rows
                place = (self.warp * self.rows + row) * self.pitch + left
                threads.store_shared(self.p, shared, place, total.astype(jnp.float32), wanted)
        threads.barrier(self.p)
        count = self.rows * self.tiling.columns * slices
        for first in range(0, count, 32 * self.tiling.warps):
            pl.when(first + self.first_thread < count)(functools.partial(self._store, first + self.index, shared, out))

    def _store(self, entry: Array, shared: Ref, out: Ref) -> None:
        """Each thread adds up one entry of `[rows, columns, slices]` over the warps, and the first slice's stores."""
        p, columns, slices, warps = self.p, self.tiling.columns, self.tiling.slices, self.tiling.warps
        row, left = _divided(entry, columns * slices), entry & (columns * slices - 1)
        place = jnp.minimum(row, self.rows - 1) * self.pitch + left
        parts = [threads.load_shared(p, shared, place, warp * self.rows * self.pitch) for warp in range(warps)]
        column = self.first_column + _divided(left, slices)
        own = self.job.outputs(p, 0, 0, column, columns)
        result = self._rescaled(threads.sum_of_lanes(p, functools.reduce(operator.add, parts), slices), row, own)
        if self.bias is not None:
            result += own.for_sums(self.bias, LIST).astype(jnp.float32)
        stored = (row < jnp.minimum(self.rows, self.product.rows - self.first_row)) & (column < self.job.width)
        stored = stored & (left & (slices - 1) == 0) if slices > 1 else stored
        p.scatter(Access(out.ref, LIST, (self.first_row + row, column), stored, 1, 1), [result.astype(out.dtype)])

    @abc.abstractmethod
    def _load_step(self, weights: Table, start: Array) -> Adder:
        """Load what else these words of weights need, whose first input is `start`."""

    @abc.abstractmethod
    def _rescaled(self, sums: Array, row: Array, outputs: IndexedRows) -> Array:
        """Whole sums, with all that is still owed them. `row` counts from the program's first."""

    def _prefetch(self, array: Ref, down: int, count: int) -> None:
        """Call into L2 the first `count` entries of this program's rows, in an array with one for `down` outputs."""
        columns, apart, count = self.tiling.columns, FETCH_BYTES // array.dtype.itemsize, min(count, array.shape[2])
        row = _divided(self._output(self.index & (columns - 1)), down) if array.shape[1] > 1 else 0
        for first in range(0, count, apart * 32 * self.tiling.warps // columns):
            entry = first + _divided(self.index, columns) * apart
            threads.prefetch(self.p, Place(array.ref, (0, row, entry)), entry < count)

    def _output(self, own: Array) -> Array:
        """Columns and rows past the end repeat the last."""
        output = self.first_column + own
        return jnp.minimum(output, self.job.width - 1) if self.job.width % self.tiling.columns else output

    def _x_row(self, own: Array) -> Array:
        return jnp.minimum(self.first_row + own, self.product.rows - 1)

    def _multiply(
        self, kind: str, upper: list[Array], lower: list[Array], x: list[Array], sums: Sequence[Register]
    ) -> list[Array]:
        """Add products to four sums, which go by the upper and the lower output, and then by two adjacent rows."""
        depth, total = _DEPTHS[kind], "s32" if kind == "s8" else "f32"
        code = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total}"
        code += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        for i in range(0, len(x), 2):
            registers = [upper[i], lower[i], upper[i + 1], lower[i + 1], x[i], x[i + 1], *sums]
            sums = added = threads.instruction(self.p, code, registers, [jnp.result_type(sums[0])] * 4)
        return added

    def _word(self, code: str, *registers: Register) -> Array:
        return threads.instruction(self.p, code, registers, [jnp.int32])[0]


class _PlainThread(_Thread):
    """For weights that need no decoding."""

    def _load_step(self, weights: Table, start: Array) -> Adder:
        places = [Place(self.x.codes.ref, (row, start)) for row in self.x_rows]
        if self.product.bits == 32:
            code = "ld.global.v2.b32 {$0, $1}, [$2];"
            pairs = [threads.instruction(self.p, code, [place], [jnp.int32] * 2) for place in places]
            return functools.partial(self._add_in_float32, weights, pairs)
        x, kind = [threads.load_words(self.p, place) for place in places], _KINDS[self.product.x_dtype]
        return lambda sums: [
            self._multiply(kind, weights[upper], weights[upper + 1], x[row_tile], old)
            for (upper, row_tile), old in zip(self.tiles, sums, strict=True)
        ]

    def _rescaled(self, sums: Array, row: Array, outputs: IndexedRows) -> Array:
        if self.product.plan is None:
            return sums
        return rescaled(sums, self.x, IndexedRows(self.p, self.job.inputs, self._x_row(row)), self.weights, outputs)

    def _add_in_float32(self, weights: Table, pairs: Table, sums: Sums) -> Sums:
        """The tensor cores read 11 bits of a float32, which is all of `x`. Three such terms hold a weight exactly."""

        def remainders(table: Table) -> Table:
            return [[self._word("sub.f32 $0, $1, $2;", word, word & -(2**13)) for word in row] for row in table]

        def multiply(terms: Table, upper: int, row_tile: int, total: Sequence[Register]) -> list[Array]:
            return self._multiply("tf32", terms[upper], terms[upper + 1], x[row_tile], total)

        x, middle, added = (
            [[half for pair in row for half in self._widened(pair)] for row in pairs],
            remainders(weights),
            [],
        )
        low = remainders(middle)
        for tile, old in zip(self.tiles, sums, strict=True):
            rest = multiply(middle, *tile, multiply(low, *tile, [0.0] * 4))
            # An infinite operand leaves NaN there. The tensor cores truncate, so the long sum is not left to them.
            new = multiply(weights, *tile, [jnp.where(jnp.abs(each) < jnp.inf, each, 0) for each in rest])
            added.append(list(map(operator.add, old, new)))
        return added

    def _widened(self, pair: Array) -> list[Array]:
        if self.product.x_dtype == "bfloat16":
            return [pair << 16, pair & -(2**16)]
        code = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
        return threads.instruction(self.p, code, [pair], [jnp.int32] * 2)


class _DecodingThread(_Thread):
    """For codes that become 16-bit floats."""

    @functools.cached_property
    def bits(self) -> WordBits:
        assert self.product.decoding
        return self.product.decoding

    @property
    def kind(self) -> str:
        return _KINDS[self.product.x_dtype]

    def _load_step(self, weights: Table, start: Array) -> Adder:
        assert self.weights.scaling
        scales, zeros = (
            [self._entries(array, row, start) for row in self.outputs] for array in self.weights.scaling[:2]
        )
        x = [self._inputs(Place(self.x.codes.ref, (row, start))) for row in self.x_rows]
        return lambda sums: self._add_step(sums, weights, x, scales, zeros)

    def _rescaled(self, sums: Array, row: Array, outputs: IndexedRows) -> Array:
        assert self.weights.scaling
        sums, scales = sums * self.bits.sum_factor, self.weights.scaling.output_scales
        return sums if scales is None else sums * outputs.for_sums(scales, LIST)

    def _entries(self, array: Ref, output: Array, start: Array) -> list[Array]:
        """The scale or zero point of each run of this thread's inputs."""
        if array is None:
            return []
        how, runs, (_, down, across) = self.weights.how, max(self.own // self.bits.run, 1), array.shape
        assert how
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
            factors = self.kind, values[upper], values[upper + 1], inputs[row_tile]
            if self.bits.run < self.product.step:
                added.append(self._multiply(*factors, old))
            else:
                new = self._multiply(*factors, [0.0] * 4)
                added.append([old[i] + new[i] * scales[upper + i // 2][0] for i in range(4)])
        return added

    def _in_order_of_codes(self, words: Sequence[Array]) -> list[Array]:
        """Pair the inputs of the two halves of each word of codes."""
        apart = self.per_element
        choices = itertools.product(range(0, len(words), 2 * apart), range(apart), (0x5410, 0x7632))
        return [
            self._word("prmt.b32 $0, $1, $2, $3;", words[at + i], words[at + i + apart], half)
            for at, i, half in choices
        ]

    def _values(self, words: Sequence[Array], scales: Sequence[Array], zeros: Sequence[Array]) -> list[Array]:
        """Pairs of weights, with the scales of runs that are shorter than a step."""
        bits, pairs, product = self.bits, [], f"mul.rn.{self.kind}x2 $0, $1, $2;"
        offsets = [self._twice(as_floats(zero) * bits.per_zero) for zero in zeros]
        factors = [self._twice(scale * bits.scale_factor) for scale in scales if bits.run < self.product.step]
        for i, word in enumerate(word ^ bits.flip for word in words):
            run = 4 * self.per_element * i // bits.run
            for how in bits.pairs:
                pair = _shifted(word, how.shift) & how.mask | _shifted(word, how.sign_shift) & how.sign_mask
                if how.factor != 1:
                    offset = offsets[run] if offsets else self._twice(bits.offset)
                    pair = self._word(f"fma.rn.{self.kind}x2 $0, $1, $2, $3;", pair, self._twice(how.factor), offset)
                if bits.code_factor != 1:
                    pair = self._word(product, pair, self._twice(bits.code_factor))
                pairs.append(self._word(product, pair, factors[run]) if factors else pair)
        return pairs

    def _twice(self, number: Array | float) -> Register:
        if isinstance(number, float):
            return twice(int(np.array(number, jnp.dtype(self.product.x_dtype)).view(np.uint16)))
        return self._word(f"cvt.rn.{self.kind}x2.f32 $0, $1, $1;", number)


def _shifted(word: Array, shift: int) -> Array:
    return word << shift if shift >= 0 else word >> -shift


def _divided(index: Array, size: int) -> Array:
    """For indices that are not negative, which the compiler cannot know."""
    return lax.div(index, size) if size.bit_count() > 1 else index >> (size.bit_length() - 1)
