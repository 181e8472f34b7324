"""From chosen positions to the rows that hold their keys. A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import indexer as contracts
from ...interop.replay import replayed
from ..runtime import Strided, allocate, launch, strided, torch_op, warps_for
from ..tiles import at, await_inputs, padded_range

__all__ = ["positions_to_slots"]


@replayed
def positions_to_slots(
    positions: Tensor,
    block_table: Tensor,
    sequences: Tensor,
    *,
    page_size: int,
    gathered: Tensor | None = None,
    gathered_starts: Tensor | None = None,
    return_counts: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The int32 cache slots of int32 `positions` `[tokens, k]` in each token's sequence, or -1 where there is none."""
    results = contracts.positions_to_slots(
        positions, block_table, sequences, page_size=page_size, gathered=gathered, gathered_starts=gathered_starts,
        return_counts=return_counts, out=out,
    )  # fmt: skip
    out, counts = allocate(results[0], out, positions), allocate(results[1], None, positions) if return_counts else None
    _positions_to_slots(positions, block_table, sequences, gathered, gathered_starts, out, counts, page_size)
    return out if counts is None else (out, counts)


@torch_op("out", "counts")
def _positions_to_slots(
    positions: Tensor,
    block_table: Tensor,
    sequences: Tensor,
    gathered: Tensor | None,
    gathered_starts: Tensor | None,
    out: Tensor,
    counts: Tensor | None,
    page_size: int,
) -> None:
    tokens, k = positions.shape
    launch(
        _positions_to_slots_kernel,
        (tokens,),
        warps=warps_for(k, per_thread=8),
        positions=strided(positions),
        block_table=strided(block_table),
        sequences=strided(sequences),
        gathered=strided(gathered),
        gathered_starts=strided(gathered_starts),
        out=strided(out),
        counts=strided(counts),
        table_rows=block_table.shape[0],
        max_pages=block_table.shape[1],
        runs=0 if gathered_starts is None else len(gathered_starts),
        K=k,
        PAGE_SIZE=page_size,
        LAST_PAGE=contracts.last_page(page_size),
    )


@triton.jit(do_not_specialize=["table_rows", "max_pages", "runs"])
def _positions_to_slots_kernel(
    positions: Strided,
    block_table: Strided,
    sequences: Strided,
    gathered: Strided | None,
    gathered_starts: Strided | None,
    out: Strided,
    counts: Strided | None,
    table_rows: int,
    max_pages: int,
    runs: int,
    K: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LAST_PAGE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, place = tl.program_id(0), padded_range(K)
    await_inputs(PDL)
    position, sequence = tl.load(at(positions, (token, place)), place < K, -1), tl.load(at(sequences, (token,)))
    valid = (position >= 0) & (position // PAGE_SIZE < max_pages) & (sequence >= 0) & (sequence < table_rows)
    page = tl.load(at(block_table, (sequence, position // PAGE_SIZE)), valid, -1)
    slot = tl.where((page >= 0) & (page <= LAST_PAGE), page * PAGE_SIZE + position % PAGE_SIZE, -1)
    if gathered is not None:
        run = tl.load(at(gathered, (token,)))
        start = tl.load(at(gathered_starts, (run,)), (run >= 0) & (run < runs), -1)
        slot = tl.where(run < 0, slot, tl.where(start < 0, -1, start + position))
    valid &= slot >= 0
    tl.store(at(out, (token, place)), tl.where(valid, slot, -1), place < K)
    if counts is not None:
        tl.store(at(counts, (token,)), tl.sum(valid.to(tl.int32), 0))
