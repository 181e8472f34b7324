"""The indexer's cache and logits, at DeepSeek-V3.2's sizes. vLLM takes its logits from DeepGEMM, which is not raced."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal

HEADS, SIZE, PAGE_SIZE = 64, 128, 64
WIDTH, CODES = SIZE + 4, PAGE_SIZE * SIZE


def plain_write(f: Framework, k: Array, cache: Array, slots: Array) -> Array:
    xp, values = f.xp, f.cast(k, f.xp.float32)
    bits = ((xp.amax(abs(values), 1).clip(1e-4) / 448).view(xp.int32)[:, None] + 0x7FFFFF) & 0x7F800000
    codes = f.cast(values / bits.view(xp.float32), xp.float8_e4m3fn).view(xp.uint8)
    # Inductor cannot view a value that it has yet to store as a narrower type.
    scales = f.cast((bits >> 8 * f.arange(4, k)) & 0xFF, xp.uint8)
    page, row = slots[:, None] // PAGE_SIZE, slots[:, None] % PAGE_SIZE
    pages = f.put(cache.reshape(len(cache), -1), (page, row * SIZE + f.arange(SIZE, k)), codes)
    return f.put(pages, (page, CODES + 4 * row + f.arange(4, k)), scales).reshape(cache.shape)


def vllm_write(k: Tensor, cache: Tensor, slots: Tensor) -> Call:
    slots = slots.long()
    return lambda: torch.ops._C_cache_ops.indexer_k_quant_and_cache(k, cache, slots, SIZE, "ue8m0") or cache


def write(tokens: int) -> Row:
    def build() -> dict[str, Tensor]:
        pages = 2 * tokens // PAGE_SIZE + 16
        cache = torch.zeros(pages, PAGE_SIZE, WIDTH, dtype=torch.uint8)
        return {"k": normal(tokens, SIZE), "cache": cache, "slots": torch.randperm(pages * PAGE_SIZE)[:tokens].int()}

    shape = f"DeepSeek-V3.2, {tokens} x {SIZE}"
    return Row("indexer", "write_index_keys", shape, build, tokens * (2 * SIZE + WIDTH), plain_write, vllm_write)


def _keys(keys: int) -> dict[str, Tensor]:
    return {"k": normal(keys, SIZE).to(torch.float8_e4m3fn), "k_scale": torch.rand(keys) + 0.5}


def _pages(sequences: int, length: int) -> dict[str, Tensor]:
    pages = sequences * length // PAGE_SIZE
    fields = [field.view(torch.uint8).view(pages, -1) for field in _keys(sequences * length).values()]
    table = torch.randperm(pages).int().view(sequences, -1)
    return {"cache": torch.cat(fields, 1).view(pages, PAGE_SIZE, WIDTH), "block_table": table}


def _in_order(f: Framework, cache: Array, block_table: Array) -> tuple[Array, Array]:
    """Codes `[sequences, length, size]` and their scales."""
    pages, sequences = cache.reshape(len(cache), -1)[block_table], len(block_table)
    codes, scales = pages[..., :CODES].reshape(sequences, -1, SIZE), pages[..., CODES:].reshape(sequences, -1)
    return codes.view(f.xp.float8_e4m3fn), scales.view(f.xp.float32)


def plain_gather(f: Framework, cache: Array, block_table: Array, **_: Array) -> tuple[Array, Array]:
    codes, scales = _in_order(f, cache, block_table)
    return codes.reshape(-1, SIZE), scales.reshape(-1, 1)


def vllm_gather(cache: Tensor, block_table: Tensor, key_starts: Tensor, k: Tensor, k_scale: Tensor) -> Call:
    op, scale_bytes = torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache, k_scale.view(torch.uint8)
    return lambda: op(cache, k, scale_bytes, block_table, key_starts) or (k, k_scale)


def gather(sequences: int, length: int) -> Row:
    rows = sequences * length

    def build() -> dict[str, Tensor]:
        buffers = {"k": torch.zeros(rows, SIZE, dtype=torch.float8_e4m3fn), "k_scale": torch.zeros(rows, 1)}
        return _pages(sequences, length) | buffers | {"key_starts": torch.arange(0, rows + 1, length).int()}

    shape = f"DeepSeek-V3.2, {sequences} x {length}"
    return Row("indexer", "gather_index_keys", shape, build, 2 * rows * WIDTH, plain_gather, vllm_gather)


def _logits(f: Framework, q: Array, weights: Array, k: Array, k_scale: Array, ends: Array) -> Array:
    """For `q` `[sequences, tokens, heads, size]` and `k` `[sequences, keys, size]`."""
    xp, (sequences, tokens, *_) = f.xp, q.shape
    scores = f.cast(q, xp.bfloat16).reshape(sequences, -1, SIZE) @ f.cast(k, xp.bfloat16).mT
    weighted = f.cast(scores.clip(0), xp.float32).reshape(sequences, tokens, HEADS, -1) * weights[..., None]
    logits = (weighted.sum(2) * k_scale[:, None]).reshape(sequences * tokens, -1)
    return xp.where(f.arange(logits.shape[1], q) < ends.reshape(-1, 1), logits, -xp.inf)


def plain_logits(f: Framework, q: Array, k: Array, weights: Array, starts: Array, ends: Array, k_scale: Array) -> Array:
    return _logits(f, q[None], weights[None], k[None], k_scale[None], ends)


def plain_paged_logits(
    f: Framework, q: Array, cache: Array, weights: Array, block_table: Array, query_starts: Array, kv_lengths: Array
) -> Array:
    each = (len(block_table), len(q) // len(block_table), HEADS)
    ends = kv_lengths[:, None] - each[1] + 1 + f.arange(each[1], q)
    return _logits(f, q.reshape(*each, SIZE), weights.reshape(each), *_in_order(f, cache, block_table), ends)


def logits(sequences: int, queries: int, length: int, paged: bool = True) -> Row:
    tokens = sequences * queries

    def build() -> dict[str, Tensor]:
        arrays = {"q": normal(tokens, HEADS, SIZE).to(torch.float8_e4m3fn), "weights": torch.randn(tokens, HEADS)}
        if not paged:
            ends = torch.arange(length - tokens + 1, length + 1).int()
            return arrays | _keys(length) | {"starts": torch.zeros_like(ends), "ends": ends}
        arrays["query_starts"] = torch.arange(0, tokens + 1, queries).int()
        return arrays | _pages(sequences, length) | {"kv_lengths": torch.full((sequences,), length).int()}

    return Row(
        "indexer",
        "paged_index_logits" if paged else "index_logits",
        f"DeepSeek-V3.2, {sequences} x {queries} of {length}",
        build,
        sequences * length * WIDTH + tokens * (HEADS * WIDTH + 4 * length),
        plain_paged_logits if paged else plain_logits,
        flops=2 * HEADS * SIZE * tokens * (length - (queries - 1) // 2),
        max_calls=12 if queries == 1 else 3,
        settled=lambda results: [results[0].nan_to_num(neginf=0)],
    )


ROWS = [
    *map(write, TOKENS),
    gather(1, 8192),
    gather(1, 163840),
    gather(16, 32768),
    logits(1, 1, 32768),
    logits(64, 1, 16384),
    logits(1, 2048, 8192),
    logits(1, 2048, 8192, paged=False),
]
