"""The indexer's logits, plain and paged, from one kernel. `interop/plans/index.py` explains how it is divided."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import index_keys as contracts
from ...interop.plans import index as index_plan
from ...interop.plans.index import KeyPages
from ...interop.replay import replayed
from ..cache.codes import Encoding, from_fp8
from ..runtime import Strided, allocate, device_of, fixed_strides, launch, strided, torch_op
from ..tiles import at, await_inputs, padded_range
from .pages import find_keys, load_keys, load_scales
from .windows import window_of

__all__ = ["index_logits", "paged_index_logits"]

_TOKENS, _MAX_KEYS = tl.constexpr(index_plan.TOKENS), tl.constexpr(contracts.MAX_KEYS)
# The keys of a block and the stages of queries: in a prefill, in a decode, and for rows of more than 256 bytes.
_PREFILL, _DECODE, _WIDE = (128, 3), (64, 1), (32, 1)


class _Batch(NamedTuple):
    """Where the windows come from: the first two, or else the rest."""

    starts: Any
    ends: Any
    block_table: Any
    query_starts: Any
    kv_lengths: Any


@replayed
def index_logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 `[tokens, keys]` logits of `q` `[tokens, heads, size]` in windows of `k`. Overwrites only `out`."""
    [result] = contracts.index_logits(
        q, k, weights, starts, ends, q_scale=q_scale, k_scale=k_scale, scale=scale, fill=fill, out=out
    )
    out = allocate(result, out, q)
    _index_logits(q, k, weights, q_scale, k_scale, starts, ends, None, None, None, out, scale, fill)
    return out


