"""Strategies of attention: plain, latent, and over an indexer's keys."""

from cases import index_keys, merging, mla, mla_prefill
from cases.attention_inputs import E4M3, E5M2, attention
from cases.data import BF16, F16, F32
from gemel.interop.records import RECORDS

FLAGS = ["causal_sequences", "kept_keys", "prefix_ranges", "window_limits_ranges", "tree_bias", "sinks", "out_scale"]


def _attention(draw, caches, **options):
    options |= draw.some(**dict.fromkeys(FLAGS, True), soft_cap=4.0, value_size=64) | draw.flags("causal")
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


def paged_attention(draw):
    pages = {"page_size": draw.one_of(16, 48, 128), "max_pages": draw.one_of(None, 40, 4096)}
    return _attention(draw, ("int8", "fp8_by_token", "nvfp4"), layout=draw.one_of("NHD", "HND"), **pages)


def ragged_attention(draw):
    return _attention(draw, (), page_size=None)


def merge_attention(draw):
    shape = draw.tokens(20), draw.size(9), draw.size(600)
    options = draw.flags("lse", "fp8") | draw.some(prefix_tokens=draw.between(0, shape[0]))
    return draw.out(merging.merge(shape, draw.dtype(), **options))


def _latents(draw):
    """The sizes of a row's two parts, the queries' dtype, and the options that both ops have."""
    cache = draw.one_of(None, None, E4M3, draw.one_of(*RECORDS))
    if cache in RECORDS:
        sizes, dtype = (512, RECORDS[cache].width - 512), F16 if cache == "fp8_g128_float16" else BF16
    else:
        sizes = draw.size(144, step=16), draw.size(64, least=0, step=16)
        dtype = draw.one_of(BF16, F16, F32, *([E4M3] if cache else []))
    return sizes, dtype, {"cache": cache, "apart": bool(sizes[1]) and draw.flag()} | draw.flags("return_lse")


def latent_attention(draw):
    sizes, dtype, options = _latents(draw)
    options |= {"page_size": draw.one_of(16, 48, 64), "padding": draw.padding()} | draw.flags("causal")
    return draw.out(mla.dense("drawn", draw.batch(9, 300), draw.size(9), sizes, dtype, **options))


def sparse_latent_attention(draw):
    sizes, dtype, options = _latents(draw)
    options |= draw.flags("counted", "sinks", "return_max_scores") | {"page_size": draw.size(64)}
    options |= draw.some(extra=(draw.size(40), draw.size(4)))
    return draw.out(mla.sparse("drawn", draw.tokens(6), draw.size(300), draw.size(9, least=2), sizes, dtype, **options))


def latent_prefill(draw):
    sizes = draw.size(48, least=16, step=8), draw.size(32, step=8), draw.size(48, least=16, step=8), draw.size(70)
    options = draw.some(cached=E4M3, chunk_rows=draw.size(64, least=24), spare=draw.size(20), return_lse=True)
    return mla_prefill.prefill(draw.batch(20, 40), draw.size(3), sizes, draw.dtype(), padding=draw.padding(), **options)


def _indexer(draw):
    """The queries' heads, size and dtype."""
    return draw.size(20), draw.size(144, step=16), draw.one_of(BF16, F16, F32, E4M3)


def index_logits(draw):
    options = draw.flags("codes", "scaled", "fill")
    return index_keys.plain(draw.tokens(), draw.size(300), *_indexer(draw), **options)


def paged_index_logits(draw):
    options = draw.flags("codes", "scaled", "fill") | draw.some(page_size=draw.size(64), columns=draw.size(200))
    return index_keys.paged(draw.batch(35, 150), *_indexer(draw), padding=draw.padding(), **options)
