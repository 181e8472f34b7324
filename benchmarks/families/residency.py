"""Keeping DeepSeek-V3.2's cache on the host: 2048 chosen rows of 656 bytes for each request, a tenth of them new."""

import torch
from torch import Tensor

from gemel.interop import device_view
from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import Row

K, CELLS, PAGE_SIZE, WIDTH, HOST_ROWS = 2048, 4096, 64, 656, 2**16
MISSES = K // 10


def _shuffled(requests: int, size: int) -> Tensor:
    return torch.rand(requests, size).argsort().int()


def plain_resolve(
    f: Framework,
    positions: Array,
    held: Array,
    order: Array,
    hot_table: Array,
    page_size: int,
    host_rows: int,
    **lists: Array,
) -> tuple[Array, ...]:
    """For tokens that are requests of their own, and choose no row twice."""
    xp, request, place = f.xp, f.arange(len(held), held)[:, None], f.arange(CELLS, held)

    def take(array: Array, columns: Array) -> Array:
        return array[request, columns]

    def slot_of(cell: Array) -> Array:
        return take(hot_table, cell // page_size) * page_size + cell % page_size

    def first(flags: Array) -> Array:
        return xp.argsort(f.cast(~flags, xp.int32), stable=True)

    equal, cells = positions[:, :, None] == held[:, None, :], f.cast(order, xp.int32)
    missed, is_free = ~equal.any(2), ~take(equal.any(1), cells)
    cells, count, free = take(cells, first(is_free)), missed.sum(1)[:, None], is_free.sum(1)[:, None]
    chosen = xp.where(missed, take(cells, (missed.cumsum(1) - 1).clip(0)), f.cast(equal, xp.uint8).argmax(2))
    listed, reordered = place[:K] < count, take(cells, xp.where(place < free, (place + count) % free, place))
    return (
        f.cast(slot_of(chosen), xp.int32),
        f.put(held, (request, chosen), positions),
        f.cast(reordered, xp.int16),
        xp.where(listed, take(positions, first(missed)), lists["miss_rows"]),
        xp.where(listed, slot_of(cells[:, :K]), lists["miss_slots"]),
        f.cast(count[:, 0], xp.int32),
    )


def vllm_resolve(
    positions: Tensor, held: Tensor, order: Tensor, hot_table: Tensor, page_size: int, host_rows: int, **lists: Tensor
) -> Call:
    # It reads only the caches' shapes.
    host = torch.empty(host_rows, 16, dtype=torch.uint8, pin_memory=True)
    hot, slots = held.new_empty(hot_table.numel(), page_size, 16, dtype=torch.uint8), torch.empty_like(positions)
    misses = [lists[name] for name in ("miss_rows", "miss_slots", "miss_counts")]
    arguments = (
        host,
        hot,
        hot_table,
        positions,
        slots,
        held,
        order,
        None,
        CELLS,
        K,
        None,
        None,
        0,
        None,
        None,
        0,
        None,
    )
    return lambda: (
        torch.ops._C_cache_ops.hisparse_resolve_residency(*arguments, *misses) or (slots, held, order, *misses)
    )


def resolution(requests: int) -> Row:
    """A timed replay finds the state that the last one left, in which every row is a hit."""

    def build() -> dict[str, Tensor]:
        rows = _shuffled(requests, HOST_ROWS)
        return {
            "positions": rows[:, CELLS + MISSES - K : CELLS + MISSES].sort().values,
            "held": rows[:, :CELLS].gather(1, _shuffled(requests, CELLS).long()),
            "order": _shuffled(requests, CELLS).short(),
            "hot_table": _shuffled(1, requests * CELLS // PAGE_SIZE).view(requests, -1),
            "miss_rows": torch.zeros(requests, K).int(),
            "miss_slots": torch.zeros(requests, K).int(),
            "miss_counts": torch.zeros(requests).int(),
        }

    shape, options = f"{requests} x {K} in {CELLS} cells, all hits", {"page_size": PAGE_SIZE, "host_rows": HOST_ROWS}
    size = 8 * requests * (K + CELLS)
    return Row(
        "indexer", "resolve_residency", shape, build, size, plain_resolve, vllm_resolve, options=options, max_calls=12
    )


def plain_forget(f: Framework, held: Array, requests: Array, rows: Array, states: Array) -> Array:
    """For one token of each request."""
    cells = held[:, states[requests]]
    return f.put(held, (slice(None), states[requests]), f.xp.where(cells == rows[:, None], -1, cells))


def vllm_forget(held: Tensor, requests: Tensor, rows: Tensor, states: Tensor) -> Call:
    addresses = torch.tensor([table.data_ptr() for table in held], device=held.device)
    arguments = (addresses, states, requests, rows.long(), *held.shape[1:])
    return lambda: torch.ops._C_cache_ops.hisparse_invalidate_written_slots(*arguments) or held


def forgetting(requests: int, layers: int = 61) -> Row:
    def build() -> dict[str, Tensor]:
        held, (own, states) = torch.randint(2 * CELLS, (layers, requests, CELLS)).int(), _shuffled(2, requests)
        return {"held": held, "requests": own.clone(), "rows": held[0, :, 0].clone(), "states": states.clone()}

    shape = f"{requests} x {CELLS} cells, {layers} layers"
    return Row("indexer", "forget_rows", shape, build, 4 * layers * requests * CELLS, plain_forget, vllm_forget)


def plain_fetch(
    f: Framework, source: Array, cache: Array, rows: Array, slots: Array, counts: Array = None, mask: Array = None
) -> Array:
    """It knows where the entries in use lie, which flatters it."""
    used = (slice(None), slice(MISSES) if mask is None else slice(0, 10 * MISSES, 10))
    return f.put(cache, (slots[used] // PAGE_SIZE, slots[used] % PAGE_SIZE), source[rows[used]])


def vllm_fetch(
    source: Tensor, cache: Tensor, rows: Tensor, slots: Tensor, counts: Array = None, mask: Array = None
) -> Call:
    ops, host = torch.ops._C_cache_ops, source.cpu().pin_memory()
    op, wanted = (ops.hisparse_gather_compact, counts) if mask is None else (ops.hisparse_gather_plan, mask)
    return lambda: op(host, cache, rows, slots, wanted) or cache


def fetching(requests: int, masked: bool = False) -> Row:
    def build() -> dict[str, Tensor]:
        source, place = torch.randint(256, (HOST_ROWS, WIDTH), dtype=torch.uint8), torch.arange(K).repeat(requests, 1)
        wanted = (place % 10 == 0) & (place < 10 * MISSES) if masked else torch.full((requests,), MISSES)
        return {
            "source": device_view(source.cpu().pin_memory()) if source.is_cuda else source,
            "cache": torch.zeros(requests * K // PAGE_SIZE, PAGE_SIZE, WIDTH, dtype=torch.uint8),
            "rows": torch.randint(HOST_ROWS, (requests, K)).int(),
            "slots": _shuffled(1, requests * K).view(requests, K),
            "mask" if masked else "counts": wanted.int(),
        }

    shape = f"{requests} x {MISSES} rows from the host{', by a mask' * masked}"
    return Row("indexer", "fetch_rows", shape, build, requests * MISSES * WIDTH, plain_fetch, vllm_fetch, max_calls=6)


ROWS = [
    resolution(1),
    resolution(64),
    forgetting(64),
    fetching(1),
    fetching(16),
    fetching(64),
    fetching(16, masked=True),
]
