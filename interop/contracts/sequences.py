"""How the recurrent ops find their sequences and states. Their contracts refer to these rules.

- `query_starts`, int32 `[sequences + 1]`, rises from 0: sequence `n` owns rows `query_starts[n]` up to the next entry.
  Rows from the last entry on are padding, and give 0. Without it, the rows are split evenly among the sequences.
- `slots`, int32 `[sequences]`, names each sequence's row of the state, which is read and then overwritten. A sequence
  whose slot is negative, or past the state's end, reads and writes no state, and its rows give 0. An empty sequence
  writes nothing. No two sequences may write the same slot.
- `has_state`, bool or int32 `[sequences]`. Where it is false or 0, the sequence starts from zeros, whatever its slot
  holds. Any other number counts as true, so an engine can pass how many tokens each sequence has had.
- `accepted`, int32 `[sequences]`, is for speculation: how many tokens of the previous step were kept, from 1. `slots`
  is then `[sequences, columns]`. The start is read from column `accepted - 1`, and the state after token `t` goes to
  column `t`, unless that entry is negative or there is no such column. A count that names no column is like a negative
  slot.
"""

from .checks import Array, expect

FLAGS = ("bool", "int32")


def expect_sequences(
    tokens: int, slots: Array, query_starts: Array | None, has_state: Array | None, accepted: Array | None = None
) -> int:
    """Check the arguments above, and return how many sequences there are."""
    sequences, *_ = expect("slots", slots, ("sequences",) if accepted is None else ("sequences", "columns"), ("int32",))
    if query_starts is not None:
        expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    elif tokens % sequences if sequences else tokens:
        raise ValueError(f"without query_starts, the {tokens} tokens must split evenly among the {sequences} slots")
    if has_state is not None:
        expect("has_state", has_state, (sequences,), FLAGS)
    if accepted is not None:
        expect("accepted", accepted, (sequences,), ("int32",))
        if slots.shape[1] == 0:
            raise ValueError("slots must have at least one column")
    return sequences
