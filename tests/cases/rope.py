"""Cases of rotary embedding and its fused forms."""

import numpy as np

from .cache import FAR_PAGES, FORMATS, any_storage, cache_count, empty_caches
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, rounded_once_in, same_bits
from .data import BF16, F16, F32, INT32_MAX, bits, is_poison, normal

TABLE_ROWS = 50


def angles(rng, tokens, rotary_size, dtype):
    """Positions, two of them outside the table, and a table in which no row or column resembles another."""
    turns = rng.uniform(0, 2 * np.pi, (TABLE_ROWS, rotary_size // 2))
    positions = rng.integers(TABLE_ROWS, size=tokens, dtype=np.int32)
    if tokens > 4:
        positions[:3] = -2, TABLE_ROWS, INT32_MAX
    return {"positions": rng.permutation(positions), "table": np.hstack([np.cos(turns), np.sin(turns)]).astype(dtype)}


def head_weights(rng, head_size, dtype):
    return {"q_weight": normal(rng, (head_size,), dtype), "k_weight": normal(rng, (head_size,), dtype)}


def rope(tokens, heads, head_size, dtype, *, rotary_size=None, table=None, **options):
    q_heads, k_heads = heads
    start, size = options.get("offset", 0), rotary_size or head_size

    def build(seed):
        rng = np.random.default_rng(seed)
        q = normal(rng, (tokens, q_heads, head_size), dtype)
        k = normal(rng, (tokens, k_heads, head_size), dtype) if k_heads else None
        return {"q": q, "k": k, **angles(rng, tokens, size, table or dtype), **options}

    name = label((tokens, *heads, head_size), dtype, rotary_size=rotary_size, table=table, **options)
    return Case("apply_rope", name, build, (rounded_once_in(np.s_[..., start : start + size]),) * 2)


def norm_rope(tokens, heads, head_size, dtype, *, rotary_size=None, table=None, scale=1.0, **options):
    q_heads, k_heads, _ = heads

    def build(seed):
        rng = np.random.default_rng(seed)
        return {
            "qkv": normal(rng, (tokens, sum(heads), head_size), dtype, scale),
            **head_weights(rng, head_size, table or dtype),
            **angles(rng, tokens, rotary_size or head_size, table or dtype),
            "q_heads": q_heads,
            "k_heads": k_heads,
            **options,
        }

    name = label((tokens, *heads, head_size), dtype, rotary_size=rotary_size, table=table, **options)
    return Case("qk_norm_rope", name, build, (rounded_once_in(np.s_[:, : q_heads + k_heads]),))


def fused(
    tokens, heads, head_size, dtype, form=None, *, scales=None, rotary_size=None, normed=False, page_size=16,
    layout="NHD", **options,
):  # fmt: skip
    q_heads, kv_heads = heads

    def build(seed):
        rng = np.random.default_rng(seed)
        pool = {"pages": 20, "page_size": page_size, "layout": layout, "form": form, "scales": scales}
        arguments = {
            "qkv": normal(rng, (tokens, q_heads + 2 * kv_heads, head_size), dtype),
            **empty_caches(rng, tokens, kv_heads, (head_size, head_size), dtype, **pool),
            **angles(rng, tokens, rotary_size or head_size, F32),
            **(head_weights(rng, head_size, dtype) if normed else {}),
            **options,
        }
        if form:
            # Products of 8 bits by 8 are exact, so without a norm the keys have one right value, and so do their codes.
            for name in ("qkv", "table"):
                arguments[name][:] = arguments[name].astype(BF16)
        return arguments

    keys = rounded_once if form is None else nearly_same_codes if normed else same_bits
    name = label(
        (tokens, *heads, head_size), dtype, layout, form=form, scales=scales, rotary_size=rotary_size, normed=normed,
        **options,
    )  # fmt: skip
    return Case("rope_and_cache", name, build, (rounded_once, *(keys, same_bits) * (cache_count(form) // 2)))


def nearly_same_codes(got, want):
    """A key near a tie may round either way, and take its code with it."""
    written = ~is_poison(want).all(-1)
    same_bits(got[~written], want[~written])
    assert np.count_nonzero(bits(got) != bits(want)) <= 1 + want[written].size // 200


def wide_positions(arguments):
    arguments["positions"] = arguments["positions"].astype(np.int64)


def nan_outside_rotation(arguments):
    for name in "qk":
        arguments[name][..., arguments["table"].shape[1] :] = np.nan


CASES = [
    thorough(rope(7, (4, 2), 64, BF16)),
    thorough(rope(5, (5, 1), 192, F16, rotary_size=64, table=F32, offset=128, interleaved=True, inverse=True)),
    rope(1, (1, 1), 2, F32),
    rope(9, (7, 0), 80, F32, interleaved=True),
    rope(6, (3, 5), 77, BF16, rotary_size=34, offset=3),
    rope(33, (2, 1), 256, F32, table=BF16, inverse=True),
    edited("nan_outside", rope(5, (2, 2), 96, F16, rotary_size=24), nan_outside_rotation),
    edited("int64", rope(7, (4, 2), 64, BF16), wide_positions),
    rope(0, (4, 2), 64, BF16),
    thorough(norm_rope(7, (4, 2, 2), 128, BF16)),
    norm_rope(5, (5, 1, 1), 80, F16, rotary_size=20, table=F32, interleaved=True, scale=8000),
    norm_rope(6, (3, 3, 0), 256, F32, rotary_size=128, scale=1e-3, eps=1e-5),
    norm_rope(3, (2, 0, 1), 72, BF16),
    norm_rope(0, (4, 2, 2), 64, F16),
    thorough(fused(11, (4, 2), 128, BF16, normed=True)),
    with_out(fused(9, (9, 3), 64, F32)),
    with_out(fused(7, (7, 1), 96, F16, rotary_size=48, page_size=48, layout="HND", interleaved=True)),
    fused(6, (2, 2), 72, F32, rotary_size=18, normed=True, layout="HND", eps=0.5),
    fused(0, (4, 2), 64, BF16),
    thorough(fused(9, (6, 3), 128, BF16, "e4m3", scales="head", normed=True)),
    fused(7, (2, 1), 72, F16, "e5m2", scales="tensor", rotary_size=18, interleaved=True, layout="HND"),
    thorough(fused(7, (3, 3), 96, BF16, "int8_by_token", rotary_size=24)),
    fused(7, (2, 2), 512, F32, "e4m3_by_token", scales="head", interleaved=True, layout="HND"),
    thorough(fused(9, (3, 3), 80, BF16, "nvfp4", scales="head", rotary_size=20, normed=True, swizzled_v_scales=True)),
    fused(7, (4, 2), 64, F16, "nvfp4", rotary_size=40, interleaved=True, layout="HND", four_over_six=True),
    fused(6, (1, 1), 32, F32, "nvfp4", scales="tensor", rotary_size=4),
    on_gpu(rope(300, (32, 8), 128, BF16)),
    on_gpu(norm_rope(300, (32, 8, 8), 128, BF16)),
    on_gpu(fused(1, (32, 8), 128, BF16, normed=True)),
    on_gpu(fused(300, (32, 8), 128, BF16)),
    *(on_gpu(fused(300, (32, 8), 128, BF16, form, scales="tensor")) for form in FORMATS),
]

HUGE = [
    Huge("past_2^31", rope(8, (32, 8), 128, BF16), filler=dict.fromkeys(("q", "k", "positions"), 2**19)),
    Huge("past_2^31", norm_rope(8, (16, 8, 8), 128, BF16), filler=dict.fromkeys(("qkv", "positions"), 2**19)),
    Huge("far_pages", fused(8, (32, 8), 128, BF16), filler=FAR_PAGES, shift={"slots": 2**17 * 16}),
    Huge(
        "past_2^31",
        fused(8, (16, 8), 128, BF16),
        filler=dict.fromkeys(("qkv", "positions", "slots"), 2**19),
        fill={"slots": -1},
    ),
]

SWEEPS = [
    Sweep(lambda tokens: rope(tokens, (4, 2), 64, BF16), kernels=4),
    Sweep(lambda tokens: norm_rope(tokens, (4, 2, 2), 64, BF16), kernels=4),
    Sweep(lambda tokens: fused(tokens, (4, 2), 64, BF16), kernels=4),
]

PLAIN, NORMED, FUSED = rope(4, (2, 1), 8, F32), norm_rope(4, (2, 1, 1), 8, F32), fused(4, (2, 1), 8, F32)
BAD_CALLS = [
    BadCall(PLAIN, {"q": zeros(4, 16)}, ValueError, "q must have shape [tokens, q_heads, head_size]"),
    BadCall(PLAIN, {"k": zeros(3, 1, 8)}, ValueError, "k must have shape [4, k_heads, 8]"),
    BadCall(PLAIN, {"positions": zeros(4)}, TypeError, "positions must be int32 or int64"),
    BadCall(PLAIN, {"table": zeros(50, 7)}, ValueError, "table must have rows of an even width"),
    BadCall(PLAIN, {"offset": 2}, ValueError, "from 2 to 6 (head size 8, offset 2)"),
    BadCall(PLAIN, {"offset": -1}, ValueError, "offset must not be negative"),
    BadCall(NORMED, {"q_heads": 4}, ValueError, "qkv must have at least q_heads + k_heads"),
    BadCall(NORMED, {"k_heads": 1.0}, TypeError, "k_heads must be a Python int"),
    BadCall(NORMED, {"k_weight": zeros(4)}, ValueError, "k_weight must have shape [8]"),
    BadCall(FUSED, {"qkv": zeros(4, 2, 8)}, ValueError, "qkv must have query heads"),
    BadCall(FUSED, {"v_cache": zeros(20, 16, 1, 4)}, ValueError, "v_cache must have the keys' head size of 8, got 4"),
    BadCall(FUSED, {"v_scale": zeros(1)}, ValueError, "v_scale scales codes"),
    BadCall(FUSED, {"q_weight": zeros(8)}, TypeError, "k_weight must be an array"),
    BadCall(FUSED, {"out": zeros(4, 4, 8)}, ValueError, "out must have shape [4, 2, 8]"),
]


def draw_rope_and_cache(draw):
    form, step, options = any_storage(draw)
    size, heads = draw.size(260, least=2, step=step), (draw.size(9), draw.size(4))
    options |= draw.flags("normed", "interleaved") | {"rotary_size": draw.size(size, step=2)}
    return draw.out(fused(draw.tokens(18), heads, size, draw.dtype(), form, **options))


def draw_apply_rope(draw):
    size = draw.size(260, least=2)
    rotary = draw.size(size, step=2)
    options = draw.flags("interleaved", "inverse") | draw.some(offset=draw.between(0, size - rotary))
    heads = draw.size(9), draw.size(5, least=0)
    return rope(draw.tokens(), heads, size, draw.dtype(), rotary_size=rotary, table=draw.dtype(), **options)


def draw_qk_norm_rope(draw):
    size, heads = draw.size(260, least=2), (draw.size(9), draw.size(5, least=0), draw.size(3, least=0))
    options = draw.some(interleaved=True, table=draw.dtype(), eps=0.1)
    return norm_rope(draw.tokens(), heads, size, draw.dtype(), rotary_size=draw.size(size, step=2), **options)
