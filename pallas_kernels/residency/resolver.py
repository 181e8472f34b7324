"""Dealing hot slots to chosen rows, as `interop/plans/residency.py` explains."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import residency as contracts
from ...interop.contracts.indexer import last_page
from ...interop.contracts.residency import Reports
from ...interop.plans.residency import GOLDEN, ROUND, Residency
from ..targets import dispatch
from ..targets.base import LIST, Ref, Scalar, Target, divide, output_buffer
from ..targets.threads import Threads, launch_threads
from .rows import state_of

__all__ = ["resolve_residency"]

_THREADS = 1024


class _Tables(NamedTuple):
    """What is only read: arrays, their shapes, or in the kernel their refs, which are flat."""

    positions: Any
    hot_table: Any
    requests: Any
    states: Any
    valid_tokens: Any
    host_table: Any
    resident_table: Any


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
    """The hot slots of int32 `positions` `[tokens, k]`. Overwrites `held`, `order` and each buffer that is given."""
    results = contracts.resolve_residency(**locals())
    tables = _Tables(positions, hot_table, requests, states, valid_tokens, host_table, resident_table)
    reports = Reports(miss_rows, miss_slots, miss_counts, strided_slots, counts, totals)
    plan = Residency(
        positions.shape[1], held.shape[1], page_size, host_page_size or page_size, page_stride or page_size
    )
    return dispatch(_resolve_residency, results, tables, out, held, order, reports, plan=plan, host_rows=host_rows)


def _resolve_residency(
    target: Target,
    tables: _Tables,
    out: Array | None,
    held: Array,
    order: Array,
    reports: Reports,
    *,
    plan: Residency,
    host_rows: int,
) -> list[Array | None]:
    shapes = _Tables(*(None if table is None else table.shape for table in tables))
    tokens = len(tables.positions)

    def resolve_residency_kernel(threads: Threads, *refs: Ref) -> None:
        tables, (out, held_ref, order), reports = _Tables(*refs[:7]), refs[7:10], Reports(*refs[10:])

        def request_of(token: Array) -> Array:
            token = jnp.clip(token, 0, tokens - 1)
            request = token if tables.requests is None else tables.requests[token]
            return request if tables.valid_tokens is None else jnp.where(token < tables.valid_tokens[0], request, -1)

        first = jnp.int32(threads.p.ids[0])
        request = request_of(first)
        state = state_of(request, tables.states, shapes.states, len(held))
        active = (state >= 0) & (request < shapes.hot_table[0])

        @pl.when(jnp.logical_not(active))
        def _() -> None:
            def blank(place: Array, inside: Array, _: None) -> None:
                for ref in (out, reports.strided_slots):
                    threads.write(ref, first * plan.k + place, -1, inside)

            _for_each(threads, plan.k, blank)
            for ref in (reports.miss_counts, reports.counts):
                threads.write(ref, first + threads.index, 0, threads.index == 0)

        @pl.when(active & ((first == 0) | (request_of(first - 1) != request)))
        def _() -> None:
            stop = lax.while_loop(lambda t: (t < tokens) & (request_of(t) == request), lambda t: t + 1, first + 1)
            group = _Group(threads, plan, tables, shapes, out, reports, request, state, first, host_rows)
            group.start(held_ref)
            misses = group.deal_cells(held_ref, order, lax.fori_loop(first, stop, group.match, jnp.int32(0)))
            served = lax.fori_loop(first, stop, functools.partial(group.answer, misses), threads.zeros())
            if reports.totals is not None:
                threads.add_wide(reports.totals, 0, threads.total(0, served, plan.scalar) - misses)
                threads.add_wide(reports.totals, 2, misses)

    # A TPU's scalar memory holds only 32-bit words.
    updated = [held, order if target.is_gpu else order.astype(jnp.int32), *reports]
    results = launch_threads(
        target,
        resolve_residency_kernel,
        programs=tokens,
        threads=_THREADS if target.is_gpu else LIST[1],
        words=plan.words,
        scalars=[None if table is None else table.reshape(-1) for table in tables],
        scalar_outputs=[
            output_buffer(out, (tokens * plan.k,), jnp.int32),
            *(None if array is None else array.reshape(-1) for array in updated),
        ],
    )
    like = (tables.positions, held, order, *reports)
    return [
        None if old is None else new.astype(old.dtype).reshape(old.shape)
        for new, old in zip(results, like, strict=True)
    ]


def _for_each[C](threads: Threads, count: Scalar, step: Callable[[Array, Array, C], C], carry: Any = None) -> C:
    """Run `step(a number for each thread, whether it is below count, carry)` until all have had their turn."""

    def turn(i: Array, carry: C) -> C:
        number = i * threads.size + threads.index
        return step(jnp.minimum(number, count - 1), number < count, carry)

    return lax.fori_loop(0, divide(count + threads.size - 1, threads.size), turn, carry)


class _Group(NamedTuple):
    """The adjacent tokens of one request, from `first`."""

    threads: Threads
    plan: Residency
    tables: _Tables
    shapes: _Tables
    out: Ref
    reports: Reports
    request: Array
    state: Array
    first: Array
    host_rows: int

    def start(self, held: Ref) -> None:
        """Make items of the cells."""
        threads, plan = self.threads, self.plan

        def load(cell: Array, inside: Array, _: None) -> None:
            threads.store(plan.keys + cell, [threads.read(held, self.state * plan.cells + cell, inside)], inside)
            threads.store(plan.hits + cell, [0], inside)

        _for_each(threads, plan.cells, load)

    def match(self, token: Array, misses: Array) -> Array:
        """Find the item of each of a token's positions. Returns the misses so far."""
        threads, plan, base = self.threads, self.plan, self.plan.cells + misses

        def translate(place: Array, inside: Array, _: None) -> None:
            row = position = threads.read(self.tables.positions, token * plan.k + place, inside)
            if self.tables.host_table is not None:
                row = self._look_up("host_table", self.request, position, plan.host_page_size)
            slot: Scalar = -1
            if self.tables.resident_table is not None:
                slot = self._look_up("resident_table", self.state, position, plan.page_size)
                row = jnp.where(slot < 0, row, -1)
            threads.write(self.out, token * plan.k + place, slot, inside)
            threads.store(plan.keys + base + place, [jnp.where(row < self.host_rows, row, -1)], inside)

        def number(place: Array, inside: Array, earlier: Array) -> Array:
            [key], [first] = (threads.load(start + base + place, 1) for start in (plan.keys, plan.firsts))
            chosen = inside & (key >= 0)
            new = chosen & (first == base + place)
            before, total = threads.sum_of_earlier(0, new.astype(jnp.int32))
            miss = earlier + before
            threads.store(plan.keys + plan.cells + miss, [key], new & (miss < plan.cells))
            threads.store(plan.buckets + place, [jnp.where(miss < plan.cells, plan.cells + miss, -1)], new)
            threads.barrier()
            item = jnp.where(first < base, first, threads.load(plan.buckets + jnp.maximum(first - base, 0), 1)[0])
            threads.store(plan.hits + item, [1], chosen & (first < plan.cells))
            threads.write(self.out, token * plan.k + place, -2 - item, chosen)
            return earlier + total

        _for_each(threads, plan.k, translate)
        self._find_firsts(base)
        found = _for_each(threads, plan.k, number, threads.zeros() + misses)
        return jnp.minimum(threads.agreed(plan.scalar, found), plan.cells)

    def deal_cells(self, held: Ref, order: Ref, misses: Array) -> Array:
        """Give the misses their cells, and reorder those. Returns how many misses found one."""
        threads, plan, reports, origin = self.threads, self.plan, self.reports, self.state * self.plan.cells

        def split(place: Array, inside: Array, earlier: Array) -> Array:
            cell = jnp.clip(threads.read(order, origin + place, inside), 0, plan.cells - 1)
            is_free = inside & (threads.load(plan.hits + cell, 1)[0] == 0)
            before, total = threads.sum_of_earlier(0, is_free.astype(jnp.int32))
            before += earlier
            threads.store(plan.buckets + jnp.where(is_free, before, plan.cells - 1 - place + before), [cell], inside)
            threads.barrier()
            return earlier + total

        free = threads.agreed(plan.scalar, _for_each(threads, plan.cells, split, threads.zeros()))
        misses = jnp.minimum(misses, free)

        def reorder(place: Array, inside: Array, _: None) -> None:
            rotated = jnp.where(place < free - misses, place + misses, place - (free - misses))
            [cell] = threads.load(plan.buckets + jnp.where(place < free, rotated, plan.cells - 1 + free - place), 1)
            threads.write(order, origin + place, cell, inside)

        def fill(miss: Array, inside: Array, _: None) -> None:
            [cell], [row] = (threads.load(start + miss, 1) for start in (plan.buckets, plan.keys + plan.cells))
            threads.write(held, origin + cell, row, inside)
            threads.write(reports.miss_rows, self.first * plan.k + miss, row, inside)
            threads.write(reports.miss_slots, self.first * plan.k + miss, self._slot_of(cell, inside), inside)

        _for_each(threads, plan.cells, reorder)
        _for_each(threads, misses, fill)
        return misses

    def answer(self, misses: Array, token: Array, served: Array) -> Array:
        """Turn a token's items into slots. Each thread counts the positions that it has `served` from cells."""
        threads, plan, reports, origin = self.threads, self.plan, self.reports, token * self.plan.k

        def convert(place: Array, inside: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (served, valid), slot = carry, threads.read(self.out, origin + place, inside)
            item = -2 - slot
            has_cell = inside & (item >= 0) & (item < plan.cells + misses)
            [dealt] = threads.load(plan.buckets + jnp.clip(item - plan.cells, 0, plan.cells - 1), 1)
            cell = jnp.where(item < plan.cells, item, dealt)
            slot = jnp.where(has_cell, self._slot_of(cell, has_cell), jnp.maximum(slot, -1))
            threads.write(self.out, origin + place, slot, inside)
            strided = slot + divide(slot, plan.page_size) * (plan.page_stride - plan.page_size)
            threads.write(reports.strided_slots, origin + place, jnp.where(slot >= 0, strided, -1), inside)
            return served + has_cell.astype(jnp.int32), valid + (inside & (slot >= 0)).astype(jnp.int32)

        served, valid = _for_each(threads, plan.k, convert, (served, threads.zeros()))
        count = 0 if reports.counts is None else threads.total(0, valid, plan.scalar)
        listed = jnp.clip(misses - (token - self.first) * plan.k, 0, plan.k)
        for ref, value in ((reports.miss_counts, listed), (reports.counts, count)):
            threads.write(ref, token + threads.index, value, threads.index == 0)
        return served

    def _find_firsts(self, base: Array) -> None:
        """For the items from `base` on, which are a token's positions."""
        threads, plan, items = self.threads, self.plan, base + self.plan.k

        def play_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
            def unsettled(item: Array, inside: Array) -> tuple[Array, Array, Array]:
                [key] = threads.load(plan.keys + item, 1)
                # An idle thread keeps off the last item's first, which its owner may be writing.
                [first] = threads.load(jnp.where(inside, plan.firsts + item, plan.keys), 1)
                hashed = lax.shift_right_logical(key * (GOLDEN * (2 * turn + 1)), 32 - plan.bucket_bits)
                return key, plan.buckets + hashed, inside & (key >= 0) & (first < 0)

            def claim(item: Array, inside: Array, _: None) -> None:
                bucket, waiting = unsettled(item, inside)[1:]
                threads.lower(bucket, item - turn * ROUND, waiting)

            def settle(item: Array, inside: Array, left: Array) -> Array:
                key, bucket, waiting = unsettled(item, inside)
                winner = threads.load(bucket, 1)[0] & ROUND - 1
                [winning] = threads.load(plan.keys + jnp.where(waiting, winner, 0), 1)
                threads.store(plan.firsts + item, [winner], waiting & (winning == key))
                return left + (waiting & (winning != key) & (item >= base)).astype(jnp.int32)

            turn = state[0]
            _for_each(threads, items, claim)
            threads.barrier()
            return turn + 1, threads.total(0, _for_each(threads, items, settle, threads.zeros()), plan.scalar)

        _for_each(threads, items, lambda item, inside, _: threads.store(plan.firsts + item, [-1], inside))
        _for_each(threads, 1 << plan.bucket_bits, lambda i, inside, _: threads.store(plan.buckets + i, [ROUND], inside))
        threads.barrier()
        lax.while_loop(lambda state: state[1] > 0, play_round, (jnp.int32(0), jnp.int32(1)))

    def _look_up(self, name: str, owner: Array, position: Array, page_size: int) -> Array:
        """The rows or slots of positions, or -1."""
        (owners, width), entry = getattr(self.shapes, name), divide(position, page_size)
        listed = (position >= 0) & (entry < width * (owner < owners).astype(jnp.int32))
        page = self.threads.read(getattr(self.tables, name), owner * width + entry, listed)
        return jnp.where((page > 0) & (page <= last_page(page_size)), position + (page - entry) * page_size, -1)

    def _slot_of(self, cell: Array, wanted: Array) -> Array:
        entry = divide(cell, self.plan.page_size)
        page = self.threads.read(self.tables.hot_table, self.request * self.shapes.hot_table[1] + entry, wanted)
        return jnp.maximum(cell + (page - entry) * self.plan.page_size, -1)
