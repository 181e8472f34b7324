"""The gated RMS norm. Bound by memory: each group of a row is read once and stays in registers."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import gated_norm as contracts
from ...interop.contracts.gated_norm import GateActivation
from ...interop.replay import replayed
from ..runtime import Strided, allocate, launch, strided, torch_op, warps_for
from ..tiles import as_rows, at, await_inputs, columns, row_counts, unravel_rows
from .gates import sigmoid, silu

__all__ = ["gated_rms_norm"]

# Narrow groups, such as heads, share a program until it has this many elements.
_MIN_TILE, _PER_THREAD = 2048, 16


@replayed
def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Normalize float `x` `[..., width]`, scale it by `weight` `[width]`, and gate it. Overwrites only `out`."""
    [normed] = contracts.gated_rms_norm(
        x,
        gate,
        weight,
        bias=bias,
        eps=eps,
        group_size=group_size,
        activation=activation,
        gate_first=gate_first,
        out=out,
    )
    out = allocate(normed, out, x)
    _gated_rms_norm(x, gate, weight, bias, out, eps, group_size or x.shape[-1], activation, gate_first)
    return out


@torch_op("out")
def _gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    eps: float,
    size: int,
    activation: str,
    gate_first: bool,
) -> None:
    launch_norm(x, gate, weight, bias, out, eps, size, activation, gate_first=gate_first)


def launch_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    eps: float,
    size: int,
    activation: str,
    *,
    gate_first: bool = False,
    keeps_zeros: bool = False,
) -> None:
    """With `keeps_zeros`, a zero stays one whatever its gate, which in a padding row may be NaN."""
    rows, inner_sizes = row_counts(x)
    groups, tile_width = x.shape[-1] // size, triton.next_power_of_2(size)
    tile_rows = max(_MIN_TILE // tile_width, 1)
    launch(
        _gated_rms_norm_kernel,
        (triton.cdiv(rows, tile_rows) * groups,),
        warps=warps_for(tile_rows * tile_width, _PER_THREAD),
        x=as_rows(x),
        gate=as_rows(gate),
        weight=strided(weight),
        bias=strided(bias),
        out=as_rows(out),
        rows=rows,
        eps=eps,
        inner_sizes=inner_sizes,
        ACTIVATION=activation,
        GATE_FIRST=gate_first,
        KEEPS_ZEROS=keeps_zeros,
        SIZE=size,
        GROUPS=groups,
        TILE_ROWS=tile_rows,
    )


@triton.jit(do_not_specialize=["rows"])
def _gated_rms_norm_kernel(
    x: Strided,
    gate: Strided | None,
    weight: Strided,
    bias: Strided | None,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    eps: float,
    ACTIVATION: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    KEEPS_ZEROS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0) // GROUPS * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column, in_group = tl.program_id(0) % GROUPS * SIZE + columns(SIZE), columns(SIZE) < SIZE
    index, inside = unravel_rows(row, inner_sizes) + (column,), (row < rows) & in_group
    await_inputs(PDL)

    values, factor = tl.load(at(x, index), inside, 0.0).to(tl.float32), 1.0
    is_zero = values == 0
    gain = tl.load(at(weight, (column,)), in_group).to(tl.float32)
    if gate is not None:
        factor = tl.load(at(gate, index), inside, 0.0).to(tl.float32)
        factor = silu(factor) if ACTIVATION == "silu" else sigmoid(factor)
    if GATE_FIRST:
        values *= factor
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1 / SIZE) + eps) * gain
    if bias is not None:
        values += tl.load(at(bias, (column,)), in_group).to(tl.float32)
    values = values if GATE_FIRST else values * factor
    tl.store(at(out, index), tl.where(is_zero, 0.0, values) if KEEPS_ZEROS else values, inside)
