"""The columns that a row of logits uses."""

import jax.numpy as jnp
from jax import Array, lax

from ..targets.base import Ref, Scalar, divide


def window_of(starts: Ref | None, ends: Ref, row: Scalar, columns: int, queries: int) -> tuple[Array, Array]:
    """A row's first column and the one past its last, both from 0 to `columns`."""
    end = jnp.maximum(ends[divide(row, queries)], 0) - (queries - 1 - lax.rem(jnp.int32(row), queries))
    return jnp.int32(0) if starts is None else jnp.clip(starts[row], 0, columns), jnp.clip(end, 0, columns)
