"""MiniMax-M3's fused insert."""

from typing import Any

from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect, expect_choice, expect_count
from ..formats import FP8
from .cache_arguments import FP8_DTYPES, PLAIN_DTYPES, as_bytes, as_e4m3, typed_cache
from .family import Family, split_heads

REPLACES = {"indexed_rope_and_cache": ("fused_minimax_m3_qknorm_rope_kv_insert",)}

_HEAD_SIZE = 128


class MinimaxM3Ops(Family):
    def fused_minimax_m3_qknorm_rope_kv_insert(
        self,
        qkv: Tensor,
        q_norm_weight: Tensor,
        k_norm_weight: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        num_heads: int,
        num_kv_heads: int,
        rotary_dim: int,
        eps: float,
        index_q_norm_weight: Tensor | None,
        index_k_norm_weight: Tensor | None,
        num_index_heads: int,
        slot_mapping: Tensor | None,
        index_slot_mapping: Tensor | None,
        kv_cache: Tensor | None,
        index_cache: Tensor | None,
        block_size: int,
        q_out: Tensor | None,
        index_q_out: Tensor | None,
        kv_cache_dtype: str,
        skip_index_branch: bool = False,
        q_fp8_out: Tensor | None = None,
        q_fp8_scale: float = 1.0,
        kv_k_scale: Tensor | None = None,
        kv_v_scale: Tensor | None = None,
        write_qkv: bool = True,
    ) -> None:
        """Norm by `1 + weight` and rotate the queries and keys of `qkv`, and with a `kv_cache` write both caches.

        The two scales serve "nvfp4" only. `write_qkv=False` is a permission, of which no use is made.
        """
        expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES, "nvfp4"))
        expect_count("num_index_heads", num_index_heads)
        heads = num_heads + 2 * num_kv_heads + num_index_heads + (num_index_heads > 0)
        expect("qkv", qkv, ("tokens", heads * _HEAD_SIZE), FLOATS)
        expect("cos_sin_cache", cos_sin_cache, ("max_positions", rotary_dim), FLOATS)
        is_indexed = num_index_heads > 0 and not skip_index_branch
        if skip_index_branch and not num_index_heads:
            raise ValueError("skip_index_branch needs num_index_heads above 0")
        if index_q_out is not None and not is_indexed:
            raise ValueError("index_q_out must be None unless the index branch is processed")
        if kv_cache is None and kv_cache_dtype == "nvfp4":
            raise ValueError("kv_cache_dtype 'nvfp4' needs a kv_cache")

        outs = {"q_out": q_out, "q_fp8_out": q_fp8_out, "index_q_out": index_q_out}
        q, q_fp8, index_q = (
            out if out is None or out.ndim == 3 else split_heads(n, out, _HEAD_SIZE) for n, out in outs.items()
        )
        options: dict[str, Any] = {"out_q": q, "out_index_q": index_q, "round_keys": not num_index_heads}
        if q_fp8 is not None:
            options |= {"out_q_fp8": as_e4m3("q_fp8_out", q_fp8), "q_scale": q_fp8_scale}
        if is_indexed:
            expect("index_q_norm_weight", index_q_norm_weight, None, FLOATS)
            options |= {"index_q_weight": index_q_norm_weight, "index_k_weight": index_k_norm_weight}
        if kv_cache is not None:
            expect("kv_cache", kv_cache, ("pages", "heads", block_size, "width"), (dtype_name(kv_cache),))
            options["slots"] = slot_mapping
            if kv_cache_dtype == "nvfp4":
                options |= {"kv_cache": as_bytes("kv_cache", kv_cache), "k_scale": kv_k_scale, "v_scale": kv_v_scale}
            else:
                options["kv_cache"] = typed_cache("kv_cache", kv_cache, kv_cache_dtype, None)["cache"]
            if is_indexed:
                expect("index_cache", index_cache, None, (*FLOATS, FP8) if index_q is None else (dtype_name(index_q),))
                index_slots = slot_mapping if index_slot_mapping is None else index_slot_mapping
                options |= {"index_cache": index_cache, "index_slots": index_slots}
        self.backend.indexed_rope_and_cache(
            split_heads("qkv", qkv, _HEAD_SIZE), q_norm_weight, k_norm_weight, positions, cos_sin_cache,
            q_heads=num_heads, kv_heads=num_kv_heads, eps=eps, zero_centered=True, **options,
        )  # fmt: skip
