"""The first launch: the best two logits of each class of tokens, and the softmax's sums."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts.sampling import MIN_TEMPERATURE
from ...interop.plans.sampling import SUMMARY, Sift
from ..runtime import Strided, launch, strided
from ..tiles import at, await_inputs

INFINITY = tl.constexpr(math.inf)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_MIN_TEMPERATURE = tl.constexpr(MIN_TEMPERATURE)


def sift(logits: Tensor, temperature: Tensor, plan: Sift) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's listed logits, their tokens, and its parts' summaries."""
    rows, vocabulary = logits.shape
    listed = logits.new_empty(rows, plan.listed)
    listed_ids = logits.new_empty(rows, plan.listed, dtype=torch.int32)
    summaries = logits.new_empty(rows, plan.parts, SUMMARY, dtype=torch.float32)
    launch(
        _sift_kernel,
        (rows, plan.parts),
        warps=4,
        logits=strided(logits),
        temperature=strided(temperature),
        listed=strided(listed),
        listed_ids=strided(listed_ids),
        summaries=strided(summaries),
        VOCABULARY=vocabulary,
        CLASSES=plan.classes,
        COLUMNS=plan.columns,
        LOADS=plan.loads,
    )
    return listed, listed_ids, summaries


@triton.jit
def _sift_kernel(
    logits: Strided,
    temperature: Strided,
    listed: Strided,
    listed_ids: Strided,
    summaries: Strided,
    VOCABULARY: tl.constexpr,
    CLASSES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, part, column = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    await_inputs(PDL)
    coldness = coldness_of(tl.load(at(temperature, (row,))))
    best, best_id = tl.full((COLUMNS,), -INFINITY, tl.float32), tl.full((COLUMNS,), VOCABULARY, tl.int32)
    second, second_id, third = best, best_id, best
    total, tempered = tl.zeros_like(best), tl.zeros_like(best)

    for start in range(0, VOCABULARY, LOADS * CLASSES):
        first, earlier = start + part * COLUMNS + column, best
        loaded: tl.tuple = ()
        for load in tl.static_range(LOADS):
            ids = first + load * CLASSES
            loaded += (as_ranked(tl.load(at(logits, (row, ids)), ids < VOCABULARY), ids, VOCABULARY),)
        for load in tl.static_range(LOADS):
            values, ids = loaded[load], first + load * CLASSES
            second_id = tl.where(values > best, best_id, tl.where(values > second, ids, second_id))
            best_id = tl.where(values > best, ids, best_id)
            third = tl.maximum(third, tl.minimum(values, second))
            second = tl.maximum(second, tl.minimum(values, best))
            best = tl.maximum(best, values)
        total, tempered = total * weight(earlier, best, 1.0), tempered * weight(earlier, best, coldness)
        for load in tl.static_range(LOADS):
            total += weight(loaded[load], best, 1.0)
            tempered += weight(loaded[load], best, coldness)

    place, peak = 2 * part * COLUMNS + column, tl.max(best, 0)
    tl.store(at(listed, (row, place)), best)
    tl.store(at(listed, (row, place + COLUMNS)), second)
    tl.store(at(listed_ids, (row, place)), best_id)
    tl.store(at(listed_ids, (row, place + COLUMNS)), second_id)
    total, tempered = total * weight(best, peak, 1.0), tempered * weight(best, peak, coldness)
    summary = peak, tl.max(third, 0), tl.sum(total, 0), tl.sum(tempered, 0)
    for field in tl.static_range(len(summary)):
        tl.store(at(summaries, (row, part, field)), summary[field])


@triton.jit
def merged(summaries: Strided, row: tl.tensor, coldness: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The summary of a whole row."""
    part = tl.arange(0, PARTS)
    peaks, bounds, totals, tempered = [tl.load(at(summaries, (row, part, field))) for field in (0, 1, 2, 3)]
    peak = tl.max(peaks, 0)
    totals, tempered = totals * weight(peaks, peak, 1.0), tempered * weight(peaks, peak, coldness)
    return peak, tl.max(bounds, 0), tl.sum(totals, 0), tl.sum(tempered, 0)


@triton.jit
def as_ranked(logits: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """In float32, with -inf for NaN and past the vocabulary, and the largest number for +inf."""
    values = logits.to(tl.float32)
    return tl.where((ids < VOCABULARY) & (values == values), tl.minimum(values, LARGEST), -INFINITY)


@triton.jit
def coldness_of(temperature: tl.tensor) -> tl.tensor:
    """Its inverse, kept finite and above zero."""
    return 1 / tl.minimum(tl.maximum(temperature, _MIN_TEMPERATURE), 1e30)


@triton.jit
def weight(values: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    """Their probability over that of `peak`, which may be -inf too."""
    return tl.exp((values - tl.maximum(peak, -LARGEST)) * coldness)
