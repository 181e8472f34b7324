"""Cases of the products of quantized weights. On a GPU, a few rows take the vector kernel or the word kernel."""

import numpy as np

from gemel.interop.formats import FP8, parse

from .case import BadCall, Case, Huge, Sweep, batch_invariant, edited, label, on_gpu, thorough, with_out, zeros
from .codes import encoded
from .compare import rounded_once, summed, summed_in_fp8, summed_twice
from .data import BF16, F16, F32, INT32_MAX, normal, poison


def product(rows, outputs, inputs, weight_format, x=BF16, *, groups=0, to=None, extras=(), **storage):
    """`x` is a dtype or a format. `extras` names optional arguments, and `storage` the dtypes of scales and zeros."""
    stack, x_format = (groups,) if groups else (), None if x in (F32, BF16, F16) else x

    def build(seed):
        rng = np.random.default_rng(seed)
        size = 1 if "output_scales" in extras else inputs**-0.5
        weight, scales, zero_points = encoded(rng, (*stack, outputs, inputs), weight_format, size=size, **storage)
        codes, x_scales, _ = encoded(rng, (rows, inputs), x) if x_format else (normal(rng, (rows, inputs), x), None, 0)
        optional = {
            "bias": lambda: normal(rng, (*stack, outputs), BF16),
            "output_scales": lambda: (rng.uniform(-1, 2, (*stack, outputs)) * inputs**-0.5).astype(F32),
            "weight_sums": lambda: weight.sum(-1, dtype=np.int32),
            "x_zeros": lambda: rng.integers(-200, 200, (rows, 1), np.int32),
        }
        return {
            "x": codes,
            "weight": weight,
            "weight_scales": scales,
            "weight_format": weight_format,
            "weight_zeros": zero_points,
            "x_format": x_format,
            "x_scales": x_scales,
            "out_dtype": to,
            **{name: optional[name]() for name in extras},
        }

    is_exact = x == F32 or (x.startswith("int8") and weight_format.startswith("int8"))
    compare = summed if is_exact else summed_in_fp8 if x.startswith("fp8") else summed_twice
    name = label((*stack, rows, outputs, inputs), weight_format, x, *extras, *storage.values(), to=to)
    return Case("quantized_matmul", name, build, (compare,))


def grouped(sizes, *arguments, gap=None, **options):
    """Rows in groups of `sizes`. With a `gap` after each, they have counts. Rows of no group hold NaN."""

    def cut(arguments):
        starts = np.cumsum([1, *(size + (gap or 0) for size in sizes)], dtype=np.int32)
        arguments["offsets"] = starts if gap is None else starts[:-1]
        arguments["counts"] = None if gap is None else np.array(sizes, np.int32)
        unused = np.ones(rows, bool)
        for start, size in zip(starts, sizes, strict=False):
            unused[start : start + size] = False
        for array in map(arguments.get, ("x", "x_scales")):
            if array is not None and len(array) == rows:
                array[unused] = poison(array.shape[1:], array.dtype)

    rows = sum(sizes) + len(sizes) * (gap or 0) + 2
    return edited("offsets" if gap is None else "counts", product(rows, *arguments, groups=len(sizes), **options), cut)


def routed(top_k, *arguments, **options):
    def route(arguments):
        rng = np.random.default_rng(arguments["weight"].view(np.uint8).flat[:8])
        ids = rng.integers(-1, len(arguments["weight"]), (len(arguments["x"]), top_k), np.int32)
        ids[0, 0] = INT32_MAX
        arguments |= {"ids": ids, "factors": rng.uniform(0.5, 2, ids.shape).astype(F32)}

    return edited("ids", product(*arguments, **options), route)


def one_output_scale(arguments):
    arguments["output_scales"] = np.abs(arguments["output_scales"][..., :1]) + np.float32(0.01)


def one_zero_point(arguments):
    arguments["x_zeros"] = arguments["x_zeros"][:1]


