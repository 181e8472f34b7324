"""Latent attention, dense and sparse."""

import numpy as np

from gemel.interop.records import RECORDS
from gemel.interop.reference import records

from .attention_inputs import ATTENDED, E4M3, LSE, paged
from .case import BadCall, Case, Huge, Sweep, batch_invariant, edited, label, on_gpu, thorough, with_out, zeros
from .compare import within
from .data import BF16, F16, F32, INT32_MAX, normal, poison

TINY, V3, V4 = (32, 16), (512, 64), (512, 0)


def operands(rng, tokens, heads, sizes, dtype, cache, apart):
    """The arguments that both ops have, but for the cache."""
    value_size, width = sizes[0], sum(sizes)
    # A few keys dominate, so that results stay well above the tolerance in long contexts.
    q = normal(rng, (tokens, heads, width), dtype, scale=16 if dtype == E4M3 else 2)
    given = {"q": q[..., :value_size].copy(), "q_rope": q[..., value_size:].copy()} if apart else {"q": q}
    for name, stored in (("q_scale", dtype), ("cache_scale", cache)):
        if stored == E4M3:
            given[name] = rng.uniform(0.07, 0.14, 1).astype(F32)
    record = {"record": cache} if cache in RECORDS else {}
    return given | record | {"scale": 1.1 * width**-0.5, "value_size": value_size}


