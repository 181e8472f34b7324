"""Strategies of the quantizers, of the changes of layout, and of the products of codes."""

from cases import quantization, quantized_products, repacking
from cases.data import BF16, F16, F32
from cases.rows import FP8
from gemel.interop.formats import parse

from .rowwise import formula

FUSABLE = ("fp8:row", "fp8:32", "fp8:128", "fp8:64:ue8m0", "fp8:128:packed", "int8:row", "int8:64", "nvfp4", "mxfp4")
ALONE = ("fp8:tensor", "int8:tensor", "int8:row:asymmetric", "uint4:32:asymmetric", "int4:32", "uint2:16")
STATIC = ("fp8:tensor", "fp8:row", "int8:tensor", "int8:row")
WEIGHTS = ("uint4:32", "uint4:128:asymmetric", "int4:row", "uint2:48:asymmetric", "uint8:16:asymmetric", "int8:row")
WEIGHTS += ("int8:tensor", "fp8:row", "fp8:128x128", "nvfp4", "mxfp4")
# Those of the weight, and of `x`.
PAIRS = [("fp8:row", "fp8:row"), ("fp8:tensor", "fp8:tensor"), ("fp8:128x128", "fp8:128"), ("int8:row", "int8:row")]
PAIRS += [("int8:64x64", "int8:64"), ("uint4:128", "int8:row"), ("int4:128", "fp8:row"), ("nvfp4", "nvfp4")]


def _quantizer(draw, builder, formats, **options):
    static = draw.one_of(False, False, True)
    format = draw.one_of(*(STATIC if static else formats))
    form = parse(format)
    if form.element.kind == "fp4":
        format += draw.one_of("", ":swizzled")
    if format.startswith("nvfp4"):
        options |= draw.some(arrays={"global_scale": [90.5]})
    shape = draw.tokens(), draw.size(1100, step=form.columns or 1)
    return builder(format, shape, draw.dtype(), static=static, buffers=draw.flag(), **options)


def quantize(draw):
    return _quantizer(draw, quantization.quantize, FUSABLE + ALONE)


def norm_and_quantize(draw):
    options = draw.some(residual=True, round_twice=True, zero_centered=True, eps=0.1)
    return _quantizer(draw, quantization.norm, FUSABLE, **options)


def activate_and_quantize(draw):
    return _quantizer(draw, quantization.activation, FUSABLE, **formula(draw), **draw.flags("rounded"))


def _inputs(draw, format):
    """Whole bytes of codes. Only fp4 needs whole groups."""
    element = parse(format).element
    return draw.size(600, step=element.group or element.per_byte)


def quantized_matmul(draw):
    weight, x = draw.one_of(*PAIRS) if draw.flag() else (draw.one_of(*WEIGHTS), draw.dtype())
    sizes = draw.size(140), _inputs(draw, weight), weight, x
    # The comparison counts in the result's last place, so that must not be finer than operands rounded to bfloat16.
    to = draw.one_of(BF16, F16 if x in (F16, F32) or x.startswith("fp8") else BF16)
    options = {"extras": tuple(draw.some(bias=True, output_scales=True))} | draw.some(to=to)
    if draw.empty or draw.flag():
        return draw.out(quantized_products.product(draw.tokens(draw.one_of(16, 130)), *sizes, **options))
    if draw.flag():
        return draw.out(quantized_products.grouped(draw.lengths(40), *sizes, gap=draw.maybe(2), **options))
    return draw.out(quantized_products.routed(draw.size(3), draw.tokens(12), *sizes, groups=draw.size(4), **options))


def dequantize(draw):
    format, storage = draw.one_of(*WEIGHTS), {"scales_dtype": draw.dtype()}
    # It takes weights, which cannot be empty.
    return draw.out(quantized_products.decode(draw.size(140), _inputs(draw, format), format, draw.dtype(), **storage))


def repack(draw):
    layout = draw.one_of("awq", "gptq", "exllama", "compressed", "gptq_zeros", "gptq_v1_zeros", "compressed_zeros")
    bits = draw.one_of(4, 8, *([] if layout == "awq" else [2, 3]))
    # The fewest codes that fill whole words.
    step, is_zeros = 32 if bits == 3 else 32 // bits, layout.endswith("zeros")
    outputs = draw.size(140, step=step if is_zeros or layout == "awq" else 1) * (not draw.empty)
    inputs, to = (draw.size(9), "zeros") if is_zeros else (draw.size(300, step=step), draw.one_of("codes", "exllama"))
    options = draw.some(stack=(draw.size(3),), ordered=True)
    return draw.out(repacking.repacked(layout, bits, outputs, inputs, to, **options))


def gather_columns(draw):
    return draw.out(repacking.columns(draw.tokens(140), draw.size(600), draw.size(600), draw.one_of(BF16, F32, FP8)))


def unswizzle_scales(draw):
    height, width = draw.size(384, step=128), draw.size(40, step=4)
    rows = draw.tokens(height)
    cut = draw.between(0, min(rows, 128))
    groups = draw.one_of((), [(cut, draw.between(0, rows - cut), 0), (0, cut, height - 128)])
    return draw.out(repacking.unswizzled(height, width, rows, draw.one_of(FP8, "uint8"), groups))
