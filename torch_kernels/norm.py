"""RMS norm, with or without a residual. Bound by memory: each row is read once and stays in registers."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import norm as contracts
from ..interop.replay import replayed
from .runtime import Strided, allocate, launch, torch_op, warps_for
from .tiles import as_rows, at, await_inputs, row_counts, unravel_rows

__all__ = ["add_rms_norm", "rms_norm"]

# Narrow rows, such as heads, share a program until it has this many elements.
_MIN_TILE = 2048


@replayed
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Normalize float `x` `[..., width]` and scale it by `weight` `[width]`, or `1 + weight`. Overwrites only `out`."""
    [normed] = contracts.rms_norm(x, weight, eps=eps, zero_centered=zero_centered, out=out)
    out = allocate(normed, out, x)
    _rms_norm(x, None, weight, out, eps, zero_centered)
    return out


@replayed
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Overwrite `residual` with `x + residual`, both float `[..., width]`; return its `rms_norm` (in `out`) and it."""
    normed, _ = contracts.add_rms_norm(x, residual, weight, eps=eps, zero_centered=zero_centered, out=out)
    out = allocate(normed, out, x)
    _rms_norm(x, residual, weight, out, eps, zero_centered)
    return out, residual


@torch_op("residual", "out")
def _rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, out: Tensor, eps: float, zero_centered: bool
) -> None:
    rows, inner_sizes = row_counts(x)
    tile_width = triton.next_power_of_2(x.shape[-1])
    tile_rows = max(_MIN_TILE // tile_width, 1)
    launch(
        _rms_norm_kernel,
        (triton.cdiv(rows, tile_rows),),
        warps=warps_for(tile_rows * tile_width, per_thread=16),
        x=as_rows(x),
        residual=as_rows(residual),
        weight=as_rows(weight),
        out=as_rows(out),
        rows=rows,
        inner_sizes=inner_sizes,
        eps=eps,
        ZERO_CENTERED=zero_centered,
        WIDTH=x.shape[-1],
        TILE_ROWS=tile_rows,
        TILE_WIDTH=tile_width,
    )


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_kernel(
    x: Strided,
    residual: Strided | None,
    weight: Strided | None,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    eps: float,
    ZERO_CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_WIDTH)[None, :]
    index = unravel_rows(row, inner_sizes) + (column,)
    inside = (row < rows) & (column < WIDTH)
    await_inputs(PDL)

    values = tl.load(at(x, index), inside, 0.0).to(tl.float32)
    gain = 1.0
    if weight is not None:
        gain = tl.load(at(weight, index), inside).to(tl.float32) + ZERO_CENTERED
    if residual is not None:
        total = (values + tl.load(at(residual, index), inside, 0.0).to(tl.float32)).to(x.base.dtype.element_ty)
        tl.store(at(residual, index), total, inside)
        values = total.to(tl.float32)
    mean_square = tl.sum(values * values, 1, keep_dims=True) * (1 / WIDTH)
    tl.store(at(out, index), values * tl.rsqrt(mean_square + eps) * gain, inside)
