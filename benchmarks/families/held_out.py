"""Ten shapes that nothing is tuned on, by hand or by `tune`. Once one has guided a change, replace it."""

import dataclasses

from . import attention, mla, moe, norm, quantization, quantized_products, routing
from .attention import Model, Run

GROUP = "held out"

_SHAPES = [
    norm.norm("Gemma-2-27B", 24, 4608, residual=True),
    routing.router("gpt-oss-20b", 200, 32, 4, "softmax"),
    quantization.quantizer("norm_and_quantize", "Qwen3-32B", 512, 5120, "fp8:row", residual=True),
    attention.paged("paged decode", Model("Llama-3-70B", 64, 8, 128), Run(24, 1, 3072)),
    attention.paged("paged prefill", Model("Qwen3-14B", 40, 8, 128), Run(3, 3072, 3072)),
    mla.dense(64, Run(40, 1, 6144)),
    quantized_products.product("fp8 product", 320, ("Llama-3-70B", 8192, 10240), "fp8:row", "fp8:row"),
    quantized_products.product("block fp8 product", 1536, ("Qwen3-235B-A22B", 4096, 9216), "fp8:128x128", "fp8:128"),
    quantized_products.product("int4 product", 8, ("Qwen2.5-32B", 5120, 55296), "uint4:128"),
    moe.layer("OLMoE-1B-7B", 256, 8, 64, 2048, 1024),
]
ROWS = [dataclasses.replace(row, family="held_out", label=GROUP, shape=row.name) for row in _SHAPES]
