"""vLLM's stand-alone quantizers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts import Ops
from ..contracts.checks import expect
from .family import LEAST_CAPABILITY, Family
from .older_forms import also_as
from .quantizer_arguments import (
    as_column,
    as_matrix,
    by_expert,
    bytes_of_words,
    element_of,
    first_rows,
    group_of,
    one_number,
    output_matrix,
    upper_bound,
)

REPLACES = {
    "quantize": (
        "static_scaled_fp8_quant",
        "dynamic_scaled_fp8_quant",
        "dynamic_per_token_scaled_fp8_quant",
        "static_scaled_int8_quant",
        "dynamic_scaled_int8_quant",
        "per_token_group_fp8_quant",
        "per_token_group_fp8_quant_packed",
        "per_token_group_quant_int8",
        "scaled_fp4_quant",
        "scaled_fp4_experts_quant",
        "mxfp4_experts_quant",
        "mxfp4_experts_quant_supported",
    ),
}
# A block with all the rows of any batch, so that a new batch size compiles nothing.
_ALL_ROWS = 2**30


class QuantizationOps(Family):
    def __init__(self, backend: Ops) -> None:
        super().__init__(backend)
        # Callers name the overload, as in `scaled_fp4_quant.out(...)`, and a bound method takes no attribute.
        overloads: Any = functools.partial(self.scaled_fp4_quant)
        overloads.out = self.scaled_fp4_quant
        vars(self)["scaled_fp4_quant"] = overloads

    def static_scaled_fp8_quant(
        self, result: Tensor, input: Tensor, scale: Tensor, group_shape: Sequence[int] | None = None
    ) -> None:
        """Overwrite `result` with the fp8 codes of `input`, under one scale or one for each block of `group_shape`."""
        x = as_matrix(input)
        scales, block = _blocks(scale, group_shape, *x.shape)
        self.backend.quantize(x, scales, format=f"fp8:{block}", out=first_rows("result", result, x))

    def dynamic_scaled_fp8_quant(self, result: Tensor, input: Tensor, scale: Tensor) -> None:
        """Overwrite `scale` with one scale for all of `input`, and `result` with its fp8 codes."""
        x = as_matrix(input)
        self.backend.quantize(
            x, format="fp8:tensor", out=first_rows("result", result, x), out_scales=one_number("scale", scale)
        )

    def dynamic_per_token_scaled_fp8_quant(
        self, result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
    ) -> None:
        """Overwrite `scale` with a scale for each row, and `result` with fp8 codes. `scale_ub` caps the magnitude."""
        x = as_matrix(input)
        out, scales = first_rows("result", result, x), as_column("scale", scale, x)
        self.backend.quantize(x, format="fp8:row", max_amax=upper_bound(scale_ub, "fp8"), out=out, out_scales=scales)

    def static_scaled_int8_quant(self, result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
        """Overwrite `result` with the int8 codes of `input`, under one scale and at most one zero point."""
        zeros, format = (None, "int8:tensor") if azp is None else (one_number("azp", azp), "int8:tensor:asymmetric")
        self.backend.quantize(
            as_matrix(input), one_number("scale", scale), zeros, format=format, out=output_matrix("result", result)
        )

    def dynamic_scaled_int8_quant(self, result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
        """Overwrite `scale` and any `azp` with an entry for each row, and `result` with int8 codes."""
        x = as_matrix(input)
        zeros, format = (None, "int8:row") if azp is None else (as_column("azp", azp, x), "int8:row:asymmetric")
        out, scales = output_matrix("result", result), as_column("scale", scale, x)
        self.backend.quantize(x, format=format, out=out, out_scales=scales, out_zeros=zeros)

    def per_token_group_fp8_quant(
        self,
        input: Tensor,
        output_q: Tensor,
        output_s: Tensor,
        group_size: int,
        eps: float,
        fp8_min: float,
        fp8_max: float,
        scale_ue8m0: bool,
        dummy_is_scale_transposed: bool,
        dummy_is_tma_aligned: bool,
    ) -> None:
        """Overwrite `output_q` with codes, and `output_s`, of any strides, with a scale for each group."""
        format = _grouped(input, output_q, group_size, eps, fp8_min, fp8_max) + (":ue8m0" if scale_ue8m0 else "")
        out, scales = output_matrix("output_q", output_q), output_matrix("output_s", output_s)
        self.backend.quantize(as_matrix(input), format=format, out=out, out_scales=scales)

    def per_token_group_fp8_quant_packed(
        self,
        input: Tensor,
        output_q: Tensor,
        output_s_packed: Tensor,
        group_size: int,
        eps: float,
        fp8_min: float,
        fp8_max: float,
    ) -> None:
        """As `per_token_group_fp8_quant` with UE8M0, but with four exponents to each column-major int32.

        Both outputs are padded with zeros to a multiple of four rows, if they have the room.
        """
        x, format = as_matrix(input), _grouped(input, output_q, group_size, eps, fp8_min, fp8_max)
        rows, words = expect(
            "output_s_packed", output_s_packed, (len(x), -(-x.shape[1] // (4 * group_size))), ("int32",)
        )
        padded, (down, across) = rows + -rows % 4, output_s_packed.stride()
        if (rows > 1 and down != 1) or (rows and words > 1 and across != padded):
            raise ValueError(f"output_s_packed must have strides [1, {padded}], got {[down, across]}")
        codes = output_matrix("output_q", output_q)
        self.backend.quantize(
            x, format=f"{format}:packed", out=codes[:rows], out_scales=bytes_of_words(output_s_packed)
        )
        if padded > rows:
            output_s_packed.as_strided((words - 1, padded), (padded, 1))[:, rows:].zero_()
            codes[rows:padded].zero_()

    def per_token_group_quant_int8(
        self,
        input: Tensor,
        output_q: Tensor,
        output_s: Tensor,
        group_size: int,
        eps: float,
        int8_min: float,
        int8_max: float,
    ) -> None:
        """Overwrite `output_q` with int8 codes, rounded toward zero, and `output_s` with a scale for each group."""
        self.per_token_group_fp8_quant(input, output_q, output_s, group_size, eps, int8_min, int8_max, *[False] * 3)

    def _scaled_fp4_quant(
        self, output: Tensor, input: Tensor, output_scale: Tensor, input_scale: Tensor, is_sf_swizzled_layout: bool
    ) -> None:
        self.scaled_fp4_quant(input, input_scale, is_sf_swizzled_layout, output=output, output_scale=output_scale)

    @also_as(_scaled_fp4_quant)
    def scaled_fp4_quant(
        self,
        input: Tensor,
        input_scale: Tensor,
        is_sf_swizzled_layout: bool,
        *,
        output: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return NVFP4 codes, and scales as swizzled int32 or plain uint8. The overload `.out` takes the buffers."""
        codes, scales, _ = self.backend.quantize(
            as_matrix(input),
            format="nvfp4:swizzled" if is_sf_swizzled_layout else "nvfp4",
            global_scale=one_number("input_scale", input_scale)[0],
            out=None if output is None else output_matrix("output", output),
            out_scales=None if output_scale is None else output_scale.view(torch.float8_e4m3fn),
        )
        return codes, scales.view(torch.int32 if is_sf_swizzled_layout else torch.uint8)

    def scaled_fp4_experts_quant(
        self,
        output: Tensor,
        output_scale: Tensor,
        input: Tensor,
        input_global_scale: Tensor,
        input_offset_by_experts: Tensor,
        output_scale_offset_by_experts: Tensor,
    ) -> None:
        """Overwrite `output` with NVFP4 codes, and `output_scale` with a swizzled matrix for each expert."""
        offsets = input_offset_by_experts, output_scale_offset_by_experts
        self.backend.quantize(input, **by_expert(output, output_scale, *offsets, input_global_scale))

    def mxfp4_experts_quant(
        self,
        output: Tensor,
        output_scale: Tensor,
        input: Tensor,
        input_offset_by_experts: Tensor,
        output_scale_offset_by_experts: Tensor,
        n_experts: int,
        sorted_expert_ids: Tensor | None = None,
    ) -> None:
        """Overwrite `output` with MXFP4 codes, and `output_scale` with a swizzled matrix for each expert."""
        offsets = input_offset_by_experts[: n_experts + 1], output_scale_offset_by_experts[: n_experts + 1]
        self.backend.quantize(input, **by_expert(output, output_scale, *offsets))

    def mxfp4_experts_quant_supported(self, cuda_device_capability: int) -> bool:
        """True from Ampere on, since the codes are made without an fp4 unit."""
        return cuda_device_capability >= LEAST_CAPABILITY


