"""Cases of attention over residuals."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits, summed
from .data import BF16, F16, F32, normal, poison


def attend(tokens, width, dtype, count, capacity, *, delta=False, save_at=None, normed=False, sharpness=1):
    """Entries that are not sources hold NaN. The scores' spread is `sharpness`."""

    def build(seed):
        rng = np.random.default_rng(seed)
        saved = poison((tokens, capacity, width), dtype)
        saved[:, :count] = normal(rng, (tokens, count, width), F32) * 2.0 ** rng.integers(-2, 2, (tokens, count, 1))
        return {
            "residual": normal(rng, (tokens, width), dtype),
            "saved": saved,
            "norm_weight": normal(rng, width, dtype),
            "query": normal(rng, width, F32, sharpness * width**-0.5),
            "count": count,
            "delta": normal(rng, (tokens, width), dtype) if delta else None,
            "save_at": save_at,
            "eps": 0.01,
            "out_weight": normal(rng, width, dtype) if normed else None,
            "out_eps": 0.3,
        }

    name = label(
        (tokens, width), dtype, f"{count}_of_{capacity}", delta=delta, saves=save_at is not None, normed=normed
    )
    return Case("attend_residuals", name, build, (summed, same_bits, same_bits))


def nan_query(arguments):
    """Every score is NaN, though no source is."""
    arguments["query"][5] = np.nan


CASES = [
    thorough(with_out(attend(5, 200, BF16, 3, 5, delta=True, save_at=3, normed=True))),
    thorough(edited("nan_query", attend(2, 64, F16, 2, 2), nan_query)),
    attend(19, 33, F32, 10, 11),
    attend(3, 128, F16, 2, 2, save_at=0, normed=True),
    attend(3, 64, BF16, 4, 4, sharpness=300),
    attend(2, 1, F32, 0, 0, delta=True),
    attend(0, 64, BF16, 1, 2, delta=True, save_at=1),
    on_gpu(attend(300, 7168, BF16, 7, 8, delta=True, save_at=7, normed=True)),
    on_gpu(attend(140, 2049, F16, 9, 10, save_at=4)),
    on_gpu(attend(140, 5124, F32, 2, 2, delta=True, normed=True)),
    on_gpu(attend(3, 9000, BF16, 0, 1, normed=True)),
]

PLAIN = attend(4, 1024, BF16, 3, 4, delta=True, save_at=3)
HUGE = [Huge("past_2^31", PLAIN, filler=dict.fromkeys(("residual", "saved", "delta"), 2**19))]

SWEEPS = [Sweep(lambda tokens: attend(tokens, 64, BF16, 2, 3, delta=True), kernels=1)]

BAD_CALLS = [
    BadCall(PLAIN, {"count": 5}, ValueError, "count must be at most the 4 entries"),
    BadCall(PLAIN, {"save_at": 4}, ValueError, "save_at must be below the 4 entries"),
    BadCall(PLAIN, {"saved": zeros(4, 4, 1024)}, TypeError, "saved must be bfloat16"),
    BadCall(PLAIN, {"query": zeros(1, 1024)}, ValueError, "query must have shape [1024]"),
]


def draw_attend_residuals(draw):
    capacity = draw.size(11)
    options = draw.flags("delta", "normed") | draw.some(save_at=draw.between(0, capacity - 1))
    count = draw.between(0, capacity)
    return draw.out(attend(draw.tokens(9), draw.size(600), draw.dtype(), count, capacity, **options))
