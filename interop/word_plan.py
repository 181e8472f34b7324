"""How the word kernel turns eight 4-bit codes at a time into 16-bit floats. `docs/kernels.md` has the reasons."""

import dataclasses

from .decoding_plan import Plan, twice

# The inputs that a warp takes at a time: 16 bytes of a row for each thread of a quad.
STEP = 128
MOST_ROWS = 16
# What memory delivers while a short kernel runs.
_EARLY_BYTES = 8 << 20


def by_words(plan: Plan, rows: int, inputs: int) -> bool:
    """Whether the word kernel takes a dense product: a few 16-bit rows by 4-bit codes, in whole steps."""
    how = plan.weights
    in_steps = inputs > 0 and inputs % STEP == 0 and (how.group % STEP == 0 or STEP % how.group == 0)
    return plan.x is None and how.pairs is not None and 0 < rows <= MOST_ROWS and in_steps


def early_steps(outputs: int, inputs: int) -> int:
    """How many steps of each row of weights to call into L2 while the kernel before still runs."""
    return min(_EARLY_BYTES // max(outputs * STEP // 2, 1), inputs // STEP)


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
    """Codes `i` and `i + 4` of `word ^ flip` become pair `i`, so `x` must be taken in that order too.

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
        run = min(how.group or STEP, STEP)
        if how.kind == "fp4":
            # nvfp4's scales are below 2**9, so they have room for most of the factor, which saves a product.
            factor, is_nvfp4 = 2.0 ** (bias - 1), how.group == 16
            size, sign, own = twice(7 << (mantissa - 1)), twice(0x8000), 1.0 if is_nvfp4 else factor
            bits = WordBits(tuple(Pair(mantissa - 1 - at, size, own, 12 - at, sign) for at in (0, 4, 8, 12)), run)
            return dataclasses.replace(bits, scale_factor=factor / 256, sum_factor=256.0) if is_nvfp4 else bits

        # A float's lowest 8 bits count multiples of its least subnormal, so both codes of a byte can stay in place.
        pairs = tuple(Pair(shift, twice(15 << at), 2.0 ** (bias - at)) for shift in (0, -8) for at in (0, 4))
        sign, unit = 8 if how.kind == "signed" else 0, 2.0 ** (1 - mantissa)
        bits = WordBits(pairs, run, twice(0x1111 * sign), offset=-(how.zero + sign) * unit, per_zero=-unit)
        if plan.dtype == "float16" and run < STEP:
            return dataclasses.replace(bits, code_factor=1 / unit)  # Or the scaled codes would underflow.
        return dataclasses.replace(bits, sum_factor=1 / unit)