def decode(rows, columns, format, dtype, **storage):
    def build(seed):
        codes, scales, zero_points = encoded(np.random.default_rng(seed), (rows, columns), format, **storage)
        return {"codes": codes, "scales": scales, "zeros": zero_points, "format": format, "out_dtype": dtype}

    return Case("dequantize", label((rows, columns), format, dtype, *storage.values()), build, (rounded_once,))


def every_code(arguments, name="codes"):
    codes = np.arange(256, dtype=np.uint8)
    arguments[name].view(np.uint8).flat = codes[codes & 127 != 127] if arguments[name].dtype == FP8 else codes


def every_weight(arguments):
    every_code(arguments, "weight")


BIAS, SCALED, SHIFTED = ("bias",), ("bias", "output_scales"), ("bias", "weight_sums", "x_zeros")

CASES = [
    # Weights alone.
    thorough(with_out(product(2, 37, 544, "uint4:64:asymmetric", extras=BIAS, scales_dtype=BF16))),
    thorough(product(70, 136, 320, "nvfp4", extras=SCALED)),
    product(1, 24, 96, "mxfp4", F16),
    product(1, 70, 2304, "uint4:128:asymmetric", scales_dtype=BF16),
    product(6, 40, 512, "nvfp4", F16, extras=SCALED),
    product(3, 16, 256, "int4:row"),
    # The word kernel: each way of scaling in each dtype, with one tile of rows and with two.
    thorough(with_out(product(9, 37, 640, "uint4:128:asymmetric", extras=BIAS, scales_dtype=BF16))),
    thorough(product(1, 40, 384, "nvfp4", extras=SCALED)),
    product(16, 33, 1152, "uint4:32:asymmetric", F16, scales_dtype=F16),
    product(5, 48, 512, "int4:256", F16),
    product(2, 20, 256, "int4:64"),
    product(4, 20, 128, "mxfp4"),
    product(12, 20, 256, "mxfp4", F16),
    thorough(product(1, 40, 448, "fp8:row", extras=BIAS)),
    edited("every_code", product(3, 130, 256, "fp8:128x128", F16), every_weight),
    edited("every_code", product(16, 24, 192, "int8:row"), every_weight),
    edited("every_code", product(2, 24, 128, "uint8:32:asymmetric", F16, scales_dtype=F16), every_weight),
    product(9, 33, 128, "uint8:16:asymmetric", scales_dtype=BF16),
    # Its sums of several turns, the last of them partial.
    product(1, 19, 17024, "uint4:128:asymmetric", extras=BIAS),
    product(13, 40, 4224, "uint4:128", scales_dtype=BF16),
    product(35, 40, 384, "uint4:128:asymmetric", extras=BIAS),
    *(on_gpu(product(rows, 4352, 4096, "uint4:128:asymmetric")) for rows in (1, 2, 4, 16)),
    *(on_gpu(product(rows, 4352, 4160, "fp8:row")) for rows in (1, 2, 16)),
    on_gpu(product(1, 4352, 4096, "nvfp4", extras=SCALED)),
    product(3, 21, 50, "uint4:row", F32),
    product(1, 200, 272, "fp8:128x128", extras=BIAS),
    product(66, 130, 192, "uint2:48:asymmetric", F16, scales_dtype=F16, zeros_dtype="int32"),
    product(65, 128, 77, "int8:tensor", F32),
    product(65, 128, 128, "uint8:row:asymmetric", zeros_dtype=F16),
    product(40, 264, 128, "uint4:32:additive", F16, scales_dtype=F16, zeros_dtype=F16),
    # Both in 8 bits.
    thorough(product(130, 200, 384, "fp8:128x128", "fp8:128")),
    product(70, 136, 320, "fp8:128x128", "fp8:128"),
    product(40, 256, 192, "uint4:128", "int8:row"),
    product(2, 200, 272, "fp8:128x128", "fp8:128", to=F16),
    product(1, 19, 77, "fp8:tensor", "fp8:tensor", extras=BIAS),
    with_out(product(67, 136, 256, "fp8:row", "fp8:row", extras=BIAS)),
    product(33, 256, 192, "fp8:row", "fp8:tensor"),
    product(70, 131, 100, "int8:row", "int8:tensor", to=F16, extras=("weight_sums",)),
    product(70, 128, 256, "int8:row", "int8:row", to=F32, extras=SHIFTED),
    edited("one_zero_point", product(3, 40, 64, "int8:tensor", "int8:row", extras=SHIFTED), one_zero_point),
    product(40, 256, 128, "int8:64x64", "int8:64", to=F32),
    # The word kernel, on codes as they are stored.
    thorough(product(11, 37, 1088, "int8:row", "int8:row", extras=SHIFTED)),
    thorough(product(2, 19, 4160, "fp8:row", "fp8:tensor", extras=SCALED)),
    *(on_gpu(product(1, 4360, 4160, format, format)) for format in ("fp8:row", "int8:row")),
    # Hopper's widest tiles: a last one with one half, and programs that take several.
    on_gpu(product(2056, 2168, 384, "int8:128x128", "int8:128", to=F32, extras=BIAS)),
    on_gpu(product(2100, 2168, 256, "fp8:row", "fp8:128")),
    on_gpu(product(2100, 2168, 256, "int8:row", "int8:row", extras=SHIFTED)),
    on_gpu(product(8200, 8704, 256, "fp8:128x128", "fp8:128")),
    # Narrow weights under quantized activations.
    product(40, 256, 256, "int4:128", "fp8:row", extras=SCALED, scales_dtype=FP8),
    product(1, 24, 256, "int4:128", "fp8:row", extras=SCALED, scales_dtype=FP8),
    product(40, 256, 256, "uint4:128:asymmetric", "int8:row", scales_dtype=F16),
    product(40, 256, 128, "uint4:32", "fp8:row"),
    edited("alpha", product(70, 128, 192, "nvfp4", "nvfp4", extras=SCALED), one_output_scale),
    product(2, 32, 64, "mxfp4", "mxfp4"),
    product(0, 16, 64, "fp8:row", "fp8:row"),
    # A weight for each group.
    with_out(grouped([0, 19, 1, 70], 72, 128, "fp8:tensor", "fp8:row", extras=BIAS)),
    grouped([5, 0, 9], 40, 64, "mxfp4", "mxfp4", gap=3),
    with_out(routed(3, 11, 40, 128, "uint4:64:asymmetric", F16, groups=4, extras=BIAS, scales_dtype=F16)),
    *(
        on_gpu(product(rows, 2112, 1024, weight_format, x))
        for rows in (64, 2100)
        for weight_format, x in (
            ("fp8:row", "fp8:row"),
            ("int8:row", "int8:row"),
            ("fp8:128x128", "fp8:128"),
            ("uint4:128", BF16),
        )
    ),
    thorough(with_out(decode(37, 544, "uint4:64:asymmetric", F16, scales_dtype=F16))),
    edited("every_code", decode(130, 140, "fp8:128x128", F32), every_code),
    edited("every_code", decode(5, 128, "nvfp4", F32), every_code),
    decode(3, 96, "mxfp4", BF16),
    decode(9, 6, "int4:tensor", BF16),
    batch_invariant(product(1, 72, 256, "uint4:128:asymmetric")),
]

