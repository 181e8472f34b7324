"""The indexer's ops, in NumPy."""

import numpy as np

from ..contracts import indexer as contract
from .precision import Array, widened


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


def _window(row: int, starts: Array | None, ends: Array, queries: int) -> slice:
    sequence, query = divmod(row, queries)
    start, end = 0 if starts is None else int(starts[row]), int(ends[sequence]) - (queries - 1 - query)
    return slice(max(start, 0), max(end, 0))
