"""Into float64 and back."""

from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]


def widened(array: Array) -> Array:
    """A float64 copy."""
    return array.astype(np.float64)


def rounded(array: Array, dtype: DTypeLike) -> Array:
    """The nearest values in `dtype`. What does not fit becomes infinite, as it does on a device."""
    with np.errstate(over="ignore"):
        return array.astype(dtype)
