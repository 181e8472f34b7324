"""The rotations."""

import dataclasses

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework, halves
from ..peer import Call
from ..row import TOKENS, Row, normal
from .cache import plain_write_cache, scattered, vllm_write_cache
from .norm import EPS, normed

MAX_POSITIONS = 8192


def _rotated(f: Framework, heads: Array, angles: Array, interleaved: bool) -> Array:
    cos, sin = halves(f.cast(angles, f.xp.float32)[:, None])
    first, second = (heads[..., 0::2], heads[..., 1::2]) if interleaved else halves(heads)
    pairs = f.xp.stack([first * cos - second * sin, second * cos + first * sin], axis=-1 if interleaved else -2)
    return f.cast(pairs.reshape(heads.shape), angles.dtype)


def plain_apply_rope(
    f: Framework, q: Array, k: Array, positions: Array, table: Array, interleaved: bool
) -> list[Array]:
    return [f.put(heads, ..., _rotated(f, heads, table[positions], interleaved)) for heads in (q, k)]


def plain_qk_norm_rope(
    f: Framework,
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    q_heads: int,
    k_heads: int,
) -> Array:
    q, k = normed(f, qkv[:, :q_heads], q_weight), normed(f, qkv[:, q_heads : q_heads + k_heads], k_weight)
    rotated = _rotated(f, f.xp.concatenate([q, k], axis=1), table[positions], interleaved=False)
    return f.put(qkv, (slice(None), slice(q_heads + k_heads)), rotated)


def plain_rope_and_cache(
    f: Framework,
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    slots: Array,
    table: Array,
    q_weight: Array,
    k_weight: Array,
    **scales: Array,
) -> list[Array]:
    heads = k_cache.shape[2]
    sides = (qkv[:, : -2 * heads], q_weight), (qkv[:, -2 * heads : -heads], k_weight)
    q, k = (_rotated(f, normed(f, *side), table[positions], interleaved=False) for side in sides)
    return [q, *plain_write_cache(f, k, qkv[:, -heads:], k_cache, v_cache, slots, "NHD", **scales)]


def vllm_apply_rope(q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> Call:
    wide = positions.long()
    return lambda: torch.ops._C.rotary_embedding(wide, q, k, q.shape[2], table, not interleaved) or (q, k)


def vllm_qk_norm_rope(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, table: Tensor, q_heads: int, k_heads: int
) -> Call:
    sizes = (q_heads, k_heads, k_heads, qkv.shape[2])
    arguments = (qkv.flatten(1), *sizes, EPS, q_weight, k_weight, table, True, positions.long())
    return lambda: torch.ops._C.fused_qk_norm_rope(*arguments) or qkv


def vllm_rope_and_cache(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    **scales: Tensor,
) -> Call:
    """Two launches in vLLM."""
    kv_heads = k_cache.shape[2]
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    rotate = vllm_qk_norm_rope(qkv, q_weight, k_weight, positions, table, q.shape[1], kv_heads)
    write = vllm_write_cache(k, v, k_cache, v_cache, slots, "NHD", **scales)

    def call() -> tuple[Tensor, ...]:
        rotate()
        return q, *write()

    return call


def angles(tokens: int, rotary_size: int) -> dict[str, Tensor]:
    turns = 2 * torch.pi * torch.rand(MAX_POSITIONS, rotary_size // 2)
    table = torch.cat([turns.cos(), turns.sin()], 1).bfloat16()
    return {"positions": torch.randperm(MAX_POSITIONS)[:tokens].int(), "table": table}


def head_weights(head_size: int) -> dict[str, Tensor]:
    return {"q_weight": normal(head_size), "k_weight": normal(head_size)}


def rope(model: str, tokens: int, q_heads: int, k_heads: int, size: int, *, interleaved: bool) -> Row:
    def build() -> dict[str, Tensor]:
        return {"q": normal(tokens, q_heads, size), "k": normal(tokens, k_heads, size)} | angles(tokens, size)

    shape, moved = f"{model}, {tokens} x {q_heads}+{k_heads} x {size}", tokens * size * (4 * (q_heads + k_heads) + 2)
    return Row(
        "rope",
        "apply_rope",
        shape,
        build,
        moved,
        plain_apply_rope,
        vllm_apply_rope,
        options={"interleaved": interleaved},
    )


def normed_rope(model: str, tokens: int, q_heads: int, kv_heads: int, size: int, *, cached: bool) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"qkv": normal(tokens, q_heads + 2 * kv_heads, size)} | head_weights(size) | angles(tokens, size)
        return arrays | (scattered(tokens, kv_heads, size) if cached else {})

    shape = f"{model}, {tokens} x {q_heads}+{kv_heads} x {size}"
    moved = tokens * size * (4 * (q_heads + kv_heads + cached * kv_heads) + 2)
    if cached:
        return Row("rope", "rope_and_cache", shape, build, moved, plain_rope_and_cache, vllm_rope_and_cache)
    options = {"q_heads": q_heads, "k_heads": kv_heads}
    return Row("rope", "qk_norm_rope", shape, build, moved, plain_qk_norm_rope, vllm_qk_norm_rope, options=options)


def rope_into_fp8(model: str, tokens: int, q_heads: int, kv_heads: int, size: int) -> Row:
    row = normed_rope(model, tokens, q_heads, kv_heads, size, cached=True)

    def settled(results: list[Tensor]) -> list[Tensor]:
        """A key that is rounded the other way may take the next code. A sum over its head hides only that."""
        q, k_cache, v_cache = results
        return [q, k_cache.float().abs().sum(3), v_cache]

    return dataclasses.replace(
        row,
        label="rope_and_cache, fp8",
        build=lambda: row.build() | scattered(tokens, kv_heads, size, fp8=True),
        bytes=row.bytes - 2 * tokens * kv_heads * size,
        settled=settled,
    )


ROWS = [
    *(rope("Llama-3-8B", tokens, 32, 8, 128, interleaved=False) for tokens in TOKENS),
    *(rope("DeepSeek-V3", tokens, 128, 1, 64, interleaved=True) for tokens in TOKENS),
    *(normed_rope("Qwen3-8B", tokens, 32, 8, 128, cached=False) for tokens in TOKENS),
    *(normed_rope("Qwen3-8B", tokens, 32, 8, 128, cached=True) for tokens in TOKENS),
    *(rope_into_fp8("Qwen3-8B", tokens, 32, 8, 128) for tokens in TOKENS),
]
