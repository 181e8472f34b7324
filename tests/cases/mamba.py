"""Cases of Mamba's three ops."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, within
from .data import BF16, F16, F32, INT32_MAX, is_poison, normal, poison, side_by_side

# Slots that name no state.
DEAD = (-1, INT32_MAX)
ULP = {F32: 2.0**-23, BF16: 2.0**-7, F16: 2.0**-10}


def by_tokens(length):
    """One rounding. Besides, a GPU's exponential is off by up to 2**-22, which compounds over a sequence's length."""

    def compare(got, want):
        largest = np.abs(want[~is_poison(want)].astype(np.float32)).max(initial=0)
        within(atol=(length + 8) * 2.0**-22 * largest, rtol=ULP[want.dtype.name])(got, want)

    return compare


def in_chunks(dtype):
    """Each operand of a product is rounded to `dtype`, and what that loses counts against the largest results."""
    unit = {F32: 1e-5, BF16: 2.0**-8, F16: 2.0**-11}

    def compare(got, want):
        values = want[~is_poison(want)].astype(np.float32)
        rounding = max(unit[dtype], unit[want.dtype.name])
        within(atol=rounding * np.abs(values).max(initial=0), rtol=2 * rounding)(got, want)
        # That bound is for the worst element. Together they are much closer.
        errors = got[~is_poison(want)].astype(np.float32) - values
        assert np.linalg.norm(errors) <= rounding * np.linalg.norm(values)

    return compare


def mamba(
    op, lengths, channels, state_size, groups, dtype, *, state_dtype=F32, by_head=False, ragged=True, dead=0, columns=0,
    packed=False, gated=False, bare=False, limits=None, moved=False, every=0, random=False, ungated=False, rate=1.0,
):  # fmt: skip
    """Sequences in a new order for each seed. All that must not be read holds NaN: padding, and slots with no state.

    `dead` sequences have no slot. `columns` asks for speculation, `moved` for destinations, and `every` for a
    checkpoint after that many rows. A token's log decay is up to about `rate`, and a thousandth of that in some heads.
    """
    count, padding = len(lengths), 3 * bool(ragged and lengths)
    tokens, places = sum(lengths) + padding, count * max(columns, 1)
    ends = np.arange(0, tokens + every, every) if every else ()
    capacity = places * (1 + moved) + len(ends) + 2
    shared = channels[:1] if by_head else channels

    def build(seed):
        rng = np.random.default_rng(seed)
        order = rng.permutation(count)
        starts = np.cumsum([0, *np.array(lengths, int)[order]]).astype(np.int32)
        # The first and last slots stay free: they are where a clamped or wrapped index would land.
        free = (1 + rng.permutation(capacity - 2)).astype(np.int32)
        slots = free[:places].reshape(count, max(columns, 1))
        accepted = rng.integers(max(columns, 1), size=count).astype(np.int32) + 1
        has_state = (order % 3 != 1) | (not ragged)
        state = poison((capacity, *channels, state_size), state_dtype)
        sources = slots[np.arange(count), accepted - 1][has_state]
        state[sources] = normal(rng, (len(sources), *channels, state_size), state_dtype)
        if columns:
            slots[order == 0, accepted[order == 0] % columns] = -1
        is_read = np.arange(tokens) < starts[-1]
        for i in range(dead):
            [n] = np.flatnonzero(order == count - 1 - i)
            slots[n], is_read[starts[n] : starts[n + 1]] = DEAD[i], False

        def rows(*shape, scale=1.0):
            array = normal(rng, (tokens, *shape), dtype, scale)
            array[~is_read] = np.nan
            return array

        x, b, c = rows(*channels), rows(groups, state_size), rows(groups, state_size, scale=state_size**-0.5)
        if packed:
            x, b, c = side_by_side(x, b, c), None, None
        a = -rate * rng.uniform(0.2, 1, shared if by_head else (*channels, state_size)).astype(F32)
        a[::2] /= 1000
        arguments = {
            "x": x,
            "dt": np.abs(rows(*shared, scale=0.3)) if bare else rows(*shared),
            "a": a,
            "b": b,
            "c": c,
            "state": state,
            "slots": slots if columns else slots[:, 0],
        }
        if ragged:
            arguments |= {"query_starts": starts, "has_state": has_state}
        if not bare:
            arguments |= {"skip": normal(rng, channels if gated else shared, F32), "softplus": True}
            arguments |= {"dt_bias": normal(rng, shared, F32) - 2}
        if gated:
            arguments["gate"] = rows(*channels)
        if limits:
            arguments["dt_min"], arguments["dt_max"] = limits
        if columns:
            arguments["accepted"] = accepted
        if moved:
            arguments["destinations"] = free[places : 2 * places].reshape(arguments["slots"].shape)
            arguments["destinations"][order == 1] = capacity
        if every:
            kept = free[-len(ends) :]
            kept[1] = -1
            arguments |= {"checkpoint_ends": ends.astype(np.int32), "checkpoint_slots": kept}
        if random:
            arguments["rounding_key"] = rng.integers(-INT32_MAX, INT32_MAX, 1).astype(np.int32)
        if ungated:
            arguments["out_ungated"] = poison((tokens, *channels), dtype)
        return arguments

    name = label(
        f"{count}x{max(lengths, default=0)}", (*channels, state_size), dtype, f"{state_dtype}_state", by_head=by_head,
        even=not ragged, columns=columns, packed=packed, gated=gated, bare=bare, moved=moved, every=every,
        random=random, rate=rate != 1 and rate,
    )  # fmt: skip
    if op == "chunked_scan":
        return Case(op, name, build, (in_chunks(dtype),) * 2)
    close = by_tokens(max(lengths, default=0))
    compare = (close, rounded_once if random else close, close)
    return Case(op, name, build, compare if op == "selective_scan" else compare[:2])


def scan(*sizes, **options):
    return mamba("selective_scan", *sizes, **options)


def step(*sizes, **options):
    return mamba("selective_step", *sizes, **options)


def chunks(*sizes, **options):
    return mamba("chunked_scan", *sizes, by_head=True, **options)


def tiny_updates(arguments):
    """Results from float16's subnormals up to its first few binades."""
    for name in ("x", "state"):
        is_set = ~is_poison(arguments[name])
        arguments[name][is_set] *= 2.0**-13


