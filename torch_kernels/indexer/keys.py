"""Writing the indexer's keys to their cache, and gathering them from it. Bound by memory, or by the trips to it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import index_keys as contracts
from ...interop.contracts.index_keys import ScaleFormat
from ...interop.plans import index as index_plan
from ...interop.plans.index import KeyPages
from ...interop.replay import replayed
from ..cache.codes import Encoding, fp8
from ..quantization.codes import LARGEST, divided
from ..runtime import Strided, device_of, fixed_strides, launch, strided, torch_op
from ..tiles import at, await_inputs, padded_range
from .pages import find_keys, in_page, load_keys, load_scales

__all__ = ["gather_index_keys", "write_index_keys"]

_WRITTEN_ROWS, _WRITING_WARPS = 8, 4
_GATHERED_ROWS, _GATHERING_WARPS = 64, 4


@replayed
def write_index_keys(
    k: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    scale_format: ScaleFormat = "power_of_two",
) -> Tensor:
    """Overwrite `slots` of a float or uint8 `cache` with float `k` `[tokens, size]`, perhaps normed and rotated."""
    contracts.write_index_keys(
        k, cache, slots, weight=weight, bias=bias, eps=eps, positions=positions, table=table, scale_format=scale_format
    )
    _write_index_keys(k, cache, slots, weight, bias, positions, table, eps, scale_format)
    return cache


@replayed
def gather_index_keys(
    cache: Tensor, block_table: Tensor, key_starts: Tensor, k: Tensor, k_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrite each sequence's rows of fp8 `k` `[rows, size]` and float32 `k_scale` `[rows, groups]` from `cache`."""
    contracts.gather_index_keys(cache, block_table, key_starts, k, k_scale)
    _gather_index_keys(cache, block_table, key_starts, k, k_scale)
    return k, k_scale


@torch_op("cache")
def _write_index_keys(
    k: Tensor,
    cache: Tensor,
    slots: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    positions: Tensor | None,
    table: Tensor | None,
    eps: float,
    scale_format: str,
) -> None:
    layout = KeyPages.of(cache, k.shape[1])
    launch(
        _write_index_keys_kernel,
        (triton.cdiv(len(k), _WRITTEN_ROWS),),
        warps=_WRITING_WARPS,
        k=strided(k),
        cache=fixed_strides(cache),
        slots=strided(slots),
        weight=strided(weight),
        bias=strided(bias),
        positions=strided(positions),
        table=strided(table),
        tokens=len(k),
        pages=len(cache),
        last_position=0 if table is None else len(table) - 1,
        eps=eps,
        PAIRS=0 if table is None else table.shape[1] // 2,
        PAGES=layout,
        SCALE_FORMAT=scale_format,
        MIN_AMAX=layout.record.min_amax,
        ENCODING=Encoding("e4m3", layout.record.top, has_fp8=device_of(k).rounds_to_fp8),
        ROWS=_WRITTEN_ROWS,
    )


@torch_op("k", "k_scale")
def _gather_index_keys(cache: Tensor, block_table: Tensor, key_starts: Tensor, k: Tensor, k_scale: Tensor) -> None:
    sequences, reach = len(block_table), min(block_table.shape[1] * cache.shape[1], len(k))
    launch(
        _gather_index_keys_kernel,
        (sequences, index_plan.shares(sequences, triton.cdiv(reach, _GATHERED_ROWS), 2 * device_of(k).processors)),
        warps=_GATHERING_WARPS,
        cache=fixed_strides(cache),
        block_table=strided(block_table),
        key_starts=strided(key_starts),
        k=strided(k.view(torch.uint8)),
        k_scale=strided(k_scale.view(torch.int32)),
        pages=len(cache),
        rows=len(k),
        reach=reach,
        PAGES=KeyPages.of(cache, k.shape[1]),
        ROWS=_GATHERED_ROWS,
    )


