"""Cases of paged attention. A batch is a list of (queries, keys), one pair for each sequence."""

import numpy as np

from .cache import FAR_PAGES
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import within
from .data import BF16, F16, F32, INT32_MAX, normal, poison

# Wider than one rounding in 16 bits, since the weights are rounded before they meet the values.
ATTENDED = {F32: within(2e-5, 1e-5), BF16: within(1.5e-2, 1e-2), F16: within(2e-3, 2e-3)}
# Tight enough to miss one key in some thousands, which the result alone would hide.
LSE = within(1e-4, 1e-5)


def paged(rng, lengths, heads, head_size, dtype, page_size, max_pages, shared):
    """Caches and a table for these sequences. Pages are shuffled, and all that no sequence owns is a trap."""
    counts = -(-lengths // page_size)
    # Page 0 is never used: it is where a zeroed or clamped entry would point.
    free = iter(1 + rng.permutation(counts.sum() + 1))
    k_cache, v_cache = (poison((counts.sum() + 2, page_size, heads, head_size), dtype) for _ in "kv")
    absurd = np.array([-1, 0, -INT32_MAX, INT32_MAX, 10**6], np.int32)
    table = rng.choice(absurd, (len(lengths), max_pages or max(counts, default=0) + 1))
    for pages, count, length in zip(table, counts, lengths, strict=True):
        pages[:count] = [next(free) for _ in range(count)]
        pages[:shared] = table[0, :shared]
        page, row = np.divmod(np.arange(length), page_size)
        for cache in (k_cache, v_cache):
            cache[pages[page], row] = normal(rng, (length, heads, head_size), dtype)
    return k_cache, v_cache, table


def attention(name, batch, heads, head_size, dtype, *, page_size=16, max_pages=None, shared=0, padding=0, **options):
    q_heads, kv_heads = heads

    def build(seed):
        rng = np.random.default_rng(seed)
        # Another seed gives every row of the batch another length.
        queries, lengths = np.roll(np.array(batch, np.int32).reshape(-1, 2), seed, axis=0).T
        k_cache, v_cache, table = paged(rng, lengths, kv_heads, head_size, dtype, page_size, max_pages, shared)
        if options.get("layout") == "HND":
            k_cache, v_cache = k_cache.swapaxes(1, 2).copy(), v_cache.swapaxes(1, 2).copy()
        # Large queries let a few keys dominate, so that results stay well above the tolerance in long contexts.
        q = normal(rng, (queries.sum(), q_heads, head_size), dtype, scale=2)
        return {
            "q": np.concatenate([q, poison((padding, q_heads, head_size), dtype)]),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "block_table": table,
            "query_starts": np.cumsum([0, *queries], dtype=np.int32),
            "kv_lengths": lengths.copy(),
            **options,
        }

    name = label(name, (*heads, head_size), dtype, page_size=page_size, **options)
    return Case("paged_attention", name, build, (ATTENDED[dtype], LSE)[: 1 + options.get("return_lse", False)])


def far_from_zero(sign):
    """Products near 100,000: past float16, and scores whose exponential float32 cannot hold."""

    def edit(arguments):
        # Whole numbers, so that the sums are exact and the usual tolerance holds.
        arguments["q"], arguments["k_cache"] = np.rint(arguments["q"]), np.rint(arguments["k_cache"])
        arguments["q"][..., 0], arguments["k_cache"][..., 0] = sign * 320, 320

    return edit


def decodes(*lengths):
    return [(1, length) for length in lengths]


MIXED = [(1, 37), (19, 19), (0, 0), (5, 66), (1, 16)]
DECODES = decodes(1, 15, 16, 17, 130)
# No keys, no queries, and more queries than keys.
HOLLOW = [(0, 0), (1, 0), (1, 3), (0, 20), (7, 2), (3, 0), (0, 0)]
# Few sequences and a table with room for 512 keys or more: the kernels split the keys between programs.
LONG = decodes(1100, 3)
LONG_MIXED = [(3, 600), (1, 0), (1, 513)]

CASES = [
    thorough(attention("mixed", MIXED, (8, 2), 64, BF16, padding=3, return_lse=True)),
    with_out(attention("mixed", MIXED, (5, 1), 72, F16, padding=6, layout="HND")),
    attention("mixed", MIXED, (2, 2), 96, F32, page_size=48, scale=0.05, return_lse=True),
    attention("decode", DECODES, (9, 3), 64, F32),
    attention("decode", DECODES, (7, 1), 128, BF16, page_size=128, layout="HND", return_lse=True),
    attention("decode", DECODES, (4, 1), 256, F16, page_size=48),
    attention("decode", DECODES, (2, 2), 16, BF16),
    attention("prefill", [(150, 150)], (4, 1), 128, BF16, return_lse=True),
    attention("prefill", [(70, 70), (65, 65)], (1, 1), 80, F16, page_size=48, layout="HND"),
    attention("chunks", [(33, 200), (2, 129)], (7, 1), 192, BF16, page_size=128),
    attention("chunks", [(20, 90), (17, 17)], (2, 1), 256, F32, layout="HND"),
    attention("wide_group", [(1, 40), (3, 21)], (71, 1), 64, BF16, return_lse=True),
    attention("shared_pages", [(1, 40), (6, 70), (1, 32)], (4, 2), 64, F16, shared=2),
    attention("hollow", HOLLOW, (4, 1), 64, BF16, padding=2, return_lse=True),
    with_out(attention("hollow", HOLLOW, (2, 2), 80, F32, padding=70)),
    attention("negative", MIXED, (2, 1), 64, F32, scale=-0.125),
    attention("uniform", MIXED, (2, 1), 64, F32, scale=0.0, return_lse=True),
    thorough(with_out(attention("split", LONG, (4, 1), 128, BF16, padding=1, return_lse=True))),
    attention("split", LONG_MIXED, (10, 2), 80, F16, page_size=48, padding=2, layout="HND", return_lse=True),
    attention("split", decodes(700), (3, 1), 64, F32, page_size=128),
    attention("split_but_short", decodes(2, 0, 33), (4, 2), 64, BF16, max_pages=256, return_lse=True),
    edited("high", attention("mixed", MIXED, (2, 1), 64, F16, scale=2**-7, return_lse=True), far_from_zero(1)),
    edited("low", attention("split", LONG, (2, 1), 64, F16, scale=2**-7, return_lse=True), far_from_zero(-1)),
    attention("no_tokens", [(0, 5)], (4, 2), 64, BF16, return_lse=True),
    attention("no_sequences", [], (4, 2), 64, F16, padding=3, return_lse=True),
    on_gpu(attention("decode", decodes(*range(1, 1024, 32)), (32, 8), 128, BF16, return_lse=True)),
    on_gpu(attention("decode", decodes(8000), (32, 8), 128, BF16, page_size=64, return_lse=True)),
    on_gpu(attention("decode", decodes(32768, 100), (8, 1), 128, F16, layout="HND", return_lse=True)),
    on_gpu(attention("long_prefill", [(2049, 2049)], (4, 1), 128, BF16, return_lse=True)),
    on_gpu(attention("long_prefill", [(700, 700), (300, 1000)], (7, 1), 64, F16, page_size=128, layout="HND")),
    on_gpu(attention("long_prefill", [(600, 650)], (2, 1), 256, BF16, page_size=64)),
    on_gpu(attention("mixed", [(1, 1328), (5, 18), (129, 463), (1, 37)], (32, 8), 128, BF16, padding=120)),
    on_gpu(attention("65536_heads", decodes(*[1, 2, 3, 5] * 512), (32, 32), 16, BF16)),
]

FEW = attention("few", [(1, 37), (6, 20), (1, 16)], (16, 8), 128, BF16)
HUGE = [
    Huge("far_pages", FEW, filler=FAR_PAGES, shift={"block_table": 2**17}),
    Huge("many_sequences", FEW, filler=dict.fromkeys(("block_table", "query_starts", "kv_lengths"), 2**16)),
]

SWEEPS = [
    Sweep(lambda tokens: attention("decode", decodes(*[1] * tokens), (4, 1), 64, BF16, max_pages=64), kernels=8),
    Sweep(lambda tokens: attention("prefill", [(tokens, tokens)], (4, 1), 64, BF16), kernels=8),
]

GOOD = attention("good", [(1, 5), (3, 3)], (4, 2), 16, F32)
BAD_CALLS = [
    BadCall(GOOD, {"q": zeros(4, 4, 8)}, ValueError, "q must have a head size from 16 to 256, got 8"),
    BadCall(GOOD, {"q": zeros(4, 4, 512)}, ValueError, "q must have a head size from 16 to 256, got 512"),
    BadCall(GOOD, {"q": zeros(4, 3, 16)}, ValueError, "q must have a multiple of the cache's 2 heads"),
    BadCall(GOOD, {"q": zeros(4, 4, 16, dtype=BF16)}, TypeError, "k_cache must be bfloat16"),
    BadCall(GOOD, {"layout": "HND"}, ValueError, "k_cache must have pages of a multiple of 16"),
    BadCall(GOOD, {"block_table": zeros(2, 2)}, TypeError, "block_table must be int32"),
    BadCall(GOOD, {"query_starts": zeros(2, dtype="int32")}, ValueError, "query_starts must have shape [3]"),
    BadCall(GOOD, {"kv_lengths": zeros(3, dtype="int32")}, ValueError, "kv_lengths must have shape [2]"),
    BadCall(GOOD, {"scale": float("nan")}, ValueError, "scale must be finite"),
]
