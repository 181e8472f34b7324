"""How the word kernel divides a product, and decodes a word of codes at a time. `docs/kernels.md` has the reasons."""

import dataclasses
import math
from typing import NamedTuple

from ..contracts.checks import Array, dtype_name
from ..tuning import bucket, tuned
from .decoding import Plan, twice

# The quads of threads in a warp. The tensor cores give each a row of both operands.
QUADS = 8
_MOST_ROWS = 16
# Past these sizes of result, the block kernel has tiles enough for every processor, and reads less from L2.
_MOST_RESULTS, _MOST_DECODED_RESULTS = 2**16, 2**18
# What L2 can take in, unasked, while the kernel before finishes.
_BYTES_AHEAD = 2**23
# What one prefetch brings.
FETCH_BYTES = 64
# For each thread. Fewer leave registers for the next launch's programs, which then lie unevenly over the processors.
_LOADS_IN_FLIGHT = 20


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
    def row_bytes(self) -> int:
        """Those of a row of weights."""
        return self.inputs * self.bits // 8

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
    if plan is None:
        return x_dtype != "float32" and (rows <= QUADS or rows * outputs <= _MOST_RESULTS)
    how, step = plan.weights, product.step
    if plan.x:
        as_stored = plan.x.as_stored and how.as_stored and not plan.step
        return as_stored and (rows <= QUADS or rows * outputs <= _MOST_RESULTS)
    in_steps = how.narrow and bits in (4, 8) and (how.group % step == 0 or step % how.group == 0)
    return in_steps and (rows <= _MOST_ROWS or rows * outputs <= _MOST_DECODED_RESULTS)


class Tiling(NamedTuple):
    """Launch settings.

    Attributes:
        rows: a program's rows of `x`.
        columns: its rows of weights.
        depth: the runs of steps that a warp takes in a turn, whose loads are in flight together.
        ahead: the bytes of each row of weights that are called into L2 before the launch's inputs are ready.
        least_slices: the adjacent steps in a run, unless the tile is so small that it needs more.
        registers: what Triton may give a thread.
    """

    rows: int
    columns: int
    warps: int
    depth: int = 1
    ahead: int = 0
    least_slices: int = 1
    registers: int = 128

    @property
    def slices(self) -> int:
        """The adjacent steps in a run. They fill what the rows and columns leave of the tensor cores' tile."""
        return max(QUADS // self.rows, 2 * QUADS // self.columns, self.least_slices)

    def programs(self, product: Product) -> int:
        """One for each tile of the result."""
        return math.ceil(product.rows / self.rows) * math.ceil(product.outputs / self.columns)


def choose_tiling(product: Product, processors: int, card: str, kernel: str) -> Tiling:
    """The heuristic's settings, or those measured for `kernel` on this card."""
    tiling = _decoding_tiling(product, processors) if product.decoding else _plain_tiling(product, processors)
    how = product.plan and product.plan.weights
    problem = {
        "rows": bucket(product.rows),
        "weights": f"{product.outputs}x{product.inputs}",
        "dtypes": f"{product.x_dtype},{how.kind if how else 'float'}{product.bits}",
        "group": how.group if how else 0,
        # The choices follow the heuristic's, which may differ between the rows of one bucket.
        "from": f"{tiling.rows}x{tiling.columns}x{tiling.depth}",
    }
    columns = max(tiling.columns // 2, 2), 2 * tiling.columns
    return tuned(card, kernel, tiling, problem, columns=columns, warps=(4, 8, 16), depth=(1, 2, 4))


def _decoding_tiling(product: Product, processors: int) -> Tiling:
    """As many slices as the rows leave room for."""
    rows = min(bucket(product.rows), _MOST_ROWS)
    # A thread has eight loads of codes in flight. Without slices it has four, and `x` takes the other registers.
    tiling = Tiling(rows, min(QUADS * rows, 32), warps=4)
    if rows == 1 and product.inputs <= 4 * QUADS * product.step and product.outputs <= 32 * processors:
        # Half as wide, twice as many programs fit. All then start at once, and have less to do once their loads land.
        return tiling._replace(columns=4, registers=64)
    return _with_warps(tiling, product, 16 * processors // tiling.programs(product))


def _plain_tiling(product: Product, processors: int) -> Tiling:
    """The largest tile that leaves work for every processor. Two slices make a warp read whole lines."""
    rows = min(bucket(product.rows), _MOST_ROWS)
    tiling = Tiling(rows, min(QUADS * rows, 32 if rows <= QUADS else 16), warps=4, least_slices=2)
    while tiling.programs(product) < 0.9 * processors and tiling.columns * tiling.rows > 2:
        shorter, narrower = tiling._replace(rows=tiling.rows // 2), tiling._replace(columns=tiling.columns // 2)
        tiling = shorter if tiling.columns <= tiling.rows else narrower
    # With one row, further warps would take longer to meet than they save.
    tiling = _with_warps(tiling, product, min(16 * processors // tiling.programs(product), 8 * rows))
    runs = math.ceil(product.inputs / (tiling.warps * tiling.slices * product.step))
    most = max(_LOADS_IN_FLIGHT * QUADS // ((tiling.columns + tiling.rows) * tiling.slices), 1)
    # Only the programs that start at once have a kernel before them to wait for.
    ahead = bucket(_BYTES_AHEAD // min(product.outputs, 4 * processors * tiling.columns))
    return tiling._replace(depth=math.ceil(runs / math.ceil(runs / most)), ahead=min(ahead, product.row_bytes))


def _with_warps(tiling: Tiling, product: Product, most: int) -> Tiling:
    """Up to `most`, and up to 16, while all have steps to take."""
    while 2 * tiling.warps <= min(most, 16) and tiling.warps * tiling.slices * product.step < product.inputs:
        tiling = tiling._replace(warps=2 * tiling.warps)
    return tiling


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
