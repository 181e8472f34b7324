"""Kimi-K3's epilogues of latent attention. With positions and a table, the rope values turn as interleaved pairs."""

from typing import Any

from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect
from .cache_arguments import BYTES, as_e4m3, expect_pages, expect_row, record_cache
from .family import Family

REPLACES = {
    "latent_rope_and_cache": (
        "fused_kimi_k3_mla_key_concat_kv_cache_insert",
        "fused_kimi_k3_mla_key_concat_ds_mla_insert",
        "fused_kimi_k3_mla_qkv_quant_kv_cache_fp8_insert",
        "fused_kimi_k3_mla_decode_q_concat_kv_cache_insert",
        "fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert",
        "fused_kimi_k3_mla_decode_q_concat_ds_mla_insert",
    ),
    "join_heads": (
        "fused_kimi_k3_mla_kv_concat",
        "fused_kimi_k3_mla_kv_concat_quant_fp8",
    ),
}


class KimiK3Ops(Family):
    def fused_kimi_k3_mla_key_concat_kv_cache_insert(
        self,
        q: Tensor,
        k_nope: Tensor,
        k_pe: Tensor,
        kv_c_normed: Tensor,
        k_out: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """Rotate `q` in place, join `k_nope` and `k_pe` in `k_out`, and store `[kv_c_normed, k_pe]`."""
        options = _in_place(q, k_pe, cos_sin_cache) | {"k": k_nope, "out_k": k_out} | _floats(k_cache)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def fused_kimi_k3_mla_key_concat_ds_mla_insert(
        self,
        q: Tensor,
        k_nope: Tensor,
        k_pe: Tensor,
        kv_c_normed: Tensor,
        k_out: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """As the plain prefill form, with a cache of 656-byte records."""
        options = _in_place(q, k_pe, cos_sin_cache) | {"k": k_nope, "out_k": k_out}
        options |= record_cache("k_cache", k_cache, "fp8_g128", kv_c_normed)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def fused_kimi_k3_mla_qkv_quant_kv_cache_fp8_insert(
        self,
        q: Tensor,
        k_nope: Tensor,
        k_pe: Tensor,
        kv_c_normed: Tensor,
        v: Tensor,
        q_fp8: Tensor,
        k_fp8: Tensor,
        v_fp8: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        q_scale_inv: Tensor,
        k_scale_inv: Tensor,
        v_scale_inv: Tensor,
        cache_scale_inv: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """As the plain prefill form, with codes of `q`, the keys, `v` and the row. Each scale comes inverted."""
        expect("q_fp8", q_fp8, q.shape, BYTES)
        options = {"q": q, "q_rope": None, "q_factor": q_scale_inv, "out": as_e4m3("q_fp8", q_fp8)}
        options |= {"k": k_nope, "k_factor": k_scale_inv, "out_k": as_e4m3("k_fp8", k_fp8)}
        options |= {"v": v, "v_factor": v_scale_inv, "out_v": as_e4m3("v_fp8", v_fp8)}
        options |= _codes(k_cache, cache_scale_inv)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def fused_kimi_k3_mla_kv_concat(self, k_nope: Tensor, k_pe: Tensor, k_out: Tensor) -> None:
        """Fill each head of `k_out` with that of `k_nope`, then the token's `k_pe`."""
        self.backend.join_heads(k_nope, k_pe, out=k_out)

    def fused_kimi_k3_mla_kv_concat_quant_fp8(
        self, k_nope: Tensor, k_pe: Tensor, v: Tensor, k_fp8: Tensor, v_fp8: Tensor
    ) -> None:
        """The codes of those keys and of `v`, with no scale. `k_pe` may be codes already."""
        self.backend.join_heads(k_nope, k_pe, v, fp8=True, out=as_e4m3("k_fp8", k_fp8), out_v=as_e4m3("v_fp8", v_fp8))

    def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
        self,
        ql_nope: Tensor,
        q_pe: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        mqa_q: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """Join `ql_nope` and `q_pe` in `mqa_q`, and store `[kv_c_normed, k_pe]`."""
        options = _joined(ql_nope, q_pe, k_pe, mqa_q) | _floats(k_cache)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def fused_kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert(
        self,
        ql_nope: Tensor,
        q_pe: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        mqa_q: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        q_scale_inv: Tensor,
        cache_scale_inv: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """As the plain decode form, with codes of the queries and the row. Each scale comes inverted."""
        options = _joined(ql_nope, q_pe, k_pe, as_e4m3("mqa_q", mqa_q)) | {"q_factor": q_scale_inv}
        options |= _codes(k_cache, cache_scale_inv)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def fused_kimi_k3_mla_decode_q_concat_ds_mla_insert(
        self,
        ql_nope: Tensor,
        q_pe: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        mqa_q: Tensor,
        k_cache: Tensor,
        slot_mapping: Tensor,
        cache_block_size: int,
        position_ids: Tensor | None = None,
        cos_sin_cache: Tensor | None = None,
    ) -> None:
        """As the plain decode form, with a cache of 656-byte records."""
        options = _joined(ql_nope, q_pe, k_pe, mqa_q) | record_cache("k_cache", k_cache, "fp8_g128", kv_c_normed)
        self._epilogue(kv_c_normed, k_pe, slot_mapping, cache_block_size, position_ids, cos_sin_cache, options)

    def _epilogue(
        self,
        latent: Tensor,
        k_pe: Tensor,
        slots: Tensor,
        page_size: int,
        positions: Tensor | None,
        table: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        expect_pages("k_cache", options["cache"], page_size)
        expect_row(options, latent, k_pe)
        expect("slot_mapping", slots, (len(latent),), INDICES)
        self.backend.latent_rope_and_cache(
            latent=latent, k_rope=k_pe, slots=slots, positions=positions, table=table, interleaved=True, **options
        )


def _in_place(q: Tensor, k_pe: Tensor, table: Tensor | None) -> dict[str, Any]:
    """Only the columns that rotate need be touched, and without a table none."""
    expect("q", q, ("tokens", "heads", "head_size"), FLOATS)
    rope = q[:, : 0 if table is None else None, -k_pe.shape[-1] :]
    return {"q": rope, "q_rope": None, "out": rope}


def _joined(ql_nope: Tensor, q_pe: Tensor, k_pe: Tensor, mqa_q: Tensor) -> dict[str, Any]:
    tokens, heads, size = expect("ql_nope", ql_nope, ("tokens", "heads", "latent_size"), FLOATS)
    expect("q_pe", q_pe, (tokens, heads, k_pe.shape[-1]), FLOATS)
    expect("mqa_q", mqa_q, (tokens, heads, size + k_pe.shape[-1]), (dtype_name(mqa_q),))
    return {"q": ql_nope, "q_rope": q_pe, "out": mqa_q}


def _floats(k_cache: Tensor) -> dict[str, Any]:
    expect("k_cache", k_cache, None, FLOATS)
    return {"cache": k_cache}


def _codes(k_cache: Tensor, inverse_scale: Tensor) -> dict[str, Any]:
    return {"cache": as_e4m3("k_cache", k_cache), "scale": inverse_scale, "scaling": "product"}
