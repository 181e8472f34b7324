"""Cutting a rank's share out of a matrix in host memory. No value changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...interop.formats import parse
from ..layers.quantized import Quantized
from ..sharding import Span
from .fusing import with_row_scales


def around(span: Span, multiple: int, size: int) -> slice:
    """The fewest whole blocks of an axis that cover a span. There is always one, even if the span is all padding."""
    start = min(span.start, size - 1) // multiple * multiple
    return slice(start, min(-(-max(span.stop, start + 1) // multiple) * multiple, size))


def cut(matrix: Quantized | NDArray[Any], axis: int, span: Span, size: int) -> Quantized | NDArray[Any]:
    """A span of a matrix's outputs (`axis` 0) or inputs. The matrix is some whole blocks of one with `size` of those.

    Every rank's share has one format, so blocks keep their scales only if no rank's span cuts one.
    """

    def part(array: NDArray[Any], unit: int = 1) -> NDArray[Any]:
        held = array[(*axis * [slice(None)], slice(span.start // unit, -(-span.stop // unit)))]
        widths = [(0, span.length // unit - held.shape[i] if i == axis else 0) for i in range(array.ndim)]
        return np.pad(held, widths) if span.padding else held

    if not isinstance(matrix, Quantized):
        return part(matrix)
    form = parse(matrix.formats.weight)
    units: dict[str, int | None]
    if axis:
        units = {"codes": form.element.per_byte, "scales": form.columns, "zeros": form.columns}
    else:
        if (rows := form.rows) is None or size % rows or span.length % rows:
            matrix, rows = with_row_scales(matrix), 1
        units = {"codes": 1, "output_scales": 1, "scales": rows, "zeros": rows}
    arrays = {field: getattr(matrix, field) for field in units}
    for field, unit in units.items():
        if unit and arrays[field] is not None:
            arrays[field] = part(arrays[field], unit)
    return matrix._replace(**arrays)
