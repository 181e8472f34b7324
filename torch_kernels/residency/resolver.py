"""Dealing hot slots to chosen rows, as `interop/plans/residency.py` explains."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import residency as contracts
from ...interop.contracts.residency import Reports
from ...interop.plans import residency as residency_plan
from ...interop.plans.residency import Residency
from ...interop.replay import replayed
from ..runtime import Strided, allocate, launch, strided, torch_op
from ..threads import agreed, load_shared, lower_shared, shared_words, spilled_words, store_shared, sum_of_earlier
from ..tiles import at, await_inputs
from .rows import state_of

__all__ = ["resolve_residency"]

_THREADS = tl.constexpr(1024)
_ROUND, _GOLDEN = tl.constexpr(residency_plan.ROUND), tl.constexpr(residency_plan.GOLDEN)


class _Group(NamedTuple):
    """The adjacent tokens of one request, from `first`, and the words that their threads share."""

    shared: Any
    request: Any
    state: Any
    first: Any


@replayed
def resolve_residency(
    positions: Tensor,
    held: Tensor,
    order: Tensor,
    hot_table: Tensor,
    *,
    page_size: int,
    host_rows: int,
    requests: Tensor | None = None,
    states: Tensor | None = None,
    valid_tokens: Tensor | None = None,
    host_table: Tensor | None = None,
    host_page_size: int | None = None,
    resident_table: Tensor | None = None,
    miss_rows: Tensor | None = None,
    miss_slots: Tensor | None = None,
    miss_counts: Tensor | None = None,
    strided_slots: Tensor | None = None,
    page_stride: int | None = None,
    counts: Tensor | None = None,
    totals: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """The hot slots of int32 `positions` `[tokens, k]`. Overwrites `held`, `order` and each buffer that is given."""
    results = contracts.resolve_residency(
        positions, held, order, hot_table, page_size=page_size, host_rows=host_rows, requests=requests, states=states,
        valid_tokens=valid_tokens, host_table=host_table, host_page_size=host_page_size, resident_table=resident_table,
        miss_rows=miss_rows, miss_slots=miss_slots, miss_counts=miss_counts, strided_slots=strided_slots,
        page_stride=page_stride, counts=counts, totals=totals, out=out,
    )  # fmt: skip
    out = allocate(results[0], out, positions)
    _resolve_residency(
        positions, hot_table, requests, states, valid_tokens, host_table, resident_table, out, held, order, miss_rows,
        miss_slots, miss_counts, strided_slots, counts, totals, host_rows,
        [page_size, host_page_size or page_size, page_stride or page_size],
    )  # fmt: skip
    return out, held, order, miss_rows, miss_slots, miss_counts, strided_slots, counts, totals


@torch_op("out", "held", "order", *Reports._fields)
def _resolve_residency(
    positions: Tensor,
    hot_table: Tensor,
    requests: Tensor | None,
    states: Tensor | None,
    valid_tokens: Tensor | None,
    host_table: Tensor | None,
    resident_table: Tensor | None,
    out: Tensor,
    held: Tensor,
    order: Tensor,
    miss_rows: Tensor | None,
    miss_slots: Tensor | None,
    miss_counts: Tensor | None,
    strided_slots: Tensor | None,
    counts: Tensor | None,
    totals: Tensor | None,
    host_rows: int,
    page_sizes: list[int],
) -> None:
    (tokens, k), (state_count, cells) = positions.shape, held.shape
    plan = Residency(k, cells, *page_sizes)
    host_owners, host_pages = (0, 0) if host_table is None else host_table.shape
    resident_owners, resident_pages = (0, 0) if resident_table is None else resident_table.shape
    launch(
        _resolve_residency_kernel,
        (tokens,),
        warps=_THREADS.value // 32,
        positions=strided(positions),
        hot_table=strided(hot_table),
        requests=strided(requests),
        states=strided(states),
        valid_tokens=strided(valid_tokens),
        host_table=strided(host_table),
        resident_table=strided(resident_table),
        out=strided(out),
        held=strided(held),
        order=strided(order),
        reports=Reports(*map(strided, (miss_rows, miss_slots, miss_counts, strided_slots, counts, totals))),
        spilled=spilled_words(positions, tokens, plan.words),
        tokens=tokens,
        hot_owners=len(hot_table),
        listed=0 if states is None else len(states),
        state_count=state_count,
        host_rows=host_rows,
        host_owners=host_owners,
        host_pages=host_pages,
        resident_owners=resident_owners,
        resident_pages=resident_pages,
        PLAN=plan,
    )


_SIZES = "tokens hot_owners listed state_count host_rows host_owners host_pages resident_owners resident_pages"


@triton.jit(do_not_specialize=_SIZES.split())
def _resolve_residency_kernel(
    positions: Strided,
    hot_table: Strided,
    requests: Strided | None,
    states: Strided | None,
    valid_tokens: Strided | None,
    host_table: Strided | None,
    resident_table: Strided | None,
    out: Strided,
    held: Strided,
    order: Strided,
    reports: Reports,
    spilled: Strided | None,
    tokens: int,
    hot_owners: int,
    listed: int,
    state_count: int,
    host_rows: int,
    host_owners: int,
    host_pages: int,
    resident_owners: int,
    resident_pages: int,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first, thread, shared = tl.program_id(0), tl.arange(0, _THREADS), shared_words(spilled, PLAN.words)
    await_inputs(PDL)
    request = _request_of(first, requests, valid_tokens, tokens)
    state = state_of(request, states, listed, state_count)
    if (state < 0) | (request >= hot_owners):
        for start in range(0, PLAN.k, _THREADS):
            _write(out, (first, start + thread), -1, start + thread < PLAN.k)
            _write(reports.strided_slots, (first, start + thread), -1, start + thread < PLAN.k)
        _write(reports.miss_counts, (first,), 0, None)
        _write(reports.counts, (first,), 0, None)
    elif (first == 0) | (_request_of(first - 1, requests, valid_tokens, tokens) != request):
        group, stop, misses = _Group(shared, request, state, first), first + 1, 0 * first
        while (stop < tokens) & (_request_of(stop, requests, valid_tokens, tokens) == request):
            stop += 1
        for start in range(0, PLAN.cells, _THREADS):
            cell, is_cell = start + thread, start + thread < PLAN.cells
            store_shared(shared, PLAN.keys + cell, (tl.load(at(held, (state, cell)), is_cell),), is_cell)
            store_shared(shared, PLAN.hits + cell, (0 * cell,), is_cell)
        for token in range(first, stop):
            for start in range(0, PLAN.k, _THREADS):
                place, inside, slot = start + thread, start + thread < PLAN.k, -1
                position = tl.load(at(positions, (token, place)), inside, -1)
                row = position
                if host_table is not None:
                    row = _look_up(host_table, request, position, host_owners, host_pages, PLAN.host_page_size)
                if resident_table is not None:
                    slot = _look_up(resident_table, state, position, resident_owners, resident_pages, PLAN.page_size)
                    row = tl.where(slot < 0, row, -1)
                _write(out, (token, place), slot, inside)
                store_shared(
                    shared, PLAN.keys + PLAN.cells + misses + place, (tl.where(row < host_rows, row, -1),), inside
                )
            _find_firsts(shared, PLAN.cells + misses, PLAN)
            misses = _number_misses(shared, out, token, misses, PLAN)
        misses = _deal_cells(group, hot_table, held, order, reports, misses, PLAN)
        served = 0 * thread
        for token in range(first, stop):
            served += _answer(group, hot_table, out, reports, token, misses, PLAN)
        if reports.totals is not None:
            _add_wide(reports.totals, 0, _total(shared, served, PLAN) - misses)
            _add_wide(reports.totals, 1, misses)


@triton.jit
def _find_firsts(shared: tl.tensor, base: tl.tensor, PLAN: tl.constexpr) -> None:
    """For the items from `base` on, which are a token's positions."""
    thread, items = tl.arange(0, _THREADS), base + PLAN.k
    for start in range(0, items, _THREADS):
        store_shared(shared, PLAN.firsts + start + thread, (0 * thread - 1,), start + thread < items)
    for start in range(PLAN.buckets, PLAN.words, _THREADS):
        store_shared(shared, start + thread, (0 * thread + _ROUND,), start + thread < PLAN.words)
    tl.debug_barrier()
    turn, left = 0 * base, 0 * base + 1
    while left > 0:
        for start in range(0, items, _THREADS):
            claim = _unsettled(shared, start + thread, items, turn, PLAN)
            lower_shared(shared, claim[1], start + thread - turn * _ROUND, claim[2])
        tl.debug_barrier()
        own_left = 0 * thread
        for start in range(0, items, _THREADS):
            key, bucket, waiting = _unsettled(shared, start + thread, items, turn, PLAN)
            winner = _word(shared, bucket) & _ROUND - 1
            matches = _word(shared, PLAN.keys + tl.where(waiting, winner, 0)) == key
            store_shared(shared, PLAN.firsts + start + thread, (winner,), waiting & matches)
            own_left += (waiting & ~matches & (start + thread >= base)).to(tl.int32)
        turn, left = turn + 1, _total(shared, own_left, PLAN)


