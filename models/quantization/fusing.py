"""Joining quantized matrices in host memory, into a fused projection or a stack of experts. No value changes."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...interop.formats import parse
from ..layers.quantized import Formats, Quantized, SideBySide


def by_rows(formats: Formats) -> Formats:
    """The formats in which no scale is shared between rows. Matrices that agree in these can be joined."""
    return dataclasses.replace(formats, weight=re.sub(r":\d+x", ":", formats.weight.replace(":tensor", ":row")))


def fuse(parts: Sequence[Quantized | NDArray[Any]]) -> Quantized | SideBySide:
    """Projections of one input, as one matrix if they are enough alike."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if (
        len(quantized) < len(parts)
        or len({by_rows(part.formats) for part in quantized}) > 1
        or not _share_order(quantized)
    ):
        return SideBySide([fuse([part]) if isinstance(part, Quantized) else part for part in parts])
    return concatenate(quantized if _blocks_line_up(quantized) else [with_row_scales(part) for part in quantized])


def stack_experts(ups: Sequence[Sequence[Quantized]], downs: Sequence[Quantized]) -> tuple[Quantized, Quantized]:
    """A layer's two stacks. `ups` has each expert's gate and up projection, as one matrix or two."""
    if not all(map(_share_order, ups)):
        raise ValueError("an expert's gate and up projections must have the same g_idx")
    if not all(_blocks_line_up([*parts, downs[0]], ends=2) for parts in ups) or len({d.formats for d in downs}) > 1:
        ups, downs = [list(map(with_row_scales, parts)) for parts in ups], list(map(with_row_scales, downs))
    joined = [_feeding(concatenate(parts), down.order) for parts, down in zip(ups, downs, strict=True)]
    return _stack(joined), _stack([down._replace(order=None) for down in downs])


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """The rows of matrices of one format and order. Their input takes the largest of their fixed scales."""
    first = parts[0]

    def rows(field: str) -> NDArray[Any] | None:
        arrays = [getattr(part, field) for part in parts]
        if arrays[0] is None:
            return None
        if field == "scales" and (len({array.dtype for array in arrays}) > 1 or _wants_float32(first)):
            arrays = [array.astype(np.float32) for array in arrays]
        return np.ascontiguousarray(np.concatenate(arrays))

    x_scale = None
    if first.x_scale is not None:
        x_scale = np.full((1, 1), max(part.x_scale.item() for part in parts if part.x_scale is not None), np.float32)
    codes, scales, zeros, output_scales = map(rows, ("codes", "scales", "zeros", "output_scales"))
    return first._replace(codes=codes, scales=scales, zeros=zeros, output_scales=output_scales, x_scale=x_scale)


def reordered(matrix: Quantized | NDArray[Any], rows: NDArray[Any]) -> Quantized | NDArray[Any]:
    """The matrix with its rows in another order. Blocks keep their scales if they move whole."""
    if not isinstance(matrix, Quantized):
        return matrix[rows]
    size = parse(matrix.formats.weight).rows or len(rows)
    blocks = rows[::size] // size
    if not np.array_equal(rows // size, blocks.repeat(size)):
        matrix, blocks = with_row_scales(matrix), rows
    picks = {"codes": rows, "output_scales": rows, "scales": blocks, "zeros": blocks}
    moved = {field: array[picks[field]] for field in picks if (array := getattr(matrix, field)) is not None}
    return matrix._replace(**moved)


def _wants_float32(matrix: Quantized) -> bool:
    """Scales that are few are widened once here, and those of groups are kept as small as they came."""
    form = parse(matrix.formats.weight)
    return form.rows != 1 or form.columns is None or matrix.scales.dtype.name in ("float64", "float8_e8m0fnu")


def _share_order(parts: Sequence[Quantized]) -> bool:
    return all(np.array_equal(part.order, parts[0].order) for part in parts)  # type: ignore[arg-type]


def _blocks_line_up(parts: Sequence[Quantized], ends: int = 1) -> bool:
    """Whether all have one format, and whole blocks. The last `ends` end a matrix, so theirs may be partial."""
    rows = parse(parts[0].formats.weight).rows
    is_whole = rows is not None and not any(len(part.codes) % rows for part in parts[:-ends])
    return is_whole and len({part.formats for part in parts}) == 1


def with_row_scales(matrix: Quantized) -> Quantized:
    """The same matrix, in a format in which no scale is shared between rows."""
    rows = len(matrix.codes)
    block = np.arange(rows) // (parse(matrix.formats.weight).rows or rows)
    zeros = None if matrix.zeros is None else matrix.zeros[block]
    return matrix._replace(formats=by_rows(matrix.formats), scales=matrix.scales[block], zeros=zeros)


def _feeding(up: Quantized, order: NDArray[Any] | None) -> Quantized:
    """Reorder both halves of `up`, so that the activation comes out as the next product wants it."""
    if order is None:
        return up
    rows = np.concatenate([order, order + len(order)])
    return up._replace(order=None).map(lambda array: array[rows])._replace(order=up.order)


def _stack(experts: Sequence[Quantized]) -> Quantized:
    whole = concatenate(experts)
    stacked = whole._replace(x_scale=None, order=None).map(
        lambda array: array.reshape(len(experts), -1, *array.shape[1:])
    )
    if orders := [expert.order for expert in experts if expert.order is not None]:
        usual = np.sort(orders[0])
        stacked = stacked._replace(order=np.stack([usual if each.order is None else each.order for each in experts]))
    return stacked._replace(x_scale=whole.x_scale)
