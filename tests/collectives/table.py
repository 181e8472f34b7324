"""The calls that every group makes, in NumPy. A rank's arrays come from its seed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cases.data import BF16, F16, F32, normal, poison

SIZES = (2, 3, 4)


class Call(NamedTuple):
    name: str
    op: str
    build: Callable  # from a generator and the number of ranks, to one rank's arrays
    options: tuple = ()
    error: str | None = None

    def __str__(self):
        return f"{self.op}.{self.name}"

    def arrays(self, rank, ranks):
        return self.build(np.random.default_rng(rank), ranks)

    def by_argument(self, ranks):
        """For each argument, every rank's array."""
        return list(zip(*(self.arrays(rank, ranks) for rank in range(ranks)), strict=True))


def terms(rng, shape, dtype):
    """Of such different sizes that another order of summing, or a further rounding, gives other bits."""
    return (normal(rng, shape, F32) * 2.0 ** rng.integers(-6, 7, shape)).astype(dtype)


def qkv(tokens, q_width, k_width, dtype, weight_dtype=None):
    def build(rng, _):
        # Each rank's values have a scale of their own, which a local norm would remove. The values are not read.
        runs = [normal(rng, (tokens, width), dtype, 2 ** rng.uniform(-3, 3)) for width in (q_width, k_width)]
        weights = [normal(rng, (width,), weight_dtype or dtype) for width in (q_width, k_width)]
        return np.hstack([*runs, poison((tokens, k_width), dtype)]), *weights

    return build


def zeros(*shapes, dtype=F32):
    return lambda *_: [np.zeros(shape, dtype) for shape in shapes]


CALLS = [
    *(Call(dtype, "all_reduce", lambda rng, _, d=dtype: [terms(rng, (7, 33), d)]) for dtype in (F32, BF16, F16)),
    # Too large to gather whole, and of a size that no group divides.
    Call("large", "all_reduce", lambda rng, _: [terms(rng, (301, 599), BF16)]),
    Call("large_float32", "all_reduce", lambda rng, _: [terms(rng, (96, 1024), F32)]),
    Call("transposed", "all_reduce", lambda rng, _: [terms(rng, (5, 3), F32).T]),
    Call("scalar", "all_reduce", lambda rng, _: [np.array(terms(rng, (), F32))]),
    Call("extremes", "all_reduce", lambda *_: [np.array([-0.0, np.inf, 60000, -60000], F16)]),
    Call("empty", "all_reduce", zeros((0, 8))),
    *(
        Call(dtype, "all_gather", lambda rng, _, d=dtype: [normal(rng, (3, 5), F32, 20).astype(d)])
        for dtype in (BF16, "float8_e4m3fn", "int32")
    ),
    Call("bool", "all_gather", lambda rng, _: [rng.random(9) < 0.5]),
    Call("strided", "all_gather", lambda rng, _: [terms(rng, (10,), F32)[::2]]),
    Call("empty", "all_gather", zeros((2, 0))),
    *(Call(d, "reduce_scatter", lambda rng, n, d=d: [terms(rng, (3 * n, 5, 7), d)]) for d in (F32, BF16)),
    Call("empty", "reduce_scatter", zeros((0, 8))),
    Call("minimax", "sharded_qk_norm", qkv(3, 1536, 256, BF16)),
    Call("odd", "sharded_qk_norm", qkv(5, 63, 3, F32, F16), (("eps", 0.5),)),
    Call("empty", "sharded_qk_norm", qkv(0, 128, 128, F16)),
]
BAD_CALLS = [
    Call("integers", "all_reduce", zeros(3, dtype="int32"), error="x must be float32 or bfloat16 or float16"),
    Call("scalar", "all_gather", zeros(()), error="x must have at least one axis"),
    Call("uneven", "reduce_scatter", zeros(7), error="ranks divide, got 7"),
    Call("narrow", "sharded_qk_norm", zeros((1, 8), 6, 3), error="qkv must have at least the 9 columns"),
    Call("no_keys", "sharded_qk_norm", zeros((1, 8), 6, 0), error="the weights must have widths from 1"),
    Call("eps", "sharded_qk_norm", zeros((1, 8), 4, 4), (("eps", -1),), "eps must be finite and at least 0"),
]


def outcome(run, *arguments):
    """What `run` returns, or the error that it raises."""
    try:
        return run(*arguments)
    except (TypeError, ValueError) as error:
        return error
