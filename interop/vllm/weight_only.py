"""vLLM's products of weights that are decoded inside the kernel: AWQ, GPTQ, Marlin and Machete."""

import torch
from torch import Tensor

from ..contracts import Ops
from ..contracts.checks import FLOATS, INDICES, dtype_name, expect
from .family import Family
from .older_forms import also_as
from .operands import (
    EIGHT_BITS,
    Arguments,
    WeightType,
    as_codes,
    by_row,
    codes_in,
    given,
    granularity,
    in_groups_of_16,
    into,
    layout_by_shape,
    outputs_first,
    rows_of,
    scale_bytes,
    shaped,
)


class WeightOnlyOps(Family):
    """None has vLLM's limits on sizes, and their tuning arguments change nothing. Sums are float32.

    AWQ's and GPTQ's names are given a checkpoint's layout, so they repack it at every call.
    """

    def awq_dequantize(
        self, _kernel: Tensor, _scaling_factors: Tensor, _zeros: Tensor, split_k_iters: int, thx: int, thy: int
    ) -> Tensor:
        """Return the weights `[inputs, outputs]`, in the dtype of the scales."""
        codes, scales, zeros, form = self._awq_weights(_kernel, _scaling_factors, _zeros, "inputs")
        weights = scales.new_empty(len(_kernel), len(codes))
        self.backend.dequantize(codes, scales, zeros, format=form, out_dtype=dtype_name(scales), out=weights.T)
        return weights

    def awq_gemm(
        self, _in_feats: Tensor, _kernel: Tensor, _scaling_factors: Tensor, _zeros: Tensor, split_k_iters: int
    ) -> Tensor:
        """Return `_in_feats` times the weights that `awq_dequantize` gives."""
        _, inputs = expect("_in_feats", _in_feats, ("tokens", "inputs"), FLOATS)
        codes, scales, zeros, form = self._awq_weights(_kernel, _scaling_factors, _zeros, inputs)
        return self.backend.quantized_matmul(_in_feats, codes, scales, weight_format=form, weight_zeros=zeros)

    def _awq_weights(
        self, packed: Tensor, scales: Tensor, zeros: Tensor, inputs: int | str
    ) -> tuple[Tensor, Tensor, Tensor, str]:
        inputs, words = expect("_kernel", packed, (inputs, "outputs / 8"), ("int32",))
        groups, _ = expect("_scaling_factors", scales, ("groups", 8 * words), FLOATS)
        expect("_zeros", zeros, (groups, words), ("int32",))
        form = f"uint4:{granularity('_scaling_factors', groups, inputs)}:asymmetric"
        codes = self.backend.repack(packed, layout="awq", bits=4)
        return codes, scales.T, self.backend.repack(zeros, layout="awq", bits=4, to="zeros"), form

    def _gptq_gemm(
        self,
        a: Tensor,
        b_q_weight: Tensor,
        b_gptq_qzeros: Tensor,
        b_gptq_scales: Tensor,
        b_g_idx: Tensor | None,
        use_exllama: bool,
        use_v2_format: bool,
        bit: int,
    ) -> Tensor:
        _, inputs = expect("a", a, ("tokens", "inputs"), FLOATS)
        if bit not in (2, 3, 4, 8) or inputs * bit % 32:
            raise ValueError(f"bit must be 2, 3, 4 or 8, and fill whole words with {inputs} inputs, got {bit}")
        _, outputs = expect("b_q_weight", b_q_weight, (inputs * bit // 32, "outputs"), ("int32",))
        groups, _ = expect("b_gptq_scales", b_gptq_scales, ("groups", outputs), FLOATS)
        expect("b_gptq_qzeros", b_gptq_qzeros, (groups, outputs * bit // 32), ("int32",))
        if (b_g_idx := given(b_g_idx)) is not None:
            expect("b_g_idx", b_g_idx, (inputs,), INDICES)
        # After a shuffle, `b_g_idx` is the order that it was given. Before one, it names each input's group.
        order, g_idx = (b_g_idx, None) if use_exllama else (None, b_g_idx)
        size = granularity("b_gptq_scales", groups if g_idx is None else 1, inputs)
        zeros_layout = "gptq_zeros" if use_v2_format else "gptq_v1_zeros"
        product = {
            "x": a if order is None else self.backend.gather_columns(a, order),
            "weight": self.backend.repack(b_q_weight, layout="exllama" if use_exllama else "gptq", bits=bit),
            "weight_format": f"uint{4 if bit == 3 else bit}:{size}:asymmetric",
            "weight_scales": b_gptq_scales.T,
            "weight_zeros": self.backend.repack(b_gptq_qzeros, layout=zeros_layout, bits=bit, to="zeros"),
        }
        return self.backend.quantized_matmul(
            **(product if g_idx is None else in_groups_of_16(self.backend, product, g_idx))
        )

    @also_as(_gptq_gemm)
    def gptq_gemm(
        self,
        a: Tensor,
        b_q_weight: Tensor,
        b_gptq_qzeros: Tensor,
        b_gptq_scales: Tensor,
        use_exllama: bool,
        use_v2_format: bool,
        bit: int,
    ) -> Tensor:
        """Return `a` times GPTQ's weights. The older form, with `b_g_idx` after the scales, works too."""
        return self._gptq_gemm(a, b_q_weight, b_gptq_qzeros, b_gptq_scales, None, use_exllama, use_v2_format, bit)

    def _marlin_gemm(
        self,
        a: Tensor,
        c_or_none: Tensor | None,
        b_q_weight: Tensor,
        b_bias_or_none: Tensor | None,
        b_scales: Tensor,
        a_scales: Tensor | None,
        global_scale: Tensor | None,
        b_zeros_or_none: Tensor | None,
        g_idx_or_none: Tensor | None,
        perm_or_none: Tensor | None,
        workspace: Tensor,
        b_type_id: int,
        size_m: int,
        size_n: int,
        size_k: int,
        is_k_full: bool,
        use_atomic_add: bool,
        use_fp32_reduce: bool,
        is_zp_float: bool,
    ) -> Tensor:
        a_scales, g_idx, perm = given(a_scales), given(g_idx_or_none), given(perm_or_none)
        expect("a", a, (size_m, size_k), FLOATS if a_scales is None else tuple(EIGHT_BITS))
        expect("b_q_weight", b_q_weight, ("rows", "columns"), (dtype_name(b_q_weight),))
        result = {} if c_or_none is None else into("c_or_none", c_or_none, size_m, size_n)
        if not result and a_scales is not None and dtype_name(b_scales) in FLOATS:
            result = {"out_dtype": dtype_name(b_scales)}
        # In the order of `perm`, a whole matrix has groups of one size, and a shard does not.
        g_idx = None if perm is not None and is_k_full else g_idx
        weights = (b_q_weight, b_bias_or_none, b_scales, global_scale, b_zeros_or_none)
        product = marlin_weights(self.backend, *weights, b_type_id, size_n, size_k, are_even=g_idx is None)
        if perm is not None:
            expect("perm_or_none", perm, (size_k,), INDICES)
            a, bits = self.backend.gather_columns(a, perm), WeightType.of("b_type_id", b_type_id).bits
            if layout_by_shape("b_q_weight", b_q_weight, size_n, size_k, bits) != "marlin":
                product["weight"] = self.backend.repack(product["weight"], perm, layout="compressed", bits=bits)
        product |= {"x": a} if a_scales is None else by_row("a_scales", a, a_scales)
        product = product if g_idx is None else in_groups_of_16(self.backend, product, g_idx)
        return self.backend.quantized_matmul(**product, **result)

    @also_as(_marlin_gemm)
    def marlin_gemm(
        self,
        a: Tensor,
        c_or_none: Tensor | None,
        b_q_weight: Tensor,
        b_bias_or_none: Tensor | None,
        b_scales: Tensor,
        global_scale: Tensor | None,
        b_zeros_or_none: Tensor | None,
        workspace: Tensor,
        b_type_id: int,
        size_m: int,
        size_n: int,
        size_k: int,
        use_atomic_add: bool,
        use_fp32_reduce: bool,
        is_zp_float: bool,
    ) -> Tensor:
        """Return `a` times the weights, plus the bias, in `c_or_none` if it is given.

        Marlin's own layouts are not read. The weights come from our `gptq_marlin_repack` or `awq_marlin_repack`, or lie
        as in a checkpoint. Scales `[groups, outputs]`, zero points and the bias must not be permuted or rescaled. The
        older form, with `a_scales`, `g_idx_or_none`, `perm_or_none` and `is_k_full`, works too.
        """
        weights = (b_q_weight, b_bias_or_none, b_scales, None, global_scale, b_zeros_or_none, None, None)
        sizes, flags = (size_m, size_n, size_k), (True, use_atomic_add, use_fp32_reduce, is_zp_float)
        return self._marlin_gemm(a, c_or_none, *weights, workspace, b_type_id, *sizes, *flags)

    def machete_mm(
        self,
        A: Tensor,
        B: Tensor,
        b_type: int,
        out_type: torch.dtype | None,
        group_scales: Tensor | None,
        group_zeros: Tensor | None,
        group_size: int | None,
        channel_scales: Tensor | None,
        token_scales: Tensor | None,
        schedule: str | None,
    ) -> Tensor:
        """Return `A` times `B * group_scales + group_zeros`, scaled by channel and by token.

        `B` is in GPTQ's layout, and is repacked at every call unless it is column-major, as `machete_prepack_B` has it.
        """
        kind = WeightType.of("b_type", b_type)
        if kind.element == "nvfp4":
            raise ValueError("b_type must not be float4_e2m1f, whose scales only marlin_gemm takes")
        rows, inputs = expect("A", A, ("tokens", "inputs"), (*FLOATS, *EIGHT_BITS))
        _, outputs = expect("B", B, (inputs * kind.bits // 32, "outputs"), ("int32",))
        scales = A.new_ones(1, outputs, dtype=torch.float32) if group_scales is None else group_scales
        groups = "groups" if group_size is None else inputs // group_size if group_size > 0 else 1
        groups, _ = expect("group_scales", scales, (1 if group_scales is None else groups, outputs), FLOATS)
        if group_zeros is not None:
            if not kind.needs_zeros:
                raise ValueError("group_zeros needs a b_type of uint4 or uint8")
            expect("group_zeros", group_zeros, scales.shape, FLOATS)
        form = f"{kind.element}:{granularity('group_scales', groups, inputs)}"
        weights = {"weight": as_codes(rows_of(self.backend, B, kind.bits), kind.element), "weight_scales": scales.T}
        if kind.needs_zeros:
            form += ":additive"
            weights["weight_zeros"] = torch.zeros_like(scales.T) if group_zeros is None else group_zeros.T
        if channel_scales is not None:
            count = 1 if channel_scales.numel() == 1 else outputs
            weights["output_scales"] = shaped("channel_scales", channel_scales, (count,), FLOATS).float()

        x: Arguments = {"x": A}
        if A.itemsize == 1:
            x = by_row("token_scales", A, (scales.new_ones(1) if token_scales is None else token_scales).float())
        elif token_scales is not None:
            # Float activations have no scales, but routes have factors: each token takes one route to the only weight.
            count = 1 if token_scales.numel() == 1 else rows
            x["factors"] = shaped("token_scales", token_scales, (count, 1), FLOATS).float().expand(rows, 1)
            x["ids"] = A.new_zeros(rows, 1, dtype=torch.int32)
            weights = {name: tensor[None] for name, tensor in weights.items()}
        out_type = out_type or (torch.float16 if A.itemsize == 1 else A.dtype)
        out = into("out_type", A.new_empty(rows, outputs, dtype=out_type), rows, outputs)
        return self.backend.quantized_matmul(**x, **weights, weight_format=form, **out)

    def machete_supported_schedules(
        self,
        a_type: torch.dtype,
        b_type: int,
        maybe_group_scales_type: torch.dtype | None,
        maybe_group_zeros_type: torch.dtype | None,
        maybe_channel_scales_type: torch.dtype | None,
        maybe_token_scales_type: torch.dtype | None,
        maybe_out_type: torch.dtype | None,
    ) -> list[str]:
        """Return the one schedule, since the kernel picks its own tiles."""
        WeightType.of("b_type", b_type)
        return ["default"]


def marlin_weights(
    backend: Ops,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    type_id: int,
    outputs: int,
    inputs: int,
    *,
    are_even: bool = True,
) -> Arguments:
    """What Marlin's arguments say of a matrix or a stack. Unless its groups `are_even`, the format omits their size."""
    kind, stack = WeightType.of("b_type_id", type_id), weight.shape[:-2]
    bias, global_scale, zeros = given(bias), given(global_scale), given(zeros)
    layout = layout_by_shape("b_q_weight", weight, outputs, inputs, kind.bits)
    scales = outputs_first("b_scales", scales, outputs, is_likely=layout == "bytes")
    element, groups = kind.element, scales.shape[-1]
    form = f"{element}:{granularity('b_scales', groups if are_even else 1, inputs)}"
    if element == "nvfp4":
        if inputs not in (16 * groups, 32 * groups):
            raise ValueError(f"b_scales must have a scale for every 16 or 32 of {inputs} fp4 inputs, got {groups}")
        form = element = "nvfp4" if inputs == 16 * groups else "mxfp4"
        scales = scale_bytes("b_scales", scales, element)
    if (global_scale is None) == (element == "nvfp4"):
        raise ValueError("global_scale must be given for NVFP4 weights, and for no others")
    if (zeros is None) == kind.needs_zeros:
        raise ValueError("b_zeros_or_none must be given for uint4 and uint8 weights, and for no others")
    if zeros is not None and zeros.dtype == torch.int32 and zeros.shape == (*stack, groups, outputs * kind.bits // 32):
        zeros = backend.repack(zeros, layout="awq", bits=kind.bits, to="zeros")
    elif zeros is not None:
        zeros = outputs_first("b_zeros_or_none", zeros, outputs, is_likely=layout == "bytes")
    if global_scale is not None:
        global_scale = shaped("global_scale", global_scale, (*stack, 1), FLOATS).float()
    return {
        "weight": as_codes(codes_in(backend, weight, layout, outputs, kind.bits), element),
        "weight_format": form if zeros is None else f"{form}:asymmetric",
        "weight_scales": scales,
        "weight_zeros": zeros,
        "output_scales": global_scale,
        "bias": None if bias is None else shaped("b_bias_or_none", bias, (*stack, outputs), FLOATS),
    }
