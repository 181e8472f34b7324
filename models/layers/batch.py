"""A step's inputs: which tokens it runs, where their pages are, and how to draw the next."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ...interop.contracts.checks import Array
from ..engine.scheduler import Chunk
from ..limits import Bucket
from ..runners.packing import Field, Layout, Packed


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
    def has_prompts(self) -> bool:
        """Whether its bucket is one for prompt tokens. The others mostly decode, but may hold a short prompt too."""
        return len(self.positions) > len(self.kv_lengths)


@cache
def batch_layout(bucket: Bucket) -> Layout:
    """Where the fields of a `Batch` lie in a bucket's buffer."""
    tokens, sequences = (bucket.tokens,), (bucket.sequences,)
    return Layout(
        dict.fromkeys(Batch._fields, Field(sequences))
        | dict.fromkeys(("token_ids", "positions", "sequences", "ends"), Field(tokens))
        | dict.fromkeys(("drawn_in", "slots"), Field(tokens, -1))
        | {
            "block_table": Field((bucket.sequences, bucket.table_width)),
            "query_starts": Field((bucket.sequences + 1,)),
            "state_slots": Field(sequences, -1),
            "temperature": Field(sequences, 0.0),
            "top_p": Field(sequences, 1.0),
        }
    )


def unpack(bucket: Bucket, ints: Array, floats: Array) -> Batch:
    """As `Layout.cut`."""
    return Batch(**batch_layout(bucket).cut(ints, floats))


def pack(bucket: Bucket, chunks: Sequence[Chunk], block_size: int) -> Packed:
    """Lay out a step in which `chunks[row]` is sequence `row`."""
    packed = batch_layout(bucket).padding()
    batch = unpack(bucket, packed, packed.view(np.float32))

    starts, ends = np.array([(chunk.start, chunk.end) for chunk in chunks]).T
    query_ends = np.cumsum(ends - starts)
    rows, tokens = len(chunks), query_ends[-1]
    batch.query_starts[1 : rows + 1] = query_ends
    batch.query_starts[rows + 1 :] = tokens
    batch.last_rows[:rows] = query_ends - 1
    batch.context_lengths[:rows], batch.kv_lengths[:rows] = starts, ends
    batch.state_slots[:rows] = [chunk.request.state_slot for chunk in chunks]

    for row, (request, start, end, drafts) in enumerate(chunks):
        first = batch.query_starts[row]
        if start < len(request.token_ids):
            batch.token_ids[first : first + end - start] = [*request.token_ids[start:end], *drafts]
        else:
            batch.drawn_in[first] = request.state_slot
        batch.block_table[row, : len(request.pages)] = request.pages
        if end >= len(request.token_ids):
            batch.temperature[row], batch.top_k[row], batch.top_p[row], batch.seeds[row] = request.sampling
            batch.steps[row] = end - request.prompt_length

    owners = np.repeat(np.arange(rows), ends - starts)
    positions = np.arange(tokens) + (ends - query_ends)[owners]
    batch.positions[:tokens], batch.sequences[:tokens], batch.ends[:tokens] = positions, owners, positions + 1
    batch.slots[:tokens] = batch.block_table[owners, positions // block_size] * block_size + positions % block_size
    return packed
