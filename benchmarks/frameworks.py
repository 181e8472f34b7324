"""What a user has without Gemel: torch and JAX, behind one face, so that plain array code is written once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention.bias import causal_lower_right

from gemel.interop.contracts.checks import Array


class Framework(NamedTuple):
    """An array module, and the few operations that the two spell differently."""

    xp: Any
    cast: Callable[[Array, Any], Array]
    put: Callable[[Array, Any, Array], Array]
    take: Callable[[Array, Array], Array]
    arange: Callable[[int, Array], Array]  # int32, on the device of the array
    top_k: Callable[[Array, int], tuple[Array, Array]]
    searchsorted: Callable[..., Array]
    linear: Callable[[Array, Array], Array]  # with all of float32's precision
    grouped_matmul: Callable[[Array, Array, Array], Array]  # sorted rows, `[groups, outputs, inputs]`, the groups' ends
    attend: Callable[[Array, Array, Array], Array]


def _torch_put(array: Array, index: Any, values: Array) -> Array:
    array[index] = values
    return array


def _torch_attend(q: Array, k: Array, v: Array) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    mask = causal_lower_right(queries, keys) if 1 < queries < keys else None
    heads_first = (array.transpose(1, 2) for array in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*heads_first, attn_mask=mask, is_causal=queries == keys, enable_gqa=True).transpose(1, 2)


def _jax_attend(q: Array, k: Array, v: Array) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    if queries == keys:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return jax.nn.dot_product_attention(q, k, v, mask=jnp.tri(queries, keys, keys - queries, dtype=bool))


def _jax_grouped_matmul(x: Array, weights: Array, ends: Array) -> Array:
    """`jax.lax.ragged_dot`, told that the weights' inputs come last, so that it need not transpose them."""
    axes = jax.lax.RaggedDotDimensionNumbers(
        (([1], [2]), ([], [])), lhs_ragged_dimensions=[0], rhs_group_dimensions=[0]
    )
    return jax.lax.ragged_dot_general(x, weights, jnp.diff(ends, prepend=0), axes)


TORCH = Framework(
    torch,
    cast=torch.Tensor.to,
    put=_torch_put,
    take=lambda array, columns: array.gather(1, columns),
    arange=lambda size, like: torch.arange(size, dtype=torch.int32, device=like.device),
    top_k=torch.topk,
    searchsorted=torch.searchsorted,
    linear=torch.nn.functional.linear,
    grouped_matmul=lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends),
    attend=_torch_attend,
)
JAX = Framework(
    jnp,
    cast=jnp.astype,
    put=lambda array, index, values: array.at[index].set(values),
    take=lambda array, columns: jnp.take_along_axis(array, columns, 1),
    arange=lambda size, _: jnp.arange(size),
    top_k=jax.lax.top_k,
    # The default is a loop that the host drives, with several launches a turn.
    searchsorted=functools.partial(jnp.searchsorted, method="compare_all"),
    linear=lambda x, weight: jnp.matmul(x, weight.T, precision="highest" if x.dtype == jnp.float32 else None),
    grouped_matmul=_jax_grouped_matmul,
    attend=_jax_attend,
)


def halves(x: Array) -> tuple[Array, Array]:
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]
