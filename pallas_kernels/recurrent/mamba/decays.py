"""How much of each of a chunk's tokens, and of the state that entered it, is left at each later point."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...targets.base import iota


class Decays(NamedTuple):
    """Base-2 logarithms, as running sums over a chunk. All but `steps_across` have an entry for each row of a tile."""

    steps: Array
    steps_across: Array
    elapsed: Array
    total: Array

    @staticmethod
    def of(steps: Array, steps_across: Array, rate: Array) -> "Decays":
        """From each token's step, as a vector and as every row of a square. `rate` is a vector too."""
        elapsed = jnp.sum(jnp.where(_is_causal(steps_across), steps_across, 0), 1)
        return Decays(steps, steps_across, elapsed * rate, jnp.sum(steps_across, 1) * rate)

    def between(self, elapsed_across: Array) -> Array:
        """The weight of a column's token in a row's result."""
        # The difference is taken before the power, since either factor alone may overflow.
        powers = jnp.exp2(down(self.elapsed, elapsed_across.shape) - elapsed_across)
        return jnp.where(_is_causal(powers), powers * self.steps_across, 0)

    @property
    def remaining(self) -> Array:
        """The weight of each token in the state after the chunk."""
        return jnp.exp2(self.total - self.elapsed) * self.steps


def down(vector: Array, shape: tuple[int, ...]) -> Array:
    """A tile with an entry for each row."""
    return lax.broadcast_in_dim(vector, shape, (0,))


def across(vector: Array, shape: tuple[int, ...]) -> Array:
    """A tile with an entry for each column."""
    return lax.broadcast_in_dim(vector, shape, (1,))


def _is_causal(square: Array) -> Array:
    return iota(square.shape, 0) >= iota(square.shape, 1)
