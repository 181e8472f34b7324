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

from .frameworks import JAX, TORCH
from .row import Row
from .timing import JaxReplay, time_torch

CONTENDERS = ("pallas", "triton", "vllm", "xla", "torch.compile")
# A few roundings to bfloat16. One wrong row among 8192 is 1e-2.
_MAX_RELATIVE_ERROR = 8e-3


def race(row: Row, contenders: Sequence[str]) -> dict[str, float]:
    """Microseconds a call, by contender. Raises if any of them gives a wrong result."""
    entrants = [name for name in contenders if name != "vllm" or row.peer]
    expected = row.settled(_leaves(row.plain(TORCH, **next(_sets(row)), **row.options)))
    times = {}
    for name in entrants:
        results, time = enter(row, name)
        expect_close(f"{name} on {row.name}", row.settled(results), expected)
        times[name] = round(time(), 2)
        del results, time
        torch.cuda.empty_cache()
    return times


def enter(row: Row, contender: str) -> tuple[list[Tensor], Callable[[], float]]:
    """A contender's results on the first set of inputs, and the function that times it on all sets."""
    if contender in ("pallas", "xla"):
        plain = functools.partial(row.plain, JAX, **row.options)
        function = plain if contender == "xla" else functools.partial(row.run, pallas_kernels)
        arrays = [{name: jnp.copy(to_jax(tensor)) for name, tensor in each.items()} for each in _sets(row)]
        results = () if row.composed else CONTRACTS[row.op](**arrays[0], **row.options)
        replay = JaxReplay(jax.jit(function), arrays, [result.buffer for result in results if result])
        return [to_torch(result, copy=True) for result in replay()], replay.time

    if contender == "vllm":
        assert row.peer
        calls = [row.peer(**each, **row.options) for each in _sets(row)]
    else:
        op = functools.partial(row.run, torch_kernels)
        if contender == "torch.compile":
            torch.compiler.reset()
            op = torch.compile(functools.partial(row.plain, TORCH, **row.options), dynamic=False)
        calls = [functools.partial(op, **each) for each in _sets(row)]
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
