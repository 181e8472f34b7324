"""A stable counting sort.

The routes are cut into chunks. A program needs each key's count over all the routes, which says where the key starts,
and over the chunks before its own, which says where its routes go from there. With few routes every program counts them
all for itself, and one launch is enough. With many, a first launch counts each chunk.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import Strided, device_of, launch, strided
from ..tiles import at, await_inputs

WARPS = 4
# The numbers of routes that one launch is compiled for. More are counted by a launch of their own.
SPANS = (128, 512, 1024)
# The routes that a program ranks against each other at once, in one launch and in two.
SHORT_STEP, LONG_STEP = 32, 128
# The counts that a program adds up at once.
TABLE_TILE = 8192


class Routes(NamedTuple):
    """What gives each route its key, as a kernel sees it."""

    ids: Strided | None
    expert_map: Strided | None
    token_adapters: Strided | None
    TOP_K: Any
    MAPPED: Any
    EXPERTS: Any
    # More than `EXPERTS` if dropped routes are sorted too.
    KEYS: Any


def count_chunks(
    ids: Tensor,
    expert_map: Tensor | None,
    experts: int,
    *,
    dropped_last: bool = False,
    token_adapters: Tensor | None = None,
    adapters: int = 1,
) -> dict[str, Any]:
    """Cut the routes into chunks, count them if they are many, and return the placing kernel's arguments for that."""
    count, mapped = ids.numel(), 0 if expert_map is None else len(expert_map)
    keys = experts + dropped_last * (mapped + 1)
    sizes = map(tl.constexpr, (max(ids.shape[1], 1), mapped, experts, keys))
    routes = Routes(strided(ids), strided(expert_map), strided(token_adapters), *sizes)
    bins = triton.next_power_of_2(max(keys, 32))
    common = {"routes": routes, "count": count, "BINS": bins}
    if count <= SPANS[-1]:
        span = min(span for span in SPANS if span >= count)
        # The interpreter's time goes by programs, not by elements.
        step = SHORT_STEP if device_of(ids).capability else span
        chunks = max(triton.cdiv(count, step), 1)
        return common | {"table": None, "chunks": chunks, "steps": 1, "STEP": step, "SPAN": span}

    # Every program reads the whole table, so the number of chunks must not grow with the routes.
    steps = triton.cdiv(count, LONG_STEP * (device_of(ids).processors // 2))
    chunks = triton.cdiv(count, LONG_STEP * steps)
    table = ids.new_empty((adapters, chunks, bins), dtype=torch.int32)
    launch(
        _count_routes_kernel,
        (chunks, adapters),
        warps=WARPS,
        table=table,
        size=steps * LONG_STEP,
        SPAN=SPANS[-1],
        **common,
    )
    return common | {"table": table, "chunks": chunks, "steps": steps, "STEP": LONG_STEP, "SPAN": TABLE_TILE // bins}


@triton.jit
def local_experts(ids: tl.tensor, expert_map: Strided | None, MAPPED: tl.constexpr, EXPERTS: tl.constexpr) -> tl.tensor:
    """Each id's expert on this device, or -1 if it is dropped. The map has `MAPPED` entries."""
    if expert_map is not None:
        ids = tl.load(at(expert_map, (ids,)), (ids >= 0) & (ids < MAPPED), -1)
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def load_keys(routes: Routes, route: tl.tensor, end: tl.tensor) -> tl.tensor:
    """What each route is sorted by. Those that take no position, and those from `end` on, have -1."""
    token = route // routes.TOP_K
    ids = tl.load(at(routes.ids, (token, route % routes.TOP_K)), route < end, -1)
    keys = local_experts(ids, routes.expert_map, routes.MAPPED, routes.EXPERTS)
    if routes.token_adapters is not None:
        keys = tl.where(tl.load(at(routes.token_adapters, (token,)), route < end, -1) == tl.program_id(1), keys, -1)
    if routes.KEYS > routes.EXPERTS:
        stray = routes.EXPERTS + tl.where((ids >= 0) & (ids < routes.MAPPED), ids, routes.MAPPED).to(tl.int32)
        keys = tl.where((keys < 0) & (route < end), stray, keys)
    return keys


@triton.jit(do_not_specialize=["count", "size"])
def _count_routes_kernel(
    table: tl.tensor, routes: Routes, count: int, size: int, BINS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    end = tl.minimum((chunk + 1) * size, count)
    await_inputs(PDL)

    counts = tl.zeros((BINS,), tl.int32)
    for first in range(chunk * size, end, SPAN):
        keys = load_keys(routes, first + tl.arange(0, SPAN), end)
        counts += tl.histogram(keys, BINS, keys >= 0)
    tl.store(table + (tl.program_id(1) * tl.num_programs(0) + chunk) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def tally(
    routes: Routes,
    count: int,
    table: tl.tensor | None,
    chunks: int,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Each key's count over all the routes, and over the chunks before this program's."""
    if table is None:
        route = tl.arange(0, SPAN)
        keys = load_keys(routes, route, count)
        total = tl.histogram(keys, BINS, keys >= 0)
        before = tl.histogram(keys, BINS, (keys >= 0) & (route < tl.program_id(0) * STEP))
    else:
        totals, befores = tl.zeros((SPAN, BINS), tl.int32), tl.zeros((SPAN, BINS), tl.int32)
        for first in range(0, chunks, SPAN):
            chunk = first + tl.arange(0, SPAN)[:, None]
            row = table + (tl.program_id(1) * chunks + chunk) * BINS
            counts = tl.load(row + tl.arange(0, BINS)[None, :], chunk < chunks, 0)
            totals += counts
            befores += tl.where(chunk < tl.program_id(0), counts, 0)
        total, before = tl.sum(totals, 0), tl.sum(befores, 0)
    return total, before


@triton.jit
def deal(keys: tl.tensor, cursors: tl.tensor) -> tl.tuple:
    """Give each key, in order, the next position of its cursor. Also returns the cursors, moved on."""
    index = tl.arange(0, keys.shape[0])
    earlier = (keys[:, None] == keys[None, :]) & (index[:, None] < index[None, :])
    positions = tl.gather(cursors, tl.maximum(keys, 0), 0) + tl.sum(earlier.to(tl.int32), 0)
    return positions, cursors + tl.histogram(keys, cursors.shape[0], keys >= 0)
