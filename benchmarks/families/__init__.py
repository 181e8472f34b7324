"""The rows, a module for each family.

Beside its `ROWS`, a module has what they are raced against. `plain_<op>` is the op in plain array code, which covers
the options that the rows use and no more. `vllm_<op>` does the set-up that vLLM does once a step, and returns the call.
"""

from . import (
    activation,
    attention,
    cache,
    convolution,
    delta_chunks,
    delta_steps,
    hadamard,
    index_keys,
    indexer,
    latent_cache,
    latent_layer,
    matmul,
    merging,
    mla,
    mla_prefill,
    moe,
    norm,
    quantization,
    quantized_products,
    repacking,
    residency,
    residuals,
    rope,
    routing,
    sampling,
    sorting,
)

FAMILIES = (
    norm,
    rope,
    activation,
    cache,
    latent_cache,
    attention,
    merging,
    mla_prefill,
    mla,
    index_keys,
    indexer,
    residency,
    residuals,
    convolution,
    delta_steps,
    delta_chunks,
    sampling,
    routing,
    sorting,
    matmul,
    moe,
    quantization,
    hadamard,
    repacking,
    quantized_products,
    latent_layer,
)
ROWS = [row for family in FAMILIES for row in family.ROWS]
