"""Cases of attention. A batch is a list of (queries, keys), one pair for each sequence."""

import numpy as np

from .attention_inputs import E4M3, E5M2, attention
from .cache import FAR_PAGES
from .case import BadCall, Huge, Sweep, batch_invariant, edited, on_gpu, thorough, with_out, zeros
from .data import BF16, F16, F32


def far_from_zero(sign):
    """Products near 100,000: past float16, and scores whose exponential float32 cannot hold."""

    def edit(arguments):
        # Whole numbers, so that the sums are exact and the usual tolerance holds.
        arguments["q"], arguments["k_cache"] = np.rint(arguments["q"]), np.rint(arguments["k_cache"])
        arguments["q"][..., 0], arguments["k_cache"][..., 0] = sign * 320, 320

    return edit


def beyond_float16(arguments):
    """The same scores, from queries that float16 could not hold: one head's overflow it, and the other's vanish."""
    factors = np.array([2.0**30, 2.0**-40], F32)
    arguments["q"] = (arguments["q"].astype(F32) * factors[:, None]).astype(BF16)
    arguments["k_scale"] = arguments["k_scale"] / factors


def decodes(*lengths):
    return [(1, length) for length in lengths]


MIXED = [(1, 37), (19, 19), (0, 0), (5, 66), (1, 16)]
DECODES = decodes(1, 15, 16, 17, 130)
# No keys, no queries, and more queries than keys.
HOLLOW = [(0, 0), (1, 0), (1, 3), (0, 20), (7, 2), (3, 0), (0, 0)]
HOLLOW_CHUNKS = [(260, 400), (1, 300), (140, 3), (9, 0)]
# Few sequences and a table with room for 512 keys or more: the kernels split the keys between programs.
LONG = decodes(1100, 3)
LONG_MIXED = [(3, 600), (1, 0), (1, 513)]

# Long enough for whole blocks behind a window, and for blocks that every row of a tile sees.
DEEP = [(150, 700), (3, 300), (0, 9), (40, 40)]
DRAFTS = [(7, 67), (4, 4), (1, 130), (9, 30), (7, 134)]
CROSS = [(40, 9), (3, 140), (2, 0), (20, 20)]
LSE = {"return_lse": True}
EVERY_LIMIT = {"window": 40, "lookahead": 5, "chunk_size": 24, "chunk_lookback": 1, "causal_sequences": True}
EVERY_LIMIT |= {"kept_keys": True, "prefix_ranges": True}
EVERY_BIAS = {"soft_cap": 5.0, "alibi_slopes": True, "tree_bias": True, "sinks": True}

PLAIN = [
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
    attention("hollow_chunks", HOLLOW_CHUNKS, (3, 1), 64, F16, page_size=48, scale=-0.1, **LSE),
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
    on_gpu(attention("hollow_chunks", HOLLOW_CHUNKS, (21, 1), 128, F16, page_size=48, scale=-0.1, window=200, **LSE)),
    on_gpu(attention("mixed", [(1, 1328), (5, 18), (129, 463), (1, 37)], (32, 8), 128, BF16, padding=120)),
    on_gpu(attention("65536_heads", decodes(*[1, 2, 3, 5] * 512), (32, 32), 16, BF16)),
]

# Tables with room for so many keys that the splits follow the lengths.
ROOMY = {"max_pages": 4096, **LSE}
UNEVEN = [
    thorough(with_out(attention("uneven", [(1, 3), (1, 900), (0, 0), (2, 260)], (4, 1), 64, BF16, padding=2, **ROOMY))),
    attention("uneven", [(1, 130), (70, 1300), (0, 900), (1, 0)], (2, 2), 32, F32, sinks=True, **ROOMY),
    attention("uneven_but_short", decodes(5, 127, 0), (2, 1), 64, F16, cache=E4M3, out_scale=True, **ROOMY),
    attention("uneven", decodes(700, 2, 8400, *[1] * 6), (4, 1), 16, BF16, page_size=None, padding=1, **LSE),
    on_gpu(attention("uneven", decodes(*[700] * 7, 40000, *range(9)), (32, 8), 128, BF16, **LSE)),
    on_gpu(attention("uneven", decodes(*range(511), 9000), (8, 1), 128, BF16, **LSE)),
    on_gpu(attention("uneven", [*decodes(20000, *[300] * 30), (400, 3000)], (16, 4), 128, BF16, padding=9, **LSE)),
]

