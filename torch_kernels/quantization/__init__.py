"""The quantizers, alone or after a norm or an activation. Bound by memory: `x` is read once, into registers."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...interop.contracts import quantization as contracts
from ...interop.contracts.activation import Activation, Formula, Gate
from ...interop.formats import parse
from ...interop.quantization_plan import SMALL_RUN, SMALL_TILE, in_small_tiles, prefetched_row
from ...interop.replay import replayed
from ..activation import as_constant
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op, warps_for
from ..threads import lies_in_runs
from . import kernels
from .epilogue import MAXIMA, Operands, Plan

__all__ = ["activate_and_quantize", "norm_and_quantize", "quantize"]

# The elements of a tile, unless a scale or a norm needs more, and how many of them a thread takes.
_TILE, _PER_THREAD = 2048, 16
# A thread's adjacent elements make one store of codes. A residual's are fewer, or they would go through shared memory.
_RUN, _RESIDUAL_RUN = 16, 8
# The tile of the search of a whole tensor, whose few programs must keep memory busy.
_MAXIMA_TILE, _MAXIMA_PER_THREAD = 16384, 32
# With `counts`, this many programs for each processor stride over the rows, so that unused capacity costs nothing.
_COUNTED_PROGRAMS = 32
# A norm's sum costs a thread as many instructions as 16 elements do, so it takes more of a wide row, in any batch.
_WIDE_ROW, _PER_THREAD_OF_WIDE = 4096, 32


@replayed
def quantize(
    x: Tensor,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    *,
    format: str,
    global_scale: Tensor | None = None,
    max_amax: Tensor | None = None,
    offsets: Tensor | None = None,
    scale_offsets: Tensor | None = None,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
    out_zeros: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the codes, scales and any zero points of float `[rows, columns]`. Overwrites only the `out` buffers."""
    codes, new_scales, new_zeros = contracts.quantize(
        x,
        scales,
        zeros,
        format=format,
        global_scale=global_scale,
        max_amax=max_amax,
        offsets=offsets,
        scale_offsets=scale_offsets,
        out=out,
        out_scales=out_scales,
        out_zeros=out_zeros,
    )
    out = allocate(codes, out, x)
    if scales is None:
        out_scales = allocate(new_scales, out_scales, x)
        out_zeros = None if new_zeros is None else allocate(new_zeros, out_zeros, x)
    _quantize(x, scales, zeros, global_scale, max_amax, offsets, scale_offsets, out, out_scales, out_zeros, format)
    return out, _either(scales, out_scales), out_zeros if zeros is None else zeros


@replayed
def norm_and_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    format: str,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    round_twice: bool = False,
    global_scale: Tensor | None = None,
    max_amax: Tensor | None = None,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize the RMS norm of float `[rows, columns]`. Overwrites `residual` with the sum, and the `out` buffers."""
    codes, new_scales, _ = contracts.norm_and_quantize(
        x,
        weight,
        scales,
        format=format,
        residual=residual,
        eps=eps,
        zero_centered=zero_centered,
        round_twice=round_twice,
        global_scale=global_scale,
        max_amax=max_amax,
        out=out,
        out_scales=out_scales,
    )
    out = allocate(codes, out, x)
    if scales is None:
        out_scales = allocate(new_scales, out_scales, x)
    _norm_and_quantize(
        x, weight, scales, global_scale, max_amax, residual, out, out_scales, format, eps, zero_centered, round_twice
    )
    return out, _either(scales, out_scales), residual


@replayed
def activate_and_quantize(
    x: Tensor,
    scales: Tensor | None = None,
    *,
    format: str,
    activation: Activation = "silu",
    gate: Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    rounded: bool = True,
    global_scale: Tensor | None = None,
    max_scale: Tensor | None = None,
    offsets: Tensor | None = None,
    scale_offsets: Tensor | None = None,
    counts: Tensor | None = None,
    rows_per_count: int = 1,
    unused_scale: float | None = None,
    out: Tensor | None = None,
    out_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `activation(gate) * up` of float `[rows, 2 * columns]`. Overwrites only the `out` buffers."""
    codes, new_scales = contracts.activate_and_quantize(
        x,
        scales,
        format=format,
        activation=activation,
        gate=gate,
        limit=limit,
        alpha=alpha,
        beta=beta,
        rounded=rounded,
        global_scale=global_scale,
        max_scale=max_scale,
        offsets=offsets,
        scale_offsets=scale_offsets,
        counts=counts,
        rows_per_count=rows_per_count,
        unused_scale=unused_scale,
        out=out,
        out_scales=out_scales,
    )
    out = allocate(codes, out, x)
    if scales is None:
        out_scales = allocate(new_scales, out_scales, x)
    arrays = x, scales, global_scale, max_scale, offsets, scale_offsets, counts, out, out_scales
    _activate_and_quantize(*arrays, format, activation, gate, limit, alpha, beta, rounded, rows_per_count, unused_scale)
    return out, _either(scales, out_scales)


@torch_op("out", "out_scales", "out_zeros")
def _quantize(
    x: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    max_amax: Tensor | None,
    offsets: Tensor | None,
    scale_offsets: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None,
    out_zeros: Tensor | None,
    format: str,
) -> None:
    maxima = None
    if out_scales is not None and parse(format).rows is None:
        if not len(x):
            out_scales.zero_()
            return
        maxima = _maxima(x)
    plan = _plan(format, out, static=scales is not None, offsets=offsets)
    vectors = {"global_scale": global_scale, "max_amax": max_amax, "offsets": offsets, "scale_offsets": scale_offsets}
    operands = _operands(plan, out, _either(scales, out_scales), maxima=maxima, **vectors)
    operands = operands._replace(zeros=_by_expert(out_zeros if zeros is None else zeros))
    _launch(kernels.quantize_kernel, plan, x, operands)


