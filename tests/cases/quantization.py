"""Cases of the quantizers."""

import numpy as np

from gemel.interop.contracts import CONTRACTS
from gemel.interop.formats import FP8, parse

from .activation import any_formula
from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import same_bits, within
from .data import BF16, F16, F32, INT32_MAX, bits, normal, poison


def near_codes(format):
    """After a norm or an activation, a few elements may round the other way: one step, and at most 1 in 100."""
    element = parse(format).element

    def ranks(codes):
        fields = bits(codes)[..., None].astype(int) >> np.arange(0, 8, element.bits) & 2**element.bits - 1
        sign = 2 ** (element.bits - 1)
        if element.kind in ("fp8", "fp4"):
            return np.where(fields >= sign, sign - fields, fields)
        return fields ^ sign if element.kind == "signed" else fields

    def compare(got, want):
        steps = np.abs(ranks(got) - ranks(want))
        assert steps.max(initial=0) <= 1
        assert np.count_nonzero(steps) <= 1 + steps.size // 100

    return compare


def near_scales(got, want):
    """Likewise, a block's largest element may have been rounded the other way."""
    if want.itemsize == 1:
        near_codes("uint8:row")(got, want)
    else:
        within(atol=0, rtol=2**-7)(got, want)
        assert np.count_nonzero(np.abs(got - want) > 1e-5 * want) <= 1 + want.size // 100


def matrix(rng, shape, dtype):
    """Rows and columns of very different sizes, and from three rows up, one of zeros."""
    x = normal(rng, shape, F32) * 2 ** rng.uniform(-4, 1, (*shape[:-1], 1)) * 2 ** rng.uniform(-3, 2, shape[-1])
    x[..., 2:3, :] = 0
    return x.astype(dtype)


def spoil_unused_rows(x, offsets=None, counts=None, rows_per_count=1, **_):
    if offsets is not None:
        x[: max(offsets[0], 0)] = x[offsets[-1] :] = np.nan
    if counts is not None:
        for rows, count in zip(x.reshape(len(counts), *x.shape[-2:]), counts.tolist(), strict=True):
            rows[max(count, 0) * rows_per_count :] = np.nan


def quantizer(op, format, shape, dtype=BF16, *, static=False, buffers=False, arrays=None, **options):
    """`shape` is that of what is quantized. `arrays` are further arguments, as lists."""
    form = parse(format)

    def build(seed):
        rng = np.random.default_rng(seed)
        parts = 2 if op == "activate_and_quantize" else 1
        arguments = {"x": matrix(rng, (*shape[:-1], parts * shape[-1]), dtype), "format": format, **options}
        for name, values in (arrays or {}).items():
            arguments[name] = np.array(values, F32 if isinstance(values[0], float) else np.int32)
        spoil_unused_rows(**arguments)
        if op == "norm_and_quantize":
            arguments["weight"] = normal(rng, shape[-1:], dtype)
            if options.get("residual"):
                arguments["residual"] = matrix(rng, shape, dtype)
        if static:
            arguments["scales"] = rng.uniform(0.003, 0.02, form.scales_shape(*shape)).astype(F32)
            if form.has_zeros:
                arguments["zeros"] = rng.integers(-40, 40, arguments["scales"].shape, np.int32)
        if buffers:
            names = ("out",) if static else ("out", "out_scales", "out_zeros")
            for name, result in zip(names, CONTRACTS[op](**arguments), strict=False):
                if result and not result.buffer:
                    arguments[name] = poison(result.shape, result.dtype)
        return arguments

    fused = near_codes(format), near_scales
    compare = {"quantize": (same_bits,) * 3, "norm_and_quantize": (*fused, same_bits), "activate_and_quantize": fused}
    name = label(format, shape, dtype, *(arrays or ()), static=static, buffers=buffers, **options)
    return Case(op, name, build, compare[op])


def quantize(*arguments, **options):
    return quantizer("quantize", *arguments, **options)


def norm(*arguments, **options):
    return quantizer("norm_and_quantize", *arguments, **options)


def activation(*arguments, **options):
    return quantizer("activate_and_quantize", *arguments, **options)


