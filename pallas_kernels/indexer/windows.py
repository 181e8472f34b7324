"""The columns that a row of logits uses, and their order."""

import jax.numpy as jnp
from jax import Array, lax

from ...interop.plans.selection import WORST
from ..targets.base import Ref, Scalar, divide


def window_of(starts: Ref | None, ends: Ref, row: Scalar, columns: int, queries: int) -> tuple[Array, Array]:
    """A row's first column and the one past its last, both from 0 to `columns`."""
    end = jnp.maximum(ends[divide(row, queries)], 0) - (queries - 1 - lax.rem(jnp.int32(row), queries))
    return jnp.int32(0) if starts is None else jnp.clip(starts[row], 0, columns), jnp.clip(end, 0, columns)


def key_of(bits: Array) -> Array:
    """From a float32's bits, an int32 that rises as it falls. Both zeros have one key, and NaN has that of -inf."""
    magnitude = bits & 0x7FFFFFFF
    return jnp.minimum(jnp.where(bits.astype(jnp.uint32) > WORST, magnitude, -magnitude), WORST)
