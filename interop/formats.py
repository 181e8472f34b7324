"""Quantized formats, each described once for the quantizers, the products and the loader.

A format is named `element[:granularity][:modifier...]`, such as "fp8:row", "fp8:128x128", "uint4:128" or "nvfp4". A
value is `(code - zero) * scale`. Codes narrower than a byte are packed along a row into uint8, the first lowest.
"""

import re
from typing import NamedTuple

FP8 = "float8_e4m3fn"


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
}


class Format(NamedTuple):
    """How a matrix is quantized. A scale covers `rows` by `columns` of its elements, where None is all of them."""

    element: Element
    rows: int | None
    columns: int | None
    modifiers: tuple[str, ...] = ()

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


def parse(text: str, name: str = "format") -> Format:
    """The format that `text` names. `name` is the argument to blame."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string such as 'fp8:row', got {type(text).__name__}")
    kind, *words = text.split(":")
    if kind not in ELEMENTS:
        raise ValueError(f"{name} must start with one of {', '.join(ELEMENTS)}, got {text!r}")
    element = ELEMENTS[kind]
    granularity = str(element.group) if element.group else words.pop(0) if words else ""
    if not re.fullmatch(r"tensor|row|([1-9]\d*x)?[1-9]\d*", granularity):
        raise ValueError(f"{name} must go on with :tensor, :row, a group as :128 or a block as :128x128, got {text!r}")
    if unknown := [word for word in words if word not in MODIFIERS]:
        raise ValueError(f"{name} has {unknown[0]!r}, which is not one of {', '.join(MODIFIERS)}, in {text!r}")
    if granularity in ("tensor", "row"):
        return Format(element, 1 if granularity == "row" else None, None, tuple(sorted(words)))
    rows, _, columns = granularity.rpartition("x")
    return Format(element, int(rows or 1), int(columns), tuple(sorted(words)))
