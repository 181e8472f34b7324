"""Sums and joins over a mesh axis. XLA's collectives only move the data: its own sums have no fixed order."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..interop.contracts import collectives as contracts

__all__ = ["all_gather", "all_reduce", "reduce_scatter"]


def all_reduce(x: Array, *, group: str) -> Array:
    """Sum float `x` over the mesh axis `group`, in rank order and float32, rounded once. Overwrites nothing."""
    ranks = count_ranks(group)
    contracts.all_reduce(x, group=ranks)
    if contracts.sums_in_one_exchange(x, ranks):
        return _sum_in_order(all_gather(x[None], group=group))
    share = reduce_scatter(jnp.pad(x.ravel(), (0, -x.size % ranks)), group=group)
    return all_gather(share, group=group)[: x.size].reshape(x.shape)


def all_gather(x: Array, *, group: str) -> Array:
    """Join `x` `[rows, ...]`, of any dtype, over the mesh axis `group`: `[ranks * rows, ...]`. Overwrites nothing."""
    [joined] = contracts.all_gather(x, group=count_ranks(group))
    assert joined is not None
    if not x.size:
        return jnp.zeros(joined.shape, x.dtype)
    return lax.all_gather(x, group, tiled=True, to="invarying")


def reduce_scatter(x: Array, *, group: str) -> Array:
    """This rank's `[rows, ...]` of the `all_reduce` of float `x` `[ranks * rows, ...]`. Overwrites nothing."""
    ranks = count_ranks(group)
    contracts.reduce_scatter(x, group=ranks)
    shares = x.reshape(ranks, len(x) // ranks, *x.shape[1:])
    return _sum_in_order(lax.all_to_all(shares, group, 0, 0) if x.size else shares)


def count_ranks(group: str) -> int:
    """The size of the mesh axis `group`."""
    try:
        return lax.axis_size(group)
    except NameError:
        raise ValueError(f"group must name a mesh axis of the jax.shard_map around the call, got {group!r}") from None


def _sum_in_order(terms: Array) -> Array:
    # XLA may skip a rounding next to a widening. It would do so for some sizes and not for others.
    terms = lax.optimization_barrier(terms)
    return lax.optimization_barrier(functools.reduce(jnp.add, terms.astype(jnp.float32)).astype(terms.dtype))
