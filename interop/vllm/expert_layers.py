"""vLLM's expert layers for CPUs. Here they run wherever the backend does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, expect
from .family import Family, refuse
from .older_forms import also_as
from .operands import Arguments, codes_in, granularity, layout_by_shape, outputs_first, shaped

# The values of `moe_comp_method`.
_UNQUANTIZED, _INT8_W8A8, _FP8_W8A16, _INT4_W4A8 = range(4)
_INT8_ROWS = "int8:row:min_amax=1e-7"


class ExpertLayerOps(Family):
    """Weights lie as in a checkpoint: `is_vnni`, which means vLLM's private layout, is refused."""

    def _experts_by_flags(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        inplace: bool,
        use_int8_w8a8: bool,
        use_fp8_w8a16: bool,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        block_size: Sequence[int] | None,
        a1_scale: Tensor | None,
        a2_scale: Tensor | None,
        is_vnni: bool,
    ) -> Tensor:
        refuse("fused_experts_cpu", {"a1_scale": a1_scale is not None, "a2_scale": a2_scale is not None})
        scheme = (_method(use_int8_w8a8, use_fp8_w8a16), w1_scale, w2_scale, None, None, block_size, is_vnni)
        return self.fused_experts_cpu(hidden_states, w1, w2, topk_weights, topk_ids, inplace, *scheme)

    @also_as(_experts_by_flags)
    def fused_experts_cpu(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        inplace: bool,
        moe_comp_method: int,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        w1_zero: Tensor | None,
        w2_zero: Tensor | None,
        block_size: Sequence[int] | None,
        is_vnni: bool,
    ) -> Tensor:
        """Return a SiLU expert layer's result, over `hidden_states` if `inplace`. The form with two flags works too.

        Method 0 is unquantized, 1 int8 by row, 2 fp8 weights by block, and 3 uint4 weights under int8 activations. The
        last lie as `moe_wna16_gemm`, AWQ or GPTQ v1 has them.
        """
        refuse("fused_experts_cpu", {"is_vnni": is_vnni, f"moe_comp_method {moe_comp_method}": moe_comp_method > 3})
        _, hidden = expect("hidden_states", hidden_states, ("tokens", "hidden"), FLOATS)
        if moe_comp_method == _INT4_W4A8:
            layer = self._int4_layer(hidden, (w1, w1_scale, w1_zero), (w2, w2_scale, w2_zero))
        else:
            layer = _layer(moe_comp_method, w1, w2, w1_scale, w2_scale, block_size)
        out = hidden_states if inplace else None
        return self.backend.fused_experts(hidden_states, weights=topk_weights, ids=topk_ids, **layer, out=out)

    def _int4_layer(self, hidden: int, *matrices: tuple[Tensor, Tensor | None, Tensor | None]) -> Arguments:
        w1 = matrices[0][0]
        _, down, across = expect("w1", w1, ("experts", "rows", "columns"), ("uint8", "int32"))
        inner = (down if w1.itemsize == 1 else 8 * across if down == hidden else across) // 2
        layer: Arguments = {"x_format": _INT8_ROWS}
        sizes = []
        for name, (packed, scales, zeros), outputs, inputs in zip(
            ("w1", "w2"), matrices, (2 * inner, hidden), (hidden, inner), strict=True
        ):
            layout = layout_by_shape(name, packed, outputs, inputs, 4)
            expect(f"{name}_scale", scales, ("experts", "rows", "columns"), FLOATS)
            assert scales is not None
            scales = outputs_first(f"{name}_scale", scales, outputs, is_likely=layout == "bytes")
            sizes.append(granularity(f"{name}_scale", scales.shape[-1], inputs))
            if zeros is not None and zeros.numel() == scales.numel():
                zeros = outputs_first(f"{name}_zero", zeros, outputs, is_likely=layout == "bytes")
            elif zeros is not None:
                packing = {"bytes": "compressed_zeros", "gptq": "gptq_v1_zeros"}.get(layout, "awq")
                zeros = self.backend.repack(zeros, layout=packing, bits=4, to="zeros")
            layer[name] = codes_in(self.backend, packed, layout, outputs, 4)
            layer |= {f"{name}_scales": scales, f"{name}_zeros": zeros}
        # A row that is a single group takes the other matrix's size of group, if there is one.
        size = next((size for size in sizes if size != "row"), "row")
        return layer | {"weight_format": f"uint4:{size}" + ("" if layer["w1_zeros"] is None else ":asymmetric")}

    def _shared_with_input_scales(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        fused_experts_out: Tensor,
        routed_scaling_factor: float,
        inplace: bool,
        use_int8_w8a8: bool,
        use_fp8_w8a16: bool,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        block_size: Sequence[int] | None,
        a1_scale: Tensor | None,
        a2_scale: Tensor | None,
        is_vnni: bool,
    ) -> Tensor:
        refuse("shared_expert_cpu", {"a1_scale": a1_scale is not None, "a2_scale": a2_scale is not None})
        scheme = (use_int8_w8a8, use_fp8_w8a16, w1_scale, w2_scale, block_size, is_vnni)
        return self.shared_expert_cpu(hidden_states, w1, w2, fused_experts_out, routed_scaling_factor, inplace, *scheme)

    @also_as(_shared_with_input_scales)
    def shared_expert_cpu(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        fused_experts_out: Tensor | None,
        routed_scaling_factor: float | None,
        inplace: bool,
        use_int8_w8a8: bool,
        use_fp8_w8a16: bool,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        block_size: Sequence[int] | None,
        is_vnni: bool,
    ) -> Tensor:
        """Return one expert's result for every token, plus the scaled `fused_experts_out`, before which it is rounded.

        The form with `a1_scale` and `a2_scale` works too.
        """
        refuse("shared_expert_cpu", {"is_vnni": is_vnni})
        x = hidden_states
        tokens, hidden = expect("hidden_states", x, ("tokens", "hidden"), FLOATS)
        if fused_experts_out is not None:
            expect("fused_experts_out", fused_experts_out, x.shape, FLOATS)
        elif routed_scaling_factor is not None:
            raise ValueError("routed_scaling_factor needs fused_experts_out")
        scales = [None if each is None else each[None] for each in (w1_scale, w2_scale)]
        layer = _layer(_method(use_int8_w8a8, use_fp8_w8a16), w1[None], w2[None], scales[0], scales[1], block_size)
        weights, out = x.new_ones(tokens, 2, dtype=torch.float32), x if inplace else None
        layer |= {"weights": weights[:, :1], "ids": x.new_zeros(tokens, 1, dtype=torch.int32)}
        if fused_experts_out is None:
            return self.backend.fused_experts(x, **layer, out=out)
        terms = x.new_empty(2, tokens, hidden)
        self.backend.fused_experts(x, **layer, out=terms[0])
        terms[1] = fused_experts_out
        weights[:, 1].fill_(1.0 if routed_scaling_factor is None else routed_scaling_factor)
        return self.backend.combine_rows(terms.transpose(0, 1), None, weights, out=out)


