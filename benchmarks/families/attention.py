"""Paged attention."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import PAGE_SIZE, Row, normal
from .cache import caches


def plain_paged_attention(
    f: Framework, q: Array, k_cache: Array, v_cache: Array, block_table: Array, **_: Array
) -> Array:
    """Gather the pages, then attend. The rows' sequences are all alike and fill their pages."""
    sequences = len(block_table)
    k, v = (cache[block_table].reshape(sequences, -1, *cache.shape[2:]) for cache in (k_cache, v_cache))
    return f.attend(q.reshape(sequences, -1, *q.shape[1:]), k, v).reshape(q.shape)


def vllm_paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, query_starts: Tensor, kv_lengths: Tensor
) -> Call:
    """FlashAttention-3 with its schedule made beforehand, and its own choice of splits and packing."""
    flash = torch.ops._vllm_fa3_C
    _, q_heads, head_size = q.shape
    _, page_size, kv_heads, _ = k_cache.shape
    longest = int(query_starts.diff().max()), int(kv_lengths.max())
    causal_without_window = (True, -1, -1)
    schedule = flash.get_scheduler_metadata(
        len(kv_lengths), *longest, q_heads, kv_heads, head_size, head_size, q.dtype, kv_lengths, query_starts,
        None, None, None, None, page_size, 0, *causal_without_window, False, 0, None, 0,
    )  # fmt: skip
    out = q.new_empty(q.shape)
    arguments = (
        q, k_cache, v_cache, None, None, None, out, query_starts, None, None, None, kv_lengths, *longest, block_table,
        *[None] * 8, head_size**-0.5, *causal_without_window, 0.0, True, schedule, 0, None, 0, None, 1, 0, None,
    )  # fmt: skip
    return lambda: flash.fwd(*arguments)[0]


def attention(model: str, sequences: int, queries: int, keys: int, q_heads: int, kv_heads: int, size: int) -> Row:
    def build() -> dict[str, Tensor]:
        return caches(sequences * keys, kv_heads, size) | {
            # Sharp scores, so that a wrong key moves the result by more than the tolerance.
            "q": 3 * normal(sequences * queries, q_heads, size),
            "block_table": torch.randperm(sequences * keys // PAGE_SIZE).int().view(sequences, -1),
            "query_starts": queries * torch.arange(sequences + 1).int(),
            "kv_lengths": torch.full((sequences,), keys).int(),
        }

    shape = f"{model}, {sequences} x " + (f"{keys}" if queries in (1, keys) else f"last {queries} of {keys}")
    moved = 4 * sequences * size * (queries * q_heads + keys * kv_heads)
    flops = 2 * sequences * q_heads * size * queries * (2 * keys - queries + 1)
    label = "paged decode" if queries == 1 else "paged prefill"
    return Row(
        "attention",
        "paged_attention",
        shape,
        build,
        moved,
        plain_paged_attention,
        vllm_paged_attention,
        flops,
        label=label,
    )


ROWS = [
    *(attention("Llama-3-8B", n, 1, keys, 32, 8, 128) for n, keys in ((1, 1024), (1, 32768), (64, 1024), (64, 4096))),
    attention("Qwen2.5-7B", 16, 1, 2048, 28, 4, 128),
    *(attention("Llama-3-8B", n, keys, keys, 32, 8, 128) for n, keys in ((8, 1024), (1, 8192))),
    attention("Qwen2.5-7B", 4, 512, 4096, 28, 4, 128),
]
