"""Two RMS norms in one launch. Bound by latency, or else by memory. A program takes one row of both."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import dual_norm as contracts
from ..interop.formats import parse
from ..interop.replay import replayed
from .cache.codes import as_operand
from .quantization import codes
from .runtime import Strided, allocate, device_of, launch, strided, torch_op, warps_for
from .tiles import at, await_inputs, columns

__all__ = ["dual_rms_norm"]


@replayed
def dual_rms_norm(
    x: Tensor,
    first_weight: Tensor,
    second_weight: Tensor,
    *,
    second: Tensor | None = None,
    eps: float = 1e-6,
    second_eps: float | None = None,
    format: str | None = None,
) -> tuple[Tensor, ...]:
    """Normalize two runs of the columns of float `x` `[rows, columns]`, each as wide as its weight, into new arrays."""
    described = contracts.dual_rms_norm(
        x, first_weight, second_weight, second=second, eps=eps, second_eps=second_eps, format=format
    )
    results = [allocate(result, None, x) for result in described]
    scales, second_eps = results[1] if format else None, eps if second_eps is None else second_eps
    _dual_rms_norm(x, second, first_weight, second_weight, results[0], scales, results[-1], eps, second_eps, format)
    return tuple(results)


@torch_op("first_out", "scales", "second_out")
def _dual_rms_norm(
    x: Tensor,
    second: Tensor | None,
    first_weight: Tensor,
    second_weight: Tensor,
    first_out: Tensor,
    scales: Tensor | None,
    second_out: Tensor,
    eps: float,
    second_eps: float,
    format: str | None,
) -> None:
    width, second_width = len(first_weight), len(second_weight)
    launch(
        _dual_rms_norm_kernel,
        (len(x),),
        warps=warps_for(triton.next_power_of_2(max(width, second_width)), per_thread=32),
        x=strided(x),
        second=strided(x[:, width:] if second is None else second),
        first_weight=strided(first_weight),
        second_weight=strided(second_weight),
        first_out=strided(as_operand(first_out)),
        scales=strided(scales),
        second_out=strided(second_out),
        eps=eps,
        second_eps=second_eps,
        WIDTH=width,
        SECOND_WIDTH=second_width,
        GROUP=format and parse(format).columns,
        RULE=format and parse(format).rule(static=False),
        HAS_FP8=device_of(x).rounds_to_fp8,
    )


@triton.jit
def _dual_rms_norm_kernel(
    x: Strided,
    second: Strided,
    first_weight: Strided,
    second_weight: Strided,
    first_out: Strided,
    scales: Strided | None,
    second_out: Strided,
    eps: float,
    second_eps: float,
    WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    RULE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column, second_column = tl.program_id(0), columns(WIDTH), columns(SECOND_WIDTH)
    await_inputs(PDL)

    first = _load(x, first_weight, row, WIDTH)
    other = _load(second, second_weight, row, SECOND_WIDTH)
    values, others = _normed(first, eps, WIDTH), _normed(other, second_eps, SECOND_WIDTH)
    tl.store(at(second_out, (row, second_column)), others, second_column < SECOND_WIDTH)
    if scales is not None:
        values = _quantized(values.to(x.base.dtype.element_ty), scales, row, WIDTH, GROUP, RULE, HAS_FP8)
    tl.store(at(first_out, (row, column)), values, column < WIDTH)


@triton.jit
def _load(x: Strided, weight: Strided, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    column = columns(WIDTH)
    return tl.load(at(x, (row, column)), column < WIDTH, 0.0), tl.load(at(weight, (column,)), column < WIDTH, 0.0)


@triton.jit
def _normed(loaded: tl.tuple, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    values, gain = loaded[0].to(tl.float32), loaded[1].to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1 / WIDTH) + eps) * gain


@triton.jit
def _quantized(
    values: tl.tensor,
    scales: Strided,
    row: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    RULE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Store a row's scales, and return the bytes of its codes."""
    GROUPS: tl.constexpr = 1 if GROUP is None else values.shape[1] // GROUP
    groups, group = values.to(tl.float32).reshape(GROUPS, values.shape[1] // GROUPS), tl.arange(0, GROUPS)[:, None]
    scale, factor = codes.symmetric_scale(tl.max(tl.abs(groups), 1, keep_dims=True), None, RULE, tl.float32, HAS_FP8)
    tl.store(at(scales, (row, group)), scale, group * groups.shape[1] < WIDTH)
    scaled = codes.quotient(groups, scale, factor) if RULE.scaling == "quotient" else groups * factor
    return codes.encoded(scaled, None, RULE, HAS_FP8).to(tl.uint8).reshape(values.shape)