@torch_op("residual", "out", "out_scales")
def _norm_and_quantize(
    x: Tensor,
    weight: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    max_amax: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None,
    format: str,
    eps: float,
    zero_centered: bool,
    round_twice: bool,
) -> None:
    plan = _plan(
        format, out, static=scales is not None, whole_rows=True, run=_RUN if residual is None else _RESIDUAL_RUN
    )
    prefetches = residual is None and plan.tile[0] == 1 and device_of(x).capability >= 90 and lies_in_runs(x)
    later = prefetched_row(len(x), x.shape[1] * x.itemsize) if prefetches else 0
    _launch(
        kernels.norm_kernel,
        plan,
        x,
        _operands(plan, out, _either(scales, out_scales), global_scale=global_scale, max_amax=max_amax),
        residual=_by_expert(residual),
        weight=None if weight is None else Strided(weight, (0, 0, *weight.stride())),
        eps=eps,
        ZERO_CENTERED=zero_centered,
        ROUND_TWICE=round_twice,
        LATER=later,
        per_thread=_PER_THREAD_OF_WIDE if residual is None and plan.width > _WIDE_ROW else _PER_THREAD,
    )


@torch_op("out", "out_scales")
def _activate_and_quantize(
    x: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    max_scale: Tensor | None,
    offsets: Tensor | None,
    scale_offsets: Tensor | None,
    counts: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None,
    format: str,
    activation: str,
    gate: str,
    limit: float | None,
    alpha: float,
    beta: float,
    rounded: bool,
    rows_per_count: int,
    unused_scale: float | None,
) -> None:
    small = counts is None and in_small_tiles(parse(format), scales is not None, out.numel())
    tile, run = (SMALL_TILE, SMALL_RUN) if small else (_TILE, _RUN)
    plan = _plan(format, out, static=scales is not None, tile=tile, run=run, offsets=offsets, unused_scale=unused_scale)
    vectors = {"global_scale": global_scale, "max_scale": max_scale, "offsets": offsets, "scale_offsets": scale_offsets}
    _launch(
        kernels.activation_kernel,
        plan,
        x,
        _operands(plan, out, _either(scales, out_scales), **vectors),
        per_thread=run,
        counts=strided(counts),
        ROWS_PER_COUNT=rows_per_count,
        ROUNDED=rounded,
        FORMULA=as_constant(Formula(activation, gate, limit, alpha, beta)),  # type: ignore[arg-type]
    )


def _plan(
    format: str,
    out: Tensor,
    *,
    static: bool,
    whole_rows: bool = False,
    tile: int = _TILE,
    run: int = _RUN,
    offsets: Tensor | None = None,
    unused_scale: float | None = None,
) -> Plan:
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


def _operands(plan: Plan, out: Tensor, scales: Tensor, **vectors: Tensor | None) -> Operands:
    scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return Operands(
        _by_expert(out.view(torch.uint8)),
        strided(scales) if out.ndim == 3 else Strided(scales, (0, *scales.stride())),
        zeros=None,
        scale_rows=len(scales) if plan.layout == "swizzled" else None,
        **{name: strided(vector) for name, vector in vectors.items()},
    )


def _launch(
    kernel: Any, plan: Plan, x: Tensor, operands: Operands, *, per_thread: int = _PER_THREAD, **arguments: Any
) -> None:
    rows, (tile_rows, tile_groups, tile_width) = x.shape[-2], plan.tile
    # The padding of swizzled scales has programs too.
    down = triton.cdiv(operands.scale_rows if plan.layout == "swizzled" and not plan.experts else rows, tile_rows)
    across = triton.cdiv(plan.groups, tile_groups)
    grid = (down * across, 1)
    if (counts := arguments.get("counts")) is not None:
        programs, most = len(counts.base) * across, _COUNTED_PROGRAMS * device_of(x).processors
        grid = (programs, min(down, triton.cdiv(most, programs or 1)))
    warps = warps_for(tile_rows * tile_groups * tile_width, per_thread)
    launch(kernel, grid, warps=warps, x=_by_expert(x), operands=operands, rows=rows, PLAN=plan, **arguments)


def _maxima(x: Tensor) -> Tensor:
    maxima = x.new_empty(MAXIMA.value, dtype=torch.float32)
    tile_width = min(triton.next_power_of_2(x.shape[1]), _TILE)
    launch(
        kernels.maxima_kernel,
        (len(maxima),),
        warps=warps_for(_MAXIMA_TILE, _MAXIMA_PER_THREAD),
        x=strided(x),
        maxima=strided(maxima),
        rows=len(x),
        WIDTH=x.shape[1],
        TILE_ROWS=_MAXIMA_TILE // tile_width,
        TILE_WIDTH=tile_width,
    )
    return maxima


def _by_expert(tensor: Tensor | None) -> Strided | None:
    """Give a matrix a leading axis, if it lacks one."""
    return None if tensor is None else Strided(tensor, (0, *tensor.stride())[-3:])


def _either(given: Tensor | None, new: Tensor | None) -> Tensor:
    either = new if given is None else given
    assert either is not None
    return either
