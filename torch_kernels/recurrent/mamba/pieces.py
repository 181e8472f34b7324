"""A sequence as pieces, after each of which the state is stored.

Checkpoints cut a sequence into pieces, and speculation makes each token one. Otherwise the sequence is a single piece.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....interop.contracts.sampling import GOLDEN
from ...runtime import Strided
from ...sampling.noise import mix
from ...tiles import at
from ..sequences import resumes, rows_of, slot_of, source_column

_GOLDEN = tl.constexpr(GOLDEN)
# The fields of `Counts`. They change from batch to batch, so no kernel specializes on them.
COUNTS = ("sequences", "tokens", "capacity", "columns", "checkpoints")


class Counts(NamedTuple):
    """The lengths of a call's lists."""

    sequences: int
    tokens: int
    capacity: int
    columns: int
    checkpoints: int


class Places(NamedTuple):
    """Where sequences and their states lie. The state has four axes."""

    state: Strided
    slots: Strided
    query_starts: Strided | None
    has_state: Strided | None
    accepted: Strided | None
    destinations: Strided | None
    checkpoint_ends: Strided | None
    checkpoint_slots: Strided | None
    rounding_key: Strided | None

    def counts(self, tokens: int) -> Counts:
        """For a launch."""
        slots, checkpoints = self.slots.base, 0 if self.checkpoint_ends is None else len(self.checkpoint_ends.base)
        return Counts(len(slots), tokens, len(self.state.base), 1 if slots.ndim == 1 else slots.shape[1], checkpoints)

    @property
    def runs(self) -> int:
        """The sequences, and one more for the padding rows."""
        return len(self.slots.base) + (self.query_starts is not None)


class Sequence(NamedTuple):
    """One program's. It is not live if it has no rows or no slot."""

    number: Any
    first: Any
    end: Any
    slot: Any
    is_live: Any
    resumes: Any


@triton.jit
def find_sequence(places: Places, counts: Counts, number: tl.tensor) -> Sequence:
    """All that is known before the state is loaded, in one trip to memory, or two with speculation."""
    first, end = rows_of(places.query_starts, number, counts.sequences, counts.tokens)
    column = source_column(places.accepted, number, counts.sequences)
    slot = slot_of(places.slots, number, counts.sequences, counts.capacity, column, counts.columns)
    is_live = (slot >= 0) & (first < end)
    return Sequence(number, first, end, slot, is_live, is_live & resumes(places.has_state, number, counts.sequences))


@triton.jit
def pieces_of(places: Places, counts: Counts, sequence: Sequence) -> tl.tuple:
    """The numbers of a live sequence's first and last pieces."""
    first, last = 0, 0
    if places.accepted is not None:
        last = sequence.end - sequence.first - 1
    if places.checkpoint_ends is not None:
        first = _checkpoints_through(places, counts, sequence.first)
        last = _checkpoints_through(places, counts, sequence.end)
    return first, last


@triton.jit
def find_piece(places: Places, counts: Counts, sequence: Sequence, piece: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The row after a piece, and the slot that takes the state there, or -1."""
    end, slot = sequence.end, sequence.slot
    if places.accepted is not None:
        targets = places.slots if places.destinations is None else places.destinations
        end = sequence.first + piece + 1
        slot = slot_of(targets, sequence.number, counts.sequences, counts.capacity, piece, counts.columns)
    elif places.destinations is not None:
        slot = slot_of(places.destinations, sequence.number, counts.sequences, counts.capacity)
    if places.checkpoint_ends is not None:
        end = tl.load(at(places.checkpoint_ends, (piece,)), piece < last, end)
        end = tl.minimum(tl.maximum(end, sequence.first), sequence.end)
        slot = tl.where(piece < last, slot_of(places.checkpoint_slots, piece, last, counts.capacity), slot)
    return end, slot


@triton.jit
def store_state(places: Places, index: tl.tuple, inside: tl.tensor, state: tl.tensor, element: tl.tensor) -> None:
    """Write a tile unless its slot, the first entry of `index`, is -1. `element` counts from the start of a slot."""
    if places.rounding_key is not None:
        key = tl.load(places.rounding_key.base).to(tl.uint32)
        state = _rounded_at_random(state, mix(mix(mix(key + _GOLDEN) + index[0].to(tl.uint32)) + element.to(tl.uint32)))
    tl.store(at(places.state, index), state, inside & (index[0] >= 0))


@triton.jit
def _checkpoints_through(places: Places, counts: Counts, row: tl.tensor) -> tl.tensor:
    """How many end at or before `row`."""
    low, high = counts.checkpoints * 0, counts.checkpoints
    while low < high:
        middle = (low + high) // 2
        has_ended = tl.load(at(places.checkpoint_ends, (middle,))) <= row
        low, high = tl.where(has_ended, middle + 1, low), tl.where(has_ended, high, middle)
    return low


@triton.jit
def _rounded_at_random(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    # The first normal binade has the subnormals' gap, so lifting them there lets the same 13 bits serve.
    lift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((values + lift).to(tl.uint32, bitcast=True) + (noise & 0x1FFF)) & 0xFFFFE000
    return tl.where(tl.abs(values) < 65504.0, bits.to(tl.float32, bitcast=True) - lift, values)
