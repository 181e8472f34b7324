"""vLLM's norms and activations that quantize their results."""

import torch
from torch import Tensor

from .activation import situ_options
from .family import Family
from .quantizer_arguments import (
    as_column,
    as_matrix,
    by_expert,
    bytes_of_words,
    element_of,
    group_of,
    one_number,
    output_matrix,
    upper_bound,
)

REPLACES = {
    "norm_and_quantize": (
        "rms_norm_static_fp8_quant",
        "fused_add_rms_norm_static_fp8_quant",
        "rms_norm_dynamic_per_token_quant",
        "rms_norm_per_block_quant",
    ),
    "activate_and_quantize": (
        "silu_and_mul_quant",
        "silu_and_mul_per_block_quant",
        "situ_and_mul_quant",
        "persistent_masked_m_silu_mul_quant",
        "silu_and_mul_nvfp4_quant",
        "silu_and_mul_scaled_fp4_experts_quant",
        "silu_and_mul_mxfp4_experts_quant",
    ),
}
# The floors of the forms that find their own scales.
_FLOORS = {"fp8": f"min_amax=0:min_scale={1 / (448 * 512)}", "int8": f"min_amax=0:min_scale={2**-23}"}


class FusedQuantizationOps(Family):
    """Each is one launch."""

    def rms_norm_static_fp8_quant(
        self, result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
    ) -> None:
        """Overwrite `result` with the fp8 codes of `rms_norm`, under one scale."""
        self.backend.norm_and_quantize(
            as_matrix(input),
            weight,
            one_number("scale", scale),
            format="fp8:tensor",
            eps=epsilon,
            out=output_matrix("result", result),
        )

    def fused_add_rms_norm_static_fp8_quant(
        self, result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
    ) -> None:
        """Overwrite `residual` with `input + residual`, and `result` with the fp8 codes of that sum's norm."""
        written = {"residual": output_matrix("residual", residual), "out": output_matrix("result", result)}
        self.backend.norm_and_quantize(
            as_matrix(input), weight, one_number("scale", scale), format="fp8:tensor", eps=epsilon, **written
        )

    def rms_norm_dynamic_per_token_quant(
        self,
        result: Tensor,
        input: Tensor,
        weight: Tensor,
        scale: Tensor,
        epsilon: float,
        scale_ub: Tensor | None,
        residual: Tensor | None,
    ) -> None:
        """Overwrite `result` with the fp8 or int8 codes of a norm, `scale` by row, and any `residual` with the sum."""
        x = as_matrix(input)
        self._norm(result, x, weight, as_column("scale", scale, x), epsilon, scale_ub, residual, "row")

    def rms_norm_per_block_quant(
        self,
        result: Tensor,
        input: Tensor,
        weight: Tensor,
        scale: Tensor,
        epsilon: float,
        scale_ub: Tensor | None,
        residual: Tensor | None,
        group_size: int,
        is_scale_transposed: bool,
    ) -> None:
        """As `rms_norm_dynamic_per_token_quant`, with a scale for each group."""
        scales = output_matrix("scale", scale)
        if not is_scale_transposed and min(scales.shape) > 1 and scales.stride(0) < scales.stride(1):
            raise ValueError("scale is column-major, so is_scale_transposed must be set")
        self._norm(result, as_matrix(input), weight, scales, epsilon, scale_ub, residual, group_of(group_size, result))

    def silu_and_mul_quant(self, result: Tensor, input: Tensor, scale: Tensor) -> None:
        """Overwrite `result` with the fp8 codes of `silu_and_mul`, under one scale."""
        self.backend.activate_and_quantize(
            as_matrix(input), one_number("scale", scale), format="fp8:tensor", out=output_matrix("result", result)
        )

    def silu_and_mul_per_block_quant(
        self,
        out: Tensor,
        input: Tensor,
        scales: Tensor,
        group_size: int,
        scale_ub: Tensor | None = None,
        is_scale_transposed: bool = False,
    ) -> None:
        """Overwrite `out` with fp8 or int8 codes of `silu_and_mul`, and `scales` by group. `scale_ub` caps those."""
        element = element_of("out", out)
        self.backend.activate_and_quantize(
            as_matrix(input),
            format=f"{element}:{group_of(group_size, out)}:{_FLOORS[element]}",
            rounded=False,
            max_scale=upper_bound(scale_ub, element),
            out=output_matrix("out", out),
            out_scales=output_matrix("scales", scales),
        )

    def situ_and_mul_quant(
        self,
        out: Tensor,
        scale: Tensor,
        input: Tensor,
        beta: float = 1.0,
        linear_beta: float = -1.0,
        group_size: int = 0,
        num_valid_tokens: Tensor | None = None,
        topk: int = 1,
    ) -> None:
        """Overwrite `out` with fp8 codes of `situ_and_mul`, and `scale` by group.

        Rows from `num_valid_tokens * topk` on keep their codes and get a scale of 1.
        """
        counted = {}
        if num_valid_tokens is not None:
            counted = {
                "counts": one_number("num_valid_tokens", num_valid_tokens)[0],
                "rows_per_count": topk,
                "unused_scale": 1.0,
            }
        self.backend.activate_and_quantize(
            as_matrix(input),
            format=f"fp8:{group_of(group_size, out)}:min_amax=1e-30",
            **situ_options(beta, linear_beta),
            out=output_matrix("out", out),
            out_scales=output_matrix("scale", scale),
            **counted,
        )

    def persistent_masked_m_silu_mul_quant(
        self,
        input: Tensor,
        counts: Tensor,
        y_q: Tensor,
        y_s: Tensor,
        use_ue8m0: bool,
        clamp_limit: float | None = None,
    ) -> None:
        """Overwrite the counted rows of `y_q` with fp8 codes of `silu_and_mul`, and of `y_s` with scales by 128.

        An int32 `y_s` takes UE8M0 exponents. The arithmetic is float32, where vLLM's rounds each step to bfloat16.
        """
        packed = use_ue8m0 and y_s.dtype == torch.int32
        rule = ":packed" if packed else ":ue8m0" if use_ue8m0 else ""
        self.backend.activate_and_quantize(
            input,
            format=f"fp8:{group_of(128, y_q)}{rule}:min_scale=0",
            limit=clamp_limit,
            counts=counts,
            out=y_q,
            out_scales=bytes_of_words(y_s) if packed else y_s,
        )

    def silu_and_mul_nvfp4_quant(
        self, result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
    ) -> None:
        """Overwrite `result` and `result_block_scale` with the swizzled NVFP4 form of `silu_and_mul`."""
        self.backend.activate_and_quantize(
            as_matrix(input),
            format="nvfp4:swizzled",
            global_scale=one_number("input_global_scale", input_global_scale)[0],
            out=output_matrix("result", result),
            out_scales=result_block_scale.view(torch.float8_e4m3fn),
        )

    def silu_and_mul_scaled_fp4_experts_quant(
        self,
        output: Tensor,
        output_scale: Tensor,
        input: Tensor,
        input_global_scale: Tensor,
        input_offset_by_experts: Tensor,
        output_scale_offset_by_experts: Tensor,
    ) -> None:
        """`scaled_fp4_experts_quant` of `silu_and_mul`."""
        offsets = input_offset_by_experts, output_scale_offset_by_experts
        self.backend.activate_and_quantize(input, **by_expert(output, output_scale, *offsets, input_global_scale))

    def silu_and_mul_mxfp4_experts_quant(
        self,
        output: Tensor,
        output_scale: Tensor,
        input: Tensor,
        input_offset_by_experts: Tensor,
        output_scale_offset_by_experts: Tensor,
        n_experts: int,
        sorted_expert_ids: Tensor | None = None,
    ) -> None:
        """`mxfp4_experts_quant` of `silu_and_mul`."""
        offsets = input_offset_by_experts[: n_experts + 1], output_scale_offset_by_experts[: n_experts + 1]
        self.backend.activate_and_quantize(input, **by_expert(output, output_scale, *offsets))

    def _norm(
        self,
        result: Tensor,
        x: Tensor,
        weight: Tensor,
        scales: Tensor,
        epsilon: float,
        scale_ub: Tensor | None,
        residual: Tensor | None,
        granularity: str,
    ) -> None:
        element = element_of("result", result)
        self.backend.norm_and_quantize(
            x,
            weight,
            format=f"{element}:{granularity}:{_FLOORS[element]}",
            residual=None if residual is None else output_matrix("residual", residual),
            eps=epsilon,
            round_twice=True,
            max_amax=upper_bound(scale_ub, element),
            out=output_matrix("result", result),
            out_scales=scales,
        )
