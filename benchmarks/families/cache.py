"""The cache writes and copies."""

from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.cache import LARGEST_CODE, CacheShape, Layout, in_layout
from gemel.interop.contracts.checks import Array
from gemel.interop.formats import FP8

from ..frameworks import Framework
from ..peer import Call
from ..row import PAGE_SIZE, TOKENS, Row, normal

# The bfloat16 elements of a key that vLLM's transposed cache keeps together.
_RUN = 8
# vLLM queues a transfer for each page, and a graph of many more would take long to launch.
_COPY_CALLS = 8


def _stored(f: Framework, x: Array, dtype: Any, scale: Array | None) -> Array:
    if scale is None:
        return x
    return f.cast(f.xp.clip(f.cast(x, f.xp.float32) / scale, -LARGEST_CODE[FP8], LARGEST_CODE[FP8]), dtype)


def plain_write_cache(
    f: Framework,
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    layout: Layout,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> list[Array]:
    page_size = CacheShape.of(k_cache, layout).page_size
    rows = in_layout(layout, slots // page_size, slots % page_size, slice(None))
    sides = (k, k_cache, k_scale), (v, v_cache, v_scale)
    return [f.put(cache, rows, _stored(f, x, cache.dtype, scale)) for x, cache, scale in sides]


def plain_write_transposed_cache(
    f: Framework, k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array
) -> list[Array]:
    page, row, each = slots // PAGE_SIZE, slots % PAGE_SIZE, slice(None)
    return [
        f.put(k_cache, (page, each, each, row), k.reshape(*k.shape[:2], -1, _RUN)),
        f.put(v_cache, (page, each, each, each, row), v[:, :, None]),
    ]


def vllm_write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    layout: Layout,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Call:
    views = [cache if layout == "NHD" else cache.transpose(1, 2) for cache in (k_cache, v_cache)]
    unit = k.new_ones(1, dtype=torch.float32)
    arguments = (k, v, *views, slots.long(), "auto", unit, unit)
    if k_scale is not None:
        arguments = (k, v, *(view.view(torch.uint8) for view in views), slots.long(), "fp8", k_scale, v_scale)
    return lambda: torch.ops._C_cache_ops.reshape_and_cache_flash(*arguments) or (k_cache, v_cache)


def vllm_write_transposed_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Call:
    unit = k.new_ones(1, dtype=torch.float32)
    arguments = (k, v, k_cache, v_cache.squeeze(2), slots.long(), "auto", unit, unit)
    return lambda: torch.ops._C_cache_ops.reshape_and_cache(*arguments) or (k_cache, v_cache)


def caches(slots: int, heads: int, head_size: int, layout: Layout = "NHD") -> dict[str, Tensor]:
    axes = CacheShape(slots // PAGE_SIZE, PAGE_SIZE, heads, head_size).axes(layout)
    return {"k_cache": normal(*axes), "v_cache": normal(*axes)}


def scattered(tokens: int, heads: int, head_size: int, layout: Layout = "NHD", fp8: bool = False) -> dict[str, Tensor]:
    slots = max(2 * tokens, 1024)
    arrays = caches(slots, heads, head_size, layout)
    if fp8:
        arrays = {name: cache.to(torch.float8_e4m3fn) for name, cache in arrays.items()}
        arrays |= {"k_scale": torch.full((1,), 2.0**-5), "v_scale": torch.full((1,), 2.0**-6)}
    return arrays | {"slots": torch.randperm(slots)[:tokens].int()}


def cache_write(model: str, tokens: int, heads: int, size: int, layout: Layout, fp8: bool = False) -> Row:
    def build() -> dict[str, Tensor]:
        rows = {"k": normal(tokens, heads, size), "v": normal(tokens, heads, size)}
        return rows | scattered(tokens, heads, size, layout, fp8)

    shape, moved = f"{model}, {tokens} x {heads} x {size}, {layout}", (6 if fp8 else 8) * tokens * heads * size
    return Row(
        "cache",
        "write_cache",
        shape,
        build,
        moved,
        plain_write_cache,
        vllm_write_cache,
        options={"layout": layout},
        label="write_cache, fp8" if fp8 else None,
    )


def transposed_write(model: str, tokens: int, heads: int, size: int) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"k": normal(tokens, heads, size), "v": normal(tokens, heads, size)} | scattered(tokens, heads, size)
        arrays["k_cache"] = arrays["k_cache"].view(-1, heads, size // _RUN, PAGE_SIZE, _RUN)
        arrays["v_cache"] = arrays["v_cache"].view(-1, heads, 1, size, PAGE_SIZE)
        return arrays

    shape, moved = f"{model}, {tokens} x {heads} x {size}", 8 * tokens * heads * size
    return Row(
        "cache",
        "write_transposed_cache",
        shape,
        build,
        moved,
        plain_write_transposed_cache,
        vllm_write_transposed_cache,
    )


def plain_convert_cache(f: Framework, cache: Array, out_dtype: str, scale: float) -> Array:
    return _stored(f, cache, getattr(f.xp, out_dtype), scale)


def plain_copy_pages(
    f: Framework, source: Array, destination: Array, source_offsets: Array, destination_offsets: Array
) -> Array:
    return f.put(destination, destination_offsets, source[source_offsets])


def vllm_convert_cache(cache: Tensor, out_dtype: str, scale: float) -> Call:
    codes = torch.empty_like(cache, dtype=getattr(torch, out_dtype))
    arguments = (codes.view(torch.uint8), cache, scale, "fp8")
    return lambda: torch.ops._C_cache_ops.convert_fp8(*arguments) or codes


def vllm_copy_pages(source: Tensor, destination: Tensor, source_offsets: Tensor, destination_offsets: Tensor) -> Call:
    mapping = torch.stack([source_offsets, destination_offsets], 1).long().cpu()
    arguments = (source, destination, source[0].nbytes, mapping)
    return lambda: torch.ops._C_cache_ops.swap_blocks(*arguments) or destination


def converted(model: str, pages: int, heads: int, size: int) -> Row:
    return Row(
        "cache",
        "convert_cache",
        f"{model}, {pages} pages of {heads} x {size}",
        lambda: {"cache": normal(pages, PAGE_SIZE, heads, size)},
        3 * pages * PAGE_SIZE * heads * size,
        plain_convert_cache,
        vllm_convert_cache,
        options={"out_dtype": FP8, "scale": 2.0**-5},
    )


def copied(model: str, pages: int, heads: int, size: int) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {side: normal(2 * pages, PAGE_SIZE, heads, size) for side in ("source", "destination")}
        return arrays | {f"{side}_offsets": torch.randperm(2 * pages)[:pages].int() for side in arrays}

    shape, moved = f"{model}, {pages} pages of {heads} x {size}", 4 * pages * PAGE_SIZE * heads * size
    return Row("cache", "copy_pages", shape, build, moved, plain_copy_pages, vllm_copy_pages, max_calls=_COPY_CALLS)


ROWS = [
    *(cache_write("Llama-3-8B", tokens, 8, 128, "NHD") for tokens in TOKENS),
    *(cache_write("Llama-3-8B", tokens, 8, 128, "HND") for tokens in TOKENS),
    *(cache_write("Llama-3-8B", tokens, 8, 128, "NHD", fp8=True) for tokens in TOKENS),
    *(transposed_write("Llama-3-8B", tokens, 8, 128) for tokens in TOKENS),
    converted("Llama-3-8B", 512, 8, 128),
    copied("Llama-3-8B", 512, 8, 128),
]