@triton.jit(do_not_specialize=["tokens", "pages", "last_position"])
def _write_index_keys_kernel(
    k: Strided,
    cache: Strided,
    slots: Strided,
    weight: Strided | None,
    bias: Strided | None,
    positions: Strided | None,
    table: Strided | None,
    tokens: int,
    pages: int,
    last_position: int,
    eps: float,
    PAIRS: tl.constexpr,
    PAGES: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
    MIN_AMAX: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], padded_range(PAGES.size)[None, :]
    inside = (token < tokens) & (column < PAGES.size)
    await_inputs(PDL)
    slot, keys = tl.load(at(slots, (token,)), token < tokens, -1), tl.load(at(k, (token, column)), inside, 0.0)
    if weight is not None or table is not None:
        values, mean, gain = keys.to(tl.float32), 0.0, 1.0
        if table is not None:
            # Columns cannot move between threads, so each reads its partner in the rotation for itself.
            turns, partner, pair = inside & (column < 2 * PAIRS), (column + PAIRS) % (2 * PAIRS), column % PAIRS
            position = tl.minimum(tl.maximum(tl.load(at(positions, (token,)), token < tokens, 0), 0), last_position)
            partners = tl.load(at(k, (token, partner)), turns, 0.0).to(tl.float32)
            cos = tl.load(at(table, (position, pair)), turns).to(tl.float32)
            sin = tl.load(at(table, (position, pair + PAIRS)), turns).to(tl.float32)
        if weight is not None:
            mean = tl.sum(values, 1, keep_dims=True) * (1 / PAGES.size)
            centered = tl.where(inside, values - mean, 0.0)
            gain = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) * (1 / PAGES.size) + eps)
            values = _affine(centered * gain, weight, bias, column + 0 * token, inside)
        if table is not None:
            partners = _affine((partners - mean) * gain, weight, bias, partner + 0 * token, turns)
            values = tl.where(turns, values * cos + tl.where(column < PAIRS, -partners, partners) * sin, values)
        keys = values.to(keys.dtype)

    kept = (slot >= 0) & (slot < tl.cast(pages, tl.int64) * PAGES.page_size)
    page, row = slot // PAGES.page_size, (slot % PAGES.page_size).to(tl.int32)
    if PAGES.groups:
        values, byte = keys.to(tl.float32), tl.arange(0, 4)[None, :]
        magnitudes, scales = tl.where(values == values, tl.abs(values), 0.0), 0.0
        for group in tl.static_range(tl.constexpr(PAGES.groups)):
            own = column // PAGES.group == group
            amax = tl.max(tl.where(own, magnitudes, 0.0), 1, keep_dims=True)
            bits = divided(tl.clamp(amax, MIN_AMAX, LARGEST), ENCODING.top).to(tl.int32, bitcast=True)
            bits = bits if SCALE_FORMAT == "unrounded" else (bits + 0x7FFFFF) & 0x7F800000
            scale = bits.to(tl.float32, bitcast=True)
            scales = tl.where(own, scale, scales) if group else scale
            place = PAGES.first_scale + 4 * (row * PAGES.groups + group) + byte
            tl.store(in_page(cache, page, place, PAGES), bits >> (23 if SCALE_FORMAT == "exponent" else 8 * byte), kept)
        keys = fp8(values, scales, ENCODING)
    tl.store(in_page(cache, page, row * PAGES.size + column, PAGES), keys, kept & inside)


@triton.jit
def _affine(
    values: tl.tensor, weight: Strided | None, bias: Strided | None, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if weight is not None:
        values *= tl.load(at(weight, (column,)), inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(at(bias, (column,)), inside, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["pages", "rows", "reach"])
def _gather_index_keys_kernel(
    cache: Strided,
    block_table: Strided,
    key_starts: Strided,
    k: Strided,
    k_scale: Strided,
    pages: int,
    rows: int,
    reach: int,
    PAGES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, column = tl.program_id(0), padded_range(PAGES.size)
    await_inputs(PDL)
    start = tl.maximum(tl.load(at(key_starts, (sequence,))), 0)
    length = tl.minimum(tl.minimum(tl.maximum(tl.load(at(key_starts, (sequence + 1,))), 0), rows) - start, reach)
    for first in range(tl.program_id(1) * ROWS, length, tl.num_programs(1) * ROWS):
        key = first + tl.arange(0, ROWS)
        used, place = key < length, start + key
        page, row = find_keys(block_table, sequence, key, used, pages, PAGES)
        codes = load_keys(cache, page, row, column, used, PAGES)
        for group in tl.static_range(tl.constexpr(PAGES.groups)):
            tl.store(at(k_scale, (place, group)), load_scales(cache, page, row, group, used, PAGES), used)
        tl.store(at(k, (place[:, None], column[None, :])), codes, used[:, None] & (column < PAGES.size)[None, :])
