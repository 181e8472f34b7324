"""The noise that `interop/contracts/sampling.py` defines."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts import sampling as contracts


def gumbel(seed: Array, step: Array) -> Callable[[Array], Array]:
    """A row's function from tokens to their noise."""
    inner = mix(seed + wrapped(contracts.GOLDEN))
    outer = mix(inner ^ mix(step + wrapped(contracts.GOLDEN)))

    def noise(ids: Array) -> Array:
        bits = mix(mix(ids ^ inner) + outer)
        uniform = jnp.minimum((lax.shift_right_logical(bits, 1).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # The winners have the smallest draws, where 1 - uniform would round their digits away.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
        return -jnp.log(jnp.where(uniform < 1 / 32, series, -jnp.log(1 - uniform)))

    return noise


def mix(bits: Array) -> Array:
    """MurmurHash3's finalizer."""
    for shift, multiplier in zip((16, 13), contracts.MIX_MULTIPLIERS, strict=True):
        bits = (bits ^ lax.shift_right_logical(bits, shift)) * wrapped(multiplier)
    return bits ^ lax.shift_right_logical(bits, 16)


def wrapped(word: int) -> int:
    """The int32 that has these bits."""
    return (word + 2**31) % 2**32 - 2**31