VISIBILITY = [
    attention("window", DEEP, (2, 1), 64, BF16, window=400, **LSE),
    attention("window", decodes(1, 128, 129, 400), (8, 1), 64, F16, window=128, layout="HND", **LSE),
    attention("own_key_only", MIXED, (2, 2), 32, F32, window=1, page_size=48),
    attention("split_window", decodes(2000, 3), (4, 1), 64, BF16, window=700, sinks=True, padding=1, **LSE),
    attention("chunked", DEEP, (1, 1), 64, F16, chunk_size=300, **LSE),
    attention("chunked", MIXED, (3, 1), 32, F32, chunk_size=7, chunk_lookback=2),
    attention("cross", CROSS, (4, 2), 64, BF16, causal=False, padding=2, **LSE),
    attention("encoder", CROSS, (2, 2), 32, F32, causal=False, window=6, lookahead=5, **LSE),
    attention("images", DEEP, (1, 1), 64, BF16, prefix_ranges=True, **LSE),
    attention("images", MIXED, (2, 1), 32, F32, prefix_ranges=True, window=3, window_limits_ranges=True, **LSE),
    attention("images", HOLLOW, (1, 1), 32, F32, prefix_ranges=True, **LSE),
    attention("kept", DEEP, (2, 1), 64, F16, window=50, kept_keys=True, **LSE),
    attention("split_kept", decodes(2000), (4, 1), 64, BF16, window=100, kept_keys=True, **LSE),
]
SCORING = [
    attention("capped", DEEP, (2, 1), 64, BF16, soft_cap=3.0, **LSE),
    edited("high", attention("capped", MIXED, (2, 1), 64, F16, soft_cap=2.0, **LSE), far_from_zero(1)),
    attention("sinks", HOLLOW, (5, 1), 64, F32, sinks=True, padding=2, **LSE),
    attention("alibi", DEEP, (3, 1), 64, F16, alibi_slopes=True, **LSE),
    attention("alibi", CROSS, (4, 2), 32, F32, causal=False, alibi_slopes_by_sequence=True, alibi_sqrt=True, **LSE),
    attention("tree", DRAFTS, (20, 1), 64, BF16, tree_bias=True, **LSE),
    attention("tree", DRAFTS, (1, 1), 32, F32, tree_bias=True, **LSE),
]
SIZES = [
    attention("narrow_values", DEEP, (1, 1), 192, BF16, value_size=128),
    attention("wide_values", DECODES, (4, 2), 40, F16, value_size=112, layout="HND"),
    attention("widest", MIXED, (2, 1), 512, BF16, **LSE),
    attention("widest", decodes(600), (2, 1), 512, F32, **LSE),
    attention("overhang", DECODES, (2, 1), 32, F16, value_size=280),
]
QUANTIZED = [
    attention("decode", DECODES, (8, 2), 128, BF16, cache=E4M3, **LSE),
    edited("beyond_float16", attention("decode", DECODES, (2, 2), 64, BF16, cache=E4M3, **LSE), beyond_float16),
    attention("window", DEEP, (2, 1), 64, F16, cache=E5M2, scales="tensor", window=400, layout="HND", **LSE),
    attention("all", DRAFTS, (2, 1), 128, F16, cache=E5M2, value_size=64, **EVERY_LIMIT, **EVERY_BIAS, **LSE),
    attention("hollow", HOLLOW, (5, 1), 64, BF16, cache=E4M3, value_size=128, page_size=48, sinks=True, **LSE),
    attention("mixed", MIXED, (4, 2), 80, F32, cache=E4M3, scales="sequence", **LSE),
    attention("mixed", MIXED, (4, 2), 192, E4M3, cache=E4M3, out_dtype=F16, padding=3, **LSE),
    attention("mixed", MIXED, (4, 2), 64, BF16, cache="int8", **LSE),
    attention("decode", DECODES, (2, 1), 48, E4M3, cache="fp8_by_token", layout="HND", scale=-0.1, **LSE),
    attention("mixed", MIXED, (4, 2), 64, BF16, cache="nvfp4", value_size=96, **LSE),
    attention("window", DECODES, (2, 2), 128, F16, cache="nvfp4", window=14, swizzled_v_scales=True, layout="HND"),
    with_out(attention("mixed", MIXED, (4, 2), 64, BF16, out_scale=True, padding=2)),
    with_out(attention("split", LONG, (4, 1), 64, E4M3, cache=E5M2, out_scale=True, padding=1, **LSE)),
    thorough(attention("all", DRAFTS, (4, 2), 64, BF16, cache="int8", padding=1, **EVERY_LIMIT, **EVERY_BIAS, **LSE)),
    thorough(attention("split", LONG, (2, 1), 64, E4M3, cache="nvfp4", swizzled_v_scales=True, out_scale=True)),
]
UNPAGED = [
    thorough(attention("mixed", MIXED, (4, 2), 64, BF16, page_size=None, padding=3, **LSE)),
    attention("prefill", [(150, 150), (70, 70)], (2, 2), 192, BF16, page_size=None, value_size=128, **LSE),
    with_out(attention("cross", CROSS, (2, 1), 72, F16, page_size=None, causal=False, padding=1)),
    attention("all", DRAFTS, (2, 1), 64, E4M3, page_size=None, cache=E4M3, **EVERY_LIMIT, **EVERY_BIAS, **LSE),
    attention("few_keys", [(2, 3)], (2, 1), 64, F16, page_size=None, **LSE),
    attention("no_keys", [(2, 0)], (2, 1), 32, F32, page_size=None, **LSE),
    attention("no_tokens", [(0, 5)], (2, 1), 64, BF16, page_size=None),
    attention("split", LONG, (4, 1), 64, F32, page_size=None, **LSE),
]
REAL_SHAPES = [
    attention("gemma2", [(1, 9000), (300, 5000)], (8, 4), 256, BF16, window=4096, soft_cap=50.0, **LSE),
    attention("gpt_oss", [(600, 900), *decodes(5, 3000)], (64, 8), 64, BF16, window=128, sinks=True, **LSE),
    attention("bloom", [(500, 500), (1, 2000)], (32, 32), 128, F16, alibi_slopes=True, **LSE),
    attention("decode", decodes(*range(1, 4096, 128)), (32, 8), 128, BF16, cache=E4M3, **LSE),
    attention("decode", decodes(20000), (32, 8), 128, E4M3, cache=E4M3, out_scale=True, **LSE),
    attention("chunks", [(400, 1500), (1, 700)], (8, 2), 128, BF16, cache="fp8_by_token", **LSE),
    attention("all", [(400, 1500), *DRAFTS], (8, 2), 128, BF16, **EVERY_LIMIT, **EVERY_BIAS, **LSE),
    attention("encoder", [(577, 577), (1025, 1025)], (16, 16), 80, BF16, page_size=None, causal=False, **LSE),
    attention("long", [(900, 1300), (3, 0), (700, 700)], (8, 2), 128, F16, page_size=None, padding=5, **LSE),
    attention("latent", [(700, 1300), (3, 0), (60, 60)], (3, 3), 192, BF16, page_size=None, value_size=128, **LSE),
    attention("latent", [(500, 900), (1, 70)], (4, 2), 192, F16, value_size=128, window=300, scale=-0.05, **LSE),
]
# Hopper's prefill: more tiles than processors, enough for a third consumer and for sections of heads, and too few.
MANY_CHUNKS = [(1, 0), (2, 77), *((queries, 2 * queries - 200) for queries in range(250, 320, 11))]
PERSISTENT = [
    attention("tickets", [(600, 600), (0, 7), (1, 333), (700, 777)], (28, 4), 128, BF16, padding=40, **LSE),
    attention("tickets", [(1100, 1200), (9, 0)], (16, 4), 128, F16, page_size=48, layout="HND", window=333, **LSE),
    attention("tickets", [(900, 399), (801, 500)], (12, 12), 192, BF16, page_size=None, value_size=128, causal=False),
    with_out(attention("three_consumers", MANY_CHUNKS, (96, 12), 128, BF16, padding=3, **LSE)),
    attention("three_consumers", [(2700, 99), (2701, 300)], (30, 6), 128, F16, page_size=None, causal=False),
    attention("three_consumers", MANY_CHUNKS, (96, 8), 64, BF16, page_size=32, sinks=True, **LSE),
    attention("uneven_prefill", [(256, 9000), (250, 300)], (16, 1), 128, BF16, **LSE),
    attention("few_keys_prefill", [(200, 3)], (2, 2), 192, BF16, page_size=None, value_size=128, causal=False, **LSE),
    attention("widest_prefill", [(900, 950)], (12, 3), 96, F16, value_size=512),
    attention("split_prefill", [(520, 4100)], (4, 1), 128, BF16, page_size=256, **LSE),
]
INVARIANT = [batch_invariant(attention("long", LONG, (4, 2), 64, BF16, cache=E4M3, **LSE))]
CASES = [*PLAIN, *UNEVEN, *VISIBILITY, *SCORING, *SIZES, *QUANTIZED, *UNPAGED, *INVARIANT]
CASES += map(on_gpu, [*REAL_SHAPES, *PERSISTENT])