HUGE = [
    Huge("past_2^31", product(8, 16, 8192, "int8:row", "int8:row"), filler={"x": 2**18, "x_scales": 2**18}),
    Huge("past_2^31", decode(4, 8192, "int8:row", BF16), filler={"codes": 2**18, "scales": 2**18}),
]

SWEEPS = [
    Sweep(lambda rows: product(rows, 512, 128, "uint4:128"), kernels=8),
    Sweep(lambda rows: decode(rows + 1, 64, "uint4:32", BF16), kernels=1),
]

FLOAT, BYTES = product(2, 8, 64, "uint4:32"), product(2, 8, 64, "int8:row", "int8:row")
DECODE = decode(4, 64, "uint4:32:asymmetric", BF16)
BAD_CALLS = [
    BadCall(FLOAT, {"weight": zeros(8, 64, dtype="uint8")}, ValueError, "weight must have shape [outputs, 32]"),
    BadCall(FLOAT, {"weight": zeros(8, 32, dtype="int8")}, TypeError, "weight must be uint8"),
    BadCall(FLOAT, {"x": zeros(2, 63)}, ValueError, "cannot have 63 inputs"),
    BadCall(FLOAT, {"weight_scales": zeros(2, 8)}, ValueError, "weight_scales must have shape [8, 2]"),
    BadCall(FLOAT, {"weight_zeros": zeros(8, 2)}, ValueError, "weight_zeros needs a format that is asymmetric"),
    BadCall(FLOAT, {"weight_format": "uint4:24"}, ValueError, "groups that are a multiple of 16"),
    BadCall(FLOAT, {"weight_format": "nf4"}, ValueError, "weight_format must start with one of"),
    BadCall(FLOAT, {"x_scales": zeros(2, 1)}, ValueError, "x_scales needs an x_format"),
    BadCall(FLOAT, {"weight_sums": zeros(8, dtype="int32")}, ValueError, "weight_sums needs int8 operands"),
    BadCall(FLOAT, {"output_scales": zeros(4)}, ValueError, "output_scales must have shape [8]"),
    BadCall(FLOAT, {"offsets": zeros(2, dtype="int32")}, ValueError, "weight must have shape [groups, outputs, 32]"),
    BadCall(FLOAT, {"factors": zeros(2, 1)}, ValueError, "factors needs ids"),
    BadCall(BYTES, {"x_scales": None}, TypeError, "x_scales must be an array"),
    BadCall(BYTES, {"x_format": "uint4:row"}, ValueError, "x_format must be fp8 or int8"),
    BadCall(BYTES, {"x_zeros": zeros(2, 1, dtype="int32")}, ValueError, "x_zeros needs weight_sums"),
    BadCall(DECODE, {"zeros": None}, TypeError, "zeros must be an array"),
]


