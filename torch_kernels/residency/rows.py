"""Fetching the host's rows, which is bound by the link to it, and forgetting those that it has rewritten."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import residency as contracts
from ...interop.pinned_tensors import mapped
from ...interop.replay import replayed
from ..cache.codes import as_operand
from ..runtime import Strided, launch, strided, torch_op
from ..tiles import at, await_inputs

__all__ = ["fetch_rows", "forget_rows"]

# What a program takes: bytes of rows, the most of one row, and cells.
_FETCHED_BYTES, _STRETCH_BYTES, _FORGOTTEN_CELLS = 2048, 2048, 1024


@replayed
def forget_rows(rows: Tensor, requests: Tensor, held: Tensor, *, states: Tensor | None = None) -> Tensor:
    """Overwrite with -1 the cells of int32 `held` `[..., states, cells]` that hold a token's row for its request."""
    contracts.forget_rows(rows, requests, held, states=states)
    _forget_rows(held, requests, rows, states)
    return held


@replayed
def fetch_rows(
    rows: Tensor,
    slots: Tensor,
    source: Tensor,
    cache: Tensor,
    *,
    counts: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Overwrite `slots` of `cache` `[pages, page_size, width]` with `rows` of `source`, which may lie on the host."""
    contracts.fetch_rows(rows, slots, source, cache, counts=counts, mask=mask)
    _fetch_rows(source, cache, rows, slots, counts, mask)
    return cache


@triton.jit
def state_of(request: tl.tensor, states: Strided | None, listed: int, count: int) -> tl.tensor:
    """A request's state, one of `count`, or else -1. `states` has `listed` entries."""
    if states is not None:
        request = tl.load(at(states, (request,)), (request >= 0) & (request < listed), -1)
    return tl.where((request >= 0) & (request < count), request, -1)


@torch_op("held")
def _forget_rows(held: Tensor, requests: Tensor, rows: Tensor, states: Tensor | None) -> None:
    held = held if held.ndim == 3 else held[None]
    layers, state_count, cells = held.shape
    launch(
        _forget_rows_kernel,
        (len(rows), layers, triton.cdiv(cells, _FORGOTTEN_CELLS)),
        warps=4,
        held=strided(held),
        requests=strided(requests),
        rows=strided(rows),
        states=strided(states),
        listed=0 if states is None else len(states),
        state_count=state_count,
        CELLS=cells,
        TILE=_FORGOTTEN_CELLS,
    )


@torch_op("cache")
def _fetch_rows(
    source: Tensor, cache: Tensor, rows: Tensor, slots: Tensor, counts: Tensor | None, mask: Tensor | None
) -> None:
    (tokens, k), (pages, page_size, width) = rows.shape, cache.shape
    columns = min(triton.next_power_of_2(width), _STRETCH_BYTES // cache.itemsize)
    entries = min(_FETCHED_BYTES // cache.itemsize // columns, 128)
    launch(
        _fetch_rows_kernel,
        (tokens * triton.cdiv(k, entries), triton.cdiv(width, columns)),
        warps=4,
        cache=strided(as_operand(cache)),
        source=strided(as_operand(mapped(source) if cache.is_cuda else source)),
        rows=strided(rows),
        slots=strided(slots),
        counts=strided(counts),
        mask=strided(mask),
        host_rows=len(source),
        pages=pages,
        K=k,
        PAGE_SIZE=page_size,
        WIDTH=width,
        ENTRIES=entries,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["listed", "state_count"])
def _forget_rows_kernel(
    held: Strided,
    requests: Strided,
    rows: Strided,
    states: Strided | None,
    listed: int,
    state_count: int,
    CELLS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, cell = tl.program_id(0), tl.program_id(2) * TILE + tl.arange(0, TILE)
    await_inputs(PDL)
    row, state = tl.load(at(rows, (token,))), state_of(tl.load(at(requests, (token,))), states, listed, state_count)
    if (row >= 0) & (state >= 0):
        cells = at(held, (tl.program_id(1), state, cell))
        tl.store(cells, -1, tl.load(cells, cell < CELLS, -1) == row)


@triton.jit(do_not_specialize=["host_rows", "pages"])
def _fetch_rows_kernel(
    cache: Strided,
    source: Strided,
    rows: Strided,
    slots: Strided,
    counts: Strided | None,
    mask: Strided | None,
    host_rows: int,
    pages: int,
    K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TURNS: tl.constexpr = (K + ENTRIES - 1) // ENTRIES
    token, first = tl.program_id(0) // TURNS, tl.program_id(0) % TURNS * ENTRIES
    place, column = first + tl.arange(0, ENTRIES)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(PDL)
    count = K if counts is None else tl.minimum(tl.load(at(counts, (token,))), K)
    if first < count:
        row, slot = (
            tl.load(at(rows, (token, place)), place < count, -1),
            tl.load(at(slots, (token, place)), place < count),
        )
        wanted = (row >= 0) & (slot >= 0) & (slot // PAGE_SIZE < pages)
        if mask is not None:
            wanted &= tl.load(at(mask, (token, place)), place < count) != 0
        copies = tl.load(at(source, (row, column)), wanted & (row < host_rows) & (column < WIDTH), 0)
        tl.store(at(cache, (slot // PAGE_SIZE, slot % PAGE_SIZE, column)), copies, wanted & (column < WIDTH))
