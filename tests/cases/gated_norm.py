"""Cases of the gated norm."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once
from .data import BF16, F16, F32, normal


def gated(shape, dtype, *, gate=True, bias=False, **options):
    def build(seed):
        rng = np.random.default_rng(seed)
        return options | {
            "x": normal(rng, shape, dtype, 3),
            "gate": normal(rng, shape, dtype, 2) if gate else None,
            "weight": normal(rng, shape[-1], F32 if bias else dtype),
            "bias": normal(rng, shape[-1], dtype) if bias else None,
            "eps": 0.1,
        }

    return Case("gated_rms_norm", label(shape, dtype, ungated=not gate, bias=bias, **options), build, (rounded_once,))


CASES = [
    thorough(with_out(gated((5, 72), BF16, bias=True, group_size=24, gate_first=True))),
    gated((7, 3, 128), F32, bias=True, activation="sigmoid"),
    gated((2, 3, 2, 33), F16),
    gated((6,), F32, gate=False, group_size=2),
    gated((0, 64), BF16),
    on_gpu(gated((300, 32, 128), BF16)),
    on_gpu(gated((300, 8192), BF16, group_size=1024, gate_first=True)),
]

PLAIN = gated((4, 1024), BF16)
HUGE = [Huge("past_2^31", PLAIN, filler={"x": 2**21, "gate": 2**21})]

SWEEPS = [Sweep(lambda tokens: gated((tokens, 2, 64), BF16), kernels=1)]

BAD_CALLS = [
    BadCall(PLAIN, {"group_size": 100}, ValueError, "group_size must divide the width, 1024"),
    BadCall(PLAIN, {"gate": zeros(1024)}, ValueError, "gate must have shape [4, 1024]"),
    BadCall(PLAIN, {"activation": "swish"}, ValueError, "activation must be one of silu, sigmoid"),
]


def draw_gated_rms_norm(draw):
    group = draw.size(200)
    options = draw.some(group_size=group, activation="sigmoid", gate_first=True) | draw.flags("gate", "bias")
    return draw.out(gated((*draw.rows(), group * draw.size(4)), draw.dtype(), **options))
