"""Embeddings, n-gram hashes and the repetition penalty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop.contracts import tokens as contracts
from ..interop.replay import replayed
from .recurrent.sequences import sequence_at
from .rows import gather_spans, stretch
from .runtime import Strided, allocate, launch, strided, torch_op
from .tiles import at, await_inputs, padded_range

__all__ = ["embed", "hash_ngrams", "penalize_repeats"]

# The mask's bytes that a program reads: 16 for each of 128 threads.
_PENALIZED_TOGETHER = 2048


@replayed
def embed(
    ids: Tensor,
    weight: Tensor,
    *,
    start: int = 0,
    end: int | None = None,
    added_start: int = 0,
    added_end: int = 0,
    padding: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Copy the rows of int `ids` `[tokens]` from a shard `[rows, width]`, or zeros for others. Overwrites `out`."""
    [result] = contracts.embed(
        ids, weight, start=start, end=end, added_start=added_start, added_end=added_end, padding=padding, out=out
    )
    out = allocate(result, out, weight)
    _embed(weight, ids, out, start, end, added_start, added_end, padding)
    return out


@replayed
def hash_ngrams(
    history: Tensor,
    history_rows: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    weights: Tensor,
    moduli: Tensor,
    offsets: Tensor,
    out: Tensor,
) -> Tensor:
    """Overwrite int32 `out` `[tokens, (longest - 1) * hashes]` with the hashes of the n-grams in int32 `history`."""
    arrays = (history, history_rows, positions, query_starts, weights, moduli, offsets, out)
    contracts.hash_ngrams(*arrays)
    _hash_ngrams(*arrays)
    return out


@replayed
def penalize_repeats(logits: Tensor, penalties: Tensor, seen: Tensor, also_seen: Tensor | None = None) -> Tensor:
    """Overwrite float `logits` `[rows, vocabulary]` where a bool or uint8 mask is set, by `penalties` `[rows]`."""
    contracts.penalize_repeats(logits, penalties, seen, also_seen)
    _penalize_repeats(logits, penalties, seen, also_seen)
    return logits


@torch_op("out")
def _embed(
    weight: Tensor,
    ids: Tensor,
    out: Tensor,
    start: int,
    end: int | None,
    added_start: int,
    added_end: int,
    padding: int,
) -> None:
    gather_spans(weight, ids, out, contracts.spans(len(weight), start, end, added_start, added_end, padding))


@torch_op("out")
def _hash_ngrams(
    history: Tensor,
    history_rows: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    weights: Tensor,
    moduli: Tensor,
    offsets: Tensor,
    out: Tensor,
) -> None:
    launch(
        _hash_ngrams_kernel,
        (len(out),),
        warps=1,
        history=strided(history),
        history_rows=strided(history_rows),
        positions=strided(positions),
        query_starts=strided(query_starts),
        weights=strided(weights),
        moduli=strided(moduli),
        offsets=strided(offsets),
        out=strided(out),
        sequences=len(positions),
        rows=len(history),
        columns=history.shape[1],
        HASHES=weights.shape[1],
        LONGEST=weights.shape[2],
    )


@triton.jit(do_not_specialize=["sequences", "rows", "columns"])
def _hash_ngrams_kernel(
    history: Strided,
    history_rows: Strided,
    positions: Strided,
    query_starts: Strided,
    weights: Strided,
    moduli: Strided,
    offsets: Strided,
    out: Strided,
    sequences: int,
    rows: int,
    columns: int,
    HASHES: tl.constexpr,
    LONGEST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, index = tl.program_id(0), padded_range((LONGEST - 1) * HASHES)
    length, hash_, inside = index // HASHES, index % HASHES, index < (LONGEST - 1) * HASHES
    await_inputs(PDL)

    modulus = tl.maximum(tl.load(at(moduli, (length, hash_)), inside, 1), 1).to(tl.uint64)
    offset = tl.load(at(offsets, (length, hash_)), inside, 0)
    sequence = sequence_at(query_starts, token, sequences, 0)
    is_owned = sequence < sequences
    row = tl.load(at(history_rows, (sequence,)), is_owned, -1)
    column = tl.load(at(positions, (sequence,)), is_owned, 0) + token - tl.load(at(query_starts, (sequence,)))
    exists = (row >= 0) & (row < rows) & (column < columns)
    total, unbroken = tl.zeros_like(modulus), inside
    for back in tl.static_range(LONGEST):
        entry = tl.load(at(history, (row, column - back)), exists & (column >= back), -1)
        unbroken &= (entry >= 0) & (length >= back - 1)
        weight = tl.load(at(weights, (length, hash_, back)), inside, 0)
        total += tl.where(unbroken, entry, 0).to(tl.uint64) * weight.to(tl.uint64)
        # A 64-bit remainder is slow, and four products fit beside the last one.
        if back % 4 == 3 or back == LONGEST - 1:
            total %= modulus
    tl.store(at(out, (token, index)), tl.where(is_owned, total.to(tl.int32) + offset, 0), inside)


@torch_op("logits")
def _penalize_repeats(logits: Tensor, penalties: Tensor, seen: Tensor, also_seen: Tensor | None) -> None:
    rows, vocabulary = logits.shape
    launch(
        _penalize_repeats_kernel,
        (rows * triton.cdiv(vocabulary, _PENALIZED_TOGETHER),),
        warps=4,
        logits=strided(logits),
        penalties=strided(penalties),
        seen=strided(seen.view(torch.uint8)),
        also_seen=None if also_seen is None else strided(also_seen.view(torch.uint8)),
        VOCABULARY=vocabulary,
        COLUMNS=_PENALIZED_TOGETHER,
    )


@triton.jit
def _penalize_repeats_kernel(
    logits: Strided,
    penalties: Strided,
    seen: Strided,
    also_seen: Strided | None,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = stretch(VOCABULARY, COLUMNS)
    await_inputs(PDL)

    penalty = tl.load(at(penalties, (row,))).to(tl.float32)
    marks = tl.load(at(seen, (row, column)), column < VOCABULARY, 0)
    if also_seen is not None:
        marks |= tl.load(at(also_seen, (row, column)), column < VOCABULARY, 0)
    # Few tokens have been seen, so most of the logits are never moved.
    x = tl.load(at(logits, (row, column)), marks != 0, 0).to(tl.float32)
    tl.store(at(logits, (row, column)), tl.where(x > 0, x / penalty, x * penalty), marks != 0)
