"""Checks and times every contender on one row."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from gemel import pallas_kernels, torch_kernels
from gemel.interop import to_jax, to_torch
from gemel.interop.contracts import CONTRACTS

from .frameworks import JAX, TORCH
from .peer import Call
from .row import Row
from .timing import JaxReplay, time_torch

BASELINES = ("xla", "torch.compile")
CONTENDERS = ("pallas", "triton", "vllm", *BASELINES)
# A few roundings to bfloat16. One wrong row among 8192 is 1e-2.
_MAX_RELATIVE_ERROR = 8e-3

# Gives a contender's results on the first set of inputs, and the function that times it on all sets.
type Entrant = Callable[[], tuple[list[Tensor], Callable[[], float]]]


def prepare(row: Row, contenders: Sequence[str]) -> dict[str, Entrant]:
    """Compile each contender that the row has. The entrants hold no device memory."""
    names = [name for name in contenders if name not in row.without and (name != "vllm" or row.peer)]
    entrants = {name: (_in_jax if name in ("pallas", "xla") else _in_torch)(row, name) for name in names}
    torch.cuda.empty_cache()
    return entrants


def race(row: Row, entrants: dict[str, Entrant]) -> dict[str, float]:
    """Microseconds a call, by contender. Raises if any of them gives a wrong result."""
    expected = row.settled(_leaves(row.plain(TORCH, **next(_sets(row)), **row.options)))
    times = {}
    for name, enter in entrants.items():
        results, time = enter()
        allowed = row.peer_error if name == "vllm" and row.peer_error else _MAX_RELATIVE_ERROR
        expect_close(f"{name} on {row.name}", row.settled(results), expected, allowed)
        times[name] = round(time(), 2)
        del results, time
        torch.cuda.empty_cache()
    return times


def _in_jax(row: Row, contender: str) -> Entrant:
    def sets(owned: Container[str | None] = ()) -> Iterator[dict[str, jax.Array]]:
        """JAX never gives memory back, so it owns only what is donated to it."""
        for tensors in _sets(row):
            shared = {name: to_jax(tensor.contiguous()) for name, tensor in tensors.items()}
            yield {name: jnp.copy(array) if name in owned else array for name, array in shared.items()}

    plain = functools.partial(row.plain, JAX, **row.options)
    function = plain if contender == "xla" else functools.partial(row.run, pallas_kernels)
    shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in next(sets()).items()}
    buffers = (
        row.updates if row.composed else [each.buffer for each in CONTRACTS[row.op](**shapes, **row.options) if each]
    )
    executable = JaxReplay.compile(jax.jit(function), [shapes] * row.calls, buffers)

    def enter() -> tuple[list[Tensor], Callable[[], float]]:
        replay = JaxReplay(executable, list(sets(buffers)), buffers)
        return [to_torch(result, copy=True) for result in replay()], replay.time

    return enter


def _in_torch(row: Row, contender: str) -> Entrant:
    op: Callable[..., Any] = functools.partial(row.run, torch_kernels)
    if contender == "torch.compile":
        # Rows share plain functions. Past its limit of shapes, Dynamo would quietly run one eagerly.
        torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 2**16
        op = torch.compile(functools.partial(row.plain, TORCH, **row.options), dynamic=False)

    def call_on(arrays: dict[str, Tensor]) -> Call:
        return (
            row.peer(**arrays, **row.options) if row.peer and contender == "vllm" else functools.partial(op, **arrays)
        )

    def enter() -> tuple[list[Tensor], Callable[[], float]]:
        calls = list(map(call_on, _sets(row)))
        return _leaves(calls[0]()), lambda: time_torch(calls)

    call_on(next(_sets(row)))()
    return enter


def expect_close(
    what: str, results: Sequence[Tensor], expected: Sequence[Tensor], allowed: float = _MAX_RELATIVE_ERROR
) -> None:
    """Integers must be equal, and floats close in norm."""
    for got, want in zip(results, expected, strict=True):
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error <= (allowed if want.is_floating_point() else 0):
            raise AssertionError(f"{what} is wrong: its relative error is {error:.2g}")


def _sets(row: Row) -> Iterator[dict[str, Tensor]]:
    """The same inputs for every contender: a set for each call."""
    for seed in range(row.calls):
        torch.manual_seed(seed)
        with torch.device("cuda"):
            arrays = row.build()
        yield arrays


def _leaves(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [each for each in results if each is not None]
