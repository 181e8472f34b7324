"""A chunk's two triangles of decayed products, and the inverse of one. `docs/recurrent.md` derives the levels."""

import triton
import triton.language as tl

from .chunks import CHUNK


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """`total + a @ b` in float32, with all of the operands' precision."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def token_pairs() -> tuple[tl.tensor, tl.tensor]:
    """A triangle's rows and its columns."""
    return tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]


@triton.jit
def decayed_by_head(q: tl.tensor, k: tl.tensor, sums: tl.tensor, scale: float) -> tuple[tl.tensor, tl.tensor]:
    """The scores of queries, and the overlaps of keys with earlier ones, from the gates' float64 running `sums`."""
    row, column = token_pairs()
    high = sums.to(tl.float32)
    low = (sums - high).to(tl.float32)
    between = blank_tile() + high[:, None] - high[None, :] + low[:, None] - low[None, :]
    decay = tl.exp2(tl.where(column <= row, between, -float("inf")))
    return (product(q, k.T) * decay * scale).to(q.dtype), (product(k, k.T) * decay).to(q.dtype)


@triton.jit
def split_gates(gates: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """bfloat16 tiles that sum to `gates`, well within the precision of `dtype`."""
    terms: tl.tuple = ()
    for _ in tl.static_range(2 if dtype == tl.float32 else 1):
        # A mask is cheaper than a conversion there and back.
        term = (gates.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        terms, gates = (term.to(tl.bfloat16),) + terms, gates - term
    return (gates.to(tl.bfloat16),) + terms


@triton.jit
def decay_over(tokens: tl.tensor, terms: tl.tuple, blank: tl.tensor, length: tl.tensor) -> tl.tensor:
    """For each row, the decay over the `tokens` that it marks. Gates have one sign, so nothing cancels in their sum."""
    # Not a literal: ptxas can leave a constant register unset in an operand that two wgmmas share.
    one = tl.minimum(length, 1).to(tl.float32).to(tl.bfloat16)
    marks = tl.where(tokens, one, blank)
    total = tl.dot(marks, terms[0])
    for i in tl.static_range(1, len(terms)):
        total = tl.dot(marks, terms[i], total)
    return tl.exp2(total)


@triton.jit
def blank_tile() -> tl.tensor:
    """Zeros in the tensor cores' layout. A tile that is built without them takes a trip through shared memory."""
    return tl.dot(tl.zeros((CHUNK, 16), tl.bfloat16), tl.zeros((16, CHUNK), tl.bfloat16))


@triton.jit
def decayed_by_channel(
    q: tl.tensor, k: tl.tensor, terms: tl.tuple, blank: tl.tensor, scale: float, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The same with gates by channel. A pair's decay is split at a token between them, so neither part passes 1."""
    row, column = token_pairs()
    own = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)[:, None] * scale
    scores, overlaps = tl.where(row == column, own, 0.0).to(q.dtype), tl.zeros((CHUNK, CHUNK), q.dtype)
    half = 1
    while half < _reach(length):
        middle = (row & -2 * half) + half - 1
        between = (column > tl.minimum(row, middle)) & (column <= tl.maximum(row, middle))
        decay = decay_over(between, terms, blank, length)
        queries, keys = q * decay.to(q.dtype), k * decay.to(q.dtype)
        joined = _across_halves(half)
        scores = tl.where(joined, (product(queries, keys.T) * scale).to(q.dtype), scores)
        overlaps = tl.where(joined, product(keys, keys.T).to(q.dtype), overlaps)
        half *= 2
    return scores, overlaps


@triton.jit
def invert(overlaps: tl.tensor, beta: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The inverse of `diag(1 / beta)` plus the overlaps below the diagonal, by substitution in blocks that double."""
    row, column = token_pairs()
    inverse, negated = tl.where(row == column, beta, 0.0).to(overlaps.dtype), -overlaps
    half = 1
    while half < _reach(length):
        corners = product(product(inverse, negated).to(inverse.dtype), inverse)
        inverse = tl.where(_across_halves(half), corners.to(inverse.dtype), inverse)
        half *= 2
    return inverse


@triton.jit
def _reach(length: tl.tensor) -> tl.tensor:
    """There is always a level: on a path that skips the loop, ptxas can leave a later wgmma's descriptor unset."""
    return tl.maximum(length, 2)


@triton.jit
def _across_halves(half: tl.tensor) -> tl.tensor:
    """The pairs whose row is in the second half of a block of `2 * half` tokens, and whose column is in its first."""
    row, column = token_pairs()
    return tl.where((row & half) != 0, (row & -half) - half, -1) == (column & -half)
