"""The vocabulary of contracts. It reads shapes and dtypes only, so it serves NumPy, JAX and torch alike."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

type Array = Any

FLOATS = ("float32", "bfloat16", "float16")
INDICES = ("int32", "int64")


class Result(NamedTuple):
    """One array that an op returns. `buffer` names the argument that it is written into, if the caller gave one."""

    shape: tuple[int, ...]
    dtype: str
    buffer: str | None = None


# An entry is None where the op returns None. An op with one entry returns it bare, not in a tuple.
type Results = tuple[Result | None, ...]


def dtype_name(array: Array) -> str:
    """The dtype as NumPy spells it."""
    return str(array.dtype).removeprefix("torch.")


def expect(name: str, array: Array, shape: Sequence[int | str] | None, dtypes: Sequence[str]) -> tuple[int, ...]:
    """Check an argument and return its shape. A string in `shape` names an axis of any size."""
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    if dtype_name(array) not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, got {dtype_name(array)}")
    found = tuple(array.shape)
    if shape is not None and (
        len(found) != len(shape)
        or any(not isinstance(wanted, str) and size != wanted for size, wanted in zip(found, shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(found)}")
    return found


def expect_one_number(name: str, number: Array) -> None:
    """Check an array that holds one float32."""
    if any(size != 1 for size in expect(name, number, None, ("float32",))):
        raise ValueError(f"{name} must have one element, got shape {list(number.shape)}")


def expect_number(name: str, value: float, minimum: float = -math.inf) -> None:
    """Check an option that is compiled into the kernel, and so cannot be an array."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not (value >= minimum and -math.inf < value < math.inf):
        bound = f" and at least {minimum}" if minimum > -math.inf else ""
        raise ValueError(f"{name} must be finite{bound}, got {value}")


def expect_count(name: str, value: int) -> None:
    """Check an option that counts elements or heads."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")


def expect_choice(name: str, value: str, choices: Sequence[str]) -> None:
    """Check an option that is one of a few names."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def expect_writable(name: str, tensor: Array) -> None:
    """Check a torch tensor that an op overwrites: the elements of an expanded one share memory."""
    strides = tensor.stride()
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} is overwritten, so it must not be expanded, got strides {list(strides)}")


def no_gradient(op: str) -> NotImplementedError:
    """The error for a gradient through an op."""
    return NotImplementedError(
        f"Gemel is for inference, so {op} has no gradient. Keep it out of what you differentiate"
    )


def output(out: Array | None, shape: tuple[int, ...], dtype: str, name: str = "out") -> Result:
    """The result that goes to the argument `name`, or to a new array without it."""
    if out is None:
        return Result(shape, dtype)
    expect(name, out, shape, (dtype,))
    return Result(shape, dtype, name)


def updated(name: str, array: Array) -> Result:
    """The result that replaces argument `name`."""
    return Result(tuple(array.shape), dtype_name(array), name)
