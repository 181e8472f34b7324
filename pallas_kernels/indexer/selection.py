"""The exact top k of each row. `interop/plans/selection.py` explains how a GPU finds it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import indexer as contracts
from ...interop.plans.selection import (
    ABSENT,
    BINS,
    DIGIT_BITS,
    LISTED,
    MARGIN,
    PART_COUNT,
    PART_WORDS,
    RUN,
    SAMPLES,
    SUMS,
    VERDICT,
    WORDS,
    Selection,
)
from ..quantization.codes import bits_of
from ..targets import dispatch
from ..targets.base import Block, Ref, Scalar, Target, divide, output_buffer
from ..targets.gpu import Access
from ..targets.threads import GpuThreads, launch_threads
from .whole_rows import from_whole_rows
from .windows import key_of, window_of

__all__ = ["select_top_k"]

# A few adjacent elements of each thread.
type Tile = list[Array]


def select_top_k(
    logits: Array, ends: Array, *, k: int, starts: Array | None = None, queries: int = 1, out: Array | None = None
) -> Array:
    """The ascending int32 positions of the `k` largest in a window of each row of float `logits`, padded with -1."""
    results = contracts.select_top_k(**locals())
    return dispatch(_select_top_k, results, logits, starts, ends, out, k=k, queries=queries)


class _Window(NamedTuple):
    """Columns `[start, end)` of a row. Its tiles begin at `origin`, which is aligned."""

    threads: GpuThreads
    plan: Selection
    logits: Ref
    row: Scalar
    start: Array
    end: Array
    origin: Scalar

    @staticmethod
    def of(threads: GpuThreads, plan: Selection, logits: Ref, row: Scalar, starts: Ref, ends: Ref) -> "_Window":
        start, end = window_of(starts, ends, row, logits.shape[1], plan.queries)
        return _Window(threads, plan, logits.ref, row, start, end, 0 if starts is None else start & -RUN)

    @property
    def tiles(self) -> Array:
        return divide(self.end - self.origin + self.plan.tile - 1, self.plan.tile)

    def first_column(self, step: Scalar) -> Array:
        return self.origin + step * self.plan.tile + self.threads.index * self.plan.own

    def load_run(self, column: Array) -> Tile:
        """The bits of adjacent logits, as float32. Those past the row's end hold anything."""
        p, run, loaded = self.threads.p, math.gcd(self.logits.shape[1], RUN), list[Array]()
        for first in range(0, RUN, run):
            index = (self.row, jnp.minimum(column + first, self.logits.shape[1] - run))
            loaded += p.gather(Access(self.logits, (1, column.size), index, None, run, run))
        return [bits_of(logit.astype(jnp.float32)) for logit in loaded]

    def load(self, step: Scalar) -> Tile:
        return [
            bits for first in range(0, self.plan.own, RUN) for bits in self.load_run(self.first_column(step) + first)
        ]

    def within(self, tile: Tile, step: Scalar, outside: int) -> Tile:
        """Replace what is outside the window, which only its first and last tiles can have."""

        def masked() -> Tile:
            position, length = self.first_column(step) - self.start, (self.end - self.start).astype(jnp.uint32)
            return [jnp.where((position + i).astype(jnp.uint32) < length, each, outside) for i, each in enumerate(tile)]

        first = self.origin + step * self.plan.tile
        return lax.cond((first < self.start) | (first + self.plan.tile > self.end), masked, lambda: tile)

    def keys(self, step: Scalar) -> Tile:
        return self.within([*map(key_of, self.load(step))], step, ABSENT)


class _Limit(NamedTuple):
    """The wanted keys and a `surplus` of others do not exceed `key`. Of those equal to it, `ties` are wanted."""

    key: Array
    ties: Array
    surplus: Array


