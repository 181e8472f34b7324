"""The case tables, one module per family. Each has the same four lists, whose rows `case.py` describes.

Each op also has a strategy there, `draw_<op>`, which goes from a `Draw` to a case.
"""

import random
from dataclasses import replace

from . import (
    activation,
    attention,
    cache,
    convolution,
    copies,
    delta_chunks,
    delta_rule,
    dual_norm,
    gated_norm,
    hadamard,
    index_keys,
    indexed_rope,
    indexer,
    latent_cache,
    latent_gather,
    mamba,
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
    rows,
    sampling,
    sorting,
    tokens,
)
from .draw import Draw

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
    residency,
    residuals,
    convolution,
    delta_rule,
    gated_norm,
    delta_chunks,
    mamba,
    sampling,
    tokens,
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
STRATEGIES = {
    name.removeprefix("draw_"): strategy
    for family in FAMILIES
    for name, strategy in vars(family).items()
    if name.startswith("draw_")
}


def drawn(op, number):
    """The same case for the same `number`, whatever else is drawn. Every twentieth, from the first, has no tokens."""
    case = STRATEGIES[op](Draw(random.Random(f"{op} {number}"), empty=number % 20 == 0))
    return replace(case, name=f"{number}-{case.name}", build=lambda seed: case.build(seed + number))
