"""The case tables, one module per family. Each has the same four lists, whose rows `case.py` describes."""

from . import (
    activation,
    attention,
    cache,
    copies,
    dual_norm,
    hadamard,
    index_keys,
    indexed_rope,
    indexer,
    latent_cache,
    latent_gather,
    matmul,
    merging,
    mla,
    mla_prefill,
    moe,
    norm,
    quantization,
    quantized_products,
    repacking,
    rope,
    routing,
    rows,
    sampling,
    sorting,
)

FAMILIES = (
    norm,
    dual_norm,
    rope,
    indexed_rope,
    activation,
    cache,
    copies,
    latent_cache,
    latent_gather,
    attention,
    merging,
    index_keys,
    mla_prefill,
    mla,
    indexer,
    sampling,
    routing,
    sorting,
    rows,
    matmul,
    moe,
    quantization,
    hadamard,
    repacking,
    quantized_products,
)

CASES = [case for family in FAMILIES for case in family.CASES]
BAD_CALLS = [call for family in FAMILIES for call in family.BAD_CALLS]
HUGE = [huge for family in FAMILIES for huge in family.HUGE]
SWEEPS = [sweep for family in FAMILIES for sweep in family.SWEEPS]
