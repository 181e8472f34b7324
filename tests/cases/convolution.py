"""Cases of the causal convolution."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, normal, poison, scattered_slots


def conv(lengths, channels, dtype, taps=4, *, held=None, padding=None, columns=0, activation="silu", bias=True):
    """With `padding` rows, the batch is ragged and every other sequence is fresh. With `columns`, it speculates.

    Padding rows, and all of the state but the histories, hold NaN.
    """
    count, tokens, history = len(lengths), sum(lengths), taps - 1

    def build(seed):
        rng = np.random.default_rng(seed)
        x, state = (
            poison((tokens + (padding or 0), channels), dtype),
            poison((count + 3, columns or taps, channels), held or dtype),
        )
        x[:tokens], slots = normal(rng, (tokens, channels), dtype), scattered_slots(rng, count, len(state))
        has_state = np.arange(count) % 2 == 0 if padding else np.ones(count, bool)
        # From 0 to one more than a slot can serve.
        accepted = (1 + np.arange(count, dtype=np.int32)) % (columns - history + 3) if columns else None
        for number, slot in enumerate(slots):
            if 0 <= slot < len(state) and has_state[number]:
                first = max(accepted[number] - 1, 0) if columns else 0
                state[slot, first : first + history] = normal(rng, state[slot, first : first + history].shape, F32)
        return {
            "x": x,
            "weight": normal(rng, (taps, channels), dtype if bias else F32, 0.5),
            "state": state,
            "slots": slots,
            "bias": normal(rng, channels, dtype) if bias else None,
            "activation": activation,
            "query_starts": None if padding is None else np.cumsum([0, *lengths], dtype=np.int32),
            "has_state": has_state if padding else None,
            "accepted": accepted,
        }

    name = label((count, tokens, channels), dtype, f"{taps}_taps", held=held, padding=padding, columns=columns)
    return Case("causal_conv", name, build, (rounded_once, same_bits))


def with_slots(*slots):
    """Put the sequences' histories in these slots."""

    def edit(arguments):
        state, rng = arguments["state"], np.random.default_rng(0)
        state[:], arguments["slots"] = poison(state.shape, state.dtype), np.array(slots, np.int32)
        for slot, has_state in zip(slots, arguments["has_state"], strict=True):
            if has_state and 0 <= slot < len(state):
                state[slot, :-1] = normal(rng, state[slot, :-1].shape, F32)

    return edit


def counted(case):
    """With `has_state` as an engine has it, a count of earlier tokens. The low bytes of these are 0."""

    def edit(arguments):
        arguments["has_state"] = arguments["has_state"] * np.int32(2**16)

    return edited("counts", case, edit)


CASES = [
    thorough(with_out(edited("slots", conv([2, 0, 37, 1, 2], 24, BF16, padding=2), with_slots(3, 1, 0, 7, -1)))),
    # Pieces that start at a multiple of their length, and just before and after one.
    counted(edited("slots", conv([32, 65, 34, 33], 5, F32, 8, held=F16, padding=35), with_slots(4, 2, 7, 1))),
    conv([1] * 7, 600, F16, 2, activation=None, bias=False),
    conv([3, 1, 5, 0, 2, 3, 3, 4, 1, 2, 3, 6], 16, BF16, padding=0, columns=5),
    # Every sequence has a slot, and the third accepted all the drafts that one holds.
    conv([3, 2, 3, 1], 8, F32, padding=0, columns=5),
    conv([40] * 2, 8, F32, 3),
    conv([], 8, BF16),
    on_gpu(conv([700, 1, 0, 3, 2000, 129, 64, 1, 31, 500, 2, 90], 10240 + 64, BF16, padding=70)),
    on_gpu(conv([1] * 256, 8192, BF16, padding=0)),
]

PLAIN = conv([1, 1], 1024, BF16)
HUGE = [
    Huge("past_2^31", PLAIN, filler={"state": 2**19}, shift={"slots": 2**19}),
    Huge("many_rows", PLAIN, filler={"x": 2**21, "slots": 2**21}, fill={"slots": -1}),
]

SWEEPS = [Sweep(lambda tokens: conv([tokens // 2, tokens - tokens // 2], 16, BF16, padding=0), kernels=2)]

BAD_CALLS = [
    BadCall(PLAIN, {"weight": zeros(9, 1024)}, ValueError, "weight must have 2 to 8 taps"),
    BadCall(PLAIN, {"state": zeros(5, 2, 1024)}, ValueError, "state must have at least 3 columns"),
    BadCall(PLAIN, {"state": zeros(5, 1024, 3)}, ValueError, "state must have shape [slots, columns, 1024]"),
    BadCall(PLAIN, {"x": zeros(3, 1024)}, ValueError, "the 3 tokens must split evenly"),
    BadCall(PLAIN, {"activation": "gelu"}, ValueError, "activation must be one of silu"),
]


def draw_causal_conv(draw):
    taps = draw.size(8, least=2)
    options = {"held": draw.dtype(), "activation": draw.maybe("silu"), "bias": draw.flag(), "padding": draw.padding()}
    options |= draw.some(columns=taps + draw.between(0, 3))
    lengths = draw.lengths(5 if "columns" in options else 70, sequences=7)
    return draw.out(conv(lengths, draw.size(600), draw.dtype(), taps, **options))
