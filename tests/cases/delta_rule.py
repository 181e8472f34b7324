"""Cases of the delta rule's gates and of its stepwise form."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits, summed, within
from .convolution import counted
from .data import BF16, F16, F32, INT32_MAX, normal, poison


def gates(shape, dtype, *, bias=True, **options):
    def build(seed):
        rng = np.random.default_rng(seed)
        return options | {
            "gate": normal(rng, shape, dtype, 8),
            "beta": normal(rng, shape[:2], dtype, 3),
            "a_log": normal(rng, shape[1], F32, 0.3),
            "gate_bias": normal(rng, shape[1:], F32) if bias else None,
        }

    # Relative only: a slow decay must be right to its own size. Rounding an exponent of 40 costs 4e-6.
    return Case("delta_gates", label(shape, dtype, **options), build, (within(0, 1e-5), rounded_once))


def into_beta(arguments):
    arguments["out_beta"] = poison(arguments["beta"].shape, BF16)


def steps(
    lengths, slots, sizes, dtype, *, held=F32, by_key=False, raw=True, packed=True, padding=None, accepted=None,
    taps=0, norm=None, **options,
):  # fmt: skip
    """`sizes` is key heads, value heads, key size and value size. With `padding` rows, every third sequence is fresh.

    Padding rows, and all of the states that no sequence starts from, hold NaN.
    """
    key_heads, heads, key_size, value_size = sizes
    tokens, channels = sum(lengths), 2 * key_heads * key_size + heads * value_size
    slots = np.array(slots, np.int32)
    capacity = slots.max(initial=0, where=slots < 2**16) + 2
    table = slots.reshape(len(slots), 1) if accepted is None else slots

    def build(seed):
        rng = np.random.default_rng(seed)

        def rows(*shape, dtype=dtype, values=None):
            array = poison((tokens + (padding or 0), *shape), dtype)
            array[:tokens] = (
                normal(rng, (tokens, *shape), F32) if values is None else rng.uniform(*values, (tokens, *shape))
            )
            return array

        gate_shape = (heads, key_size) if by_key else (heads,)
        state = poison((capacity, heads, value_size, key_size), held)
        history = poison((capacity, taps + table.shape[1] - 2, channels), dtype) if taps else None
        has_state = np.arange(len(slots)) % 3 != 1 if padding else np.ones(len(slots), bool)
        for own, count, resumes in zip(table, accepted or [1] * len(slots), has_state, strict=True):
            if resumes and 1 <= count <= len(own) and 0 <= own[count - 1] < capacity:
                state[own[count - 1]] = normal(rng, state.shape[1:], held)
                if taps and 0 <= own[0] < capacity:
                    history[own[0], count - 1 :][: taps - 1] = normal(rng, (taps - 1, channels), dtype)

        arguments = {"q": rows(channels), "k": None, "v": None, "state": state, "slots": slots.copy()}
        if not packed:
            keys = (-(key_size**-0.5), key_size**-0.5)
            arguments |= {
                "q": rows(key_heads, key_size),
                "k": rows(key_heads, key_size, values=keys),
                "v": rows(heads, value_size),
            }
        if raw:
            arguments |= {"gate": rows(*gate_shape), "beta": rows(heads), "a_log": normal(rng, heads, F32) - 1}
            arguments |= {"gate_bias": normal(rng, gate_shape, F32) - 1}
        else:
            arguments |= {
                "gate": rows(*gate_shape, dtype=F32, values=(-0.2, 0)),
                "beta": rows(heads, value_size, values=(0, 1)),
            }
        if taps:
            weight = normal(rng, (taps, channels), F32, 0.5)
            in_parts = by_key and (key_heads, key_size) == (heads, value_size)
            arguments |= {"conv_weight": weight.reshape(taps, 3, -1) if in_parts else weight}
            arguments |= {"conv_bias": None if by_key else normal(rng, channels, dtype), "conv_state": history}
        if norm:
            arguments |= {"norm_gate": rows(heads, value_size), "norm_weight": normal(rng, value_size, F32)}
            arguments |= {"norm_activation": norm, "norm_eps": 1e-3}
        return (
            options
            | arguments
            | {
                "normalize": packed,
                "query_starts": None if padding is None else np.cumsum([0, *lengths], dtype=np.int32),
                "has_state": has_state if padding else None,
                "accepted": None if accepted is None else np.array(accepted, np.int32),
            }
        )

    name = label((len(slots), tokens), sizes, dtype, held, by_key=by_key, drafts=bool(accepted), taps=taps, norm=norm)
    return Case("delta_step", name, build, (rounded_once if norm else summed, summed, same_bits))


def drafts(sequences, columns):
    """Lengths, slots and accepted counts of a speculating batch."""
    rng = np.random.default_rng(0)
    slots = rng.permutation(sequences * columns).reshape(sequences, columns) - 1
    return rng.integers(0, columns + 1, sequences).tolist(), slots, rng.integers(1, columns + 1, sequences).tolist()


LENGTHS, SLOTS, ACCEPTED = drafts(20, 4)
CASES = [
    thorough(edited("beta", with_out(gates((5, 3, 24), BF16, lower_bound=-5.0)), into_beta)),
    gates((70, 19), F32, beta_scale=2.0),
    gates((3, 1), F16, bias=False, sharpness=0.5, threshold=1.0),
    gates((0, 4, 8), BF16),
    on_gpu(gates((300, 96, 128), BF16)),
    # The sequences have: a column that names nothing and a token past the columns; a fresh start; no history.
    thorough(
        with_out(
            steps(
                [4, 1, 1],
                [[2, -1, 4], [1, 5, 6], [-1, 3, 7]],
                (1, 2, 8, 12),
                BF16,
                padding=1,
                accepted=[3, 2, 2],
                taps=3,
                norm="silu",
            )
        )
    ),
    steps(
        [1] * 4,
        [2, 0, 1, INT32_MAX],
        (3, 3, 16, 16),
        BF16,
        by_key=True,
        taps=4,
        norm="sigmoid",
        lower_bound=-5.0,
        first_slot=1,
    ),
    # Three value heads read the history of each key head, which is overwritten.
    counted(steps([3, 2, 0, 2], [3, 0, 1, -4], (2, 6, 5, 7), F32, by_key=True, taps=2, padding=2, beta_scale=2.0)),
    steps(
        [2, 2, 1],
        [[1, 0], [2, 3], [4, 5]],
        (1, 1, 24, 40),
        F16,
        held=BF16,
        raw=False,
        packed=False,
        padding=0,
        accepted=[2, 0, 3],
        scale=0.7,
    ),
    # So few heads that programs share one, and the norm follows on its own.
    thorough(steps([3, 2], [[2, 0, 1], [3, -1, 4]], (1, 2, 8, 40), BF16, padding=2, accepted=[2, 2], norm="silu")),
    steps([], [], (1, 1, 8, 8), BF16),
    on_gpu(steps([1] * 9, range(-1, 8), (32, 32, 128, 128), BF16, by_key=True, taps=4, norm="sigmoid")),
    on_gpu(
        steps(LENGTHS, SLOTS, (16, 32, 128, 128), BF16, held=BF16, padding=3, accepted=ACCEPTED, taps=4, norm="silu")
    ),
    on_gpu(counted(steps([1] * 12, range(-1, 11), (16, 32, 128, 128), BF16, padding=2, taps=4, norm="silu"))),
    on_gpu(steps([4], [[2, 0, 3, 1]], (16, 32, 128, 128), BF16, padding=1, accepted=[3], norm="sigmoid")),
    on_gpu(steps([1, 70], [1, 0], (16, 32, 128, 128), BF16, padding=1)),
]

PLAIN_GATES = gates((4, 8, 128), BF16)
PLAIN = steps([1, 1], [2, 1], (2, 2, 64, 64), BF16, by_key=True, taps=4)
HUGE = [
    Huge("past_2^31", PLAIN_GATES, filler={"gate": 2**21, "beta": 2**21}),
    Huge("past_2^31", PLAIN, filler={"state": 2**18, "conv_state": 2**18}, shift={"slots": 2**18}),
    Huge("many_sequences", PLAIN, filler=dict.fromkeys(("q", "gate", "beta", "slots"), 2**16), fill={"slots": -1}),
]

SWEEPS = [
    Sweep(lambda tokens: gates((tokens, 4), BF16), kernels=1),
    Sweep(lambda tokens: steps([1] * tokens, [0] + [-1] * (tokens - 1), (1, 1, 16, 64), BF16), kernels=2),
]

BAD_CALLS = [
    BadCall(PLAIN_GATES, {"sharpness": 0.0}, ValueError, "sharpness must be positive"),
    BadCall(PLAIN_GATES, {"lower_bound": 0.0}, ValueError, "lower_bound must be negative"),
    BadCall(PLAIN, {"q": zeros(2, 400)}, ValueError, "a packed q must have 2 * key_heads * 64 + 128 channels"),
    BadCall(PLAIN, {"q": zeros(2, 512)}, ValueError, "the heads of q must divide the 2 value heads, got 3"),
    BadCall(PLAIN, {"k": zeros(2, 2, 64)}, ValueError, "k and v must both be given"),
    BadCall(PLAIN, {"gate": zeros(2, 2, 32)}, ValueError, "gate must have shape [2, 2, 64]"),
    BadCall(PLAIN, {"a_log": None}, ValueError, "gate_bias and lower_bound need a_log"),
    BadCall(PLAIN, {"conv_state": None}, ValueError, "a convolution needs conv_weight, conv_state and a packed q"),
    BadCall(PLAIN, {"norm_weight": zeros(64)}, ValueError, "norm_gate and norm_weight must be given together"),
    BadCall(
        PLAIN,
        {"slots": zeros(2, 2, dtype="int32"), "accepted": zeros(2, dtype="int32")},
        ValueError,
        "conv_state must have at least 4 columns",
    ),
]


def draw_delta_gates(draw):
    shape = draw.tokens(70), draw.size(20), *draw.one_of((), (draw.size(130),))
    options = draw.one_of({}, {"lower_bound": -5.0}, {"sharpness": 0.5, "threshold": 1.0}) | draw.some(beta_scale=2.0)
    return draw.out(gates(shape, draw.dtype(), bias=draw.flag(), **options))


def draw_delta_step(draw):
    lengths, columns, key_heads = draw.lengths(4), draw.size(4), draw.size(2)
    count, sizes = len(lengths), (key_heads, key_heads * draw.size(3), draw.size(70), draw.size(70))
    options = draw.flags("by_key", "raw", "packed") | draw.some(norm=draw.one_of("silu", "sigmoid"), scale=0.7)
    if options["packed"]:
        options |= draw.some(taps=draw.size(4, least=2))
    slots = draw.random.sample(range(-1, count * columns + 1), count * columns)
    if draw.flag():
        options["accepted"] = [draw.size(columns) for _ in lengths]
        slots = [slots[number::count] for number in range(count)]
    options |= {"padding": draw.padding(), "held": draw.one_of(F32, draw.dtype())}
    return draw.out(steps(lengths, slots[:count], sizes, draw.dtype(), **options))
