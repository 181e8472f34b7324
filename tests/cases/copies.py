"""Cases of the copies of a cache."""

import math

import numpy as np

from .cache import E4M3, E5M2, spread_out
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits
from .data import BF16, F16, F32, INT32_MAX, poison


def same_values(got, want):
    """The same bits, but for those of a NaN."""
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    same_bits(got[~np.isnan(want)], want[~np.isnan(want)])


def convert(shape, source, dtype, scale=1.0):
    def build(seed):
        rng = np.random.default_rng(seed)
        if source in (E4M3, E5M2):
            cache = rng.permutation(math.prod(shape)).astype(np.uint8).view(source).reshape(shape)
        else:
            cache = spread_out(rng, shape, source)
            cache.flat[:5] = -0.0, np.inf, -np.inf, np.nan, -np.nan
        return {"cache": cache, "out_dtype": dtype, "scale": scale}

    compare = same_values if source in (E4M3, E5M2) else same_bits
    return Case("convert_cache", label(shape, source, dtype, scale=scale), build, (compare,))


def copy(runs, page, dtype, *, longest=None):
    """Runs that lie apart, in no order. From six up, five of them must be skipped."""
    room = longest or 1
    pages = (runs + 2) * room, (runs + 3) * room

    def build(seed):
        rng = np.random.default_rng(seed)
        size = pages[0] * math.prod(page) * np.dtype(dtype).itemsize
        starts, places = (rng.permutation(runs).astype(np.int32) * room + 1 for _ in range(2))
        counts = rng.integers(room + 1, size=runs, dtype=np.int32)
        if runs > 5:
            starts[:2], places[2:4] = (-1, pages[0] - room + 1), (-INT32_MAX, pages[1] - room + 1)
            counts[:6], places[4] = room, INT32_MAX
        if longest and runs > 7:
            counts[6:8] = -INT32_MAX, INT32_MAX
        return {
            "source": rng.integers(256, size=size, dtype=np.uint8).view(dtype).reshape(pages[0], *page),
            "destination": poison((pages[1], *page), dtype),
            "source_offsets": starts,
            "destination_offsets": places,
            "counts": counts if longest else None,
        }

    return Case("copy_pages", label(runs, (room, *page), dtype), build, (same_bits,))


def both_ends(arguments):
    arguments["source_offsets"][:] = 0, len(arguments["source"]) - 1
    arguments["destination_offsets"] = np.array([len(arguments["destination"]) - 1, 0], np.int64)


def no_pages(arguments):
    arguments["source"] = arguments["source"][:0]


CASES = [
    thorough(convert((3, 2, 5, 7, 16), BF16, E4M3, 0.3)),
    thorough(with_out(convert((5, 3, 40), E4M3, F16, 0.37))),
    with_out(convert((37, 64), F32, E5M2, 3.0)),
    convert((2051,), F16, E4M3),
    convert((3, 1024), E5M2, BF16, 0.1),
    convert((256,), E4M3, F32),
    convert((0, 8), BF16, E4M3),
    thorough(copy(9, (16, 3, 40), BF16)),
    copy(10, (), "uint8", longest=2100),
    thorough(copy(10, (5, 70), E5M2, longest=9)),
    copy(3, (1030,), F32, longest=2),
    edited("both_ends", copy(2, (4, 8), F16), both_ends),
    edited("no_pages", copy(2, (4, 8), "int8"), no_pages),
    on_gpu(convert((100, 16, 8, 128), BF16, E4M3, 0.3)),
    on_gpu(copy(100, (16, 8, 128), E4M3)),
]

HUGE = [
    Huge("past_2^31", convert((4, 16, 8, 128), BF16, E4M3, 0.3), filler={"cache": 2**17}),
    Huge(
        "past_2^31",
        copy(9, (16, 8, 128), BF16),
        filler={"source": 2**17, "destination": 2**17},
        shift={"source_offsets": 2**17, "destination_offsets": 2**17},
    ),
]

SWEEPS = [
    Sweep(lambda pages: convert((pages, 2, 64), BF16, E4M3), kernels=1),
    Sweep(lambda runs: copy(runs, (2, 64), BF16), kernels=1),
]

CONVERT, COPY = convert((4, 8), F32, E4M3), copy(2, (4, 8), F32)
BAD_CALLS = [
    BadCall(CONVERT, {"out_dtype": F16}, ValueError, "out_dtype must be one of float8_e4m3fn, float8_e5m2"),
    BadCall(CONVERT, {"cache": zeros(4, 8, dtype="uint8")}, TypeError, "cache must be float32 or"),
    BadCall(CONVERT, {"scale": 0.0}, ValueError, "scale must be from 2**-100 to 2**100"),
    BadCall(CONVERT, {"out": zeros(8, 4, dtype=E4M3)}, ValueError, "out must have shape [4, 8]"),
    BadCall(COPY, {"source": zeros()}, ValueError, "source must have an axis of pages"),
    BadCall(COPY, {"destination": zeros(5, 32)}, ValueError, "destination must have shape [pages, 4, 8]"),
    BadCall(COPY, {"counts": zeros(3, dtype="int32")}, ValueError, "counts must have shape [2]"),
]


def draw_convert_cache(draw):
    dtypes = draw.dtype(), draw.one_of(E4M3, E5M2)
    shape = (*draw.rows(), draw.size(600, least=5))
    return draw.out(convert(shape, *draw.one_of(dtypes, dtypes[::-1]), draw.one_of(1.0, 0.3, 3.0)))


def draw_copy_pages(draw):
    page = draw.one_of((), (draw.size(2100),), (draw.size(16), draw.size(70)))
    dtype = draw.one_of(BF16, F32, E4M3, "int8")
    return copy(draw.tokens(12), page, dtype, longest=draw.maybe(draw.size(9)))
