"""`ModelOps` in JAX. Its functions are made once, so that two equal `ModelOps` share their traces."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from ... import pallas_kernels
from ...interop.contracts import Ops
from ..config import ModelConfig
from ..layers.attention import Window
from ..layers.ops import ModelOps
from ..layers.quantized import Formats

# These travel among a model's arrays, and are constants to a trace.
jax.tree_util.register_static(ModelConfig)
jax.tree_util.register_static(ModelOps)
jax.tree_util.register_static(Formats)
jax.tree_util.register_static(Window)


def _einsum(axes: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    # Left to itself, a GPU rounds float32 operands to TF32.
    return jnp.einsum(axes, x, weight, precision="highest" if x.dtype == jnp.float32 else "default")


def _matmul(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    product = _einsum("ri,oi->ro", x, weight)
    return product if bias is None else product + bias[None]


def _multiply(x: jax.Array, factor: float) -> jax.Array:
    # Otherwise the factor itself would be rounded to 16 bits.
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def _soft_cap(x: jax.Array, cap: float) -> jax.Array:
    return (cap * jnp.tanh(x.astype(jnp.float32) / cap)).astype(x.dtype)


def _sigmoid_gate(x: jax.Array, gate: jax.Array) -> jax.Array:
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)


def _take_along_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, indices, axis=1)


def _assign(x: jax.Array, index: Any, values: jax.Array) -> jax.Array:
    return x.at[index].set(values)


def _tally(ids: jax.Array, ends: jax.Array, width: int) -> jax.Array:
    kept = jnp.where(jnp.arange(ids.shape[1])[None] < ends[:, None], ids, width)
    return jnp.zeros((len(ids), width), jnp.float32).at[jnp.arange(len(ids))[:, None], kept].add(1.0, mode="drop")


def _arange(count: int, like: jax.Array) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def _row_peaks(x: jax.Array) -> jax.Array:
    return x.max(1, keepdims=True)


def _in_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


_trace_once = cache(jax.jit)


def model_ops(kernels: Ops = pallas_kernels, *, on_gpu: bool, batch_invariant: bool = False) -> ModelOps:
    """What an architecture calls in this framework."""
    return ModelOps(
        kernels,
        on_gpu,
        matmul=_matmul,
        einsum=_einsum,
        multiply=_multiply,
        where=jnp.where,
        hstack=jnp.hstack,
        take_along_rows=_take_along_rows,
        trace_once=_trace_once,
        soft_cap=_soft_cap,
        sigmoid_gate=_sigmoid_gate,
        assign=_assign,
        in_float32=_in_float32,
        row_peaks=_row_peaks,
        tally=_tally,
        arange=_arange,
        batch_invariant=batch_invariant,
        barrier=None if on_gpu else jax.lax.optimization_barrier,
    )
