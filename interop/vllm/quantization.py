"""vLLM's quantizers, alone and fused."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts import Ops
from ..contracts.checks import dtype_name, expect
from ..formats import FP8
from .family import Family
from .older_forms import also_as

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
# The floors of the fused forms that find their own scales.
_FLOORS = {"fp8": f"min_amax=0:min_scale={1 / (448 * 512)}", "int8": f"min_amax=0:min_scale={2**-23}"}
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
        x = _matrix(input)
        scales, block = _blocks(scale, group_shape, *x.shape)
        self.backend.quantize(x, scales, format=f"fp8:{block}", out=_first_rows("result", result, x))

    def dynamic_scaled_fp8_quant(self, result: Tensor, input: Tensor, scale: Tensor) -> None:
        """Overwrite `scale` with one scale for all of `input`, and `result` with its fp8 codes."""
        x = _matrix(input)
        self.backend.quantize(
            x, format="fp8:tensor", out=_first_rows("result", result, x), out_scales=_one("scale", scale)
        )

    def dynamic_per_token_scaled_fp8_quant(
        self, result: Tensor, input: Tensor, scale: Tensor, scale_ub: Tensor | None
    ) -> None:
        """Overwrite `scale` with a scale for each row, and `result` with fp8 codes. `scale_ub` caps the magnitude."""
        x = _matrix(input)
        out, scales = _first_rows("result", result, x), _column("scale", scale, x)
        self.backend.quantize(x, format="fp8:row", max_amax=_cap(scale_ub, "fp8"), out=out, out_scales=scales)

    def static_scaled_int8_quant(self, result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
        """Overwrite `result` with the int8 codes of `input`, under one scale and at most one zero point."""
        zeros, format = (None, "int8:tensor") if azp is None else (_one("azp", azp), "int8:tensor:asymmetric")
        self.backend.quantize(_matrix(input), _one("scale", scale), zeros, format=format, out=_view("result", result))

    def dynamic_scaled_int8_quant(self, result: Tensor, input: Tensor, scale: Tensor, azp: Tensor | None) -> None:
        """Overwrite `scale` and any `azp` with an entry for each row, and `result` with int8 codes."""
        x = _matrix(input)
        zeros, format = (None, "int8:row") if azp is None else (_column("azp", azp, x), "int8:row:asymmetric")
        out, scales = _view("result", result), _column("scale", scale, x)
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
        out, scales = _view("output_q", output_q), _view("output_s", output_s)
        self.backend.quantize(_matrix(input), format=format, out=out, out_scales=scales)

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
        x, format = _matrix(input), _grouped(input, output_q, group_size, eps, fp8_min, fp8_max)
        rows, words = expect(
            "output_s_packed", output_s_packed, (len(x), -(-x.shape[1] // (4 * group_size))), ("int32",)
        )
        padded, (down, across) = rows + -rows % 4, output_s_packed.stride()
        if (rows > 1 and down != 1) or (rows and words > 1 and across != padded):
            raise ValueError(f"output_s_packed must have strides [1, {padded}], got {[down, across]}")
        codes = _view("output_q", output_q)
        self.backend.quantize(x, format=f"{format}:packed", out=codes[:rows], out_scales=_bytes(output_s_packed))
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
            _matrix(input),
            format="nvfp4:swizzled" if is_sf_swizzled_layout else "nvfp4",
            global_scale=_one("input_scale", input_scale)[0],
            out=None if output is None else _view("output", output),
            out_scales=None if output_scale is None else output_scale.view(torch.float8_e4m3fn),
        )
        return codes, scales.view(torch.int32 if is_sf_swizzled_layout else torch.uint8)

    def silu_and_mul_nvfp4_quant(
        self, result: Tensor, result_block_scale: Tensor, input: Tensor, input_global_scale: Tensor
    ) -> None:
        """Overwrite `result` and `result_block_scale` with the swizzled NVFP4 form of `silu_and_mul`."""
        self.backend.activate_and_quantize(
            _matrix(input),
            format="nvfp4:swizzled",
            global_scale=_one("input_global_scale", input_global_scale)[0],
            out=_view("result", result),
            out_scales=result_block_scale.view(torch.float8_e4m3fn),
        )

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
        self.backend.quantize(input, **_by_expert(output, output_scale, *offsets, input_global_scale))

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
        self.backend.activate_and_quantize(input, **_by_expert(output, output_scale, *offsets, input_global_scale))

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
        self.backend.quantize(input, **_by_expert(output, output_scale, *offsets))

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
        self.backend.activate_and_quantize(input, **_by_expert(output, output_scale, *offsets))

    def mxfp4_experts_quant_supported(self, cuda_device_capability: int) -> bool:
        """True from Ampere on, since the codes are made without an fp4 unit."""
        return cuda_device_capability >= 80

    def rms_norm_static_fp8_quant(
        self, result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
    ) -> None:
        """Overwrite `result` with the fp8 codes of `rms_norm`, under one scale."""
        self.backend.norm_and_quantize(
            _matrix(input), weight, _one("scale", scale), format="fp8:tensor", eps=epsilon, out=_view("result", result)
        )

    def fused_add_rms_norm_static_fp8_quant(
        self, result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
    ) -> None:
        """Overwrite `residual` with `input + residual`, and `result` with the fp8 codes of that sum's norm."""
        written = {"residual": _view("residual", residual), "out": _view("result", result)}
        self.backend.norm_and_quantize(
            _matrix(input), weight, _one("scale", scale), format="fp8:tensor", eps=epsilon, **written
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
        x = _matrix(input)
        self._norm(result, x, weight, _column("scale", scale, x), epsilon, scale_ub, residual, "row")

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
        scales = _view("scale", scale)
        if not is_scale_transposed and min(scales.shape) > 1 and scales.stride(0) < scales.stride(1):
            raise ValueError("scale is column-major, so is_scale_transposed must be set")
        self._norm(result, _matrix(input), weight, scales, epsilon, scale_ub, residual, _group(group_size, result))

    def silu_and_mul_quant(self, result: Tensor, input: Tensor, scale: Tensor) -> None:
        """Overwrite `result` with the fp8 codes of `silu_and_mul`, under one scale."""
        self.backend.activate_and_quantize(
            _matrix(input), _one("scale", scale), format="fp8:tensor", out=_view("result", result)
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
        element = _element("out", out)
        self.backend.activate_and_quantize(
            _matrix(input),
            format=f"{element}:{_group(group_size, out)}:{_FLOORS[element]}",
            rounded=False,
            max_scale=_cap(scale_ub, element),
            out=_view("out", out),
            out_scales=_view("scales", scales),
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
                "counts": _one("num_valid_tokens", num_valid_tokens)[0],
                "rows_per_count": topk,
                "unused_scale": 1.0,
            }
        self.backend.activate_and_quantize(
            _matrix(input),
            format=f"fp8:{_group(group_size, out)}:min_amax=1e-30",
            activation="situ",
            alpha=beta,
            limit=linear_beta if linear_beta > 0 else None,
            out=_view("out", out),
            out_scales=_view("scale", scale),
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
            format=f"fp8:{_group(128, y_q)}{rule}:min_scale=0",
            limit=clamp_limit,
            counts=counts,
            out=y_q,
            out_scales=_bytes(y_s) if packed else y_s,
        )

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
        element = _element("result", result)
        self.backend.norm_and_quantize(
            x,
            weight,
            format=f"{element}:{granularity}:{_FLOORS[element]}",
            residual=None if residual is None else _view("residual", residual),
            eps=epsilon,
            round_twice=True,
            max_amax=_cap(scale_ub, element),
            out=_view("result", result),
            out_scales=scales,
        )


def _matrix(tensor: Tensor) -> Tensor:
    """An input with its leading axes merged."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])


def _view(name: str, tensor: Tensor) -> Tensor:
    """An output with its leading axes merged, which must not copy it."""
    try:
        return tensor.view(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])
    except RuntimeError:
        raise ValueError(f"{name} must have evenly spaced rows, got strides {list(tensor.stride())}") from None


def _first_rows(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """The rows of an output that belong to `x`. vLLM's wrapper may allocate more."""
    return _view(name, tensor)[: len(x)]


def _column(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    return _first_rows(name, tensor[..., None], x)


def _one(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
    return tensor.view(1, 1)


def _bytes(words: Tensor) -> Tensor:
    return words.unsqueeze(-1).view(torch.uint8)


def _element(name: str, codes: Tensor) -> str:
    expect(name, codes, None, (FP8, "int8"))
    return "fp8" if dtype_name(codes) == FP8 else "int8"


def _cap(scale_ub: Tensor | None, element: str) -> Tensor | None:
    if scale_ub is not None and element != "fp8":
        raise ValueError("scale_ub is only for fp8 codes")
    return None if scale_ub is None else _one("scale_ub", scale_ub)[0]


def _group(group_size: int, matrix: Tensor) -> str:
    if group_size <= 0 or matrix.shape[-1] % group_size:
        raise ValueError(f"group_size must be positive and divide the width, {matrix.shape[-1]}, got {group_size}")
    return str(group_size)


def _grouped(input: Tensor, codes: Tensor, group_size: int, eps: float, least: float, most: float) -> str:
    """The format of the stand-alone group quantizers."""
    element = _element("output_q", codes)
    rounding = ":truncated" if element == "int8" else ""
    return f"{element}:{_group(group_size, input)}{rounding}:min_amax={eps}:min_code={least}:max_code={most}"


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


def _by_expert(
    output: Tensor, output_scale: Tensor, offsets: Tensor, scale_offsets: Tensor, global_scale: Tensor | None = None
) -> dict[str, Any]:
    """The options for NVFP4, or without a `global_scale` for MXFP4."""
    return {
        "format": "mxfp4:swizzled" if global_scale is None else "nvfp4:swizzled",
        "global_scale": global_scale,
        "offsets": offsets,
        "scale_offsets": scale_offsets,
        "out": output,
        "out_scales": output_scale.view(torch.uint8 if global_scale is None else torch.float8_e4m3fn),
    }
