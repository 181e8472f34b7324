"""vLLM 0.35's compiled kernels and its FlashAttention-3.

Each function takes an op's arguments, does the set-up that vLLM does once a step, and returns the call to be timed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.cache import Layout

type Call = Callable[[], Any]

_LIBRARIES = ("_C_stable_libtorch.abi3.so", "_vllm_fa3_C.abi3.so")
_EPS = 1e-6


def load(folder: Path) -> None:
    """Register the kernels found in an unpacked vLLM wheel. They need none of its Python."""
    for name in _LIBRARIES:
        library = next(folder.rglob(name), None)
        if library is None:
            raise FileNotFoundError(f"{folder} must hold vLLM 0.35's {name}")
        torch.ops.load_library(str(library))


def rms_norm(x: Tensor, weight: Tensor) -> Call:
    out = torch.empty_like(x)
    return lambda: torch.ops._C.rms_norm(out, x, weight, _EPS) or out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    return lambda: torch.ops._C.fused_add_rms_norm(x, residual, weight, _EPS) or (x, residual)


def gated_activation(x: Tensor) -> Call:
    out = x.new_empty(len(x), x.shape[1] // 2)
    return lambda: torch.ops._C.silu_and_mul(out, x) or out


def apply_rope(q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> Call:
    wide = positions.long()
    return lambda: torch.ops._C.rotary_embedding(wide, q, k, q.shape[2], table, not interleaved) or (q, k)


def qk_norm_rope(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, table: Tensor, q_heads: int, k_heads: int
) -> Call:
    sizes = (q_heads, k_heads, k_heads, qkv.shape[2])
    arguments = (qkv.flatten(1), *sizes, _EPS, q_weight, k_weight, table, True, positions.long())
    return lambda: torch.ops._C.fused_qk_norm_rope(*arguments) or qkv


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, layout: Layout) -> Call:
    views = [cache if layout == "NHD" else cache.transpose(1, 2) for cache in (k_cache, v_cache)]
    unit = k.new_ones(1, dtype=torch.float32)
    arguments = (k, v, *views, slots.long(), "auto", unit, unit)
    return lambda: torch.ops._C_cache_ops.reshape_and_cache_flash(*arguments) or (k_cache, v_cache)


def rope_and_cache(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
) -> Call:
    """Two launches in vLLM."""
    kv_heads = k_cache.shape[2]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    rotate = qk_norm_rope(qkv, q_weight, k_weight, positions, table, q.shape[1], kv_heads)
    write = write_cache(k, v, k_cache, v_cache, slots, "NHD")

    def call() -> tuple[Tensor, ...]:
        rotate()
        return q, *write()

    return call


def paged_attention(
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
