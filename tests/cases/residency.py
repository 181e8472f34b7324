"""Cases of keeping a cache's rows on the host."""

import numpy as np

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits
from .data import BF16, F32, INT32_MAX, poison, scattered_slots


def resolve(requests, k, cells, page_size, *, reach=None, paged=False, reports=False, padding=0):
    """Positions below `reach` are drawn with repeats, and states are warm, so that hits, misses and evictions mix.

    Request 3 has no state, and request 5 no row of `hot_table`.
    """
    tokens, reach, host_page_size = len(requests), reach or 2 * cells, 2 * page_size

    def build(seed):
        rng, pages = np.random.default_rng(seed), -(-reach // host_page_size)
        host_rows = (pages + 1) * host_page_size - 3 if paged else reach - 3
        positions = rng.integers(reach, size=(tokens, k))
        positions.flat[rng.permutation(positions.size)[:4]] = (-1, -INT32_MAX - 1, INT32_MAX, reach)[: positions.size]
        held = np.array([rng.permutation(max(host_rows, cells))[:cells] for _ in range(4)])
        arguments = {
            "positions": positions,
            "held": np.where(rng.random(held.shape) < 0.2, -1, held),
            "hot_table": rng.permutation(5 * -(-cells // page_size)).reshape(5, -1),
        }
        if paged:
            arguments["requests"], arguments["states"] = np.array(requests), np.array([2, 0, 3, -1, 1, 0])
            arguments["host_table"] = np.array([rng.permutation(pages + 1)[:pages] for _ in range(5)])
            arguments["resident_table"] = rng.choice([-1] * 5 + [0, 900, INT32_MAX], (3, reach // page_size))
            arguments["valid_tokens"] = np.array([tokens - padding])
        arguments = {name: array.astype(np.int32) for name, array in arguments.items()}
        arguments["order"] = np.array([rng.permutation(cells) for _ in range(4)], np.int16)
        if reports:
            arguments |= {
                name: poison((tokens, k), "int32") - 6 for name in ("miss_rows", "miss_slots", "strided_slots")
            }
            arguments |= {name: poison((tokens,), "int32") for name in ("miss_counts", "counts")}
            # The first counter is about to carry.
            arguments |= {"totals": np.array([[-3, 7], [INT32_MAX, 0]], np.int32), "page_stride": page_size + 5}
        return arguments | {
            "page_size": page_size,
            "host_rows": host_rows,
            "host_page_size": host_page_size if paged else None,
        }

    name = label((tokens, k), cells=cells, paged=paged, reports=reports)
    return Case("resolve_residency", name, build, (same_bits,) * 9)


def cold(arguments):
    arguments["held"][:] = -1


def alike(arguments):
    arguments["positions"][:] = arguments["positions"] % 3 * 64


def forget(tokens, shape, mapped=True):
    def build(seed):
        rng = np.random.default_rng(seed)
        return {
            "held": rng.integers(-2, 9, shape, np.int32),
            "requests": rng.permutation(np.arange(tokens, dtype=np.int32) % 7 - 1),
            "rows": rng.integers(-2, 9, tokens, np.int32),
            "states": np.array([2, -1, 0, shape[-2], 1], np.int32) if mapped else None,
        }

    return Case("forget_rows", label(tokens, shape, mapped=mapped), build, (same_bits,))


def wide_rows(arguments):
    arguments["rows"] = arguments["rows"].astype(np.int64)


def fetch(tokens, k, width, dtype, *, counts=False, mask=False, host_rows=50, page_size=6):
    def build(seed):
        rng, pages = np.random.default_rng(seed), tokens * k // page_size + 2
        source = rng.integers(255, size=(host_rows, width * np.dtype(dtype).itemsize), dtype=np.uint8) & 0xBB
        rows = rng.integers(-3, host_rows + 3, (tokens, k), np.int32)
        return {
            "source": source.view(dtype),
            "cache": poison((pages, page_size, width), dtype),
            "rows": np.where(rows == -3, INT32_MAX, rows),
            "slots": scattered_slots(rng, tokens * k, pages * page_size).reshape(tokens, k),
            "counts": np.roll(np.resize(np.array([k // 2, INT32_MAX, -1, k - 1], np.int32), tokens), seed)
            if counts
            else None,
            "mask": rng.integers(-1, 2, (tokens, k), np.int32) if mask else None,
        }

    return Case("fetch_rows", label((tokens, k, width), dtype, counts=counts, mask=mask), build, (same_bits,))


EVERY_REQUEST = (1, 1, 1, 3, 0, -1, 5, 9, 4, 2, 2, 2)
RESOLUTIONS = [
    thorough(with_out(resolve((1, 1, 1), 12, 40, 4, paged=True, reports=True, padding=1))),
    resolve(EVERY_REQUEST, 12, 30, 4, paged=True, reports=True, padding=1),
    resolve(range(6), 150, 300, 16),
    edited("cold", resolve((0, 0, 0, 2), 1100, 1200, 64, reach=9000, paged=True, reports=True), cold),
    edited("alike", resolve(range(2), 140, 140, 7, reports=True), alike),
    resolve(range(3), 1, 1, 1, reach=5),
    resolve((), 4, 8, 4, paged=True, reports=True),
    on_gpu(resolve(EVERY_REQUEST, 2048, 8192, 64, paged=True, reports=True, padding=1)),
    on_gpu(resolve((0, 0, 1), 2048, 32768, 64, paged=True, reports=True)),
]
CASES = [
    *RESOLUTIONS,
    thorough(forget(14, (2, 3, 150))),
    edited("int64", forget(14, (4, 1100), mapped=False), wide_rows),
    forget(0, (3, 8)),
    thorough(fetch(4, 11, 656, "uint8", counts=True)),
    fetch(2, 9, 1100, BF16, mask=True),
    fetch(3, 5, 3, F32, counts=True, mask=True),
    fetch(1, 9, 7, "float8_e4m3fn"),
    fetch(0, 4, 16, BF16),
    on_gpu(fetch(8, 2048, 656, "uint8", counts=True, host_rows=9000, page_size=64)),
]

RESOLVE = resolve((1, 1, 0, 2), 16, 64, 8, paged=True, reports=True)
FORGET, FETCH = forget(14, (3, 64)), fetch(4, 8, 1024, "uint8", counts=True, page_size=8)
# Shifted, the wildest row would become negative, which means something else.
TAME = edited("tame", FETCH, lambda arguments: arguments["rows"].clip(max=99, out=arguments["rows"]))
BY_TOKEN = ("positions", "requests", "miss_rows", "miss_slots", "miss_counts", "strided_slots", "counts")
HUGE = [
    Huge(
        "past_65535",
        RESOLVE,
        filler=dict.fromkeys(BY_TOKEN, 2**17),
        fill={"requests": -1},
        shift={"valid_tokens": 2**17},
    ),
    Huge("past_65535", FORGET, filler={"requests": 2**17, "rows": 2**17}, fill={"requests": -1}),
    Huge("past_2^31", TAME, filler={"source": 2**21, "cache": 2**18}, shift={"rows": 2**21, "slots": 2**21}),
]

SWEEPS = [
    Sweep(lambda tokens: resolve((0,) * tokens, 16, 32, 16, paged=True, reports=True), kernels=1),
    Sweep(lambda tokens: forget(tokens, (3, 32)), kernels=1),
    Sweep(lambda tokens: fetch(tokens, 4, 16, BF16, counts=True), kernels=1),
]

BAD_CALLS = [
    BadCall(RESOLVE, {"positions": zeros(4, 65, dtype="int32")}, ValueError, "held must have from k = 65"),
    BadCall(RESOLVE, {"order": zeros(4, 64, dtype="int32")}, TypeError, "order must be int16"),
    BadCall(RESOLVE, {"page_size": 7}, ValueError, "hot_table must have pages for 64 cells"),
    BadCall(RESOLVE, {"page_stride": 7}, ValueError, "page_stride must be at least 8"),
    BadCall(RESOLVE, {"host_table": None}, ValueError, "resident_table needs host_table"),
    BadCall(RESOLVE, {"miss_counts": None}, TypeError, "miss_counts must be an array"),
    BadCall(FORGET, {"rows": zeros(3, dtype="int32")}, ValueError, "rows must have shape [14]"),
    BadCall(
        FETCH, {"cache": zeros(2, 8, 656, dtype="uint8")}, ValueError, "cache must have shape [pages, page_size, 1024]"
    ),
    BadCall(FETCH, {"source": zeros(0, 1024, dtype="uint8")}, ValueError, "source and cache must not be empty"),
]


def draw_resolve_residency(draw):
    cells, options = draw.size(300, least=4), draw.flags("paged", "reports")
    requests = sorted(draw.between(-1, 5) for _ in range(draw.tokens(8)))
    page_size, padding = draw.size(min(cells, 16)), min(draw.padding(), len(requests))
    return draw.out(resolve(requests, draw.size(cells), cells, page_size, padding=padding, **options))


def draw_forget_rows(draw):
    layers = draw.one_of((), (draw.size(3),))
    return forget(draw.tokens(20), (*layers, draw.size(5), draw.size(1100)), draw.flag())


def draw_fetch_rows(draw):
    options = draw.flags("counts", "mask") | {"host_rows": draw.size(70), "page_size": draw.size(16, least=2)}
    dtype = draw.one_of(BF16, F32, E4M3, "uint8")
    return fetch(draw.tokens(5), draw.size(20), draw.size(1100), dtype, **options)
