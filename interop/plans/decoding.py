"""How a product's quantized operands become what a kernel multiplies. `docs/kernels.md` has the reasons."""

import dataclasses
import math
from typing import Literal, NamedTuple

from ..contracts.checks import FLOATS, Array, dtype_name
from ..formats import FP8, Element, Format, parse

# The narrowest operands that a kernel can multiply.
type Narrowest = Literal["8-bit", "bfloat16", "float32"]

ALL_ROWS = 2**30
# The tensor cores sum this many 8-bit products at a time.
_LEAST_STEP, _MOST_STEP = 32, 128


@dataclasses.dataclass(frozen=True)
class PairBits:
    """How two 4-bit codes, one at the bottom of each half of a word, become two 16-bit floats.

    The floats' bits are `base ^ (word << shift & mask) ^ (word << 12 & signs)`. A code then stands for
    `(float - offset) * factor`, with no rounding.
    """

    dtype: str
    base: int
    shift: int
    mask: int
    signs: int
    offset: float
    factor: float

    @staticmethod
    def of(element: Element, zero: int, dtype: str) -> "PairBits":
        """For codes of which `zero` stands for 0."""
        mantissa, bias = (7, 127) if dtype == "bfloat16" else (10, 15)
        if element.kind == "fp4":
            # Under a float's sign and lowest exponents, a code is its value times a power of two, even if subnormal.
            return PairBits(
                dtype,
                0,
                mantissa - 1,
                twice(7 << (mantissa - 1)),
                twice(0x8000),
                offset=0.0,
                factor=2.0 ** (bias - 1),
            )
        # In the mantissa of a power of two that is large enough, an integer is a float already.
        sign = 8 if element.kind == "signed" else 0
        base = twice((bias + mantissa) << mantissa | sign)
        return PairBits(dtype, base, 0, twice(15), signs=0, offset=2.0**mantissa + sign + zero, factor=1.0)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """What a kernel does with one operand.

    Attributes:
        rows: how many rows share a scale.
        group: how many inputs do, or 0 for all.
        stage: where scales are applied: to each "code", to each "step"'s partial sums, or to the whole "sum".
        to_fp8: whether a scaled code is rounded to fp8.
        as_stored: whether the codes go to the tensor cores untouched.
        narrow: whether decoding needs nothing wider than the operands' own 16-bit dtype.
        pairs: if so, and if the codes have 4 bits, how to decode two at a time.
    """

    kind: str
    bits: int
    zero: int
    additive: bool
    rows: int
    group: int
    stage: Literal["code", "step", "sum"]
    to_fp8: bool
    as_stored: bool
    narrow: bool
    pairs: PairBits | None


class Plan(NamedTuple):
    """The dtype of the operands, their decodings (None for a float `x`), and the inputs of a step, if any is scaled."""

    dtype: str
    x: Decoding | None
    weights: Decoding
    step: int

    @property
    def itemsize(self) -> int:
        """The bytes of an operand."""
        return {"float32": 4, "bfloat16": 2, "float16": 2}.get(self.dtype, 1)


class Scaling(NamedTuple):
    """The arrays that come with an operand's codes. Those of weights have a leading axis for the matrix.

    Attributes:
        scales: `[blocks down, blocks across]`.
        zeros: likewise, for weights.
        output_scales: for weights, a column with a further factor of each output, or of all.
        offsets: a column. Each integer sum loses its output's entry times its row's, which is a zero point of `x`.
        divisor: for nvfp4 `x`, its global scale, `[1, 1]`.
    """

    scales: Array
    zeros: Array = None
    output_scales: Array = None
    offsets: Array = None
    divisor: Array = None


class Quantization(NamedTuple):
    """All of a quantized product but its codes. A float `x` has no format and no scaling."""

    form: Format
    scaling: Scaling
    x_dtype: str
    x_form: Format | None
    x_scaling: Scaling | None

    @staticmethod
    def of(weight_format: str, x_format: str | None, x: Array, scaling: Scaling, x_scaling: Scaling) -> "Quantization":
        """From an op's arguments, where `output_scales` and `offsets` are not yet columns."""
        output_scales, offsets = (
            None if row is None else row[..., None] for row in (scaling.output_scales, scaling.offsets)
        )
        x_form, scaling = x_format and parse(x_format), scaling._replace(output_scales=output_scales, offsets=offsets)
        return Quantization(parse(weight_format), scaling, dtype_name(x), x_form or None, x_scaling if x_form else None)

    def plan(self, narrowest: Narrowest) -> Plan:
        """The narrowest operands, down to `narrowest`, that hold the codes."""
        form, x_form, element, (scales, zeros, *_) = self.form, self.x_form, self.form.element, self.scaling
        whole_zeros = zeros is None or dtype_name(zeros) not in FLOATS
        if x_form is None:
            dtype = "float32" if narrowest == "float32" else self.x_dtype
            return Plan(dtype, None, _decoding(form, dtype, "code", in_pairs=whole_zeros), step=0)

        is_integer = element.kind in ("signed", "unsigned") and whole_zeros
        # Up to 16, integers are exact in fp8 too.
        fits = x_form.element.bits == 8 and (element == x_form.element or (is_integer and element.bits <= 4))
        to_fp8 = (self.x_dtype, element.kind, element.bits, dtype_name(scales)) == (FP8, "signed", 4, FP8)
        groups = math.gcd(x_form.columns or 0, 0 if to_fp8 else form.columns or 0)
        if narrowest == "float32" or not fits or groups % _LEAST_STEP:
            dtype = "float32" if narrowest == "float32" else "bfloat16"
            weights = _decoding(form, dtype, "code", to_fp8=to_fp8, in_pairs=whole_zeros and not to_fp8)
            return Plan(dtype, _decoding(x_form, dtype, "code", in_pairs=True), weights, step=0)
        dtype, step = self.x_dtype if narrowest == "8-bit" else "bfloat16", groups and math.gcd(groups, _MOST_STEP)
        return Plan(dtype, _decoding(x_form, dtype, "step"), _decoding(form, dtype, "step", to_fp8=to_fp8), step)


def decoding_in_full(form: Format) -> Decoding:
    """Codes to their values, with nothing left for later."""
    return dataclasses.replace(_decoding(form, "float32", "code"), stage="code")


def _decoding(
    form: Format, dtype: str, groups_at: Literal["code", "step"], *, to_fp8: bool = False, in_pairs: bool = False
) -> Decoding:
    element, additive = form.element, "additive" in form.modifiers
    zero, narrow = 0 if form.has_zeros else element.zero, in_pairs and dtype in ("bfloat16", "float16")
    return Decoding(
        element.kind,
        element.bits,
        zero,
        additive,
        form.rows or ALL_ROWS,
        form.columns or 0,
        stage="code" if additive or to_fp8 else groups_at if form.columns else "sum",
        to_fp8=to_fp8,
        as_stored=element.dtype == dtype,
        narrow=narrow,
        pairs=PairBits.of(element, zero, dtype) if narrow and element.bits == 4 else None,
    )


def twice(half: int) -> int:
    """An int32 with these bits in each half."""
    return (half * 0x10001 + 2**31) % 2**32 - 2**31
