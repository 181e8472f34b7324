"""Gemel's ops for JAX, in Pallas. `gemel.interop.contracts` documents each in full.

The ops are pure. An argument that an op "overwrites" is aliased to its result, so under a `jax.jit` that donates it,
the update is in place. The target follows the device: Mosaic GPU, Pallas-Triton, TPU, or the interpreter on a CPU.
"""

from ..interop.contracts import values
from ..interop.preallocation import share_if_mixed
from .activation import activate, gated_activation
from .attention import paged_attention, ragged_attention
from .cache import convert_cache, copy_pages, write_cache, write_transposed_cache
from .collectives import all_gather, all_reduce, reduce_scatter
from .dual_norm import dual_rms_norm
from .hadamard import hadamard_transform
from .indexed_rope import indexed_rope_and_cache
from .indexer import (
    gather_index_keys,
    index_logits,
    paged_index_logits,
    positions_to_slots,
    select_top_k,
    write_index_keys,
)
from .latent_cache import gather_latent_cache, join_heads, latent_rope_and_cache, write_latent_cache
from .matmul import grouped_matmul, skinny_matmul
from .matmul.quantized import dequantize, quantized_matmul
from .merging import merge_attention
from .mla import latent_attention, sparse_latent_attention
from .mla_prefill import latent_prefill
from .moe import fused_experts
from .norm import add_rms_norm, rms_norm
from .quantization import activate_and_quantize, norm_and_quantize, quantize
from .recurrent import (
    causal_conv,
    chunked_delta_rule,
    chunked_scan,
    delta_gates,
    delta_step,
    gated_rms_norm,
    prepare_delta_chunks,
    selective_scan,
    selective_step,
    walk_delta_chunks,
)
from .repacking import gather_columns, repack, unswizzle_scales
from .residency import fetch_rows, forget_rows, resolve_residency
from .residuals import attend_residuals
from .rope import apply_rope, qk_norm_rope, rope_and_cache
from .routing import route
from .rows import combine_rows, gather_rows, scatter_rows
from .sampling import sample
from .sharded_norm import sharded_qk_norm
from .sorting import align_batches, align_routes, describe_groups, sort_routes
from .targets import current_target
from .tokens import embed, hash_ngrams, penalize_repeats
from .warming import warm_up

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
    "current_target",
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
    "warm_up",
    "write_cache",
    "write_index_keys",
    "write_latent_cache",
    "write_transposed_cache",
]

share_if_mixed()
if values.checks_are_on():
    from .debugging import checked

    globals().update({name: checked(globals()[name]) for name in values.RULES})
