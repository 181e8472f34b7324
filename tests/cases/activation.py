"""Cases of the activations."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once
from .data import BF16, F16, F32, normal


def gated(rows, width, dtype):
    def build(seed):
        return {"x": normal(np.random.default_rng(seed), (*rows, 2 * width), dtype, scale=2)}

    return Case("gated_activation", label((*rows, width), dtype), build, (rounded_once,))


def extremes(arguments):
    """Gates whose exponential overflows either way, a product that overflows float16, and a NaN."""
    gate, up = np.split(arguments["x"][0], 2)
    gate[:7] = -60000, -200, -89, 0, 89, 60000, np.nan
    up[5] = 4


CASES = [
    thorough(gated((5,), 769, BF16)),
    with_out(gated((3,), 1, F32)),
    gated((), 8, F16),
    with_out(gated((67,), 77, F16)),
    with_out(gated((2,), 5125, F32)),
    gated((3, 2, 5), 128, BF16),
    edited("extremes", gated((2,), 16, F16), extremes),
    edited("extremes", gated((2,), 16, F32), extremes),
    gated((0,), 128, BF16),
    on_gpu(gated((1,), 12288, BF16)),
    on_gpu(gated((100,), 14336, BF16)),
]

HUGE = [Huge("past_2^31", gated((8,), 8192, BF16), filler={"x": 2**17})]

SWEEPS = [Sweep(lambda tokens: gated((tokens,), 1536, BF16), kernels=4)]

GOOD = gated((4,), 8, F32)
BAD_CALLS = [
    BadCall(GOOD, {"x": zeros(4, 7)}, ValueError, "an even width"),
    BadCall(GOOD, {"activation": "relu6"}, ValueError, "activation must be one of"),
    BadCall(GOOD, {"out": zeros(4, 16)}, ValueError, "out must have shape [4, 8]"),
]
