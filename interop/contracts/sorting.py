"""The contracts of the ops that sort routes by expert.

Route `token * top_k + j` is a token's `j`-th choice of expert. Every sort is stable, so an expert's routes ascend, and
the same call always gives the same bits.
"""

from .checks import INDICES, Array, Result, Results, expect, expect_count, output, updated

MAX_EXPERTS = 1024
INT32_MAX = 2**31 - 1
# CUTLASS swizzles block scales in tiles of this many rows, and starts each group on a new tile.
SCALE_ROWS = 128


def most_blocks(routes: int, experts: int, block_size: int) -> int:
    """The most blocks that any routing can fill."""
    return min(routes, (routes + experts * (block_size - 1)) // block_size)


def sort_routes(
    ids: Array,
    *,
    experts: int,
    expert_map: Array | None = None,
    dropped_last: bool = False,
    as_tokens: bool = False,
    fill: int | None = -1,
    out: Array | None = None,
    out_positions: Array | None = None,
    out_offsets: Array | None = None,
    out_sorted_experts: Array | None = None,
) -> Results:
    """Sort routes by expert, with no padding. A route whose expert is outside `[0, experts)` is dropped.

    Args:
        ids: int `[tokens, top_k]`, the expert of each route.
        experts: how many this device holds, at most 1024.
        expert_map: int `[all_experts]`, from an id to an expert of this device, or to -1. An id outside it is dropped.
        dropped_last: give the dropped routes the positions that follow the others: first those that the map drops, in
            order of id, then the rest. Without it, each has the position `tokens * top_k`.
        as_tokens: make `order` name each route's token.
        fill: what `order` holds from `offsets[experts]` on. None leaves that part of `out` as it is.
        out: a buffer for `order`.
        out_positions: a buffer for `positions`.
        out_offsets: a buffer for `offsets`.
        out_sorted_experts: int32 `[tokens * top_k]`, overwritten with the expert at each position, then -1.

    Returns:
        `(order, positions, offsets)`, all int32, then `out_sorted_experts` if given. `order` `[tokens * top_k]` is the
        route at each position, and `positions` `[tokens, top_k]` the position of each route. `offsets` `[experts + 1]`
        is where each expert starts, then the number of routes kept.
    """
    tokens, top_k = _expect_routes(ids, experts, expert_map)
    routes = _expect_indexable("ids", tokens * top_k)
    if fill is None and out is None:
        raise ValueError("fill must be a number when there is no out")
    if fill is not None and not (isinstance(fill, int) and -INT32_MAX <= fill <= INT32_MAX):
        raise ValueError(f"fill must be a Python int that fits int32, got {fill!r}")
    return (
        output(out, (routes,), "int32"),
        output(out_positions, (tokens, top_k), "int32", "out_positions"),
        output(out_offsets, (experts + 1,), "int32", "out_offsets"),
        *([] if out_sorted_experts is None else [output(out_sorted_experts, (routes,), "int32", "out_sorted_experts")]),
    )


def align_routes(
    ids: Array,
    *,
    experts: int,
    block_size: int,
    expert_map: Array | None = None,
    token_adapters: Array | None = None,
    adapters: Array | None = None,
    enabled: Array | None = None,
    out: Array | None = None,
    out_block_experts: Array | None = None,
    out_used: Array | None = None,
    out_kept: Array | None = None,
) -> Results:
    """Sort routes by expert, padding each expert's to whole blocks. A route outside `[0, experts)` is dropped.

    With `token_adapters`, the tokens of each LoRA adapter are sorted apart. The first three buffers must then be
    given, with a row (for `out_used`, an entry) for each adapter. Only the rows of active adapters are written.

    Args:
        ids: int `[tokens, top_k]`, the expert of each route.
        experts: how many this device holds, at most 1024.
        block_size: the routes in a block.
        expert_map: int `[all_experts]`, from an id to an expert of this device, or to -1. An id outside it is dropped.
        token_adapters: int `[tokens]`, the adapter of each token.
        adapters: int `[listed]`. An adapter is active if it is listed here and enabled.
        enabled: int, with an entry for each adapter at least: 0 if it is disabled.
        out: a buffer for `routes`. It may be longer than needed, and is padded to its end.
        out_block_experts: a buffer for `block_experts`, likewise.
        out_used: a buffer for `used`.
        out_kept: int32 `[tokens, top_k]`, overwritten with each route's own number, or -1 if it is dropped.

    Returns:
        `(routes, block_experts, used)`, all int32, then `out_kept` if given. `routes` `[blocks * block_size]` is padded
        with `tokens * top_k`. `block_experts` `[blocks]` is -1 for an unused block. `used` `[1]` is the length of the
        blocks in use. `blocks` is the most that any routing can fill: for `n` routes, the lesser of `n` and
        `(n + experts * (block_size - 1)) // block_size`.
    """
    tokens, top_k = _expect_routes(ids, experts, expert_map)
    _expect_positive("block_size", block_size)
    rows: tuple[int, ...] = ()
    if token_adapters is not None or adapters is not None or enabled is not None:
        expect("token_adapters", token_adapters, (tokens,), INDICES)
        expect("adapters", adapters, ("listed",), INDICES)
        rows = expect("out", out, ("adapters", "length"), ("int32",))[:1]
        expect("out_block_experts", out_block_experts, (*rows, "blocks"), ("int32",))
        expect("out_used", out_used, rows, ("int32",))
        if (flags := expect("enabled", enabled, ("adapters",), INDICES)) < rows:
            raise ValueError(f"enabled must have an entry for each of {rows[0]} adapters, got {flags[0]}")
        if out_kept is not None:
            raise ValueError("out_kept cannot be combined with token_adapters")
    return (
        *_blocks(most_blocks(tokens * top_k, experts, block_size), block_size, out, out_block_experts, out_used, rows),
        *([] if out_kept is None else [output(out_kept, (tokens, top_k), "int32", "out_kept")]),
    )


def align_batches(
    counts: Array,
    *,
    capacity: int,
    block_size: int,
    out: Array | None = None,
    out_block_experts: Array | None = None,
    out_used: Array | None = None,
) -> Results:
    """As `align_routes`, for rows that already lie in a batch of `capacity` for each expert.

    Args:
        counts: int `[experts]`, at most 1024 of them, clamped into `[0, capacity]`. Expert `e` has this many rows, from
            `e * capacity` on.
        capacity: the rows in a batch.
        block_size: the rows in a block.
        out: a buffer for `rows`. It may be longer than needed, and is padded to its end.
        out_block_experts: a buffer for `block_experts`, likewise.
        out_used: a buffer for `used`.

    Returns:
        `(rows, block_experts, used)`, all int32. `rows` `[blocks * block_size]` is padded with `experts * capacity`.
        `block_experts` `[blocks]` is -1 for an unused block. `used` `[1]` is the length of the blocks in use. `blocks`
        is what full batches need.
    """
    (experts,) = expect("counts", counts, ("experts",), INDICES)
    _expect_experts("counts", experts)
    expect_count("capacity", capacity)
    _expect_positive("block_size", block_size)
    return _blocks(experts * -(-capacity // block_size), block_size, out, out_block_experts, out_used)


def describe_groups(
    groups: Array,
    *,
    hidden: int,
    inner: int,
    gated: bool = True,
    transposed: bool = False,
    capacity: int | None = None,
    out: Array | None = None,
    out_down: Array | None = None,
    out_starts: Array | None = None,
) -> Results:
    """Give the sizes of each expert's two matrix products, as CUTLASS's grouped GEMM reads them.

    Args:
        groups: int `[experts + 1]`, the `offsets` of `sort_routes`. With `capacity`, int `[experts]`: the number of
            rows in each expert's batch. There are at most 1024 experts.
        hidden: the width of a token.
        inner: the width of an expert's activation.
        gated: the first product is twice as wide as the activation.
        transposed: swap the first two sizes of each product.
        capacity: the rows in a batch.
        out: a buffer for `up`.
        out_down: a buffer for `down`.
        out_starts: a buffer for `starts`.

    Returns:
        `(up, down, starts)`, all int32. `up` and `down` are `[experts, 3]`: each product's rows, columns and depth.
        `starts` has the shape of `groups`. It holds the offsets with every group padded to a multiple of 128 rows,
        which is where block scales lie, or with `capacity` the first row of each batch.
    """
    (entries,) = expect("groups", groups, ("entries",), INDICES)
    experts = entries - (capacity is None)
    _expect_experts("groups", experts)
    expect_count("hidden", hidden)
    expect_count("inner", inner)
    expect_count("capacity", 0 if capacity is None else capacity)
    _expect_indexable("hidden", hidden)
    _expect_indexable("inner", inner * (1 + gated))
    _expect_indexable("capacity", (capacity or 0) * experts)
    return (
        output(out, (experts, 3), "int32"),
        output(out_down, (experts, 3), "int32", "out_down"),
        output(out_starts, (entries,), "int32", "out_starts"),
    )


def _expect_routes(ids: Array, experts: int, expert_map: Array | None) -> tuple[int, ...]:
    expect_count("experts", experts)
    _expect_experts("experts", experts)
    if expert_map is not None:
        _expect_experts("expert_map", *expect("expert_map", expert_map, ("all_experts",), INDICES))
    return expect("ids", ids, ("tokens", "top_k"), INDICES)


def _expect_experts(name: str, experts: int) -> None:
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"{name} must count 1 to {MAX_EXPERTS} experts, got {experts}")


def _expect_positive(name: str, count: int) -> None:
    expect_count(name, count)
    if count == 0:
        raise ValueError(f"{name} must be at least 1, got 0")


def _expect_indexable(name: str, size: int) -> int:
    if size > INT32_MAX:
        raise ValueError(f"{name} is too large: it needs an index of {size}, which does not fit int32")
    return size


def _blocks(
    blocks: int,
    block_size: int,
    out: Array | None,
    out_block_experts: Array | None,
    out_used: Array | None,
    rows: tuple[int, ...] = (),
) -> Results:
    def at_least(name: str, buffer: Array | None, length: int) -> Result:
        if buffer is None:
            return Result((length,), "int32")
        if (found := expect(name, buffer, (*rows, "length"), ("int32",))[-1]) < length:
            raise ValueError(f"{name} must have room for {length} entries, got {found}")
        return updated(name, buffer)

    return (
        at_least("out", out, _expect_indexable("block_size", blocks * block_size)),
        at_least("out_block_experts", out_block_experts, blocks),
        output(out_used, rows or (1,), "int32", "out_used"),
    )


OPS = (sort_routes, align_routes, align_batches, describe_groups)
