"""Contracts of the ops that several devices run together.

Every rank makes the same calls in the same order, with equal shapes and dtypes. `group` is the name of a mesh axis
inside `jax.shard_map`, or a `torch.distributed.ProcessGroup`. Nothing is overwritten.
"""

import math

from .checks import FLOATS, Array, Result, Results, dtype_name, expect

# Up to this size a second exchange is taken to cost more in latency than it saves in bytes.
_MAX_GATHERED_BYTES = 1 << 20


def all_reduce(x: Array, *, group: int) -> Results:
    """Sum `x` over the ranks: in rank order and in float32, rounded once.

    Args:
        x: float, of any shape.
        group: the ranks that take part.

    Returns:
        An array like `x`. An element's bits are the same on every rank, whatever the size of `x`.
    """
    return (Result(expect("x", x, None, FLOATS), dtype_name(x)),)


def all_gather(x: Array, *, group: int) -> Results:
    """Join the ranks' `x` along axis 0, in rank order.

    Args:
        x: `[rows, ...]`, of any dtype.
        group: the ranks that take part.

    Returns:
        `[ranks * rows, ...]`, the same on every rank.
    """
    rows, *rest = _expect_rows(x, (dtype_name(x),) if hasattr(x, "dtype") else ())
    return (Result((group * rows, *rest), dtype_name(x)),)


def reduce_scatter(x: Array, *, group: int) -> Results:
    """Give each rank its equal share of the rows of `all_reduce(x)`, with the same bits.

    Args:
        x: float `[ranks * rows, ...]`.
        group: the ranks that take part.

    Returns:
        `[rows, ...]`: on rank `r`, the sum's rows from `r * rows` on.
    """
    rows, *rest = _expect_rows(x, FLOATS)
    if rows % group:
        raise ValueError(f"x must have a number of rows that the {group} ranks divide, got {rows}")
    return (Result((rows // group, *rest), dtype_name(x)),)


def sums_in_one_exchange(x: Array, ranks: int) -> bool:
    """Whether every rank gathers all of `x` to sum it. Between two ranks, that moves no more than a ring does."""
    return ranks <= 2 or ranks * math.prod(x.shape) * x.dtype.itemsize <= _MAX_GATHERED_BYTES


def _expect_rows(x: Array, dtypes: tuple[str, ...]) -> tuple[int, ...]:
    if not (shape := expect("x", x, None, dtypes)):
        raise ValueError("x must have at least one axis, got a scalar")
    return shape
