"""The sequences of a recurrent op, by the rules of `contracts.sequences`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..contracts.checks import Array


class Sequence(NamedTuple):
    """One that has tokens and a slot."""

    number: int
    rows: range
    start: Array  # Its first state, in float64.
    targets: dict[int, int]  # For a row, the slot that takes the state after it.


def sequences_of(
    tokens: int,
    state: Array,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    accepted: Array | None = None,
) -> Iterator[Sequence]:
    """Every other row gives 0, and every other slot keeps what it holds."""
    count = len(slots)
    starts = np.arange(count + 1) * (tokens // max(count, 1)) if query_starts is None else query_starts
    for number, slot in enumerate(slots):
        rows = range(starts[number], starts[number + 1])
        if accepted is None:
            source, targets = slot, dict.fromkeys(rows[-1:], slot)
        else:
            source = slot[accepted[number] - 1] if 1 <= accepted[number] <= len(slot) else -1
            targets = {row: target for row, target in zip(rows, slot, strict=False) if 0 <= target < len(state)}
        if rows and 0 <= source < len(state):
            is_fresh = has_state is not None and not has_state[number]
            start = np.zeros(state.shape[1:]) if is_fresh else state[source].astype(np.float64)
            yield Sequence(number, rows, start, targets)
