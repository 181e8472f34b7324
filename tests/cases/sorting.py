"""Cases of the sorts of routes."""

from dataclasses import replace

import numpy as np

from gemel.interop.contracts.sorting import most_blocks

from .case import BadCall, Case, Huge, Sweep, edited, label, on_gpu, thorough, zeros
from .compare import same_bits
from .data import INT32_MAX

I32 = "int32"


def stale(*shape):
    """A buffer of a value that no op writes. Poison is -1, which would pass for padding."""
    return np.full(shape, -77, I32)


def routed(rng, shape, experts):
    """Ids that crowd some experts and miss others. From twelve routes up, four are out of range."""
    ids = rng.permutation(experts)[(rng.random(shape) ** 2 * experts).astype(int)].astype(I32)
    if ids.size >= 12:
        ids.flat[rng.choice(ids.size, 4, replace=False)] = -1, -INT32_MAX, experts, INT32_MAX
    return ids


def shuffled_map(rng, experts, all_experts):
    """Scatters this device's experts among the ids. One id goes to an expert past the last."""
    return rng.permutation([*range(experts + 1), *[-1] * (all_experts - experts - 1)]).astype(I32)


def routing(seed, shape, experts, all_experts):
    rng = np.random.default_rng(seed)
    expert_map = shuffled_map(rng, experts, all_experts) if all_experts else None
    return {"ids": routed(rng, shape, all_experts or experts), "experts": experts, "expert_map": expert_map}


def sort(shape, experts, *, all_experts=0, buffers=False, **options):
    def build(seed):
        routes = shape[0] * shape[1]
        given = {"out": stale(routes), "out_positions": stale(*shape), "out_offsets": stale(experts + 1)}
        given["out_sorted_experts"] = stale(routes)
        return routing(seed, shape, experts, all_experts) | options | (given if buffers else {})

    name = label(shape, experts, of=all_experts, buffers=buffers, **options)
    return Case("sort_routes", name, build, (same_bits,) * (3 + buffers))


def block_buffers(blocks, block_size, spare, *rows):
    """Longer than needed by `spare` slots and blocks."""
    out, block_experts = stale(*rows, blocks * block_size + spare[0]), stale(*rows, blocks + spare[1])
    return {"out": out, "out_block_experts": block_experts, "out_used": stale(*rows or (1,))}


def align(shape, experts, block_size, *, all_experts=0, spare=None):
    def build(seed):
        arguments = routing(seed, shape, experts, all_experts) | {"block_size": block_size}
        if spare:
            blocks = most_blocks(shape[0] * shape[1], experts, block_size)
            arguments |= block_buffers(blocks, block_size, spare) | {"out_kept": stale(*shape)}
        return arguments

    name = label(shape, experts, block_size, *[spare] * bool(spare), of=all_experts)
    return Case("align_routes", name, build, (same_bits,) * (3 + bool(spare)))


def with_adapters(case):
    """Five adapters: 0 and 3 are active, 1 is disabled, 2 is not listed, and 4 is active with no token."""

    def add(arguments):
        ids, block_size = arguments["ids"], arguments["block_size"]
        arguments["token_adapters"] = np.random.default_rng(int(ids[0, 0]) % 97).integers(-1, 4, len(ids), I32)
        arguments["adapters"] = np.array([3, -1, 1, 0, 5, 4, 3], I32)
        arguments["enabled"] = np.array([1, 0, 1, 2, 1, 1], I32)
        arguments |= block_buffers(most_blocks(ids.size, arguments["experts"], block_size), block_size, (3, 1), 5)

    return edited("adapters", case, add)


