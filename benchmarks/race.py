"""Checks and times every contender on one row."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from gemel import pallas_kernels, torch_kernels
from gemel.interop import to_jax, to_torch
from gemel.interop.contracts import CONTRACTS

from . import baselines, peer
from .rows import Row
from .timing import JaxReplay, time_torch

CONTENDERS = ("pallas", "triton", "vllm", "xla", "torch.compile")
# A few roundings to bfloat16. One wrong row among 8192 is 1e-2.
_MAX_RELATIVE_ERROR = 8e-3


def race(row: Row, contenders: Sequence[str]) -> dict[str, float]:
    """Microseconds a call, by contender. Raises if any of them gives a wrong result."""
    entrants = [name for name in contenders if name != "vllm" or hasattr(peer, row.op)]
    expected = _leaves(row.baseline(baselines.TORCH, **next(_sets(row)), **row.options))
    times = {}
    for name in entrants:
        results, time = enter(row, name)
        expect_close(f"{name} on {row.name}", results, expected)
        times[name] = round(time(), 2)
        del results, time
        torch.cuda.empty_cache()
    return times


def enter(row: Row, contender: str) -> tuple[list[Tensor], Callable[[], float]]:
    """A contender's results on the first set of inputs, and the function that times it on all sets."""
    if contender in ("pallas", "xla"):
        plain = functools.partial(row.baseline, baselines.JAX)
        function = functools.partial(plain if contender == "xla" else getattr(pallas_kernels, row.op), **row.options)
        arrays = [{name: jnp.copy(to_jax(tensor)) for name, tensor in each.items()} for each in _sets(row)]
        replay = JaxReplay(jax.jit(function), arrays, CONTRACTS[row.op](**arrays[0], **row.options))
        return [to_torch(result, copy=True) for result in replay()], replay.time

    if contender == "vllm":
        calls = [getattr(peer, row.op)(**each, **row.options) for each in _sets(row)]
    else:
        op = getattr(torch_kernels, row.op)
        if contender == "torch.compile":
            torch.compiler.reset()
            op = torch.compile(functools.partial(row.baseline, baselines.TORCH), dynamic=False)
        calls = [functools.partial(op, **each, **row.options) for each in _sets(row)]
    return _leaves(calls[0]()), lambda: time_torch(calls)


def expect_close(what: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Integers must be equal, and floats close in norm."""
    for got, want in zip(results, expected, strict=True):
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error <= (_MAX_RELATIVE_ERROR if want.is_floating_point() else 0):
            raise AssertionError(f"{what} is wrong: its relative error is {error:.2g}")


def _sets(row: Row) -> Iterator[dict[str, Tensor]]:
    """The same inputs for every contender: a set for each call."""
    for seed in range(row.calls):
        torch.manual_seed(seed)
        with torch.device("cuda"):
            arrays = row.build()
        yield arrays


def _leaves(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
