"""Checks on the plain values that callers and configuration files supply."""

import math
import numbers
import sys
from typing import Any


def expect_int(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> int:
    """Return `value` as a Python int, or say what was expected of it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        bound = f" of at least {minimum}" if minimum > -math.inf else ""
        raise ValueError(f"{name} must be an integer{bound}, got {value!r}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return int(value)


def expect_float(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    """Return `value` as a finite Python float within the bounds, or say what was expected of it."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum and abs(value) <= sys.float_info.max):
        bound = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
        raise ValueError(f"{name} must be a number {bound}, got {value!r}")
    return float(value)


def expect_flag(name: str, value: Any) -> bool:
    """Refuse anything but a bool, since a string such as "no" would count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value