def _method(use_int8_w8a8: bool, use_fp8_w8a16: bool) -> int:
    if use_int8_w8a8 and use_fp8_w8a16:
        raise ValueError("use_int8_w8a8 and use_fp8_w8a16 must not both be set")
    return _INT8_W8A8 if use_int8_w8a8 else _FP8_W8A16 if use_fp8_w8a16 else _UNQUANTIZED


def _layer(
    method: int, w1: Tensor, w2: Tensor, w1_scale: Tensor | None, w2_scale: Tensor | None, block: Sequence[int] | None
) -> Arguments:
    """The arguments of `fused_experts` that describe weights of 8 bits or more."""
    layer: Arguments = {"w1": w1, "w2": w2}
    if method == _UNQUANTIZED:
        return layer
    if method not in (_INT8_W8A8, _FP8_W8A16):
        raise ValueError(f"moe_comp_method must be from 0 to 3, got {method}")
    if w1_scale is None or w2_scale is None:
        raise ValueError("quantized weights need w1_scale and w2_scale")
    if method == _INT8_W8A8:
        layer["w1_scales"] = shaped("w1_scale", w1_scale, (*w1.shape[:2], 1), FLOATS)
        layer["w2_scales"] = shaped("w2_scale", w2_scale, (*w2.shape[:2], 1), FLOATS)
        return layer | {"weight_format": "int8:row", "x_format": _INT8_ROWS}
    if block is None or len(block) != 2:
        raise ValueError(f"block_size must be two sizes for fp8 weights, got {block}")
    return layer | {"weight_format": f"fp8:{block[0]}x{block[1]}", "w1_scales": w1_scale, "w2_scales": w2_scale}
