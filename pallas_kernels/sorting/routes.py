"""The sorts of routes, dense and in blocks.

Some programs place routes while others write the padding. Each entry has one writer, so no order of arrival can show.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import sorting as contracts
from ..targets import dispatch
from ..targets.base import Program, Ref, Target, divide
from .blocks import Blocks, Runs
from .counting import Sort, Sorter
from .lists import indices, launch_on_lists, or_new

__all__ = ["align_routes", "sort_routes"]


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
    """Sort the routes of int `ids` `[tokens, top_k]` into int32 `(order, positions, offsets)`, or the buffers given."""
    buffers: dict[str, Any] = {
        "out": out,
        "out_positions": out_positions,
        "out_offsets": out_offsets,
        "out_sorted_experts": out_sorted_experts,
    }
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
    out_block_experts: Array | None = None,
    out_used: Array | None = None,
    out_kept: Array | None = None,
) -> tuple[Array, ...]:
    """Sort int `ids` `[tokens, top_k]` into blocks: int32 `(routes, block_experts, used)`, or the buffers given."""
    tables = {"expert_map": expert_map, "token_adapters": token_adapters, "adapters": adapters, "enabled": enabled}
    arrays = tables | {"out": out, "out_block_experts": out_block_experts, "out_used": out_used, "out_kept": out_kept}
    results = contracts.align_routes(ids, experts=experts, block_size=block_size, **arrays)
    return dispatch(_align_routes, results, ids, *arrays.values(), experts=experts, block_size=block_size)


def block_routes(
    target: Target, ids: Array, expert_map: Array | None, *, experts: int, block_size: int
) -> tuple[Array, Array, Array]:
    """`align_routes`, for use inside an op."""
    routes, block_experts, used = _align_routes(target, ids, expert_map, experts=experts, block_size=block_size)
    return routes, block_experts, used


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
    sort = Sort.of(target, ids, experts, experts + dropped_last * strays)

    def sort_routes_kernel(p: Program, *refs: Ref) -> None:
        *sources, order, positions, offsets, sorted_experts = refs
        sorter = Sorter(sort, p, *sources)
        route, keys = sorter.first_step()
        total, before = sorter.tally()
        runs = Runs.of(p, total, 1)
        pl.when(p.ids[0] == 0)(lambda: runs.store_offsets(p, offsets))
        used = p.reduce("sum", jnp.where(indices(sort.bins) < experts, total, 0))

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

    buffers = [or_new(out, ids.size), or_new(positions, *ids.shape), or_new(offsets, experts + 1), sorted_experts]
    return launch_on_lists(target, sort_routes_kernel, (sort.chunks, 1), sort.count(target, ids, expert_map), buffers)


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
    sort = Sort.of(target, ids, experts, experts)
    blocks = Blocks.of(contracts.most_blocks(ids.size, experts, block_size), block_size, out, block_experts, used)
    padders, listed = blocks.padders(target), 0 if adapters is None else len(adapters)

    def align(p: Program, sorter: Sorter, outputs: Sequence[Ref], kept: Ref | None) -> None:
        program, adapter = p.ids
        route, keys = sorter.first_step()
        total, before = sorter.tally()
        runs = Runs.of(p, total, block_size)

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
            entry = indices(listed)
            named = (entry < listed) & (p.load_at(adapters, entry, entry < listed) == p.ids[1])
            active = (p.reduce("sum", jnp.where(named, 1, 0)) > 0) & (enabled[p.ids[1]] != 0)
        pl.when(active)(lambda: align(p, Sorter(sort, p, *refs[:4]), refs[4:7], refs[7]))

    grid = (sort.chunks + padders, blocks.used.size)
    scalars = [adapters, enabled, *sort.count(target, ids, expert_map, token_adapters, grid[1])]
    return launch_on_lists(target, align_routes_kernel, grid, scalars, [*blocks.buffers, kept])
