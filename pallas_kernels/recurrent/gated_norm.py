"""The gated RMS norm. Bound by memory: each group of a row is read once and stays in registers."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.bridges.signatures import runs_in_place
from ...interop.contracts import gated_norm as contracts
from ...interop.contracts.gated_norm import GateActivation
from ..targets import dispatch
from ..targets.base import Block, Buffer, Program, Ref, Scalar, Target, divide, output_buffer, spread
from .gates import sigmoid, silu

__all__ = ["gated_rms_norm"]


@runs_in_place
def gated_rms_norm(
    x: Array,
    gate: Array | None,
    weight: Array,
    *,
    bias: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    out: Array | None = None,
) -> Array:
    """Normalize float `x` `[..., width]`, scale it by `weight` `[width]`, and gate it. Overwrites only `out`."""
    results = contracts.gated_rms_norm(**locals())
    options = {"eps": float(eps), "size": group_size or x.shape[-1], "activation": activation, "gate_first": gate_first}
    return dispatch(_gated_rms_norm, results, x, gate, weight, bias, out, **options)


def _gated_rms_norm(target: Target, *arrays: Any, **options: Any) -> Array:
    return launch_norm(target, *arrays, **options)


def launch_norm(
    target: Target,
    x: Array,
    gate: Array | None,
    weight: Array,
    bias: Array | None,
    out: Array | None,
    *,
    eps: float,
    size: int,
    activation: str,
    gate_first: bool = False,
    keeps_zeros: bool = False,
) -> Array:
    """With `keeps_zeros`, a zero stays one whatever its gate, which in a padding row may be NaN."""
    rows, width = shape = (math.prod(x.shape[:-1]), x.shape[-1])
    # A GPU has a program for each group. The others take whole rows.
    across = width // size if target.is_gpu else 1
    tile = (target.rows_per_program(rows, width // across), size)

    def gated_rms_norm_kernel(p: Program, *refs: Ref) -> None:
        def norm(group: Scalar) -> None:
            def load(ref: Ref) -> Any:
                return None if ref is None else p.load(ref, tile).astype(jnp.float32)

            *sources, out = (None if ref is None else ref.at[:, pl.ds(group * size, size)] for ref in refs)
            values, gate, weight, bias = map(load, sources)
            is_zero = values == 0 if keeps_zeros else None
            factor = 1.0 if gate is None else (silu if activation == "silu" else sigmoid)(gate)
            values = values * factor if gate_first else values
            values *= spread(lax.rsqrt(jnp.sum(values * values, 1) * (1 / size) + eps), values) * weight
            values = values if bias is None else values + bias
            values = values if gate_first else values * factor
            p.store(out, values if is_zero is None else jnp.where(is_zero, 0, values))

        for group in [p.ids[0] % across] if across > 1 else range(width // size):
            norm(group)

    def row_block(array: Buffer) -> Block:
        return Block(array, (tile[0], width), lambda i: (divide(i, across), 0))

    [normed] = target.launch(
        gated_rms_norm_kernel,
        grid=(pl.cdiv(rows, tile[0]) * across,),
        tile=tile,
        inputs=[
            *(None if array is None else row_block(array.reshape(shape)) for array in (x, gate)),
            *(None if array is None else Block(array[None], (1, width), lambda _: (0, 0)) for array in (weight, bias)),
        ],
        outputs=[row_block(output_buffer(out, shape, x.dtype))],
    )
    return normed.reshape(x.shape)
