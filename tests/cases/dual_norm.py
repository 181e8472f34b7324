"""Cases of the dual norm."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import rounded_once, within
from .data import BF16, F16, F32, normal, poison
from .latent_cache import nearly_same_codes


def dual(rows, widths, dtype, *, rest=0, apart=False, **options):
    """`rest` columns follow the runs, and are NaN."""

    def build(seed):
        rng = np.random.default_rng(seed)
        first, second = normal(rng, (rows, widths[0]), dtype, 3), normal(rng, (rows, widths[1]), dtype, 0.2)
        return {
            "x": np.hstack([first, *([] if apart else [second]), poison((rows, rest), dtype)]),
            "first_weight": normal(rng, widths[:1], dtype),
            "second_weight": normal(rng, widths[1:], F32),
            "second": second if apart else None,
            **options,
        }

    # A largest magnitude near a tie may round either way, and its scale with it.
    first = (nearly_same_codes, within(0, 2**-7)) if "format" in options else (rounded_once,)
    name = label((rows, *widths), dtype, rest=rest, apart=apart, **options)
    return Case("dual_rms_norm", name, build, (*first, rounded_once))


def zero_row(arguments):
    arguments["x"][0, : len(arguments["first_weight"])] = 0


V3 = (1536, 512)
CASES = [
    dual(5, (96, 32), BF16, rest=16),
    dual(19, (21, 70), F32, rest=3, eps=0.5, second_eps=0.01),
    dual(2, (8, 8), F32, eps=0.5, second_eps=0.0),
    dual(3, (1, 640), F16, apart=True),
    thorough(edited("zero_row", dual(5, (384, 64), BF16, format="fp8:128"), zero_row)),
    edited("zero_row", dual(5, (200, 64), F16, rest=8, format="fp8:row"), zero_row),
    dual(0, (96, 32), BF16),
    on_gpu(dual(300, V3, BF16, rest=64)),
    on_gpu(dual(300, V3, BF16, rest=64, format="fp8:128")),
    on_gpu(dual(300, V3, BF16, rest=64, format="fp8:row")),
]

HUGE = [Huge("past_2^31", dual(8, V3, BF16, rest=64), filler={"x": 2**20})]

SWEEPS = [Sweep(lambda rows: dual(rows, (96, 32), BF16), kernels=1)]

PLAIN = dual(4, (8, 4), F32)
BAD_CALLS = [
    BadCall(PLAIN, {"x": zeros(4, 11)}, ValueError, "x must have at least the 12 columns that are normed"),
    BadCall(PLAIN, {"second": zeros(3, 4)}, ValueError, "second must have shape [4, 4]"),
    BadCall(PLAIN, {"first_weight": zeros(0)}, ValueError, "the weights must have widths from 1"),
    BadCall(PLAIN, {"second_eps": -1.0}, ValueError, "second_eps must be finite and at least 0"),
    BadCall(PLAIN, {"format": "int8:row"}, ValueError, "format must be one of fp8:row, fp8:128"),
    BadCall(PLAIN, {"format": "fp8:128"}, ValueError, "format must have groups that divide"),
]


def draw_dual_rms_norm(draw):
    format = draw.one_of({}, {"format": "fp8:row"}, {"format": "fp8:128"})
    widths = draw.size(700, step=128 if "fp8:128" in format.values() else 1), draw.size(600)
    options = draw.some(rest=draw.size(20), apart=True, eps=0.5, second_eps=draw.one_of(0.0, 0.01))
    return dual(draw.tokens(), widths, draw.dtype(), **format, **options)
