"""Runs compiled-mode Triton kernels on CPU tensors, in Triton's interpreter.

Triton picks interpretation when a function is decorated, for the whole process. Here it is picked at each launch, and
the interpreter's own faults are mended for the length of the launch, so that no kernel has to work around them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# The interpreter patches `triton.language` itself, so launches take turns.
_LOCK = threading.Lock()
_patch_language = interpreter._patch_lang
_cast = interpreter.InterpreterBuilder.cast_impl
_dot = interpreter.InterpreterBuilder.create_dot


def interpret(kernel: JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Run `kernel` over `grid`."""
    with _LOCK, _mended(), np.errstate(all="ignore"):
        _interpreted(kernel.fn)[grid](**arguments)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> interpreter.InterpretedFunction:
    return interpreter.InterpretedFunction(function)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    with (
        mock.patch.object(JITFunction, "__call__", _call_device_function),
        mock.patch.object(interpreter, "_patch_lang", _patch_whole_language),
        mock.patch.multiple(interpreter.InterpreterBuilder, cast_impl=_cast_rounding, create_dot=_dot_widening),
    ):
        yield


def _call_device_function(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _patch_whole_language(kernel: Callable[..., Any]) -> Any:
    scope = _patch_language(kernel)
    # `tl.sum` and its kind are written against `tl.core`.
    scope._changes += _patch_language(tl.standard.sum.fn)._changes
    # A loop bound is a one-element array, which NumPy no longer converts to an int.
    scope.set_attr(tl.tensor, "__index__", lambda bound: bound.handle.data.item())
    return scope


def _cast_rounding(builder: Any, source: Any, target: Any) -> Any:
    """The interpreter holds bfloat16 as integers, and truncates where a GPU rounds to nearest."""
    source = _widened(source)
    if target.scalar == tl.bfloat16:
        return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
    return _cast(builder, source, target)


def _dot_widening(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _dot(builder, _widened(a), _widened(b), *rest)


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
