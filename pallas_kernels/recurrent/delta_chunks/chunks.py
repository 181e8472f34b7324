"""What the first half hands to the second, and how its chunks are numbered."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ....interop.contracts.delta_chunks import CHUNK
from ...targets.base import Buffer, Listed, Ref, Scalar, divide


class Chunks(NamedTuple):
    """The arrays that `contracts.delta_chunks` defines, or refs to them."""

    decayed_q: Any
    w: Any
    u: Any
    decayed_k: Any
    scores: Any
    decay: Any

    def as_operands(self) -> "Chunks":
        """With the heads of each token side by side in one row."""
        q, w, u, scores = map(as_rows, (self.decayed_q, self.w, self.u, self.scores))
        return Chunks(q, w, u, self.decayed_k, scores, self.decay)


class Path(NamedTuple):
    """What a program walks: one `piece` of `block` values of one head, through the rows `[start, end)`."""

    chunks: Chunks
    head: Array
    piece: Array
    block: int
    first_chunk: Array
    start: Array
    end: Array
    scale: float
    # Whether the scores of later tokens are known to be 0.
    causal: bool

    @property
    def steps(self) -> Array:
        """How many chunks there are."""
        return divide(self.end - self.start + (CHUNK - 1), CHUNK)

    def rows(self, place: Array) -> Listed:
        """Those of the chunk at `place` in the sequence."""
        return adjacent(self.start + place * CHUNK, self.end)

    def values(self, ref: Ref) -> Ref:
        """Its columns, of a ref with all heads' values."""
        return part(part(ref, self.head, ref.shape[1] // self.chunks.decay.shape[1]), self.piece, self.block)

    def chunk(self, place: Array) -> Array:
        """Its number, kept inside the arrays."""
        return jnp.minimum(self.first_chunk + place, self.chunks.decay.shape[0] - 1)


def adjacent(first: Scalar, end: Scalar) -> Listed:
    """A chunk's worth of rows from `first` on. Those outside `[0, end)` are not touched."""
    return Listed(None, first, CHUNK, end)


def as_rows(array: Buffer) -> Any:
    """Keep the first axis and merge the others."""
    shape = (array.shape[0], math.prod(array.shape[1:]))
    return jax.ShapeDtypeStruct(shape, array.dtype) if isinstance(array, jax.ShapeDtypeStruct) else array.reshape(shape)


def part(ref: Ref, index: Scalar, size: int) -> Ref:
    """One of the runs of `size` columns of a two-dimensional ref."""
    return ref.at[:, pl.ds(index * size, size)]


def chunk_starts(query_starts: Array, tokens: int) -> Array:
    """Each sequence's first chunk, and then the number of chunks."""
    lengths = jnp.maximum(jnp.diff(jnp.clip(query_starts, 0, tokens)), 0)
    return jnp.cumsum(jnp.pad((lengths + CHUNK - 1) // CHUNK, (1, 0)))
