"""Cases of the cache writes."""

import numpy as np

from gemel.interop.contracts.cache import CacheShape

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import same_bits
from .data import BF16, F16, F32, bits, normal, poison, scattered_slots

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# Each format's dtype, and whether it has a scale cache.
FORMATS = {
    "e4m3": (E4M3, False),
    "e5m2": (E5M2, False),
    "e4m3_by_token": (E4M3, True),
    "int8_by_token": ("int8", True),
    "nvfp4": ("uint8", True),
}
# Dividing by these gives exact ties, or misses them by a hair; a product with the reciprocal decides otherwise.
SCALES = np.float32([3.0, 0.1, 7 / 256, 1.0, 0.7, 0.013, 2.5, 0.3])


def head_scales(heads, scales):
    """The keys' and the values', for `scales` of "tensor", "head" or None."""
    if scales == "tensor":
        return {"k_scale": SCALES[:1].copy(), "v_scale": SCALES[1:2].copy()}
    return {"k_scale": np.resize(SCALES, heads), "v_scale": np.resize(SCALES[::-1], heads)} if scales else {}


def empty_caches(rng, tokens, heads, sizes, dtype, *, pages, page_size, layout, form=None, scales=None):
    """Poisoned caches for keys and values of these `sizes`, and slots in them for some tokens."""
    dtype, has_scale_cache = FORMATS.get(form, (dtype, False))
    arguments = {"slots": scattered_slots(rng, tokens, pages * page_size), "layout": layout}
    for side, size in zip("kv", sizes, strict=True):
        leading = CacheShape(pages, page_size, heads, size).axes(layout)[:3]
        arguments[f"{side}_cache"] = poison((*leading, size // 2 if form == "nvfp4" else size), dtype)
        if has_scale_cache:
            width, scale_dtype = (size // 16, E4M3) if form == "nvfp4" else (1, F32)
            arguments[f"{side}_scale_cache"] = poison((*leading, width), scale_dtype)
    return arguments | head_scales(heads, scales)


def cache_count(form):
    return 4 if form and FORMATS[form][1] else 2


def spread_out(rng, shape, dtype):
    """Heads of very different magnitudes, from those that vanish in a code to those that saturate it."""
    return (normal(rng, shape, F32) * 2.0 ** rng.integers(-12, 13, (*shape[:-1], 1))).astype(dtype)


def write(shape, dtype, form=None, *, scales=None, value_size=None, pages=5, page_size=16, layout="NHD", **options):
    *rows, head_size = shape
    sizes, draw = (head_size, value_size or head_size), spread_out if form else normal

    def build(seed):
        rng = np.random.default_rng(seed)
        caches = empty_caches(
            rng, *rows, sizes, dtype, pages=pages, page_size=page_size, layout=layout, form=form, scales=scales
        )
        return {"k": draw(rng, shape, dtype), "v": draw(rng, (*rows, sizes[1]), dtype), **caches, **options}

    name = label(shape, dtype, layout, page_size=page_size, form=form, scales=scales, value_size=value_size, **options)
    return Case("write_cache", name, build, (same_bits,) * cache_count(form))


def transposed(shape, dtype, form=None, *, run, rows=None, scales=None, value_size=None, page_size=16):
    tokens, heads, head_size = shape
    value_size, rows, draw = value_size or head_size, rows or page_size, spread_out if form else normal
    cache_dtype = FORMATS[form][0] if form else dtype

    def build(seed):
        rng, pages = np.random.default_rng(seed), 5 + tokens // page_size
        return {
            "k": draw(rng, shape, dtype),
            "v": draw(rng, (tokens, heads, value_size), dtype),
            "k_cache": poison((pages, heads, head_size // run, page_size, run), cache_dtype),
            "v_cache": poison((pages, heads, page_size // rows, value_size, rows), cache_dtype),
            "slots": scattered_slots(rng, tokens, pages * page_size),
            **head_scales(heads, scales),
        }

    name = label(shape, dtype, form=form, run=run, rows=rows, scales=scales, value_size=value_size)
    return Case("write_transposed_cache", name, build, (same_bits, same_bits))


def in_order(arguments):
    """As a prefill's, with more tokens to a band than there are turns to take."""
    arguments["slots"][:] = np.arange(len(arguments["slots"])) + 3


def extremes(arguments):
    """In the first heads: zeros, NaNs of both signs, infinities, and ties under a scale of 1."""
    ties = [127, 0.5, -0.5, 1.5, -2.5, 126.5, 0.5 - 2**-25, -0.0]
    for name in "kv":
        heads = arguments[name].swapaxes(0, 1)
        heads[0], heads[1, :, :2], heads[2, :, -2:], heads[3] = -0.0, (np.nan, -np.nan), (np.inf, -np.inf), 0
        heads[3, :, : len(ties)] = ties


def every_bfloat16(arguments):
    """Of the exponents that any code can tell apart."""
    patterns = np.arange(0x3400, 0x4C00, dtype=np.uint16).view(BF16)
    arguments["k"][:], arguments["v"][:] = patterns.reshape(-1, 1, 512), -patterns.reshape(-1, 1, 512)
    arguments["slots"][:] = np.arange(len(arguments["slots"]))


def exact_both_ways(arguments):
    """12 is 6 times 2 and 4 times 3, so neither choice of scale has any error."""
    arguments["k"][:], arguments["v"][:] = 12, -12


def unscaled_values(arguments):
    arguments["v_scale"] = None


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
    write((6, 2, 192), BF16, value_size=128),
    thorough(edited("extremes", write((7, 5, 80), BF16, "e4m3", scales="head", layout="HND"), extremes)),
    edited("extremes", write((7, 4, 24), F32, "e5m2", scales="tensor", value_size=9), extremes),
    edited("extremes", write((6, 4, 64), F16, "e4m3"), extremes),
    edited("every_bfloat16", write((12, 8, 512), BF16, "e4m3", scales="head"), every_bfloat16),
    edited("every_bfloat16", write((12, 8, 512), BF16, "e5m2", scales="head"), every_bfloat16),
    edited("unscaled_values", write((3, 1, 1), F32, "e5m2", scales="head"), unscaled_values),
    thorough(edited("extremes", write((7, 5, 72), F32, "int8_by_token", value_size=40), extremes)),
    edited("extremes", write((7, 4, 512), BF16, "e4m3_by_token", scales="head", layout="HND"), extremes),
    write((6, 1, 128), F16, "int8_by_token", scales="tensor"),
    thorough(
        edited(
            "extremes",
            write((9, 5, 96), BF16, "nvfp4", scales="head", value_size=48, swizzled_v_scales=True, four_over_six=True),
            extremes,
        )
    ),
    edited("every_bfloat16", write((12, 8, 512), BF16, "nvfp4", scales="head", layout="HND"), every_bfloat16),
    write((6, 1, 16), F32, "nvfp4", page_size=4, swizzled_v_scales=True, four_over_six=True),
    edited("exact_both_ways", write((2, 1, 16), BF16, "nvfp4", four_over_six=True), exact_both_ways),
    write((9, 2, 128), F16, "nvfp4", scales="tensor", layout="HND", swizzled_v_scales=True),
    write((0, 2, 64), BF16, "nvfp4"),
    thorough(edited("odd_bits", transposed((7, 3, 80), BF16, run=8), odd_bits)),
    thorough(edited("extremes", transposed((7, 5, 48), F16, "e4m3", run=16, rows=8, scales="head"), extremes)),
    transposed((6, 2, 9), F32, "e5m2", run=3, rows=1, scales="tensor", value_size=5, page_size=3),
    transposed((3, 1, 1), F32, run=1, page_size=1),
    transposed((5, 20, 256), F16, run=8, rows=8),
    transposed((0, 2, 64), BF16, run=8),
    thorough(edited("odd_bits", transposed((513, 3, 56), BF16, run=8), odd_bits)),
    transposed((520, 2, 9), F32, "e5m2", run=3, rows=6, scales="head", value_size=5, page_size=12),
    on_gpu(transposed((300, 8, 128), BF16, run=8)),
    on_gpu(transposed((1500, 8, 128), F16, "e4m3", run=16, rows=8, scales="head", value_size=64, page_size=32)),
    on_gpu(edited("in_order", transposed((1500, 5, 96), F32, run=4, page_size=8), in_order)),
    on_gpu(transposed((300, 8, 128), BF16, "e4m3", run=16, scales="tensor")),
    on_gpu(write((1000, 8, 128), BF16, pages=100)),
    on_gpu(write((64, 8, 128), BF16, page_size=64, layout="HND")),
    *(on_gpu(write((300, 8, 128), BF16, form, scales="tensor", pages=30)) for form in FORMATS),
]

# Pages of 16 x 8 x 128 elements: 2^17 of them end at element 2^31.
FAR_PAGES = {"k_cache": 2**17, "v_cache": 2**17}
FAR_BYTES = {"k_cache": 2**18, "v_cache": 2**18}
HUGE = [
    Huge("past_2^31", write((9, 8, 128), BF16), filler=FAR_PAGES, shift={"slots": 2**17 * 16}),
    Huge("many_tokens", write((9, 8, 128), BF16), filler=dict.fromkeys(("k", "v", "slots"), 2**17), fill={"slots": -1}),
    Huge("transposed", transposed((9, 8, 128), BF16, run=8), filler=FAR_PAGES, shift={"slots": 2**17 * 16}),
    Huge("fp8", write((9, 8, 128), BF16, "e4m3"), filler=FAR_BYTES, shift={"slots": 2**18 * 16}),
]

SWEEPS = [
    Sweep(lambda tokens: write((tokens, 2, 64), BF16, pages=20), kernels=4),
    Sweep(lambda tokens: write((tokens, 2, 64), BF16, "e4m3", scales="head", pages=20), kernels=4),
    Sweep(lambda tokens: transposed((tokens, 2, 64), BF16, run=8), kernels=4),
]

GOOD, TRANSPOSED = write((4, 2, 8), F32), transposed((4, 2, 8), F32, run=4)
FP8, INT8, NVFP4 = (write((4, 2, 16), F32, form, page_size=6) for form in ("e4m3", "int8_by_token", "nvfp4"))
BAD_CALLS = [
    BadCall(GOOD, {"v": zeros(3, 2, 8)}, ValueError, "v must have shape [4, 2, 8]"),
    BadCall(GOOD, {"k_cache": zeros(5, 16, 2, 8, dtype=F16)}, TypeError, "k_cache must be float32"),
    BadCall(GOOD, dict.fromkeys(("k_cache", "v_cache"), zeros(0, 16, 2, 8)), ValueError, "k_cache must not be empty"),
    BadCall(GOOD, {"v_cache": zeros(4, 16, 2, 8)}, ValueError, "v_cache must have shape [5, 16, 2, value_size]"),
    BadCall(GOOD, {"layout": "HND"}, ValueError, "k_cache must have the 2 heads of k"),
    BadCall(GOOD, {"layout": "nhd"}, ValueError, "layout must be one of NHD, HND"),
    BadCall(GOOD, {"slots": zeros(4)}, TypeError, "slots must be int32 or int64"),
    BadCall(GOOD, {"slots": zeros(5, dtype="int32")}, ValueError, "slots must have shape [4]"),
    BadCall(GOOD, {"k_scale": zeros(1)}, ValueError, "k_scale scales codes, so it must be None beside float32"),
    BadCall(FP8, {"v_scale": zeros(3)}, ValueError, "v_scale must broadcast to [2]"),
    BadCall(FP8, {"k_scale": zeros(2, dtype=F16)}, TypeError, "k_scale must be float32"),
    BadCall(FP8, {"four_over_six": True}, ValueError, "four_over_six needs NVFP4 caches"),
    BadCall(INT8, {"v_scale_cache": None}, TypeError, "v_scale_cache must be an array"),
    BadCall(NVFP4, {"v": zeros(4, 2, 8)}, ValueError, "v must have shape [4, 2, 16]"),
    BadCall(NVFP4, {"swizzled_v_scales": True}, ValueError, "pages of a multiple of 4 tokens"),
    BadCall(TRANSPOSED, {"k_cache": zeros(5, 2, 3, 16, 4)}, ValueError, "k_cache must hold the 8 elements of a key"),
    BadCall(TRANSPOSED, {"v_cache": zeros(5, 2, 1, 8, 8)}, ValueError, "v_cache must have the 16 rows of a page"),
    BadCall(TRANSPOSED, {"k_cache": zeros(5, 2, 2, 16, 4, dtype="int8")}, TypeError, "k_cache must be float32 or"),
]


def any_storage(draw):
    """A cache's format, the step of its head sizes, and the options that go with it."""
    form = draw.one_of(None, None, *FORMATS)
    options = {"layout": draw.one_of("NHD", "HND"), "page_size": draw.size(48, step=4 if form == "nvfp4" else 1)}
    if form:
        options["scales"] = draw.one_of(None, "tensor", "head")
    if form == "nvfp4":
        options |= draw.flags("swizzled_v_scales", "four_over_six")
    return form, 16 if form == "nvfp4" else 1, options


def draw_write_cache(draw):
    (form, step, options), tokens = any_storage(draw), draw.tokens()
    options |= draw.some(value_size=draw.size(260, step=step)) | {"pages": tokens // options["page_size"] + 3}
    return write((tokens, draw.size(9), draw.size(260, step=step)), draw.dtype(), form, **options)


def draw_write_transposed_cache(draw):
    form, run, rows = draw.one_of(None, "e4m3", "e5m2"), draw.size(16), draw.size(8)
    options = {"run": run, "rows": rows, "page_size": draw.size(32, step=rows)} | draw.some(value_size=draw.size(130))
    shape, scales = (draw.tokens(), draw.size(9), draw.size(130, step=run)), draw.one_of(None, "tensor", "head")
    return transposed(shape, draw.dtype(), form, scales=form and scales, **options)
