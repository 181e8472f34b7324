"""Arrays built so that a stray read or write cannot go unnoticed."""

import math

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

F32, BF16, F16 = "float32", "bfloat16", "float16"
INT32_MAX = 2**31 - 1


def normal(rng, shape, dtype, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def poison(shape, dtype):
    """Every bit set: NaN as a float, -1 as an integer."""
    return np.full(math.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


def bits(array):
    return array.view(f"uint{8 * array.itemsize}")


def is_poison(array):
    return ~bits(array) == 0


def side_by_side(*arrays):
    """As a fused projection holds them: one row for each token."""
    return np.hstack([array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays])


def scattered_slots(rng, tokens, capacity):
    """Distinct slots in no order. From five tokens up, four of them must write nothing."""
    # The first and last slots stay free: they are where a clamped or wrapped index would land.
    slots = 1 + rng.choice(capacity - 2, tokens, replace=False)
    if tokens > 4:
        slots[:4] = -1, -capacity // 2, capacity, INT32_MAX
    return rng.permutation(slots).astype(np.int32)
