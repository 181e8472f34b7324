"""What the benchmarks aim for. The report marks a miss; no test depends on a time."""

# The least ratio to vLLM that each group of rows should reach, as a geometric mean, in each backend.
TARGETS = {
    "rms_norm": 1.0,
    "add_rms_norm": 1.0,
    "apply_rope": 1.0,
    "qk_norm_rope": 1.0,
    "rope_and_cache": 1.0,
    "gated_activation": 1.0,
    "activate": 1.0,
    "write_cache": 1.2,
    "write_cache, fp8": 1.2,
    "write_transposed_cache": 1.2,
    "rope_and_cache, fp8": 1.2,
    "write_latent_cache": 1.1,
    "gather_latent_cache": 1.1,
    "fused inserts": 1.1,
    "dual_rms_norm, decode": 1.5,
    "paged decode": 1.0,
    "fp8 paged decode": 1.1,
    "paged prefill": 0.8,
    "mixed batch": 0.9,
    "merge_attention": 1.2,
    "latent decode, 16 heads": 0.95,
    "latent decode, 128 heads": 0.75,
    "sparse latent prefill": 0.7,
    "sparse latent decode": 0.7,
    "write_index_keys": 1.1,
    "gather_index_keys": 1.1,
    "select_top_k": 1.0,
    "fetch_rows": 1.1,
    "chunked GDN": 0.9,
    "chunked KDA": 0.9,
    "fused KDA decode": 1.0,
    "fused GDN decode": 1.0,
    "chunked_scan": 0.9,
    "route": 1.3,
    "route, in groups": 1.3,
    "align_routes": 1.3,
    "permute": 1.3,
    "unpermute": 1.3,
    "experts, decode": 1.0,
    "experts, prefill": 1.0,
    "quantize": 1.1,
    "norm_and_quantize": 1.8,
    "activate_and_quantize": 1.8,
    "fp8 product": 0.9,
    "int8 product": 0.9,
    "block fp8 product": 0.8,
    "int4 product": 0.8,
    "decode step": 0.95,
    "MoE decode step": 0.95,
}
# The least share of the card's measured bandwidth (decode) or of cuBLAS's dense rate (prefill). The experts' targets
# above also hold against the best of vLLM and the frameworks' grouped products, row by row.
SHARES_OF_LIMIT = {"experts, decode": 0.75, "experts, prefill": 0.65, "fp4 product": 0.5}
SHARES_OF_LIMIT |= {"delta state update": 0.8, "Mamba state update": 0.8}
# These have no peer and no target, so only their shares are reported.
SHARES_OF_LIMIT |= {"index_logits": 0, "paged_index_logits": 0}
# The least speed of a quantized model's decode step over the same in bfloat16.
SPEEDUPS = {"fp8 decode step": 1.5, "int4 decode step": 2.0}
# A window's time in the longest context, over its time in the shortest.
MAX_WINDOW_GROWTH = 1.2
# A cold warm-up of latent attention.
MAX_WARM_UP_SECONDS = 20
# Peak device memory during generation, over weights plus cache.
MAX_MEMORY_RATIO = 1.1
# A thousand requests: tokens a second over each peer's, and the share of the time that the GPU works.
THROUGHPUT_RATIOS = {"vllm": 1.0, "transformers": 1.5}
MIN_BUSY_SHARE = 0.92
# Compiling or capturing every program, with the compiled code on disk.
MAX_WARM_START_SECONDS = 15
