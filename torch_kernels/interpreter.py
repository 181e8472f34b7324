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
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# The interpreter patches `triton.language` itself, so launches take turns.
_LOCK = threading.Lock()
_patch_language = interpreter._patch_lang
_cast = interpreter.InterpreterBuilder.cast_impl
_binary_op = interpreter.InterpreterBuilder.binary_op
_convert = interpreter.InterpreterBuilder.create_fp_to_fp
# The floats that the interpreter holds as integers, by Triton's names.
_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


def interpret(kernel: JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """Run `kernel` over `grid`."""
    with _LOCK, _mended(), _keeping_subnormals(), np.errstate(all="ignore"):
        _interpreted(kernel.fn)[grid](**arguments)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> interpreter.InterpretedFunction:
    return interpreter.InterpretedFunction(function)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    with (
        mock.patch.object(JITFunction, "__call__", _call_device_function),
        mock.patch.object(interpreter, "_patch_lang", _patch_whole_language),
        mock.patch.multiple(
            interpreter.InterpreterBuilder,
            cast_impl=_cast_rounding,
            create_fp_to_fp=_convert_rounding,
            create_dot=_dot_widening,
            create_fma=_fma_rounding_once,
            binary_op=_binary_op_widening,
            create_maxnumf=lambda builder, a, b: builder.binary_op(a, b, np.fmax),
            create_minnumf=lambda builder, a, b: builder.binary_op(a, b, np.fmin),
            create_clampf=_clamp_dropping_nan,
            get_bf16=_bfloat16_constant,
            create=True,
        ),
    ):
        yield


@contextlib.contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """As a GPU does. XLA's threads, on which a bridged op runs, are set to flush them."""
    flushed = bool(np.finfo(np.float32).smallest_subnormal * np.float32(2) == 0)
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed)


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
    """The interpreter truncates or drops the carry, where a GPU rounds to nearest and saturates fp8."""
    source = _widened(source)
    if not (narrow := _NARROW.get(target.scalar.name)):
        return _cast(builder, source, target)
    values, details = source.data, ml_dtypes.finfo(narrow)
    if details.bits == 8:
        values = values.clip(float(details.min), float(details.max))
    return interpreter.TensorHandle(values.astype(narrow).view(f"uint{details.bits}"), target.scalar)


def _convert_rounding(builder: Any, source: Any, target: Any, rounding: Any) -> Any:
    if rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        return _convert(builder, source, target, rounding)
    return _cast_rounding(builder, source, target)


def _binary_op_widening(builder: Any, a: Any, b: Any, op: Any) -> Any:
    result = _binary_op(builder, _widened(a), _widened(b), op)
    is_narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
    return _cast_rounding(builder, result, tl.bfloat16) if is_narrow else result


def _clamp_dropping_nan(builder: Any, x: Any, low: Any, high: Any, propagate: Any) -> Any:
    """As in a maximum or a minimum, a GPU keeps a NaN only when it is asked to."""
    if propagate == tl.PropagateNan.ALL:
        return builder.create_minimumf(builder.create_maximumf(x, low), high)
    return builder.create_minnumf(builder.create_maxnumf(x, low), high)


def _bfloat16_constant(builder: Any, value: float) -> Any:
    return _cast_rounding(builder, builder.get_fp32(value), tl.bfloat16)


def _dot_widening(builder: Any, a: Any, b: Any, total: Any, *_: Any) -> Any:
    """Sums each element alike, as a GPU does. With NumPy's `matmul`, its bits would depend on its place in a tile."""
    rows, columns = (np.ascontiguousarray(x, total.data.dtype) for x in (_widened(a).data, _widened(b).data.mT))
    products = np.vecdot(rows[..., None, :], columns[..., None, :, :])
    return interpreter.TensorHandle(products + total.data, total.dtype.scalar)


def _fma_rounding_once(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return interpreter.TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _widened(handle: Any) -> Any:
    if not (narrow := _NARROW.get(handle.dtype.scalar.name)):
        return handle
    return interpreter.TensorHandle(handle.data.view(narrow).astype(np.float32), tl.float32)
