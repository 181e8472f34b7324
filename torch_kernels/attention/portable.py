"""The attention body that runs on every device, and its launch settings."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Device
from ..tiles import padded_range
from .operands import load_queries, load_rows, scaled_queries
from .problem import Call
from .scores import scored, scoring_of
from .softmax import first_state, result_of, store_lse, store_result, weigh
from .work import Share, find_span, first_key_of, is_used, look_up, place_of

CHOICES = {"keys": (32, 64, 128), "warps": (2, 4, 8), "stages": (2, 3, 4), "programs_per_processor": (2, 3, 4, 8)}


class Tiling(NamedTuple):
    """Launch settings. A batch that is balanced by its lengths is planned for `spare_programs` more to a processor."""

    rows: int
    keys: int
    warps: int
    stages: int
    programs_per_processor: int
    spare_programs: int = 0
    registers: int | None = None


def choose_tiling(
    rows_per_sequence: int, heads_in_batch: int, width: int, operands: int, coded: bool, scaled: bool, device: Device
) -> Tiling:
    """Few rows are bound by reading the cache, many by the tensor cores. Wide heads get less, to fit shared memory.

    `operands` is the bytes in one. A `scaled` cache has scales for each token.
    """
    shrink = max(triton.next_power_of_2(width * operands) // 256, 1)
    keys, light = max(64 // shrink, 16), shrink == 1 and operands == 2
    if shrink > 4:
        return Tiling(16, keys, warps=4, stages=1, programs_per_processor=2)
    if rows_per_sequence > 16:
        rows, stages = 32 if shrink > 2 else 64, 2 if shrink > 1 else 3
        return Tiling(rows, keys, warps=4, stages=stages, programs_per_processor=2)
    if coded and light and not scaled and device.capability == 90:
        # Half the bytes leave no time for the barriers of a softmax across warps, so each warp is a program.
        return Tiling(16, keys=32, warps=1, stages=3, programs_per_processor=8)
    if coded and shrink == 1:  # A stage holds half the bytes, and decoding leaves registers for fewer programs.
        return Tiling(16, keys, warps=4, stages=4, programs_per_processor=2)
    # With programs to spare, more of them at once hide latency better than a deeper pipeline in each.
    if heads_in_batch > 3 * device.processors:
        return Tiling(16, keys, warps=4, stages=2, programs_per_processor=4, registers=128 if light else None)
    return Tiling(16, keys, warps=4, stages=3, programs_per_processor=2, spare_programs=int(light))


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
