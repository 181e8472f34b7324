"""The attention body that runs on every device."""

import triton
import triton.language as tl

from ..tiles import padded_range
from .operands import load_queries, load_rows, scaled_queries
from .problem import Call
from .scores import scored, scoring_of
from .softmax import first_state, result_of, store_lse, store_result, weigh
from .work import Share, find_span, first_key_of, is_used, look_up, place_of


@triton.jit
def portable_body(
    call: Call, share: Share, nodes: int | None, OPTIONS: tl.constexpr, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr
) -> None:
    """Fold a program's keys into its rows' softmax, and store the result."""
    span = find_span(call, share, nodes, OPTIONS, PROBLEM)
    row, column = share.first_row + tl.arange(0, PROBLEM.rows), padded_range(PROBLEM.value_size)
    query = load_queries(call, share, row, padded_range(PROBLEM.head_size), PROBLEM)
    query, scales = scaled_queries(call, share, query, PROBLEM.negated, OPERANDS)
    scoring = scoring_of(call, share, row, scales, OPTIONS, PROBLEM.group)
    peak, total = first_state(call, share, row, PROBLEM.group)
    weighted, offset = tl.zeros([row.shape[0], column.shape[0]], tl.float32), tl.arange(0, PROBLEM.keys)

    INTEGERS: tl.constexpr = PROBLEM.integer_codes
    SWIZZLED: tl.constexpr = OPTIONS.swizzled_v_scales
    k_scales, v_scales = call.tables.k_scale_cache, call.tables.v_scale_cache
    # Pages are looked up a block ahead. Seeing one load depend on another, Triton would halve the pipeline's depth.
    page = look_up(call, share, span, span.begin, offset, PROBLEM)
    for block in range(span.begin, span.end):
        start = first_key_of(call, span, block, PROBLEM.keys)
        place = place_of(call, share, page, start, offset, PROBLEM)
        page = look_up(call, share, span, block + 1, offset, PROBLEM)
        used = is_used(span, start, offset, OPTIONS)
        keys = load_rows(call.k_cache, k_scales, place, used, PROBLEM.head_size, INTEGERS, False, OPERANDS)
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores, factors = scored(call, share, span, scoring, products, start, offset, OPTIONS)
        peak, total, weights, decay = weigh(peak, total, scores, factors)
        values = load_rows(call.v_cache, v_scales, place, used, PROBLEM.value_size, INTEGERS, SWIZZLED, OPERANDS)
        weighted = tl.dot(weights.to(OPERANDS), values, weighted * decay[:, None], input_precision="ieee")

    store_result(call, share, row, column, result_of(call, share, total, weighted, PROBLEM.has_fp8), PROBLEM)
    store_lse(call, share, row, peak, total, PROBLEM.group)
