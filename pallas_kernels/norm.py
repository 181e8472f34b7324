"""RMS norm, with or without a residual. Bound by memory: each row is read once and stays in registers."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.bridges.signatures import runs_in_place
from ..interop.contracts import norm as contracts
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, output_buffer, spread

__all__ = ["add_rms_norm", "rms_norm"]


@runs_in_place
def rms_norm(
    x: Array, weight: Array | None = None, *, eps: float = 1e-6, zero_centered: bool = False, out: Array | None = None
) -> Array:
    """Normalize float `x` `[..., width]` and scale it by `weight` `[width]`, or `1 + weight`. Overwrites only `out`."""
    results = contracts.rms_norm(x, weight, eps=eps, zero_centered=zero_centered, out=out)
    return dispatch(_rms_norm, results, x, None, weight, out, eps=float(eps), zero_centered=zero_centered)


@runs_in_place
def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Overwrite `residual` with `x + residual`, both float `[..., width]`; return its `rms_norm` (in `out`) and it."""
    results = contracts.add_rms_norm(x, residual, weight, eps=eps, zero_centered=zero_centered, out=out)
    return dispatch(_rms_norm, results, x, residual, weight, out, eps=float(eps), zero_centered=zero_centered)


def _rms_norm(
    target: Target,
    x: Array,
    residual: Array | None,
    weight: Array | None,
    out: Array | None,
    *,
    eps: float,
    zero_centered: bool,
) -> list[Array]:
    # A group is the rows that share one row of the weight.
    per_row = weight is not None and weight.ndim == 2
    groups, rows, width = shape = (x.shape[0] if per_row else 1, math.prod(x.shape[per_row:-1]), x.shape[-1])
    tile_rows = target.rows_per_program(rows, width)
    tiles = max(pl.cdiv(rows, tile_rows), 1)

    def rms_norm_kernel(p: Program, x: Ref, weight: Ref | None, out: Ref, residual: Ref | None) -> None:
        values = p.load(x).astype(jnp.float32)
        gain = 1.0 if weight is None else p.load(weight, x.shape).astype(jnp.float32)
        if weight is not None and zero_centered:
            gain += 1
        if residual is not None:
            total = (values + p.load(residual).astype(jnp.float32)).astype(x.dtype)
            p.store(residual, total)
            values = total.astype(jnp.float32)
        mean_square = jnp.sum(values * values, 1) * (1 / width)
        p.store(out, values * spread(lax.rsqrt(mean_square + eps), values) * gain)

    def row_block(array: Buffer) -> Block:
        return Block(array, (None, tile_rows, width), lambda i: (lax.div(i, tiles), lax.rem(i, tiles), 0))

    weight_block = None
    if weight is not None:
        weight_block = Block(weight.reshape(groups, 1, width), (None, 1, width), lambda i: (lax.div(i, tiles), 0, 0))
    outputs = target.launch(
        rms_norm_kernel,
        grid=(groups * pl.cdiv(rows, tile_rows),),
        tile=(tile_rows, width),
        inputs=[row_block(x.reshape(shape)), weight_block],
        outputs=[
            row_block(output_buffer(out, shape, x.dtype)),
            None if residual is None else row_block(residual.reshape(shape)),
        ],
    )
    return [output.reshape(x.shape) for output in outputs if output is not None]