def filled_cache(rng, shape, slots, width, dtype, cache):
    """Poisoned pages, with rows at `slots`. A record's groups differ in size, so that a wrong scale shows."""
    if cache in RECORDS:
        rows = normal(rng, (len(slots), width), F32) * rng.uniform(0.1, 1.3, (len(slots), width // 32)).repeat(32, 1)
        rows *= 2.0 ** rng.integers(-2, 1, (len(slots), width // 64)).repeat(64, 1)
        return records.write(poison((*shape, RECORDS[cache].size), "uint8"), slots, rows.astype(F32), RECORDS[cache])
    pages = poison((*shape, width), cache or dtype)
    pages.reshape(-1, width)[slots] = normal(rng, (len(slots), width), cache or dtype, scale=8 if cache else 1)
    return pages


def comparisons(dtype, others):
    return (within(*ATTENDED[BF16 if dtype == E4M3 else dtype]), *[LSE] * others)


def dense(
    name, batch, heads, sizes, dtype, *, page_size=16, max_pages=None, padding=0, cache=None, apart=False, **options
):
    """A batch is a list of (queries, keys), one pair for each sequence."""

    def build(seed):
        rng = np.random.default_rng(seed)
        queries, lengths = np.roll(np.array(batch, np.int32).reshape(-1, 2), seed, axis=0).T
        given = operands(rng, queries.sum() + padding, heads, sizes, dtype, cache, apart)
        given["q"][queries.sum() :] = poison((padding, *given["q"].shape[1:]), dtype)
        keys = [np.zeros(lengths.sum(), np.int32)]
        [marks], table = paged(rng, keys, lengths, [[]] * len(lengths), page_size, max_pages, shared=0)
        pages = filled_cache(rng, marks.shape, np.flatnonzero(marks == 0), sum(sizes), dtype, cache)
        starts = np.cumsum([0, *queries], dtype=np.int32)
        return (
            given
            | options
            | {"cache": pages, "block_table": table, "query_starts": starts, "kv_lengths": lengths.copy()}
        )

    name = label(name, (heads, *sizes), dtype, cache=cache, page_size=page_size, apart=apart, **options)
    return Case("latent_attention", name, build, comparisons(dtype, options.get("return_lse", False)))


def lists(rng, tokens, entries, page_size, counted, *stored):
    """A cache, its lists and their counts. Half of the rows are poison, and only entries past a count name those."""
    shape = (min(entries, 300) // page_size + 3, page_size)
    filled, unfilled = np.array_split(1 + rng.permutation(np.prod(shape) - 1), 2)
    slots = rng.choice(filled, (tokens, entries))
    absurd = rng.choice([-1, -1, -INT32_MAX, INT32_MAX, np.prod(shape)], slots.shape)
    slots = np.where(rng.random(slots.shape) < 0.2, absurd, slots)
    # The second token's list names nothing, and the third's nothing in its first blocks.
    slots[1:2], slots[2:3, : entries * 3 // 4] = absurd[1:2], -1
    counts = None
    if counted:
        counts = np.resize([entries * 2 // 3, entries, INT32_MAX, -3, 1, 0], tokens).astype(np.int32)
        slots = np.where(np.arange(entries) < counts[:, None], slots, rng.choice(unfilled, slots.shape))
    return filled_cache(rng, shape, filled, *stored), slots.astype(np.int32), counts


def sparse(
    name,
    tokens,
    entries,
    heads,
    sizes,
    dtype,
    *,
    page_size=16,
    cache=None,
    apart=False,
    counted=False,
    extra=None,
    sinks=False,
    **options,
):
    """`extra` is the entries and the page size of a second cache."""

    def build(seed):
        rng = np.random.default_rng(seed)
        given = operands(rng, tokens, heads, sizes, dtype, cache, apart) | options
        for prefix, shape in (("", (entries, page_size)), ("extra_", extra)):
            if shape:
                arrays = lists(rng, tokens, *shape, counted, sum(sizes), dtype, cache)
                given |= {prefix + key: array for key, array in zip(("cache", "slots", "counts"), arrays, strict=True)}
        if sinks:
            given["sinks"] = np.append(rng.uniform(0, 7, heads - 2), [-np.inf, np.inf]).astype(F32)
        return given

    shown = {"cache": cache, "apart": apart, "counted": counted, "extra": bool(extra), "sinks": sinks}
    name = label(name, (tokens, entries), (heads, *sizes), dtype, page_size=page_size, **shown, **options)
    others = options.get("return_lse", False) + options.get("return_max_scores", False)
    return Case("sparse_latent_attention", name, build, comparisons(dtype, others))


def with_out_lse(case):
    def add(arguments):
        arguments["out_lse"] = poison(arguments["q"].shape[1::-1], F32)

    return edited("out_lse", case, add)


WITH_LSE = {"return_lse": True}
AS_VLLM = {"return_lse": True, "empty_lse": np.inf}
# A decode, a chunk, a sequence with no queries, one with no keys, and drafts that end a block.
MIXED = [(1, 70), (9, 21), (0, 5), (1, 0), (3, 64)]
FEW = [(1, 70), (2, 3)]
LONG = [(1, 700), (2, 130)]
UNEVEN = [(1, 9000), *[(1, 40)] * 5, (2, 300), (1, 0)]

DENSE = [
    thorough(dense("mixed", MIXED, 3, TINY, F32, padding=2, **WITH_LSE)),
    thorough(dense("few", FEW, 5, V3, BF16, page_size=64, **WITH_LSE)),
    with_out(dense("mixed", MIXED, 20, V3, F16, padding=3, apart=True)),
    with_out_lse(dense("cross", [(5, 2), (2, 40), (1, 0)], 2, (48, 0), BF16, page_size=48, causal=False, **WITH_LSE)),
    dense("prefill", [(70, 150)], 2, TINY, F32, page_size=32, **WITH_LSE),
    with_out(dense("split", LONG, 2, TINY, F32, padding=1, **WITH_LSE)),
    dense("balanced", [(1, 600), (1, 30), *[(1, 2)] * 7], 2, TINY, F32, max_pages=300, **WITH_LSE),
    with_out(dense("waves", [(1, 400), (2, 390), *[(1, 384)] * 17], 2, TINY, F32, max_pages=64, padding=1, **WITH_LSE)),
    dense("few", FEW, 4, V3, BF16, cache=E4M3, **WITH_LSE),
    dense("few", FEW, 4, V3, E4M3, cache=E4M3, apart=True, **WITH_LSE),
    dense("few", FEW, 2, TINY, F32, cache=E4M3),
    dense("few", FEW, 4, V3, BF16, cache="fp8_g128", **WITH_LSE),
    dense("few", FEW, 4, V3, BF16, cache="fp4_g16", **WITH_LSE),
    dense("few", FEW, 2, V4, BF16, cache="fp8_g64"),
    dense("no_tokens", [(0, 5)], 2, TINY, BF16),
    dense("no_sequences", [], 2, TINY, BF16, padding=2, **WITH_LSE),
]
SPARSE = [
    thorough(sparse("all", 4, 40, 3, TINY, F32, counted=True, extra=(20, 2), sinks=True, **AS_VLLM)),
    thorough(sparse("v4", 3, 70, 4, V4, BF16, cache="fp8_g64", counted=True, extra=(9, 2), sinks=True, **AS_VLLM)),
    sparse("prefill", 3, 70, 20, V3, BF16, page_size=1, return_max_scores=True, **AS_VLLM),
    with_out(sparse("split", 3, 600, 3, TINY, F32, extra=(70, 4), sinks=True, **AS_VLLM)),
    sparse("few", 3, 20, 2, V3, E4M3, cache=E4M3, apart=True, return_max_scores=True),
    *(
        sparse("few", 3, 20, 2, (512, RECORDS[record].width - 512), BF16, cache=record, **WITH_LSE)
        for record in ("fp8_g128", "fp8_g128_unrounded", "fp8_g32", "fp4_g16")
    ),
    sparse("few", 1, 20, 2, V3, F16, cache="fp8_g128_float16"),
    sparse("no_entries", 2, 0, 2, TINY, F32, **WITH_LSE),
    sparse("no_tokens", 0, 8, 2, TINY, F32),
]
REAL_SHAPES = [
    dense("decode", [(1, keys) for keys in range(1, 4096, 250)], 128, V3, BF16, page_size=64, **WITH_LSE),
    dense("uneven", UNEVEN * 4, 16, V3, BF16, page_size=64, max_pages=600, **WITH_LSE),
    dense("waves", [(2, keys) for keys in range(1000, 1111, 3)], 128, V3, BF16, page_size=64, padding=2, **WITH_LSE),
    with_out(dense("waves", [(1, 0), *[(1, 1100)] * 140], 16, V3, BF16, page_size=64, cache=E4M3, padding=3)),
    with_out(dense("chunks", [(130, 900), (2, 3000), (1, 1)], 40, V3, F16, padding=5, **WITH_LSE)),
    dense("drafts", [(2, 5000), (2, 333)], 64, V3, BF16, page_size=64, cache="fp8_g128", **WITH_LSE),
    sparse("prefill", 150, 2048, 128, V3, BF16, page_size=1, counted=True, return_max_scores=True, **AS_VLLM),
    sparse("decode", 7, 2048, 128, V3, BF16, page_size=64, cache="fp8_g128", **AS_VLLM),
    sparse(
        "v4", 6, 128, 64, V4, BF16, page_size=64, cache="fp8_g64", counted=True, extra=(1024, 2), sinks=True, **AS_VLLM
    ),
    sparse("v4", 70, 500, 72, V4, BF16, counted=True, extra=(200, 16), sinks=True),
]
INVARIANT = [batch_invariant(dense("long", [(1, 600), (3, 20)], 2, V3, BF16))]
CASES = [*DENSE, *SPARSE, *INVARIANT, *map(on_gpu, REAL_SHAPES)]

# Past 2^31 elements of rows, and past 2^32 bytes of records.
HUGE = [
    Huge("far_pages", dense("few", FEW, 16, V3, BF16, page_size=64), {"cache": 2**16}, shift={"block_table": 2**16}),
    Huge("far_slots", sparse("few", 4, 70, 16, V3, BF16), {"cache": 2**18}, shift={"slots": 2**22}),
    Huge("far_records", sparse("few", 4, 70, 16, V3, BF16, cache="fp8_g128"), {"cache": 2**19}, shift={"slots": 2**23}),
    Huge("many_tokens", sparse("few", 4, 20, 64, V3, BF16), {"q": 2**16, "slots": 2**16}),
]

SWEEPS = [
    Sweep(lambda tokens: dense("decode", [(1, 1)] * tokens, 16, TINY, BF16, max_pages=64), kernels=8),
    Sweep(lambda tokens: sparse("decode", tokens, 512, 16, TINY, BF16), kernels=8),
]

GOOD, LISTED = dense("good", FEW, 2, TINY, F32), sparse("good", 3, 8, 2, TINY, F32)
RECORD = sparse("good", 3, 8, 2, V3, BF16, cache="fp8_g128")
BAD_CALLS = [
    BadCall(GOOD, {"value_size": 24}, ValueError, "value_size must be a multiple of 16 up to 512, got 24"),
    BadCall(
        GOOD, {"value_size": 64}, ValueError, "q must have a width that is a multiple of 16 from 64 to 192, got 48"
    ),
    BadCall(GOOD, {"q": zeros(3, 0, 48)}, ValueError, "q must have at least one head"),
    BadCall(GOOD, {"q_rope": zeros(3, 2, 16)}, ValueError, "q must have shape [tokens, heads, 32]"),
    BadCall(GOOD, {"cache": zeros(4, 16, 32)}, ValueError, "cache must have shape [pages, page_size, 48]"),
    BadCall(GOOD, {"cache": zeros(0, 16, 48)}, ValueError, "cache must have at least one row"),
    BadCall(GOOD, {"q": zeros(3, 2, 48, dtype=E4M3)}, TypeError, "cache must be float8_e4m3fn"),
    BadCall(GOOD, {"kv_lengths": zeros(3, dtype="int32")}, ValueError, "kv_lengths must have shape [2]"),
    BadCall(GOOD, {"scale": 0.0}, ValueError, "scale must be positive"),
    BadCall(GOOD, {"causal": 1}, TypeError, "causal must be True or False"),
    BadCall(GOOD, {"cache_scale": zeros(1)}, ValueError, "cache_scale scales fp8, so it must be None beside float32"),
    BadCall(GOOD, {"out_lse": zeros(3, 2)}, ValueError, "out_lse must have shape [2, 3]"),
    BadCall(LISTED, {"slots": zeros(2, 8, dtype="int32")}, ValueError, "slots must have shape [3, entries]"),
    BadCall(LISTED, {"counts": zeros(3)}, TypeError, "counts must be int32"),
    BadCall(LISTED, {"extra_slots": zeros(3, 8, dtype="int32")}, TypeError, "extra_cache must be an array"),
    BadCall(LISTED, {"extra_cache": zeros(2, 4, 48)}, TypeError, "extra_slots must be an array"),
    BadCall(LISTED, {"sinks": zeros(3)}, ValueError, "sinks must have shape [2]"),
    BadCall(RECORD, {"record": None}, ValueError, "record must name the layout of a uint8 cache"),
    BadCall(RECORD, {"record": "fp4_g16"}, ValueError, "cache must have shape [pages, page_size, 352]"),
    BadCall(RECORD, {"q": zeros(3, 2, 512, dtype=BF16)}, ValueError, "record fp8_g128 needs queries of width 576"),
]


def any_latents(draw):
    """The sizes of a row's two parts, the queries' dtype, and the options that both ops have."""
    cache = draw.one_of(None, None, E4M3, draw.one_of(*RECORDS))
    if cache in RECORDS:
        sizes, dtype = (512, RECORDS[cache].width - 512), F16 if cache == "fp8_g128_float16" else BF16
    else:
        sizes = draw.size(144, step=16), draw.size(64, least=0, step=16)
        dtype = draw.one_of(BF16, F16, F32, *([E4M3] if cache else []))
    return sizes, dtype, {"cache": cache, "apart": bool(sizes[1]) and draw.flag()} | draw.flags("return_lse")


def draw_latent_attention(draw):
    sizes, dtype, options = any_latents(draw)
    options |= {"page_size": draw.one_of(16, 48, 64), "padding": draw.padding()} | draw.flags("causal")
    return draw.out(dense("drawn", draw.batch(9, 300), draw.size(9), sizes, dtype, **options))


def draw_sparse_latent_attention(draw):
    sizes, dtype, options = any_latents(draw)
    options |= draw.flags("counted", "sinks", "return_max_scores") | {"page_size": draw.size(64)}
    options |= draw.some(extra=(draw.size(40), draw.size(4)))
    return draw.out(sparse("drawn", draw.tokens(6), draw.size(300), draw.size(9, least=2), sizes, dtype, **options))
