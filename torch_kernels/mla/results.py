"""From a finished softmax to what is stored."""

import math

import triton
import triton.language as tl

from ..activation import LOG2_E
from ..attention.scores import HIDDEN
from ..attention.work import Share, unpack
from ..runtime import Strided
from ..tiles import at
from .problem import Call

_LOG_2 = tl.constexpr(math.log(2))


@triton.jit
def finish(
    call: Call, share: Share, row: tl.tensor, peak: tl.tensor, total: tl.tensor, PROBLEM: tl.constexpr
) -> tl.tensor:
    """Store what is wanted of each row's scores, and return the factor from its sums to its result."""
    token, head, owned = unpack(share, row, PROBLEM.group)
    place, empty = (token, head, share.split), total == 0
    lse = tl.where(empty, call.empty_lse, (peak + tl.log2(total)) * _LOG_2)
    if PROBLEM.leading:  # noqa: SIM102  Without a schedule, `whole` is None.
        if call.whole.lse is not None:
            tl.store(at(call.whole.lse, place), lse, owned & (share.splits == 1))
    if call.results.lse is not None:
        tl.store(at(call.results.lse, place), lse, owned)
    if call.results.max_scores is not None:
        tl.store(at(call.results.max_scores, place), tl.where(empty, HIDDEN, peak * _LOG_2), owned)
    if call.sinks is not None:
        total += tl.exp2(tl.load(at(call.sinks, (head,))).to(tl.float32) * LOG2_E - peak)
    return tl.where(empty, 0.0, (1 if call.cache_scale is None else tl.load(call.cache_scale)) / total)


@triton.jit
def store_columns(
    out: Strided, share: Share, row: tl.tensor, column: tl.tensor, attended: tl.tensor, FIRST: tl.constexpr,
    WIDTH: tl.constexpr, PROBLEM: tl.constexpr,
) -> None:  # fmt: skip
    """Write `WIDTH` columns of the result, from `FIRST`."""
    token, head, owned = unpack(share, row[:, None], PROBLEM.group)
    written = owned & (column < WIDTH)[None, :] & (share.real | PROBLEM.zero_padding)
    tl.store(at(out, (token, head, share.split, FIRST + column[None, :])), attended, written)
