"""Builds calls of attention. A batch is a list of (queries, keys), one pair for each sequence."""

import numpy as np

from gemel.interop.contracts.cache import swizzled_place

from .case import Case, label
from .compare import within
from .data import BF16, F16, F32, INT32_MAX, normal, poison

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# Wider than one rounding in 16 bits, since the weights are rounded before they meet the values.
ATTENDED = {F32: (2e-5, 1e-5), BF16: (1.5e-2, 1e-2), F16: (2e-3, 2e-3)}
# Tight enough to miss one key in some thousands, which the result alone would hide.
LSE = within(1e-4, 1e-5)
OUT_SCALE = 2**-7 * 1.1  # The largest results saturate.
NODES = 7


def stored_rows(rng, shape, dtype, cache):
    """Rows for a cache of this kind, and for its scale cache if it has one. Their values are near 1, or 8 as codes."""
    if cache is None:
        return [normal(rng, shape, dtype)]
    if cache in (E4M3, E5M2):
        return [normal(rng, shape, cache, scale=8)]
    if cache == "nvfp4":
        codes = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
        return [codes, rng.uniform(1, 4, (*shape[:-1], shape[-1] // 16)).astype(E4M3)]
    codes = normal(rng, shape, F32, scale=40).clip(-128, 127).astype({"int8": "int8", "fp8_by_token": E4M3}[cache])
    return [codes, rng.uniform(0.1, 0.3, (*shape[:-1], 1)).astype(F32)]


def paged(rng, rows, lengths, forgotten, page_size, max_pages, shared):
    """An array of pages for each array of `rows`, and their table. Pages are shuffled, and all unseen is a trap."""
    counts = -(-lengths // page_size)
    # Page 0 is never used: it is where a zeroed or clamped entry would point.
    free = iter(1 + rng.permutation(counts.sum() + 1))
    caches = [poison((counts.sum() + 2, page_size, *array.shape[1:]), array.dtype) for array in rows]
    absurd = np.array([-1, 0, -INT32_MAX, INT32_MAX, 10**6], np.int32)
    table = rng.choice(absurd, (len(lengths), max_pages or max(counts, default=0) + 1))
    for pages, length, start, gap in zip(table, lengths, np.cumsum([0, *lengths]), forgotten, strict=False):
        key = np.setdiff1d(np.arange(length), gap)
        entry, row = np.divmod(key, page_size)
        pages[np.unique(entry)] = [next(free) for _ in np.unique(entry)]
        pages[:shared] = table[0, :shared]
        for cache, array in zip(caches, rows, strict=True):
            cache[pages[entry], row] = array[start + key]
    return caches, table


def forgotten_keys(sequence, position, options):
    """The keys that lie behind all that a sequence's first query sees."""
    window, chunk = options.get("window") or INT32_MAX, options.get("chunk_size") or INT32_MAX
    first = max(position - window + 1, (position // chunk - options.get("chunk_lookback", 0)) * chunk)
    for start, end in options["prefix_ranges"][sequence] if "prefix_ranges" in options else []:
        if start <= position <= end and start < end:
            first = min(first, max(start, position - window + 1) if options.get("window_limits_ranges") else start)
    return np.arange(max(options["kept_keys"][sequence], 0) if "kept_keys" in options else 0, max(first, 0))


def ranges(rng, lengths, _):
    """One range over the last tokens and past the end, two anywhere, and padding of both kinds."""
    starts = np.column_stack([lengths - 4, *rng.integers(0, lengths + 1, (2, len(lengths))), 0 * lengths, lengths])
    sizes = np.array([9, 70, 5, 0, -9])
    return np.stack([starts, starts + sizes], -1).astype(np.int32)


def tree(rng, *_):
    """Finite biases, and branches that hide one another. The root hides even itself."""
    bias = np.where(rng.random((NODES, NODES)) < 0.4, -np.inf, normal(rng, (NODES, NODES), F32))
    bias[0, 0] = -np.inf
    return bias.astype(F32)


# How to draw each option that is an array, from the sequences' lengths and the query heads.
TABLES = {
    "causal_sequences": lambda rng, lengths, _: np.arange(len(lengths)) % 2 == rng.integers(2),
    "kept_keys": lambda rng, lengths, _: rng.integers(-2, lengths // 3 + 3).astype(np.int32),
    "prefix_ranges": ranges,
    "alibi_slopes": lambda rng, _, heads: rng.uniform(0.01, 0.3, heads).astype(F32),
    "alibi_slopes_by_sequence": lambda rng, lengths, heads: rng.uniform(0.01, 0.3, (len(lengths), heads)).astype(F32),
    "tree_bias": tree,
    "sinks": lambda rng, _, heads: np.append(rng.uniform(0, 7, heads - 1), -np.inf if heads > 1 else 3).astype(F32),
    "out_scale": lambda *_: np.full(1, OUT_SCALE, F32),
}


def in_fp8(atol, rtol):
    """The tolerance of the float result, and the step to the next code."""
    return within(atol / OUT_SCALE, rtol + 2**-3)


def attention(
    name,
    batch,
    heads,
    head_size,
    dtype,
    *,
    page_size=16,
    max_pages=None,
    shared=0,
    padding=0,
    value_size=None,
    cache=None,
    scales="head",
    **options,
):
    """A case, which is unpaged if `page_size` is None. An option of `TABLES` is drawn if it is given as True.

    Codes have a scale for the "tensor", each "head" or each "sequence" and head.
    """
    q_heads, kv_heads = heads

    def build(seed):
        rng = np.random.default_rng(seed)
        # Another seed gives every row of the batch another length.
        queries, lengths = np.roll(np.array(batch, np.int32).reshape(-1, 2), seed, axis=0).T
        given = {
            key.removesuffix("_by_sequence"): TABLES[key](rng, lengths, q_heads) if key in TABLES else value
            for key, value in options.items()
        }
        # Large queries let a few keys dominate, so that results stay well above the tolerance in long contexts.
        q = normal(rng, (queries.sum(), q_heads, head_size), dtype, scale=16 if dtype == E4M3 else 2)
        shape = {"tensor": (), "head": (kv_heads,), "sequence": (len(lengths), kv_heads)}[scales]
        for key in ["q_scale"] * (dtype == E4M3) + ["k_scale", "v_scale"] * (cache is not None):
            given[key] = np.asarray(rng.uniform(0.07, 0.14, shape), F32)
        given["q"] = np.concatenate([q, poison((padding, q_heads, head_size), dtype)])
        given["query_starts"] = np.cumsum([0, *queries], dtype=np.int32)

        sides = [
            stored_rows(rng, (lengths.sum(), kv_heads, size or head_size), dtype, cache) for size in (None, value_size)
        ]
        rows = [array for pair in zip(*sides, strict=True) for array in pair]
        if page_size is None:
            k, v = (np.concatenate([side, poison((padding, *side.shape[1:]), side.dtype)]) for side in rows)
            return given | {"k": k, "v": v, "key_starts": np.cumsum([0, *lengths], dtype=np.int32)}
        forgotten = [forgotten_keys(s, int(position), given) for s, position in enumerate(lengths - queries)]
        caches, table = paged(rng, rows, lengths, forgotten, page_size, max_pages, shared)
        if options.get("swizzled_v_scales"):
            plain, (row, group) = caches[3].copy(), np.indices((page_size, caches[3].shape[-1]))
            to_row, to_group = swizzled_place(row, group, plain.shape[-1])
            caches[3][:, to_row, :, to_group] = plain[:, row, :, group]
        if options.get("layout") == "HND":
            caches = [pages.swapaxes(1, 2).copy() for pages in caches]
        names = ("k_cache", "v_cache", "k_scale_cache", "v_scale_cache")
        return given | dict(zip(names, caches, strict=False)) | {"block_table": table, "kv_lengths": lengths.copy()}

    # The weights of fp8 queries are rounded to bfloat16 if there is a scale cache.
    coarsest = BF16 if dtype == E4M3 and cache not in (E4M3, E5M2) else options.get("out_dtype", BF16)
    compare = (in_fp8 if "out_scale" in options else within)(*ATTENDED[coarsest if dtype == E4M3 else dtype])
    name = label(name, (*heads, head_size), dtype, value_size=value_size, cache=cache, page_size=page_size, **options)
    op = "ragged_attention" if page_size is None else "paged_attention"
    return Case(op, name, build, (compare, LSE)[: 1 + options.get("return_lse", False)])
