"""Which keys a query sees, and what is done to its scores before the softmax. Scores are in base 2."""

import math

import triton
import triton.language as tl

from ...interop.contracts.attention import MAX_SPAN, Tables
from ..activation import LOG2_E, soft_capped
from ..runtime import Strided
from ..tiles import at

HIDDEN = tl.constexpr(-math.inf)
# The running maximum starts finite, so that a row with every key masked never computes inf - inf.
NO_SCORE = tl.constexpr(-1e30)
_MAX_SPAN = tl.constexpr(MAX_SPAN)


@triton.jit
def visible(
    position: tl.tensor, owner: tl.tuple, tables: Tables, ranges: int | None, OPTIONS: tl.constexpr
) -> tl.tuple:
    """The first and the last key that a position sees, apart from kept keys, if the sequence had no ends.

    Every rule gives a stretch that holds the position itself, so their union is one stretch. Neither end ever falls as
    the position rises.
    """
    sequence, real = owner
    AHEAD: tl.constexpr = _MAX_SPAN if OPTIONS.lookahead is None else OPTIONS.lookahead
    ahead = 0 if OPTIONS.causal else AHEAD
    if tables.causal_sequences is not None:
        ahead = tl.where(tl.load(at(tables.causal_sequences, (sequence,)), real, 0) != 0, 0, AHEAD)
    first = tl.zeros_like(position) if OPTIONS.window is None else position - (OPTIONS.window - 1)
    reach, last = first, position + ahead
    if OPTIONS.chunk_size is not None:
        chunk = tl.maximum(position, 0) // OPTIONS.chunk_size
        first = tl.maximum(first, (chunk - OPTIONS.chunk_lookback) * OPTIONS.chunk_size)
    if tables.prefix_ranges is not None:
        for entry in range(tl.where(real, ranges, 0)):
            start = tl.load(at(tables.prefix_ranges, (sequence, entry, 0)))
            end = tl.load(at(tables.prefix_ranges, (sequence, entry, 1)))
            inside = (start < end) & (start <= position) & (position <= end)
            low = tl.maximum(start, reach if OPTIONS.window_limits_ranges else 0)
            first = tl.where(inside, tl.minimum(first, low), first)
            last = tl.where(inside, tl.maximum(last, tl.minimum(end, _MAX_SPAN)), last)
    return first, last


@triton.jit
def capped_and_sloped(
    scores: tl.tensor, distance: tl.tensor, slopes: tl.tensor, HAS_SLOPES: tl.constexpr, OPTIONS: tl.constexpr
) -> tl.tensor:
    """The soft cap, then ALiBi, for keys that lie `distance` before their queries."""
    if OPTIONS.soft_cap is not None:
        numerator, denominator = soft_capped(scores, OPTIONS.soft_cap * LOG2_E)
        scores = numerator / denominator
    if HAS_SLOPES:
        scores -= slopes[:, None] * (tl.sqrt(tl.maximum(distance, 0.0)) if OPTIONS.alibi_sqrt else tl.abs(distance))
    return scores


@triton.jit
def tree_biases(tree_bias: Strided, query_node: tl.tensor, key_node: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """The bias between queries and keys, both counted from the first new token."""
    inside = (query_node < nodes)[:, None] & ((key_node >= 0) & (key_node < nodes))[None, :]
    return tl.load(at(tree_bias, (query_node[:, None], key_node[None, :])), inside, 0.0) * LOG2_E
