"""Launching a kernel that works on lists of int32."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from ..targets.base import LIST, Buffer, Target, iota, list_length


def launch_on_lists(
    target: Target,
    body: Callable[..., None],
    grid: tuple[int, ...],
    scalars: Sequence[Array | None],
    buffers: Sequence[Buffer | None],
) -> list[Array]:
    """Run a body that sees its buffers as vectors, and return those that are not None in their own shapes."""

    def flat(buffer: Buffer) -> Buffer:
        return or_new(None, buffer.size) if isinstance(buffer, jax.ShapeDtypeStruct) else buffer.reshape(-1)

    vectors = [None if buffer is None else flat(buffer) for buffer in buffers]
    results = target.launch(body, grid=grid, tile=LIST, scalars=scalars, scalar_outputs=vectors)
    return [result.reshape(each.shape) for result, each in zip(results, buffers, strict=True) if each is not None]


def or_new(buffer: Array | None, *shape: int) -> Buffer:
    """The caller's buffer, or a request for an int32 one."""
    return jax.ShapeDtypeStruct(shape, jnp.int32) if buffer is None else buffer


def indices(count: int) -> Array:
    """0, 1, ... as a list that holds `count` of them."""
    return iota((1, list_length(count)), 1)