def _grouped(input: Tensor, codes: Tensor, group_size: int, eps: float, least: float, most: float) -> str:
    """The format of the stand-alone group quantizers."""
    element = element_of("output_q", codes)
    rounding = ":truncated" if element == "int8" else ""
    return f"{element}:{group_of(group_size, input)}{rounding}:min_amax={eps}:min_code={least}:max_code={most}"


def _blocks(scale: Tensor, group_shape: Sequence[int] | None, rows: int, columns: int) -> tuple[Tensor, str]:
    """Given scales as a matrix, and the granularity that they have."""
    if scale.numel() == 1 and scale.ndim <= 2:
        return scale.view(1, 1), "tensor"
    if scale.ndim > 2 or (scale.ndim == 1 and group_shape is None):
        raise ValueError(f"scale must have one element, two axes, or one and a group_shape, got {list(scale.shape)}")
    counts = tuple(scale.shape)
    if group_shape is not None:
        if len(group_shape) != 2 or any(size < 1 and size != -1 for size in group_shape):
            raise ValueError(f"group_shape must be two sizes, each positive or -1, got {list(group_shape)}")
        sizes = zip((rows, columns), group_shape, strict=True)
        counts = tuple([1 if size == -1 else -(-length // size) for length, size in sizes])
        uneven = any(size > 0 and length % size for length, size in zip((rows, columns), group_shape, strict=True))
        if uneven or tuple(scale.shape) not in (counts, (math.prod(counts),) if min(counts) <= 1 else None):
            raise ValueError(
                f"scale {list(scale.shape)} and group_shape {list(group_shape)} must tile {[rows, columns]}"
            )
    down, across = counts
    if not across or columns % across or (rows % down if down else rows):
        raise ValueError(f"scale must have sizes that divide {[rows, columns]}, got {list(scale.shape)}")
    scales = scale.view(counts)
    if not rows:
        return scales[:0], f"1x{columns // across}"
    if (down, across) == (rows, 1):
        return scales, "row"
    return scales, f"{_ALL_ROWS if down == 1 else rows // down}x{columns // across}"
