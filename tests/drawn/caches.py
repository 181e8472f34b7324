"""Strategies of the ops that write, copy and read caches."""

from cases import cache, copies, index_keys, indexed_rope, latent_cache, latent_gather, residency, rope
from cases.cache import E4M3, E5M2
from cases.data import BF16, F16, F32
from gemel.interop.records import RECORDS


def _storage(draw):
    """A cache's format, the step of its head sizes, and the options that go with it."""
    form = draw.one_of(None, None, *cache.FORMATS)
    options = {"layout": draw.one_of("NHD", "HND"), "page_size": draw.size(48, step=4 if form == "nvfp4" else 1)}
    if form:
        options["scales"] = draw.one_of(None, "tensor", "head")
    if form == "nvfp4":
        options |= draw.flags("swizzled_v_scales", "four_over_six")
    return form, 16 if form == "nvfp4" else 1, options


def write_cache(draw):
    (form, step, options), tokens = _storage(draw), draw.tokens()
    options |= draw.some(value_size=draw.size(260, step=step)) | {"pages": tokens // options["page_size"] + 3}
    return cache.write((tokens, draw.size(9), draw.size(260, step=step)), draw.dtype(), form, **options)


def write_transposed_cache(draw):
    form, run, rows = draw.one_of(None, "e4m3", "e5m2"), draw.size(16), draw.size(8)
    options = {"run": run, "rows": rows, "page_size": draw.size(32, step=rows)} | draw.some(value_size=draw.size(130))
    shape, scales = (draw.tokens(), draw.size(9), draw.size(130, step=run)), draw.one_of(None, "tensor", "head")
    return cache.transposed(shape, draw.dtype(), form, scales=form and scales, **options)


def rope_and_cache(draw):
    form, step, options = _storage(draw)
    size, heads = draw.size(260, least=2, step=step), (draw.size(9), draw.size(4))
    options |= draw.flags("normed", "interleaved") | {"rotary_size": draw.size(size, step=2)}
    return draw.out(rope.fused(draw.tokens(18), heads, size, draw.dtype(), form, **options))


def indexed_rope_and_cache(draw):
    dtype, heads = draw.dtype(), (draw.size(6), draw.size(3), draw.size(3, least=0))
    stored = draw.one_of(dtype, E4M3, E5M2, "uint8")
    buffers = draw.some(out_q=dtype, out_q_fp8=E4M3)
    buffers |= draw.some(out_index_q=draw.one_of(dtype, E4M3)) if heads[2] else {}
    buffers |= {"kv_cache": stored} | (draw.some(index_cache=draw.one_of(dtype, E4M3)) if heads[2] else {})
    size = draw.size(128, least=32, step=16 if stored == "uint8" else 1)
    options = {"rotary_size": draw.size(size, step=32 if stored == "uint8" else 2), "page_size": draw.size(16, step=4)}
    options |= draw.flags("zero_centered", "round_keys") | draw.some(eps=0.5, q_scale=0.007)
    return indexed_rope.indexed(draw.tokens(12), heads, size, dtype, buffers=buffers, **options)


def convert_cache(draw):
    dtypes = draw.dtype(), draw.one_of(E4M3, E5M2)
    shape = (*draw.rows(), draw.size(600, least=5))
    return draw.out(copies.convert(shape, *draw.one_of(dtypes, dtypes[::-1]), draw.one_of(1.0, 0.3, 3.0)))


def copy_pages(draw):
    page = draw.one_of((), (draw.size(2100),), (draw.size(16), draw.size(70)))
    dtype = draw.one_of(BF16, F32, E4M3, "int8")
    return copies.copy(draw.tokens(12), page, dtype, longest=draw.maybe(draw.size(9)))


def _latent_row(draw):
    """What a latent cache holds, and the sizes of its two parts."""
    if draw.flag():
        return draw.one_of(None, E4M3, E5M2), (draw.size(130), draw.size(64, step=2))
    record = draw.one_of(*RECORDS)
    return record, latent_cache.RECORD_SIZES.get(record, latent_cache.V3)


def write_latent_cache(draw):
    form, sizes = _latent_row(draw)
    options = draw.some(layers=(draw.size(3),), wider=draw.size(9), page_size=draw.size(9))
    return latent_cache.write(draw.tokens(12), sizes, draw.dtype(), form, **options)


def latent_rope_and_cache(draw):
    (form, sizes), tokens = _latent_row(draw), draw.tokens(9)
    options = draw.flags("interleaved", "fp8", "packed") | {"q_size": draw.size(130, least=64)}
    options |= draw.some(stored=draw.between(0, tokens), q_eps=0.5, page_size=draw.size(9))
    if sizes[1]:
        options |= draw.some(keys=(draw.size(3), draw.size(40)))
    elif form == "fp8_g128_no_rope":
        options |= {"packed": True, "rotates": False}
    else:
        options |= {"packed": True, "rotary_size": 64}
    if form in (E4M3, E5M2):
        options["scaling"] = draw.one_of("quotient", "reciprocal", "product")
    return latent_cache.fused(tokens, draw.size(5), sizes, draw.dtype(), form, **options)


def join_heads(draw):
    values = draw.one_of({}, {"values": draw.size(130)}, {"value_size": draw.size(130)})
    options = draw.flags("shared", "fp8") | draw.some(wider=draw.size(9)) | values
    sizes = draw.size(130), draw.size(70)
    return draw.out(latent_cache.joined(draw.tokens(12), draw.size(9), sizes, draw.dtype(), **options))


def gather_latent_cache(draw):
    form = draw.one_of(BF16, F16, F32, E4M3, E5M2, *RECORDS)
    options = {"width": draw.size(130), "page_size": draw.size(9), "spare": draw.maybe(draw.padding())}
    options |= draw.flags("offsets") | draw.some(dtype=draw.dtype())
    options |= draw.flags("scaled") if form in (E4M3, E5M2) else {}
    # This record's scales lie apart from its rows.
    options |= draw.flags("host") if form != "fp8_g64" else {}
    return draw.out(latent_gather.gather(tuple(draw.lengths(20)), form, **options))


def write_index_keys(draw):
    groups = draw.one_of(0, 1, 1, 2)
    size = draw.size(256, step=16 * max(groups, 1))
    options = draw.flags("norm", "bias") | draw.some(rotary=draw.size(size, step=2), page_size=draw.size(64, least=2))
    scales = draw.one_of("power_of_two", "unrounded", "exponent")
    return index_keys.write(draw.tokens(), size, draw.dtype(), groups=groups, scales=scales, **options)


def gather_index_keys(draw):
    groups = draw.size(2)
    options = {"groups": groups, "page_size": draw.size(64), "spare": draw.padding()}
    return index_keys.gather(draw.lengths(80), draw.size(256, step=16 * groups), **options)


def resolve_residency(draw):
    cells, options = draw.size(300, least=4), draw.flags("paged", "reports")
    requests = sorted(draw.between(-1, 5) for _ in range(draw.tokens(8)))
    page_size, padding = draw.size(min(cells, 16)), min(draw.padding(), len(requests))
    return draw.out(residency.resolve(requests, draw.size(cells), cells, page_size, padding=padding, **options))


def forget_rows(draw):
    layers = draw.one_of((), (draw.size(3),))
    return residency.forget(draw.tokens(20), (*layers, draw.size(5), draw.size(1100)), draw.flag())


def fetch_rows(draw):
    options = draw.flags("counts", "mask") | {"host_rows": draw.size(70), "page_size": draw.size(16, least=2)}
    dtype = draw.one_of(BF16, F32, E4M3, "uint8")
    return residency.fetch(draw.tokens(5), draw.size(20), draw.size(1100), dtype, **options)
