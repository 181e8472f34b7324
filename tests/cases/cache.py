"""Cases of the cache write."""

import numpy as np

from gemel.interop.contracts.cache import CacheShape

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import same_bits
from .data import BF16, F16, F32, bits, normal, poison, scattered_slots


def empty_caches(rng, tokens, heads, head_size, dtype, *, pages, page_size, layout):
    """Poisoned caches, and slots in them for some tokens."""
    axes = CacheShape(pages, page_size, heads, head_size).axes(layout)
    slots = scattered_slots(rng, tokens, pages * page_size)
    return {"k_cache": poison(axes, dtype), "v_cache": poison(axes, dtype), "slots": slots, "layout": layout}


def write(shape, dtype, *, pages=5, page_size=16, layout="NHD"):
    def build(seed):
        rng = np.random.default_rng(seed)
        caches = empty_caches(rng, *shape, dtype, pages=pages, page_size=page_size, layout=layout)
        return {"k": normal(rng, shape, dtype), "v": normal(rng, shape, dtype), **caches}

    return Case("write_cache", label(shape, dtype, layout, page_size=page_size), build, (same_bits, same_bits))


def odd_bits(arguments):
    """What arithmetic would change: negative zero, a subnormal, infinities, a NaN with a payload."""
    for name in "kv":
        arguments[name][..., :4] = -0.0, np.inf, -np.inf, np.nan
        bits(arguments[name])[..., 3] |= 5
        bits(arguments[name])[..., 4] = 1


def first_and_last_slots(arguments):
    pages, page_size, *_ = arguments["k_cache"].shape
    arguments["slots"][:] = pages * page_size - 1, -1, 0


def only_padding(arguments):
    arguments["slots"][:] = -1


def wide_slots(arguments):
    arguments["slots"] = arguments["slots"].astype(np.int64)


CASES = [
    thorough(write((11, 2, 64), BF16)),
    thorough(write((9, 3, 80), F16, page_size=48, layout="HND")),
    write((1, 1, 1), F32, page_size=1),
    write((7, 5, 77), F32, page_size=3, layout="HND"),
    write((37, 8, 256), F16, pages=2, page_size=128),
    edited("odd_bits", write((11, 2, 64), BF16), odd_bits),
    edited("odd_bits", write((6, 1, 8), F32), odd_bits),
    edited("first_and_last_slots", write((3, 2, 72), BF16), first_and_last_slots),
    edited("only_padding", write((11, 2, 64), BF16), only_padding),
    edited("int64", write((11, 2, 64), BF16), wide_slots),
    write((0, 2, 64), BF16),
    on_gpu(write((1000, 8, 128), BF16, pages=100)),
    on_gpu(write((64, 8, 128), BF16, page_size=64, layout="HND")),
]

# Pages of 16 x 8 x 128 elements: 2^17 of them end at element 2^31.
FAR_PAGES = {"k_cache": 2**17, "v_cache": 2**17}
HUGE = [
    Huge("past_2^31", write((9, 8, 128), BF16), filler=FAR_PAGES, shift={"slots": 2**17 * 16}),
    Huge("many_tokens", write((9, 8, 128), BF16), filler=dict.fromkeys(("k", "v", "slots"), 2**17), fill={"slots": -1}),
]

SWEEPS = [Sweep(lambda tokens: write((tokens, 2, 64), BF16, pages=20), kernels=4)]

GOOD = write((4, 2, 8), F32)
BAD_CALLS = [
    BadCall(GOOD, {"v": zeros(3, 2, 8)}, ValueError, "v must have shape [4, 2, 8]"),
    BadCall(GOOD, {"k_cache": zeros(5, 16, 2, 8, dtype=F16)}, TypeError, "k_cache must be float32"),
    BadCall(GOOD, {"k_cache": zeros(0, 16, 2, 8)}, ValueError, "k_cache must not be empty"),
    BadCall(GOOD, {"v_cache": zeros(4, 16, 2, 8)}, ValueError, "v_cache must have shape [5, 16, 2, 8]"),
    BadCall(GOOD, {"layout": "HND"}, ValueError, "k_cache must have the 2 heads of k"),
    BadCall(GOOD, {"layout": "nhd"}, ValueError, "layout must be one of NHD, HND"),
    BadCall(GOOD, {"slots": zeros(4)}, TypeError, "slots must be int32 or int64"),
    BadCall(GOOD, {"slots": zeros(5, dtype="int32")}, ValueError, "slots must have shape [4]"),
]