def _select_top_k(
    target: Target, logits: Array, starts: Array | None, ends: Array, out: Array | None, *, k: int, queries: int
) -> Array:
    if not target.is_gpu:
        return from_whole_rows(target, logits, [starts, ends], k, queries)
    rows, columns = logits.shape
    plan = Selection.of(rows, columns, k, queries, target.processors)
    launch = functools.partial(
        launch_threads, target, threads=plan.threads, words=WORDS, bins=BINS, scalars=[starts, ends]
    )

    def sift_parts_kernel(threads: GpuThreads, starts: Ref, ends: Ref, logits: Ref, lists: Ref) -> None:
        row, part = divide(threads.p.ids[0], plan.parts), threads.p.ids[0] & plan.parts - 1
        window = _Window.of(threads, plan, logits, row, starts, ends)
        pl.when(window.tiles > 1)(lambda: _sift_part(window, part, lists.ref))

    def select_top_k_kernel(threads: GpuThreads, starts: Ref, ends: Ref, logits: Ref, lists: Ref, out: Ref) -> None:
        window = _Window.of(threads, plan, logits, threads.p.ids[0], starts, ends)
        start, end = window.start, window.end
        # Without `starts`, this need not wait for the window.
        threads.prefetch(logits.ref, (window.row, jnp.minimum(window.first_column(0), columns - 1)))

        def store(position: Callable[[Array], Array]) -> None:
            for first in range(0, plan.k, plan.threads):
                place = first + threads.index
                access = Access(out.ref, (1, place.size), (window.row, place), place < plan.k, run=1, ways=1)
                threads.p.scatter(access, [position(place)])

        def choose() -> None:
            listed = jnp.int32(0)
            if plan.sifts:
                listed = lax.cond(window.tiles > 1, lambda: _choose_by_sifting(window, lists), lambda: window.tiles - 1)
            pl.when((listed < plan.k) | (listed > LISTED))(lambda: _choose_from_window(window))
            threads.barrier()
            store(lambda place: threads.load(place, 1)[0] - start)

        lax.cond(end - start > plan.k, choose, lambda: store(lambda place: jnp.where(place < end - start, place, -1)))

    lists = None
    if plan.parts > 1:
        scratch = Block(jax.ShapeDtypeStruct((rows, plan.parts * PART_WORDS), jnp.int32))
        lists = Block(*launch(sift_parts_kernel, programs=rows * plan.parts, inputs=[Block(logits)], outputs=[scratch]))
    result = Block(output_buffer(out, (rows, k), jnp.int32))
    return launch(select_top_k_kernel, programs=rows, inputs=[Block(logits), lists], outputs=[result])[0]


