"""Cases of joining two results of attention."""

import numpy as np

from gemel.interop.formats import FP8

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once
from .data import BF16, F16, F32, normal, poison


def nearly_the_same_codes(got, want):
    """A sum next to a tie may take either code."""
    got, want = got.astype(F32), want.astype(F32)
    np.testing.assert_allclose(got, want, atol=2**-9, rtol=2**-3)
    assert np.count_nonzero((got != want) & ~np.isnan(want)) <= 1 + want.size // 1000


def close_logs(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=1e-5)


def merge(shape, dtype, *, lse=True, fp8=False, prefix_tokens=None):
    """A fifth of each side's rows are empty, and hold NaN. So does all of the prefix past `prefix_tokens`."""
    tokens, heads, _ = shape

    def build(seed):
        rng, arguments = np.random.default_rng(seed), {"return_lse": lse, "prefix_tokens": prefix_tokens}
        # Far enough from 0 that an exponential of either alone would overflow or vanish.
        centre = rng.choice(np.float32([0, 0, 200, -200]), (heads, tokens))
        for side in ("prefix", "suffix"):
            rows, logs = normal(rng, shape, dtype), centre + normal(rng, (heads, tokens), F32, 2)
            logs += rng.choice(np.float32([0, np.inf, -np.inf]), logs.shape, p=[0.8, 0.1, 0.1])
            rows[np.isinf(logs).T] = np.nan
            arguments |= {side: rows, f"{side}_lse": logs}
        if prefix_tokens is not None:
            arguments["prefix"][prefix_tokens:] = arguments["prefix_lse"][:, prefix_tokens:] = np.nan
        # Some of the values saturate.
        return arguments | ({"out_scale": np.float32([0.004 + 0.001 * seed])} if fp8 else {})

    compare = (nearly_the_same_codes if fp8 else rounded_once, close_logs)
    name = label(shape, dtype, lse=lse, fp8=fp8, prefix_tokens=None if prefix_tokens is None else str(prefix_tokens))
    return Case("merge_attention", name, build, compare[: 1 + lse])


def over(side):
    def edit(arguments):
        arguments["out"] = arguments[side]
        arguments["out_lse"] = poison(arguments["prefix_lse"].shape, F32)

    return edit


def extremes(arguments):
    """Both sides empty, a side that outweighs the other beyond float32, and values and logs that are not finite."""
    arguments["prefix"][:2], arguments["suffix"][:2] = 1, 2
    arguments["prefix_lse"][:, :2] = [np.inf, 500], [-np.inf, np.nan], [np.inf, 0]
    arguments["suffix_lse"][:, :2] = [-np.inf, -500], [-np.inf, 0], [np.inf, 0]
    arguments["suffix"][1, 2, :3] = np.inf, -np.inf, np.nan


CASES = [
    thorough(edited("over_prefix", merge((5, 19, 128), BF16), over("prefix"))),
    thorough(with_out(edited("extremes", merge((6, 3, 48), F16, fp8=True, prefix_tokens=4), extremes))),
    edited("extremes", merge((3, 3, 64), F32), extremes),
    edited("over_suffix", merge((7, 5, 96), F16, prefix_tokens=3), over("suffix")),
    merge((3, 2, 32), BF16, prefix_tokens=0),
    merge((9, 1, 1), F32, lse=False),
    merge((1, 7, 37), BF16, lse=False, fp8=True),
    merge((2, 5, 576), F32, fp8=True),
    merge((2, 1, 2500), BF16),
    merge((0, 4, 64), BF16),
    on_gpu(merge((333, 128, 128), BF16, prefix_tokens=200)),
    on_gpu(merge((333, 64, 64), BF16, fp8=True)),
]

HUGE = [
    Huge(
        "past_2^31",
        merge((3, 32, 128), BF16, lse=False),
        filler=dict.fromkeys(("prefix", "prefix_lse", "suffix", "suffix_lse"), 2**19),
        axis={"prefix_lse": 1, "suffix_lse": 1},
    )
]

# The stride of a log-sum-exp is the tokens: 1, a multiple of 16, or neither.
SWEEPS = [Sweep(lambda tokens: merge((tokens, 4, 64), BF16, prefix_tokens=tokens // 2), kernels=3)]

SMALL = merge((2, 3, 16), BF16)
BAD_CALLS = [
    BadCall(SMALL, {"prefix": zeros(2, 3, 0)}, ValueError, "prefix must have a head size of at least 1"),
    BadCall(SMALL, {"suffix": zeros(2, 3, 16, dtype=F16)}, TypeError, "suffix must be bfloat16"),
    BadCall(SMALL, {"prefix_lse": zeros(2, 3)}, ValueError, "prefix_lse must have shape [3, 2]"),
    BadCall(SMALL, {"suffix_lse": zeros(3, 2, dtype=BF16)}, TypeError, "suffix_lse must be float32"),
    BadCall(SMALL, {"prefix_tokens": 3}, ValueError, "prefix_tokens must be at most the 2 tokens, got 3"),
    BadCall(SMALL, {"prefix_tokens": -1}, ValueError, "prefix_tokens must not be negative"),
    BadCall(SMALL, {"out_scale": zeros(3)}, ValueError, "out_scale must have one element"),
    BadCall(SMALL, {"out": zeros(2, 3, 16, dtype=FP8)}, TypeError, "out must be bfloat16"),
    BadCall(SMALL, {"out_scale": zeros(1), "out": zeros(2, 3, 16, dtype=BF16)}, TypeError, f"out must be {FP8}"),
    BadCall(SMALL, {"out_lse": zeros(2, 3)}, ValueError, "out_lse must have shape [3, 2]"),
]


def draw_merge_attention(draw):
    shape = draw.tokens(20), draw.size(9), draw.size(600)
    options = draw.flags("lse", "fp8") | draw.some(prefix_tokens=draw.between(0, shape[0]))
    return draw.out(merge(shape, draw.dtype(), **options))
