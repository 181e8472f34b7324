"""How a program finds its sequence's rows and slot, by the rules of `contracts.sequences`.

With `query_starts`, the padding rows count as one more sequence, which is the last and has no slot.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..targets.base import Ref, Scalar

# Up to this many columns are all read, which spares one load from waiting for another.
_LOOKED_UP = 8


def as_scalars(
    query_starts: Array | None, slots: Array, has_state: Array | None, accepted: Array | None = None
) -> list[Array | None]:
    """The `scalars` of a launch, which become the first fields of `Sequences`."""
    return [query_starts, slots.reshape(-1), None if has_state is None else has_state.astype(jnp.int32), accepted]


class Sequences(NamedTuple):
    """Four scalar refs, how many sequences and tokens there are, and how many `columns` of slots a sequence has.

    The state's slots are from `first_slot` up to `capacity`.
    """

    query_starts: Ref | None
    slots: Ref
    has_state: Ref | None
    accepted: Ref | None
    sequences: int
    tokens: int
    capacity: int
    columns: int = 1
    first_slot: int = 0

    def rows_of(self, sequence: Scalar) -> tuple[Array, Array]:
        """Its first row and the one after its last, both kept inside the tokens."""
        if self.query_starts is None:
            length = self.tokens // max(self.sequences, 1)
            return jnp.int32(sequence * length), jnp.int32((sequence + 1) * length)
        first, end = self.query_starts[sequence], self.query_starts[jnp.minimum(sequence + 1, self.sequences)]
        end = jnp.where(sequence < self.sequences, end, self.tokens)
        return jnp.clip(first, 0, self.tokens), jnp.clip(end, 0, self.tokens)

    def slot_of(self, sequence: Scalar, column: Scalar = 0) -> Array:
        """The slot in one of its columns, or -1 if there is no such column or slot."""
        exists = (column >= 0) & (column < self.columns) & (jnp.int32(sequence) < self.sequences)
        slot = self.slots[jnp.where(exists, jnp.int32(sequence) * self.columns + column, 0)]
        return jnp.where(exists & (slot >= self.first_slot) & (slot < self.capacity), slot, -1)

    def source_column(self, sequence: Scalar) -> Scalar:
        """The column that it starts from."""
        return 0 if self.accepted is None else self._entry(self.accepted, sequence) - 1

    def source_of(self, sequence: Scalar) -> Array:
        """The slot that it starts from, or -1."""
        column = self.source_column(sequence)
        if self.accepted is None or self.columns > _LOOKED_UP:
            return self.slot_of(sequence, column)
        slots = (jnp.where(column == i, self.slot_of(sequence, i), -1) for i in range(self.columns))
        return functools.reduce(jnp.maximum, slots)

    def resumes(self, sequence: Scalar) -> Array:
        """Whether it starts from its slot, and not from zeros."""
        return jnp.bool_(True) if self.has_state is None else self._entry(self.has_state, sequence) != 0

    def sequence_at(self, row: Scalar) -> Array:
        """The sequence that owns a row."""
        if self.query_starts is None:
            return lax.div(jnp.int32(row), jnp.int32(max(self.tokens // max(self.sequences, 1), 1)))
        found = jnp.int32(0)
        for bit in reversed(range(self.sequences.bit_length())):
            further = jnp.minimum(found + (1 << bit), self.sequences)
            found = jnp.where(self.query_starts[further] <= row, further, found)
        return found

    def _entry(self, vector: Ref, sequence: Scalar) -> Array:
        return vector[jnp.minimum(sequence, max(self.sequences - 1, 0))]
