"""The quantizers, alone or after a norm or an activation. Bound by memory: `x` is read once, into registers."""

from torch import Tensor

from ...interop.contracts import quantization as contracts
from ...interop.contracts.activation import Activation, Formula, Gate
from ...interop.formats import parse
from ...interop.plans.quantization import SMALL_RUN, SMALL_TILE, in_small_tiles, prefetched_row
from ...interop.replay import replayed
from ..activation import as_constant
from ..runtime import Strided, allocate, device_of, strided, torch_op
from ..threads import lies_in_runs
from . import gpu, kernels

__all__ = ["activate_and_quantize", "norm_and_quantize", "quantize"]

# With a residual, a thread takes fewer adjacent elements, or they would go through shared memory.
_RESIDUAL_RUN = 8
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
        maxima = gpu.maxima(x)
    plan = gpu.plan_tiles(format, out, static=scales is not None, offsets=offsets)
    vectors = {"global_scale": global_scale, "max_amax": max_amax, "offsets": offsets, "scale_offsets": scale_offsets}
    operands = gpu.as_operands(plan, out, _either(scales, out_scales), maxima=maxima, **vectors)
    operands = operands._replace(zeros=gpu.by_expert(out_zeros if zeros is None else zeros))
    gpu.run(kernels.quantize_kernel, plan, x, operands)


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
    plan = gpu.plan_tiles(
        format, out, static=scales is not None, whole_rows=True, run=gpu.RUN if residual is None else _RESIDUAL_RUN
    )
    prefetches = residual is None and plan.tile[0] == 1 and device_of(x).capability >= 90 and lies_in_runs(x)
    later = prefetched_row(len(x), x.shape[1] * x.itemsize) if prefetches else 0
    gpu.run(
        kernels.norm_and_quantize_kernel,
        plan,
        x,
        gpu.as_operands(plan, out, _either(scales, out_scales), global_scale=global_scale, max_amax=max_amax),
        residual=gpu.by_expert(residual),
        weight=None if weight is None else Strided(weight, (0, 0, *weight.stride())),
        eps=eps,
        ZERO_CENTERED=zero_centered,
        ROUND_TWICE=round_twice,
        LATER=later,
        per_thread=_PER_THREAD_OF_WIDE if residual is None and plan.width > _WIDE_ROW else gpu.PER_THREAD,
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
    tile, run = (SMALL_TILE, SMALL_RUN) if small else (gpu.TILE, gpu.RUN)
    plan = gpu.plan_tiles(
        format, out, static=scales is not None, tile=tile, run=run, offsets=offsets, unused_scale=unused_scale
    )
    vectors = {"global_scale": global_scale, "max_scale": max_scale, "offsets": offsets, "scale_offsets": scale_offsets}
    gpu.run(
        kernels.activate_and_quantize_kernel,
        plan,
        x,
        gpu.as_operands(plan, out, _either(scales, out_scales), **vectors),
        per_thread=run,
        counts=strided(counts),
        ROWS_PER_COUNT=rows_per_count,
        ROUNDED=rounded,
        FORMULA=as_constant(Formula(activation, gate, limit, alpha, beta)),  # type: ignore[arg-type]
    )


def _either(given: Tensor | None, new: Tensor | None) -> Tensor:
    either = new if given is None else given
    assert either is not None
    return either
