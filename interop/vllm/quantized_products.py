"""vLLM's products of quantized weights."""

from .expert_layers import ExpertLayerOps
from .grouped_products import GroupedProductOps
from .scaled_products import ScaledProductOps
from .weight_only import WeightOnlyOps

REPLACES = {
    "quantized_matmul": (
        "cutlass_scaled_mm",
        "cutlass_scaled_mm_azp",
        "wvSplitKQ",
        "cutlass_scaled_fp4_mm",
        "cutlass_w4a8_mm",
        "awq_gemm",
        "gptq_gemm",
        "marlin_gemm",
        "machete_mm",
        "machete_supported_schedules",
        "cutlass_moe_mm",
        "cutlass_fp4_group_mm",
        "cutlass_mxfp4_group_mm",
        "cutlass_w4a8_moe_mm",
        "moe_wna16_gemm",
        "moe_wna16_marlin_gemm",
        "cutlass_scaled_mm_supports_fp8",
        "cutlass_scaled_mm_supports_block_fp8",
        "cutlass_scaled_mm_supports_fp4",
        "cutlass_group_gemm_supported",
    ),
    "dequantize": ("awq_dequantize",),
    "fused_experts": ("fused_experts_cpu", "shared_expert_cpu"),
}


class QuantizedProductsOps(ScaledProductOps, WeightOnlyOps, GroupedProductOps, ExpertLayerOps):
    """Of two quantized matrices, of weights alone, by groups of rows, and as whole expert layers."""
