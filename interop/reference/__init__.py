"""The slow, obvious NumPy backend that judges the other two.

It computes in float64 and rounds once. It never writes to an argument: where a contract says that a buffer is
overwritten, the reference returns a new array with what the buffer would then hold.
"""

from .activation import activate, gated_activation
from .attention import paged_attention, ragged_attention
from .cache import write_cache, write_transposed_cache
from .collectives import all_gather, all_reduce, reduce_scatter, sharded_qk_norm
from .convolution import causal_conv
from .copies import convert_cache, copy_pages
from .delta_chunks import chunked_delta_rule, prepare_delta_chunks, walk_delta_chunks
from .delta_rule import delta_gates, delta_step
from .dual_norm import dual_rms_norm
from .gated_norm import gated_rms_norm
from .hadamard import hadamard_transform
from .index_keys import gather_index_keys, index_logits, paged_index_logits, write_index_keys
from .indexed_rope import indexed_rope_and_cache
from .indexer import positions_to_slots, select_top_k
from .latent_cache import gather_latent_cache, join_heads, latent_rope_and_cache, write_latent_cache
from .mamba import chunked_scan, selective_scan, selective_step
from .matmul import grouped_matmul, skinny_matmul
from .merging import merge_attention
from .mla import latent_attention, sparse_latent_attention
from .mla_prefill import latent_prefill
from .moe import fused_experts
from .norm import add_rms_norm, rms_norm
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

__all__ = [
    "activate",
    "activate_and_quantize",
    "add_rms_norm",
    "align_batches",
    "align_routes",
    "all_gather",
    "all_reduce",
    "apply_rope",
    "attend_residuals",
    "causal_conv",
    "chunked_delta_rule",
    "chunked_scan",
    "combine_rows",
    "convert_cache",
    "copy_pages",
    "delta_gates",
    "delta_step",
    "dequantize",
    "describe_groups",
    "dual_rms_norm",
    "embed",
    "fetch_rows",
    "forget_rows",
    "fused_experts",
    "gated_activation",
    "gated_rms_norm",
    "gather_columns",
    "gather_index_keys",
    "gather_latent_cache",
    "gather_rows",
    "grouped_matmul",
    "hadamard_transform",
    "hash_ngrams",
    "index_logits",
    "indexed_rope_and_cache",
    "join_heads",
    "latent_attention",
    "latent_prefill",
    "latent_rope_and_cache",
    "merge_attention",
    "norm_and_quantize",
    "paged_attention",
    "paged_index_logits",
    "penalize_repeats",
    "positions_to_slots",
    "prepare_delta_chunks",
    "qk_norm_rope",
    "quantize",
    "quantized_matmul",
    "ragged_attention",
    "reduce_scatter",
    "repack",
    "resolve_residency",
    "rms_norm",
    "rope_and_cache",
    "route",
    "sample",
    "scatter_rows",
    "select_top_k",
    "selective_scan",
    "selective_step",
    "sharded_qk_norm",
    "skinny_matmul",
    "sort_routes",
    "sparse_latent_attention",
    "unswizzle_scales",
    "walk_delta_chunks",
    "write_cache",
    "write_index_keys",
    "write_latent_cache",
    "write_transposed_cache",
]
