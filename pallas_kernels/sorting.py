"""Sorting routes by expert: a stable counting sort, bound by latency.

The routes are cut into chunks. A program needs each expert's count over all the routes, which says where the expert
starts, and over the chunks before its own, which says where its routes go from there. With few routes every program
counts them all for itself, and one launch is enough. With many, a first launch counts each chunk. Other programs write
the padding, so each entry has one writer and no order of arrival can show.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import sorting as contracts
from .targets import dispatch
from .targets.base import LIST, Buffer, Program, Ref, Scalar, Target, divide, iota, list_length

# The most routes that a program counts at once. More are counted by a launch of their own.
SPAN = 1024
# The routes that a program ranks against each other at once.
STEP = LIST[1]
# The counts that a program adds up at once.
TABLE_TILE = 4096
# The slots that a program pads at once.
WINDOW = 512


def sort_routes(
    ids: Array,
    *,
    experts: int,
    expert_map: Array | None = None,
    dropped_last: bool = False,
    as_tokens: bool = False,
    fill: int | None = -1,
    out: Array | None = None,
    positions: Array | None = None,
    offsets: Array | None = None,
    sorted_experts: Array | None = None,
) -> tuple[Array, ...]:
    """Sort the routes of int `ids` `[tokens, top_k]` into int32 `(order, positions, offsets)`, or the buffers given."""
    buffers = {"out": out, "positions": positions, "offsets": offsets, "sorted_experts": sorted_experts}
    results = contracts.sort_routes(ids, experts=experts, expert_map=expert_map, fill=fill, **buffers)
    options = {"experts": experts, "dropped_last": dropped_last, "as_tokens": as_tokens, "fill": fill}
    return dispatch(_sort_routes, results, ids, expert_map, *buffers.values(), **options)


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
    block_experts: Array | None = None,
    used: Array | None = None,
    kept: Array | None = None,
) -> tuple[Array, ...]:
    """Sort int `ids` `[tokens, top_k]` into blocks: int32 `(routes, block_experts, used)`, or the buffers given."""
    tables = {"expert_map": expert_map, "token_adapters": token_adapters, "adapters": adapters, "enabled": enabled}
    arrays = tables | {"out": out, "block_experts": block_experts, "used": used, "kept": kept}
    results = contracts.align_routes(ids, experts=experts, block_size=block_size, **arrays)
    return dispatch(_align_routes, results, ids, *arrays.values(), experts=experts, block_size=block_size)


def align_batches(
    counts: Array,
    *,
    capacity: int,
    block_size: int,
    out: Array | None = None,
    block_experts: Array | None = None,
    used: Array | None = None,
) -> tuple[Array, ...]:
    """List batches of int `counts` `[experts]` in blocks: int32 `(rows, block_experts, used)`, or the buffers given."""
    buffers = {"out": out, "block_experts": block_experts, "used": used}
    results = contracts.align_batches(counts, capacity=capacity, block_size=block_size, **buffers)
    return dispatch(_align_batches, results, counts, *buffers.values(), capacity=capacity, block_size=block_size)


def describe_groups(
    groups: Array,
    *,
    hidden: int,
    intermediate: int,
    gated: bool = True,
    transposed: bool = False,
    capacity: int | None = None,
    out: Array | None = None,
    down: Array | None = None,
    starts: Array | None = None,
) -> tuple[Array, ...]:
    """Turn int offsets `[experts + 1]`, or counts, into CUTLASS's int32 `(up, down, starts)`, or the buffers given."""
    options: dict[str, Any] = {"hidden": hidden, "intermediate": intermediate, "gated": gated, "capacity": capacity}
    results = contracts.describe_groups(groups, out=out, down=down, starts=starts, **options)
    return dispatch(_describe_groups, results, groups, out, down, starts, transposed=transposed, **options)


def block_routes(
    target: Target, ids: Array, expert_map: Array | None, *, experts: int, block_size: int
) -> tuple[Array, Array, Array]:
    """`align_routes`, for use inside an op."""
    routes, block_experts, used = _align_routes(target, ids, expert_map, experts=experts, block_size=block_size)
    return routes, block_experts, used


