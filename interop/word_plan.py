"""How the word kernel divides a product, and decodes a word of codes at a time. `docs/kernels.md` has the reasons."""

import dataclasses
import math
from typing import NamedTuple

from .contracts.checks import Array, dtype_name
from .decoding_plan import Plan, twice
from .tuning import bucket, tuned

# The quads of threads in a warp. The tensor cores give each a row of both operands.
QUADS = 8
MOST_ROWS = 16
_MOST_RESULTS = 2**15


class Product(NamedTuple):
    """A dense product. `bits` are a weight's, and a quantized one has a `plan`."""

    rows: int
    outputs: int
    inputs: int
    x_dtype: str
    bits: int
    plan: Plan | None

    @staticmethod
    def of(x: Array, weights: Array, plan: Plan | None) -> "Product":
        """From `[rows, inputs]` and `[1, outputs, ...]`."""
        bits = plan.weights.bits if plan else 8 * weights.dtype.itemsize
        return Product(x.shape[0], weights.shape[1], x.shape[1], dtype_name(x), bits, plan)

    @property
    def step(self) -> int:
        """The inputs that a quad takes at a time."""
        return step_of(self.bits)

    @property
    def decoding(self) -> "WordBits | None":
        """None if the weights are not codes, or go to the tensor cores untouched."""
        return WordBits.of(self.plan) if self.plan and not self.plan.weights.as_stored else None


def step_of(bits: int) -> int:
    """The inputs that a quad takes at a time: 16 bytes of weights for each of its threads."""
    return 4 * 16 * 8 // bits


def by_words(product: Product) -> bool:
    """Whether the word kernel takes it: a few rows of 8 or 16 bits, in whole steps."""
    rows, outputs, inputs, x_dtype, bits, plan = product
    if rows == 0 or inputs == 0 or inputs % product.step:
        return False
    is_small = rows <= MOST_ROWS or rows * outputs <= _MOST_RESULTS
    if plan is None:
        return x_dtype != "float32" and is_small
    how, step = plan.weights, product.step
    if plan.x:
        return plan.x.as_stored and how.as_stored and not plan.step and is_small
    return how.narrow and bits in (4, 8) and rows <= MOST_ROWS and (how.group % step == 0 or step % how.group == 0)


class Tiling(NamedTuple):
    """Launch settings.

    Attributes:
        rows: a program's rows of `x`.
        columns: its rows of weights.
        slices: the adjacent steps that a warp takes at a time.
        depth: how often it does so in a turn, whose loads are in flight together.
        ahead: the bytes of each row of weights that are called into L2 before the launch's inputs are ready.
    """

    rows: int
    columns: int
    slices: int
    warps: int
    depth: int = 1
    ahead: int = 0
    grain: int = 4096
    registers: int = 128


def choose_tiling(product: Product, processors: int, card: str, kernel: str) -> Tiling:
    """The heuristic's settings, or those measured for `kernel` on this card."""
    tiling = _decoding_tiling(product, processors) if product.decoding else _stored_tiling(product, processors)
    return tuned(card, kernel, tiling, {})


