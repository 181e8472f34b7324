"""A step's inputs, packed into one int32 buffer so that they reach the device in one transfer."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..interop.contracts.checks import Array
from .limits import Bucket
from .scheduler import Chunk

type Packed = NDArray[np.int32]

FIELD_ALIGNMENT = 16  # In elements. Kernels are specialized on whether a pointer is aligned.
FLOAT_FIELDS = ("temperature", "top_p")


class Batch(NamedTuple):
    """A ragged batch of prompt chunks and decode tokens, padded to a bucket.

    Padding tokens have slot -1. Padding sequences have no queries, no keys and state slot -1.
    """

    # [tokens]
    token_ids: Array
    previous_rows: Array  # The row of the previous step that drew this token, or -1 if `token_ids` has it.
    positions: Array
    slots: Array
    sequences: Array  # Its row of `block_table`.
    ends: Array  # How many tokens it sees, itself included. Padding sees none.
    # As `paged_attention` takes them.
    block_table: Array
    query_starts: Array
    kv_lengths: Array
    context_lengths: Array  # The tokens that earlier steps cached.
    state_slots: Array  # Each sequence's place in the recurrent layers' states.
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


def packed_size(bucket: Bucket) -> int:
    """The length of a bucket's buffer."""
    return _layout(bucket)[1]


def unpack(bucket: Bucket, ints: Array, floats: Array) -> Batch:
    """Cut a buffer into its fields, in any framework. `floats` is the same buffer with its bits read as float32."""
    fields, _ = _layout(bucket)
    return Batch(*((floats if name in FLOAT_FIELDS else ints)[span].reshape(shape) for name, span, shape in fields))


def padding(bucket: Bucket) -> Packed:
    """A buffer that is all padding. A step on it leaves the cache as it was."""
    packed = np.zeros(packed_size(bucket), np.int32)
    batch = unpack(bucket, packed, packed.view(np.float32))
    batch.previous_rows[:] = batch.slots[:] = batch.state_slots[:] = -1
    batch.top_p[:] = 1
    return packed


def pack(bucket: Bucket, chunks: Sequence[Chunk], block_size: int) -> Packed:
    """Lay out a step in which `chunks[row]` is sequence `row`."""
    packed = padding(bucket)
    batch = unpack(bucket, packed, packed.view(np.float32))

    counts = np.array([chunk.end - chunk.start for chunk in chunks])
    query_ends = np.cumsum(counts)
    rows, tokens = len(chunks), query_ends[-1]
    batch.query_starts[1 : rows + 1] = query_ends
    batch.query_starts[rows + 1 :] = tokens
    batch.last_rows[:rows] = query_ends - 1
    batch.state_slots[:rows] = [chunk.request.state_slot for chunk in chunks]

    for row, (request, start, end, previous_row) in enumerate(chunks):
        first = batch.query_starts[row]
        if previous_row is None:
            batch.token_ids[first : first + end - start] = request.token_ids[start:end]
        else:
            batch.previous_rows[first] = previous_row
        batch.block_table[row, : len(request.pages)] = request.pages
        batch.context_lengths[row], batch.kv_lengths[row] = start, end
        if end >= request.prompt_length:
            batch.temperature[row], batch.top_k[row], batch.top_p[row], batch.seeds[row] = request.sampling
            batch.steps[row] = end - request.prompt_length

    owners = np.repeat(np.arange(rows), counts)
    positions = np.arange(tokens) + (batch.kv_lengths[:rows] - query_ends)[owners]
    batch.positions[:tokens], batch.sequences[:tokens], batch.ends[:tokens] = positions, owners, positions + 1
    batch.slots[:tokens] = batch.block_table[owners, positions // block_size] * block_size + positions % block_size
    return packed


@cache
def _layout(bucket: Bucket) -> tuple[list[tuple[str, slice, tuple[int, ...]]], int]:
    """Each field's name, place and shape, and the length of them all."""
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("token_ids", "previous_rows", "positions", "slots", "sequences", "ends"), (bucket.tokens,)),
        "block_table": (bucket.sequences, bucket.table_width),
        "query_starts": (bucket.sequences + 1,),
    }
    fields, offset = [], 0
    for name in Batch._fields:
        shape = shapes.get(name, (bucket.sequences,))
        size = math.prod(shape)
        fields.append((name, slice(offset, offset + size), shape))
        offset += size + -size % FIELD_ALIGNMENT
    return fields, offset
