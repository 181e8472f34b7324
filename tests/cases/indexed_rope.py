"""Cases of the fused insert beside an indexer."""

import numpy as np

from gemel.interop.formats import FP8

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, label, on_gpu, thorough, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, is_poison, normal, poison, scattered_slots
from .latent_cache import E5M2, nearly_same_codes, number
from .rope import angles, head_weights


def nearly_same_slabs(got, want):
    """Values, whose slabs are the odd ones, are exact. A key near a tie may round either way, and move its group."""
    same_bits(got[:, 1::2], want[:, 1::2])
    untouched = is_poison(want).all((1, 2, 3))
    same_bits(got[untouched], want[untouched])
    assert np.count_nonzero(got != want) <= np.count_nonzero(~is_poison(want)) // 200


def indexed(tokens, heads, size, dtype, *, rotary_size=None, skipped=False, page_size=4, buffers=None, **options):
    """`heads` are the queries', the keys' and the indexer's queries'. `buffers` gives the dtype of each, in order."""
    (q_heads, kv_heads, index_heads), buffers, pages = heads, buffers or {}, -(-tokens // page_size) + 2
    is_nvfp4 = buffers.get("kv_cache") == "uint8"
    shapes = {
        "out_q": (tokens, q_heads, size),
        "out_q_fp8": (tokens, q_heads, size),
        "out_index_q": (tokens, index_heads, size),
        "kv_cache": (pages, 2 * kv_heads, page_size, size * 9 // 16)
        if is_nvfp4
        else (pages, kv_heads, page_size, 2 * size),
        "index_cache": (pages, page_size, size),
    }

    def build(seed):
        rng = np.random.default_rng(seed)
        arguments = {
            "qkv": normal(rng, (tokens, q_heads + 2 * kv_heads + index_heads + bool(index_heads), size), dtype),
            **head_weights(rng, size, dtype),
            **angles(rng, tokens, rotary_size or size, dtype),
            **{name: poison(shapes[name], held) for name, held in buffers.items()},
            "q_heads": q_heads,
            "kv_heads": kv_heads,
            **options,
        }
        if index_heads and not skipped:
            arguments |= {f"index_{name}": weight for name, weight in head_weights(rng, size, F32).items()}
        for name, cache in (("slots", "kv_cache"), ("index_slots", "index_cache")):
            arguments[name] = scattered_slots(rng, tokens, pages * page_size) if cache in buffers else None
        return arguments | ({"k_scale": number(rng) / 8, "v_scale": number(rng, ())} if is_nvfp4 else {})

    judges = {"uint8": nearly_same_slabs, FP8: nearly_same_codes, E5M2: nearly_same_codes}
    name = label((tokens, *heads, size), dtype, *buffers.values(), rotary_size=rotary_size, skipped=skipped, **options)
    compare = rounded_once, *(judges.get(held, rounded_once) for held in buffers.values())
    return Case("indexed_rope_and_cache", name, build, compare)


PLAIN_CACHES = dict.fromkeys(("out_q", "out_index_q", "kv_cache", "index_cache"), BF16)
FP8_CACHES = dict.fromkeys(("out_q_fp8", "out_index_q", "kv_cache", "index_cache"), FP8)
M3 = {"rotary_size": 64, "page_size": 128, "zero_centered": True}

CASES = [
    thorough(indexed(6, (5, 2, 3), 48, BF16, rotary_size=16, zero_centered=True, buffers=PLAIN_CACHES)),
    indexed(5, (3, 1, 1), 22, F32, eps=0.5),
    indexed(5, (2, 2, 2), 32, F16, skipped=True, buffers={"out_q": F16, "out_q_fp8": FP8}, q_scale=0.007),
    indexed(6, (2, 3, 2), 32, BF16, rotary_size=8, buffers=FP8_CACHES),
    indexed(5, (2, 1, 0), 32, BF16, buffers={"kv_cache": E5M2}, round_keys=True),
    thorough(indexed(7, (2, 2, 1), 48, BF16, rotary_size=32, page_size=8, buffers={"kv_cache": "uint8"})),
    indexed(0, (2, 1, 1), 32, BF16),
    on_gpu(indexed(300, (64, 4, 4), 128, BF16, **M3, buffers=PLAIN_CACHES)),
    on_gpu(indexed(300, (64, 4, 4), 128, BF16, **M3, buffers=FP8_CACHES)),
    on_gpu(indexed(300, (8, 4, 4), 128, BF16, **M3, buffers={"kv_cache": "uint8"})),
]

CACHED = indexed(8, (16, 4, 4), 128, BF16, page_size=16, buffers={"kv_cache": BF16})
HUGE = [
    Huge("past_2^31", indexed(8, (19, 4, 4), 128, BF16), filler=dict.fromkeys(("qkv", "positions"), 2**19)),
    Huge("far_pages", CACHED, filler={"kv_cache": 2**17}, shift={"slots": 2**17 * 16}),
]

SWEEPS = [Sweep(lambda tokens: indexed(tokens, (4, 2, 1), 64, BF16), kernels=2)]

PLAIN = indexed(4, (2, 1, 1), 32, F32, buffers={"kv_cache": F32})
NVFP4 = indexed(4, (2, 1, 0), 32, F32, buffers={"kv_cache": "uint8"})
BAD_CALLS = [
    BadCall(PLAIN, {"q_heads": 3}, ValueError, "qkv must have at least 3 queries"),
    BadCall(PLAIN, {"index_k_weight": None}, TypeError, "index_k_weight must be an array"),
    BadCall(PLAIN, {"slots": None}, TypeError, "slots must be an array"),
    BadCall(PLAIN, {"kv_cache": zeros(3, 1, 4, 32)}, ValueError, "kv_cache must have shape [pages, 1, page_size, 64]"),
    BadCall(PLAIN, {"k_scale": zeros(1)}, ValueError, "k_scale and v_scale are for an NVFP4 kv_cache"),
    BadCall(PLAIN, {"q_scale": 0.0}, ValueError, "q_scale must be finite and at least"),
    BadCall(NVFP4, {"index_cache": zeros(3, 4, 32)}, TypeError, "index_q_weight must be an array"),
    BadCall(NVFP4, {"table": zeros(50, 16)}, ValueError, "NVFP4 needs heads of a multiple of 16 and a table of 32"),
    BadCall(NVFP4, {"v_scale": None}, TypeError, "v_scale must be an array"),
]


def draw_indexed_rope_and_cache(draw):
    dtype, heads = draw.dtype(), (draw.size(6), draw.size(3), draw.size(3, least=0))
    stored = draw.one_of(dtype, E4M3, E5M2, "uint8")
    buffers = draw.some(out_q=dtype, out_q_fp8=E4M3)
    buffers |= draw.some(out_index_q=draw.one_of(dtype, E4M3)) if heads[2] else {}
    buffers |= {"kv_cache": stored} | (draw.some(index_cache=draw.one_of(dtype, E4M3)) if heads[2] else {})
    size = draw.size(128, least=32, step=16 if stored == "uint8" else 1)
    options = {"rotary_size": draw.size(size, step=32 if stored == "uint8" else 2), "page_size": draw.size(16, step=4)}
    options |= draw.flags("zero_centered", "round_keys") | draw.some(eps=0.5, q_scale=0.007)
    return indexed(draw.tokens(12), heads, size, dtype, buffers=buffers, **options)
