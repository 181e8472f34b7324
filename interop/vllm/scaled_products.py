"""vLLM's products of two quantized matrices."""

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect
from ..formats import FP8
from .family import LEAST_CAPABILITY, Family, numbers_below
from .operands import EIGHT_BITS, Arguments, by_row, given, granularity, into, rows_of, shaped, unswizzled

_BLOCK = 128


class ScaledProductOps(Family):
    """None has vLLM's limits on sizes and strides, and their tuning arguments change nothing."""

    def cutlass_scaled_mm(
        self, out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None
    ) -> None:
        """Overwrite `out` with the product of fp8 or int8 `a` and `b`, which is fast only if column-major.

        Scales are by tensor, by row of `a` and by column of `b`, or else by 1x128 and 128x128, at their own strides.
        """
        rows, inputs, outputs = _expect_pair(a, b, tuple(EIGHT_BITS))
        if a_scales.numel() in (1, rows) and b_scales.numel() in (1, outputs):
            operands = _by_row_and_column(a, b, a_scales, b_scales)
        else:
            element, blocks = EIGHT_BITS[dtype_name(a)], -(-inputs // _BLOCK)
            expect("a_scales", a_scales, (rows, blocks), ("float32",))
            expect("b_scales", b_scales, (blocks, -(-outputs // _BLOCK)), ("float32",))
            if bias is not None:
                raise ValueError("bias must be None with scales by block")
            operands = {"x": a, "x_format": f"{element}:{_BLOCK}", "x_scales": a_scales}
            operands |= {"weight": b.T, "weight_format": f"{element}:{_BLOCK}x{_BLOCK}", "weight_scales": b_scales.T}
        self.backend.quantized_matmul(**operands, bias=_bias(bias, outputs), **into("out", out, rows, outputs))

    def cutlass_scaled_mm_azp(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        azp_adj: Tensor,
        azp: Tensor | None,
        bias: Tensor | None,
    ) -> None:
        """As `cutlass_scaled_mm` in int8, with `azp * azp_adj`, or `azp_adj` alone, taken off the integer sums."""
        rows, _, outputs = _expect_pair(a, b, ("int8",))
        self.backend.quantized_matmul(
            **_by_row_and_column(a, b, a_scales, b_scales),
            bias=_bias(bias, outputs),
            weight_sums=shaped("azp_adj", azp_adj, (outputs,), ("int32",)),
            x_zeros=None if azp is None else shaped("azp", azp, (rows, 1), ("int32",)),
            **into("out", out, rows, outputs),
        )

    def wvSplitKQ(
        self,
        in_a: Tensor,
        in_b: Tensor,
        in_bias: Tensor | None,
        out_c: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        CuCount: int,
    ) -> None:
        """Overwrite `out_c` with `scale_a * scale_b * in_b @ in_a.T + in_bias`, in fp8. The bias broadcasts."""
        rows, inputs = expect("in_b", in_b, ("tokens", "inputs"), (FP8,))
        outputs, _ = expect("in_a", in_a, ("outputs", inputs), (FP8,))
        weights = {"weight": in_a, "weight_scales": shaped("scale_a", scale_a, (1, 1), ("float32",))}
        if (bias := given(in_bias)) is not None:
            down, across = (1, 1, *expect("in_bias", bias, None, FLOATS))[-2:]
            if bias.ndim > 2 or down not in (1, rows) or across not in (1, outputs):
                raise ValueError(f"in_bias must broadcast to [{rows}, {outputs}], got {list(bias.shape)}")
            weights["bias"] = bias.reshape(down, across).expand(down, outputs).squeeze(0)
            if down > 1:
                # A bias belongs to a weight, so each token gets its own view of the one weight.
                weights |= {name: weights[name].expand(rows, -1, -1) for name in ("weight", "weight_scales")}
                weights["offsets"] = numbers_below(rows + 1, in_b)
        x = by_row("scale_b", in_b, shaped("scale_b", scale_b, (1,), ("float32",)))
        self.backend.quantized_matmul(**x, **weights, weight_format="fp8:tensor", **into("out_c", out_c, rows, outputs))

    def cutlass_scaled_fp4_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        block_scale_a: Tensor,
        block_scale_b: Tensor,
        alpha: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        """Overwrite `out` with `alpha * a @ b.T + bias`, for NVFP4 matrices whose scales are swizzled."""
        rows, width = expect("a", a, ("tokens", "inputs / 2"), ("uint8",))
        outputs, _ = expect("b", b, ("outputs", width), ("uint8",))
        self.backend.quantized_matmul(
            a,
            b,
            unswizzled(self.backend, "block_scale_b", block_scale_b, b.shape, "nvfp4"),
            _bias(bias, outputs),
            weight_format="nvfp4",
            output_scales=shaped("alpha", alpha, (1,), ("float32",)),
            x_format="nvfp4",
            x_scales=unswizzled(self.backend, "block_scale_a", block_scale_a, a.shape, "nvfp4"),
            **into("out", out, rows, outputs),
        )

    def cutlass_w4a8_mm(
        self,
        A: Tensor,
        B: Tensor,
        group_scales: Tensor,
        group_size: int,
        channel_scales: Tensor,
        token_scales: Tensor,
        out_type: torch.dtype | None,
        maybe_schedule: str | None,
    ) -> Tensor:
        """Return the product of fp8 `A` and signed int4 `B` `[inputs / 8, outputs]`, in bfloat16 by default.

        `B` and the fp8 `group_scales` `[groups, outputs]` may have been through our preparations, or not.
        """
        _, inputs = expect("A", A, ("tokens", "inputs"), (FP8,))
        _, outputs = expect("B", B, (inputs // 8, "outputs"), ("int32",))
        groups = inputs // group_size if group_size > 0 else 1
        return self.backend.quantized_matmul(
            **by_row("token_scales", A, token_scales),
            weight=rows_of(self.backend, B, 4),
            weight_format=f"int4:{granularity('group_size', groups, inputs)}",
            weight_scales=shaped("group_scales", group_scales, (groups, outputs), (FP8,)).T,
            output_scales=shaped("channel_scales", channel_scales, (outputs,), ("float32",)),
            out_dtype=out_type and str(out_type).removeprefix("torch."),
        )

    def cutlass_scaled_mm_supports_fp8(self, cuda_device_capability: int) -> bool:
        """Whether Gemel runs the product on such a card. Before Ada, it decodes fp8 to 16 bits."""
        return cuda_device_capability >= LEAST_CAPABILITY

    def cutlass_scaled_mm_supports_block_fp8(self, cuda_device_capability: int) -> bool:
        """Whether Gemel runs the product on such a card."""
        return cuda_device_capability >= LEAST_CAPABILITY

    def cutlass_scaled_mm_supports_fp4(self, cuda_device_capability: int) -> bool:
        """Whether Gemel runs the product on such a card. On all of them, it decodes fp4 to 16 bits."""
        return cuda_device_capability >= LEAST_CAPABILITY

    def cutlass_group_gemm_supported(self, cuda_device_capability: int) -> bool:
        """Whether Gemel runs the grouped products on such a card."""
        return cuda_device_capability >= LEAST_CAPABILITY


def _expect_pair(a: Tensor, b: Tensor, dtypes: tuple[str, ...]) -> tuple[int, int, int]:
    rows, inputs = expect("a", a, ("tokens", "inputs"), dtypes)
    return rows, inputs, expect("b", b, (inputs, "outputs"), (dtype_name(a),))[1]


def _by_row_and_column(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Arguments:
    columns = 1 if b_scales.numel() == 1 else b.shape[1]
    return by_row("a_scales", a, a_scales) | {
        "weight": b.T,
        "weight_format": f"{EIGHT_BITS[dtype_name(b)]}:{'tensor' if columns == 1 else 'row'}",
        "weight_scales": shaped("b_scales", b_scales, (columns, 1), ("float32",)),
    }


def _bias(bias: Tensor | None, outputs: int) -> Tensor | None:
    return None if bias is None else shaped("bias", bias, (outputs,), FLOATS)
