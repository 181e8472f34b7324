"""Cases of the indexer's cache and logits."""

import numpy as np

from gemel.interop.formats import FP8
from gemel.interop.records import indexer_record
from gemel.interop.reference import records

from .cache import E4M3
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits, summed, summed_in_fp8, within
from .data import BF16, F16, F32, INT32_MAX, normal, poison, scattered_slots


def empty_cache(pages, page_size, size, dtype, groups):
    return poison((pages, page_size, size + 4 * groups), "uint8" if groups else dtype)


def decoded_alike(size, groups, scales):
    """For keys that were computed before they were encoded: one near a tie may take either code."""
    # An unrounded scale carries the float32 error of its largest key.
    rtol = 1e-6 if scales == "unrounded" else 0

    def compare(got, want):
        got, want = (records.decode(cache, indexer_record(size, size // groups)) for cache in (got, want))
        within(atol=2**-9 * np.nanmax(np.abs(want), initial=0), rtol=2**-3)(got, want)
        differ = ~np.isclose(got, want, rtol, atol=0, equal_nan=True)
        assert np.count_nonzero(differ) <= 1 + np.count_nonzero(~np.isnan(want)) // 100

    return compare


def write(tokens, size, dtype, *, groups=1, page_size=16, norm=False, bias=False, rotary=0, scales="power_of_two"):
    """Rows are of many magnitudes. Those that are only encoded include zeros, a NaN and a scale's exact bound."""
    pages = tokens // page_size + 2

    def build(seed):
        rng = np.random.default_rng(seed)
        k = normal(rng, (tokens, size), F32) + 0.5
        if not (norm or rotary):
            k *= 2.0 ** rng.integers(-20, 10, (tokens, 1))
            k[::5], k[1::5, 3], k[2::5] = 0, np.nan, np.linspace(-448, 448, size)
        arguments = {"k": k.astype(dtype), "cache": empty_cache(pages, page_size, size, dtype, groups)}
        arguments |= {"slots": scattered_slots(rng, tokens, pages * page_size), "scale_format": scales}
        if norm:
            arguments |= {"weight": normal(rng, size, dtype), "bias": normal(rng, size, F32) if bias else None}
        if rotary:
            arguments["positions"] = rng.integers(-3, 53, tokens, np.int32)
            arguments["table"] = rng.uniform(-1, 1, (50, rotary)).astype(F32)
        return arguments

    compare = same_bits if not (norm or rotary) else decoded_alike(size, groups, scales) if groups else rounded_once
    name = label((tokens, size), dtype, scales, groups=groups, norm=norm, bias=bias, rotary=rotary)
    return Case("write_index_keys", name, build, (compare,))


def shuffled_table(rng, lengths, page_size, max_pages):
    """A table whose unused entries are absurd, and how many pages it needs."""
    needed = [min(-(-max(length, 0) // page_size), max_pages) for length in lengths]
    table = rng.choice(np.array([-7, INT32_MAX], np.int32), (len(lengths), max_pages))
    table[np.arange(max_pages) < np.array(needed, int)[:, None]] = 1 + rng.permutation(sum(needed))
    return table, sum(needed) + 2


def gather(lengths, size, *, groups=1, page_size=16, max_pages=None, spare=3):
    """The cache holds any bytes. Each seed gives the lengths to other sequences."""
    max_pages = max(lengths, default=0) // page_size + 2 if max_pages is None else max_pages

    def build(seed):
        rng, own = np.random.default_rng(seed), np.roll(np.array(lengths, int), seed)
        table, pages = shuffled_table(rng, own, page_size, max_pages)
        return {
            "cache": rng.integers(256, size=(pages, page_size, size + 4 * groups), dtype=np.uint8),
            "block_table": table,
            "key_starts": np.cumsum([0, *own]).astype(np.int32),
            "k": poison((sum(lengths) + spare, size), FP8),
            "k_scale": poison((sum(lengths) + spare, groups), F32),
        }

    name = label((len(lengths), sum(lengths) + spare, size), groups=groups, page_size=page_size)
    return Case("gather_index_keys", name, build, (same_bits, same_bits))


def queries(rng, tokens, heads, size, dtype, scaled):
    arguments = {"q": normal(rng, (tokens, heads, size), dtype), "scale": -0.37 if scaled else 1.0}
    arguments["weights"] = normal(rng, (tokens, heads), F32 if dtype == FP8 else dtype)
    return arguments | {"q_scale": rng.uniform(0.5, 2, (tokens, heads)).astype(F32) if scaled else None}


def logits_case(op, name, build, dtype, fill):
    case = Case(op, name, lambda seed: build(seed) | {"fill": fill}, (summed_in_fp8 if dtype == FP8 else summed,))
    return case if fill else with_out(case)


def plain(tokens, keys, heads, size, dtype, *, codes=False, scaled=False, fill=True):
    """Two requests' causal windows, with NaN between their keys, and a few windows that are empty or overhang."""

    def build(seed):
        rng, middle = np.random.default_rng(seed), keys // 2
        second = np.arange(tokens) >= tokens // 3
        starts = np.where(second, middle + 2, 0)
        ends = np.where(second, keys - tokens, middle - tokens // 3) + 1 + np.arange(tokens)
        if tokens > 5:
            starts[[0, -1, -2]], ends[[1, -3, -2]] = (-INT32_MAX, INT32_MAX, keys - 3), (-INT32_MAX, 5, INT32_MAX)
        k = normal(rng, (keys, size), FP8 if codes else dtype)
        k[middle : middle + 2] = np.nan
        arguments = {"k": k, "starts": starts.astype(np.int32), "ends": ends.astype(np.int32)}
        arguments["k_scale"] = rng.uniform(0.5, 2, keys).astype(F32) if scaled else None
        return queries(rng, tokens, heads, size, dtype, scaled) | arguments

    name = label((tokens, keys, heads, size), dtype, codes=codes, scaled=scaled, fill=fill)
    return logits_case("index_logits", name, build, dtype, fill)


def paged(batch, heads, size, dtype, *, codes=False, scaled=False, fill=True, page_size=16, columns=None, padding=2):
    """`batch` has each sequence's queries and keys. Each seed puts them in another order."""
    max_pages = max((length for _, length in batch), default=0) // page_size + 2

    def build(seed):
        rng = np.random.default_rng(seed)
        counts, lengths = np.roll(np.array(batch, np.int32).reshape(-1, 2), seed, 0).T
        table, pages = shuffled_table(rng, lengths, page_size, max_pages)
        cache = empty_cache(pages, page_size, size, dtype, groups=int(codes or dtype == FP8))
        reached = (table.astype(np.int64)[:, :, None] * page_size + np.arange(page_size)).reshape(
            -1, max_pages * page_size
        )
        slots = reached[np.arange(reached.shape[1]) < lengths[:, None]]
        keys = normal(rng, (len(slots), size), F32)
        if cache.dtype == np.uint8:
            cache = records.write(cache, slots, keys, indexer_record(size, size, rounds_up=False))
        else:
            cache.reshape(-1, size)[slots] = keys
        arguments = {"cache": cache, "block_table": table, "kv_lengths": lengths.copy(), "columns": columns}
        arguments["query_starts"] = np.cumsum([0, *counts]).astype(np.int32)
        return queries(rng, counts.sum() + padding, heads, size, dtype, scaled) | arguments

    sizes = (len(batch), sum(count for count, _ in batch), heads, size)
    name = label(sizes, dtype, codes=codes, scaled=scaled, fill=fill, page_size=page_size, columns=columns)
    return logits_case("paged_index_logits", name, build, dtype, fill)


def wide_slots(arguments):
    arguments["slots"] = arguments["slots"].astype(np.int64)


def seen_nan(arguments):
    """A ReLU that dropped it would score this key 0."""
    arguments["k"][1, 3] = np.nan


def evenly(arguments):
    arguments["query_starts"] = None


MIXED = [(1, 150), (34, 40), (0, 9), (3, 2), (2, 129)]
CASES = [
    thorough(write(13, 128, BF16, norm=True, bias=True, rotary=64)),
    write(21, 128, BF16, page_size=64),
    edited("int64", write(11, 96, F16, groups=2, page_size=3, scales="unrounded"), wide_slots),
    write(9, 128, F32, scales="exponent"),
    write(9, 32, F32, groups=0, norm=True, bias=True, rotary=16),
    write(9, 48, BF16, groups=0, norm=True),
    write(1, 16, F16, groups=0, rotary=6),
    write(9, 32, BF16, groups=0),
    write(0, 32, BF16),
    on_gpu(write(1000, 128, BF16, page_size=64, scales="unrounded")),
    thorough(gather((70, 0, 17), 128)),
    gather((7, 30, 1), 96, groups=2, page_size=3, max_pages=4),
    gather((5, 20), 16, spare=-4),
    on_gpu(gather((20000, 1, 0, 777) * 3, 128, page_size=64)),
    thorough(plain(35, 150, 16, 128, FP8, scaled=True)),
    plain(7, 300, 3, 48, F32, fill=False),
    plain(6, 20, 16, 64, F16),
    thorough(edited("seen_nan", plain(9, 40, 16, 64, BF16), seen_nan)),
    plain(0, 20, 4, 32, BF16),
    on_gpu(plain(300, 2001, 64, 128, FP8, scaled=True, fill=False)),
    on_gpu(plain(70, 700, 32, 128, BF16, codes=True, scaled=True)),
    thorough(paged(MIXED, 16, 128, FP8, scaled=True, fill=False)),
    paged(MIXED, 4, 32, F32),
    paged(MIXED[:3], 2, 16, BF16, codes=True, page_size=5, columns=143),
    paged([(2, 20)], 1, 32, F16, columns=300, padding=0),
    edited("even", paged([(33, 40), (33, 35)], 2, 16, F32, padding=0), evenly),
    paged([], 4, 32, F32, columns=8),
    paged([], 4, 32, F32, padding=0),
    on_gpu(paged([(1, 20000), (300, 1500), (2, 4097), (1, 1)], 64, 128, FP8, scaled=True, page_size=64)),
    on_gpu(paged(MIXED, 64, 128, BF16, page_size=64)),
    on_gpu(paged(MIXED, 128, 256, BF16, codes=True, fill=False)),
]

WRITE, GATHER = write(8, 128, BF16, page_size=64), gather((70, 9), 128, page_size=64)
PLAIN, PAGED = plain(4, 1024, 16, 128, FP8, scaled=True), paged(MIXED, 16, 128, FP8, page_size=64)
# Pages of 8448 bytes.
FAR = 2**18
HUGE = [
    Huge("past_2^31", WRITE, filler={"cache": FAR}, shift={"slots": 64 * FAR}),
    Huge("past_2^31", GATHER, filler={"cache": FAR}, shift={"block_table": FAR}),
    Huge("past_2^31", PLAIN, filler=dict.fromkeys(("q", "weights", "starts", "ends", "q_scale"), 2**21)),
    Huge("past_2^31", PAGED, filler={"cache": FAR}, shift={"block_table": FAR}),
]

SWEEPS = [
    Sweep(lambda tokens: write(tokens, 32, BF16, norm=True, rotary=16), kernels=1),
    Sweep(lambda sequences: gather((3,) * sequences, 16), kernels=1),
    # The result's rows are as long as the keys are many, and are aligned or not.
    Sweep(lambda tokens: plain(tokens, 2 * tokens + 9, 2, 16, BF16), kernels=2),
    Sweep(lambda sequences: paged([(1, 3)] * sequences, 2, 16, BF16), kernels=1),
]

BAD_CALLS = [
    BadCall(WRITE, {"k": zeros(8, 24)}, ValueError, "k must have a size that is a multiple of 16"),
    BadCall(WRITE, {"cache": zeros(2, 64, 128)}, TypeError, "cache must be bfloat16 or uint8"),
    BadCall(WRITE, {"cache": zeros(2, 64, 140, dtype="uint8")}, ValueError, "cache must have rows of 128 codes"),
    BadCall(WRITE, {"cache": zeros(0, 64, 132, dtype="uint8")}, ValueError, "cache must have at least one slot"),
    BadCall(WRITE, {"bias": zeros(128)}, TypeError, "weight must be an array"),
    BadCall(WRITE, {"table": zeros(9, 64)}, TypeError, "positions must be an array"),
    BadCall(WRITE, {"scale_format": "ue8m0"}, ValueError, "scale_format must be one of"),
    BadCall(GATHER, {"k_scale": zeros(82, 2)}, ValueError, "k_scale must have shape [82, 1]"),
    BadCall(GATHER, {"key_starts": zeros(2, dtype="int32")}, ValueError, "key_starts must have shape [3]"),
    BadCall(PLAIN, {"k": zeros(1024, 128)}, TypeError, "k must be float8_e4m3fn"),
    BadCall(PLAIN, {"weights": zeros(4, 8)}, ValueError, "weights must have shape [4, 16]"),
    BadCall(PLAIN, {"q": zeros(4, 129, 128)}, ValueError, "q must have 1 to 128 heads"),
    BadCall(PAGED, {"cache": zeros(2, 64, 136, dtype="uint8")}, ValueError, "cache must have one scale for each key"),
    BadCall(PAGED, {"query_starts": None}, ValueError, "the 5 sequences must divide the tokens, got 42"),
    BadCall(PAGED, {"columns": -1}, ValueError, "columns must not be negative"),
]


def any_indexer(draw):
    """The queries' heads, size and dtype."""
    return draw.size(20), draw.size(144, step=16), draw.one_of(BF16, F16, F32, E4M3)


def draw_index_logits(draw):
    options = draw.flags("codes", "scaled", "fill")
    return plain(draw.tokens(), draw.size(300), *any_indexer(draw), **options)


def draw_paged_index_logits(draw):
    options = draw.flags("codes", "scaled", "fill") | draw.some(page_size=draw.size(64), columns=draw.size(200))
    return paged(draw.batch(35, 150), *any_indexer(draw), padding=draw.padding(), **options)


def draw_write_index_keys(draw):
    groups = draw.one_of(0, 1, 1, 2)
    size = draw.size(256, step=16 * max(groups, 1))
    options = draw.flags("norm", "bias") | draw.some(rotary=draw.size(size, step=2), page_size=draw.size(64, least=2))
    scales = draw.one_of("power_of_two", "unrounded", "exponent")
    return write(draw.tokens(), size, draw.dtype(), groups=groups, scales=scales, **options)


def draw_gather_index_keys(draw):
    groups = draw.size(2)
    options = {"groups": groups, "page_size": draw.size(64), "spare": draw.padding()}
    return gather(draw.lengths(80), draw.size(256, step=16 * groups), **options)