@triton.jit
def _unsettled(shared: tl.tensor, item: tl.tensor, items: int, turn: int, PLAN: tl.constexpr) -> tl.tuple:
    """An item's key, its bucket in this round, and whether it is still looking."""
    key = _word(shared, PLAN.keys + tl.minimum(item, items - 1))
    # An idle thread keeps off the last item's first, which its owner may be writing.
    first = _word(shared, tl.where(item < items, PLAN.firsts + item, PLAN.keys))
    hashed = (key * (_GOLDEN * (2 * turn + 1))).to(tl.uint32) >> 32 - PLAN.bucket_bits
    return key, PLAN.buckets + hashed.to(tl.int32), (item < items) & (key >= 0) & (first < 0)


@triton.jit
def _number_misses(shared: tl.tensor, out: Strided, token: int, misses: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Note the item of each of a token's positions. Returns the misses so far."""
    thread, base = tl.arange(0, _THREADS), PLAN.cells + misses
    earlier = 0 * thread + misses
    for start in range(0, PLAN.k, _THREADS):
        place = tl.minimum(start + thread, PLAN.k - 1)
        key, first = _word(shared, PLAN.keys + base + place), _word(shared, PLAN.firsts + base + place)
        chosen = (start + thread < PLAN.k) & (key >= 0)
        new = chosen & (first == base + place)
        before, total = sum_of_earlier(shared, 0, new.to(tl.int32))
        miss = earlier + before
        store_shared(shared, PLAN.keys + PLAN.cells + miss, (key,), new & (miss < PLAN.cells))
        store_shared(shared, PLAN.buckets + place, (tl.where(miss < PLAN.cells, PLAN.cells + miss, -1),), new)
        tl.debug_barrier()
        item = tl.where(first < base, first, _word(shared, PLAN.buckets + tl.maximum(first - base, 0)))
        store_shared(shared, PLAN.hits + item, (0 * thread + 1,), chosen & (first < PLAN.cells))
        _write(out, (token, place), -2 - item, chosen)
        earlier += total
    return tl.minimum(agreed(shared, PLAN.scalar, earlier), PLAN.cells)


@triton.jit
def _deal_cells(
    group: _Group,
    hot_table: Strided,
    held: Strided,
    order: Strided,
    reports: Reports,
    misses: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Give the misses their cells, and reorder those. Returns how many misses found one."""
    shared, thread = group.shared, tl.arange(0, _THREADS)
    earlier = 0 * thread
    for start in range(0, PLAN.cells, _THREADS):
        place, inside = start + thread, start + thread < PLAN.cells
        cell = tl.minimum(
            tl.maximum(tl.load(at(order, (group.state, place)), inside, 0).to(tl.int32), 0), PLAN.cells - 1
        )
        is_free = inside & (_word(shared, PLAN.hits + cell) == 0)
        before, total = sum_of_earlier(shared, 0, is_free.to(tl.int32))
        before += earlier
        store_shared(shared, PLAN.buckets + tl.where(is_free, before, PLAN.cells - 1 - place + before), (cell,), inside)
        tl.debug_barrier()
        earlier += total
    free = agreed(shared, PLAN.scalar, earlier)
    misses = tl.minimum(misses, free)
    for start in range(0, PLAN.cells, _THREADS):
        place = tl.minimum(start + thread, PLAN.cells - 1)
        rotated = tl.where(place < free - misses, place + misses, place - (free - misses))
        cell = _word(shared, PLAN.buckets + tl.where(place < free, rotated, PLAN.cells - 1 + free - place))
        _write(order, (group.state, start + thread), cell, start + thread < PLAN.cells)
    for start in range(0, misses, _THREADS):
        miss, inside = tl.minimum(start + thread, misses - 1), start + thread < misses
        cell, row = _word(shared, PLAN.buckets + miss), _word(shared, PLAN.keys + PLAN.cells + miss)
        entry = (group.first + miss // PLAN.k, miss % PLAN.k)
        _write(held, (group.state, cell), row, inside)
        _write(reports.miss_rows, entry, row, inside)
        _write(reports.miss_slots, entry, _slot_of(hot_table, group.request, cell, inside, PLAN), inside)
    return misses


@triton.jit
def _answer(
    group: _Group, hot_table: Strided, out: Strided, reports: Reports, token: int, misses: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Turn a token's items into slots. Returns how many positions each thread has served from cells."""
    shared, thread = group.shared, tl.arange(0, _THREADS)
    served, valid = 0 * thread, 0 * thread
    for start in range(0, PLAN.k, _THREADS):
        place, inside = start + thread, start + thread < PLAN.k
        slot = tl.load(at(out, (token, place)), inside, -1)
        item = -2 - slot
        has_cell = (item >= 0) & (item < PLAN.cells + misses)
        dealt = _word(shared, PLAN.buckets + tl.where(has_cell, tl.maximum(item - PLAN.cells, 0), 0))
        cell = tl.where(item < PLAN.cells, item, dealt)
        slot = tl.where(has_cell, _slot_of(hot_table, group.request, cell, has_cell, PLAN), tl.maximum(slot, -1))
        _write(out, (token, place), slot, inside)
        spread = slot + slot // PLAN.page_size * (PLAN.page_stride - PLAN.page_size)
        _write(reports.strided_slots, (token, place), tl.where(slot >= 0, spread, -1), inside)
        served, valid = served + has_cell.to(tl.int32), valid + (slot >= 0).to(tl.int32)
    _write(
        reports.miss_counts, (token,), tl.minimum(tl.maximum(misses - (token - group.first) * PLAN.k, 0), PLAN.k), None
    )
    if reports.counts is not None:
        tl.store(at(reports.counts, (token,)), _total(shared, valid, PLAN))
    return served


@triton.jit
def _request_of(token: tl.tensor, requests: Strided | None, valid_tokens: Strided | None, tokens: int) -> tl.tensor:
    token = tl.minimum(tl.maximum(token, 0), tokens - 1)
    request = token if requests is None else tl.load(at(requests, (token,)))
    return request if valid_tokens is None else tl.where(token < tl.load(valid_tokens.base), request, -1)


@triton.jit
def _look_up(
    table: Strided, owner: int, position: tl.tensor, owners: int, pages: int, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """The rows or slots of positions, or -1."""
    entry = position // PAGE_SIZE
    page = tl.load(at(table, (owner, entry)), (position >= 0) & (entry < pages) & (owner < owners), 0)
    return tl.where((page > 0) & (page <= 2**31 // PAGE_SIZE - 1), position + (page - entry) * PAGE_SIZE, -1)


@triton.jit
def _slot_of(hot_table: Strided, request: int, cell: tl.tensor, wanted: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    entry = cell // PLAN.page_size
    return tl.maximum(cell + (tl.load(at(hot_table, (request, entry)), wanted, 0) - entry) * PLAN.page_size, -1)


@triton.jit
def _add_wide(totals: Strided, counter: int, amount: tl.tensor) -> None:
    low = tl.atomic_add(at(totals, (counter, 0)), amount, sem="relaxed")
    tl.atomic_add(at(totals, (counter, 1)), 1, (low < 0) & (low + amount >= 0), sem="relaxed")


@triton.jit
def _total(shared: tl.tensor, values: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return agreed(shared, PLAN.scalar, sum_of_earlier(shared, 0, values)[1])


@triton.jit
def _word(shared: tl.tensor, index: tl.tensor) -> tl.tensor:
    return load_shared(shared, index, 1)[0]


@triton.jit
def _write(array: Strided | None, index: tl.tuple, values: tl.tensor, wanted: tl.tensor | None) -> None:
    if array is not None:
        tl.store(at(array, index), values, wanted)
