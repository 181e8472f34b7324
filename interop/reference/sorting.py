"""The sorts of routes, in NumPy."""

from collections.abc import Sequence

import numpy as np

from ..contracts import sorting as contract
from ..contracts.checks import Results
from .precision import Array

__all__ = ["align_batches", "align_routes", "describe_groups", "sort_routes"]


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
) -> tuple[Array, ...]:
    """See `contracts.sorting.sort_routes`."""
    contract.sort_routes(**locals())
    chosen = local_experts(ids, expert_map, experts).ravel()
    groups = [np.flatnonzero(chosen == expert) for expert in range(experts)]
    kept = placed = np.concatenate(groups)
    if dropped_last:
        named = np.where((ids >= 0) & (ids < (0 if expert_map is None else len(expert_map))), ids, np.inf).ravel()
        dropped = np.flatnonzero(chosen < 0)
        placed = np.concatenate([kept, dropped[np.argsort(named[dropped], kind="stable")]])

    order = np.array(out) if fill is None else np.full(ids.size, fill, np.int32)
    order[: len(kept)] = kept // ids.shape[1] if as_tokens else kept
    positions = np.full(ids.shape, ids.size, np.int32)
    positions.flat[placed] = np.arange(len(placed))
    offsets = np.cumsum([0, *map(len, groups)], dtype=np.int32)
    if out_sorted_experts is None:
        return order, positions, offsets
    return order, positions, offsets, _padded(chosen[kept], ids.size, -1)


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
) -> tuple[Array, ...]:
    """See `contracts.sorting.align_routes`."""
    results = contract.align_routes(**locals())
    chosen = local_experts(ids, expert_map, experts)

    def aligned(chosen: Array) -> tuple[Array, Array, Array]:
        groups = [np.flatnonzero(chosen == expert) for expert in range(experts)]
        return _in_blocks(groups, block_size, ids.size, results)

    if token_adapters is None or adapters is None or enabled is None:
        own_numbers = np.where(chosen < 0, -1, np.arange(ids.size).reshape(ids.shape)).astype(np.int32)
        return aligned(chosen) if out_kept is None else (*aligned(chosen), own_numbers)
    out, out_block_experts, out_used = np.array(out), np.array(out_block_experts), np.array(out_used)
    for adapter in range(len(out)):
        if adapter in adapters and enabled[adapter]:
            own = np.where(token_adapters[:, None] == adapter, chosen, -1)
            out[adapter], out_block_experts[adapter], (out_used[adapter],) = aligned(own)
    return out, out_block_experts, out_used


def align_batches(
    counts: Array,
    *,
    capacity: int,
    block_size: int,
    out: Array | None = None,
    out_block_experts: Array | None = None,
    out_used: Array | None = None,
) -> tuple[Array, Array, Array]:
    """See `contracts.sorting.align_batches`."""
    results = contract.align_batches(**locals())
    groups = [expert * capacity + np.arange(count) for expert, count in enumerate(counts.clip(0, capacity))]
    return _in_blocks(groups, block_size, len(counts) * capacity, results)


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
) -> tuple[Array, Array, Array]:
    """See `contracts.sorting.describe_groups`."""
    contract.describe_groups(**locals())
    if capacity is None:
        counts = np.diff(groups)
        starts = np.cumsum([0, *(-(-counts // contract.SCALE_ROWS) * contract.SCALE_ROWS)], dtype=np.int32)
    else:
        counts, starts = groups, np.arange(len(groups), dtype=np.int32) * np.int32(capacity)

    def sizes(columns: int, depth: int) -> Array:
        return np.array([(columns, rows, depth) if transposed else (rows, columns, depth) for rows in counts], np.int32)

    return sizes(2 * inner if gated else inner, hidden), sizes(hidden, inner), starts


def local_experts(ids: Array, expert_map: Array | None, experts: int) -> Array:
    """Each route's expert on this device, or -1 if the route is dropped."""
    if expert_map is not None:
        ids = np.where((ids >= 0) & (ids < len(expert_map)), expert_map[ids.clip(0, len(expert_map) - 1)], -1)
    return np.where((ids >= 0) & (ids < experts), ids, -1)


def _in_blocks(groups: Sequence[Array], block_size: int, padding: int, results: Results) -> tuple[Array, Array, Array]:
    length, blocks = (result.shape[-1] for result in results[:2] if result)
    counts = [-(-len(group) // block_size) for group in groups]
    rows = [_padded(group, count * block_size, padding) for group, count in zip(groups, counts, strict=True)]
    return (
        _padded(np.concatenate(rows), length, padding),
        _padded(np.repeat(np.arange(len(groups)), counts), blocks, -1),
        np.array([sum(counts) * block_size], np.int32),
    )


def _padded(values: Array, length: int, padding: int) -> Array:
    return np.concatenate([values, np.full(length - len(values), padding)]).astype(np.int32)