def extremes(arguments):
    """Overflow, a constant row, a tiny row and zeros of both signs."""
    x = arguments["x"]
    x[0, :4] = np.inf, -np.inf, 448, -465
    x[1], x[3], x[4, ::2] = 3, x[3] * 1e-36, -0.0


def ties(arguments):
    """Multiples of half a step, where a division differs from a product."""
    x = arguments["x"]
    x[...] = (np.arange(x.shape[1]) % 255 - 127) * np.arange(1, len(x) + 1)[:, None] * np.float32(0.37)
    x[:, 0] = 2 * x[:, 0]
    if "scales" in arguments:
        arguments["scales"][:, 0] = np.arange(1, len(x) + 1) * np.float32(0.74)


def around_a_power(arguments):
    """Scales of exactly 1, and of a little less and a little more."""
    arguments["x"][:, 0] = 448, 446, 450


# Rows 0, 1 and 137 on have no expert, the second expert has no rows, and the third fills more than one tile.
EXPERTS = {"offsets": [2, 5, 5, 135, 137], "scale_offsets": [0, 128, 128, 384, 512]}
EXPERT_SCALES = {"global_scale": [300.0, 1.0, 90.5, 2000.0]}
WILD_EXPERTS = {"offsets": [0, 3, 5, INT32_MAX], "scale_offsets": [-128, 2**30, 128, 0]}

CASES = [
    quantize("fp8:tensor", (5, 2200), static=True),
    quantize("fp8:tensor", (37, 131), F16, buffers=True),
    quantize("fp8:tensor", (0, 128)),
    quantize("fp8:row", (5, 769), arrays={"max_amax": [1.3]}),
    edited("extremes", quantize("fp8:row", (5, 576), F32), extremes),
    edited("ties", quantize("fp8:row", (33, 256), F32), ties),
    edited("extremes", quantize("fp8:128", (5, 576), F16, buffers=True), extremes),
    quantize("fp8:128", (0, 128)),
    quantize("fp8:96:ue8m0:min_code=-200:max_code=224", (3, 288)),
    edited("around_a_power", quantize("fp8:32:ue8m0", (3, 32)), around_a_power),
    quantize("fp8:32:packed", (7, 160), buffers=True),
    quantize("fp8:512:packed", (1, 1024)),
    quantize("fp8:4x48", (9, 100), F16, static=True),
    quantize("int8:tensor", (3, 64), arrays={"max_amax": [0.7]}),
    edited("ties", quantize("int8:row", (33, 256), F32, static=True), ties),
    edited("extremes", quantize("int8:row", (5, 1032)), extremes),
    quantize("int8:64:truncated", (3, 2176), F16),
    edited("extremes", quantize("int8:tensor:asymmetric", (5, 77), static=True), extremes),
    thorough(edited("extremes", quantize("int8:row:asymmetric", (6, 200), F32), extremes)),
    thorough(edited("extremes", quantize("uint4:128:asymmetric", (9, 576), F16, buffers=True), extremes)),
    quantize("int4:32", (3, 96)),
    quantize("uint2:16", (3, 48)),
    edited("extremes", quantize("nvfp4", (5, 48), arrays={"global_scale": [700.0]}), extremes),
    quantize("nvfp4:swizzled", (150, 80), F16, buffers=True),
    quantize("nvfp4:swizzled", (140, 48), buffers=True, arrays=EXPERTS | EXPERT_SCALES),
    edited("extremes", quantize("mxfp4", (5, 96), F16), extremes),
    quantize("mxfp4:swizzled", (9, 64), buffers=True, arrays=WILD_EXPERTS),
    thorough(norm("fp8:64", (5, 576), residual=True, round_twice=True)),
    norm("fp8:tensor", (3, 2600), F16, static=True, residual=True),
    norm("fp8:row", (7, 769), F32, buffers=True, zero_centered=True, arrays={"max_amax": [2.5]}),
    norm("int8:row", (3, 264), F16, eps=1e-5),
    norm("nvfp4:swizzled", (3, 80), arrays={"global_scale": [100.0]}),
    norm("fp8:row", (0, 128)),
    activation("fp8:tensor", (3, 2104), static=True),
    activation("fp8:row", (5, 77), F16, activation="gelu_tanh", gate="second"),
    activation("int8:64", (3, 192), F16, rounded=False, arrays={"max_scale": [0.004]}),
    activation("fp8:32", (3, 96), gate="interleaved", limit=7.0, alpha=1.702, beta=1.0),
    thorough(activation("fp8:128:packed", (4, 9, 384), buffers=True, arrays={"counts": [2, -1, INT32_MAX, 0]})),
    activation("fp8:128", (21, 128), buffers=True, arrays={"counts": [3]}, rows_per_count=6, unused_scale=1.0),
    thorough(activation("nvfp4:swizzled", (140, 48), F16, buffers=True, arrays=EXPERTS | EXPERT_SCALES)),
    activation("mxfp4", (140, 64), buffers=True, arrays={"offsets": EXPERTS["offsets"]}),
    activation("fp8:128", (0, 128)),
    on_gpu(quantize("fp8:tensor", (1100, 4096))),
    on_gpu(quantize("fp8:row", (300, 14336))),
    on_gpu(quantize("fp8:128", (300, 7168))),
    # Enough scales to show a division that is a unit off.
    *(on_gpu(quantize(format, (2**17, 16), F32)) for format in ("fp8:row", "int8:16")),
    on_gpu(quantize("nvfp4:swizzled", (300, 7168), arrays={"global_scale": [100.0]})),
    on_gpu(norm("fp8:row", (300, 4096), residual=True)),
    on_gpu(norm("fp8:128", (300, 7168), residual=True)),
    on_gpu(norm("fp8:128", (2400, 7168))),
    on_gpu(activation("fp8:row", (300, 14336))),
    # On either side of the size at which tiles become small.
    *(on_gpu(activation("fp8:128", (rows, 18432))) for rows in (113, 114)),
    *(on_gpu(activation("fp8:tensor", (rows, 14336), static=True)) for rows in (146, 147)),
    on_gpu(activation("fp8:128", (3, 700, 7168), buffers=True, arrays={"counts": [700, 0, 33]})),
]

