"""The exact top k of each row, as `interop/plans/selection.py` explains."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import indexer as contracts
from ...interop.plans import selection as selection_plan
from ...interop.plans.selection import Selection
from ...interop.replay import replayed
from ..runtime import Strided, allocate, device_of, launch, strided, torch_op
from ..threads import (
    agreed,
    append_shared,
    call_into_l2,
    count_shared,
    count_true,
    load_shared,
    shared_words,
    spilled_words,
    store_shared,
    sum_of_earlier,
)
from ..tiles import at, await_inputs
from .windows import Window, first_column, key_of, keys_in, load_run, load_tile, window_in, within

__all__ = ["select_top_k"]

_ABSENT = tl.constexpr(selection_plan.ABSENT)
_DIGIT_BITS, _BINS = tl.constexpr(selection_plan.DIGIT_BITS), tl.constexpr(selection_plan.BINS)
_RUN, _LISTED = tl.constexpr(selection_plan.RUN), tl.constexpr(selection_plan.LISTED)
_SAMPLES, _MARGIN = tl.constexpr(selection_plan.SAMPLES), tl.constexpr(selection_plan.MARGIN)
_SUMS, _VERDICT = tl.constexpr(selection_plan.SUMS), tl.constexpr(selection_plan.VERDICT)
_WORDS = tl.constexpr(selection_plan.WORDS)
_PART_COUNT, _PART_WORDS = tl.constexpr(selection_plan.PART_COUNT), tl.constexpr(selection_plan.PART_WORDS)
_REGISTERS = 64


@replayed
def select_top_k(
    logits: Tensor, ends: Tensor, *, k: int, starts: Tensor | None = None, queries: int = 1, out: Tensor | None = None
) -> Tensor:
    """The ascending int32 positions of the `k` largest in a window of each row of float `logits`, padded with -1."""
    [result] = contracts.select_top_k(logits, ends, k=k, starts=starts, queries=queries, out=out)
    out = allocate(result, out, logits)
    _select_top_k(logits, starts, ends, out, queries)
    return out


@torch_op("out")
def _select_top_k(logits: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor, queries: int) -> None:
    rows, columns = logits.shape
    plan = Selection.of(rows, columns, out.shape[1], queries, device_of(logits).processors)
    dense = logits.dtype == torch.float32 and logits.stride(1) == 1 and device_of(logits).capability > 0
    lists = out.new_empty((rows, plan.parts * selection_plan.PART_WORDS)) if plan.parts > 1 else None
    arguments: dict[str, Any] = {
        "warps": plan.threads // 32,
        "registers": _REGISTERS,
        "logits": strided(logits),
        "starts": strided(starts),
        "ends": strided(ends),
        "lists": strided(lists),
        "spilled": spilled_words(logits, rows * plan.parts, selection_plan.WORDS),
        "columns": columns,
        "WHOLE_RUNS": dense and not (logits.data_ptr() % 16 or logits.stride(0) % 4 or columns % 4),
        "PLAN": plan,
    }
    if lists is not None:
        launch(_sift_parts_kernel, (rows * plan.parts,), **arguments)
    launch(_select_top_k_kernel, (rows,), out=strided(out), **arguments)


@triton.jit(do_not_specialize=["columns"])
def _sift_parts_kernel(
    logits: Strided,
    starts: Strided | None,
    ends: Strided,
    lists: Strided,
    spilled: Strided | None,
    columns: int,
    WHOLE_RUNS: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, part = tl.program_id(0) // PLAN.parts, tl.program_id(0) % PLAN.parts
    shared, own = shared_words(spilled, _WORDS), at(lists, (row, part * _PART_WORDS))
    await_inputs(PDL)
    window = window_in(logits, starts, ends, row, columns, PLAN)
    if window.tiles > 1:
        begin, stop = part * window.tiles // PLAN.parts, (part + 1) * window.tiles // PLAN.parts
        listed = _sift(shared, window, begin, stop, WHOLE_RUNS, PLAN)
        tl.store(own + _PART_COUNT, listed)
        words = 2 * tl.minimum(listed, _LISTED)
        for first in range(0, words, PLAN.threads):
            word = tl.minimum(first + tl.arange(0, PLAN.threads), words - 1)
            tl.store(own + word, load_shared(shared, word, 1)[0])


@triton.jit(do_not_specialize=["columns"])
def _select_top_k_kernel(
    logits: Strided,
    starts: Strided | None,
    ends: Strided,
    lists: Strided | None,
    out: Strided,
    spilled: Strided | None,
    columns: int,
    WHOLE_RUNS: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, thread, shared = tl.program_id(0), tl.arange(0, PLAN.threads), shared_words(spilled, _WORDS)
    await_inputs(PDL)
    window = window_in(logits, starts, ends, row, columns, PLAN)
    start, end = window.start, window.end
    if spilled is None:  # Without `starts`, this need not wait for the window.
        call_into_l2(at(window.row, (tl.minimum(first_column(window, 0, PLAN), columns - 1),)))
    if end - start > PLAN.k:
        listed = tl.full((), 0, tl.int32)
        if PLAN.sifts:  # noqa: SIM102
            if window.tiles > 1:
                listed = _choose_by_sifting(shared, window, lists, WHOLE_RUNS, PLAN)
        if (listed < PLAN.k) | (listed > _LISTED):
            _choose_from_window(shared, window, WHOLE_RUNS, PLAN)
        tl.debug_barrier()
    for first in tl.static_range(0, tl.constexpr(PLAN.k), tl.constexpr(PLAN.threads)):
        place = first + thread
        position = tl.where(end - start > PLAN.k, load_shared(shared, place, 1)[0] - start, place)
        tl.store(at(out, (row, place)), tl.where(place < end - start, position, -1), place < PLAN.k)


@triton.jit
def _sift(
    shared: tl.tensor, window: Window, begin: int, stop: int, WHOLE_RUNS: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """List, in order, some tiles' logits above a floor, and their columns. Returns how many, even if too many."""
    thread, length = tl.arange(0, PLAN.threads), window.end - window.start
    sample: tl.tuple = ()
    for first in tl.static_range(0, _SAMPLES // _RUN, tl.constexpr(PLAN.threads)):
        run = (first + thread) * ((window.end - window.origin) // _RUN - 1) // (_SAMPLES // _RUN) + 1
        sample += load_run(window, window.origin + run * _RUN, WHOLE_RUNS)
    tile = load_tile(window, begin, WHOLE_RUNS, PLAN)
    rank = tl.minimum(PLAN.sampled[0] // length + _MARGIN, PLAN.sampled[1] // length)
    limit, _, _ = _find_limit(shared, [key_of(each) for each in sample], rank, rank >> 4, None, False, PLAN)
    floor = tl.where(limit < 0, -1 - limit, (limit + 1) | -(2**31)).to(tl.float32, bitcast=True)

    listed = tl.zeros_like(thread)
    for step in range(begin, stop):
        following = load_tile(window, tl.minimum(step + 1, stop - 1), WHOLE_RUNS, PLAN)
        # With every bit set, a logit is NaN, which exceeds nothing.
        chosen = [each.to(tl.float32, bitcast=True) > floor for each in within(tile, window, step, -1, PLAN)]
        before, total = sum_of_earlier(shared, _SUMS + 32 * (step & 1), count_true(shared, chosen))
        entries: tl.tuple = ()
        for i in tl.static_range(len(tile)):
            entries += (tile[i], first_column(window, step, PLAN) + i)
        has_room = listed + before < _LISTED
        append_shared(shared, 2 * (listed + before), entries, [flag & has_room for flag in chosen])
        listed, tile = listed + total, following
    return agreed(shared, _VERDICT + 3, listed)


@triton.jit
def _choose_by_sifting(
    shared: tl.tensor, window: Window, lists: Strided | None, WHOLE_RUNS: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Returns how many logits the sift found. Unless those are from k to `_LISTED`, nothing is chosen."""
    counts: tl.tuple = ()
    if lists is None:
        counts += (_sift(shared, window, 0, window.tiles, WHOLE_RUNS, PLAN),)
    else:
        for part in tl.static_range(tl.constexpr(PLAN.parts)):
            counts += (tl.load(at(lists, (tl.program_id(0), part * _PART_WORDS + _PART_COUNT))),)
    listed, first = _total(counts), tl.arange(0, PLAN.threads) * PLAN.own_listed
    if (listed >= PLAN.k) & (listed <= _LISTED):
        keys: tl.tuple = ()
        columns: tl.tuple = ()
        for i in tl.static_range(0, tl.constexpr(PLAN.own_listed), 2):
            if lists is None:
                words = load_shared(shared, 2 * tl.minimum(first + i, _LISTED), 4)
            else:
                words = _load_from_parts(lists, counts, first + i) + _load_from_parts(lists, counts, first + i + 1)
            for j in tl.static_range(2):
                keys += (tl.where(first < listed - (i + j), key_of(words[2 * j]), _ABSENT),)
                columns += (words[2 * j + 1],)
        tl.debug_barrier()
        limit, ties, surplus = _find_limit(shared, keys, PLAN.k, 0, None, False, PLAN)
        _place(shared, keys, columns, 0, limit, ties + 0 * first, surplus, 0 * first)
    return listed


@triton.jit
def _load_from_parts(lists: Strided, counts: tl.tuple, entry: tl.tensor) -> tl.tuple:
    """A logit's bits and its column, from the parts' lists taken end to end."""
    place, end = 2 * entry, 0
    for part in tl.static_range(len(counts) - 1):
        end += counts[part]
        place += tl.where(entry >= end, _PART_WORDS - 2 * counts[part], 0)
    pointers, wanted = at(lists, (tl.program_id(0), place)), entry < _total(counts)
    return tl.load(pointers, wanted), tl.load(pointers + 1, wanted)


@triton.jit
def _choose_from_window(shared: tl.tensor, window: Window, WHOLE_RUNS: tl.constexpr, PLAN: tl.constexpr) -> None:
    keys, placed = keys_in(load_tile(window, 0, WHOLE_RUNS, PLAN), window, 0, PLAN), 0 * tl.arange(0, PLAN.threads)
    limit, ties, surplus = _find_limit(shared, keys, PLAN.k, 0, window, WHOLE_RUNS, PLAN)
    ties += placed
    for step in range(window.tiles):
        if step > 0:
            keys = keys_in(load_tile(window, step, WHOLE_RUNS, PLAN), window, step, PLAN)
        columns: tl.tuple = ()
        for i in tl.static_range(len(keys)):
            columns += (first_column(window, step, PLAN) + i,)
        ties, placed = _place(shared, keys, columns, step, limit, ties, surplus, placed)


@triton.jit
def _find_limit(
    shared: tl.tensor,
    keys: tl.tuple,
    rank: int,
    slack: int,
    window: Window | None,
    WHOLE_RUNS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """A limit that `rank` keys and a `surplus` do not exceed, and between those, how many of its equals are wanted.

    The surplus is at most `slack`, unless keys that equal the limit make it more. `keys` are a window's first tile.
    """
    OWN: tl.constexpr = _BINS // PLAN.threads
    first = tl.arange(0, PLAN.threads) * OWN
    zeros: tl.tuple = ()
    for _ in tl.static_range(OWN):
        zeros += (0 * first,)
    store_shared(shared, first, zeros, first >= 0)
    tl.debug_barrier()
    low, shift, wanted = tl.full((), -(2**31), tl.int32), tl.full((), 32, tl.int32), tl.full((), 0, tl.int32) + rank
    surplus = wanted + slack
    while (shift > 0) & (surplus > slack):
        shift = tl.maximum(shift - _DIGIT_BITS, 0)
        _count_digits(shared, keys, low, shift)
        if window is not None:
            for step in range(1, window.tiles):
                _count_digits(
                    shared, keys_in(load_tile(window, step, WHOLE_RUNS, PLAN), window, step, PLAN), low, shift
                )
        tl.debug_barrier()
        counts = load_shared(shared, first, OWN)
        store_shared(shared, first, zeros, first >= 0)
        left = wanted - sum_of_earlier(shared, _SUMS, _total(counts))[0]
        for i in tl.static_range(OWN):
            store_shared(shared, _VERDICT, (first + i, left, counts[i] - left, left), (left > 0) & (left <= counts[i]))
            left -= counts[i]
        tl.debug_barrier()
        verdict = load_shared(shared, _VERDICT, 4)
        low, wanted, surplus = low + (verdict[0] << shift), verdict[1], verdict[2]
    return low + ((1 << shift) - 1), wanted, surplus


@triton.jit
def _count_digits(shared: tl.tensor, keys: tl.tuple, low: tl.tensor, shift: tl.tensor) -> None:
    for i in tl.static_range(len(keys)):
        count_shared(shared, ((keys[i] - low).to(tl.uint32) >> shift.to(tl.uint32)).to(tl.int32), _BINS)


@triton.jit
def _place(
    shared: tl.tensor,
    keys: tl.tuple,
    columns: tl.tuple,
    step: int,
    limit: tl.tensor,
    ties: tl.tensor,
    surplus: tl.tensor,
    placed: tl.tensor,
) -> tl.tuple:
    """Add a tile's chosen columns to the result. Returns the `ties` still wanted, and how many are now `placed`."""
    sums = _SUMS + 32 * (step & 1)
    if surplus > 0:
        tied, total = sum_of_earlier(shared, sums + 64, count_true(shared, [key == limit for key in keys]))
        kept: tl.tuple = ()
        for i in tl.static_range(len(keys)):
            tied += (keys[i] == limit).to(tl.int32)
            kept += (tl.where((keys[i] == limit) & (tied > ties), _ABSENT, keys[i]),)
        keys, ties = kept, ties - total
    chosen = [key <= limit for key in keys]
    before, total = sum_of_earlier(shared, sums, count_true(shared, chosen))
    append_shared(shared, placed + before, columns, chosen)
    return ties, placed + total


@triton.jit
def _total(terms: tl.tuple) -> tl.tensor:
    total = terms[0]
    for i in tl.static_range(1, len(terms)):
        total += terms[i]
    return total