FEW = attention("few", [(1, 37), (6, 20), (1, 16)], (16, 8), 128, BF16)
HUGE = [
    Huge("far_pages", FEW, filler=FAR_PAGES, shift={"block_table": 2**17}),
    Huge("many_sequences", FEW, filler=dict.fromkeys(("block_table", "query_starts", "kv_lengths"), 2**16)),
    Huge(
        "far_keys",
        attention("few", [(1, 37), (6, 20)], (16, 8), 128, BF16, page_size=None),
        filler={"k": 2**21, "v": 2**21},
        shift={"key_starts": 2**21},
    ),
]

SWEEPS = [
    Sweep(lambda tokens: attention("decode", decodes(*[1] * tokens), (4, 1), 64, BF16, max_pages=64), kernels=8),
    Sweep(lambda tokens: attention("prefill", [(tokens, tokens)], (4, 1), 64, BF16), kernels=8),
    Sweep(lambda tokens: attention("prefill", [(tokens, tokens)], (4, 1), 64, BF16, page_size=None), kernels=8),
]

GOOD = attention("good", [(1, 5), (3, 3)], (4, 2), 16, F32)
CODES = attention("codes", [(1, 5), (3, 3)], (4, 2), 16, F32, cache="int8")
RAGGED = attention("good", [(1, 5), (3, 3)], (4, 2), 16, F32, page_size=None)
BAD_CALLS = [
    BadCall(GOOD, {"q": zeros(4, 4, 8)}, ValueError, "q must have a head size from 16 to 512, got 8"),
    BadCall(GOOD, {"q": zeros(4, 4, 528)}, ValueError, "q must have a head size from 16 to 512, got 528"),
    BadCall(GOOD, {"q": zeros(4, 3, 16)}, ValueError, "q must have a multiple of the keys' 2 heads"),
    BadCall(GOOD, {"q": zeros(4, 4, 16, dtype=BF16)}, TypeError, "k_cache must be bfloat16"),
    BadCall(GOOD, {"layout": "HND"}, ValueError, "k_cache must have pages of a multiple of 16"),
    BadCall(GOOD, {"block_table": zeros(2, 2)}, TypeError, "block_table must be int32"),
    BadCall(GOOD, {"query_starts": zeros(2, dtype="int32")}, ValueError, "query_starts must have shape [3]"),
    BadCall(GOOD, {"kv_lengths": zeros(3, dtype="int32")}, ValueError, "kv_lengths must have shape [2]"),
    BadCall(GOOD, {"scale": float("nan")}, ValueError, "scale must be finite"),
    BadCall(GOOD, {"v_cache": zeros(4, 16, 2, 8)}, ValueError, "v_cache must have a head size from 16 to 512"),
    BadCall(GOOD, {"causal": zeros(2, dtype="bool")}, TypeError, "causal must be True or False"),
    BadCall(GOOD, {"causal_sequences": zeros(2)}, TypeError, "causal_sequences must be bool or int32"),
    BadCall(GOOD, {"window": 0}, ValueError, "window must be None or from 1 to"),
    BadCall(GOOD, {"window": (3, 0)}, TypeError, "window must be a Python int"),
    BadCall(GOOD, {"lookahead": -1}, ValueError, "lookahead must be None or from 0 to"),
    BadCall(GOOD, {"chunk_lookback": 1}, ValueError, "chunk_lookback needs a chunk_size"),
    BadCall(GOOD, {"kept_keys": zeros(3, dtype="int32")}, ValueError, "kept_keys must have shape [2]"),
    BadCall(GOOD, {"prefix_ranges": zeros(2, 2, dtype="int32")}, ValueError, "must have shape [2, ranges, 2]"),
    BadCall(GOOD, {"soft_cap": 0.0}, ValueError, "soft_cap must be None or positive"),
    BadCall(GOOD, {"alibi_slopes": zeros(2)}, ValueError, "alibi_slopes must have shape [4]"),
    BadCall(GOOD, {"alibi_sqrt": True}, ValueError, "alibi_sqrt needs alibi_slopes"),
    BadCall(GOOD, {"tree_bias": zeros(3, 4)}, ValueError, "tree_bias must be square"),
    BadCall(GOOD, {"sinks": zeros(2)}, ValueError, "sinks must have shape [4]"),
    BadCall(GOOD, {"k_scale": zeros(1)}, ValueError, "k_scale scales codes"),
    BadCall(GOOD, {"q": zeros(4, 4, 16, dtype=E4M3)}, TypeError, "k_cache must be float8_e4m3fn"),
    BadCall(GOOD, {"out_scale": zeros(2)}, ValueError, "out_scale must have one element"),
    BadCall(GOOD, {"out_scale": zeros(1), "out": zeros(4, 4, 16)}, TypeError, "out must be float8_e4m3fn"),
    BadCall(GOOD, {"out_dtype": BF16}, ValueError, "out_dtype must be one of float32"),
    BadCall(CODES, {"v_scale": zeros(4)}, ValueError, "v_scale must broadcast to [2, 2]"),
    BadCall(CODES, {"v_scale_cache": None}, TypeError, "v_scale_cache must be an array"),
    BadCall(RAGGED, {"v": zeros(7, 2, 16)}, ValueError, "v must have shape [8, 2, value_size]"),
    BadCall(RAGGED, {"key_starts": zeros(2, dtype="int32")}, ValueError, "key_starts must have shape [3]"),
]


