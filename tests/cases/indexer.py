"""Cases of the ops by which sparse attention chooses its keys."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits
from .data import BF16, F16, F32, INT32_MAX, bits, normal


def hostile_rows(rng, rows, columns, dtype):
    """Rows of eight kinds in turn, each hard for some way of selecting."""
    logits = normal(rng, (rows, columns), dtype)
    special = np.array([np.nan, -np.nan, -np.inf, np.inf, 0.0, -0.0], dtype)
    for number, row in enumerate(logits):
        match number % 8:
            case 1:  # Only the low bits differ.
                bits(row)[:] = bits(np.ones(1, dtype)) + rng.integers(1024, size=columns)
            case 2:  # The k-th is one of many equals.
                row[:] = rng.integers(-1, 2, columns) * rng.choice([-0.0, 0.0, 1.0], columns, p=[0.49, 0.49, 0.02])
            case 3:  # Too few are numbers.
                row[:] = np.where(rng.random(columns) < 0.005, row, rng.choice(special[:3], columns))
            case 4:  # The best are neighbours.
                row[:] = np.sort(-np.abs(row))
            case 5:  # Every binade, of either sign.
                bits(row)[:] = rng.integers(256**row.itemsize, size=columns)
                row[: len(special)] = special[:columns]
            case 6:  # Subnormal.
                bits(row)[:] = rng.integers(100, size=columns) | rng.integers(2, size=columns) << 8 * row.itemsize - 1
            case 7:
                row[:] = -3
    return logits


def top_k(name, columns, k, dtype, ends, starts=None, queries=1):
    """Columns outside a window hold +inf, which would be chosen. Each seed gives the windows to other rows."""

    def build(seed):
        own_ends = np.roll(np.array(ends, np.int32), seed)
        own_starts = None if starts is None else np.roll(np.array(starts, np.int32), seed)
        logits = hostile_rows(np.random.default_rng(seed), len(ends) * queries, columns, dtype)
        for row, values in enumerate(logits):
            values[max(int(own_ends[row // queries]) - queries + 1 + row % queries, 0) :] = np.inf
            values[: 0 if starts is None else max(own_starts[row], 0)] = np.inf
        return {"logits": logits, "ends": own_ends, "k": k, "starts": own_starts, "queries": queries}

    return Case("select_top_k", label(name, (len(ends) * queries, columns), dtype, k=k), build, (same_bits,))


def wide_bounds(arguments):
    arguments["starts"], arguments["ends"] = (arguments[name].astype(np.int64) for name in ("starts", "ends"))


def slots(tokens, k, page_size, *, sequences=3, max_pages=5, runs=None, counts=False):
    """Every array has entries that lead nowhere, if there is room for them."""

    def build(seed):
        rng = np.random.default_rng(seed)

        def spoiled(array, *wild):
            array.flat[rng.permutation(array.size)[: len(wild) if array.size > len(wild) else 0]] = wild
            return array.astype(np.int32)

        reach, last = max_pages * page_size, 2**31 // page_size - 1
        table = rng.permutation(sequences * max_pages).reshape(sequences, max_pages)
        arguments = {
            "positions": spoiled(rng.integers(-2, reach + 2, (tokens, k)), INT32_MAX, -INT32_MAX - 1, -page_size),
            "block_table": spoiled(table, -1, last, min(last + 1, INT32_MAX), -INT32_MAX - 1),
            "sequences": spoiled(np.arange(tokens) % max(sequences, 1), -1, sequences, INT32_MAX),
            "page_size": page_size,
            "return_counts": counts,
        }
        if runs is not None:
            arguments["gathered"] = rng.permutation(np.arange(tokens, dtype=np.int32) % (runs + 3) - 2)
            arguments["gathered_starts"] = spoiled(rng.integers(10**6, size=runs), -3, INT32_MAX - reach // 2)
        return arguments

    name = label((tokens, k), page_size=page_size, gathered=runs is not None, counts=counts)
    return Case("positions_to_slots", name, build, (same_bits,) * (1 + counts))


def in_place(arguments):
    arguments["out"] = arguments["positions"]


# A GPU sifts a window of more than 8192 columns. Rows with many ties, or too few numbers, defeat that.
WINDOWS = top_k(
    "windows",
    8300,
    37,
    F32,
    starts=(3, 4090, 0, 1, 5, 8, -7, 4095, 100, 100, 100, 9000, 0),
    ends=(8299, 4700, 2049, 8300, 515, 520, INT32_MAX, 6200, 137, 138, 90, 9100, -INT32_MAX - 1),
)
SELECTIONS = [
    thorough(with_out(WINDOWS)),
    top_k("speculative", 301, 32, BF16, (301, 33, 1, 303, 150), queries=3),
    top_k("every_kind", 2501, 128, F16, (2501,) * 8),
    top_k("every_kind", 4098, 200, BF16, (4097,) * 8),
    top_k("many_ties", 70000, 1, F32, (70000, 1, 0, 2, 300, 512, 513, 70000)),
    top_k("real_k", 8200, 2048, F32, (8200, 8192, 2049, 2048)),
    top_k("sifted", 17004, 300, F32, (17004, 16999, 8200, 16384, 17001, 8197, 9000, 12000), (0, 1, 2, 0, 3, 5, 6, 7)),
    # So few rows are sifted in parts. Some of those have no tile.
    top_k("in_parts", 41000, 2048, F32, (40999,), (3,)),
    top_k("in_parts", 33001, 90, BF16, (33001, 20000, 33000, 500)),
    top_k("never_sifted", 9000, 4000, BF16, (9000, 8193, 4001)),
    edited("int64", top_k("narrow", 3, 5, F32, (3, 2, 9), (0, 1, -1)), wide_bounds),
    top_k("no_rows", 700, 8, F32, ()),
    on_gpu(top_k("decode", 163840, 2048, F32, (163840, 131073, 131072, 32769, 8193, 100000, 163839, 163840, 5, 9000))),
    on_gpu(top_k("prefill", 20001, 2048, F32, range(9000, 20001, 37), range(1, 597, 2))),
    on_gpu(top_k("largest_k", 40000, 8192, BF16, (40000,) * 8)),
]

CASES = [
    *SELECTIONS,
    thorough(slots(14, 150, 48, runs=4, counts=True)),
    edited("in_place", slots(7, 2048, 64), in_place),
    with_out(slots(9, 1, 1, counts=True)),
    slots(6, 5, 16, sequences=0, runs=0),
    slots(0, 8, 16, counts=True),
    on_gpu(slots(300, 2048, 64, sequences=20, max_pages=2560, runs=6, counts=True)),
]

TOP_K = top_k("plain", 1024, 16, F32, (1024, 700, 9, 300))
SLOTS = slots(4, 2048, 64)
HUGE = [
    Huge("past_2^31", TOP_K, filler={"logits": 2**21, "ends": 2**21}),
    Huge("past_2^31", SLOTS, filler={"positions": 2**20, "sequences": 2**20}),
]

SWEEPS = [
    Sweep(lambda rows: top_k("rows", 640, 16, F32, (640,) * rows), kernels=2),
    # A prefill's logits are as wide as its keys are many. The kernels differ in what divides that width.
    Sweep(lambda keys: top_k("keys", 600 + keys, 16, F32, (600,)), kernels=8),
    Sweep(lambda tokens: slots(tokens, 32, 16, sequences=tokens, runs=tokens, counts=True), kernels=1),
]

BAD_CALLS = [
    BadCall(TOP_K, {"k": 0}, ValueError, "k must be from 1 to 8192"),
    BadCall(TOP_K, {"k": 2.0}, TypeError, "k must be a Python int"),
    BadCall(TOP_K, {"logits": zeros(4, 0)}, ValueError, "logits must have 1 to 2097152 columns"),
    BadCall(TOP_K, {"queries": 3}, ValueError, "queries must be positive and divide the 4 rows"),
    BadCall(TOP_K, {"queries": 2}, ValueError, "ends must have shape [2]"),
    BadCall(TOP_K, {"starts": zeros(4)}, TypeError, "starts must be int32 or int64"),
    BadCall(TOP_K, {"out": zeros(4, 17, dtype="int32")}, ValueError, "out must have shape [4, 16]"),
    BadCall(SLOTS, {"positions": zeros(4, 0, dtype="int32")}, ValueError, "positions must have 1 to 8192 columns"),
    BadCall(SLOTS, {"page_size": 0}, ValueError, "page_size must be positive"),
    BadCall(SLOTS, {"sequences": zeros(3, dtype="int32")}, ValueError, "sequences must have shape [4]"),
    BadCall(SLOTS, {"gathered": zeros(4, dtype="int32")}, TypeError, "gathered_starts must be an array"),
]


def draw_select_top_k(draw):
    columns, queries = draw.size(draw.one_of(300, 9000), least=6), draw.one_of(1, 1, 3)
    ends = [draw.one_of(columns, draw.between(-1, columns + 2)) for _ in range(draw.tokens(9 // queries))]
    starts = [draw.between(-1, columns // 2) for _ in ends] if queries == 1 and draw.flag() else None
    return draw.out(top_k("drawn", columns, draw.size(300), draw.dtype(), ends, starts, queries))


def draw_positions_to_slots(draw):
    options = draw.flags("counts") | draw.some(runs=draw.size(5), sequences=draw.size(9), max_pages=draw.size(9))
    return draw.out(slots(draw.tokens(20), draw.size(300), draw.size(64), **options))
