"""Cases of the norms."""

from functools import partial

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, normal


def norm(op, shape, dtype, *, weight="shared", weight_dtype=None, scale=1.0, **options):
    weight_shape = {"shared": shape[-1:], "per_row": (shape[0], shape[-1]), "no": None}[weight]

    def build(seed):
        rng = np.random.default_rng(seed)
        arguments = {"x": normal(rng, shape, dtype, scale), **options}
        if op == "add_rms_norm":
            arguments["residual"] = normal(rng, shape, dtype, scale)
        if weight_shape:
            arguments["weight"] = normal(rng, weight_shape, weight_dtype or dtype)
        return arguments

    name = label(shape, dtype, f"{weight}_weight", weight_dtype=weight_dtype, scale=scale != 1 and scale, **options)
    return Case(op, name, build, (rounded_once, same_bits) if op == "add_rms_norm" else (rounded_once,))


rms_norm, add_rms_norm = partial(norm, "rms_norm"), partial(norm, "add_rms_norm")


def over_x(arguments):
    arguments["out"] = arguments["x"]


def zero_and_nan_rows(arguments):
    arguments["x"][1] = 0
    arguments["x"][2, -1] = np.nan


CASES = [
    thorough(rms_norm((5, 769), BF16)),
    with_out(rms_norm((3, 1), F32)),
    rms_norm((8,), F16),
    with_out(rms_norm((3, 5125), F16, eps=1e-5)),
    rms_norm((67, 77), F32, weight="no"),
    thorough(with_out(rms_norm((7, 3, 128), F16, weight="per_row"))),
    rms_norm((3, 2, 5, 16), BF16, weight="per_row"),
    rms_norm((4, 2, 16), BF16, weight_dtype=F32, zero_centered=True),
    rms_norm((2, 96), F32, weight="no", zero_centered=True),
    rms_norm((2, 65536), BF16),
    # Squares that overflow float16, and rows so small that eps decides the result.
    rms_norm((3, 256), F16, scale=8000),
    rms_norm((3, 256), F32, scale=1e-3, eps=1e-5),
    edited("zero_and_nan_rows", rms_norm((5, 769), BF16), zero_and_nan_rows),
    edited("over_x", rms_norm((9, 576), F32), over_x),
    rms_norm((0, 128), BF16),
    thorough(add_rms_norm((5, 576), BF16)),
    with_out(add_rms_norm((3, 5125), F32)),
    add_rms_norm((3, 1), F16, weight="no"),
    add_rms_norm((5, 3, 77), BF16, weight="per_row", weight_dtype=F32, zero_centered=True),
    edited("over_x", add_rms_norm((33, 769), F16, scale=4000), over_x),
    add_rms_norm((0, 8), F32),
    on_gpu(rms_norm((300, 4096), BF16)),
    on_gpu(rms_norm((300, 32, 128), BF16)),
    on_gpu(add_rms_norm((1, 4096), BF16)),
    on_gpu(add_rms_norm((300, 7168), BF16)),
]

HUGE = [
    Huge("past_2^31", rms_norm((8, 16384), BF16), filler={"x": 2**17}),
    Huge("many_rows", add_rms_norm((8, 4096), BF16), filler={"x": 2**17, "residual": 2**17}),
]

SWEEPS = [
    Sweep(lambda tokens: rms_norm((tokens, 1024), BF16), kernels=4),
    Sweep(lambda tokens: add_rms_norm((tokens, 1024), BF16), kernels=4),
]

PLAIN, ADDING = rms_norm((4, 8), F32), add_rms_norm((4, 8), F32)
BAD_CALLS = [
    BadCall(PLAIN, {"x": [1.0, 2.0]}, TypeError, "x must be an array"),
    BadCall(PLAIN, {"x": zeros(4, 8, dtype="int32")}, TypeError, "x must be float32 or"),
    BadCall(PLAIN, {"x": zeros(1, 1, 1, 4, 8)}, ValueError, "x must have 1 to 4 axes"),
    BadCall(PLAIN, {"x": zeros(4, 0)}, ValueError, "a width from 1 to"),
    BadCall(PLAIN, {"weight": zeros(7)}, ValueError, "weight must have shape [8]"),
    BadCall(PLAIN, {"weight": zeros(3, 8)}, ValueError, "weight must have shape [4, 8]"),
    BadCall(PLAIN, {"eps": -1.0}, ValueError, "eps must be finite and at least 0"),
    BadCall(PLAIN, {"eps": "1e-6"}, TypeError, "eps must be a Python number"),
    BadCall(PLAIN, {"out": zeros(4, 8, dtype=F16)}, TypeError, "out must be float32"),
    BadCall(ADDING, {"residual": zeros(4, 8, dtype=BF16)}, TypeError, "residual must be float32"),
    BadCall(ADDING, {"residual": zeros(1, 8)}, ValueError, "residual must have shape [4, 8]"),
]


def any_norm(draw, op):
    shape, weight = (*draw.rows(), draw.size(2100)), draw.one_of("shared", "per_row", "no")
    options = draw.some(weight_dtype=draw.dtype(), eps=0.1, zero_centered=True, scale=1e-3)
    return draw.out(norm(op, shape, draw.dtype(), weight=weight, **options))


def draw_rms_norm(draw):
    return any_norm(draw, "rms_norm")


def draw_add_rms_norm(draw):
    return any_norm(draw, "add_rms_norm")
