"""What the benchmarks aim for. The report marks a miss; no test depends on a time."""

# The least ratio to vLLM that each group of rows should reach, as a geometric mean, in each backend.
TARGETS = {
    "rms_norm": 1.0,
    "add_rms_norm": 1.0,
    "apply_rope": 1.0,
    "qk_norm_rope": 1.0,
    "rope_and_cache": 1.0,
    "gated_activation": 1.0,
    "write_cache": 1.0,
    "paged decode": 0.9,
    "paged prefill": 0.6,
    "decode step": 0.95,
}
# Peak device memory during generation, over weights plus cache.
MAX_MEMORY_RATIO = 1.1