def batches(experts, capacity, block_size, spare=None):
    def build(seed):
        rng = np.random.default_rng(seed)
        counts = rng.integers(0, capacity + 1, experts, I32)
        if experts > 4:
            counts[rng.choice(experts, 4, replace=False)] = 0, capacity, -3, INT32_MAX
        buffers = block_buffers(experts * -(-capacity // block_size), block_size, spare) if spare else {}
        return {"counts": counts, "capacity": capacity, "block_size": block_size, **buffers}

    return Case("align_batches", label(experts, capacity, block_size, spare=bool(spare)), build, (same_bits,) * 3)


def describe(experts, *, buffers=False, **options):
    def build(seed):
        counts = np.random.default_rng(seed).choice([0, 1, 127, 128, 129, 700], experts).astype(I32)
        groups = counts if "capacity" in options else np.cumsum([5, *counts], dtype=I32)
        given = {"out": stale(experts, 3), "out_down": stale(experts, 3), "out_starts": stale(len(groups))}
        return {"groups": groups, "hidden": 2880, "inner": 768, **options, **(given if buffers else {})}

    return Case("describe_groups", label(experts, buffers=buffers, **options), build, (same_bits,) * 3)


def one_expert(arguments):
    arguments["ids"][:] = arguments["experts"] - 1


def all_dropped(arguments):
    arguments["ids"][:] = -1


def every_block(arguments):
    """One route more than whole blocks for each expert, which fills every block there is."""
    arguments["ids"].flat = np.arange(arguments["ids"].size) % arguments["experts"]


def widened(*names):
    def widen(arguments):
        arguments.update({name: arguments[name].astype(np.int64) for name in names})

    return widen


CASES = [
    thorough(sort((45, 3), 5, all_experts=12, buffers=True, dropped_last=True, fill=None)),
    thorough(sort((173, 6), 7)),
    sort((1, 1), 1),
    sort((23, 3), 128, buffers=True, as_tokens=True),
    sort((128, 8), 1024, dropped_last=True, fill=1024),
    sort((701, 7), 130, all_experts=300, buffers=True, dropped_last=True),
    edited("one_expert", sort((300, 4), 32), one_expert),
    edited("all_dropped", sort((9, 2), 6), all_dropped),
    edited("int64", sort((9, 2), 3, all_experts=6), widened("ids", "expert_map")),
    on_gpu(sort((64, 8), 256, dropped_last=True)),
    on_gpu(sort((8192, 8), 256, buffers=True, as_tokens=True)),
    on_gpu(sort((3000, 8), 1000, all_experts=1024, dropped_last=True)),
    thorough(align((45, 3), 5, 8, all_experts=12, spare=(5, 9))),
    thorough(with_adapters(align((13, 2), 3, 4))),
    align((1, 1), 1, 1),
    align((1, 8), 32, 16),
    align((64, 8), 256, 16, spare=(1500, 0)),
    align((128, 8), 1024, 3),
    align((205, 5), 60, 48, all_experts=61),
    align((1111, 4), 8, 128, spare=(127, 1)),
    with_adapters(align((300, 4), 6, 16, all_experts=9)),
    edited("one_expert", align((300, 4), 128, 8), one_expert),
    edited("all_dropped", align((9, 2), 6, 8), all_dropped),
    edited("every_block", align((17, 6), 6, 16), every_block),
    edited("int64", align((9, 2), 3, 8, all_experts=6), widened("ids", "expert_map")),
    on_gpu(align((1, 8), 256, 64, spare=(15624, 245))),
    on_gpu(align((8192, 8), 256, 64)),
    on_gpu(align((40001, 6), 96, 128, all_experts=384)),
    thorough(batches(6, 10, 4, spare=(3, 2))),
    batches(1, 1, 1),
    batches(3, 0, 8, spare=(8, 1)),
    batches(128, 100, 48),
    batches(1024, 3, 2),
    edited("int64", batches(5, 33, 16), widened("counts")),
    on_gpu(batches(32, 4096, 128)),
    thorough(describe(7, buffers=True)),
    describe(1, transposed=True),
    describe(1024, gated=False),
    describe(3, capacity=0),
    describe(130, buffers=True, transposed=True, capacity=700),
    edited("int64", describe(128), widened("groups")),
]


def moved_by(case, *shifts):
    """The case behind filler that adds a shift to each result. -1 stays, and so does an offset's leading 0."""

    def shifted(shift, first=0):
        return lambda got, want: same_bits(got[first:], np.where(want < 0, want, want + np.int32(shift))[first:])

    return replace(case, compare=tuple(shifted(*np.atleast_1d(shift)) for shift in shifts))


# Filler goes to expert 0, in whole blocks. So many routes are past what float32 can count.
MANY = 2**24 + 4
HUGE = [
    Huge("many_routes", moved_by(sort((5, 2), 3), MANY, MANY, (MANY, 1)), filler={"ids": MANY // 2}),
    Huge("many_routes", moved_by(align((5, 2), 3, 4), MANY, 0, MANY), filler={"ids": MANY // 2}),
    Huge(
        "many_rows",
        moved_by(batches(3, 2**15, 16), 1021 * 2**15, 1021, 1021 * 2**15),
        filler={"counts": 1021},
        fill={"counts": 2**15},
    ),
    Huge("most_experts", moved_by(describe(3, capacity=2**20), 0, 0, 1021 * 2**20), filler={"groups": 1021}),
]

SWEEPS = [
    Sweep(lambda tokens: sort((tokens, 8), 32), kernels=5),
    Sweep(lambda tokens: align((tokens, 8), 32, 16), kernels=5),
    Sweep(lambda capacity: batches(8, capacity, 16), kernels=1),
    Sweep(lambda capacity: describe(8, capacity=capacity), kernels=1),
]

SORT, ALIGN, BATCHES, DESCRIBE = sort((4, 2), 3), align((4, 2), 3, 4), batches(3, 5, 4), describe(3)
ADAPTERS = with_adapters(ALIGN)
BAD_CALLS = [
    BadCall(SORT, {"ids": zeros(4, 2)}, TypeError, "ids must be int32 or int64"),
    BadCall(SORT, {"ids": stale(8)}, ValueError, "ids must have shape [tokens, top_k]"),
    BadCall(SORT, {"experts": 1025}, ValueError, "experts must count 1 to 1024 experts, got 1025"),
    BadCall(SORT, {"expert_map": stale(0)}, ValueError, "expert_map must count 1 to 1024 experts, got 0"),
    BadCall(SORT, {"out_offsets": stale(3)}, ValueError, "out_offsets must have shape [4]"),
    BadCall(SORT, {"fill": None}, ValueError, "fill must be a number when there is no out"),
    BadCall(SORT, {"fill": 2**31}, ValueError, "fill must be a Python int that fits int32"),
    BadCall(ALIGN, {"experts": 3.0}, TypeError, "experts must be a Python int"),
    BadCall(ALIGN, {"block_size": 0}, ValueError, "block_size must be at least 1"),
    BadCall(ALIGN, {"block_size": 2**30}, ValueError, "block_size is too large"),
    BadCall(ALIGN, {"out": stale(15)}, ValueError, "out must have room for 16 entries, got 15"),
    BadCall(
        ALIGN, {"out_block_experts": stale(3)}, ValueError, "out_block_experts must have room for 4 entries, got 3"
    ),
    BadCall(ALIGN, {"out_used": zeros(1)}, TypeError, "out_used must be int32"),
    BadCall(ADAPTERS, {"enabled": stale(4)}, ValueError, "enabled must have an entry for each of 5 adapters"),
    BadCall(ADAPTERS, {"token_adapters": None}, TypeError, "token_adapters must be an array"),
    BadCall(ADAPTERS, {"out": None}, TypeError, "out must be an array"),
    BadCall(ADAPTERS, {"out_kept": stale(4, 2)}, ValueError, "out_kept cannot be combined with token_adapters"),
    BadCall(BATCHES, {"capacity": -1}, ValueError, "capacity must not be negative"),
    BadCall(BATCHES, {"out": stale(23)}, ValueError, "out must have room for 24 entries"),
    BadCall(DESCRIBE, {"groups": stale(1)}, ValueError, "groups must count 1 to 1024 experts, got 0"),
    BadCall(DESCRIBE, {"inner": 2**30}, ValueError, "inner is too large"),
    BadCall(DESCRIBE, {"out_down": stale(4, 3)}, ValueError, "out_down must have shape [3, 3]"),
]


def any_routes(draw):
    """The shape of the ids, this device's experts, and those of all devices if there are others."""
    experts = draw.size(draw.one_of(9, 300))
    return (draw.tokens(300), draw.size(8)), experts, draw.one_of(0, experts + draw.size(40))


def any_spare(draw):
    return draw.maybe((draw.between(0, 70), draw.between(0, 9)))


def draw_sort_routes(draw):
    shape, experts, all_experts = any_routes(draw)
    options = draw.flags("buffers", "dropped_last", "as_tokens") | draw.some(fill=experts)
    return sort(shape, experts, all_experts=all_experts, **options)


def draw_align_routes(draw):
    shape, experts, all_experts = any_routes(draw)
    case = align(shape, experts, draw.size(64), all_experts=all_experts, spare=(spare := any_spare(draw)))
    return with_adapters(case) if not (spare or draw.empty) and draw.flag() else case


def draw_align_batches(draw):
    return batches(draw.size(70), draw.tokens(130), draw.size(64), any_spare(draw))


def draw_describe_groups(draw):
    options = draw.flags("buffers", "transposed", "gated") | draw.some(capacity=draw.tokens(700))
    return describe(draw.size(1024), **options)
