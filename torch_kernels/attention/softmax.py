"""The running softmax, and the storing of its result."""

import math

import triton
import triton.language as tl

from ..activation import LOG2_E
from ..quantization.codes import result_in_fp8
from ..tiles import at
from .problem import Call
from .scores import HIDDEN, NO_SCORE, filled
from .work import Share, unpack

_LOG_2 = tl.constexpr(math.log(2))


@triton.jit
def first_state(call: Call, share: Share, row: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Each row's peak and total before any key. A sink is a score that the first split has seen already."""
    peak, total = filled(row, NO_SCORE), filled(row, 0.0)
    if call.tables.sinks is not None:
        sink = tl.load(at(call.tables.sinks, (unpack(share, row, GROUP)[1],))).to(tl.float32) * LOG2_E
        sink = tl.where(share.real & (share.split == 0), sink, HIDDEN)
        peak, total = tl.maximum(sink, peak), tl.where(sink > peak, 1.0, total)
    return peak, total


@triton.jit
def weigh(peak: tl.tensor, total: tl.tensor, scores: tl.tensor, factors: tl.tensor) -> tl.tuple:
    """The new peak and total, a block's weights, and the factor by which the earlier weights shrink."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factors)
    weights, decay = tl.exp2(scores * factors[:, None] - new_peak[:, None]), tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.sum(weights, 1), weights, decay


@triton.jit
def result_of(call: Call, share: Share, total: tl.tensor, weighted: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """The weighted mean, as it is stored."""
    factor = tl.where(total == 0, 0.0, 1 / total)
    if call.tables.v_scale is not None:
        factor *= tl.load(at(call.tables.v_scale, (share.sequence, share.kv_head)), share.real, 0.0)
    attended = weighted * factor[:, None]
    if call.tables.out_scale is not None:
        attended = result_in_fp8(attended, tl.load(call.tables.out_scale.base), HAS_FP8)
    return attended.to(call.out.base.dtype.element_ty)


@triton.jit
def store_result(
    call: Call, share: Share, row: tl.tensor, column: tl.tensor, attended: tl.tensor, PROBLEM: tl.constexpr
) -> None:
    """Write a tile of results."""
    token, head, owned = unpack(share, row[:, None], PROBLEM.group)
    written = owned & (column < PROBLEM.value_size)[None, :] & (share.real | PROBLEM.zero_padding)
    tl.store(at(call.out, (token, head, share.split, column[None, :])), attended, written)


@triton.jit
def store_lse(call: Call, share: Share, row: tl.tensor, peak: tl.tensor, total: tl.tensor, GROUP: tl.constexpr) -> None:
    """Write the log-sum-exp, if it is wanted."""
    if call.lse is not None:
        token, head, owned = unpack(share, row, GROUP)
        tl.store(at(call.lse, (token, head, share.split)), (peak + tl.log2(total)) * _LOG_2, owned)
