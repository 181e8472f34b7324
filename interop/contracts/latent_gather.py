"""The contract of the gather from a latent cache."""

from ..formats import FP8
from ..records import record_named
from .cache import FP8_E5M2
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, expect_count, output
from .latent_cache import expect_latent_cache

_COPIED = ("uint8", "int16", "int32")


def gather_latent_cache(
    cache: Array,
    block_table: Array,
    starts: Array,
    first_positions: Array | None = None,
    *,
    rows: int | None = None,
    out_dtype: str | None = None,
    scale: Array | None = None,
    record: str | None = None,
    host_cache: Array | None = None,
    host_rows: Array | None = None,
    resident_slots: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Lay a stretch of each sequence's cached rows end to end, decoded or as they are.

    Row `starts[s] + i` of the result is position `first_positions[s] + i` of sequence `s`. A row is skipped if no
    sequence owns it, or if its position is outside the table or its page outside the cache. A skipped row keeps what
    `out` held, and is 0 in a new array.

    Args:
        cache: as in `write_latent_cache`. Without a `record` it may also be uint8, int16 or int32, which are copied.
        block_table: int `[sequences, max_pages]`.
        starts: ascending int `[sequences + 1]`. With one entry fewer, the last sequence runs to the result's end.
        first_positions: int `[sequences]`, in tokens. None is 0.
        rows: the length of the result. It is needed without `out`.
        out_dtype: that of the result: a float, or the cache's own to copy its codes. None is that of `out`, else that
            of a float cache, else bfloat16.
        scale: one float32, by which decoded fp8 is multiplied. None is 1.
        record: as in `write_latent_cache`.
        host_cache: `[host_size, cache.shape[2]]` in the dtype of `cache`: further rows. For those in pinned memory,
            pass `gemel.interop.device_view` of them. With it, the table gives a virtual slot `page * page_size + row`,
            which the next two arrays look up.
        host_rows: int `[virtual_slots]`: the row of `host_cache` to read where there is no resident slot.
        resident_slots: int `[virtual_slots]`: the slot of `cache` to read, unless it is negative.
        out: overwritten with the result.

    Returns:
        `[rows, width]`. A code times its scale is computed in float32 and rounded once.
    """
    width = expect_latent_cache(cache, scale, record, (*FLOATS, FP8, FP8_E5M2, *_COPIED))
    sequences, _ = expect("block_table", block_table, ("sequences", "max_pages"), INDICES)
    if 0 in block_table.shape:
        raise ValueError(f"block_table must not be empty, got shape {list(block_table.shape)}")
    if (found := expect("starts", starts, ("sequences + 1",), INDICES)[0]) not in (sequences, sequences + 1):
        raise ValueError(f"starts must have {sequences + 1} or {sequences} entries, got {found}")
    if first_positions is not None:
        expect("first_positions", first_positions, (sequences,), INDICES)
    if host_cache is not None or host_rows is not None or resident_slots is not None:
        expect("host_cache", host_cache, ("host_size", cache.shape[2]), (dtype_name(cache),))
        expect("resident_slots", resident_slots, expect("host_rows", host_rows, ("virtual_slots",), INDICES), INDICES)
        if 0 in (*host_cache.shape, *host_rows.shape):  # type: ignore[union-attr]
            raise ValueError("host_cache and host_rows must not be empty")
        if record and record_named(record).has_scales_apart:
            raise ValueError(f"host_cache needs a record that lies in one piece, got {record}")

    own = dtype_name(cache)
    decodes = record is not None or scale is not None
    dtypes = FLOATS if decodes or own in FLOATS else (own,) if own in _COPIED else (*FLOATS, own)
    if out is not None:
        found, _ = expect("out", out, ("rows", width), dtypes)
        rows, out_dtype = found if rows is None else rows, out_dtype or dtype_name(out)
    if rows is None:
        raise ValueError("rows must be given, unless out is")
    expect_count("rows", rows)
    out_dtype = out_dtype or (own if own in FLOATS else "bfloat16")
    expect_choice("out_dtype", out_dtype, dtypes)
    return (output(out, (rows, width), out_dtype),)


OPS = (gather_latent_cache,)
