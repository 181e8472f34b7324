"""Cases of the Hadamard transform."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once
from .data import BF16, F16, normal


def rotated(shape, dtype, scale=1.0):
    def build(seed):
        return {"x": normal(np.random.default_rng(seed), shape, dtype, scale)}

    return Case("hadamard_transform", label(shape, dtype), build, (rounded_once,))


def in_place(arguments):
    arguments["out"] = arguments["x"]


def one_nan(arguments):
    arguments["x"][1, 5] = np.nan


def large(arguments):
    """Sums of these pass float16's range until they are scaled."""
    arguments["x"][:] = 2000 * np.sign(arguments["x"]) * (np.arange(1024) % 16 == 0)
    arguments["x"][0] = 2000 * (np.arange(1024) % 16 == 0)


CASES = [
    thorough(with_out(rotated((3, 1024), BF16))),
    thorough(edited("in_place", rotated((23, 3, 128), F16), in_place)),
    rotated((5, 1), BF16),
    rotated((8,), F16),
    rotated((2, 3, 2, 16), BF16),
    edited("one_nan", rotated((3, 32), F16), one_nan),
    rotated((65, 256), BF16),
    edited("one_nan", rotated((3, 512), BF16), one_nan),
    edited("large", rotated((2, 1024), F16), large),
    rotated((2, 4096), F16),
    edited("in_place", rotated((2, 16384), BF16), in_place),
    rotated((0, 64), BF16),
    on_gpu(rotated((333, 32, 64), BF16)),
    on_gpu(rotated((333, 2048), F16)),
    on_gpu(rotated((1333, 4096), BF16)),
    on_gpu(rotated((7, 8192), BF16)),
    on_gpu(rotated((5, 32768), F16)),
]

HUGE = [Huge("past_2^31", rotated((3, 8192), BF16), filler={"x": 2**18})]

SWEEPS = [Sweep(lambda tokens: rotated((tokens, 128), BF16), kernels=1)]

SMALL = rotated((2, 16), BF16)
BAD_CALLS = [
    BadCall(SMALL, {"x": zeros(2, 16)}, TypeError, "x must be bfloat16 or float16"),
    BadCall(SMALL, {"x": zeros(2, 24, dtype=F16)}, ValueError, "a power of two, at most 32768, got 24"),
    BadCall(SMALL, {"x": zeros(1, 65536, dtype=F16)}, ValueError, "a power of two, at most 32768, got 65536"),
    BadCall(SMALL, {"x": zeros(1, 1, 1, 1, 2, dtype=F16)}, ValueError, "x must have one to four axes"),
    BadCall(SMALL, {"out": zeros(2, 16, dtype=F16)}, TypeError, "out must be bfloat16"),
]


def draw_hadamard_transform(draw):
    width = 2 ** draw.between(0, 12)
    return draw.out(rotated((*draw.rows(3 if width < 512 else 1), width), draw.one_of(BF16, F16)))
