"""Cases of sampling. A row's settings are (temperature, top_k, top_p). The noise is defined, so tokens are exact."""

import ml_dtypes
import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import same_bits, within
from .data import BF16, F16, F32, INT32_MAX, normal

GREEDY, UNFILTERED = (0, 0, 1), (1, 0, 1)
# Hot rows draw almost evenly from what the filters keep, so a wrong cut soon shows as a wrong token.
COMMON = [GREEDY, UNFILTERED, (0.7, 50, 0.9), (20, 3, 1), (20, 0, 0.31), (5, 7, 0.57)]
EDGES = [(9e-7, 0, 1), (2e-6, 0, 1), (0, 5, 0.5), (9, 1, 1), (9, -1, 2), (9, INT32_MAX, 1), (9, 0, 0), (9, 0, 1e-9)]


def sampling(name, settings, vocabulary, dtype):
    rows = len(settings)

    def build(seed):
        rng = np.random.default_rng(seed)
        temperature, top_k, top_p = np.roll(np.array(settings, float).reshape(-1, 3), seed, axis=0).T
        return {
            "logits": normal(rng, (rows, vocabulary), dtype, scale=3),
            "temperature": temperature.astype(np.float32),
            "top_k": top_k.astype(np.int32),
            "top_p": top_p.astype(np.float32),
            "seeds": rng.integers(-INT32_MAX, INT32_MAX, rows, np.int32),
            "steps": rng.integers(0, INT32_MAX, rows, np.int32),
        }

    return Case("sample", label(name, (rows, vocabulary), dtype), build, (same_bits, within(2e-5, 1e-5)))


def ties(arguments):
    """Few distinct logits, so that every cut falls among equals. The largest are zeros of both signs."""
    logits = arguments["logits"]
    logits[:] = np.rint(logits.astype(np.float32) / 4).clip(max=0)


def all_equal(arguments):
    """Sums of these weights are exact, so the tokens ahead of one can hold just `top_p`."""
    arguments["logits"][:] = 3


def all_negative(arguments):
    """Lanes past the vocabulary must not win, even if they hold 0."""
    arguments["logits"] -= 100


def masked(arguments):
    """Fewer real tokens than some rows' top_k."""
    logits = arguments["logits"]
    logits[:, :-4:2], logits[:, 1:-4:2] = -np.inf, np.nan


def broken_rows(arguments):
    """Three rows in four are broken, and the fourth must not notice."""
    logits = arguments["logits"]
    logits[0::4], logits[1::4] = np.nan, -np.inf
    logits[2::4, [5, 40]] = np.inf


def widest_range(arguments):
    logits = arguments["logits"]
    largest = ml_dtypes.finfo(logits.dtype).max
    logits[:, [9, 30]], logits[:, 2] = largest, -largest


def crowded(arguments):
    """The best logits are 2048 apart, so the short list holds only two of them. Some are equal."""
    best = arguments["logits"][:, 5::2048]
    best[:] = 20 + np.rint(best.astype(np.float32) / 3)


CASES = [
    thorough(edited("crowded", sampling("common", [*COMMON, (1, 2, 1), (1, 0, 0.5)], 10246, BF16), crowded)),
    edited("crowded", sampling("common", COMMON * 2, 40961, F32), crowded),
    edited("broken_rows", sampling("common", COMMON[:3] * 4, 9000, BF16), broken_rows),
    edited("all_equal", sampling("common", [GREEDY, (1, 5, 1), (1, 0, 0)], 9000, F16), all_equal),
    thorough(sampling("common", COMMON, 769, F32)),
    sampling("common", COMMON, 1, F32),
    sampling("common", COMMON * 2, 8, F16),
    sampling("common", COMMON, 5125, BF16),
    sampling("common", COMMON[:3], 49152, F32),
    sampling("edges", EDGES, 77, F32),
    edited("ties", sampling("common", COMMON * 3, 77, BF16), ties),
    edited("ties", sampling("deep", [(20, 3000, 1), (20, 0, 0.47), GREEDY], 20011, F32), ties),
    edited("all_equal", sampling("exact_cut", [(1, 0, 0.25), (1, 4, 0.5)] * 8, 8, F32), all_equal),
    edited("all_negative", sampling("common", COMMON, 769, F32), all_negative),
    edited("masked", sampling("common", COMMON, 769, F32), masked),
    edited("broken_rows", sampling("common", COMMON[:3] * 4, 77, F32), broken_rows),
    edited("widest_range", sampling("common", COMMON * 2, 77, F16), widest_range),
    edited("widest_range", sampling("common", COMMON[:3] * 4, 77, F32), widest_range),
    sampling("common", [], 77, F32),
    on_gpu(sampling("one", [(0.7, 50, 0.9)], 151936, BF16)),
    on_gpu(sampling("common", COMMON * 6, 128256, F32)),
]

PER_ROW = ("logits", "temperature", "top_k", "top_p", "seeds", "steps")
HUGE = [Huge("past_2^31", sampling("common", COMMON, 32768, BF16), filler=dict.fromkeys(PER_ROW, 2**16))]

SWEEPS = [Sweep(lambda rows: sampling("sweep", [UNFILTERED] * rows, 1000, F32), kernels=4)]

GOOD = sampling("good", [GREEDY] * 4, 8, F32)
BAD_CALLS = [
    BadCall(GOOD, {"logits": zeros(8)}, ValueError, "logits must have shape [rows, vocabulary]"),
    BadCall(GOOD, {"logits": zeros(4, 0)}, ValueError, "logits must have 1 to"),
    BadCall(GOOD, {"temperature": 0.7}, TypeError, "temperature must be an array"),
    BadCall(GOOD, {"top_k": zeros(4)}, TypeError, "top_k must be int32"),
    BadCall(GOOD, {"top_p": zeros(4, dtype=F16)}, TypeError, "top_p must be float32"),
    BadCall(GOOD, {"seeds": zeros(1, dtype="int32")}, ValueError, "seeds must have shape [4]"),
]


def draw_sample(draw):
    vocabulary = draw.size(draw.one_of(100, 2000, 20000))

    def settings():
        top_k = draw.one_of(0, draw.size(vocabulary + 1), draw.size(9))
        return draw.one_of(0, 0.7, 1, 20), top_k, draw.one_of(1, 0.31, 0.93)

    case = sampling("drawn", [settings() for _ in range(draw.tokens(7))], vocabulary, draw.dtype())
    return edited("ties", case, ties) if draw.flag() else case
