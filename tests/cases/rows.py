"""Cases of the movers of rows."""

import numpy as np

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, with_out, zeros
from .compare import rounded_once, same_bits
from .data import BF16, F16, F32, INT32_MAX, normal, poison, scattered_slots
from .sorting import I32, routed, shuffled_map, widened

FP8 = "float8_e4m3fn"


def any_bits(rng, shape, dtype):
    """Subnormals and NaNs with payloads among them, which arithmetic would change."""
    return rng.integers(0, 256, (shape[0], shape[1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


def placed(rng, tokens, top_k, offsets):
    """Distinct positions among some more rows. With `offsets`, the last quarter of those is not in use."""
    rows = tokens * top_k + 3
    positions = scattered_slots(rng, tokens * top_k, rows).reshape(tokens, top_k)
    return rows, {"positions": positions, "offsets": np.array([0, 1, rows * 3 // 4], I32) if offsets else None}


def scatter(tokens, top_k, width, dtype, *, offsets=False):
    def build(seed):
        rng = np.random.default_rng(seed)
        rows, places = placed(rng, tokens, top_k, offsets)
        return {"x": any_bits(rng, (tokens, width), dtype), "out": poison((rows, width), dtype), **places}

    return Case("scatter_rows", label((tokens, top_k, width), dtype, offsets=offsets), build, (same_bits,))


def gather(rows, count, width, dtype):
    def build(seed):
        rng = np.random.default_rng(seed)
        indices = rng.integers(0, max(rows, 1), count, I32)
        if count > 4:
            indices[rng.choice(count, 4, replace=False)] = -1, -INT32_MAX, rows, INT32_MAX
        return {"x": any_bits(rng, (rows, width), dtype), "indices": indices}

    return Case("gather_rows", label((rows, count, width), dtype), build, (same_bits,))


def unpermute(tokens, top_k, width, dtype, *, offsets=False):
    """Every row and weight that must be skipped is NaN."""

    def build(seed):
        rng = np.random.default_rng(seed)
        rows, places = placed(rng, tokens, top_k, offsets)
        positions, y = places["positions"], poison((rows, width), dtype)
        kept = (positions >= 0) & (positions < (places["offsets"][-1] if offsets else rows))
        y[positions[kept]] = normal(rng, (kept.sum(), width), dtype)
        return {"y": y, "weights": np.where(kept, rng.random(kept.shape), np.nan).astype(F32), **places}

    return Case("combine_rows", label((tokens, top_k, width), dtype, offsets=offsets), build, (rounded_once,))


def summed(tokens, top_k, width, dtype, *, ids=False, mapped=False):
    def build(seed):
        rng = np.random.default_rng(seed)
        arguments = {"y": normal(rng, (tokens, top_k, width), dtype)}
        if ids or mapped:
            arguments["ids"] = chosen = routed(rng, (tokens, top_k), 9).clip(max=INT32_MAX if mapped else 9)
            if mapped:
                arguments["expert_map"] = shuffled_map(rng, 4, 9)
                chosen = np.append(arguments["expert_map"], -1)[chosen.clip(-1, 9)]
            arguments["y"][chosen < 0] = np.nan
        return arguments

    return Case(
        "combine_rows", label("sum", (tokens, top_k, width), dtype, ids=ids, mapped=mapped), build, (rounded_once,)
    )


def nothing_in_use(arguments):
    arguments["offsets"][:] = 0


def order_matters(arguments):
    """In float32 and in order these sum to 1, as they do exactly. Backwards or in pairs, they give 0."""
    arguments["y"][:] = np.array([0, 2**30, -(2**30), 1])[:, None]


CASES = [
    thorough(scatter(5, 3, 1096, BF16, offsets=True)),
    scatter(1, 1, 1, F32),
    scatter(7, 8, 77, F16),
    scatter(6, 2, 2064, FP8),
    scatter(3, 5, 33, "int8", offsets=True),
    edited("int64", scatter(4, 2, 520, F32, offsets=True), widened("positions", "offsets")),
    scatter(0, 2, 64, BF16),
    on_gpu(scatter(333, 8, 7168, BF16)),
    on_gpu(scatter(64, 4, 2880, FP8, offsets=True)),
    thorough(with_out(gather(6, 11, 1096, BF16))),
    gather(1, 1, 1, F32),
    gather(4, 19, 8200, F32),
    gather(9, 37, 2064, "float8_e5m2"),
    gather(30, 3, 77, I32),
    edited("int64", gather(5, 8, 64, F16), widened("indices")),
    gather(0, 0, 64, BF16),
    on_gpu(gather(333, 2661, 7168, BF16)),
    on_gpu(gather(2100, 2661, 4104, F16)),
    on_gpu(gather(9000, 9001, 2001, "float8_e5m2")),
    thorough(unpermute(5, 3, 1096, BF16, offsets=True)),
    thorough(with_out(summed(6, 2, 72, F16, mapped=True))),
    unpermute(1, 1, 1, F32),
    with_out(unpermute(7, 8, 77, F16)),
    edited("int64", unpermute(4, 6, 520, F32, offsets=True), widened("positions", "offsets")),
    edited("nothing_in_use", unpermute(3, 2, 64, BF16, offsets=True), nothing_in_use),
    summed(3, 10, 136, BF16),
    summed(5, 3, 37, F32, ids=True),
    edited("order_matters", summed(2, 4, 16, F32), order_matters),
    summed(0, 2, 64, BF16),
    on_gpu(unpermute(333, 8, 7168, BF16)),
    on_gpu(summed(64, 4, 2880, BF16, mapped=True)),
]

# Rows of 2^13 elements: 2^18 of them end at element 2^31.
FAR = 2**18
HUGE = [
    Huge("past_2^31", scatter(3, 2, 8192, FP8), filler={"out": FAR}, shift={"positions": FAR}),
    Huge("past_2^31", gather(3, 6, 8192, "uint8"), filler={"x": FAR, "indices": FAR}, shift={"indices": FAR}),
    Huge("past_2^31", summed(3, 2, 8192, BF16), filler={"y": FAR // 2}),
]

SWEEPS = [
    Sweep(lambda tokens: scatter(tokens, 2, 64, BF16), kernels=1),
    Sweep(lambda tokens: gather(tokens, 2 * tokens, 64, BF16), kernels=1),
    Sweep(lambda tokens: unpermute(tokens, 2, 64, BF16), kernels=1),
]

SCATTER, GATHER = scatter(4, 2, 8, F32), gather(4, 3, 8, F32)
UNPERMUTE, SUM = unpermute(4, 2, 8, F32), summed(4, 2, 8, F32)
BAD_CALLS = [
    BadCall(SCATTER, {"positions": zeros(3, 2, dtype=I32)}, ValueError, "positions must have shape [4, top_k]"),
    BadCall(SCATTER, {"out": zeros(11, 8, dtype=F16)}, TypeError, "out must be float32"),
    BadCall(SCATTER, {"offsets": zeros(0, dtype=I32)}, ValueError, "offsets must not be empty"),
    BadCall(GATHER, {"indices": zeros(3)}, TypeError, "indices must be int32 or int64"),
    BadCall(GATHER, {"out": zeros(4, 8)}, ValueError, "out must have shape [3, 8]"),
    BadCall(UNPERMUTE, {"y": zeros(11, 8, dtype="int8")}, TypeError, "y must be float32 or bfloat16 or float16"),
    BadCall(UNPERMUTE, {"weights": zeros(4, 3)}, ValueError, "weights must have shape [4, 2]"),
    BadCall(UNPERMUTE, {"positions": None}, ValueError, "y must have shape [tokens, top_k, width]"),
    BadCall(SUM, {"offsets": zeros(3, dtype=I32)}, ValueError, "offsets needs positions"),
    BadCall(SUM, {"expert_map": zeros(3, dtype=I32)}, ValueError, "expert_map needs ids"),
]


def any_moved(draw):
    """Tokens, their routes, and a width."""
    return draw.tokens(9), draw.size(9), draw.size(2100)


def draw_scatter_rows(draw):
    return scatter(*any_moved(draw), draw.one_of(BF16, F32, FP8, "int8"), offsets=draw.flag())


def draw_gather_rows(draw):
    dtype = draw.one_of(F16, F32, FP8, "int32")
    return draw.out(gather(draw.size(30), draw.tokens(), draw.size(2100), dtype))


def draw_combine_rows(draw):
    if draw.flag():
        return draw.out(unpermute(*any_moved(draw), draw.dtype(), offsets=draw.flag()))
    return draw.out(summed(*any_moved(draw), draw.dtype(), **draw.flags("ids", "mapped")))
