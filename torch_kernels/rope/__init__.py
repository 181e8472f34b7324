"""Rotary embedding, with the head norm before it and the cache write after it as options of one kernel.

A program takes one token, so its angles are read once for all heads. Every load comes before the first store: the
buffers may alias, and the compiler would not reorder them itself.
"""

from typing import Any

from torch import Tensor

from ...interop.contracts import rope as contracts
from ...interop.contracts.cache import Layout
from ...interop.replay import replayed
from ..cache.codes import Encoding
from ..cache.slots import cache_arguments, token_major
from ..runtime import allocate, device_of, launch, strided, torch_op, warps_for
from .kernel import rope_kernel

__all__ = ["apply_rope", "qk_norm_rope", "rope_and_cache"]

_NO_CACHE = {
    **dict.fromkeys(("v", "slots", "v_cache", "k_scale", "v_scale", "k_scale_cache", "v_scale_cache")),
    "pages": 0,
    "PAGE_SIZE": 1,
    "ENCODING": Encoding(),
    "SWIZZLED": False,
}


@replayed
def apply_rope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    table: Tensor,
    *,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Overwrite float `q` and `k` `[tokens, heads, head_size]` with their rotation by `table[positions]`."""
    contracts.apply_rope(q, k, positions, table, interleaved=interleaved, offset=offset, inverse=inverse)
    _apply_rope(q, k, positions, table, interleaved, offset, inverse)
    return q, k


@replayed
def qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    q_heads: int,
    k_heads: int,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """Overwrite the query and key heads of float `qkv` `[tokens, heads, head_size]`: RMS norm, then rotation."""
    contracts.qk_norm_rope(
        qkv, q_weight, k_weight, positions, table, q_heads=q_heads, k_heads=k_heads, eps=eps, interleaved=interleaved
    )
    _qk_norm_rope(qkv, q_weight, k_weight, positions, table, q_heads, k_heads, eps, interleaved)
    return qkv


@replayed
def rope_and_cache(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_scale_cache: Tensor | None = None,
    v_scale_cache: Tensor | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Norm and rotate float `qkv` `[tokens, heads, head_size]`, overwriting `out` with q and the caches at `slots`."""
    q, *_ = contracts.rope_and_cache(
        qkv, k_cache, v_cache, positions, slots, table, q_weight=q_weight, k_weight=k_weight, eps=eps,
        interleaved=interleaved, k_scale=k_scale, v_scale=v_scale, k_scale_cache=k_scale_cache,
        v_scale_cache=v_scale_cache, layout=layout, swizzled_v_scales=swizzled_v_scales, four_over_six=four_over_six,
        out=out,
    )  # fmt: skip
    out = allocate(q, out, qkv)
    _rope_and_cache(
        qkv, positions, slots, table, q_weight, k_weight, out, eps, interleaved, bool(batch_invariant),
        k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache, layout, swizzled_v_scales, four_over_six,
    )  # fmt: skip
    return out, *[cache for cache in (k_cache, v_cache, k_scale_cache, v_scale_cache) if cache is not None]


@torch_op("q", "k")
def _apply_rope(
    q: Tensor, k: Tensor | None, positions: Tensor, table: Tensor, interleaved: bool, offset: int, inverse: bool
) -> None:
    _launch(q, k, positions, table, interleaved, offset=offset, inverse=inverse)


@torch_op("qkv")
def _qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    q_heads: int,
    k_heads: int,
    eps: float,
    interleaved: bool,
) -> None:
    q, k = qkv[:, :q_heads], qkv[:, q_heads : q_heads + k_heads]
    _launch(q, k, positions, table, interleaved, weights=(q_weight, k_weight), eps=eps)


@torch_op("q_out", "k_out")
def _norm_and_rotate(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    positions: Tensor,
    table: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    """`qk_norm_rope` of heads that lie anywhere, into new arrays. The compiler's pass calls it."""
    elsewhere = {"q_out": strided(q_out), "k_cache": strided(k_out), **_NO_CACHE}
    _launch(q, k, positions, table, interleaved, weights=(q_weight, k_weight), eps=eps, cached=elsewhere)


@torch_op("out", "k_cache", "v_cache", "k_scale_cache", "v_scale_cache")
def _rope_and_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    out: Tensor,
    eps: float,
    interleaved: bool,
    batch_invariant: bool,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_scale_cache: Tensor | None,
    v_scale_cache: Tensor | None,
    layout: str,
    swizzled_v_scales: bool,
    four_over_six: bool,
) -> None:
    kv_heads = token_major(k_cache, layout).shape[2]
    q, k, v = qkv.split([out.shape[1], kv_heads, kv_heads], dim=1)
    caches = (k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache)
    cached = cache_arguments(*caches, layout, swizzled_v_scales, four_over_six)
    cached |= {"v": strided(v), "slots": strided(slots), "q_out": strided(out)}
    weights = q_weight, k_weight
    _launch(
        q, k, positions, table, interleaved, weights=weights, eps=eps, cached=cached, batch_invariant=batch_invariant
    )


def _launch(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    *,
    offset: int = 0,
    inverse: bool = False,
    weights: tuple[Tensor | None, Tensor | None] = (None, None),
    eps: float = 0.0,
    cached: dict[str, Any] | None = None,
    batch_invariant: bool = False,
) -> None:
    """Rotate `q` and `k` in place, unless the kernel's arguments in `cached` send them elsewhere."""
    in_place = {"q_out": strided(q), "k_cache": strided(k), **_NO_CACHE}
    tokens, q_heads, head_size = q.shape
    k_heads = 0 if k is None else k.shape[1]
    max_positions, rotary_size = table.shape
    # In place and without a norm, the elements that do not rotate need not be touched.
    rest = head_size - rotary_size if cached or weights[0] is not None else 0
    # With a processor to itself, a token is bound by latency, and more threads shorten it. They also reorder a norm.
    per_thread = 8 if tokens <= device_of(q).processors and not batch_invariant else 32
    launch(
        rope_kernel,
        (tokens,),
        warps=warps_for(max(q_heads, k_heads, 1) * (rotary_size + rest), per_thread),
        q=strided(q),
        k=strided(k),
        q_weight=strided(weights[0]),
        k_weight=strided(weights[1]),
        positions=strided(positions),
        table=strided(table),
        max_positions=max_positions,
        eps=eps,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        OFFSET=offset,
        PAIRS=rotary_size // 2,
        REST=rest,
        INTERLEAVED=interleaved,
        INVERSE=inverse,
        **(cached or in_place),
    )
