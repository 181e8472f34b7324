"""Gated activations. Bound by memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import activation as contracts
from .runtime import Strided, allocate, launch, torch_op, warps_for
from .tiles import as_rows, at, await_inputs, row_counts, unravel_rows

_TILE = 1024


def gated_activation(x: Tensor, *, activation: contracts.Activation = "silu", out: Tensor | None = None) -> Tensor:
    """Map float `[..., 2 * width]` to `activation(first half) * second half`. Overwrites only `out`."""
    [gated] = contracts.gated_activation(x, activation=activation, out=out)
    out = allocate(gated, out, x)
    _gated_activation(x, out, activation)
    return out


@torch_op("out")
def _gated_activation(x: Tensor, out: Tensor, activation: str) -> None:
    rows, inner_sizes = row_counts(x)
    width = out.shape[-1]
    tile_width = min(triton.next_power_of_2(max(width, 1)), _TILE)
    tile_rows = _TILE // tile_width
    launch(
        _gated_activation_kernel,
        (triton.cdiv(rows, tile_rows) * triton.cdiv(width, tile_width),),
        warps=warps_for(_TILE, per_thread=8),
        x=as_rows(x),
        out=as_rows(out),
        rows=rows,
        inner_sizes=inner_sizes,
        ACTIVATION=activation,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_WIDTH=tile_width,
    )


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The named function of a float32 tile."""
    tl.static_assert(ACTIVATION == "silu")
    return gate / (1 + tl.exp(-gate))


@triton.jit(do_not_specialize=["rows"])
def _gated_activation_kernel(
    x: Strided,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(WIDTH, TILE_WIDTH)
    row = tl.program_id(0) // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(0) % tiles_across * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    leading = unravel_rows(row, inner_sizes)
    inside = (row < rows) & (column < WIDTH)
    await_inputs(PDL)

    gate = tl.load(at(x, leading + (column,)), inside).to(tl.float32)
    up = tl.load(at(x, leading + (column + WIDTH,)), inside).to(tl.float32)
    tl.store(at(out, leading + (column,)), activate(gate, ACTIVATION) * up, inside)