def wide_out(arguments):
    arguments["out"] = poison(arguments["x"].shape, F32)


EVERYTHING = {"gated": True, "moved": True, "dead": 1}
MAMBA_2 = ((128, 64), 128, 8, BF16)

CASES = [
    thorough(with_out(scan([5, 2, 0, 2], (24,), 16, 2, BF16, every=3, ungated=True, **EVERYTHING))),
    scan([7, 7], (300,), 12, 1, F32, ragged=False, bare=True, state_dtype=BF16),
    scan([3, 6], (2, 5), 8, 1, F16, by_head=True, packed=True, limits=(0.1, 0.2)),
    scan([], (8,), 16, 1, F32),
    thorough(with_out(step([3, 1, 2], (2, 8), 16, 1, BF16, by_head=True, packed=True, columns=2, dead=1))),
    step([1, 1, 0, 1, 1], (6, 40), 128, 3, BF16, by_head=True, dead=2),
    edited("wide_out", step([1, 1, 1], (20,), 5, 1, BF16, ragged=False, gated=True, moved=True), wide_out),
    step([2, 3, 1], (2, 3), 4, 2, F32, columns=3, **EVERYTHING),
    edited("tiny", step([1, 2], (2, 16), 32, 1, F32, by_head=True, state_dtype=F16, random=True), tiny_updates),
    step([2, 1], (2, 8), 16, 1, F16, by_head=True),
    step([], (2, 8), 16, 1, F32, by_head=True),
    thorough(with_out(chunks([70, 3, 0, 2], (2, 16), 16, 1, BF16, every=50, **EVERYTHING))),
    chunks([5, 11, 150], (4, 5), 24, 2, F32, packed=True, limits=(0.05, 0.3)),
    chunks([65, 65], (2, 72), 8, 2, F16, ragged=False, bare=True, state_dtype=F16, rate=100),
    chunks([], (2, 16), 16, 1, BF16),
    on_gpu(scan([700, 1, 0, 130, 5], (1536,), 16, 1, BF16, every=256, ungated=True, **EVERYTHING)),
    on_gpu(step([1] * 9, (8192,), 16, 1, BF16, gated=True, dead=2)),
    on_gpu(step([1] * 5, *MAMBA_2, by_head=True, packed=True, dead=1)),
    on_gpu(step([4, 1, 3], *MAMBA_2, by_head=True, columns=4, state_dtype=F16, random=True)),
    on_gpu(chunks([333, 1, 0, 64, 20], (16, 64), 128, 2, BF16, packed=True, dead=1)),
    on_gpu(chunks([400, 129, 7], (4, 128), 64, 2, F16, every=192, state_dtype=F16, **EVERYTHING)),
    on_gpu(chunks([200, 65], (2, 64), 256, 1, BF16, rate=100)),
]

