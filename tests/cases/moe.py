"""Cases of the expert layer. Few routes take the vector kernel on a GPU, and the others are sorted."""

from dataclasses import replace

import numpy as np

from .activation import any_formula
from .case import BadCall, Case, Huge, Sweep, batch_invariant, edited, label, on_gpu, thorough, with_out, zeros
from .codes import encoded
from .compare import requantized, summed_twice
from .data import BF16, F16, F32, INT32_MAX, normal


def layer(tokens, top_k, experts, hidden, inner, dtype, *, biases=False, ranks=1, shared=0, **options):
    """With several `ranks`, every `ranks`-th expert is held here."""
    parts = 1 if options.get("gate", "first") is None else 2

    def build(seed):
        rng = np.random.default_rng(seed)

        def matrices(*shape):
            return normal(rng, shape, dtype, scale=shape[-1] ** -0.5)

        ids = np.argsort(rng.random((tokens, ranks * experts)))[:, :top_k].astype(np.int32)
        arguments = {
            "x": normal(rng, (tokens, hidden), dtype),
            "w1": matrices(experts, parts * inner, hidden),
            "w2": matrices(experts, hidden, inner),
            "weights": rng.uniform(0.25, 1, (tokens, top_k)).astype(F32),
            "ids": ids,
        }
        if biases:
            arguments["w1_bias"] = normal(rng, (experts, parts * inner), dtype)
            arguments["w2_bias"] = normal(rng, (experts, hidden), F32)
        if ranks > 1:
            everywhere = np.arange(ranks * experts, dtype=np.int32)
            arguments["expert_map"] = np.where(everywhere % ranks == 1, everywhere // ranks, -1)
        if shared:
            arguments |= {"shared_w1": matrices(parts * shared, hidden), "shared_w2": matrices(hidden, shared)}
        return arguments | options

    sizes = (tokens, top_k, experts, hidden, inner)
    name = label(sizes, dtype, biases=biases, ranks=ranks > 1 and ranks, shared=shared, **options)
    return Case("fused_experts", name, build, (summed_twice,))


def hostile(arguments):
    """Routes to no expert with NaN weights, a token of only those, a repeated id, and NaN in the unused experts."""
    ids, expert_map = arguments["ids"], arguments.get("expert_map", np.arange(len(arguments["w1"])))
    ids[expert_map[ids] == 0] = -1
    ids[0, :2] = np.flatnonzero(expert_map == 1)
    ids[0, -1] = len(expert_map)
    if len(ids) > 1:
        ids[-1] = np.resize([-1, INT32_MAX, -(2**31)], ids.shape[1])
        arguments["x"][-1] = 0 if "shared_w1" in arguments else np.nan
    named = (ids >= 0) & (ids < len(expert_map))
    arguments["weights"][~named] = np.nan
    unused = np.setdiff1d(np.arange(len(arguments["w1"])), expert_map[ids[named]])
    arguments["w1"][unused] = arguments["w2"][unused] = np.nan


def quantized(case, weight_format, x_format=None, *, static=False, output_scales=False, **storage):
    """The layer with its weights as codes. Experts that were NaN get NaN scales, if their dtype has any."""

    def encode(arguments):
        rng = np.random.default_rng(abs(arguments["ids"][0]) % 1024)
        for name in ("w1", "w2"):
            shape, unused = arguments[name].shape, np.isnan(arguments[name][:, 0, 0])
            size = shape[-1] ** -0.5
            codes, scales, zero_points = encoded(
                rng, shape, weight_format, size=1 if output_scales else size, **storage
            )
            scales[unused] = 255 if scales.dtype == np.uint8 else np.nan
            arguments |= {name: codes, f"{name}_scales": scales, f"{name}_zeros": zero_points}
            if output_scales:
                arguments[f"{name}_output_scales"] = (rng.uniform(0.5, 1, shape[:2]) * size).astype(F32)
        if static:
            scales = (200, 100) if x_format == "nvfp4" else (0.04, 0.09)
            arguments["x_scale"], arguments["inner_scale"] = (np.full((1, 1), scale, F32) for scale in scales)
        if x_format:
            arguments["x"] = np.nan_to_num(arguments["x"].astype(F32)).astype(arguments["x"].dtype)
        arguments |= {"weight_format": weight_format, "x_format": x_format}

    case = edited(label(weight_format, x=x_format, static=static), case, encode)
    return replace(case, compare=(requantized,)) if x_format else case


def one_expert(arguments):
    arguments["ids"][:] = 2


def in_place(arguments):
    arguments["out"] = arguments["x"]


def roughed(*sizes, **options):
    return edited("hostile", layer(*sizes, **options), hostile)


GPT_OSS = {"gate": "interleaved", "limit": 1.5, "alpha": 1.702, "beta": 1.0, "biases": True}

CASES = [
    thorough(roughed(21, 3, 5, 128, 64, BF16, biases=True, ranks=2, shared=64, scale=2.5)),
    thorough(with_out(roughed(2, 3, 24, 72, 37, F32, biases=True, ranks=2, shared=9, scale=2.5))),
    roughed(1, 4, 6, 264, 24, BF16, **GPT_OSS),
    with_out(roughed(19, 4, 6, 192, 128, F16, **GPT_OSS)),
    roughed(13, 3, 7, 511, 33, F32, **GPT_OSS),
    layer(1, 1, 4, 64, 64, F16, weight_on_input=True, biases=True, scale=0.5, gate="second"),
    layer(9, 2, 4, 64, 64, BF16, weight_on_input=True, biases=True, scale=0.5, gate="second", activation="gelu"),
    layer(1, 2, 3, 40, 24, F32, gate=None, activation="relu2", shared=8),
    layer(150, 2, 3, 64, 128, BF16, gate=None, activation="gelu_tanh", shared=64),
    edited("one_expert", layer(70, 2, 4, 128, 64, BF16), one_expert),
    edited("in_place", layer(1, 2, 4, 64, 64, BF16), in_place),
    edited("in_place", layer(6, 2, 4, 64, 64, F32, shared=16), in_place),
    layer(0, 2, 4, 64, 64, BF16, shared=64),
    thorough(quantized(roughed(19, 4, 6, 192, 64, BF16, **GPT_OSS), "mxfp4")),
    quantized(roughed(1, 4, 6, 96, 32, BF16, **GPT_OSS), "mxfp4"),
    quantized(roughed(2, 3, 24, 128, 64, F16, ranks=2), "uint4:32:asymmetric", scales_dtype=F16),
    quantized(layer(9, 2, 4, 128, 72, F32, shared=16), "fp8:128x128"),
    quantized(roughed(21, 3, 5, 256, 128, BF16), "fp8:128x128", "fp8:128"),
    quantized(roughed(1, 3, 5, 128, 128, BF16), "fp8:row", "fp8:row"),
    quantized(roughed(9, 3, 5, 128, 128, BF16, ranks=2), "int8:tensor", "int8:tensor"),
    quantized(layer(9, 2, 3, 128, 128, BF16, biases=True), "fp8:tensor", "fp8:tensor", static=True),
    quantized(layer(9, 2, 3, 64, 64, BF16), "nvfp4", "nvfp4", static=True, output_scales=True),
    *(on_gpu(roughed(tokens, 8, 32, 2048, 768, BF16)) for tokens in (1, 64, 2000)),
    *(on_gpu(quantized(roughed(tokens, 4, 8, 1024, 512, BF16), "mxfp4")) for tokens in (1, 40, 600)),
    on_gpu(quantized(roughed(600, 4, 8, 1024, 512, BF16), "fp8:128x128", "fp8:128")),
    on_gpu(quantized(roughed(1200, 4, 8, 1024, 512, BF16, biases=True, gate="second"), "fp8:128x128", "fp8:128")),
    on_gpu(quantized(roughed(1200, 4, 8, 1024, 384, BF16, biases=True), "int8:row", "int8:row")),
    # Enough blocks that each program takes several tiles.
    on_gpu(roughed(8192, 8, 16, 1536, 512, BF16, biases=True)),
    on_gpu(layer(500, 4, 4, 2880, 2880, BF16, **GPT_OSS)),
    batch_invariant(roughed(1, 4, 6, 128, 64, BF16, shared=64)),
]

HUGE = [
    *(
        Huge(name, layer(tokens, 2, 4, 2048, 1088, BF16), filler={"w1": 1020, "w2": 1020}, shift={"ids": 1020})
        for name, tokens in (("last_experts_by_vectors", 1), ("last_experts_sorted", 40))
    ),
    Huge("past_2^31", layer(8, 2, 4, 8192, 64, BF16), filler=dict.fromkeys(["x", "weights", "ids"], 2**18)),
]

SWEEPS = [Sweep(lambda tokens: layer(tokens, 2, 16, 64, 64, BF16), kernels=24)]

GOOD = layer(3, 2, 4, 16, 8, F32)
CODED = quantized(GOOD, "int8:row")
BAD_CALLS = [
    BadCall(GOOD, {"w1": zeros(4, 8, 16)}, ValueError, "w1 must have shape [4, 16, 16]"),
    BadCall(GOOD, {"w2": zeros(4, 8, 16)}, ValueError, "w2 must have shape [experts, 16, inner]"),
    BadCall(GOOD, {"w2": zeros(4, 16, 8, dtype=BF16)}, TypeError, "w2 must be float32"),
    BadCall(GOOD, {"weights": zeros(3, 2, dtype=BF16)}, TypeError, "weights must be float32"),
    BadCall(GOOD, {"weights": zeros(3, 0)}, ValueError, "at least one route"),
    BadCall(GOOD, {"ids": zeros(3, 1, dtype="int32")}, ValueError, "ids must have shape [3, 2]"),
    BadCall(GOOD, {"w1_bias": zeros(4, 8)}, ValueError, "w1_bias must have shape [4, 16]"),
    BadCall(GOOD, {"shared_w1": zeros(16, 16)}, ValueError, "must be given together"),
    BadCall(GOOD, {"activation": "swish"}, ValueError, "activation must be one of"),
    BadCall(GOOD, {"x_format": "fp8:row"}, ValueError, "need a weight_format"),
    BadCall(CODED, {"w2_scales": zeros(4, 32, 1)}, ValueError, "w2_scales must have shape [4, 16, 1]"),
    BadCall(CODED, {"x_format": "int8:32"}, ValueError, "groups of 32 must divide"),
    BadCall(CODED, {"x_format": "int8:tensor", "batch_invariant": True}, ValueError, "batch_invariant needs x_scale"),
    BadCall(CODED, {"x_scale": zeros(1, 1)}, ValueError, "need an x_format that is by tensor"),
    BadCall(GOOD, {"scale": float("nan")}, ValueError, "scale must be finite"),
]


def draw_fused_experts(draw):
    experts, format = draw.size(9, least=2), draw.one_of(None, None, "mxfp4", "uint4:32:asymmetric", "fp8:row")
    sizes = draw.tokens(20), draw.size(min(experts, 4)), experts
    options = any_formula(draw) | draw.flags("biases", "weight_on_input")
    options |= draw.some(ranks=2, shared=draw.size(70), scale=2.5)
    widths, dtype = [draw.size(160, least=8, step=32 if format else 1) for _ in range(2)], draw.dtype()
    # Integer weights and their scales may both be rounded to 16 bits, which the comparison has no room for.
    case = layer(*sizes, *widths, F32 if format == "uint4:32:asymmetric" else dtype, **options)
    return draw.out(quantized(case, format) if format and not draw.empty else case)
