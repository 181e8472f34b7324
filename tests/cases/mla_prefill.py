"""Cases of latent attention's prefill. A batch is a list of (new tokens, cached tokens), one pair for each sequence."""

import numpy as np

from gemel.interop import reference
from gemel.interop.formats import FP8
from gemel.interop.records import RECORDS

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, label, on_gpu, thorough, zeros
from .compare import within
from .data import BF16, F16, F32, INT32_MAX, normal, poison

# A head's plain part, the rope part, a value, the latent.
TINY, REAL = (16, 16, 32, 48), (128, 64, 128, 512)
PAGE_SIZE = 16
# Attention's own. Keys and values are rounded as the reference rounds them.
TOLERANCES = {F32: (2e-5, 1e-5), BF16: (1.5e-2, 1e-2), F16: (2e-3, 2e-3)}
# A key that lies at a tie may round either way, which moves a score by a unit in the key's last place.
LSE_TOLERANCES = {F32: (1e-4, 1e-5), BF16: (4e-3, 1e-5), F16: (5e-4, 1e-5)}


def prefill(batch, heads, sizes, dtype, *, cached=None, fp8_queries=False, padding=0, spare=0, **options):
    """`cached` is the cache's dtype or record. The bound on the context is `spare` rows too high."""
    (plain, rope, value, width), (new, earlier) = sizes, np.array(batch, np.int32).reshape(-1, 2).T
    tokens, record = int(new.sum()) + padding, cached if cached in RECORDS else None

    def context(rng):
        used = -(-earlier // PAGE_SIZE)
        pages, table = rng.permutation(used.sum() + 2), np.full((len(batch), used.max() + 1), INT32_MAX, np.int32)
        table[np.arange(table.shape[1]) < used[:, None]] = pages[:-2]
        owners, positions = np.nonzero(np.arange(earlier.max()) < earlier[:, None])
        slots = table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        row, cache_dtype = (RECORDS[record].size, "uint8") if record else (width + rope, cached or dtype)
        cache, scale = (
            poison((len(pages), PAGE_SIZE, row), cache_dtype),
            np.full(1, 0.3, F32) if cached == FP8 else None,
        )
        rows = normal(rng, (len(slots), width + rope), dtype)
        return {
            "cache": reference.write_latent_cache(rows, None, cache, slots, scale=scale, record=record),
            "block_table": table,
            "context_starts": np.cumsum([0, *earlier], dtype=np.int32),
            "context_rows": int(earlier.sum()) + spare,
            "record": record,
            "cache_scale": scale,
        }

    def build(seed):
        rng = np.random.default_rng(seed)
        return {
            "q": normal(rng, (tokens, heads, plain + rope), FP8 if fp8_queries else dtype),
            "latent": normal(rng, (tokens, width), dtype),
            "k_rope": normal(rng, (tokens, rope), dtype),
            "key_weight": weights(rng, (heads, plain, width)),
            "value_weight": weights(rng, (heads, value, width)),
            "query_starts": np.cumsum([0, *new], dtype=np.int32),
            "scale": 1.2 * (plain + rope) ** -0.5,
            **(context(rng) if earlier.any() else {}),
            **options,
        }

    def weights(rng, shape):
        if not fp8_queries:
            return normal(rng, shape, dtype, width**-0.5)
        # Each output copies one latent, so no sum lands on the other side of a tie between two codes.
        return np.eye(width, dtype=dtype)[rng.integers(width, size=shape[:2])]

    compare = (within(*TOLERANCES[dtype]), within(*LSE_TOLERANCES[dtype]))[: 1 + options.get("return_lse", 0)]
    name = label(
        (tokens, int(earlier.sum()), heads, width), dtype, cached=cached, fp8=fp8_queries, spare=spare, **options
    )
    return Case("latent_prefill", name, build, compare)


# Chunks of 32 end inside a context, hold several, and at the last hold none.
MIXED = [(5, 37), (9, 0), (0, 3), (1, 16), (2, 1)]
LONG = [(700, 3000), (1, 500), (323, 0)]

CASES = [
    thorough(prefill(MIXED, 2, TINY, BF16, padding=3, spare=30, chunk_rows=32, return_lse=True)),
    prefill(MIXED, 3, TINY, F32, return_lse=True),
    prefill(MIXED, 3, TINY, F32, chunk_rows=25, spare=-10, return_lse=True),
    prefill([(20, 0), (3, 0)], 2, TINY, F16, padding=1),
    prefill([(4, 21)], 2, TINY, BF16, cached=FP8),
    prefill([(4, 21), (6, 0)], 2, TINY, BF16, fp8_queries=True),
    prefill([(3, 18)], 1, REAL, BF16, cached="fp8_g128"),
    prefill([(0, 0)], 2, TINY, BF16),
    on_gpu(prefill(LONG, 4, REAL, BF16, chunk_rows=1024, return_lse=True)),
    on_gpu(prefill(LONG, 4, REAL, BF16, cached="fp4_g16", fp8_queries=True)),
]

FEW = prefill([(2, 20), (3, 5)], 2, REAL, BF16)
HUGE = [Huge("far_pages", FEW, filler={"cache": 2**18}, shift={"block_table": 2**18})]

SWEEPS = [Sweep(lambda tokens: prefill([(tokens, 0)], 2, TINY, BF16), kernels=6)]

SMALL = prefill([(2, 5)], 2, TINY, F32)
BAD_CALLS = [
    BadCall(SMALL, {"q": zeros(2, 2, 64)}, ValueError, "q must have shape [2, 2, 32]"),
    BadCall(SMALL, {"key_weight": zeros(2, 48, 16)}, ValueError, "key_weight must have shape [heads, plain_size, 48]"),
    BadCall(SMALL, {"value_weight": zeros(2, 8, 48)}, ValueError, "value_weight must have heads of 16 to 512"),
    BadCall(SMALL, {"cache": zeros(3, 16, 48)}, ValueError, "cache must have rows of 48 + 16 values"),
    BadCall(SMALL, {"cache": None}, TypeError, "cache must be an array"),
    BadCall(SMALL, {"context_rows": None}, TypeError, "context_rows must be a Python int"),
    BadCall(SMALL, {"cache_scale": zeros(1)}, ValueError, "cache_scale scales fp8"),
    BadCall(SMALL, {"chunk_rows": 0}, ValueError, "chunk_rows must be positive"),
]


def draw_latent_prefill(draw):
    sizes = draw.size(48, least=16, step=8), draw.size(32, step=8), draw.size(48, least=16, step=8), draw.size(70)
    options = draw.some(cached=E4M3, chunk_rows=draw.size(64, least=24), spare=draw.size(20), return_lse=True)
    return prefill(draw.batch(20, 40), draw.size(3), sizes, draw.dtype(), padding=draw.padding(), **options)
