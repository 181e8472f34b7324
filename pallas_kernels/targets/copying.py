"""Keeping every bit of a copy on a CPU.

XLA takes bfloat16 through float32 there even to move it, and the way back can flush a subnormal or change a NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from ...interop.contracts.checks import Result
from .base import Target
from .blocked import Blocked


def copies_bits[F: Callable[..., Any]](kernel: F) -> F:
    """Mark an op that only copies when all its data is bfloat16. The interpreter then gives it int16."""

    def is_result(value: Any) -> bool:
        return isinstance(value, Result)

    def as_integers(value: Any) -> Any:
        if is_result(value):
            return value._replace(dtype="int16")
        return value.view(jnp.int16) if isinstance(value, jax.Array) and value.dtype == jnp.bfloat16 else value

    @functools.wraps(kernel)
    def call(target: Target, *arrays: Any, **options: Any) -> Any:
        leaves = jax.tree.leaves((arrays, options), is_result)
        data = {str(each.dtype) for each in leaves if hasattr(each, "dtype")} - {"int32", "bool"}
        if not (isinstance(target, Blocked) and target.interpret is True and data == {"bfloat16"}):
            return kernel(target, *arrays, **options)
        arrays, options = jax.tree.map(as_integers, (arrays, options), is_leaf=is_result)
        return jax.tree.map(lambda result: result.view(jnp.bfloat16), kernel(target, *arrays, **options))

    return cast(F, call)
