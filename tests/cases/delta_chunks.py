"""Cases of the delta rule's chunked form."""

from dataclasses import replace

import numpy as np

from gemel.interop import reference
from gemel.interop.contracts import CONTRACTS

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import same_bits, within
from .data import BF16, F16, F32, INT32_MAX, is_poison, normal, poison, side_by_side

# The error in norm of a chain of products whose operands have this dtype.
ERRORS = {F32: 1e-5, BF16: 1e-2, F16: 1.25e-3}
PIECES = ("decayed_q", "w", "u", "decayed_k", "scores", "decay")
BUFFERS = ("out_q", "out_w", "out_u", "out_k", "out_scores", "out_decay")
_OF_THE_WALK = ("state", "slots", "has_state", "checkpoint_offsets", "checkpoint_slots", "checkpoints")


def close_in_norm(error):
    """Within `error` in norm, and with no element far worse than that."""

    def compare(got, want):
        written = ~is_poison(want)
        values, misses = want[written].astype(np.float64), (got.astype(np.float64) - want.astype(np.float64))[written]
        assert np.linalg.norm(misses) <= error * np.linalg.norm(values)
        within(atol=2 * error * np.abs(values).max(initial=0), rtol=0)(got, want)

    return compare


def gates(rng, kind, shape, dtype):
    """Raw gates with what activates them, or activated ones. Heads range from forgetting fast to hardly at all."""
    beta = normal(rng, shape[:2], dtype)
    if kind in ("softplus", "bounded"):
        a_log = np.linspace(*(-4, 1) if kind == "softplus" else (0.5, -1), shape[1], dtype=F32)
        raw = {"gate": normal(rng, shape, dtype), "gate_bias": normal(rng, shape[1:], F32) - 3 * (kind == "bounded")}
        return raw | {"beta": beta, "a_log": a_log, "lower_bound": -5.0 if kind == "bounded" else None}
    gate = -rng.exponential({"none": 0, "weak": 0.01, "strong": 5, "resets": 0.02}[kind], shape)
    if kind == "resets":
        gate = np.where(rng.random(shape) < 0.1, rng.choice([-150, -1e4, -np.inf], shape), gate)
    return {"gate": gate.astype(F32), "beta": rng.random(shape[:2]).astype(dtype)}


def inputs(rng, tokens, heads, sizes, dtype, kind, by_channel, alike=None):
    """Keys that are `alike` differ by that share of their length, and are written with a `beta` of 0.95."""
    (key_heads, value_heads), (key_size, value_size) = heads, sizes
    q, k = normal(rng, (2, tokens, key_heads, key_size), F32)
    arguments = gates(rng, kind, (tokens, value_heads, key_size)[: 2 + by_channel], dtype)
    if alike is not None:
        k = alike * k + normal(rng, (key_heads, key_size), F32)
        arguments["beta"][:] = 0.95
    v = normal(rng, (tokens, value_heads, value_size), dtype)
    return arguments | {"q": q.astype(dtype), "k": k.astype(dtype), "v": v, "normalize": True}


