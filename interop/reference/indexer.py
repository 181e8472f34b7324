"""The indexer's ops, in NumPy."""

import numpy as np

from ..contracts import indexer as contract
from .precision import Array, widened

__all__ = ["positions_to_slots", "select_top_k"]


@np.errstate(invalid="ignore")
def select_top_k(
    logits: Array, ends: Array, *, k: int, starts: Array | None = None, queries: int = 1, out: Array | None = None
) -> Array:
    """See `contracts.indexer.select_top_k`."""
    contract.select_top_k(**locals())
    positions = np.full((len(logits), k), -1, np.int32)
    for row in range(len(logits)):
        values = widened(logits[row, _window(row, starts, ends, queries)])
        best = np.argsort(-np.where(np.isnan(values), -np.inf, values), kind="stable")[:k]
        positions[row, : len(best)] = np.sort(best)
    return positions


def positions_to_slots(
    positions: Array,
    block_table: Array,
    sequences: Array,
    *,
    page_size: int,
    gathered: Array | None = None,
    gathered_starts: Array | None = None,
    return_counts: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """See `contracts.indexer.positions_to_slots`."""
    contract.positions_to_slots(**locals())
    slots = np.full(positions.shape, -1, np.int32)
    for token, place in np.ndindex(positions.shape):
        position, sequence = int(positions[token, place]), sequences[token]
        if not (0 <= sequence < len(block_table) and 0 <= position < block_table.shape[1] * page_size):
            continue
        if gathered is None or gathered_starts is None or gathered[token] < 0:
            first = int(block_table[sequence, position // page_size]) * page_size
            if 0 <= first <= 2**31 - page_size:
                slots[token, place] = first + position % page_size
        elif gathered[token] < len(gathered_starts) and 0 <= int(gathered_starts[gathered[token]]) < 2**31 - position:
            slots[token, place] = gathered_starts[gathered[token]] + position
    return (slots, (slots >= 0).sum(1, np.int32)) if return_counts else slots


def _window(row: int, starts: Array | None, ends: Array, queries: int) -> slice:
    sequence, query = divmod(row, queries)
    start, end = 0 if starts is None else int(starts[row]), int(ends[sequence]) - (queries - 1 - query)
    return slice(max(start, 0), max(end, 0))
