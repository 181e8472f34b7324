"""Cases of the router."""

import numpy as np

from gemel.interop import reference

from .case import BadCall, Case, Huge, Sweep, batch_invariant, edited, label, on_gpu, thorough, zeros
from .compare import same_bits, within
from .data import BF16, F16, F32, INT32_MAX, normal, poison

VOCABULARY, FIRST_IMAGE_ID, LAST_IMAGE_ID = 23, 20, 24
# Far more than float32's rounding of a score, and far less than the gaps between most.
NUDGE = np.float32(4e-6)


def routed(tokens, experts, top_k, dtype, *, bias=None, padding=False, table=None, images=False, out=False, **options):
    """Logits are sixteenths, so that many tie exactly and none nearly. `bias` and `table` are dtypes."""

    def build(seed):
        rng = np.random.default_rng(seed)
        logits = (np.round(normal(rng, (tokens, experts), F32, scale=24)) / 16).astype(dtype)
        arguments = {"logits": logits, "top_k": top_k, **options}
        if bias:
            arguments["bias"] = normal(rng, experts, bias, scale=0.1)
        if table or images:
            arguments["input_ids"] = rng.integers(VOCABULARY, size=tokens).astype(table or np.int32)
            arguments["input_ids"][:6] = (-1, INT32_MAX, 0, FIRST_IMAGE_ID, LAST_IMAGE_ID, LAST_IMAGE_ID + 1)[:tokens]
        if table:
            arguments["expert_table"] = rng.integers(experts, size=(VOCABULARY, top_k)).astype(table)
            arguments["expert_table"][0, :2] = experts, -7
        if images:
            arguments["image_bias"] = normal(rng, experts, F32)
            arguments |= {"first_image_id": FIRST_IMAGE_ID, "last_image_id": LAST_IMAGE_ID}
        redraw_close_calls(rng, arguments)
        if padding:
            arguments["is_padding"] = (np.arange(tokens) + seed) % 3 == 1
            logits[arguments["is_padding"]] = np.nan
        if out:
            buffers = {"out": F32, "out_ids": "int32", "out_places": "int32"}
            arguments |= {name: poison((tokens, top_k), kind) for name, kind in buffers.items()}
        return arguments

    name = label((tokens, experts, top_k), dtype, bias=bias, padding=padding, table=table, images=images, **options)
    return Case("route", name + "-out" * out, build, (within(1e-8, 4e-6), same_bits, same_bits)[: 2 + out])


def redraw_close_calls(rng, arguments):
    """Shuffle the logits of tokens whose experts a slightly different bias would change, as rounding might."""
    logits = arguments["logits"]
    nudges = {name: normal(rng, logits.shape[1], F32) * NUDGE for name in ("bias", "image_bias") if name in arguments}
    while nudges:
        lower, higher = (
            reference.route(**arguments | {name: arguments[name] + sign * nudge for name, nudge in nudges.items()})[1]
            for sign in (-1, 1)
        )
        if not (close := (lower != higher).any(1)).any():
            return
        logits[close] = rng.permuted(logits[close], axis=1)


def not_finite(arguments):
    """Nine tokens, with every way of having too few numbers or too large ones."""
    logits = arguments["logits"]
    logits[0], logits[1] = np.nan, -np.inf
    logits[2, 5], logits[3, 5], logits[4, 1::2] = -np.nan, np.inf, -np.inf
    logits[5, :-2] = np.nan
    logits[6, 1:-1] = -np.inf
    logits[7, :2] = np.inf, -np.inf
    logits[8, ::3], logits[8, 1::3] = 300, -300


def all_tied(arguments):
    """Few distinct logits and biases, both zeros among them. Sums of these are exact."""
    logits = arguments["logits"]
    logits[:] = np.clip(np.round(logits / 3), -1, 1)
    logits[0], logits[1] = 0, np.minimum(logits[1], 0)
    if "bias" in arguments:
        arguments["bias"][:] = np.round(arguments["bias"] * 4) / 2


def far_below_zero(arguments):
    arguments["logits"] -= 12


def grouped(groups, kept_groups, scoring="sigmoid", **options):
    return {"scoring": scoring, "groups": groups, "kept_groups": kept_groups, **options}


DEEPSEEK_V3 = grouped(8, 4, bias=F32, renormalize=True, scale=2.5)
KIMI_K2 = grouped(1, 1, bias=F32, renormalize=True, scale=2.827)
DEEPSEEK_V4 = {"scoring": "softplus_sqrt", "renormalize": True, "scale": 1.5}