def rule(
    lengths, heads, sizes, dtype, kind, *, by_channel=False, alike=None, padding=0, state=F32, kept=None, **options
):
    """The seed rotates the `lengths`. The second sequence is new, and the fourth and fifth have no slot.

    Padding rows, and slots that are not read, hold NaN. Checkpoints are `kept` "apart" or "in_state".
    """
    count, shape = len(lengths), (heads[1], *sizes[::-1])

    def build(seed):
        rng = np.random.default_rng(seed)
        arguments = inputs(rng, sum(lengths) + padding, heads, sizes, dtype, kind, by_channel, alike)
        for name in ("q", "k", "v", "gate", "beta"):
            arguments[name][sum(lengths) :] = np.nan
        slots, spare = 1 + rng.permutation(2 * count).astype(np.int32).reshape(2, count)
        states, has_state, own = poison((2 * count + 2, *shape), state), np.arange(count) != 1, np.roll(lengths, seed)
        states[slots[has_state]] = normal(rng, (has_state.sum(), *shape), state, 0.3)
        slots[3:5] = [-1, INT32_MAX][: len(slots[3:5])]
        arguments |= {"state": states, "slots": slots, "has_state": has_state}
        arguments["query_starts"] = np.cumsum([0, *own], dtype=np.int32)
        if kept:
            # A short sequence's offset is past its end. The third's row is outside the array.
            spare[2:3] = -1
            arguments |= {"checkpoint_offsets": np.maximum(own // 64, 1).astype(np.int32) * 64}
            arguments |= {"checkpoint_slots": spare, "checkpoints": poison(states.shape, state)}
            arguments["checkpoints"] = arguments["checkpoints"] if kept == "apart" else None
        return arguments | options

    name = label(
        tuple(lengths[:5]), heads, sizes, dtype, kind, by_channel=by_channel, alike=alike is not None, kept=kept
    )
    # vLLM allows near-equal keys five times the usual error: terms that are rounded alike then cancel.
    compare = close_in_norm(ERRORS[dtype] * (1 if alike is None else 5))
    return Case("chunked_delta_rule", name, build, (compare,) * 3)


def packed(case):
    def pack(arguments):
        arguments.update(q=side_by_side(*map(arguments.get, "qkv")), k=None, v=None)

    return edited("packed", case, pack)


def even(case):
    return edited("even", case, lambda arguments: arguments.update(query_starts=None, has_state=None))


def unnormalized(case):
    def shrink(arguments):
        arguments.update(k=(arguments["k"] / 8).astype(arguments["q"].dtype), normalize=False)

    return edited("unnormalized", case, shrink)


def first_half(case, taps=0, in_parts=False):
    """A case of the whole rule, with poisoned buffers. With `taps`, a slot has one column more than they need."""

    def build(seed):
        whole, rng = case.build(seed), np.random.default_rng(seed + 1)
        arguments = {name: value for name, value in whole.items() if name not in _OF_THE_WALK}
        if taps:
            channels, slots = sum(np.prod(arguments[name].shape[1:]) for name in "qkv"), whole["slots"]
            history = poison((len(whole["state"]), taps, channels), whole["q"].dtype)
            read = slots[whole["has_state"] & (slots >= 0) & (slots < len(history))]
            history[read, :-1] = normal(rng, (len(read), taps - 1, channels), history.dtype)
            weight = normal(rng, (taps, 3, channels // 3) if in_parts else (taps, channels), F32, 0.5)
            arguments |= {"conv_weight": weight, "conv_state": history, "slots": slots, "has_state": whole["has_state"]}
        results = CONTRACTS["prepare_delta_chunks"](**arguments)
        return arguments | {name: poison(*result[:2]) for name, result in zip(BUFFERS, results, strict=False)}

    compare = (case.compare[0],) * 5 + (close_in_norm(1e-4), same_bits)
    return Case("prepare_delta_chunks", label(case.name, taps=taps), build, compare)


def second_half(case):
    """A case of the whole rule. Padding, spare chunks and the scores of later tokens hold NaN."""

    def build(seed):
        whole = case.build(seed)
        kept = {name: whole.pop(name) for name in _OF_THE_WALK if name in whole}
        pieces = dict(zip(PIECES, reference.prepare_delta_chunks(**whole), strict=False))
        starts, row = whole["query_starts"], np.arange(len(whole["q"]))
        place = (row - starts[np.searchsorted(starts, row, "right") - 1]) % 64
        pieces["scores"] = np.where(np.arange(64) > place[:, None, None], np.nan, pieces["scores"]).astype(
            whole["q"].dtype
        )
        return pieces | kept | {"query_starts": starts, "scale": whole.get("scale")}

    return replace(case, op="walk_delta_chunks", build=build)


SMALL = rule([66, 3], (1, 1), (16, 16), BF16, "bounded", by_channel=True, padding=2, kept="apart")
RAGGED = [130, 1, 64, 5, 2, 0, 63]
LONG = [1000, 64, 1, 70, 3, 0, 129, *[1] * 130, 200]
QWEN = rule(LONG, (2, 4), (128, 128), BF16, "softplus", padding=70, kept="in_state")
KIMI = rule(LONG[:7], (3, 3), (128, 128), BF16, "softplus", by_channel=True, padding=3, kept="apart")

CASES = [
    thorough(with_out(packed(rule([66, 3], (1, 2), (16, 16), BF16, "softplus", padding=2, kept="apart")))),
    rule(RAGGED, (1, 2), (24, 40), F32, "resets", by_channel=True, padding=70, kept="in_state", scale=0.3),
    unnormalized(even(rule([70], (1, 1), (32, 8), F32, "resets", beta_scale=2.0))),
    # Its last chunk is one token, which needs no level.
    rule([65], (1, 1), (16, 8), F32, "weak"),
    # Its checkpoint is due after its last token.
    rule([64], (1, 1), (16, 8), F32, "weak", kept="apart"),
    rule([130], (1, 1), (128, 64), BF16, "none", alike=0.03, state=BF16),
    rule([130], (1, 1), (32, 32), F16, "strong", by_channel=True),
    rule([0, 0], (1, 2), (16, 16), BF16, "weak"),
    thorough(first_half(rule([65, 1, 2, 3], (2, 2), (16, 24), BF16, "bounded", by_channel=True, padding=2), taps=4)),
    thorough(with_out(second_half(SMALL))),
    on_gpu(with_out(packed(QWEN))),
    on_gpu(KIMI),
    on_gpu(rule([300, 70], (2, 2), (64, 128), F16, "resets", by_channel=True, state=F16)),
    on_gpu(first_half(KIMI, taps=4, in_parts=True)),
    on_gpu(second_half(KIMI)),
]

WIDE = rule([70, 3], (1, 1), (16, 256), BF16, "weak", state=BF16)
_ROWS = ("q", "k", "v", "gate", "beta")
HUGE = [
    Huge(
        "past_2^31",
        WIDE,
        filler=dict.fromkeys(_ROWS, 2**23) | {"state": 2**19},
        shift={"query_starts": 2**23, "slots": 2**19},
    ),
    Huge(
        "past_2^31",
        first_half(WIDE),
        filler=dict.fromkeys((*_ROWS, "out_q", "out_w", "out_u", "out_scores"), 2**23),
        shift={"query_starts": 2**23},
    ),
    Huge(
        "past_2^31",
        second_half(WIDE),
        filler=dict.fromkeys(("decayed_q", "w", "u", "scores"), 2**23),
        shift={"query_starts": 2**23},
    ),
]


def sized(tokens):
    return rule([tokens], (1, 1), (16, 16), BF16, "weak")


SWEEPS = [
    Sweep(sized, kernels=2),
    Sweep(lambda tokens: first_half(sized(tokens)), kernels=1),
    Sweep(lambda tokens: second_half(sized(tokens)), kernels=1),
]

GROUPED = rule([3], (1, 2), (16, 16), BF16, "weak")
_CONVOLUTION = {
    "conv_weight": zeros(4, 64),
    "conv_state": zeros(4, 3, 64, dtype=BF16),
    "slots": zeros(1, dtype="int32"),
}
BAD_CALLS = [
    BadCall(
        SMALL, {"checkpoint_slots": None}, ValueError, "a checkpoint needs checkpoint_offsets and checkpoint_slots"
    ),
    BadCall(SMALL, {"checkpoints": zeros(2, 1, 16, 8)}, ValueError, "checkpoints must have shape [rows, 1, 16, 16]"),
    BadCall(SMALL, {"beta": zeros(71, 1, 16)}, ValueError, "beta must have shape [71, 1]"),
    BadCall(
        SMALL, {"v": zeros(71, 1, 272, dtype=BF16), "state": zeros(6, 1, 272, 16)}, ValueError, "must have 1 to 256"
    ),
    BadCall(
        first_half(SMALL), {"conv_weight": zeros(4, 48)}, ValueError, "a convolution needs conv_weight, conv_state"
    ),
    BadCall(first_half(SMALL), {"out_decay": zeros(1, 1, 16)}, ValueError, "out_decay must have shape [3, 1, 16]"),
    BadCall(first_half(GROUPED), _CONVOLUTION, ValueError, "with a convolution, q must have the 2 heads of v"),
    BadCall(second_half(SMALL), {"w": zeros(71, 1, 16)}, TypeError, "w must be bfloat16"),
    BadCall(second_half(SMALL), {"scores": zeros(71, 1, 32, dtype=BF16)}, ValueError, "scores must have shape"),
]


def any_rule(draw, most_per_key=2):
    key_heads, kind = draw.size(2), draw.one_of("softplus", "bounded", "none", "weak", "strong", "resets")
    # Shorter keys are nearly parallel, which the table tests with a bound of its own.
    heads, sizes = (key_heads, key_heads * draw.size(most_per_key)), (draw.size(40, least=8), draw.size(40))
    options = {"by_channel": draw.flag(), "padding": draw.padding(), "kept": draw.one_of(None, "apart", "in_state")}
    return rule(draw.lengths(140, 5), heads, sizes, draw.dtype(), kind, **options, **draw.some(scale=0.3))


def draw_chunked_delta_rule(draw):
    case = any_rule(draw)
    return draw.out(packed(case) if draw.flag() else case)


def draw_prepare_delta_chunks(draw):
    taps = draw.one_of(0, draw.size(4, least=2))
    return first_half(any_rule(draw, most_per_key=1 if taps else 2), taps)


def draw_walk_delta_chunks(draw):
    return draw.out(second_half(any_rule(draw)))