DRAWN_WEIGHTS = (
    "uint4:32",
    "uint4:128:asymmetric",
    "int4:row",
    "uint2:48:asymmetric",
    "uint8:16:asymmetric",
    "int8:row",
)
DRAWN_WEIGHTS += ("int8:tensor", "fp8:row", "fp8:128x128", "nvfp4", "mxfp4")
# Those of the weight, and of `x`.
DRAWN_PAIRS = [
    ("fp8:row", "fp8:row"),
    ("fp8:tensor", "fp8:tensor"),
    ("fp8:128x128", "fp8:128"),
    ("int8:row", "int8:row"),
]
DRAWN_PAIRS += [("int8:64x64", "int8:64"), ("uint4:128", "int8:row"), ("int4:128", "fp8:row"), ("nvfp4", "nvfp4")]


def any_inputs(draw, format):
    """Whole bytes of codes. Only fp4 needs whole groups."""
    element = parse(format).element
    return draw.size(600, step=element.group or element.per_byte)


def draw_quantized_matmul(draw):
    weight, x = draw.one_of(*DRAWN_PAIRS) if draw.flag() else (draw.one_of(*DRAWN_WEIGHTS), draw.dtype())
    sizes = draw.size(140), any_inputs(draw, weight), weight, x
    # The comparison counts in the result's last place, so that must not be finer than operands rounded to bfloat16.
    to = draw.one_of(BF16, F16 if x in (F16, F32) or x.startswith("fp8") else BF16)
    options = {"extras": tuple(draw.some(bias=True, output_scales=True))} | draw.some(to=to)
    if draw.empty or draw.flag():
        return draw.out(product(draw.tokens(draw.one_of(16, 130)), *sizes, **options))
    if draw.flag():
        return draw.out(grouped(draw.lengths(40), *sizes, gap=draw.maybe(2), **options))
    return draw.out(routed(draw.size(3), draw.tokens(12), *sizes, groups=draw.size(4), **options))


def draw_dequantize(draw):
    format, storage = draw.one_of(*DRAWN_WEIGHTS), {"scales_dtype": draw.dtype()}
    # It takes weights, which cannot be empty.
    return draw.out(decode(draw.size(140), any_inputs(draw, format), format, draw.dtype(), **storage))
