"""Cases of the activations."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once
from .data import BF16, F16, F32, INT32_MAX, normal


def gated(rows, width, dtype, **options):
    def build(seed):
        return {"x": normal(np.random.default_rng(seed), (*rows, 2 * width), dtype, scale=2), **options}

    return Case("gated_activation", label((*rows, width), dtype, **options), build, (rounded_once,))


def plain(rows, width, dtype, **options):
    def build(seed):
        return {"x": normal(np.random.default_rng(seed), (*rows, width), dtype, scale=2), **options}

    return Case("activate", label((*rows, width), dtype, **options), build, (rounded_once,))


def counted(case, counts, dtype="int32"):
    """Rows past the counts are NaN on the way in, and must stay poison on the way out."""

    def add_counts(arguments):
        x = arguments["x"]
        arguments["counts"] = np.array(counts, dtype)
        for rows, count in zip(x.reshape(len(counts), *x.shape[-2:]), counts, strict=True):
            rows[max(count, 0) :] = np.nan

    return with_out(edited(label("counts", tuple(counts[:5])), case, add_counts))


def extremes(arguments):
    """Gates whose exponential overflows either way, a product that overflows float16, and a NaN on each side."""
    gate, up = np.split(arguments["x"][0], 2)
    gate[:7] = -60000, -200, -89, 0, 89, 60000, np.nan
    up[5] = 4
    up[7:10] = np.nan, 300, -300


def whole_range(arguments):
    """Every stretch of a fitted curve: tiny values of both signs, and even steps out to where it is flat."""
    x = arguments["x"]
    tiny = np.geomspace(1e-6, 1, x.shape[1])
    x[:] = tiny, -tiny, np.linspace(-6, 6, x.shape[1]), np.linspace(-50, 50, x.shape[1])


def on_the_limit(arguments):
    arguments["x"][:, ::2] = arguments["limit"]


def in_place(arguments):
    arguments["out"] = arguments["x"]


GPT_OSS = {"gate": "interleaved", "limit": 7.0, "alpha": 1.702, "beta": 1.0}
KIMI = {"activation": "situ", "alpha": 4.0, "limit": 25.0}
FORMULAS = [
    {"limit": 1.5, "alpha": 0.7, "beta": -0.5},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "relu2"},
    {"activation": "fatrelu", "limit": 0.3},
    {"activation": "swiglustep", "limit": 1.5},
    KIMI,
]

CASES = [
    thorough(gated((5,), 769, BF16)),
    with_out(gated((3,), 1, F32)),
    gated((), 8, F16),
    with_out(gated((67,), 77, F16, gate="second")),
    with_out(gated((2,), 5125, F32)),
    gated((3, 2, 5), 128, BF16),
    edited("extremes", gated((2,), 16, F16), extremes),
    edited("extremes", gated((2,), 16, F32), extremes),
    *(edited("extremes", gated((3,), 1000, F32, **options), extremes) for options in FORMULAS),
    edited("on_the_limit", gated((2,), 8, BF16, activation="fatrelu", limit=0.5), on_the_limit),
    gated((4,), 1000, F16, activation="gelu"),
    gated((4,), 1000, F16, **KIMI),
    gated((2,), 24, BF16, activation="situ"),
    gated((2,), 24, F32, activation="situ", alpha=1e-7, limit=1e7),
    gated((2,), 24, BF16, limit=0.0, beta=1.0),
    with_out(gated((3,), 2880, BF16, **GPT_OSS)),
    with_out(gated((2, 9), 37, F32, **GPT_OSS)),
    thorough(counted(gated((5, 19), 72, BF16, **GPT_OSS), (7, 0, INT32_MAX, -3, 19))),
    counted(gated((70, 5), 1100, F16, **KIMI), (5, 1, 0, 3, 4) * 14),
    counted(gated((37,), 1030, F32), (21,), "int64"),
    counted(gated((2, 0), 8, F32), (0, 1)),
    gated((0,), 128, BF16),
    *(on_gpu(edited("extremes", gated((1401,), 3000, BF16, **options), extremes)) for options in FORMULAS),
    on_gpu(gated((1,), 12288, BF16)),
    on_gpu(gated((100,), 14336, BF16)),
    on_gpu(gated((64,), 14336, BF16, activation="gelu")),
    on_gpu(counted(gated((8, 600), 2048, BF16, **KIMI), (600, 0, 1, 599, 64, 300, 17, 265))),
    thorough(plain((3,), 2100, BF16, activation="gelu_tanh")),
    edited("in_place", plain((2, 3, 5), 7, F16, alpha=1.702), in_place),
    *(
        edited("whole_range", plain((4,), 2048, dtype, activation=activation), whole_range)
        for activation in ("gelu", "situ")
        for dtype in (F32, F16)
    ),
    counted(plain((3, 6), 40, BF16, activation="relu2"), (2, 6, 0)),
    plain((0,), 128, BF16),
    on_gpu(plain((100,), 16384, BF16, activation="gelu_tanh")),
]

HUGE = [
    Huge("past_2^31", gated((8,), 8192, BF16), filler={"x": 2**17}),
    Huge("past_2^31", plain((8,), 16384, BF16, activation="relu2"), filler={"x": 2**17}),
]

SWEEPS = [
    Sweep(lambda tokens: gated((tokens,), 1536, BF16), kernels=4),
    Sweep(lambda tokens: plain((tokens,), 1536, BF16), kernels=4),
]

GOOD, PLAIN = gated((4,), 8, F32), plain((4,), 8, F32)
BAD_CALLS = [
    BadCall(GOOD, {"x": zeros(4, 7)}, ValueError, "an even width"),
    BadCall(GOOD, {"activation": "relu6"}, ValueError, "activation must be one of"),
    BadCall(GOOD, {"gate": None}, ValueError, "gate must be one of"),
    BadCall(GOOD, {"out": zeros(4, 16)}, ValueError, "out must have shape [4, 8]"),
    BadCall(GOOD, {"activation": "gelu", "limit": 7.0}, ValueError, "gelu takes no limit"),
    BadCall(GOOD, {"activation": "situ", "beta": 1.0}, ValueError, "situ takes no beta"),
    BadCall(GOOD, {"activation": "situ", "alpha": 0.0}, ValueError, "must be positive"),
    BadCall(GOOD, {"activation": "fatrelu"}, ValueError, "fatrelu needs a limit"),
    BadCall(GOOD, {"limit": -1.0}, ValueError, "limit must not be negative"),
    BadCall(GOOD, {"counts": zeros(4, dtype="int32")}, ValueError, "counts must have shape [1]"),
    BadCall(GOOD, {"x": zeros(16), "counts": zeros(1, dtype="int32")}, ValueError, "2 or 3 axes to go with counts"),
    BadCall(PLAIN, {"activation": "situ", "limit": 25.0}, ValueError, "situ takes no limit without a gate"),
    BadCall(PLAIN, {"x": zeros(1, 1, 1, 1, 8)}, ValueError, "x must have 1 to 4 axes"),
]


def any_formula(draw):
    """The options of a gated activation."""
    own = draw.one_of({}, *FORMULAS)
    return own | {"gate": draw.one_of("first", "second", "interleaved")}


def any_activation(draw, builder, options):
    rows, width, dtype = draw.rows(2), draw.size(2100), draw.dtype()
    if draw.flag():
        return draw.out(builder(rows, width, dtype, **options))
    counts = [draw.between(-1, rows[0] + 1) for _ in range(rows[1] if rows[1:] else 1)]
    return counted(builder(rows[::-1], width, dtype, **options), counts)


def draw_gated_activation(draw):
    return any_activation(draw, gated, any_formula(draw))


def draw_activate(draw):
    names = ({"activation": name} for name in ("gelu", "gelu_tanh", "relu2", "situ"))
    limited = ({"activation": name, "limit": 1.5} for name in ("silu", "fatrelu", "swiglustep"))
    return any_activation(draw, plain, draw.one_of({"alpha": 1.702}, *names, *limited))