SCAN = scan([5, 3], (1024,), 16, 1, BF16, ungated=True)
STEP = step([1, 1], (4, 32), 128, 2, BF16, by_head=True, ragged=False)
CHUNKS = chunks([70, 3], (2, 64), 128, 1, BF16)


def far(case, slots, tokens, *by_token):
    """Behind that many slots, and that many tokens of a sequence that has none."""
    filler = {"state": slots, "slots": 1, "query_starts": 1, "has_state": 1} | dict.fromkeys(by_token, tokens)
    return Huge("past_2^31", case, filler, fill={"slots": -1}, shift={"slots": slots, "query_starts": tokens})


TERMS = ("x", "dt", "b", "c")
MANY = {"state": 2**17} | dict.fromkeys(("slots", *TERMS), 70000)
HUGE = [
    far(SCAN, 2**17, 2**21, *TERMS, "out_ungated"),
    Huge("past_2^31", STEP, MANY, fill={"slots": -1}, shift={"slots": 2**17}),
    far(CHUNKS, 2**17, 2**24, *TERMS),
]

SWEEPS = [
    Sweep(lambda tokens: scan([tokens, 1], (16,), 16, 1, BF16, every=16), kernels=1),
    Sweep(lambda tokens: step([1] * tokens, (2, 16), 16, 1, BF16, by_head=True), kernels=1),
    Sweep(lambda tokens: chunks([tokens, 1], (2, 16), 16, 1, BF16), kernels=1),
]

INDICES = zeros(2, dtype="int32")
BAD_CALLS = [
    BadCall(SCAN, {"state": zeros(4, 1024)}, ValueError, "state must have shape [slots, channels, state_size] or"),
    BadCall(SCAN, {"a": zeros(1024)}, ValueError, "a must have shape [1024, 16]"),
    BadCall(SCAN, {"b": zeros(11, 3, 16), "c": zeros(11, 3, 16)}, ValueError, "must divide the 1024 channels, got 3"),
    BadCall(SCAN, {"c": None}, ValueError, "b and c must both be given"),
    BadCall(SCAN, {"b": None, "c": None}, ValueError, "x must have 1024 columns, and 32 more for each group"),
    BadCall(SCAN, {"checkpoint_ends": INDICES}, ValueError, "checkpoint_ends and checkpoint_slots must be given"),
    BadCall(SCAN, {"dt_min": 1.0, "dt_max": 0.5}, ValueError, "dt_max must be finite and at least 1.0"),
    BadCall(STEP, {"rounding_key": INDICES[:1]}, TypeError, "state must be float16 to be rounded at random"),
    BadCall(STEP, {"accepted": INDICES}, ValueError, "slots must have shape [sequences, columns]"),
    BadCall(STEP, {"destinations": INDICES[:1]}, ValueError, "destinations must have shape [2]"),
    BadCall(STEP, {"dt_bias": zeros(4, 32)}, ValueError, "dt_bias must have shape [4]"),
    BadCall(CHUNKS, {"a": zeros(2, 64, 128)}, ValueError, "a must have shape [2]"),
    BadCall(CHUNKS, {"b": zeros(76, 1, 128)}, TypeError, "b must be bfloat16"),
    BadCall(CHUNKS, {"state": zeros(4, 2, 64, 512)}, ValueError, "state must have a state_size of at most 256"),
]


def any_mamba(draw, builder, most, has_heads, least=1, **options):
    lengths, groups = [] if draw.empty else draw.lengths(most), draw.size(3)
    channels = (groups * draw.size(2), draw.size(40, least=least)) if has_heads else (groups * draw.size(100),)
    options |= draw.flags("packed", "gated", "bare", "moved") | draw.some(limits=(0.05, 0.3), state_dtype=draw.dtype())
    options["dead"] = draw.between(0, min(len(lengths) // 2, 2))
    return draw.out(builder(lengths, channels, draw.size(40), groups, draw.dtype(), **options))


def any_checkpoints(draw, least):
    return {} if draw.empty else draw.some(every=draw.size(4 * least, least=least))


def draw_selective_scan(draw):
    heads = draw.flag()
    return any_mamba(
        draw, scan, 12, heads, by_head=heads and draw.flag(), ungated=draw.flag(), **any_checkpoints(draw, 2)
    )


def draw_selective_step(draw):
    heads = draw.flag()
    return any_mamba(draw, step, 3, heads, by_head=heads and draw.flag(), columns=draw.one_of(0, 2, 3))


def draw_chunked_scan(draw):
    # Its bound in norm is on an average, which needs some channels to hold.
    return any_mamba(draw, chunks, 140, True, least=8, **any_checkpoints(draw, 20))