HUGE = [
    Huge("past_2^31", quantize("int8:row:asymmetric", (8, 16384)), filler={"x": 2**17}),
    Huge("many_rows", norm("fp8:128", (8, 4096), residual=True), filler={"x": 2**17, "residual": 2**17}),
    Huge("past_2^31", activation("fp8:128", (8, 8192)), filler={"x": 2**17}),
]

SWEEPS = [
    Sweep(lambda tokens: quantize("fp8:tensor", (tokens, 256)), kernels=2),
    Sweep(lambda tokens: quantize("nvfp4:swizzled", (tokens, 256)), kernels=1),
    Sweep(lambda tokens: norm("fp8:row", (tokens, 256)), kernels=1),
    Sweep(lambda tokens: activation("fp8:128", (tokens, 256)), kernels=1),
]

BY_ROW, STATIC = quantize("fp8:row", (4, 32)), quantize("int8:row", (4, 32), static=True)
FP4, NORM, GATED = quantize("nvfp4", (4, 32)), norm("fp8:row", (4, 96)), activation("fp8:row", (4, 32))
ONE, OFFSETS = zeros(1), zeros(3, dtype="int32")
BAD_CALLS = [
    BadCall(BY_ROW, {"x": zeros(2, 4, 32)}, ValueError, "x must have shape [rows, columns]"),
    BadCall(BY_ROW, {"x": zeros(1, 65537)}, ValueError, "at most 65536 elements to a new scale"),
    BadCall(BY_ROW, {"format": "fp8"}, ValueError, "format must go on with :tensor"),
    BadCall(BY_ROW, {"format": "fp8:row:fast"}, ValueError, "format has 'fast'"),
    BadCall(BY_ROW, {"format": "fp8:row:max_code=500"}, ValueError, "a max_code from 1 to 448"),
    BadCall(BY_ROW, {"format": "fp8:row:min_scale=nan"}, ValueError, "a min_scale from 0"),
    BadCall(BY_ROW, {"format": "fp8:row:truncated"}, ValueError, "format cannot be truncated"),
    BadCall(BY_ROW, {"format": "fp8:16x16"}, ValueError, "so it needs scales"),
    BadCall(BY_ROW, {"format": "int8:tensor:asymmetric"}, ValueError, "must be by row or group"),
    BadCall(BY_ROW, {"format": "int8:row:asymmetric:ue8m0"}, ValueError, "no further modifier"),
    BadCall(BY_ROW, {"out": zeros(4, 32, dtype="int8")}, TypeError, f"out must be {FP8}"),
    BadCall(BY_ROW, {"out_scales": zeros(4)}, ValueError, "out_scales must have shape [4, 1]"),
    BadCall(BY_ROW, {"out_zeros": zeros(4, 1)}, ValueError, "out_zeros needs a format that is asymmetric"),
    BadCall(BY_ROW, {"global_scale": ONE}, ValueError, "global_scale needs the format nvfp4"),
    BadCall(BY_ROW, {"offsets": OFFSETS}, ValueError, "offsets needs an fp4 format"),
    BadCall(STATIC, {"scales": zeros(1, 1)}, ValueError, "scales must have shape [4, 1]"),
    BadCall(STATIC, {"out_scales": zeros(4, 1)}, ValueError, "out_scales is for new scales"),
    BadCall(STATIC, {"max_amax": ONE}, ValueError, "max_amax needs new scales"),
    BadCall(STATIC, {"format": "int8:row:asymmetric"}, ValueError, "scales and zeros must come together"),
    BadCall(FP4, {"x": zeros(4, 24)}, ValueError, "a positive multiple of 16"),
    BadCall(FP4, {"scales": zeros(4, 2)}, ValueError, "scales cannot be given for fp4"),
    BadCall(FP4, {"offsets": OFFSETS, "global_scale": ONE}, ValueError, "global_scale must have shape [2]"),
    BadCall(FP4, {"offsets": OFFSETS, "format": "nvfp4:swizzled"}, ValueError, "scale_offsets must be given"),
    BadCall(NORM, {"format": "fp8:tensor"}, ValueError, "one launch cannot find a whole tensor's"),
    BadCall(NORM, {"format": "fp8:64"}, ValueError, "that divide 96"),
    BadCall(NORM, {"format": "int8:row:asymmetric"}, ValueError, "format must be symmetric"),
    BadCall(NORM, {"residual": zeros(4, 96)}, TypeError, "residual must be bfloat16"),
    BadCall(GATED, {"x": zeros(2, 4, 64)}, ValueError, "x must have 2 axes, or 3 with counts"),
    BadCall(GATED, {"counts": OFFSETS}, ValueError, "counts must have shape [1]"),
    BadCall(GATED, {"counts": OFFSETS[:1], "scales": zeros(4, 1)}, ValueError, "counts cannot go with scales"),
    BadCall(GATED, {"unused_scale": 1.0}, ValueError, "unused_scale need counts"),
]


