"""Cases of the changes of layout."""

import numpy as np

from gemel.interop.contracts.repacking import packing

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits
from .data import BF16, F16, F32, INT32_MAX
from .rows import FP8, any_bits, gather
from .sorting import I32, widened


def repacked(layout, bits, outputs, inputs, to="codes", *, stack=(), ordered=False, dtype=I32):
    def build(seed):
        rng, source = np.random.default_rng(seed), packing(layout, bits)
        shape = [outputs, inputs] if source.input_axis else [inputs, outputs]
        shape[source.packed_axis] = shape[source.packed_axis] * bits // (8 * np.dtype(dtype).itemsize)
        packed = any_bits(rng, (np.prod((*stack, shape[0])), shape[1]), dtype).reshape(*stack, *shape)
        # The highest codes, which overflow when 1 is added.
        packed.reshape(-1)[:1] |= ~packed.reshape(-1)[:1]
        order = rng.permutation(inputs).astype(I32)
        order[:4] = [-1, -INT32_MAX, inputs, INT32_MAX][:inputs]
        return {"packed": packed, "order": order if ordered else None, "layout": layout, "bits": bits, "to": to}

    return Case(
        "repack", label(layout, bits, (*stack, outputs, inputs), to, dtype, ordered=ordered), build, (same_bits,)
    )


def columns(rows, width, count, dtype):
    def build(seed):
        arguments = gather(width, count, rows, dtype).build(seed)
        return arguments | {"x": arguments["x"].T.copy()}

    return Case("gather_columns", label((rows, width, count), dtype), build, (same_bits,))


def unswizzled(height, width, rows, dtype, groups=()):
    """A group is its offset, its count and its scales' offset."""

    def build(seed):
        tables = dict(zip(("offsets", "counts", "scale_offsets"), np.array(groups, I32).T.copy(), strict=False))
        return {"scales": any_bits(np.random.default_rng(seed), (height, width), dtype), "rows": rows, **tables}

    return Case("unswizzle_scales", label((height, width), rows, dtype, groups=len(groups)), build, (same_bits,))


def repeated_inputs(arguments):
    arguments["order"] = np.resize(arguments["order"], 48)


SCATTERED = [(140, 3, 0), (5, 131, 128), (143, 0, 384), (150, 9, 384)]
STRAY = [
    (-3, 5, 0),
    (18, INT32_MAX, 128),
    (4, 2, 133),
    (8, 3, 256),
    (8, 3, -128),
    (INT32_MAX, 9, 0),
    (8, -INT32_MAX, 0),
]

CASES = [
    thorough(with_out(repacked("gptq", 4, 70, 136, ordered=True))),
    thorough(repacked("awq", 4, 72, 10, stack=(2,))),
    repacked("awq", 4, 1032, 16),
    repacked("awq", 4, 8, 1, "zeros"),
    repacked("awq", 8, 12, 5),
    repacked("gptq", 2, 3, 48),
    repacked("gptq", 3, 5, 64),
    edited("repeated_inputs", repacked("gptq", 4, 5, 16, ordered=True), repeated_inputs),
    repacked("gptq", 8, 130, 520),
    repacked("gptq", 4, 1, 8),
    repacked("exllama", 2, 5, 32),
    repacked("exllama", 3, 5, 64),
    repacked("exllama", 4, 65, 24),
    repacked("gptq", 2, 7, 32, "exllama"),
    repacked("gptq", 3, 66, 64, "exllama", ordered=True),
    repacked("gptq", 8, 7, 12, "exllama", ordered=True),
    repacked("gptq_zeros", 2, 80, 4, "zeros"),
    repacked("gptq_v1_zeros", 3, 96, 3, "zeros"),
    repacked("gptq_v1_zeros", 4, 16, 8, "zeros"),
    repacked("gptq_v1_zeros", 8, 12, 3, "zeros"),
    edited("int64", repacked("compressed", 4, 9, 40, ordered=True), widened("order")),
    repacked("compressed", 4, 9, 40, dtype="uint8"),
    repacked("compressed_zeros", 4, 72, 3, "zeros"),
    repacked("compressed_zeros", 4, 66, 4, "zeros", stack=(3,), dtype="uint8"),
    repacked("gptq", 4, 0, 8),
    on_gpu(repacked("awq", 4, 6144, 4096)),
    on_gpu(repacked("exllama", 4, 4096, 14336)),
    on_gpu(repacked("gptq", 4, 4096, 4096, "exllama", ordered=True)),
    thorough(with_out(columns(5, 136, 520, BF16))),
    columns(1, 1, 1, F32),
    columns(131, 24, 7, FP8),
    edited("int64", columns(3, 77, 77, F32), widened("indices")),
    thorough(columns(33, 136, 77, BF16)),
    edited("int64", columns(40, 9, 1100, F32), widened("indices")),
    columns(0, 8, 8, F16),
    on_gpu(columns(333, 4096, 4096, F16)),
    on_gpu(columns(70, 14336, 16384, FP8)),
    thorough(with_out(unswizzled(512, 36, 160, FP8, SCATTERED))),
    unswizzled(128, 4, 1, "uint8"),
    with_out(unswizzled(384, 40, 131, FP8)),
    edited("int64", unswizzled(256, 8, 20, "uint8", STRAY), widened("offsets", "counts", "scale_offsets")),
    unswizzled(0, 4, 0, FP8),
    on_gpu(unswizzled(2176, 448, 2112, FP8)),
]