@replayed
def paged_index_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    query_starts: Tensor | None,
    kv_lengths: Tensor,
    *,
    columns: int | None = None,
    q_scale: Tensor | None = None,
    scale: float = 1.0,
    fill: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 `[tokens, columns]` logits of a ragged batch `q` `[tokens, heads, size]`. Overwrites only `out`."""
    [result] = contracts.paged_index_logits(
        q, cache, weights, block_table, query_starts, kv_lengths, columns=columns, q_scale=q_scale, scale=scale,
        fill=fill, out=out,
    )  # fmt: skip
    out = allocate(result, out, q)
    _index_logits(q, cache, weights, q_scale, None, None, None, block_table, query_starts, kv_lengths, out, scale, fill)
    return out


@torch_op("out")
def _index_logits(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    block_table: Tensor | None,
    query_starts: Tensor | None,
    kv_lengths: Tensor | None,
    out: Tensor,
    scale: float,
    fill: bool,
) -> None:
    (tokens, heads, size), columns, device = q.shape, out.shape[1], device_of(q)
    sequences, tiles, reach = 0, triton.cdiv(tokens, index_plan.TOKENS), columns
    if block_table is not None:
        sequences, reach = len(block_table), min(block_table.shape[1] * k.shape[1], columns)
        tiles = index_plan.batch_tiles(tokens, sequences, ragged=query_starts is not None)
    # Without fp8 tensor cores, codes are multiplied as bfloat16.
    q = q.view(torch.uint8) if q.itemsize == 1 and not device.rounds_to_fp8 else q
    k = k.view(torch.uint8) if k.itemsize == 1 else k
    is_narrow = size * q.itemsize <= 256 and q.itemsize < 4
    keys, stages = _WIDE if not is_narrow else _DECODE if tokens <= sequences else _PREFILL
    launch(
        _index_logits_kernel,
        (tiles, index_plan.shares(tiles, triton.cdiv(columns, keys), device.processors)),
        warps=4,
        stages=stages,
        q=strided(q),
        k=fixed_strides(k),
        weights=strided(weights),
        q_scale=strided(q_scale),
        k_scale=strided(k_scale),
        batch=_Batch(*map(strided, (starts, ends, block_table, query_starts, kv_lengths))),
        out=strided(out),
        tokens=tokens,
        sequences=sequences,
        pages=len(k),
        reach=reach,
        columns=columns,
        scale=scale,
        HEADS=heads,
        SIZE=size,
        PAGES=None if block_table is None else KeyPages.of(k, size),
        ENCODING=Encoding("e4m3", has_fp8=device.rounds_to_fp8),
        FILL=fill,
        KEYS=keys,
    )


@triton.jit(do_not_specialize=["tokens", "sequences", "pages", "reach", "columns"])
def _index_logits_kernel(
    q: Strided,
    k: Strided,
    weights: Strided,
    q_scale: Strided | None,
    k_scale: Strided | None,
    batch: _Batch,
    out: Strided,
    tokens: int,
    sequences: int,
    pages: int,
    reach: int,
    columns: int,
    scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGES: tl.constexpr,
    ENCODING: tl.constexpr,
    FILL: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # The tensor cores take at least 16 heads, and 32 bytes of each.
    head, column = padded_range(max(HEADS, 16)), padded_range(max(SIZE, 32))
    OPERANDS: tl.constexpr = tl.bfloat16 if q.base.dtype.element_ty == tl.uint8 else q.base.dtype.element_ty
    await_inputs(PDL)
    if PAGES is None:
        first_token = tl.program_id(0) * _TOKENS
        stop = tl.minimum(first_token + _TOKENS, tokens)
        starts, ends = window_of(
            batch.starts, batch.ends, tl.minimum(first_token + tl.arange(0, _TOKENS), stop - 1), reach, 1
        )
        low, high = tl.min(starts, 0), tl.max(ends, 0)
    else:
        sequence, first_token, stop, ahead = _find_tokens(batch, tokens, sequences)
        low, high = 0, tl.minimum(stop + ahead, reach)

    last = tl.where(first_token < stop, columns if FILL else high, 0)
    for first in range(((0 if FILL else low // KEYS) + tl.program_id(1)) * KEYS, last, tl.num_programs(1) * KEYS):
        key = first + tl.arange(0, KEYS)
        if (first < high) & (first + KEYS > low):
            used, factors = key < high, tl.full((KEYS,), scale, tl.float32)
            if PAGES is None:
                keys = tl.load(at(k, (key[:, None], column[None, :])), used[:, None] & (column < SIZE)[None, :], 0)
                if k_scale is not None:
                    factors *= tl.load(at(k_scale, (key,)), used, 0.0)
            else:
                page, row = find_keys(batch.block_table, sequence, key, used, pages, PAGES)
                keys = load_keys(k, page, row, column, used, PAGES)
                if PAGES.groups:
                    factors *= load_scales(k, page, row, 0, used, PAGES).to(tl.float32, bitcast=True)
            keys = _as_operand(keys, OPERANDS, ENCODING)

            for token in range(first_token, stop):
                inside = (head < HEADS)[:, None] & (column < SIZE)[None, :]
                queries = tl.load(at(q, (token, head[:, None], column[None, :])), inside, 0.0)
                gains = tl.load(at(weights, (token, head)), head < HEADS, 0.0).to(tl.float32)
                if q_scale is not None:
                    gains *= tl.load(at(q_scale, (token, head)), head < HEADS, 0.0)
                if PAGES is None:
                    start, end = window_of(batch.starts, batch.ends, token, reach, 1)
                else:
                    start, end = 0, tl.minimum(token + 1 + ahead, reach)
                # With keys as rows, the sum over heads stays within four threads.
                scores = tl.dot(keys, _as_operand(queries, OPERANDS, ENCODING).T, input_precision="ieee")
                logits = tl.sum(tl.maximum(scores, 0.0, tl.PropagateNan.ALL) * gains[None, :], 1) * factors
                seen = (key >= start) & (key < end)
                tl.store(at(out, (token, key)), tl.where(seen, logits, float("-inf")), key < columns if FILL else seen)
        elif FILL:
            for token in range(first_token, stop):
                tl.store(at(out, (token, key)), float("-inf"), key < columns)


@triton.jit
def _find_tokens(batch: _Batch, tokens: int, sequences: int) -> tl.tuple:
    """A tile's sequence, its first token, the one past its last, and how far a token's position is ahead of its row."""
    tile = tl.program_id(0)
    if batch.query_starts is None:
        each, tiles = tokens // sequences, tl.num_programs(0) // sequences
        sequence = tile // tiles
        first, stop = sequence * each + tile % tiles * _TOKENS, (sequence + 1) * each
    else:
        sequence, high = 0, sequences
        while sequence < high:
            middle = (sequence + high + 1) >> 1
            started = (tl.load(at(batch.query_starts, (middle,))) + middle * (_TOKENS - 1)) // _TOKENS <= tile
            sequence, high = tl.where(started, middle, sequence), tl.where(started, high, middle - 1)
        start = tl.load(at(batch.query_starts, (sequence,)))
        first = tl.maximum(start + (tile - (start + sequence * (_TOKENS - 1)) // _TOKENS) * _TOKENS, 0)
        stop = tl.minimum(tl.load(at(batch.query_starts, (sequence + 1,)), sequence < sequences, tokens), tokens)
    length = tl.minimum(tl.maximum(tl.load(at(batch.kv_lengths, (sequence,)), sequence < sequences, 0), 0), _MAX_KEYS)
    return sequence, first, tl.minimum(first + _TOKENS, stop), length - stop


@triton.jit
def _as_operand(tile: tl.tensor, DTYPE: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Bytes are e4m3 codes."""
    if tile.dtype == tl.uint8:
        tile = tile.to(DTYPE, bitcast=True) if DTYPE.primitive_bitwidth == 8 else from_fp8(tile, ENCODING).to(DTYPE)
    return tile
