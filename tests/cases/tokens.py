"""Cases of the ops that look at token ids."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, INT32_MAX, normal, poison
from .rows import FP8, any_bits
from .sorting import I32, widened


def embedding(rows, tokens, width, dtype, **shard):
    """The first ids lie on either side of each run's ends."""

    def build(seed):
        rng, start = np.random.default_rng(seed), shard.get("start", 0)
        ends = [start, shard.get("end", start + rows), shard.get("added_start", 0), shard.get("added_end", 0)]
        ids = rng.integers(start, ends[1] + 1, tokens, I32)
        edges = [*(end - before for end in ends for before in (0, 1)), -INT32_MAX, INT32_MAX][:tokens]
        ids[: len(edges)] = edges
        return {"weight": any_bits(rng, (rows, width), dtype), "ids": rng.permutation(ids), **shard}

    return Case("embed", label((rows, tokens, width), dtype, **shard), build, (same_bits,))


def ngrams(lengths, longest, hashes, largest, *, padding=0):
    """Tokens, weights and moduli reach `largest`. The fourth and fifth sequences lie outside the history."""
    count, columns = len(lengths), max(lengths, default=0) + 9

    def build(seed):
        rng, shape = np.random.default_rng(seed), (longest - 1, hashes)
        history = rng.integers(0, largest, (count + 2, columns), I32, endpoint=True)
        rows, positions = rng.permutation(count + 2)[:count].astype(I32), rng.integers(0, 10, count, I32)
        rows[3:4], positions[4:5], positions[:1] = INT32_MAX, columns - 1, 0
        return {
            "history": np.where(rng.random(history.shape) < 0.1, -history, history),
            "history_rows": rows,
            "positions": positions,
            "query_starts": np.cumsum([0, *np.roll(lengths, seed)], dtype=I32),
            "weights": rng.integers(0, largest, (*shape, longest), I32, endpoint=True),
            "moduli": rng.integers(largest // 2, largest, shape, I32, endpoint=True),
            "offsets": -rng.integers(0, 1000, shape, I32),
            "out": poison((sum(lengths) + padding, (longest - 1) * hashes), I32),
        }

    return Case("hash_ngrams", label(tuple(lengths[:5]), (longest, hashes), largest), build, (same_bits,))


def extremes(arguments):
    """The largest products, against moduli that make the quotients huge, tiny and exact."""
    arguments["history"][:], arguments["weights"][:] = INT32_MAX, INT32_MAX - 1
    arguments["moduli"][:] = [INT32_MAX, INT32_MAX - 1, 2**30, 3, 1, 0]


def repeats(rows, vocabulary, dtype, mask="bool", *, both=True, penalty=F32):
    """Half of the logits that must be left alone hold NaN."""

    def build(seed):
        rng, shape = np.random.default_rng(seed), (rows, vocabulary)
        seen, also_seen = (rng.integers(1, 256, shape) * (rng.random(shape) < share) for share in (0.3, 0.3 * both))
        spoiled = (seen + also_seen == 0) & (rng.random(shape) < 0.5)
        logits = normal(rng, shape, dtype, 5)
        logits[:, :4] = np.array([0, np.inf, -np.inf, -0.0])[:vocabulary]
        logits[spoiled] = poison((), dtype)
        arguments = {"logits": logits, "penalties": rng.uniform(0.5, 2, rows).astype(penalty)}
        return arguments | {"seen": seen.astype(mask), "also_seen": also_seen.astype(mask) if both else None}

    return Case("penalize_repeats", label((rows, vocabulary), dtype, mask, both=both), build, (rounded_once,))


SHARD = {"start": 40, "end": 51, "added_start": 100, "added_end": 103, "padding": 5}
CASES = [
    thorough(with_out(embedding(20, 15, 1096, BF16, **SHARD))),
    edited("int64", embedding(7, 11, 13, F32), widened("ids")),
    embedding(9, 12, 64, FP8, start=3, end=3, added_start=1, added_end=3, padding=2),
    embedding(4, 0, 64, BF16),
    on_gpu(embedding(16032, 333, 4096, BF16, start=16032)),
    thorough(ngrams([5, 1, 0, 3, 4], 4, 2, 2**17, padding=2)),
    edited("int64", ngrams([30, 9], 7, 23, INT32_MAX), widened("history_rows")),
    edited("extremes", ngrams([12], 9, 6, 9), extremes),
    edited("no_history", ngrams([0], 2, 1, 9), lambda arguments: arguments.update(history=zeros(0, 9, dtype=I32))),
    on_gpu(ngrams([700, *[1] * 300, 33], 4, 4, 10**7, padding=5)),
    thorough(repeats(3, 2100, BF16, penalty=BF16)),
    repeats(21, 131, F32, "uint8", both=False),
    repeats(1, 1, F16, "uint8"),
    repeats(0, 64, F32),
    on_gpu(repeats(33, 151936, F32)),
]

HUGE = [
    Huge("past_2^31", embedding(3, 10, 8192, "uint8"), filler={"weight": 2**18, "ids": 2**18}, shift={"ids": 2**18}),
    Huge("past_2^31", ngrams([2**10 - 9], 3, 2, 99), filler={"history": 2**21}, shift={"history_rows": 2**21}),
    Huge(
        "past_2^31",
        repeats(3, 8192, BF16, "uint8", both=False),
        filler=dict.fromkeys(("logits", "penalties", "seen"), 2**18),
    ),
]

SWEEPS = [
    Sweep(lambda tokens: embedding(20, tokens, 64, BF16, **SHARD), kernels=1),
    Sweep(lambda tokens: ngrams([tokens], 3, 2, 99), kernels=2),
    Sweep(lambda tokens: repeats(tokens, 64, BF16), kernels=1),
]

EMBED, HASH, PENALIZE = embedding(20, 3, 8, F32, **SHARD), ngrams([2, 1], 3, 2, 99), repeats(2, 8, F32)
BAD_CALLS = [
    BadCall(EMBED, {"end": 39}, ValueError, "end must be from start, 40, to 2147483647, got 39"),
    BadCall(EMBED, {"added_end": 105}, ValueError, "weight must have at least 21 rows to reach added_end, got 20"),
    BadCall(EMBED, {"added_start": 50, "added_end": 52}, ValueError, "must not overlap [40, 51), got [50, 52)"),
    BadCall(EMBED, {"padding": -1}, ValueError, "padding must not be negative"),
    BadCall(HASH, {"weights": zeros(2, 2, 2, dtype=I32)}, ValueError, "weights must have shape [longest - 1, hashes"),
    BadCall(HASH, {"out": zeros(3, 5, dtype=I32)}, ValueError, "out must have shape [tokens, 4]"),
    BadCall(PENALIZE, {"seen": zeros(2, 8)}, TypeError, "seen must be bool or uint8"),
    BadCall(PENALIZE, {"penalties": zeros(8)}, ValueError, "penalties must have shape [2]"),
]


def draw_embed(draw):
    rows, start, padding, added = draw.size(40), draw.between(0, 99), draw.between(0, 5), draw.between(0, 5)
    shard = {"start": start, "end": start + rows, "added_start": 200, "added_end": 200 + added, "padding": padding}
    sizes = rows + padding + added, draw.tokens(), draw.size(2100)
    return draw.out(embedding(*sizes, draw.one_of(BF16, F32, FP8), **draw.one_of({}, shard)))


def draw_hash_ngrams(draw):
    sizes = draw.size(9, least=2), draw.size(9), draw.one_of(9, 2**17, INT32_MAX)
    return ngrams(draw.lengths(12, sequences=6), *sizes, padding=draw.padding())


def draw_penalize_repeats(draw):
    options = {"mask": draw.one_of("bool", "uint8"), "both": draw.flag(), "penalty": draw.dtype()}
    return repeats(draw.tokens(20), draw.size(4200), draw.dtype(), **options)