def block_groups(target: Target, offsets: Array, *, rows: int, block_size: int) -> tuple[Array, Array, Array]:
    """As `block_routes`, for `rows` rows that are sorted already, as `offsets` `[experts + 1]` describes."""
    blocks = _Blocks.of(contracts.most_blocks(rows, len(offsets) - 1, block_size), block_size)
    return _list_groups(target, offsets, blocks, rows, batched=False)


@dataclasses.dataclass(frozen=True)
class _Sort:
    """How the routes get their keys, and how they are cut into chunks of `steps` steps."""

    routes: int
    top_k: int
    experts: int
    # More than `experts` if dropped routes are sorted too.
    keys: int
    steps: int

    @staticmethod
    def of(target: Target, ids: Array, experts: int, keys: int) -> "_Sort":
        # Every program reads the whole table of counts, so the number of chunks must not grow with the routes.
        steps = 1 if ids.size <= SPAN else pl.cdiv(ids.size, STEP * max(target.processors // 2, 1))
        return _Sort(ids.size, max(ids.shape[1], 1), experts, keys, steps)

    @property
    def chunks(self) -> int:
        return max(pl.cdiv(self.routes, self.steps * STEP), 1)

    @property
    def bins(self) -> int:
        return list_length(self.keys)

    def count(
        self,
        target: Target,
        ids: Array,
        expert_map: Array | None,
        token_adapters: Array | None = None,
        adapters: int = 1,
    ) -> list[Array | None]:
        """Count the chunks if the routes are many. Returns the scalars that a `_Sorter` reads."""
        sources = [ids.reshape(-1), expert_map, token_adapters]
        if self.routes <= SPAN:
            return [*sources, None]
        size = self.steps * STEP
        span = min(list_length(size), SPAN)

        def count_routes_kernel(p: Program, *refs: Ref) -> None:
            sorter, (chunk, adapter), key = _Sorter(self, p, *refs), p.ids, _entries(self.bins)
            end = jnp.minimum((chunk + 1) * size, self.routes)

            def add(i: Array, counts: Array) -> Array:
                return counts + p.histogram(sorter.keys(chunk * size + i * span + _entries(span), end), self.bins)

            counts = lax.fori_loop(0, pl.cdiv(size, span), add, jnp.zeros_like(key))
            p.store_at(sorter.table, (adapter * self.chunks + chunk) * self.keys + key, counts, key < self.keys)

        return sources + target.launch(
            count_routes_kernel,
            grid=(self.chunks, adapters),
            tile=LIST,
            scalars=sources,
            scalar_outputs=[_or_new(None, adapters * self.chunks * self.keys)],
        )


@dataclasses.dataclass(frozen=True)
class _Sorter:
    """One program's part in a sort. Its ids are its chunk and its adapter."""

    sort: _Sort
    p: Program
    ids: Ref
    expert_map: Ref | None
    token_adapters: Ref | None
    table: Ref | None

    def keys(self, route: Array, end: Scalar) -> Array:
        """What each route is sorted by. Those that take no position, and those from `end` on, have -1."""
        p, sort, exists = self.p, self.sort, route < end
        keys = ids = p.load_at(self.ids, route, exists)
        known, stray = exists, sort.keys - 1
        if self.expert_map is not None:
            known &= (ids >= 0) & (ids < self.expert_map.shape[0])
            keys, stray = p.load_at(self.expert_map, ids, known), jnp.where(known, sort.experts + ids, stray)
        if self.token_adapters is not None:
            known &= p.load_at(self.token_adapters, divide(route, sort.top_k), exists) == p.ids[1]
        dropped = jnp.where(exists, stray, -1) if sort.keys > sort.experts else -1
        return jnp.where(known & (keys >= 0) & (keys < sort.experts), keys, dropped)

    def first_step(self) -> tuple[Array, Array]:
        """The routes that this program places first, and their keys."""
        route = self.p.ids[0] * (self.sort.steps * STEP) + _entries(STEP)
        return route, self.keys(route, self.sort.routes)

    def tally(self) -> tuple[Array, Array]:
        """Each key's count over all the routes, and over the chunks before this program's."""
        p, sort, (own, adapter) = self.p, self.sort, self.p.ids
        if self.table is None:
            route = _entries(sort.routes)
            keys = self.keys(route, sort.routes)
            return p.histogram(keys, sort.bins), p.histogram(jnp.where(route < own * STEP, keys, -1), sort.bins)
        key, together = _entries(sort.bins), min(max(TABLE_TILE // sort.bins, 1), sort.chunks)

        def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            total, before = sums
            for chunk in (i * together + j for j in range(together)):
                exists = key < sort.keys * (chunk < sort.chunks).astype(jnp.int32)
                counts = p.load_at(self.table, (adapter * sort.chunks + chunk) * sort.keys + key, exists)
                total, before = total + counts, before + counts * (chunk < own).astype(jnp.int32)
            return total, before

        return lax.fori_loop(0, pl.cdiv(sort.chunks, together), add, (jnp.zeros_like(key), jnp.zeros_like(key)))

    def deal(self, route: Array, keys: Array, cursors: Array, write: Callable[[Array, Array, Array], None]) -> None:
        """From the first step on, give each route the next position of its key: `write(routes, keys, positions)`."""
        p, sort = self.p, self.sort

        def place(route: Array, keys: Array, cursors: Array) -> None:
            write(route, keys, p.take(cursors, keys) + p.rank(keys, sort.bins))

        def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            route, keys, cursors = state
            following = self.keys(route + STEP, sort.routes)
            place(route, keys, cursors)
            return route + STEP, following, cursors + p.histogram(keys, sort.bins)

        state = (route, keys, cursors)
        place(*(lax.fori_loop(1, sort.steps, step, state) if sort.steps > 1 else state))


class _Runs(NamedTuple):
    """Where each key's routes lie, once they are padded to whole blocks."""

    counts: Array
    starts: Array
    ends: Array

    @staticmethod
    def of(p: Program, counts: Array, block_size: int) -> "_Runs":
        padded = divide(counts + (block_size - 1), block_size) * block_size
        ends = p.prefix_sum(padded)
        return _Runs(counts, ends - padded, ends)

    def store_offsets(self, p: Program, offsets: Ref) -> None:
        """Write 0, then as many ends as fit."""
        key = iota(self.ends.shape, 1)
        p.store_at(offsets, key, 0, key == 0)
        p.store_at(offsets, key + 1, self.ends, key < offsets.shape[0] - 1)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """The buffers of a list in blocks, with a row for each adapter if there are any."""

    block_size: int
    rows: Buffer
    block_experts: Buffer
    used: Buffer

    @staticmethod
    def of(
        blocks: int, block_size: int, out: Array | None = None, labels: Array | None = None, used: Array | None = None
    ) -> "_Blocks":
        return _Blocks(block_size, _or_new(out, blocks * block_size), _or_new(labels, blocks), _or_new(used, 1))

    @property
    def buffers(self) -> list[Buffer]:
        return [self.rows, self.block_experts, self.used]

    @property
    def slots(self) -> int:
        """Either buffer may reach further than the other."""
        return max(self.rows.shape[-1], self.block_experts.shape[-1] * self.block_size, 1)

    def padders(self, target: Target) -> int:
        """How many programs share the slots."""
        return min(pl.cdiv(self.slots, WINDOW), max(target.processors // 2, 1))

    def write(
        self,
        p: Program,
        refs: Sequence[Ref],
        runs: _Runs,
        *,
        padder: Scalar,
        padders: int,
        sentinel: int,
        firsts: Array | None = None,
    ) -> None:
        """Write this program's share of the padding and the labels. With each run's first row, list the rows too."""
        (rows, block_experts, used), adapter = refs, p.ids[1]
        length, blocks, bins = self.rows.shape[-1], self.block_experts.shape[-1], runs.ends.shape[1]
        size = min(list_length(self.slots), WINDOW)
        after_last = _entries(bins) - (bins - 1)
        # Offsets that do not ascend could ask for more blocks than there are.
        p.store_at(used, adapter + after_last, jnp.minimum(runs.ends, length), after_last == padder)

        @pl.loop(0, divide(pl.cdiv(self.slots, size) - padder + padders - 1, padders))
        def _(i: Array) -> None:
            first = (padder + i * padders) * size
            slot = first + _entries(size)
            # A slot's expert is the number of runs that end at or before it.
            expert = p.prefix_sum(p.histogram(jnp.maximum(runs.ends - first, 0), size))
            padding = (expert == bins) | (slot >= p.take(runs.starts + runs.counts, expert))
            if firsts is None:
                p.store_at(rows, adapter * length + slot, sentinel, padding & (slot < length))
            else:
                row = jnp.where(padding, sentinel, slot + p.take(firsts - runs.starts, expert))
                p.store_at(rows, slot, row, slot < length)
            block = divide(slot, self.block_size)
            leads = (block * self.block_size == slot) & (block < blocks)
            p.store_at(block_experts, adapter * blocks + block, jnp.where(expert < bins, expert, -1), leads)


def _sort_routes(
    target: Target,
    ids: Array,
    expert_map: Array | None,
    out: Array | None,
    positions: Array | None,
    offsets: Array | None,
    sorted_experts: Array | None,
    *,
    experts: int,
    dropped_last: bool,
    as_tokens: bool,
    fill: int | None,
) -> list[Array]:
    strays = 1 if expert_map is None else len(expert_map) + 1
    sort = _Sort.of(target, ids, experts, experts + dropped_last * strays)

    def sort_routes_kernel(p: Program, *refs: Ref) -> None:
        *sources, order, positions, offsets, sorted_experts = refs
        sorter = _Sorter(sort, p, *sources)
        route, keys = sorter.first_step()
        total, before = sorter.tally()
        runs = _Runs.of(p, total, 1)
        pl.when(p.ids[0] == 0)(lambda: runs.store_offsets(p, offsets))
        used = p.reduce("sum", jnp.where(_entries(sort.bins) < experts, total, 0))

        def write(route: Array, keys: Array, position: Array) -> None:
            kept, unused = (keys >= 0) & (keys < experts), (route >= used) & (route < sort.routes)
            p.store_at(positions, route, jnp.where(keys >= 0, position, sort.routes), route < sort.routes)
            p.store_at(order, position, divide(route, sort.top_k) if as_tokens else route, kept)
            if fill is not None:
                p.store_at(order, route, fill, unused)
            if sorted_experts is not None:
                p.store_at(sorted_experts, position, keys, kept)
                p.store_at(sorted_experts, route, -1, unused)

        sorter.deal(route, keys, runs.starts + before, write)

    buffers = [_or_new(out, ids.size), _or_new(positions, *ids.shape), _or_new(offsets, experts + 1), sorted_experts]
    return _launch(target, sort_routes_kernel, (sort.chunks, 1), sort.count(target, ids, expert_map), buffers)


def _align_routes(
    target: Target,
    ids: Array,
    expert_map: Array | None,
    token_adapters: Array | None = None,
    adapters: Array | None = None,
    enabled: Array | None = None,
    out: Array | None = None,
    block_experts: Array | None = None,
    used: Array | None = None,
    kept: Array | None = None,
    *,
    experts: int,
    block_size: int,
) -> list[Array]:
    sort = _Sort.of(target, ids, experts, experts)
    blocks = _Blocks.of(contracts.most_blocks(ids.size, experts, block_size), block_size, out, block_experts, used)
    padders, listed = blocks.padders(target), 0 if adapters is None else len(adapters)

    def align(p: Program, sorter: _Sorter, outputs: Sequence[Ref], kept: Ref | None) -> None:
        program, adapter = p.ids
        route, keys = sorter.first_step()
        total, before = sorter.tally()
        runs = _Runs.of(p, total, block_size)

        def write(route: Array, keys: Array, position: Array) -> None:
            p.store_at(outputs[0], adapter * blocks.rows.shape[-1] + position, route, keys >= 0)
            if kept is not None:
                p.store_at(kept, route, jnp.where(keys >= 0, route, -1), route < sort.routes)

        lax.cond(
            program < sort.chunks,
            lambda: sorter.deal(route, keys, runs.starts + before, write),
            lambda: blocks.write(p, outputs, runs, padder=program - sort.chunks, padders=padders, sentinel=ids.size),
        )

    def align_routes_kernel(p: Program, adapters: Ref | None, enabled: Ref, *refs: Ref) -> None:
        active: Array | bool = True
        if adapters is not None:
            entry = _entries(listed)
            named = (entry < listed) & (p.load_at(adapters, entry, entry < listed) == p.ids[1])
            active = (p.reduce("sum", jnp.where(named, 1, 0)) > 0) & (enabled[p.ids[1]] != 0)
        pl.when(active)(lambda: align(p, _Sorter(sort, p, *refs[:4]), refs[4:7], refs[7]))

    grid = (sort.chunks + padders, blocks.used.size)
    scalars = [adapters, enabled, *sort.count(target, ids, expert_map, token_adapters, grid[1])]
    return _launch(target, align_routes_kernel, grid, scalars, [*blocks.buffers, kept])


def _align_batches(
    target: Target, counts: Array, *buffers: Array | None, capacity: int, block_size: int
) -> tuple[Array, Array, Array]:
    blocks = _Blocks.of(len(counts) * pl.cdiv(capacity, block_size), block_size, *buffers)
    return _list_groups(target, counts, blocks, capacity, batched=True)


def _list_groups(
    target: Target, groups: Array, blocks: _Blocks, limit: int, *, batched: bool
) -> tuple[Array, Array, Array]:
    """`groups` holds counts if `batched`, else offsets. Either are clamped to `limit`."""
    experts, padders = len(groups) - (not batched), blocks.padders(target)

    def list_groups_kernel(p: Program, groups: Ref, *outputs: Ref) -> None:
        group = _entries(experts)
        entries = jnp.clip(p.load_at(groups, group, group < experts), 0, limit)
        if batched:
            firsts, counts, sentinel = group * limit, entries, experts * limit
        else:
            following = jnp.minimum(p.load_at(groups, group + 1, group < experts), limit)
            firsts, counts, sentinel = entries, jnp.maximum(following, entries) - entries, limit
        runs = _Runs.of(p, counts, blocks.block_size)
        blocks.write(p, outputs, runs, padder=p.ids[0], padders=padders, sentinel=sentinel, firsts=firsts)

    rows, block_experts, used = _launch(target, list_groups_kernel, (padders, 1), [groups], blocks.buffers)
    return rows, block_experts, used


def _describe_groups(
    target: Target,
    groups: Array,
    out: Array | None,
    down: Array | None,
    starts: Array | None,
    *,
    hidden: int,
    intermediate: int,
    gated: bool,
    transposed: bool,
    capacity: int | None,
) -> list[Array]:
    experts = len(groups) - (capacity is None)

    def describe_groups_kernel(p: Program, groups: Ref, up: Ref, down: Ref, starts: Ref) -> None:
        group = _entries(experts)
        inside = group < experts
        counts = p.load_at(groups, group, inside)
        if capacity is None:
            counts = p.load_at(groups, group + 1, inside) - counts
            _Runs.of(p, counts, contracts.SCALE_ROWS).store_offsets(p, starts)
        else:
            p.store_at(starts, group, group * capacity, inside)
        for sizes, width, depth in ((up, intermediate * (1 + gated), hidden), (down, hidden, intermediate)):
            triple: list[Scalar] = [width, counts, depth] if transposed else [counts, width, depth]
            for axis, size in enumerate(triple):
                p.store_at(sizes, 3 * group + axis, size, inside)

    buffers = [_or_new(out, experts, 3), _or_new(down, experts, 3), _or_new(starts, len(groups))]
    return _launch(target, describe_groups_kernel, (1,), [groups], buffers)


def _launch(
    target: Target,
    body: Callable[..., None],
    grid: tuple[int, ...],
    scalars: Sequence[Array | None],
    buffers: Sequence[Buffer | None],
) -> list[Array]:
    """Run a body that sees its buffers as vectors, and return those that are not None in their own shapes."""

    def flat(buffer: Buffer) -> Buffer:
        return _or_new(None, buffer.size) if isinstance(buffer, jax.ShapeDtypeStruct) else buffer.reshape(-1)

    vectors = [None if buffer is None else flat(buffer) for buffer in buffers]
    results = target.launch(body, grid=grid, tile=LIST, scalars=scalars, scalar_outputs=vectors)
    return [result.reshape(each.shape) for result, each in zip(results, buffers, strict=True) if each is not None]


def _or_new(buffer: Array | None, *shape: int) -> Buffer:
    return jax.ShapeDtypeStruct(shape, jnp.int32) if buffer is None else buffer


def _entries(count: int) -> Array:
    """0, 1, ... as a list that holds `count` of them."""
    return iota((1, list_length(count)), 1)
