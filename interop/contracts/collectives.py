"""Contracts of the ops that several devices run together.

Every rank makes the same calls in the same order, with equal shapes and dtypes. `group` is the name of a mesh axis
inside `jax.shard_map`, or a `torch.distributed.ProcessGroup`. Nothing is overwritten. The bridges do not carry these
ops, and the reference takes a list with each rank's array.
"""

import math

from .checks import FLOATS, Array, Result, Results, dtype_name, expect, expect_number
from .norm import MAX_WIDTH

# Of a group, a contract needs only the number of ranks.
type Ranks = int

# Up to this size a second exchange is taken to cost more in latency than it saves in bytes.
_MAX_GATHERED_BYTES = 1 << 20


def all_reduce(x: Array, *, group: Ranks) -> Results:
    """Sum `x` over the ranks: in rank order and in float32, rounded once.

    Args:
        x: float, of any shape.
        group: the ranks that take part.

    Returns:
        An array like `x`. An element's bits are the same on every rank, whatever the size of `x`.
    """
    return (Result(expect("x", x, None, FLOATS), dtype_name(x)),)


def all_gather(x: Array, *, group: Ranks) -> Results:
    """Join the ranks' `x` along axis 0, in rank order.

    Args:
        x: `[rows, ...]`, of any dtype.
        group: the ranks that take part.

    Returns:
        `[ranks * rows, ...]`, the same on every rank.
    """
    rows, *rest = _expect_rows(x, (dtype_name(x),) if hasattr(x, "dtype") else ())
    return (Result((group * rows, *rest), dtype_name(x)),)


def reduce_scatter(x: Array, *, group: Ranks) -> Results:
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


def sharded_qk_norm(qkv: Array, q_weight: Array, k_weight: Array, *, group: Ranks, eps: float = 1e-6) -> Results:
    """Take the `rms_norm` of queries, and of keys, over all the heads on all the ranks, as MiniMax does.

    Only the sums of squares are exchanged: two float32 numbers a token, in one `all_reduce`.

    Args:
        qkv: float `[tokens, columns]`: this rank's queries, then its keys, then any columns that are not read.
        q_weight: any float dtype, `[q_width]`: this rank's shard.
        k_weight: any float dtype, `[k_width]`. Each width is at most 65536.
        group: the ranks that take part.
        eps: added to the mean squares.

    Returns:
        This rank's `(q, k)`, `[tokens, q_width]` and `[tokens, k_width]` in the dtype of `qkv`, rounded once.
    """
    tokens, columns = expect("qkv", qkv, ("tokens", "columns"), FLOATS)
    widths = *expect("q_weight", q_weight, ("q_width",), FLOATS), *expect("k_weight", k_weight, ("k_width",), FLOATS)
    if min(widths) < 1 or max(widths) > MAX_WIDTH:
        raise ValueError(f"the weights must have widths from 1 to {MAX_WIDTH}, got {widths[0]} and {widths[1]}")
    if columns < sum(widths):
        raise ValueError(f"qkv must have at least the {sum(widths)} columns that are normed, got {columns}")
    expect_number("eps", eps, minimum=0)
    return tuple(Result((tokens, width), dtype_name(qkv)) for width in widths)


def sums_in_one_exchange(x: Array, ranks: int) -> bool:
    """Whether every rank gathers all of `x` to sum it. Between two ranks, that moves no more than a ring does."""
    return ranks <= 2 or ranks * math.prod(x.shape) * x.dtype.itemsize <= _MAX_GATHERED_BYTES


def _expect_rows(x: Array, dtypes: tuple[str, ...]) -> tuple[int, ...]:
    if not (shape := expect("x", x, None, dtypes)):
        raise ValueError("x must have at least one axis, got a scalar")
    return shape


OPS = (all_reduce, all_gather, reduce_scatter, sharded_qk_norm)
