"""The exact top k of each row. `interop/selection_plan.py` explains the tree of maxima that a program walks down."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop import selection_plan
from ...interop.contracts import indexer as contracts
from ...interop.contracts.checks import dtype_name
from ...interop.selection_plan import Selection
from ..runtime import Strided, allocate, launch, strided, torch_op, warps_for
from ..tiles import at, await_inputs
from .windows import window_of

_FAN, _FAN_BITS = tl.constexpr(selection_plan.FAN), tl.constexpr(selection_plan.FAN_BITS)
_LEVELS, _CHUNK = tl.constexpr(selection_plan.LEVELS), tl.constexpr(selection_plan.CHUNK)
_ABSENT, _INFINITY_BITS = tl.constexpr(selection_plan.ABSENT), tl.constexpr(selection_plan.INFINITY_BITS)
_TIE_BITS, _ABOVE = tl.constexpr(selection_plan.TIE_BITS), tl.constexpr(1 << selection_plan.TIE_BITS)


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
    plan = Selection.of(columns, dtype_name(logits), out.shape[1], queries)
    width = plan.tree_width(columns)
    arguments: dict[str, Any] = {
        "logits": strided(logits),
        "starts": strided(starts),
        "ends": strided(ends),
        "tree": strided(logits.new_empty((rows, width), dtype=torch.int32)) if width else None,
        "columns": columns,
        "RUN": math.gcd(columns, selection_plan.FAN),
        "PLAN": plan,
    }
    if width:
        launch(_build_tree_kernel, (rows, triton.cdiv(columns, selection_plan.CHUNK)), warps=8, **arguments)
    warps = warps_for(selection_plan.FAN * plan.capacity, per_thread=32)
    launch(_select_top_k_kernel, (rows,), warps=warps, out=strided(out), **arguments)


@triton.jit(do_not_specialize=["columns"])
def _build_tree_kernel(
    logits: Strided,
    starts: Strided | None,
    ends: Strided,
    tree: Strided,
    columns: int,
    RUN: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.program_id(1) * _CHUNK
    await_inputs(PDL)
    start, end = window_of(starts, ends, row, columns, PLAN.queries)
    if (first < end) & (first + _CHUNK > start) & (_top_level(start, end, PLAN) > 0):
        column = first + tl.arange(0, _CHUNK)
        keys = _load_keys(logits, row, column, start, end, RUN, PLAN)
        for level in tl.static_range(1, _LEVELS + 1):
            keys = tl.max(keys.reshape(keys.shape[0] // _FAN, _FAN), 1)
            origin = (tree.strides[0] * (_FAN // 2) + first) >> _FAN_BITS * level
            tl.store(at(tree, (row, tl.multiple_of(origin, _FAN) + tl.arange(0, keys.shape[0]))), keys)


@triton.jit(do_not_specialize=["columns"])
def _select_top_k_kernel(
    logits: Strided,
    starts: Strided | None,
    ends: Strided,
    tree: Strided | None,
    out: Strided,
    columns: int,
    RUN: tl.constexpr,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, place = tl.program_id(0), tl.arange(0, PLAN.capacity)
    await_inputs(PDL)
    start, end = window_of(starts, ends, row, columns, PLAN.queries)
    if end - start <= PLAN.k:
        tl.store(at(out, (row, place)), tl.where(place < end - start, place, -1), place < PLAN.k)
    else:
        top = 0 if tree is None else _top_level(start, end, PLAN)
        floor = tl.full((), PLAN.lowest, tl.int32)
        for step in range(top + 1):
            bits = _FAN_BITS * (top - step)
            parent = (start >> bits + _FAN_BITS) + place
            if step > 0:
                # The level above left its choice in `out`. Parents past the k-th lie outside every window.
                tl.debug_barrier()
                parent = tl.load(at(out, (row, place)), place < PLAN.k, -1)
            node = parent[:, None] * _FAN + tl.arange(0, _FAN)[None, :]
            if tree is not None and bits > 0:
                inside = (node >= start >> bits) & (node <= end - 1 >> bits)
                origin = tl.multiple_of(tree.strides[0] * (_FAN // 2) >> bits, _FAN)
                wanted = (parent >= 0) & (parent * _FAN <= end - 1 >> bits)
                keys = tl.where(inside, tl.load(at(tree, (row, origin + node)), wanted[:, None]), _ABSENT)
            else:
                keys = _load_keys(logits, row, node, start, end, RUN, PLAN)
            children = _by_child(keys)
            floor, ties = _threshold(children, floor, PLAN)
            _store_chosen(out, row, parent * _FAN - tl.where(bits > 0, 0, start), children, floor, ties)


@triton.jit
def _top_level(start: tl.tensor, end: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The lowest level whose parents in a window all fit a program."""
    level = 0
    for above in tl.static_range(1, _LEVELS + 1):
        level += ((end - 1 >> _FAN_BITS * above) - (start >> _FAN_BITS * above) >= PLAN.capacity).to(tl.int32)
    return level


@triton.jit
def _load_keys(
    logits: Strided,
    row: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    RUN: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    # A mask that follows the window's edges would split each 16-byte load in four.
    wanted = column.to(tl.uint32) < (tl.cdiv(end, RUN) * RUN).to(tl.uint32)
    bits = tl.load(at(logits, (row, column)), wanted).to(tl.float32).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    keys = tl.where(bits < 0, -(magnitude >> PLAN.shift), magnitude >> PLAN.shift)
    keys = tl.where(magnitude > _INFINITY_BITS, PLAN.lowest, keys)
    return tl.where((column >= start) & (column < end), keys, _ABSENT)


@triton.jit
def _threshold(keys: tl.tuple, low: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """From a key that at least k reach: one that at most k exceed, and how many that equal it are to be chosen."""
    high = tl.max(tl.maximum(tl.maximum(keys[0], keys[1]), tl.maximum(keys[2], keys[3])), 0)
    ties = tl.full((), PLAN.k, tl.int32)
    pivot = high - tl.minimum(high - _middle(low, high), PLAN.reach)
    while low < high:
        reached = [(each >= pivot).to(tl.int32) for each in keys]
        count = tl.sum(reached[0] + reached[1] + reached[2] + reached[3], 0)
        low = tl.where(count >= PLAN.k, pivot, low)
        high = tl.where(count > PLAN.k, high, tl.where(count == PLAN.k, pivot, pivot - 1))
        ties = tl.where(count > PLAN.k, ties, tl.where(count == PLAN.k, PLAN.k, PLAN.k - count))
        pivot = _middle(low, high)
    return low, ties


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded up. The sum might overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _store_chosen(
    out: Strided, row: tl.tensor, first: tl.tensor, keys: tl.tuple, threshold: tl.tensor, ties: tl.tensor
) -> None:
    """Store, in their order, the nodes above the threshold and the first `ties` of those that equal it."""
    marks = [tl.where(each > threshold, _ABOVE, (each == threshold).to(tl.int32)) for each in keys]
    sums = marks[0] + marks[1] + marks[2] + marks[3]
    before = tl.cumsum(sums, 0) - sums
    for child in tl.static_range(_FAN):
        tied = before & _ABOVE - 1
        chosen = marks[child] > tl.where(tied < ties, 0, 1)
        tl.store(at(out, (row, (before >> _TIE_BITS) + tl.minimum(tied, ties))), first + child, chosen)
        before += marks[child]


@triton.jit
def _by_child(keys: tl.tensor) -> tl.tuple:
    """A vector for each column. Scattered as one tile, a node's children would first be dealt to four threads."""
    even, odd = tl.split(keys.reshape(keys.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
