"""vLLM's rotary embeddings."""

from torch import Tensor

from ..contracts import rope as contracts
from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_count
from .family import Family, merge_leading, split_heads

REPLACES = {"apply_rope": ("rotary_embedding", "rotary_embedding_out"), "qk_norm_rope": ("fused_qk_norm_rope",)}


class RopeOps(Family):
    def rotary_embedding(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool,
        rope_dim_offset: int = 0,
        inverse: bool = False,
    ) -> None:
        """Rotate `query` and `key` in place.

        `positions` is `[tokens]` or `[batch, tokens]`. `query` and `key` have those axes, and then
        `[heads * head_size]` or `[heads, head_size]`.
        """
        options = {"interleaved": not is_neox, "offset": rope_dim_offset, "inverse": inverse}
        for rows, q, *k in _by_token(positions, query, key, head_size):
            self.backend.apply_rope(q, k[0] if k else None, rows, cos_sin_cache, **options)

    def rotary_embedding_out(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        query_out: Tensor,
        key_out: Tensor | None,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool,
    ) -> None:
        """`rotary_embedding` of copies of `query` and `key`, which go to `query_out` and `key_out` first."""
        if (key is None) != (key_out is None):
            raise ValueError("key and key_out must come together")
        copies = {"query_out": (query_out, query)}
        if key is not None and key_out is not None:
            copies["key_out"] = key_out, key
        for name, (out, source) in copies.items():
            expect(name, out, source.shape, (dtype_name(source),))
        for rows, q, *k in _by_token(positions, query, key, head_size):
            contracts.apply_rope(q, k[0] if k else None, rows, cos_sin_cache)
        for out, source in copies.values():
            out.copy_(source)
        self.rotary_embedding(positions, query_out, key_out, head_size, cos_sin_cache, is_neox)

    def fused_qk_norm_rope(
        self,
        qkv: Tensor,
        num_heads_q: int,
        num_heads_k: int,
        num_heads_v: int,
        head_dim: int,
        eps: float,
        q_weight: Tensor,
        k_weight: Tensor,
        cos_sin_cache: Tensor,
        is_neox: bool,
        position_ids: Tensor,
        forced_token_heads_per_warp: int = -1,
    ) -> None:
        """Norm and rotate, in place, the query and key heads of `qkv`, `[tokens, all heads * head_dim]`.

        `forced_token_heads_per_warp` tunes vLLM's kernel and has no effect here.
        """
        expect_count("num_heads_v", num_heads_v)
        expect("qkv", qkv, ("tokens", (num_heads_q + num_heads_k + num_heads_v) * head_dim), FLOATS)
        self.backend.qk_norm_rope(
            split_heads("qkv", qkv, head_dim),
            q_weight,
            k_weight,
            position_ids,
            cos_sin_cache,
            q_heads=num_heads_q,
            k_heads=num_heads_k,
            eps=eps,
            interleaved=not is_neox,
        )


def _by_token(positions: Tensor, query: Tensor, key: Tensor | None, head_size: int) -> list[tuple[Tensor, ...]]:
    """Groups of views with one axis of tokens: the positions, the query's heads, and the key's if there is one."""
    tokens = expect("positions", positions, None, INDICES)
    if len(tokens) not in (1, 2):
        raise ValueError(f"positions must have 1 or 2 axes, got {list(tokens)}")
    rotated = [_per_head("query", query, tokens, head_size)]
    if key is not None:
        rotated.append(_per_head("key", key, tokens, head_size))
        query_heads, key_heads = (view.shape[-2] for view in rotated)
        if key_heads and query_heads % key_heads:
            raise ValueError(f"query must have a multiple of the {key_heads} heads of key, got {query_heads}")
    return merge_leading(positions, *rotated) if len(tokens) == 2 else [(positions, *rotated)]


def _per_head(name: str, tensor: Tensor, tokens: tuple[int, ...], head_size: int) -> Tensor:
    is_split = len(expect(name, tensor, None, FLOATS)) == len(tokens) + 2
    expect(name, tensor, (*tokens, "heads", head_size) if is_split else (*tokens, "heads * head_size"), FLOATS)
    return tensor if is_split else split_heads(name, tensor, head_size)
