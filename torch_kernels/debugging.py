"""Ops that first check their indices and lengths, by the rules of `contracts.values`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..interop.contracts import CONTRACTS, values


def checked(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, raising on a bad entry before it writes anything. It waits for the device."""
    name, signature = op.__name__, inspect.signature(op)

    @torch.compiler.disable(reason=f"{values.SWITCH} reads values on the host")
    def check(*args: Any, **kwargs: Any) -> None:
        CONTRACTS[name](*args, **kwargs)
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        indices = values.indices_of(name, bound.arguments)
        if any(tensor.is_cuda for tensor in indices.values()) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{values.SWITCH} reads values on the host, so {name} cannot be captured with it set")
        values.check(name, bound.arguments, {key: tensor.cpu() for key, tensor in indices.items()})

    def call(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return op(*args, **kwargs)

    return functools.wraps(op)(call)