def _sift(window: _Window, begin: Scalar, stop: Array) -> Array:
    """List, in order, some tiles' logits above a floor, and their columns. Returns how many, even if too many."""
    (threads, plan, _, _, start, end, origin), sample = window, []
    for first in range(0, SAMPLES // RUN, plan.threads):
        run = ((first + threads.index) * (divide(end - origin, RUN) - 1) >> (SAMPLES // RUN).bit_length() - 1) + 1
        sample += window.load_run(origin + run * RUN)
    tile = window.load(begin)
    rank = jnp.minimum(divide(plan.sampled[0], end - start) + MARGIN, divide(plan.sampled[1], end - start))
    limit = jnp.full_like(threads.index, _find_limit(threads, plan, [*map(key_of, sample)], rank, rank >> 4).key)
    floor = lax.bitcast_convert_type(jnp.where(limit < 0, -1 - limit, limit + 1 | -(2**31)), jnp.float32)

    def sift_tile(step: Array, state: tuple[Array, Tile]) -> tuple[Array, Tile]:
        (listed, tile), following = state, window.load(jnp.minimum(step + 1, stop - 1))
        # With every bit set, a logit is NaN, which exceeds nothing.
        chosen = [lax.bitcast_convert_type(bits, jnp.float32) > floor for bits in window.within(tile, step, -1)]
        before, total = threads.sum_of_earlier(SUMS + 32 * (step & 1), threads.count_true(chosen))
        entries = [(bits, window.first_column(step) + i) for i, bits in enumerate(tile)]
        has_room = listed + before < LISTED
        threads.append(2 * (listed + before), entries, [flag & has_room for flag in chosen])
        return listed + total, following

    return threads.agreed(VERDICT + 3, lax.fori_loop(begin, stop, sift_tile, (threads.zeros(), tile))[0])


def _sift_part(window: _Window, part: Scalar, lists: Ref) -> None:
    threads, plan, origin = window.threads, window.plan, part * PART_WORDS

    def store(place: Array, words: Tile, wanted: Array) -> None:
        threads.p.scatter(
            Access(lists, (1, place.size), (window.row, origin + place), wanted, len(words), len(words)), words
        )

    listed = _sift(window, divide(part * window.tiles, plan.parts), divide((part + 1) * window.tiles, plan.parts))
    store(PART_COUNT + threads.index, [threads.index + listed], threads.index == 0)

    @pl.loop(0, divide(jnp.minimum(listed, LISTED) + plan.threads - 1, plan.threads))
    def _(turn: Array) -> None:
        entry = turn * plan.threads + threads.index
        store(2 * entry, threads.load(2 * jnp.minimum(entry, LISTED), 2), entry < jnp.minimum(listed, LISTED))


def _choose_by_sifting(window: _Window, lists: Ref) -> Array:
    """Returns how many logits the sift found. Unless those are from k to `LISTED`, nothing is chosen."""
    threads, plan, first = window.threads, window.plan, window.threads.index * window.plan.own_listed
    if lists is None:
        counts = [_sift(window, 0, window.tiles)]
    else:
        counts = [lists.ref[window.row, part * PART_WORDS + PART_COUNT] for part in range(plan.parts)]
    *earlier, listed = itertools.accumulate(counts)

    def load_pair(i: int) -> Sequence[Array]:
        if lists is None:
            return threads.load(2 * jnp.minimum(first + i, LISTED), 4)
        return [
            word for entry in (first + i, first + i + 1) for word in load_from_parts(jnp.minimum(entry, listed - 1))
        ]

    def load_from_parts(entry: Array) -> Sequence[Array]:
        gaps = (jnp.where(entry >= end, PART_WORDS - 2 * count, 0) for end, count in zip(earlier, counts, strict=False))
        return threads.p.gather(Access(lists.ref, (1, entry.size), (window.row, sum(gaps, 2 * entry)), None, 2, 2))

    @pl.when((listed >= plan.k) & (listed <= LISTED))
    def _() -> None:
        words = [word for i in range(0, plan.own_listed, 2) for word in load_pair(i)]
        keys = [jnp.where(first < listed - i, key_of(bits), ABSENT) for i, bits in enumerate(words[::2])]
        threads.barrier()
        limit = _find_limit(threads, plan, keys, plan.k, 0)
        _place(threads, keys, words[1::2], 0, limit, jnp.full_like(first, limit.ties), 0)

    return listed


def _choose_from_window(window: _Window) -> None:
    threads, plan = window.threads, window.plan
    keys = window.keys(0)
    limit = _find_limit(threads, plan, keys, plan.k, 0, window)

    def place_tile(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        own = lax.cond(step > 0, lambda: window.keys(step), lambda: keys)
        return _place(threads, own, [window.first_column(step) + i for i in range(plan.own)], step, limit, *state)

    lax.fori_loop(0, window.tiles, place_tile, (jnp.full_like(keys[0], limit.ties), jnp.zeros_like(keys[0])))


def _find_limit(
    threads: GpuThreads, plan: Selection, keys: Tile, rank: Scalar, slack: Scalar, window: _Window | None = None
) -> _Limit:
    """The limit of the best `rank` keys. Only equal keys make its surplus pass `slack`.

    With a `window`, `keys` are just its first tile.
    """
    own = BINS // plan.threads
    first = threads.index * own

    def next_digit(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, shift, wanted, _ = state
        shift = jnp.maximum(shift - DIGIT_BITS, 0)

        def count_digits(keys: Tile) -> None:
            for key in keys:
                threads.count(lax.shift_right_logical(key - low, jnp.full_like(key, shift)), BINS)

        count_digits(keys)
        if window is not None:
            pl.loop(1, window.tiles)(lambda step: count_digits(window.keys(step)))
        threads.barrier()
        counts = threads.empty_bins(first, own)
        left = wanted - threads.sum_of_earlier(SUMS, functools.reduce(jnp.add, counts))[0]
        for i, count in enumerate(counts):
            threads.store(VERDICT, [first + i, left, count - left, left], (left > 0) & (left <= count))
            left -= count
        threads.barrier()
        digit, wanted, surplus = (threads.word(VERDICT + i) for i in range(3))
        return low + (digit << shift), shift, wanted, surplus

    threads.empty_bins(first, own)
    threads.barrier()
    state = tuple(map(jnp.int32, (-(2**31), 32, rank, rank + slack)))
    low, shift, ties, surplus = lax.while_loop(lambda state: (state[1] > 0) & (state[3] > slack), next_digit, state)
    return _Limit(low + ((1 << shift) - 1), ties, surplus)


def _place(
    threads: GpuThreads, keys: Tile, columns: Tile, step: Scalar, limit: _Limit, ties: Array, placed: Scalar
) -> tuple[Array, Array]:
    """Add a tile's chosen columns to the result. Returns the `ties` still wanted, and how many are now `placed`."""
    sums = SUMS + 32 * (step & 1)

    def without_surplus() -> tuple[Tile, Array]:
        (tied, total), kept = (
            threads.sum_of_earlier(sums + 64, threads.count_true([key == limit.key for key in keys])),
            [],
        )
        for key in keys:
            tied += (key == limit.key).astype(jnp.int32)
            kept.append(jnp.where((key == limit.key) & (tied > ties), ABSENT, key))
        return kept, ties - total

    kept, left = lax.cond(limit.surplus > 0, without_surplus, lambda: (keys, ties))
    chosen = [key <= limit.key for key in kept]
    before, total = threads.sum_of_earlier(sums, threads.count_true(chosen))
    threads.append(placed + before, [[column] for column in columns], chosen)
    return left, placed + total
