"""Rows on the host and their hot cache, in plain Python."""

import itertools

import numpy as np

from ..contracts import residency as contract
from ..contracts.residency import Reports
from .precision import Array

__all__ = ["fetch_rows", "forget_rows", "resolve_residency"]


def resolve_residency(
    positions: Array,
    held: Array,
    order: Array,
    hot_table: Array,
    *,
    page_size: int,
    host_rows: int,
    requests: Array | None = None,
    states: Array | None = None,
    valid_tokens: Array | None = None,
    host_table: Array | None = None,
    host_page_size: int | None = None,
    resident_table: Array | None = None,
    miss_rows: Array | None = None,
    miss_slots: Array | None = None,
    miss_counts: Array | None = None,
    strided_slots: Array | None = None,
    page_stride: int | None = None,
    counts: Array | None = None,
    totals: Array | None = None,
    out: Array | None = None,
) -> tuple[Array | None, ...]:
    """See `contracts.residency.resolve_residency`."""
    contract.resolve_residency(**locals())
    slots, held, order, (tokens, k) = np.full_like(positions, -1), held.copy(), order.copy(), positions.shape
    given = (miss_rows, miss_slots, miss_counts, strided_slots, counts, totals)
    reports = Reports(*(None if buffer is None else buffer.copy() for buffer in given))
    listed, hits = np.zeros(tokens, np.int32), 0

    def request_of(token: int) -> int:
        padding = valid_tokens is not None and token >= valid_tokens[0]
        return -1 if padding else token if requests is None else int(requests[token])

    for request, members in itertools.groupby(range(tokens), request_of):
        group, state = list(members), _state_of(request, states, len(held))
        if state < 0 or request >= len(hot_table):
            continue
        chosen = {}
        for token, place in itertools.product(group, range(k)):
            row = position = int(positions[token, place])
            if host_table is not None:
                row = _look_up(host_table, request, position, host_page_size or page_size)
            if resident_table is not None:
                slots[token, place] = _look_up(resident_table, state, position, page_size)
            if slots[token, place] < 0 and 0 <= row < host_rows:
                chosen[token, place] = row
        cell_of, misses = _deal_cells(held[state], order[state], list(chosen.values()))
        slot_of = {row: hot_table[request, c // page_size] * page_size + c % page_size for row, c in cell_of.items()}
        for entry, row in chosen.items():
            slots[entry] = slot_of.get(row, -1)
        hits += sum(row in slot_of for row in chosen.values()) - len(misses)
        listed[group] = (len(misses) - k * np.arange(len(group))).clip(0, k)
        if reports.miss_rows is not None:
            places = np.divmod(group[0] * k + np.arange(len(misses)), k)
            reports.miss_rows[places], reports.miss_slots[places] = misses, [slot_of[row] for row in misses]

    strided = np.where(slots < 0, -1, slots // page_size * (page_stride or page_size) + slots % page_size)
    for buffer, values in zip(reports[2:5], (listed, strided, (slots >= 0).sum(1)), strict=True):
        if buffer is not None:
            buffer[:] = values
    if reports.totals is not None:
        reports.totals.view(np.int64)[:, 0] += hits, listed.sum()
    return slots, held, order, *reports


def forget_rows(rows: Array, requests: Array, held: Array, *, states: Array | None = None) -> Array:
    """See `contracts.residency.forget_rows`."""
    contract.forget_rows(**locals())
    held = held.copy()
    for request, row in zip(requests.tolist(), rows, strict=True):
        if row >= 0 and (state := _state_of(request, states, held.shape[-2])) >= 0:
            cells = held[..., state, :]
            cells[cells == row] = -1
    return held


def fetch_rows(
    rows: Array, slots: Array, source: Array, cache: Array, *, counts: Array | None = None, mask: Array | None = None
) -> Array:
    """See `contracts.residency.fetch_rows`."""
    contract.fetch_rows(**locals())
    cache, (pages, page_size, width) = cache.copy(), cache.shape
    wanted = (rows >= 0) & (slots >= 0) & (slots < pages * page_size) & (True if mask is None else mask != 0)
    if counts is not None:
        wanted &= np.arange(rows.shape[1]) < counts[:, None]
    padded = np.concatenate([source, np.zeros((1, width), source.dtype)])
    cache.reshape(-1, width)[slots[wanted]] = padded[rows[wanted].clip(max=len(source))]
    return cache


def _state_of(request: int, states: Array | None, count: int) -> int:
    state = request if states is None else int(states[request]) if 0 <= request < len(states) else -1
    return state if 0 <= state < count else -1


def _look_up(table: Array, owner: int, position: int, page_size: int) -> int:
    """The row or slot of a position, or -1."""
    entry, row = divmod(position, page_size)
    page = int(table[owner, entry]) if owner < len(table) and 0 <= entry < table.shape[1] else 0
    return page * page_size + row if 0 < page < 2**31 // page_size else -1


def _deal_cells(held: Array, order: Array, chosen: list[int]) -> tuple[dict[int, int], list[int]]:
    """Update one state. Returns the cell of each chosen row that has one, and the misses among those."""
    distinct = dict.fromkeys(chosen)
    cell_of = {row: cell for cell, row in reversed(list(enumerate(held.tolist()))) if row in distinct}
    hit = np.isin(order, list(cell_of.values()))
    free = order[~hit].tolist()
    misses = [row for row in distinct if row not in cell_of][: len(free)]
    held[free[: len(misses)]] = misses
    order[:] = [*free[len(misses) :], *free[: len(misses)], *order[hit]]
    return cell_of | dict(zip(misses, free, strict=False)), misses
