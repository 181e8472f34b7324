"""Cases of the latent cache's writes, and of joining heads."""

import numpy as np

from gemel.interop.contracts import CONTRACTS
from gemel.interop.formats import FP8
from gemel.interop.records import RECORDS

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, bits, is_poison, normal, poison, scattered_slots
from .rope import angles

E5M2 = "float8_e5m2"
PAGE_SIZE = 4


def varied(rng, shape, dtype):
    """Every 16 columns have a size of their own, so that a scale in the wrong place shows. Each has 8 bits or fewer."""
    sizes = 2.0 ** rng.integers(-6, 6, (*shape[:-1], -(-shape[-1] // 16))).repeat(16, -1)[..., : shape[-1]]
    return (normal(rng, shape, F32) * sizes).astype(BF16).astype(dtype)


def number(rng, shape=(1,)):
    return rng.uniform(0.3, 3, shape).astype(F32)


def rows(rng, tokens, sizes, dtype, form, *, layers=(), wider=0, page_size=PAGE_SIZE):
    """The arguments that say what goes where. `form` is a record, a dtype of codes, or None."""
    size, rope_size = sizes
    pages = -(-tokens // page_size) + 2
    last, stored = (RECORDS[form].size, "uint8") if form in RECORDS else (size + rope_size, form or dtype)
    slots = [scattered_slots(rng, tokens, pages * page_size) for _ in np.ndindex(layers)]
    arguments = {
        "latent": varied(rng, (*layers, tokens, size), dtype),
        "k_rope": varied(rng, (*layers, tokens, wider + rope_size), dtype) if rope_size else None,
        "cache": poison((*layers, pages, page_size, last), stored),
        "slots": np.reshape(slots, (*layers, tokens)).astype(np.int32),
    }
    return arguments | ({"record": form} if form in RECORDS else {"scale": number(rng, layers or (1,))} if form else {})


def write(tokens, sizes, dtype, form=None, **options):
    name = label((tokens, *sizes), dtype, form=form, **options)

    def build(seed):
        return rows(np.random.default_rng(seed), tokens, sizes, dtype, form, **options)

    return Case("write_latent_cache", name, build, (same_bits,))


def extremes(arguments):
    """Groups of zeros, of tiny and of huge values, and with a largest magnitude on and beside a power of two's edge."""
    latent, top = arguments["latent"], np.finfo(F16).max if arguments["latent"].dtype == F16 else 1e38
    arguments["slots"][:] = np.arange(len(latent))
    latent[0], latent[1, :128], latent[1, 128:256] = 0, 1e-6, -0.0
    latent[2] = latent[2].clip(-1, 1)
    latent[2, 5::128] = 448, -450, 446, 1.75
    latent[3, 7::128] = top, np.inf, np.nan, -np.inf


def nearly_same_codes(got, want):
    """A value near a tie may round either way."""
    same_bits(got[is_poison(want)], want[is_poison(want)])
    steps = np.abs(bits(got).astype(int) - bits(want))
    assert steps.max(initial=0) <= 1 and np.count_nonzero(steps) <= 1 + want.size // 500


def fused(
    tokens, heads, sizes, dtype, form=None, *, q_size=None, packed=False, rotary_size=None, rotates=True, keys=None,
    fp8=False, wider=0, stored=None, padded=None, page_size=PAGE_SIZE, **options,
):  # fmt: skip
    """`packed` queries end with their rope values. `keys` is the heads and size of `k`."""
    size, rope_size = sizes
    rotary_size = rotary_size or rope_size

    def build(seed):
        rng = np.random.default_rng(seed)
        arguments = rows(rng, tokens, sizes, dtype, form, wider=wider, page_size=page_size) | options
        arguments["slots"] = arguments["slots"][:stored]
        arguments["q"] = normal(rng, (tokens, heads, size if q_size is None else q_size), dtype)
        arguments["q_rope"] = None if packed else normal(rng, (tokens, heads, wider + rotary_size), dtype)
        if rotates:
            arguments |= angles(rng, tokens, rotary_size, F32)
            # Products of 8 bits by 8 are exact, so the rows have one right value, and so do their codes.
            arguments["table"][:] = arguments["table"].astype(BF16)
        if keys:
            arguments["k"] = normal(rng, (tokens, *keys), dtype)
        if fp8:
            arguments["q_factor"] = 100 * number(rng)
        if fp8 and keys:
            arguments |= {
                "v": normal(rng, (tokens, *keys), dtype),
                "k_factor": number(rng),
                "v_factor": number(rng, ()),
            }
        if padded:
            arguments["out"] = poison((tokens, *padded), FP8 if fp8 else dtype)
        return arguments

    name = label(
        (tokens, heads, *sizes), dtype, form=form, q_size=q_size, packed=packed, unrotated=not rotates, keys=keys,
        fp8=fp8, wider=wider, stored=stored, padded=padded, **options,
    )  # fmt: skip
    queries = nearly_same_codes if fp8 else rounded_once if rotates or "q_eps" in options else same_bits
    others = bool(keys) + bool(fp8 and keys) + options.get("update_k_rope", False)
    return Case("latent_rope_and_cache", name, build, (queries, *[same_bits] * (1 + others)))


def in_place(arguments):
    arguments["out"] = arguments["q"]


def with_buffers(arguments):
    described = CONTRACTS["latent_rope_and_cache"](**arguments)
    for name, result in zip(("out", "out_k", "out_v"), (described[0], *described[2:]), strict=True):
        arguments[name] = poison(result.shape, result.dtype)


def joined(tokens, heads, sizes, dtype, *, shared=False, wider=0, values=0, coded_rope=False, **options):
    size, rope_size = sizes

    def build(seed):
        rng = np.random.default_rng(seed)
        rope = normal(rng, (tokens, *([] if shared else [heads]), wider + rope_size), FP8 if coded_rope else dtype)
        return {
            "x": normal(rng, (tokens, heads, size + options.get("value_size", 0)), dtype, 300),
            "rope": rope,
            "v": normal(rng, (tokens, heads, values), dtype) if values else None,
            "rope_size": rope_size if wider else None,
            **options,
        }

    name = label((tokens, heads, *sizes), dtype, shared=shared, wider=wider, values=values, coded=coded_rope, **options)
    return Case("join_heads", name, build, (same_bits,) * (2 if values or "value_size" in options else 1))


V3, V4 = (512, 64), (512, 0)
AS_V4 = {"packed": True, "rotary_size": 64, "interleaved": True}
RECORD_SIZES = {"fp8_g128_no_rope": V4, "fp8_g64": V4, "fp8_g32": V4}

CASES = [
    write(7, (32, 16), BF16),
    write(6, (21, 3), F32, wider=5, page_size=3),
    write(5, (40, 0), F16, E5M2, page_size=1),
    thorough(write(6, (64, 16), BF16, FP8, layers=(3,))),
    thorough(write(6, V3, BF16, "fp8_g128")),
    thorough(write(6, V3, BF16, "fp4_g16")),
    write(5, V3, F16, "fp8_g128_float16", layers=(2,)),
    write(5, V4, F32, "fp8_g128"),
    write(5, V4, BF16, "fp8_g128_no_rope"),
    *(
        edited("extremes", write(5, RECORD_SIZES.get(record, V3), BF16, record), extremes)
        for record in ("fp8_g128", "fp8_g128_unrounded", "fp8_g64", "fp8_g32", "fp4_g16")
    ),
    write(0, (32, 16), BF16),
    thorough(fused(7, 3, (32, 16), F32, wider=8)),
    with_out(fused(5, 5, (32, 16), BF16, FP8, interleaved=True)),
    fused(5, 2, (20, 6), F16, E5M2, q_size=7, stored=3),
    fused(5, 2, V3, BF16, "fp8_g128", interleaved=True),
    fused(5, 1, V3, F32, "fp4_g16", q_size=8),
    fused(5, 2, (32, 16), BF16, rotates=False, keys=(3, 24), packed=True),
    thorough(edited("in_place", fused(6, 3, (32, 16), BF16, q_size=16, packed=True, update_k_rope=True), in_place)),
    edited("buffers", fused(5, 3, (32, 16), F16, FP8, keys=(3, 32), fp8=True, scaling="product"), with_buffers),
    thorough(fused(6, 3, V4, BF16, "fp8_g64", **AS_V4, q_eps=1e-6, padded=(8, 512), stored=5)),
    fused(5, 2, V4, BF16, "fp8_g32", **AS_V4, rotate_q=False, q_size=32, padded=(3, 48)),
    fused(5, 1, V4, F16, "fp8_g32", packed=True, rotary_size=64),
    fused(5, 2, (96, 0), BF16, FP8, **AS_V4, q_eps=0.5, fp8=True, scaling="reciprocal", padded=(3, 96)),
    fused(0, 2, (32, 16), BF16),
    joined(5, 3, (32, 16), BF16),
    thorough(joined(5, 3, (32, 16), BF16, shared=True, value_size=24, fp8=True)),
    with_out(joined(3, 5, (21, 3), F32, shared=True, wider=4, values=7)),
    joined(3, 1, (128, 64), F16, shared=True, values=128, fp8=True, coded_rope=True),
    joined(0, 2, (32, 16), BF16),
    on_gpu(write(3000, V3, BF16, page_size=64)),
    *(on_gpu(write(3000, RECORD_SIZES.get(form, V3), BF16, form, page_size=64)) for form in (FP8, *RECORDS)),
    on_gpu(fused(1, 128, V3, BF16, interleaved=True, page_size=64)),
    on_gpu(fused(300, 12, V3, BF16, "fp8_g128", page_size=64)),
    on_gpu(fused(300, 12, V3, BF16, FP8, q_size=192, packed=True, keys=(12, 128), fp8=True, scaling="product")),
    on_gpu(fused(300, 8, V4, BF16, "fp8_g64", **AS_V4, q_eps=1e-6, padded=(64, 512), page_size=64)),
    on_gpu(fused(300, 8, V4, BF16, "fp8_g32", **AS_V4, page_size=64)),
    on_gpu(edited("in_place", fused(300, 128, V3, BF16, q_size=64, packed=True, update_k_rope=True), in_place)),
    on_gpu(joined(300, 128, V3, BF16)),
    on_gpu(joined(300, 96, (128, 64), BF16, shared=True, values=128, fp8=True)),
]

FAR = {"filler": {"cache": 2**20}, "shift": {"slots": 2**20 * PAGE_SIZE}}
HUGE = [
    Huge("far_pages", write(8, V3, BF16, "fp8_g128"), **FAR),
    Huge("far_pages", fused(8, 2, V3, BF16), **FAR),
    Huge(
        "past_2^31",
        fused(8, 8, V3, BF16),
        filler=dict.fromkeys(("q", "q_rope", "latent", "k_rope", "slots", "positions"), 2**19),
        fill={"slots": -1},
    ),
    Huge("past_2^31", joined(8, 8, V3, BF16), filler=dict.fromkeys(("x", "rope"), 2**19)),
]

SWEEPS = [
    Sweep(lambda tokens: write(tokens, (32, 16), BF16), kernels=2),
    Sweep(lambda tokens: fused(tokens, 4, (32, 16), BF16), kernels=2),
    Sweep(lambda tokens: joined(tokens, 4, (32, 16), BF16), kernels=2),
]

PLAIN, RECORD, JOINED = write(4, (8, 4), F32), write(4, V3, F32, "fp8_g128"), joined(4, 2, (8, 4), F32)
FUSED = fused(4, 2, (8, 4), F32)
BAD_CALLS = [
    BadCall(PLAIN, {"latent": zeros(4, 12)}, ValueError, "latent must leave room for k_rope"),
    BadCall(PLAIN, {"k_rope": zeros(4, 3)}, ValueError, "k_rope must end with the rope values"),
    BadCall(PLAIN, {"k_rope": None}, ValueError, "without k_rope, latent must fill the cache's rows of 12"),
    BadCall(PLAIN, {"cache": zeros(3, 4, 12, dtype="uint8")}, TypeError, "cache must be float32 or"),
    BadCall(PLAIN, {"scale": zeros(1)}, ValueError, "scale is for an fp8 cache"),
    BadCall(PLAIN, {"slots": zeros(3, dtype="int32")}, ValueError, "slots must have shape [4]"),
    BadCall(RECORD, {"record": "fp8"}, ValueError, "record must be one of fp8_g128"),
    BadCall(RECORD, {"record": "fp4_g16"}, ValueError, "cache must have shape [pages, page_size, 352]"),
    BadCall(RECORD, {"latent": zeros(4, 544)}, ValueError, "must have 512 values before the rope key"),
    BadCall(FUSED, {"table": zeros(50, 2)}, ValueError, "table must have a width of 4"),
    BadCall(FUSED, {"table": None}, TypeError, "table must be an array"),
    BadCall(FUSED, {"slots": zeros(5, dtype="int32")}, ValueError, "slots must have at most 4 entries"),
    BadCall(FUSED, {"q": zeros(4, 2, 3), "q_rope": None}, ValueError, "q must hold the 4 columns that rotate"),
    BadCall(FUSED, {"out": zeros(4, 1, 12)}, ValueError, "out must have shape [4, 2, 12]"),
    BadCall(FUSED, {"q_factor": zeros(2)}, ValueError, "q_factor must have one element"),
    BadCall(FUSED, {"v": zeros(4, 2, 8)}, TypeError, "v_factor must be an array"),
    BadCall(FUSED, {"k": zeros(4, 2, 8), "update_k_rope": True}, ValueError, "update_k_rope needs a table"),
    BadCall(FUSED, {"scaling": "ratio"}, ValueError, "scaling must be one of"),
    BadCall(JOINED, {"rope": zeros(4, 3, 4)}, ValueError, "rope must have shape [4, 2, rope_size]"),
    BadCall(JOINED, {"rope_size": 5}, ValueError, "rope must end with the rope values"),
    BadCall(JOINED, {"value_size": 9}, ValueError, "value_size must be at most the 8 columns of x"),
]


def any_latent_row(draw):
    """What a latent cache holds, and the sizes of its two parts."""
    if draw.flag():
        return draw.one_of(None, E4M3, E5M2), (draw.size(130), draw.size(64, step=2))
    record = draw.one_of(*RECORDS)
    return record, RECORD_SIZES.get(record, V3)


def draw_write_latent_cache(draw):
    form, sizes = any_latent_row(draw)
    options = draw.some(layers=(draw.size(3),), wider=draw.size(9), page_size=draw.size(9))
    return write(draw.tokens(12), sizes, draw.dtype(), form, **options)


def draw_latent_rope_and_cache(draw):
    (form, sizes), tokens = any_latent_row(draw), draw.tokens(9)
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
    return fused(tokens, draw.size(5), sizes, draw.dtype(), form, **options)


def draw_join_heads(draw):
    values = draw.one_of({}, {"values": draw.size(130)}, {"value_size": draw.size(130)})
    options = draw.flags("shared", "fp8") | draw.some(wider=draw.size(9)) | values
    sizes = draw.size(130), draw.size(70)
    return draw.out(joined(draw.tokens(12), draw.size(9), sizes, draw.dtype(), **options))
