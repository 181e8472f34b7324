"""The cache write."""

import torch
from torch import Tensor

from gemel.interop.contracts.cache import CacheShape, Layout, in_layout
from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import PAGE_SIZE, TOKENS, Row, normal


def plain_write_cache(
    f: Framework, k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, layout: Layout
) -> list[Array]:
    page_size = CacheShape.of(k_cache, layout).page_size
    rows = in_layout(layout, slots // page_size, slots % page_size, slice(None))
    return [f.put(k_cache, rows, k), f.put(v_cache, rows, v)]


def vllm_write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, layout: Layout) -> Call:
    views = [cache if layout == "NHD" else cache.transpose(1, 2) for cache in (k_cache, v_cache)]
    unit = k.new_ones(1, dtype=torch.float32)
    arguments = (k, v, *views, slots.long(), "auto", unit, unit)
    return lambda: torch.ops._C_cache_ops.reshape_and_cache_flash(*arguments) or (k_cache, v_cache)


def caches(slots: int, heads: int, head_size: int, layout: Layout = "NHD") -> dict[str, Tensor]:
    axes = CacheShape(slots // PAGE_SIZE, PAGE_SIZE, heads, head_size).axes(layout)
    return {"k_cache": normal(*axes), "v_cache": normal(*axes)}


def scattered(tokens: int, heads: int, head_size: int, layout: Layout = "NHD") -> dict[str, Tensor]:
    slots = max(2 * tokens, 1024)
    return caches(slots, heads, head_size, layout) | {"slots": torch.randperm(slots)[:tokens].int()}


def cache_write(model: str, tokens: int, heads: int, size: int, layout: Layout) -> Row:
    def build() -> dict[str, Tensor]:
        rows = {"k": normal(tokens, heads, size), "v": normal(tokens, heads, size)}
        return rows | scattered(tokens, heads, size, layout)

    shape, moved = f"{model}, {tokens} x {heads} x {size}, {layout}", 8 * tokens * heads * size
    return Row(
        "cache", "write_cache", shape, build, moved, plain_write_cache, vllm_write_cache, options={"layout": layout}
    )


ROWS = [
    *(cache_write("Llama-3-8B", tokens, 8, 128, "NHD") for tokens in TOKENS),
    *(cache_write("Llama-3-8B", tokens, 8, 128, "HND") for tokens in TOKENS),
]
