"""The host's side of a step: the scheduler's chunks as a packed `Batch`."""

from collections.abc import Sequence

import numpy as np

from ..limits import Bucket
from ..runners.packing import Packed
from ..runners.step import batch_layout, unpack
from .scheduler import Chunk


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
