"""The tables for rows that are grouped by expert already."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ...interop.contracts import sorting as contracts
from ..targets import dispatch
from ..targets.base import Program, Ref, Scalar, Target
from .blocks import Blocks, Runs
from .lists import indices, launch_on_lists, or_new

__all__ = ["align_batches", "describe_groups"]


def align_batches(
    counts: Array,
    *,
    capacity: int,
    block_size: int,
    out: Array | None = None,
    out_block_experts: Array | None = None,
    out_used: Array | None = None,
) -> tuple[Array, ...]:
    """List batches of int `counts` `[experts]` in blocks: int32 `(rows, block_experts, used)`, or the buffers given."""
    buffers = {"out": out, "out_block_experts": out_block_experts, "out_used": out_used}
    results = contracts.align_batches(counts, capacity=capacity, block_size=block_size, **buffers)
    return dispatch(_align_batches, results, counts, *buffers.values(), capacity=capacity, block_size=block_size)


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
) -> tuple[Array, ...]:
    """Turn int offsets `[experts + 1]`, or counts, into CUTLASS's int32 `(up, down, starts)`, or the buffers given."""
    options: dict[str, Any] = {"hidden": hidden, "inner": inner, "gated": gated, "capacity": capacity}
    results = contracts.describe_groups(groups, out=out, out_down=out_down, out_starts=out_starts, **options)
    return dispatch(_describe_groups, results, groups, out, out_down, out_starts, transposed=transposed, **options)


def block_groups(
    target: Target, offsets: Array, *, rows: int, block_size: int, counts: Array | None = None
) -> tuple[Array, Array, Array]:
    """As `block_routes`, for `rows` rows that are sorted already, as `offsets` `[experts + 1]` describes.

    With `counts`, both are `[experts]`, and the groups may lie in any order and leave gaps.
    """
    blocks = Blocks.of(contracts.most_blocks(rows, len(offsets) - (counts is None), block_size), block_size)
    return _list_groups(target, offsets, blocks, rows, batched=False, lengths=counts)


def _align_batches(
    target: Target, counts: Array, *buffers: Array | None, capacity: int, block_size: int
) -> tuple[Array, Array, Array]:
    blocks = Blocks.of(len(counts) * pl.cdiv(capacity, block_size), block_size, *buffers)
    return _list_groups(target, counts, blocks, capacity, batched=True)


def _list_groups(
    target: Target, groups: Array, blocks: Blocks, limit: int, *, batched: bool, lengths: Array | None = None
) -> tuple[Array, Array, Array]:
    """`groups` holds counts if `batched`, else offsets. Either are clamped to `limit`."""
    experts, padders = len(groups) - (not batched and lengths is None), blocks.padders(target)

    def list_groups_kernel(p: Program, groups: Ref, lengths: Ref | None, *outputs: Ref) -> None:
        group = indices(experts)
        given = p.load_at(groups, group, group < experts)
        entries = jnp.clip(given, 0, limit)
        if batched:
            firsts, counts, sentinel = group * limit, entries, experts * limit
        elif lengths is not None:
            # Rows before the first are taken off the count. In this order nothing overflows.
            wanted = jnp.maximum(p.load_at(lengths, group, group < experts), 0) + jnp.minimum(given, 0)
            firsts, counts, sentinel = entries, jnp.clip(wanted, 0, limit - entries), limit
        else:
            following = jnp.minimum(p.load_at(groups, group + 1, group < experts), limit)
            firsts, counts, sentinel = entries, jnp.maximum(following, entries) - entries, limit
        runs = Runs.of(p, counts, blocks.block_size)
        blocks.write(p, outputs, runs, padder=p.ids[0], padders=padders, sentinel=sentinel, firsts=firsts)

    tables = [groups, lengths]
    rows, block_experts, used = launch_on_lists(target, list_groups_kernel, (padders, 1), tables, blocks.buffers)
    return rows, block_experts, used


def _describe_groups(
    target: Target,
    groups: Array,
    out: Array | None,
    down: Array | None,
    starts: Array | None,
    *,
    hidden: int,
    inner: int,
    gated: bool,
    transposed: bool,
    capacity: int | None,
) -> list[Array]:
    experts = len(groups) - (capacity is None)

    def describe_groups_kernel(p: Program, groups: Ref, up: Ref, down: Ref, starts: Ref) -> None:
        group = indices(experts)
        inside = group < experts
        counts = p.load_at(groups, group, inside)
        if capacity is None:
            counts = p.load_at(groups, group + 1, inside) - counts
        for sizes, width, depth in ((up, inner * (1 + gated), hidden), (down, hidden, inner)):
            triple: list[Scalar] = [width, counts, depth] if transposed else [counts, width, depth]
            for axis, size in enumerate(triple):
                p.store_at(sizes, 3 * group + axis, size, inside)
        if capacity is None:
            Runs.of(p, counts, contracts.SCALE_ROWS).store_offsets(p, starts)
        else:
            p.store_at(starts, group, group * capacity, inside)

    buffers = [or_new(out, experts, 3), or_new(down, experts, 3), or_new(starts, len(groups))]
    return launch_on_lists(target, describe_groups_kernel, (1,), [groups], buffers)
