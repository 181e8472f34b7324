"""The delta rule's gates, on their own. Bound by memory."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ...interop.contracts import delta_rule as contracts
from ..targets import dispatch
from ..targets.base import Block, Buffer, Program, Ref, Target, divide, output_buffer
from .gates import exp, log_decay, sigmoid

__all__ = ["delta_gates"]


def delta_gates(
    gate: Array,
    beta: Array,
    a_log: Array,
    *,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    sharpness: float = 1.0,
    threshold: float = 20.0,
    out: Array | None = None,
    out_beta: Array | None = None,
) -> tuple[Array, Array]:
    """Activate float `gate` `[tokens, value_heads, ...]` and `beta`, into float32. Overwrites `out` and `out_beta`."""
    results = contracts.delta_gates(**locals())
    numbers = {"beta_scale": float(beta_scale), "sharpness": float(sharpness), "threshold": float(threshold)}
    arrays = (gate, beta, a_log, gate_bias, out, out_beta)
    return dispatch(_delta_gates, results, *arrays, lower_bound=lower_bound and float(lower_bound), **numbers)


def _delta_gates(
    target: Target,
    gate: Array,
    beta: Array,
    a_log: Array,
    gate_bias: Array | None,
    out: Array | None,
    out_beta: Array | None,
    *,
    lower_bound: float | None,
    beta_scale: float,
    sharpness: float,
    threshold: float,
) -> list[Array]:
    # A tile is some tokens by all heads, or some of one token's heads by their keys.
    by_key = gate.ndim == 3
    stack, rows, width = shape = gate.shape if by_key else (1, *gate.shape)
    beta_shape = (stack, rows, 1 if by_key else width)
    tile = (target.rows_per_program(rows, width), width)
    down = max(pl.cdiv(rows, tile[0]), 1)

    def delta_gates_kernel(p: Program, *refs: Ref) -> None:
        x, beta, a_log = (p.load(ref, tile).astype(jnp.float32) for ref in refs[:3])
        x = x if refs[3] is None else x + p.load(refs[3], tile).astype(jnp.float32)
        if lower_bound is None:
            decay = log_decay(x * sharpness, a_log, None) * (1 / sharpness)
            decay = jnp.where(x * sharpness > threshold, -exp(a_log) * x, decay)
        else:
            decay = log_decay(x, a_log, lower_bound)
        p.store(refs[4], decay)
        p.store(refs[5], beta_scale * sigmoid(beta))

    def per_token(array: Buffer) -> Block:
        return Block(array, (None, tile[0], array.shape[2]), lambda i: (divide(i, down), i % down, 0))

    def shared(array: Array) -> Block:
        if by_key:
            return Block(array.reshape(rows, -1), (tile[0], array.size // rows), lambda i: (i % down, 0))
        return Block(array[None], (1, width), lambda _: (0, 0))

    decay, activated = target.launch(
        delta_gates_kernel,
        grid=(stack * pl.cdiv(rows, tile[0]),),
        tile=tile,
        inputs=[
            per_token(gate.reshape(shape)),
            per_token(beta.reshape(beta_shape)),
            shared(a_log),
            None if gate_bias is None else shared(gate_bias),
        ],
        outputs=[
            per_token(output_buffer(out, shape, jnp.float32)),
            per_token(output_buffer(out_beta, beta_shape, jnp.float32)),
        ],
    )
    return [decay.reshape(gate.shape), activated.reshape(beta.shape)]
