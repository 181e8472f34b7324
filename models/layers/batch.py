"""A step's inputs: which tokens it runs, where their pages are, and how to draw the next."""

from typing import NamedTuple

from ...interop.contracts.checks import Array


class Batch(NamedTuple):
    """A ragged batch of prompt chunks and decode tokens, padded to a bucket.

    Padding tokens have slot -1. Padding sequences have no queries, no keys and state slot -1.
    """

    # [tokens]
    token_ids: Array
    drawn_in: Array  # The state slot whose last draw is this token, or -1 if `token_ids` has it.
    positions: Array
    slots: Array
    sequences: Array  # Its row of `block_table`.
    ends: Array  # How many tokens it sees, itself included. Padding sees none.
    # As `paged_attention` takes them.
    block_table: Array
    query_starts: Array
    kv_lengths: Array
    context_lengths: Array  # The tokens that earlier steps cached.
    state_slots: Array  # Each sequence's place in the recurrent layers' states, and among the draws.
    # [sequences]: the row to draw from, then the arguments of `sample`.
    last_rows: Array
    temperature: Array
    top_k: Array
    top_p: Array
    seeds: Array
    steps: Array

    @property
    def ragged(self) -> tuple[Array, Array, Array]:
        """The three arguments by which a paged op finds each sequence's queries and keys."""
        return self.block_table, self.query_starts, self.kv_lengths

    @property
    def has_prompts(self) -> bool:
        """Whether its bucket is one for prompt tokens. The others mostly decode, but may hold a short prompt too."""
        return len(self.positions) > len(self.kv_lengths)
