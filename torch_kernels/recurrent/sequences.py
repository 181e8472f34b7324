"""How a program finds its sequence's rows and slot, by the rules of `contracts.sequences`.

With `query_starts`, the padding rows count as one more sequence, which is the last and has no slot. A kernel should not
specialize on `sequences` or `tokens`.
"""

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at, clipped

# The starts that a search compares at once.
_SEARCHED = tl.constexpr(256)


@triton.jit
def rows_of(query_starts: Strided | None, sequence: tl.tensor, sequences: int, tokens: int) -> tl.tuple:
    """Its first row and the one after its last, both kept inside the tokens."""
    if query_starts is None:
        first = sequence * (tokens // sequences)
        end = first + tokens // sequences
    else:
        first = clipped(tl.load(at(query_starts, (sequence,))), tokens)
        end = clipped(tl.load(at(query_starts, (sequence + 1,)), sequence < sequences, tokens), tokens)
    return first, end


@triton.jit
def slot_of(
    slots: Strided,
    sequence: tl.tensor,
    sequences: int,
    capacity: int,
    column: tl.tensor = 0,
    columns: int = 1,
    first_slot: int = 0,
) -> tl.tensor:
    """The slot in one of its columns, or -1 if there is no such column or slot. `slots` has one axis or two."""
    index = (sequence, column) if len(slots.strides) == 2 else (sequence,)
    slot = tl.load(at(slots, index), (sequence < sequences) & (column >= 0) & (column < columns), -1)
    return tl.where((slot >= first_slot) & (slot < capacity), slot, -1)


@triton.jit
def source_column(accepted: Strided | None, sequence: tl.tensor, sequences: int) -> tl.tensor:
    """The column that it starts from."""
    return 0 if accepted is None else tl.load(at(accepted, (sequence,)), sequence < sequences, 0) - 1


@triton.jit
def resumes(has_state: Strided | None, sequence: tl.tensor, sequences: int) -> tl.tensor:
    """Whether it starts from its slot, and not from zeros."""
    return sequence >= 0 if has_state is None else tl.load(at(has_state, (sequence,)), sequence < sequences, 0) != 0


@triton.jit
def sequence_at(query_starts: Strided | None, row: tl.tensor, sequences: int, tokens: int) -> tl.tensor:
    """The sequence that owns a row."""
    if query_starts is None:
        found = row // (tokens // sequences)
    else:
        ended = tl.zeros((_SEARCHED,), tl.int32)
        for first in range(0, sequences, _SEARCHED):
            sequence = first + tl.arange(0, _SEARCHED)
            ended += tl.load(at(query_starts, (sequence + 1,)), sequence < sequences, row + 1) <= row
        found = tl.sum(ended, 0)
    return found
