"""Lowering the programs that ops would run, from shapes alone."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

_LOWERED: ContextVar[list[jax.stages.Lowered] | None] = ContextVar("lowered", default=None)


@contextlib.contextmanager
def lower_only() -> Iterator[list[jax.stages.Lowered]]:
    """Make ops take `ShapeDtypeStruct`s, and run nothing. Once their programs are compiled, calls find them ready."""
    lowered: list[jax.stages.Lowered] = []
    token = _LOWERED.set(lowered)
    try:
        yield lowered
    finally:
        _LOWERED.reset(token)


def run(jitted: Any, *arguments: Any, **options: Any) -> Any:
    """Call an op's jitted function."""
    if (programs := _LOWERED.get()) is None:
        return jitted(*arguments, **options)
    # The ops that it calls in turn are part of its program.
    token = _LOWERED.set(None)
    try:
        programs.append(jitted.lower(*arguments, **options))
    finally:
        _LOWERED.reset(token)
    return jax.tree.map(lambda result: jax.ShapeDtypeStruct(result.shape, result.dtype), programs[-1].out_info)
