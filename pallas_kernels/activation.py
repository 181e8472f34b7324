"""Gated activations. Bound by memory."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..interop.contracts import activation as contracts
from .targets import dispatch
from .targets.base import Block, Program, Ref, Target, output_buffer

_GPU_TILE = 1024
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": lambda gate: gate / (1 + jnp.exp(-gate))}


def gated_activation(x: Array, *, activation: contracts.Activation = "silu", out: Array | None = None) -> Array:
    """Map float `[..., 2 * width]` to `activation(first half) * second half`. Overwrites only `out`."""
    results = contracts.gated_activation(x, activation=activation, out=out)
    return dispatch(_gated_activation, results, x, out, activation=activation)


def _gated_activation(target: Target, x: Array, out: Array | None, *, activation: str) -> Array:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1] // 2
    tile_width = max(min(width, _GPU_TILE) if target.is_gpu else width, 1)
    tile_rows = target.rows_per_program(rows, tile_width)
    across = pl.cdiv(width, tile_width)

    def gated_activation_kernel(p: Program, x: Ref, out: Ref) -> None:
        columns = pl.ds(p.ids[0] % across * tile_width if across > 1 else 0, tile_width)
        gate, up = (p.load(x.at[:, pl.ds(half, width)].at[:, columns]).astype(jnp.float32) for half in (0, width))
        p.store(out, ACTIVATIONS[activation](gate) * up)

    [gated] = target.launch(
        gated_activation_kernel,
        grid=(pl.cdiv(rows, tile_rows) * across,),
        tile=(tile_rows, tile_width),
        inputs=[Block(x.reshape(rows, 2 * width), (tile_rows, 2 * width), lambda i: (i // across, 0))],
        outputs=[
            Block(output_buffer(out, (rows, width), x.dtype), (tile_rows, tile_width), lambda i: divmod(i, across))
        ],
    )
    return gated.reshape(*x.shape[:-1], width)
