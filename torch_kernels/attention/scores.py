"""What is done to a tile's scores before the softmax. They are in base 2.

Here and in `softmax.py` every tile derives from an argument, and so has the caller's layout, as Gluon needs.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..activation import LOG2_E, soft_capped
from ..runtime import Strided
from ..tiles import at
from .problem import Call
from .work import Share, Span, unpack, visible

HIDDEN = tl.constexpr(-math.inf)
# The running maximum starts finite, so that a row with every key masked never computes inf - inf.
NO_SCORE = tl.constexpr(-1e30)
_FEW_ROWS = tl.constexpr(16)


class Scoring(NamedTuple):
    """What each row needs, worked out once."""

    query: tl.tensor  # counted from the sequence's first
    first_seen: tl.tensor
    last_seen: tl.tensor
    scales: tl.tensor
    slopes: tl.tensor


@triton.jit
def scoring_of(
    call: Call, share: Share, row: tl.tensor, scales: tl.tensor, OPTIONS: tl.constexpr, GROUP: tl.constexpr
) -> Scoring:
    """For packed rows whose products lack a positive factor, `scales`."""
    first_seen, last_seen = visible(call, share, row // GROUP, OPTIONS)
    slopes = filled(row, 0.0)
    if call.tables.alibi_slopes is not None:
        head = unpack(share, row, GROUP)[1]
        slopes = tl.load(at(call.tables.alibi_slopes, (share.sequence, head)), share.real, 0.0) * LOG2_E
    return Scoring(row // GROUP, first_seen, tl.minimum(last_seen, share.length - 1), scales, slopes)


@triton.jit
def filled(like: tl.tensor, value: float) -> tl.tensor:
    """A float32 tile in the shape and the layout of an integer one."""
    return (like * 0).to(tl.float32) + value


@triton.jit
def scored(
    call: Call,
    share: Share,
    span: Span,
    scoring: Scoring,
    scores: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    OPTIONS: tl.constexpr,
) -> tl.tuple:
    """The scores for the products with the block from `start`, and the positive factors that they still lack."""
    tables, factors, stop = call.tables, scoring.scales, start + scores.shape[1]
    HAS_TREE: tl.constexpr = tables.tree_bias is not None
    context = share.length - share.queries
    if OPTIONS.soft_cap is not None or tables.alibi_slopes is not None or HAS_TREE:
        scores, factors = scores * factors[:, None], filled(scoring.query, 1.0)
    if OPTIONS.soft_cap is not None:
        numerator, denominator = soft_capped(scores, OPTIONS.soft_cap * LOG2_E)
        scores = numerator / denominator
    if tables.alibi_slopes is not None:
        distance = (context + scoring.query - start).to(tl.float32)[:, None] - offset.to(tl.float32)[None, :]
        distance = tl.sqrt(tl.maximum(distance, 0.0)) if OPTIONS.alibi_sqrt else tl.abs(distance)
        scores -= scoring.slopes[:, None] * distance
    # Skipping the mask pays where arithmetic is the bound. A second loop for that would fill its pipeline again.
    is_cut = True
    if scores.shape[0] > _FEW_ROWS:
        is_cut = stop > span.seen_by_all
        if OPTIONS.forgets:
            is_cut |= start < span.all_from
    if is_cut:
        if HAS_TREE:  # noqa: SIM102  One test is made when compiling, the other when running.
            if stop > context:
                scores += _tree_biases(tables.tree_bias, scoring.query, start + offset - context, span.tree_nodes)
        # Two bits of a key's offset come from its thread. The rest is a literal, which then needs no register.
        own = (offset & 6)[None, :] if scores.shape[0] > _FEW_ROWS else 0
        common = offset[None, :] ^ own
        seen = common <= (scoring.last_seen - start)[:, None] - own
        if OPTIONS.forgets:
            recent = common >= (scoring.first_seen - start)[:, None] - own
            seen &= recent if tables.kept_keys is None else recent | (offset < span.kept - start)[None, :]
        scores = tl.where(seen, scores, HIDDEN)
    return scores, factors


@triton.jit
def _tree_biases(tree_bias: Strided, query_node: tl.tensor, key_node: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """The bias between queries and keys, both counted from the first new token."""
    inside = (query_node < nodes)[:, None] & ((key_node >= 0) & (key_node < nodes))[None, :]
    return tl.load(at(tree_bias, (query_node[:, None], key_node[None, :])), inside, 0.0) * LOG2_E
