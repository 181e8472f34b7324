"""What both backends agree on.

A contract has its op's name, signature and full documentation. It checks the arguments, raising the error that both
backends raise, and describes the results.
"""

from collections.abc import Callable
from typing import Any, Protocol

from .activation import activate, gated_activation
from .attention import paged_attention, ragged_attention
from .cache import write_cache, write_transposed_cache
from .checks import Results
from .collectives import all_gather, all_reduce, reduce_scatter, sharded_qk_norm
from .convolution import causal_conv
from .copies import convert_cache, copy_pages
from .delta_chunks import chunked_delta_rule, prepare_delta_chunks, walk_delta_chunks
from .delta_rule import delta_gates, delta_step
from .gated_norm import gated_rms_norm
from .hadamard import hadamard_transform
from .index_keys import gather_index_keys, index_logits, paged_index_logits, write_index_keys
from .indexed_rope import indexed_rope_and_cache
from .indexer import positions_to_slots, select_top_k
from .latent_cache import join_heads, latent_rope_and_cache, write_latent_cache
from .latent_gather import gather_latent_cache
from .mamba import chunked_scan, selective_scan, selective_step
from .matmul import grouped_matmul, skinny_matmul
from .merging import merge_attention
from .mla import latent_attention, sparse_latent_attention
from .mla_prefill import latent_prefill
from .moe import fused_experts
from .norm import add_rms_norm, dual_rms_norm, rms_norm
from .quantization import activate_and_quantize, norm_and_quantize, quantize
from .quantized_products import dequantize, quantized_matmul
from .repacking import gather_columns, repack, unswizzle_scales
from .residency import fetch_rows, forget_rows, resolve_residency
from .residuals import attend_residuals
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .routing import route
from .rows import combine_rows, gather_rows, scatter_rows
from .sampling import sample
from .sorting import align_batches, align_routes, describe_groups, sort_routes
from .tokens import embed, hash_ngrams, penalize_repeats

CONTRACTS: dict[str, Callable[..., Results]] = {
    contract.__name__: contract
    for contract in (
        rms_norm,
        add_rms_norm,
        dual_rms_norm,
        apply_rope,
        qk_norm_rope,
        rope_and_cache,
        indexed_rope_and_cache,
        gated_activation,
        activate,
        write_cache,
        write_transposed_cache,
        convert_cache,
        copy_pages,
        write_latent_cache,
        latent_rope_and_cache,
        join_heads,
        gather_latent_cache,
        paged_attention,
        ragged_attention,
        merge_attention,
        latent_prefill,
        latent_attention,
        sparse_latent_attention,
        select_top_k,
        positions_to_slots,
        write_index_keys,
        gather_index_keys,
        index_logits,
        paged_index_logits,
        attend_residuals,
        causal_conv,
        delta_gates,
        delta_step,
        gated_rms_norm,
        chunked_delta_rule,
        prepare_delta_chunks,
        walk_delta_chunks,
        selective_scan,
        selective_step,
        chunked_scan,
        resolve_residency,
        forget_rows,
        fetch_rows,
        sample,
        embed,
        hash_ngrams,
        penalize_repeats,
        route,
        sort_routes,
        align_routes,
        align_batches,
        describe_groups,
        scatter_rows,
        gather_rows,
        combine_rows,
        skinny_matmul,
        grouped_matmul,
        fused_experts,
        quantize,
        norm_and_quantize,
        activate_and_quantize,
        hadamard_transform,
        repack,
        unswizzle_scales,
        gather_columns,
        quantized_matmul,
        dequantize,
    )
}
# A group of ranks belongs to one framework, so these cross no bridge.
COLLECTIVES: dict[str, Callable[..., Results]] = {
    contract.__name__: contract for contract in (all_reduce, all_gather, reduce_scatter, sharded_qk_norm)
}


class Ops(Protocol):
    """A backend: anything that has, for each of `CONTRACTS`, a function of that name and signature."""

    def __getattr__(self, name: str) -> Callable[..., Any]: ...


__all__ = ["COLLECTIVES", "CONTRACTS", "Ops"]
