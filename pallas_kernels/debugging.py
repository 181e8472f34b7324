"""Ops that first check their indices and lengths, by the rules of `contracts.values`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from ..interop.contracts import CONTRACTS, values


def checked(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, raising on a bad entry before it writes anything. Under `jax.jit`, the program calls back to the host."""
    name, signature = op.__name__, inspect.signature(op)

    def call(*args: Any, **kwargs: Any) -> Any:
        CONTRACTS[name](*args, **kwargs)
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        indices, outline = values.indices_of(name, bound.arguments), values.outline(bound.arguments)

        def check(indices: dict[str, Any]) -> dict[str, Any]:
            values.check(name, outline, indices)
            return indices

        if any(isinstance(array, jax.core.Tracer) for array in indices.values()):
            # The kernel takes what the check hands back, and so cannot start before it.
            bound.arguments |= jax.pure_callback(check, indices, indices)
        else:
            check(indices)
        return op(*bound.args, **bound.kwargs)

    return functools.wraps(op)(call)