DRAWN_FLAGS = [
    "causal_sequences",
    "kept_keys",
    "prefix_ranges",
    "window_limits_ranges",
    "tree_bias",
    "sinks",
    "out_scale",
]


def any_attention(draw, caches, **options):
    options |= draw.some(**dict.fromkeys(DRAWN_FLAGS, True), soft_cap=4.0, value_size=64) | draw.flags("causal")
    options |= {name: draw.maybe(draw.size(200)) for name in ("window", "lookahead", "chunk_size")}
    options["chunk_lookback"] = draw.between(0, 2) if options["chunk_size"] else 0
    if slopes := draw.one_of(None, "alibi_slopes", "alibi_slopes_by_sequence"):
        options |= {slopes: True} | draw.flags("alibi_sqrt")
    cache = draw.one_of(None, None, E4M3, E5M2, *caches)
    if cache == "nvfp4":
        options |= draw.flags("swizzled_v_scales")
    options |= {"cache": cache, "scales": draw.one_of("tensor", "head", "sequence"), "padding": draw.padding()}
    batch, heads = draw.batch(draw.one_of(1, 7, 40), 400), draw.one_of((1, 1), (4, 2), (5, 1))
    dtype = draw.one_of(BF16, F16, F32, *([E4M3] if cache else []))
    return attention("drawn", batch, heads, draw.one_of(64, 32, 80), dtype, return_lse=True, **options)


def draw_paged_attention(draw):
    pages = {"page_size": draw.one_of(16, 48, 128), "max_pages": draw.one_of(None, 40, 4096)}
    return any_attention(draw, ("int8", "fp8_by_token", "nvfp4"), layout=draw.one_of("NHD", "HND"), **pages)


def draw_ragged_attention(draw):
    return any_attention(draw, (), page_size=None)
