"""What the first half hands to the second, and how its chunks are numbered."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....interop.contracts import delta_chunks as contracts
from ...runtime import Strided
from ...tiles import at

CHUNK = tl.constexpr(contracts.CHUNK)
# The sequences whose chunks are counted at once.
_COUNTED = tl.constexpr(128)


class Chunks(NamedTuple):
    """The arrays that `contracts.delta_chunks` defines."""

    decayed_q: Any
    w: Any
    u: Any
    decayed_k: Any
    scores: Any
    decay: Any


def tile_width(size: int) -> int:
    """The columns of a tile that the tensor cores can take and that holds `size`."""
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def first_chunk_of(query_starts: Strided | None, sequence: tl.tensor, sequences: int, tokens: int) -> tl.tensor:
    """How many chunks the earlier sequences have."""
    if query_starts is None:
        before = sequence * tl.cdiv(tokens // sequences, CHUNK)
    else:
        before = 0
        for first in range(0, sequence, _COUNTED):
            before += tl.sum(_chunk_counts(query_starts, first, sequence, tokens), 0)
    return before


@triton.jit
def owner_of(query_starts: Strided | None, chunk: tl.tensor, sequences: int, tokens: int) -> tl.tuple:
    """A chunk's sequence, or `sequences` if it is past the last, and its place in that sequence."""
    if query_starts is None:
        each = tl.cdiv(tokens // sequences, CHUNK)
        sequence, before = chunk // each, chunk // each * each
    else:
        sequence, before, first = 0, 0, 0
        while (sequence == first) & (first < sequences):
            counts = _chunk_counts(query_starts, first, sequences, tokens)
            ended = before + tl.cumsum(counts, 0) <= chunk
            passed, chunks = tl.split(tl.sum(tl.join(ended.to(tl.int32), tl.where(ended, counts, 0)), 0))
            sequence, before, first = sequence + passed, before + chunks, first + _COUNTED
    return tl.minimum(sequence, sequences), chunk - before


@triton.jit
def _chunk_counts(query_starts: Strided, first: tl.tensor, end: tl.tensor, tokens: int) -> tl.tensor:
    sequence = first + tl.arange(0, _COUNTED)
    start = tl.maximum(tl.load(at(query_starts, (sequence,)), sequence < end, 0), 0)
    stop = tl.minimum(tl.load(at(query_starts, (sequence + 1,)), sequence < end, 0), tokens)
    return tl.cdiv(tl.maximum(stop - start, 0), CHUNK)