HUGE = [
    Huge("past_2^31", repacked("compressed", 4, 128, 512, stack=(2,), dtype="uint8"), filler={"packed": 2**16}),
    Huge("past_2^31", columns(3, 8192, 8192, "uint8"), filler={"x": 2**18}),
    Huge(
        "past_2^31",
        with_out(unswizzled(256, 8192, 9, "uint8", [(0, 4, 128), (5, 4, 0)])),
        filler={"scales": 2**18},
        shift={"scale_offsets": 2**18},
    ),
]

SWEEPS = [
    Sweep(lambda experts: repacked("gptq", 4, 16, 128, stack=(experts,)), kernels=1),
    Sweep(lambda tokens: columns(tokens, 64, 64, BF16), kernels=2),
    Sweep(lambda tokens: unswizzled(384, 16, tokens, FP8), kernels=1),
]

GPTQ, COLUMNS, SCALES = repacked("gptq", 4, 8, 16), columns(2, 8, 4, F16), unswizzled(128, 4, 3, FP8)
BAD_CALLS = [
    BadCall(GPTQ, {"layout": "marlin"}, ValueError, "layout must be one of awq, gptq"),
    BadCall(GPTQ, {"layout": "awq", "bits": 3}, ValueError, "bits must be one of 4, 8"),
    BadCall(GPTQ, {"bits": 3}, ValueError, "packed must hold a whole number of 3-bit codes"),
    BadCall(GPTQ, {"packed": zeros(2, 8, dtype="uint8")}, TypeError, "packed must be int32"),
    BadCall(GPTQ, {"packed": zeros(8, dtype=I32)}, ValueError, "packed must be a matrix"),
    BadCall(GPTQ, {"order": zeros(2, 8, dtype=I32)}, ValueError, "order must have shape [inputs]"),
    BadCall(GPTQ, {"layout": "gptq_v1_zeros"}, ValueError, "to must be 'zeros'"),
    BadCall(GPTQ, {"layout": "awq", "packed": zeros(3, 1, dtype=I32)}, ValueError, "inputs that fill whole words"),
    BadCall(COLUMNS, {"indices": zeros(4)}, TypeError, "indices must be int32 or int64"),
    BadCall(COLUMNS, {"out": zeros(2, 8, dtype=F16)}, ValueError, "out must have shape [2, 4]"),
    BadCall(SCALES, {"scales": zeros(100, 4, dtype="uint8")}, ValueError, "scales must be made of whole 128x4 tiles"),
    BadCall(SCALES, {"rows": 129}, ValueError, "rows must be at most the 128 of scales"),
    BadCall(SCALES, {"offsets": zeros(2, dtype=I32)}, TypeError, "counts must be an array"),
]


def draw_repack(draw):
    layout = draw.one_of("awq", "gptq", "exllama", "compressed", "gptq_zeros", "gptq_v1_zeros", "compressed_zeros")
    bits = draw.one_of(4, 8, *([] if layout == "awq" else [2, 3]))
    # The fewest codes that fill whole words.
    step, is_zeros = 32 if bits == 3 else 32 // bits, layout.endswith("zeros")
    outputs = draw.size(140, step=step if is_zeros or layout == "awq" else 1) * (not draw.empty)
    inputs, to = (draw.size(9), "zeros") if is_zeros else (draw.size(300, step=step), draw.one_of("codes", "exllama"))
    options = draw.some(stack=(draw.size(3),), ordered=True)
    return draw.out(repacked(layout, bits, outputs, inputs, to, **options))


def draw_gather_columns(draw):
    return draw.out(columns(draw.tokens(140), draw.size(600), draw.size(600), draw.one_of(BF16, F32, FP8)))


def draw_unswizzle_scales(draw):
    height, width = draw.size(384, step=128), draw.size(40, step=4)
    rows = draw.tokens(height)
    cut = draw.between(0, min(rows, 128))
    groups = draw.one_of((), [(cut, draw.between(0, rows - cut), 0), (0, cut, height - 128)])
    return draw.out(unswizzled(height, width, rows, draw.one_of(FP8, "uint8"), groups))
