"""Quantized formats, each described once for the quantizers, the products and the loader.

A format is named `element[:granularity][:modifier...]`, such as "fp8:row", "fp8:128x128", "uint4:128" or "nvfp4". A
value is `(code - zero) * scale`. Codes narrower than a byte are packed along a row into uint8, the first lowest.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

FP8 = "float8_e4m3fn"
# Swizzled scales lie in tiles of this many rows and groups.
SWIZZLE_ROWS, SWIZZLE_GROUPS = 128, 4
# A scale below this is 0, since some devices flush what arithmetic on it would give.
LEAST_SCALE = 2.0**-110
# A signed range narrower than this share of its magnitude is widened to include 0, which bounds the zero point.
LEAST_RANGE = 2.0**-13


class Element(NamedTuple):
    """A type of code.

    Attributes:
        kind: "fp8" (e4m3), "fp4" (E2M1), "signed" (two's complement) or "unsigned".
        group: the elements that share a scale, if the type fixes that.
        scale_dtype: likewise. A uint8 scale `b` stands for `2 ** (b - 127)`.
    """

    kind: str
    bits: int
    group: int | None = None
    scale_dtype: str | None = None

    @property
    def dtype(self) -> str:
        """The dtype of an array of codes."""
        return FP8 if self.kind == "fp8" else "int8" if (self.kind, self.bits) == ("signed", 8) else "uint8"

    @property
    def per_byte(self) -> int:
        """The codes in each element of that array."""
        return 8 // self.bits

    @property
    def zero(self) -> int:
        """The code of 0, unless there is an array of zero points."""
        return 2 ** (self.bits - 1) if self.kind == "unsigned" else 0

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that a code stands for, before scaling and without zero points."""
        if self.kind in ("fp8", "fp4"):
            return (-448.0, 448.0) if self.kind == "fp8" else (-6.0, 6.0)
        return -(2.0 ** (self.bits - 1)), 2.0 ** (self.bits - 1) - 1


ELEMENTS = {
    "fp8": Element("fp8", 8),
    "int8": Element("signed", 8),
    "int4": Element("signed", 4),
    "uint8": Element("unsigned", 8),
    "uint4": Element("unsigned", 4),
    "uint2": Element("unsigned", 2),
    "nvfp4": Element("fp4", 4, group=16, scale_dtype=FP8),
    "mxfp4": Element("fp4", 4, group=32, scale_dtype="uint8"),
}
MODIFIERS = {
    "asymmetric": "There are zero points, shaped as the scales.",
    "additive": "As asymmetric, but a value is `code * scale + zero`.",
    "ue8m0": "Scales are rounded up to a power of two.",
    "truncated": "Integer codes are rounded toward zero.",
    "packed": "As ue8m0, but the scales are exponent bytes in words of four: uint8 `[rows, words, 4]`, padded with 0.",
    "swizzled": "fp4's scales are padded with 0 to tiles of 128 rows by 4, each in the order that Blackwell reads.",
}
# Modifiers that carry a number, as in "fp8:128:min_amax=1e-6".
LIMITS = {
    "min_amax": "The least magnitude that a scale is made for: 1e-10 for groups, else 0.",
    "min_scale": "The least scale: `1 / (448 * 512)` for fp8 by row, else 1e-10 if it is a power of two, else 0.",
    "min_code": "The least code, if not the element's.",
    "max_code": "The greatest code, which the largest magnitude is mapped to.",
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a quantizer finds a format's scales and codes.

    Attributes:
        scales: "given", from the "amax" or the "range" of a block, or by the rule of "nvfp4" or "mxfp4".
        scaling: `x * (1 / scale)`, `x / scale` or `x * (max_code / amax)`. They differ near ties.
        zero: added to each code, if there are no zero points.
    """

    kind: str
    bits: int
    scales: Literal["given", "amax", "range", "nvfp4", "mxfp4"]
    scaling: Literal["reciprocal", "quotient", "ratio"]
    zero: int
    power_of_two: bool
    truncated: bool
    min_amax: float
    min_scale: float
    min_code: float
    max_code: float


class Format(NamedTuple):
    """How a matrix is quantized. A scale covers `rows` by `columns` of its elements, where None is all of them."""

    element: Element
    rows: int | None
    columns: int | None
    modifiers: tuple[str, ...] = ()
    limits: tuple[tuple[str, float], ...] = ()

    @property
    def has_zeros(self) -> bool:
        """Whether an array of zero points comes with the scales."""
        return "asymmetric" in self.modifiers or "additive" in self.modifiers

    def codes_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's codes."""
        return rows, columns // self.element.per_byte

    def scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales. The last block of each axis may be partial."""
        return -(-rows // self.rows) if self.rows else 1, -(-columns // self.columns) if self.columns else 1

    @property
    def layout(self) -> str:
        """How the scales are stored: "plain", "packed" or "swizzled"."""
        return "packed" if "packed" in self.modifiers else "swizzled" if "swizzled" in self.modifiers else "plain"

    def padded_scales_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """`scales_shape`, with the padding of the layout."""
        down, across = self.scales_shape(rows, columns)
        if self.layout == "swizzled":
            down += -down % SWIZZLE_ROWS
        return down, across if self.layout == "plain" else across + -across % SWIZZLE_GROUPS

    def rule(self, static: bool) -> Rule:
        """The arithmetic of a quantizer, which is `static` if it is given the scales. The defaults are vLLM's."""
        element, by_row = self.element, (self.rows, self.columns) == (1, None)
        scales = "range" if self.has_zeros else "amax"
        if element.kind == "fp4":
            scales = "nvfp4" if element.scale_dtype == FP8 else "mxfp4"
        scaling = "reciprocal"
        if element.dtype == "int8" and not self.modifiers and (static or (by_row and not self.limits)):
            scaling = "quotient" if static else "ratio"
        elif element.kind == "fp8" and by_row and not static:
            scaling = "quotient"
        shift = element.zero if self.has_zeros else 0
        power_of_two = "ue8m0" in self.modifiers or "packed" in self.modifiers
        limits = {
            "min_amax": 1e-10 if self.columns and scales == "amax" else 0.0,
            "min_scale": 1 / (448 * 512) if element.kind == "fp8" and by_row else 1e-10 if power_of_two else 0.0,
            "min_code": element.limits[0] + shift,
            "max_code": element.limits[1] + shift,
        }
        return Rule(
            element.kind,
            element.bits,
            "given" if static else scales,  # type: ignore[arg-type]
            scaling,  # type: ignore[arg-type]
            zero=element.zero - shift,
            power_of_two=power_of_two,
            truncated="truncated" in self.modifiers,
            **limits | dict(self.limits),
        )


def parse(text: str, name: str = "format") -> Format:
    """The format that `text` names. `name` is the argument to blame."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string such as 'fp8:row', got {type(text).__name__}")
    kind, *words = text.split(":")
    if kind not in ELEMENTS:
        raise ValueError(f"{name} must start with one of {', '.join(ELEMENTS)}, got {text!r}")
    element = ELEMENTS[kind]
    granularity, *words = [str(element.group), *words] if element.group else words or [""]
    sizes = granularity.split("x")
    if granularity not in ("tensor", "row") and (len(sizes) > 2 or not all(s.isdecimal() and int(s) for s in sizes)):
        raise ValueError(f"{name} must go on with :tensor, :row, a group as :128 or a block as :128x128, got {text!r}")
    if unknown := [word for word in words if word.split("=")[0] not in (LIMITS if "=" in word else MODIFIERS)]:
        choices = ", ".join([*MODIFIERS, *[f"{limit}=..." for limit in LIMITS]])
        raise ValueError(f"{name} has {unknown[0]!r}, which is not one of {choices}, in {text!r}")
    modifiers = tuple(sorted([word for word in words if "=" not in word]))
    limits = tuple([_limit(word, element, name) for word in sorted(words) if "=" in word])
    if granularity in ("tensor", "row"):
        return Format(element, 1 if granularity == "row" else None, None, modifiers, limits)
    return Format(element, int(sizes[0]) if len(sizes) > 1 else 1, int(sizes[-1]), modifiers, limits)


def _limit(word: str, element: Element, name: str) -> tuple[str, float]:
    limit, _, number = word.partition("=")
    lowest, highest = element.limits
    least, most = {"min_code": (lowest, 0), "max_code": (1, highest)}.get(limit, (0, 2.0**100))
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ValueError(f"{name} must have a {limit} from {least:g} to {most:g}, got {number!r}")
    return limit, value
