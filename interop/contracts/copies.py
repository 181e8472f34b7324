"""Contracts of the copies of a cache: into another dtype, and into another array."""

from collections.abc import Sequence

from ..formats import FP8
from .cache import CODE_DTYPES, FP8_E5M2
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, expect_number, output, updated

_FP8_DTYPES = (FP8, FP8_E5M2)


def convert_cache(cache: Array, *, out_dtype: str, scale: float = 1.0, out: Array | None = None) -> Results:
    """Turn floats into fp8 codes as `write_cache` does, or codes back into floats.

    Args:
        cache: float, float8_e4m3fn or float8_e5m2, of any shape.
        out_dtype: the name of the result's: one of those fp8 types for floats, and a float type for codes.
        scale: what a code is multiplied by to give its value. It is positive, and is rounded to float32.
        out: overwritten with the result.

    Returns:
        The saturated codes of `cache / scale`, or `cache * scale`, rounded to float32 and then to `out_dtype`.
    """
    shape = expect("cache", cache, None, (*FLOATS, *_FP8_DTYPES))
    expect_choice("out_dtype", out_dtype, _FP8_DTYPES if dtype_name(cache) in FLOATS else FLOATS)
    expect_number("scale", scale)
    if not 2.0**-100 <= scale <= 2.0**100:
        raise ValueError(f"scale must be from 2**-100 to 2**100, got {scale}")
    return (output(out, shape, out_dtype),)


def copy_pages(
    source: Array, destination: Array, source_offsets: Array, destination_offsets: Array, counts: Array | None = None
) -> Results:
    """Copy runs of pages from one array to another, bit for bit, on one device or between a device and the host.

    A page is an entry of the first axis, so with flat arrays the offsets and counts are in elements. Runs have no order
    among themselves: none may overwrite what another reads or writes. A run that is not wholly inside both arrays is
    skipped.

    On one device this is one kernel, and the offsets are there too. Between two, it is a transfer of just those pages,
    and the offsets are read on the host. JAX's host is `jax.devices("cpu")`. A transfer cannot be jitted, so it
    donates `destination` itself.

    Args:
        source: `[pages, ...]`, in a dtype that a cache may have.
        destination: like `source`, with any number of pages. The runs are overwritten.
        source_offsets: int `[runs]`, the first page of each run in `source`.
        destination_offsets: int `[runs]`, likewise.
        counts: int `[runs]`, the pages of each run. None is one each.

    Returns:
        `destination`.
    """
    shape = expect("source", source, None, (*FLOATS, *CODE_DTYPES))
    if not shape:
        raise ValueError("source must have an axis of pages, got a scalar")
    expect("destination", destination, ("pages", *shape[1:]), (dtype_name(source),))
    runs = expect("source_offsets", source_offsets, ("runs",), INDICES)
    expect("destination_offsets", destination_offsets, runs, INDICES)
    if counts is not None:
        expect("counts", counts, runs, INDICES)
    return (updated("destination", destination),)


def runs_inside(
    source: Array, destination: Array, source_offsets: Array, destination_offsets: Array, counts: Array | None
) -> Sequence[tuple[int, int, int]]:
    """Read the runs that `copy_pages` does not skip. Those that continue one another become one transfer."""
    sizes = [1] * len(source_offsets) if counts is None else counts.tolist()
    runs: list[tuple[int, int, int]] = []
    for start, place, count in zip(source_offsets.tolist(), destination_offsets.tolist(), sizes, strict=True):
        if count <= 0 or not (0 <= start <= len(source) - count and 0 <= place <= len(destination) - count):
            continue
        if runs and (start, place) == (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]):
            start, place, earlier = runs.pop()
            count += earlier
        runs.append((start, place, count))
    return runs


OPS = (convert_cache, copy_pages)
