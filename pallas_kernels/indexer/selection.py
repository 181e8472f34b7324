"""The exact top k of each row. `interop/selection_plan.py` explains how a GPU finds it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import indexer as contracts
from ...interop.selection_plan import (
    ABSENT,
    BINS,
    DIGIT_BITS,
    LISTED,
    MARGIN,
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

# A few adjacent elements of each thread.
type Tile = list[Array]


def select_top_k(
    logits: Array, ends: Array, *, k: int, starts: Array | None = None, queries: int = 1, out: Array | None = None
) -> Array:
    """The ascending int32 positions of the `k` largest in a window of each row of float `logits`, padded with -1."""
    results = contracts.select_top_k(**locals())
    return dispatch(_select_top_k, results, logits, starts, ends, out, plan=Selection.of(logits.shape[1], k, queries))


class _Window(NamedTuple):
    """Columns `[start, end)` of a program's row. Its tiles begin at `origin`, which is aligned."""

    threads: GpuThreads
    plan: Selection
    logits: Ref
    start: Array
    end: Array
    origin: Scalar

    @property
    def tiles(self) -> Array:
        return divide(self.end - self.origin + self.plan.tile - 1, self.plan.tile)

    def first_column(self, step: Scalar) -> Array:
        return self.origin + step * self.plan.tile + self.threads.index * self.plan.own

    def load_run(self, column: Array) -> Tile:
        """The bits of adjacent logits, as float32. Those past the row's end hold anything."""
        p, run, loaded = self.threads.p, math.gcd(self.logits.shape[1], RUN), list[Array]()
        for first in range(0, RUN, run):
            index = (p.ids[0], jnp.minimum(column + first, self.logits.shape[1] - run))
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
    target: Target, logits: Array, starts: Array | None, ends: Array, out: Array | None, *, plan: Selection
) -> Array:
    if not target.is_gpu:
        return from_whole_rows(target, logits, [starts, ends], plan.k, plan.queries)
    rows, columns = logits.shape

    def select_top_k_kernel(threads: GpuThreads, starts: Ref, ends: Ref, logits: Ref, out: Ref) -> None:
        start, end = window_of(starts, ends, threads.p.ids[0], columns, plan.queries)
        window = _Window(threads, plan, logits.ref, start, end, 0 if starts is None else start & -RUN)
        # Without `starts`, this need not wait for the window.
        threads.prefetch(logits.ref, (threads.p.ids[0], jnp.minimum(window.first_column(0), columns - 1)))

        def store(position: Callable[[Array], Array]) -> None:
            for first in range(0, plan.k, plan.threads):
                place = first + threads.index
                access = Access(out.ref, (1, place.size), (threads.p.ids[0], place), place < plan.k, run=1, ways=1)
                threads.p.scatter(access, [position(place)])

        def choose() -> None:
            listed = jnp.int32(0)
            if plan.sifts:
                listed = lax.cond(window.tiles > 1, lambda: _sift(window), lambda: window.tiles - 1)
                pl.when((listed >= plan.k) & (listed <= LISTED))(lambda: _choose_from_list(threads, plan, listed))
            pl.when((listed < plan.k) | (listed > LISTED))(lambda: _choose_from_window(window))
            threads.barrier()
            store(lambda place: threads.load(place, 1)[0] - start)

        lax.cond(end - start > plan.k, choose, lambda: store(lambda place: jnp.where(place < end - start, place, -1)))

    [positions] = launch_threads(
        target,
        select_top_k_kernel,
        programs=rows,
        threads=plan.threads,
        words=WORDS,
        bins=BINS,
        scalars=[starts, ends],
        inputs=[Block(logits)],
        outputs=[Block(output_buffer(out, (rows, plan.k), jnp.int32))],
    )
    return positions


def _sift(window: _Window) -> Array:
    """List, in order, the logits above a floor and their columns. Returns how many there are, even if too many."""
    (threads, plan, _, start, end, origin), sample = window, []
    for first in range(0, SAMPLES // RUN, plan.threads):
        run = ((first + threads.index) * (divide(end - origin, RUN) - 1) >> (SAMPLES // RUN).bit_length() - 1) + 1
        sample += window.load_run(origin + run * RUN)
    tiles = [window.load(step) for step in range(plan.depth)]
    rank = jnp.minimum(divide(plan.sampled[0], end - start) + MARGIN, divide(plan.sampled[1], end - start))
    limit = jnp.full_like(threads.index, _find_limit(threads, plan, [*map(key_of, sample)], rank, rank >> 4).key)
    floor = lax.bitcast_convert_type(jnp.where(limit < 0, -1 - limit, limit + 1 | -(2**31)), jnp.float32)

    def sift_tile(step: Array, tile: Tile, listed: Array) -> Array:
        # With every bit set, a logit is NaN, which exceeds nothing.
        chosen = [lax.bitcast_convert_type(bits, jnp.float32) > floor for bits in window.within(tile, step, -1)]
        before, total = threads.sum_of_earlier(SUMS + 32 * (step & 1), threads.count_true(chosen))
        entries = [(bits, window.first_column(step) + i) for i, bits in enumerate(tile)]
        threads.append(2 * jnp.minimum(listed + before, LISTED), entries, chosen)
        return listed + total

    def sift_tiles(turn: Array, state: tuple[Array, list[Tile]]) -> tuple[Array, list[Tile]]:
        # Each tile is replaced in its own registers. Moving one would wait for its loads.
        listed, following = state[0], []
        for i, tile in enumerate(state[1]):
            listed = sift_tile(turn * plan.depth + i, tile, listed)
            following.append(window.load(jnp.minimum((turn + 1) * plan.depth + i, window.tiles - 1)))
        return listed, following

    turns = divide(window.tiles + plan.depth - 1, plan.depth)
    listed, _ = lax.fori_loop(0, turns, sift_tiles, (threads.zeros(), tiles))
    return threads.agreed(VERDICT + 3, listed)


def _choose_from_list(threads: GpuThreads, plan: Selection, listed: Array) -> None:
    first = threads.index * plan.own_listed
    words = [word for i in range(0, plan.own_listed, 2) for word in threads.load(2 * jnp.minimum(first + i, LISTED), 4)]
    keys = [jnp.where(first < listed - i, key_of(bits), ABSENT) for i, bits in enumerate(words[::2])]
    threads.barrier()
    limit = _find_limit(threads, plan, keys, plan.k, 0)
    _place(threads, keys, words[1::2], 0, limit, jnp.full_like(first, limit.ties), 0)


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