CASES = [
    routed(5, 128, 8, BF16, renormalize=True),
    routed(1, 1, 1, F32),
    routed(3, 6, 6, F16, scoring="sigmoid", padding=True),
    routed(6, 60, 4, F32, bias=F32, out=True),
    routed(3, 160, 6, BF16, scoring="sigmoid", logit_scale=0.3, bias=F32, renormalize=True, eps=0.25, scale=3.0),
    routed(2, 401, 3, F32),
    routed(2, 70, 40, F32, renormalize=True),
    # Enough tokens that they share warps in the simulators.
    routed(67, 20, 3, BF16, renormalize=True),
    routed(70, 16, 2, F32, **grouped(8, 2, bias=BF16)),
    thorough(routed(7, 72, 5, BF16, padding=True, out=True, **grouped(6, 2, bias=F32, renormalize=True, scale=2.5))),
    routed(3, 256, 8, F32, **DEEPSEEK_V3),
    routed(1, 96, 8, BF16, **KIMI_K2),
    routed(4, 160, 6, F16, **grouped(8, 3, "softmax", scale=16.0)),
    routed(3, 140, 4, F32, **grouped(70, 5, bias=F16)),
    routed(3, 12, 3, F32, **grouped(12, 3)),
    edited("far_below_zero", routed(3, 40, 6, F32, scoring="softplus_sqrt"), far_below_zero),
    routed(9, 128, 6, BF16, table="int64", **DEEPSEEK_V4),
    thorough(routed(70, 24, 3, F32, table="int32", images=True, padding=True, **DEEPSEEK_V4)),
    routed(9, 48, 6, F32, bias=F32, images=True, **DEEPSEEK_V4),
    *(
        edited("not_finite", routed(9, 24, 4, F32, **options), not_finite)
        for options in (
            {"renormalize": True},
            {"bias": F32},
            {"scoring": "sigmoid"},
            {"scoring": "softplus_sqrt", "renormalize": True},
            {"scoring": "none"},
            grouped(4, 1, bias=F32, renormalize=True, scale=2.5),
            grouped(3, 2, "none", bias=F32),
            grouped(3, 3, "softmax"),
        )
    ),
    edited("tied", routed(5, 100, 9, F32, scoring="none"), all_tied),
    edited("tied", routed(5, 96, 7, F32, **grouped(12, 3, "none", bias=F32)), all_tied),
    edited("tied", routed(3, 70, 20, F32, **grouped(5, 2, "none", bias=F32)), all_tied),
    routed(0, 64, 4, BF16, out=True),
    on_gpu(routed(4099, 256, 8, F32, **DEEPSEEK_V3)),
    on_gpu(routed(1, 384, 8, BF16, **KIMI_K2)),
    on_gpu(routed(2048, 128, 8, BF16, renormalize=True, out=True)),
    on_gpu(routed(64, 1024, 32, F32, scoring="sigmoid")),
    on_gpu(routed(5, 1024, 8, F32, **grouped(256, 40, bias=F32))),
    # Enough that they share warps on a GPU.
    on_gpu(routed(1203, 60, 4, BF16, bias=F32, padding=True, out=True)),
    on_gpu(routed(2051, 8, 2, BF16, renormalize=True)),
    on_gpu(routed(1100, 16, 2, F32, **grouped(4, 2, bias=F32))),
    batch_invariant(routed(5, 40, 4, BF16, padding=True)),
]

HUGE = [Huge("past_2^31", routed(8, 512, 4, BF16), filler={"logits": 2**22})]

SWEEPS = [Sweep(lambda tokens: routed(tokens, 32, 4, BF16, renormalize=True), kernels=1)]

GOOD, HASHED = routed(4, 16, 4, F32), routed(4, 16, 4, F32, table="int32")
BAD_CALLS = [
    BadCall(GOOD, {"logits": zeros(4, 2049)}, ValueError, "logits must have 1 to 2048 experts"),
    BadCall(GOOD, {"top_k": 17}, ValueError, "top_k must be from 1 to 16"),
    BadCall(GOOD, {"top_k": 2.0}, TypeError, "top_k must be a Python int"),
    BadCall(GOOD, {"scoring": "tanh"}, ValueError, "scoring must be one of"),
    BadCall(GOOD, {"bias": zeros(15)}, ValueError, "bias must have shape [16]"),
    BadCall(GOOD, {"eps": 1e-20}, ValueError, "eps goes with renormalize"),
    BadCall(GOOD, {"is_padding": zeros(4, dtype="int32")}, TypeError, "is_padding must be bool"),
    BadCall(GOOD, {"groups": 4}, ValueError, "groups and kept_groups go together"),
    BadCall(GOOD, grouped(3, 1), ValueError, "groups must divide the 16 experts"),
    BadCall(GOOD, grouped(4, 5), ValueError, "kept_groups must be from 1 to 4"),
    BadCall(GOOD, grouped(8, 1), ValueError, "top_k must be from 1 to 2"),
    BadCall(GOOD, grouped(16, 4, bias=zeros(16)), ValueError, "at least two experts each"),
    BadCall(GOOD, {"image_bias": zeros(16)}, ValueError, "first_image_id and last_image_id go together"),
    BadCall(GOOD, {"out_ids": zeros(4, 4)}, TypeError, "out_ids must be int32"),
    BadCall(HASHED, {"input_ids": None}, ValueError, "input_ids must be given"),
    BadCall(HASHED, {"top_k": 3}, ValueError, "expert_table must have shape [vocabulary, 3]"),
    BadCall(HASHED, {"bias": zeros(16)}, ValueError, "bias does not go with expert_table"),
    BadCall(HASHED, grouped(4, 2), ValueError, "groups goes with neither"),
]


def draw_route(draw):
    options = {"scoring": draw.one_of("softmax", "sigmoid", "softplus_sqrt")} | draw.flags("padding", "out")
    options |= draw.some(scale=2.5, logit_scale=0.3, bias=draw.dtype())
    options |= draw.one_of({}, {"renormalize": True}, {"renormalize": True, "eps": 0.25})
    experts = eligible = draw.size(300, least=2)
    match draw.one_of("plain", "groups", "table"):
        case "groups":
            groups, size = draw.size(12), draw.size(24, least=2)
            options |= {"groups": groups, "kept_groups": draw.size(groups)}
            experts, eligible = groups * size, options["kept_groups"] * size
        case "table":
            options |= {"table": "int32", "bias": None} | draw.flags("images")
    return routed(draw.tokens(), experts, draw.size(min(eligible, 10), least=2), draw.dtype(), **options)
