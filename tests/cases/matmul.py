"""Cases of the matrix products."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, batch_invariant, edited, label, on_gpu, thorough, with_out, zeros
from .compare import summed
from .data import BF16, F16, F32, normal


def skinny(rows, outputs, inputs, dtype, *, weight_dtype=None, bias_axes=0, out_dtype=None):
    def build(seed):
        rng = np.random.default_rng(seed)
        return {
            "x": normal(rng, (rows, inputs), dtype),
            "weight": normal(rng, (outputs, inputs), weight_dtype or dtype, scale=inputs**-0.5),
            "bias": normal(rng, (rows, outputs)[-bias_axes:], dtype) if bias_axes else None,
            "out_dtype": out_dtype,
        }

    name = label((rows, outputs, inputs), dtype, weight=weight_dtype, bias_axes=bias_axes, to=out_dtype)
    return Case("skinny_matmul", name, build, (summed,))


def grouped(sizes, outputs, inputs, dtype, *, margin=0, bias=False):
    """The seed shuffles the groups' `sizes`. `margin` rows at each end are NaN and in no group."""

    def build(seed):
        rng = np.random.default_rng(seed)
        offsets = np.cumsum([margin, *rng.permutation(sizes)], dtype=np.int32)
        x = normal(rng, (sum(sizes) + 2 * margin, inputs), dtype)
        x[: offsets[0]] = x[offsets[-1] :] = np.nan
        weights = normal(rng, (len(sizes), outputs, inputs), dtype, scale=inputs**-0.5)
        weights[np.diff(offsets) == 0] = np.nan
        biases = normal(rng, (len(sizes), outputs), dtype) if bias else None
        return {"x": x, "weight": weights, "offsets": offsets, "bias": biases}

    name = label((len(sizes), sum(sizes), outputs, inputs), dtype, margin=margin, bias=bias)
    return Case("grouped_matmul", name, build, (summed,))


def wild_ends(arguments):
    arguments["offsets"][[0, -1]] = -5, 2**31 - 1


def wide_sums(arguments):
    """Partial sums far past float16's range that cancel."""
    arguments["x"][:] = 256
    arguments["weight"][:, :64], arguments["weight"][:, 64:] = 256, -256


CASES = [
    thorough(skinny(3, 37, 520, BF16, bias_axes=1)),
    with_out(skinny(1, 5, 1, F32)),
    with_out(skinny(7, 24, 384, BF16, weight_dtype=F32, bias_axes=2)),
    skinny(65, 136, 256, F16, bias_axes=2),
    with_out(skinny(70, 67, 131, F32, bias_axes=1, out_dtype=BF16)),
    skinny(130, 72, 64, BF16, out_dtype=F32),
    edited("wide_sums", skinny(2, 8, 128, F16), wide_sums),
    edited("wide_sums", skinny(72, 128, 128, F16), wide_sums),
    skinny(0, 16, 64, BF16),
    # The word kernel: each kind of weight, several tiles of rows, and sums of several turns, the last of them partial.
    thorough(with_out(skinny(19, 37, 1056, BF16, bias_axes=1))),
    thorough(skinny(9, 21, 400, F16, weight_dtype=F32, bias_axes=1)),
    skinny(1, 19, 9248, F16, out_dtype=F32),
    skinny(1, 7, 8208, BF16, weight_dtype=F32),
    *(on_gpu(skinny(rows, 4360, 4128, BF16, bias_axes=1)) for rows in (1, 3, 7)),
    on_gpu(skinny(16, 2112, 7168, BF16)),
    on_gpu(skinny(32, 256, 3072, BF16, weight_dtype=F32)),
    thorough(with_out(grouped([0, 19, 1, 0, 66], 72, 128, BF16, margin=3, bias=True))),
    grouped([5, 0, 30], 35, 77, F32, margin=2),
    grouped([300, 0], 264, 192, F16),
    edited("wild_ends", grouped([4, 9], 16, 64, BF16), wild_ends),
    grouped([0, 0], 16, 64, BF16),
    on_gpu(grouped([0, 1, 63, 64, 65, 127, 128, 129, 1000] * 4, 1536, 2048, BF16)),
    batch_invariant(skinny(1, 40, 128, BF16, bias_axes=1)),
    batch_invariant(grouped([1, 0, 2], 16, 64, BF16)),
]

HUGE = [
    Huge("past_2^31", skinny(8, 16, 8192, BF16), filler={"x": 2**18}),
    Huge("past_2^31", grouped([3, 9], 16, 8192, BF16), filler={"x": 2**18}, shift={"offsets": 2**18}),
]

SWEEPS = [
    Sweep(lambda rows: skinny(rows, 512, 128, BF16), kernels=8),
    Sweep(lambda rows: grouped([rows // 2, rows - rows // 2], 64, 64, BF16), kernels=12),
]

SKINNY, GROUPED = skinny(2, 8, 16, BF16), grouped([1, 3], 8, 16, F32)
BAD_CALLS = [
    BadCall(SKINNY, {"weight": zeros(16, 8)}, ValueError, "weight must have shape [outputs, 16]"),
    BadCall(SKINNY, {"weight": zeros(8, 16, dtype=F16)}, TypeError, "weight must be bfloat16 or float32"),
    BadCall(SKINNY, {"weight": zeros(0, 16)}, ValueError, "weight must not be empty"),
    BadCall(SKINNY, {"bias": zeros(1, 8)}, ValueError, "bias must have shape [2, 8]"),
    BadCall(SKINNY, {"out_dtype": "int8"}, ValueError, "out_dtype must be one of"),
    BadCall(GROUPED, {"offsets": zeros(2, dtype="int32")}, ValueError, "offsets must have shape [3]"),
    BadCall(GROUPED, {"weight": zeros(1025, 8, 16)}, ValueError, "weight must stack at most 1024"),
    BadCall(GROUPED, {"bias": zeros(8)}, ValueError, "bias must have shape [2, 8]"),
]


def draw_skinny_matmul(draw):
    options = draw.some(weight_dtype=F32, out_dtype=draw.dtype()) | {"bias_axes": draw.between(0, 2)}
    return draw.out(skinny(draw.tokens(130), draw.size(140), draw.size(600), draw.dtype(), **options))


def draw_grouped_matmul(draw):
    sizes = draw.lengths(70, sequences=6), draw.size(140), draw.size(300)
    return draw.out(grouped(*sizes, draw.dtype(), margin=draw.padding(), bias=draw.flag()))
