"""How the word kernel divides a product, and decodes a word of codes at a time. `docs/kernels.md` has the reasons."""

import dataclasses
import math
from typing import NamedTuple

from .decoding_plan import Plan, twice

# The quads of threads in a warp. The tensor cores give each a row of both operands.
QUADS = 8
MOST_ROWS = 16


def step_of(plan: Plan) -> int:
    """The inputs that a quad takes at a time: 16 bytes of codes for each of its threads."""
    return 4 * 16 * 8 // plan.weights.bits


def by_words(plan: Plan, rows: int, inputs: int) -> bool:
    """Whether the word kernel takes a dense product: a few 16-bit rows by 4- or 8-bit codes, in whole steps."""
    how, step = plan.weights, step_of(plan)
    in_steps = inputs > 0 and inputs % step == 0 and (how.group % step == 0 or step % how.group == 0)
    return plan.x is None and how.narrow and how.bits in (4, 8) and 0 < rows <= MOST_ROWS and in_steps


class Tiling(NamedTuple):
    """Launch settings. A program has `columns` rows of weights, and each warp takes `slices` steps of them a turn."""

    columns: int
    slices: int
    warps: int
    step: int

    @property
    def turn(self) -> int:
        """The inputs that a program takes at a time."""
        return self.warps * self.slices * self.step


def choose_tiling(rows: int, outputs: int, inputs: int, step: int, processors: int) -> Tiling:
    """As many slices as the rows leave room for, and up to 16 warps for each processor."""
    slices = max(QUADS >> (rows - 1).bit_length(), 1)
    # A thread has eight loads of codes in flight. Without slices it has four, and `x` takes the other registers.
    tiling = Tiling(min(64 // slices, 32), slices, warps=4, step=step)
    if rows == 1 and inputs <= tiling.turn and outputs <= 32 * processors:
        # Half as wide, twice as many programs fit. All then start at once, and have less to do once their loads land.
        return tiling._replace(columns=4)
    most_warps = min(16 * processors // max(math.ceil(outputs / tiling.columns), 1), 16)
    while 2 * tiling.warps <= most_warps and tiling.turn < inputs:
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
        step, places = step_of(plan), range(0, 16, how.bits)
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
