"""The pieces of a causal convolution that goes token by token, with its last inputs in registers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..targets.base import Program, Ref, Scalar, iota
from ..targets.gpu import GpuProgram


class Filter(NamedTuple):
    """The weights of some channels, as tiles of one row."""

    taps: list[Array]
    bias: Array | None

    @staticmethod
    def of(p: Program, weight: Ref, bias: Ref | None) -> "Filter":
        """From `[taps, channels]` and `[1, channels]`."""
        taps = [read_row(p, weight, tap) for tap in range(weight.shape[0])]
        return Filter(taps, None if bias is None else read_row(p, bias, 0))

    def __call__(self, inputs: Sequence[Array]) -> Array:
        """Weigh an input for each tap, the oldest first."""
        terms = [tap * x for tap, x in zip(self.taps, inputs, strict=True)]
        return functools.reduce(jnp.add, terms if self.bias is None else [self.bias, *terms])


def read_row(p: Program, ref: Ref, row: Scalar, width: int | None = None) -> Array:
    """One row of a ref in main memory, as float32. A single column is broadcast to `width`."""
    return fetch_row(p, ref, row, width).astype(jnp.float32)


def fetch_row(p: Program, ref: Ref, row: Scalar, width: int | None = None) -> Array:
    """As `read_row`, in the ref's dtype. Until it is widened, a GPU need not wait for it."""
    return p.fetch(ref.at[pl.ds(row, 1)], (1, width or ref.shape[1]))


def write_row(p: Program, ref: Ref, row: Scalar, tile: Array) -> None:
    """Round a tile into the row that `read_row` reads."""
    p.fill(ref.at[pl.ds(row, 1)], functools.partial(p.store, tile=tile))


def clear_rows(p: Program, ref: Ref, first: Scalar, end: Scalar) -> None:
    """Write zeros."""
    shape = (1, ref.shape[1])
    # Mosaic GPU fails on a tile that it knows to be constant.
    zeros = jnp.minimum(iota(p.padded(shape) if isinstance(p, GpuProgram) else shape, 1), 0).astype(jnp.float32)
    pl.loop(first, end)(lambda row: write_row(p, ref, row, zeros))


def as_stored(x: Array, state: Ref) -> Array:
    """The float32 that would come back from `state`."""
    return x.astype(state.dtype).astype(jnp.float32)


def either(condition: Array, tile: Array, other: Array | float) -> Array:
    """`jnp.where` on a scalar, which Mosaic GPU does not broadcast by itself."""
    return jnp.where(jnp.broadcast_to(condition, tile.shape), tile, other)


def finish_reading(p: Program) -> None:
    """Call between reading a state and overwriting it: several of a GPU's threads may read one element."""
    if isinstance(p, GpuProgram):
        p.synchronize()