DRAWN_FUSABLE = (
    "fp8:row",
    "fp8:32",
    "fp8:128",
    "fp8:64:ue8m0",
    "fp8:128:packed",
    "int8:row",
    "int8:64",
    "nvfp4",
    "mxfp4",
)
DRAWN_ALONE = ("fp8:tensor", "int8:tensor", "int8:row:asymmetric", "uint4:32:asymmetric", "int4:32", "uint2:16")
DRAWN_STATIC = ("fp8:tensor", "fp8:row", "int8:tensor", "int8:row")


def any_quantizer(draw, builder, formats, **options):
    static = draw.one_of(False, False, True)
    format = draw.one_of(*(DRAWN_STATIC if static else formats))
    form = parse(format)
    if form.element.kind == "fp4":
        format += draw.one_of("", ":swizzled")
    if format.startswith("nvfp4"):
        options |= draw.some(arrays={"global_scale": [90.5]})
    shape = draw.tokens(), draw.size(1100, step=form.columns or 1)
    return builder(format, shape, draw.dtype(), static=static, buffers=draw.flag(), **options)


def draw_quantize(draw):
    return any_quantizer(draw, quantize, DRAWN_FUSABLE + DRAWN_ALONE)


def draw_norm_and_quantize(draw):
    options = draw.some(residual=True, round_twice=True, zero_centered=True, eps=0.1)
    return any_quantizer(draw, norm, DRAWN_FUSABLE, **options)


def draw_activate_and_quantize(draw):
    return any_quantizer(draw, activation, DRAWN_FUSABLE, **any_formula(draw), **draw.flags("rounded"))
