"""The table of rows: each an op at a real model's shape in bfloat16, with the bytes and FLOPs that it cannot avoid."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.cache import CacheShape, Layout

from . import baselines

TOKENS = (1, 64, 8192)
PAGE_SIZE = 16
MAX_POSITIONS = 8192


@dataclasses.dataclass(frozen=True)
class Row:
    """`build` draws a fresh set of the op's arrays on torch's default device."""

    family: str
    op: str
    shape: str
    build: Callable[[], dict[str, Tensor]]
    bytes: int
    flops: int = 0
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    label: str | None = None
    max_calls: int = 48

    @property
    def group(self) -> str:
        return self.label or self.op

    @property
    def name(self) -> str:
        return f"{self.group}, {self.shape}"

    @property
    def calls(self) -> int:
        """Enough that the fixed cost of a replay is small beside them."""
        return min(max(2**30 // self.bytes, 6), self.max_calls)

    @property
    def baseline(self) -> Callable[..., Any]:
        return getattr(baselines, self.op)


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def angles(tokens: int, rotary_size: int) -> dict[str, Tensor]:
    turns = 2 * torch.pi * torch.rand(MAX_POSITIONS, rotary_size // 2)
    table = torch.cat([turns.cos(), turns.sin()], 1).bfloat16()
    return {"positions": torch.randperm(MAX_POSITIONS)[:tokens].int(), "table": table}


def head_weights(head_size: int) -> dict[str, Tensor]:
    return {"q_weight": normal(head_size), "k_weight": normal(head_size)}


def caches(slots: int, heads: int, head_size: int, layout: Layout = "NHD") -> dict[str, Tensor]:
    axes = CacheShape(slots // PAGE_SIZE, PAGE_SIZE, heads, head_size).axes(layout)
    return {"k_cache": normal(*axes), "v_cache": normal(*axes)}


def scattered(tokens: int, heads: int, head_size: int, layout: Layout = "NHD") -> dict[str, Tensor]:
    slots = max(2 * tokens, 1024)
    return caches(slots, heads, head_size, layout) | {"slots": torch.randperm(slots)[:tokens].int()}


def norm(model: str, tokens: int, width: int, *, residual: bool) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"x": normal(tokens, width), "weight": normal(width)}
        return arrays | ({"residual": normal(tokens, width)} if residual else {})

    op = "add_rms_norm" if residual else "rms_norm"
    return Row("norm", op, f"{model}, {tokens} x {width}", build, (8 if residual else 4) * tokens * width + 2 * width)


def rope(model: str, tokens: int, q_heads: int, k_heads: int, size: int, *, interleaved: bool) -> Row:
    def build() -> dict[str, Tensor]:
        return {"q": normal(tokens, q_heads, size), "k": normal(tokens, k_heads, size)} | angles(tokens, size)

    shape, moved = f"{model}, {tokens} x {q_heads}+{k_heads} x {size}", tokens * size * (4 * (q_heads + k_heads) + 2)
    return Row("rope", "apply_rope", shape, build, moved, options={"interleaved": interleaved})


def normed_rope(model: str, tokens: int, q_heads: int, kv_heads: int, size: int, *, cached: bool) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"qkv": normal(tokens, q_heads + 2 * kv_heads, size)} | head_weights(size) | angles(tokens, size)
        return arrays | (scattered(tokens, kv_heads, size) if cached else {})

    shape = f"{model}, {tokens} x {q_heads}+{kv_heads} x {size}"
    moved = tokens * size * (4 * (q_heads + kv_heads + cached * kv_heads) + 2)
    if cached:
        return Row("rope", "rope_and_cache", shape, build, moved)
    return Row("rope", "qk_norm_rope", shape, build, moved, options={"q_heads": q_heads, "k_heads": kv_heads})


def activation(model: str, tokens: int, width: int) -> Row:
    shape = f"{model}, {tokens} x {width}"
    return Row("activation", "gated_activation", shape, lambda: {"x": normal(tokens, 2 * width)}, 6 * tokens * width)


def cache_write(model: str, tokens: int, heads: int, size: int, layout: Layout) -> Row:
    def build() -> dict[str, Tensor]:
        rows = {"k": normal(tokens, heads, size), "v": normal(tokens, heads, size)}
        return rows | scattered(tokens, heads, size, layout)

    shape = f"{model}, {tokens} x {heads} x {size}, {layout}"
    return Row("cache", "write_cache", shape, build, 8 * tokens * heads * size, options={"layout": layout})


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
    return Row("attention", "paged_attention", shape, build, moved, flops, label=label)


def sampling(model: str, rows: int, vocabulary: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {
            "logits": 3 * normal(rows, vocabulary),
            "temperature": torch.zeros(rows),
            "top_k": torch.full((rows,), 50).int(),
            "top_p": torch.full((rows,), 0.9),
            "seeds": torch.randint(2**31, (rows,)).int(),
            "steps": torch.arange(rows).int(),
        }

    shape = f"{model}, {rows} x {vocabulary}"
    # These calls are long for their bytes, so a few fill a replay.
    return Row("sampling", "sample", shape, build, 2 * rows * vocabulary, label="greedy sampling", max_calls=6)


ROWS = [
    *(norm("Llama-3-8B", tokens, 4096, residual=False) for tokens in TOKENS),
    *(norm("DeepSeek-V3", tokens, 7168, residual=False) for tokens in TOKENS),
    *(norm("Llama-3-8B", tokens, 4096, residual=True) for tokens in TOKENS),
    *(rope("Llama-3-8B", tokens, 32, 8, 128, interleaved=False) for tokens in TOKENS),
    *(rope("DeepSeek-V3", tokens, 128, 1, 64, interleaved=True) for tokens in TOKENS),
    *(normed_rope("Qwen3-8B", tokens, 32, 8, 128, cached=False) for tokens in TOKENS),
    *(normed_rope("Qwen3-8B", tokens, 32, 8, 128, cached=True) for tokens in TOKENS),
    *(activation("Llama-3-8B", tokens, 14336) for tokens in TOKENS),
    *(cache_write("Llama-3-8B", tokens, 8, 128, "NHD") for tokens in TOKENS),
    *(cache_write("Llama-3-8B", tokens, 8, 128, "HND") for tokens in TOKENS),
    *(attention("Llama-3-8B", n, 1, keys, 32, 8, 128) for n, keys in ((1, 1024), (1, 32768), (64, 1024), (64, 4096))),
    attention("Qwen2.5-7B", 16, 1, 2048, 28, 4, 128),
    *(attention("Llama-3-8B", n, keys, keys, 32, 8, 128) for n, keys in ((8, 1024), (1, 8192))),
    attention("Qwen2.5-7B", 4, 512, 4096, 28, 4, 128),
    *(sampling("Qwen3-8B", rows, 151936) for rows in (1, 64)),
]
