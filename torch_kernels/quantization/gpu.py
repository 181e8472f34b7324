"""How a matrix is cut into the quantizers' tiles, and how their kernels are launched."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...interop.formats import parse
from ..runtime import Strided, device_of, launch, strided, warps_for
from .epilogue import MAXIMA, Operands, Plan
from .kernels import maxima_kernel

# The elements of a tile, unless a scale or a norm needs more, and how many of them a thread takes.
TILE, PER_THREAD = 2048, 16
# A thread's adjacent elements make one store of codes.
RUN = 16
# The tile of the search of a whole tensor, whose few programs must keep memory busy.
_MAXIMA_TILE, _MAXIMA_PER_THREAD = 16384, 32
# With `counts`, this many programs for each processor stride over the rows, so that unused capacity costs nothing.
_COUNTED_PROGRAMS = 32


def plan_tiles(
    format: str,
    out: Tensor,
    *,
    static: bool,
    whole_rows: bool = False,
    tile: int = TILE,
    run: int = RUN,
    offsets: Tensor | None = None,
    unused_scale: float | None = None,
) -> Plan:
    """Cut `out` into tiles of about `tile` elements, which hold whole groups."""
    form = parse(format)
    width = out.shape[-1] * form.element.per_byte
    if static or form.rows is None:
        group = width if whole_rows else min(width, tile)
        groups = triton.cdiv(width, group)
    else:
        group, (_, groups) = min(form.columns or width, width), form.padded_scales_shape(1, width)
    tile_width, tile_groups = triton.next_power_of_2(group), triton.next_power_of_2(groups)
    if not whole_rows:
        tile_groups = min(tile_groups, max(tile // tile_width, 1))
    return Plan(
        form.rule(static),
        form.layout,
        width,
        group,
        groups,
        block=(form.rows, form.columns),
        tile=(max(tile // (tile_groups * tile_width), 1), tile_groups, tile_width),
        run=run,
        experts=0 if offsets is None else len(offsets) - 1,
        unused_scale=unused_scale,
        has_fp8=device_of(out).rounds_to_fp8,
    )


def as_operands(plan: Plan, out: Tensor, scales: Tensor, **vectors: Tensor | None) -> Operands:
    """The arrays as the epilogue takes them."""
    scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return Operands(
        by_expert(out.view(torch.uint8)),
        strided(scales) if out.ndim == 3 else Strided(scales, (0, *scales.stride())),
        zeros=None,
        scale_rows=len(scales) if plan.layout == "swizzled" else None,
        **{name: strided(vector) for name, vector in vectors.items()},
    )


def run(
    kernel: Any, plan: Plan, x: Tensor, operands: Operands, *, per_thread: int = PER_THREAD, **arguments: Any
) -> None:
    """Run `kernel` on every tile."""
    rows, (tile_rows, tile_groups, tile_width) = x.shape[-2], plan.tile
    # The padding of swizzled scales has programs too.
    down = triton.cdiv(operands.scale_rows if plan.layout == "swizzled" and not plan.experts else rows, tile_rows)
    across = triton.cdiv(plan.groups, tile_groups)
    grid = (down * across, 1)
    if (counts := arguments.get("counts")) is not None:
        programs, most = len(counts.base) * across, _COUNTED_PROGRAMS * device_of(x).processors
        grid = (programs, min(down, triton.cdiv(most, programs or 1)))
    warps = warps_for(tile_rows * tile_groups * tile_width, per_thread)
    launch(kernel, grid, warps=warps, x=by_expert(x), operands=operands, rows=rows, PLAN=plan, **arguments)


def maxima(x: Tensor) -> Tensor:
    """The largest magnitudes of some parts that cover `x`."""
    found = x.new_empty(MAXIMA.value, dtype=torch.float32)
    tile_width = min(triton.next_power_of_2(x.shape[1]), TILE)
    launch(
        maxima_kernel,
        (len(found),),
        warps=warps_for(_MAXIMA_TILE, _MAXIMA_PER_THREAD),
        x=strided(x),
        maxima=strided(found),
        rows=len(x),
        WIDTH=x.shape[1],
        TILE_ROWS=_MAXIMA_TILE // tile_width,
        TILE_WIDTH=tile_width,
    )
    return found


def by_expert(tensor: Tensor | None) -> Strided | None:
    """Give a matrix a leading axis, if it lacks one."""
    return None if tensor is None else Strided(tensor, (0, *tensor.stride())[-3:])
