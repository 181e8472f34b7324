"""The exact top k of each row.

A GPU's program walks down a tree of maxima, as `interop/selection_plan.py` explains. A TPU cannot gather, but holds a
whole row, so there and in the interpreter the same search runs once, on the leaves.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import indexer as contracts
from ...interop.selection_plan import ABSENT, CHUNK, FAN, FAN_BITS, INFINITY_BITS, LEVELS, TIE_BITS, Selection
from ..targets import dispatch
from ..targets.base import LIST, Block, Buffer, Program, Ref, Target, divide, iota, output_buffer
from ..targets.gpu import Access, GpuProgram
from ..targets.lanes import load_columns, reduce_lanes
from .windows import window_of

_LINE = LIST[1]


def select_top_k(
    logits: Array, ends: Array, *, k: int, starts: Array | None = None, queries: int = 1, out: Array | None = None
) -> Array:
    """The ascending int32 positions of the `k` largest in a window of each row of float `logits`, padded with -1."""
    results = contracts.select_top_k(**locals())
    plan = Selection.of(logits.shape[1], logits.dtype.name, k, queries)
    return dispatch(_select_top_k, results, logits, starts, ends, out, plan=plan)


def _select_top_k(
    target: Target, logits: Array, starts: Array | None, ends: Array, out: Array | None, *, plan: Selection
) -> Array:
    if target.is_gpu:
        return _down_the_tree(target, logits, [starts, ends], out, plan)
    return _from_whole_rows(target, logits, [starts, ends], plan)


def _down_the_tree(
    target: Target, logits: Array, bounds: Sequence[Array | None], out: Array | None, plan: Selection
) -> Array:
    rows, columns = logits.shape
    tree = _build_tree(target, logits, bounds, plan) if plan.tree_width(columns) else None

    def select_top_k_kernel(p: GpuProgram, starts: Ref, ends: Ref, logits: Ref, tree: Ref | None, out: Ref) -> None:
        start, end = window_of(starts, ends, p.ids[0], columns, plan.queries)
        top = 0 if tree is None else _top_level(start, end, plan)

        def descend(step: Array, floor: Array) -> Array:
            bits, place = FAN_BITS * (top - step), iota((1, plan.capacity), 1)
            parent = (start >> bits + FAN_BITS) + place
            if tree is not None:

                def chosen_above() -> Array:
                    p.synchronize()
                    # Parents past the k-th lie outside every window.
                    return jnp.where(place < plan.k, load_columns(p, out, place, 1)[0], columns)

                parent = lax.cond(step > 0, chosen_above, lambda: parent)

            def leaves() -> list[Array]:
                return [_keys_of(values, plan) for values in _load_children(p, logits, parent * FAN)]

            def maxima() -> list[Array]:
                assert tree is not None
                return _load_children(p, tree, (tree.shape[1] * (FAN // 2) >> bits) + parent * FAN)

            loaded = leaves() if tree is None else lax.cond(bits > 0, maxima, leaves)
            keys = _within(loaded, parent * FAN, start >> bits, end - 1 >> bits)
            threshold, ties = _threshold(p, keys, floor, plan)
            first = parent * FAN - start * (bits == 0).astype(jnp.int32)
            for child, (chosen, slot) in enumerate(_places(p, keys, threshold, ties, 0)[0]):
                _scatter(p, out, slot, first + child, chosen)
            return threshold

        @pl.when(end - start <= plan.k)
        def _() -> None:
            place = iota((1, plan.capacity), 1)
            _scatter(p, out, place, jnp.where(place < end - start, place, -1), place < plan.k)

        lax.fori_loop(0, (top + 1) * (end - start > plan.k).astype(jnp.int32), descend, jnp.int32(plan.lowest))

    [positions] = target.launch(
        select_top_k_kernel,
        grid=(rows,),
        tile=LIST,
        scalars=bounds,
        inputs=[_row_block(logits), None if tree is None else _row_block(tree)],
        outputs=[_row_block(output_buffer(out, (rows, plan.k), jnp.int32))],
    )
    return positions


def _build_tree(target: Target, logits: Array, bounds: Sequence[Array | None], plan: Selection) -> Array:
    rows, columns = logits.shape
    width = plan.tree_width(columns)

    def build_tree_kernel(p: GpuProgram, starts: Ref, ends: Ref, logits: Ref, tree: Ref) -> None:
        (start, end), first = window_of(starts, ends, p.ids[0], columns, plan.queries), p.ids[1] * CHUNK

        @pl.when((first < end) & (first + CHUNK > start) & (_top_level(start, end, plan) > 0))
        def _() -> None:
            lane = iota((1, CHUNK // FAN), 1)
            column = first + lane * FAN
            keys = [_keys_of(values, plan) for values in _load_children(p, logits, column)]
            maxima = functools.reduce(jnp.maximum, _within(keys, column, start, end - 1))
            for level in range(1, LEVELS + 1):
                span, entry = FAN ** (level - 1), width * (FAN // 2) + column >> FAN_BITS * level
                _scatter(
                    p, tree, entry, reduce_lanes(p, "max", maxima, span), lane & span - 1 == 0 if span > 1 else None
                )

    [tree] = target.launch(
        build_tree_kernel,
        grid=(rows, pl.cdiv(columns, CHUNK)),
        tile=LIST,
        scalars=bounds,
        inputs=[_row_block(logits)],
        outputs=[_row_block(jax.ShapeDtypeStruct((rows, width), jnp.int32))],
    )
    return tree


def _from_whole_rows(target: Target, logits: Array, bounds: Sequence[Array | None], plan: Selection) -> Array:
    rows, columns = logits.shape

    def select_top_k_kernel(p: Program, starts: Ref, ends: Ref, logits: Ref, out: Ref) -> None:
        (start, end), lane = window_of(starts, ends, p.ids[0], columns, plan.queries), iota(LIST, 1)

        def keys_in(ref: Ref, first: Array | int) -> list[Array]:
            return _within([_keys_of(p.load(ref), plan)], first + iota(ref.shape, 1), start, end - 1)

        def place_line(line: Array, before: Array) -> Array:
            keys = keys_in(_line(logits, line), line * _LINE)
            [(chosen, slot)], after = _places(p, keys, threshold, ties, before)
            # A line's slots are adjacent, so they fall in two lines of the result.
            first = divide(p.reduce("min", slot), _LINE)
            for target_line in (first, first + 1):
                target_line = jnp.minimum(target_line, out.shape[1] // _LINE - 1)
                wanted = jnp.broadcast_to(jnp.where(chosen, slot - target_line * _LINE, -1), (_LINE, _LINE)).T
                position = line * _LINE - start + iota(wanted.shape, 0)
                found = jnp.max(jnp.where(wanted == iota(wanted.shape, 1), position, -1), 0, keepdims=True)
                p.store(_line(out, target_line), jnp.maximum(p.load(_line(out, target_line)), found))
            return jnp.full_like(lane, p.reduce("max", after))

        threshold, ties = _threshold(p, keys_in(logits, 0), jnp.int32(plan.lowest), plan)
        p.store(out, jnp.full(out.shape, -1, jnp.int32))
        lax.fori_loop(divide(start, _LINE), divide(end + _LINE - 1, _LINE), place_line, jnp.zeros_like(lane))

    def whole(array: Buffer) -> Block:
        return Block(array, (None, 1, pl.cdiv(array.shape[2], _LINE) * _LINE), lambda row, *_: (row, 0, 0))

    [positions] = target.launch(
        select_top_k_kernel,
        grid=(rows,),
        tile=LIST,
        scalars=bounds,
        inputs=[whole(logits.reshape(rows, 1, columns))],
        outputs=[whole(jax.ShapeDtypeStruct((rows, 1, plan.k), jnp.int32))],
    )
    return positions.reshape(rows, plan.k)


def _threshold(p: Program, keys: Sequence[Array], low: Array, plan: Selection) -> tuple[Array, Array]:
    """From a key that no chosen one is below: one that at most k exceed, and how many equals are to be chosen."""

    def middle(low: Array, high: Array) -> Array:
        return (low | high) - ((low ^ high) >> 1)  # The mean, rounded up. The sum might overflow.

    def narrow(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, pivot, ties = state
        count = p.reduce("sum", functools.reduce(jnp.add, [(each >= pivot).astype(jnp.int32) for each in keys]))
        short = (count < plan.k).astype(jnp.int32)
        low = jnp.where(count < plan.k, low, pivot)
        high = jnp.where(count > plan.k, high, pivot - short)
        return low, high, middle(low, high), jnp.where(count > plan.k, ties, plan.k - count * short)

    high = jnp.maximum(p.reduce("max", functools.reduce(jnp.maximum, keys)), low)
    pivot = high - jnp.minimum(high - middle(low, high), plan.reach)
    first: tuple[Array, ...] = (low, high, pivot, jnp.int32(plan.k))
    low, _, _, ties = lax.while_loop(lambda state: state[0] < state[1], narrow, first)
    return low, ties


def _places(
    p: Program, keys: Sequence[Array], threshold: Array, ties: Array, earlier: Array | int
) -> tuple[list[tuple[Array, Array]], Array]:
    """For lists of interleaved candidates, which are chosen and their slots in the result. Also the running counts."""
    marks = [
        ((each > threshold).astype(jnp.int32) << TIE_BITS) + (each == threshold).astype(jnp.int32) for each in keys
    ]
    sums = functools.reduce(jnp.add, marks)
    before, places = earlier + p.prefix_sum(sums) - sums, []
    for each, mark in zip(keys, marks, strict=True):
        tied = before & (1 << TIE_BITS) - 1
        chosen = (each > threshold) | (each == threshold) & (tied < ties)
        places.append((chosen, (before >> TIE_BITS) + jnp.minimum(tied, ties)))
        before += mark
    # Ties past those that are chosen need no counting, and a whole row's would overflow their bits.
    return places, before - jnp.maximum((before & (1 << TIE_BITS) - 1) - ties, 0)


def _top_level(start: Array, end: Array, plan: Selection) -> Array:
    """The lowest level whose parents in a window all fit a program."""
    shifts = range(FAN_BITS, FAN_BITS * (LEVELS + 1), FAN_BITS)
    overflows = [((end - 1 >> bits) - (start >> bits) >= plan.capacity).astype(jnp.int32) for bits in shifts]
    return functools.reduce(jnp.add, overflows)


def _keys_of(values: Array, plan: Selection) -> Array:
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    keys = jnp.where(bits < 0, -(magnitude >> plan.shift), magnitude >> plan.shift)
    return jnp.where(magnitude > INFINITY_BITS, plan.lowest, keys)


def _within(keys: Sequence[Array], first: Array, low: Array, high: Array) -> list[Array]:
    """Drop the keys of nodes outside `[low, high]`. Those of list `i` are nodes `first + i`."""
    return [jnp.where((first >= low - i) & (first <= high - i), each, ABSENT) for i, each in enumerate(keys)]


def _load_children(p: Program, row: Ref, first: Array) -> list[Array]:
    run = math.gcd(row.shape[1], FAN)
    return [each for child in range(0, FAN, run) for each in load_columns(p, row, first + child, run)]


def _scatter(p: GpuProgram, row: Ref, column: Array, values: Array, valid: Array | None) -> None:
    p.scatter(Access(row.ref, (1, column.shape[1]), (p.ids[0], column), valid, run=1, ways=1), [values])


def _row_block(array: Buffer) -> Block:
    return Block(array, (1, array.shape[1]), lambda row, *_: (row, 0))


def _line(row: Ref, line: Array) -> Ref:
    return row.at[:, pl.ds(pl.multiple_of(line * _LINE, _LINE), _LINE)]