def _decoding_tiling(product: Product, processors: int) -> Tiling:
    """As many slices as the rows leave room for, and up to 16 warps for each processor."""
    rows = bucket(product.rows)
    slices = max(QUADS // rows, 1)
    # A thread has eight loads of codes in flight. Without slices it has four, and `x` takes the other registers.
    columns, warps, steps = min(64 // slices, 32), 4, product.inputs // product.step
    if rows == 1 and steps <= warps * slices and product.outputs <= 32 * processors:
        # Half as wide, twice as many programs fit. All then start at once, and have less to do once their loads land.
        return Tiling(rows, 4, slices, warps, registers=64)
    most_warps = min(16 * processors // math.ceil(product.outputs / columns), 16)
    while 2 * warps <= most_warps and warps * slices < steps:
        warps *= 2
    return Tiling(rows, columns, slices, warps)


def _stored_tiling(product: Product, processors: int) -> Tiling:
    """The largest tile that leaves work for every processor."""

    def programs() -> int:
        return math.ceil(product.rows / rows) * math.ceil(product.outputs / columns)

    rows = min(bucket(product.rows), MOST_ROWS)
    columns = min(8 * rows, 32)
    while programs() < 0.9 * processors and (columns > 2 or rows > 1):
        if rows > 1 and columns <= rows:
            rows //= 2
        else:
            columns //= 2
    slices = max(QUADS // rows, 2 * QUADS // columns, 1)
    steps, warps = product.inputs // product.step, 4
    while warps < 8 and 2 * warps * programs() <= 16 * processors and warps * slices < steps:
        warps *= 2
    runs, most = math.ceil(steps / (warps * slices)), max(20 * QUADS // ((columns + rows) * slices), 1)
    depth = math.ceil(runs / math.ceil(runs / most))
    ahead = min(64 * steps, 2**23 // min(product.outputs, 4 * processors * columns) // 64 * 64)
    return Tiling(rows, columns, slices, warps, depth, ahead)


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two floats whose bits are `word << shift & mask | word << sign_shift & sign_mask`, times `factor`.

    A negative shift goes right.
    """

    shift: int
    mask: int
    factor: float
    sign_shift: int = 0
    sign_mask: int = 0


@dataclasses.dataclass(frozen=True)
class WordBits:
    """Pair `i` has code `i` of each half of `word ^ flip`, so `x` must be taken in that order too.

    A pair holds its codes times a power of two, since the factor that would give the codes themselves may overflow.
    The last three factors make up for that.

    Attributes:
        run: the adjacent codes of a step that share a scale. If that is all of them, it is applied to the step's sums.
        offset: what is added to a pair, unless there are zero points.
        per_zero: what is added for each 1 of a zero point.
    """

    pairs: tuple[Pair, ...]
    run: int
    flip: int = 0
    offset: float = 0.0
    per_zero: float = 0.0
    code_factor: float = 1.0
    scale_factor: float = 1.0
    sum_factor: float = 1.0

    @staticmethod
    def of(plan: Plan) -> "WordBits":
        """For the plan's weights."""
        how, (mantissa, bias) = plan.weights, (7, 127) if plan.dtype == "bfloat16" else (10, 15)
        step, places = step_of(how.bits), range(0, 16, how.bits)
        run = min(how.group or step, step)
        if how.kind == "fp8":
            # Under a float's sign and lowest exponents, a code is its value times a power of two, even if subnormal.
            size, sign, factor = twice(0x7F << (mantissa - 3)), twice(0x8000), 2.0 ** (bias - 7)
            return WordBits(tuple(Pair(mantissa - 3 - at, size, factor, 8 - at, sign) for at in places), run)
        if how.kind == "fp4":
            # nvfp4's scales are below 2**9, so they have room for most of the factor, which saves a product.
            factor, is_nvfp4 = 2.0 ** (bias - 1), how.group == 16
            size, sign, own = twice(7 << (mantissa - 1)), twice(0x8000), 1.0 if is_nvfp4 else factor
            bits = WordBits(tuple(Pair(mantissa - 1 - at, size, own, 12 - at, sign) for at in places), run)
            return dataclasses.replace(bits, scale_factor=factor / 256, sum_factor=256.0) if is_nvfp4 else bits

        # A float's lowest 8 bits count multiples of its least subnormal, so the codes of a byte can stay in place.
        pairs = tuple(Pair(-(at & 8), twice((2**how.bits - 1) << at % 8), 2.0 ** (bias - at % 8)) for at in places)
        sign, unit = 2 ** (how.bits - 1) if how.kind == "signed" else 0, 2.0 ** (1 - mantissa)
        flip = twice(sum(sign << at for at in places))
        bits = WordBits(pairs, run, flip, offset=-(how.zero + sign) * unit, per_zero=-unit)
        if plan.dtype == "float16" and run < step:
            return dataclasses.replace(bits, code_factor=1 / unit)  # Or the scaled codes would underflow.
        return dataclasses.replace(bits, sum_factor=1 / unit)
