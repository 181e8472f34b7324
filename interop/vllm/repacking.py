"""vLLM's preparations of quantized weights. Where its layout is private, the result is in ours."""

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, expect
from ..formats import FP8
from .family import Family
from .older_forms import also_as
from .operands import WeightType, given, rows_of

_TAKE_CHECKPOINTS = ("awq_dequantize", "awq_gemm", "gptq_gemm", "marlin_gemm", "moe_wna16_gemm")
REPLACES = {
    "repack": (
        "gptq_shuffle",
        "gptq_marlin_repack",
        "awq_marlin_repack",
        "marlin_int4_fp8_preprocess",
        "machete_prepack_B",
        "cutlass_encode_and_reorder_int4b",
        "cutlass_encode_and_reorder_int4b_grouped",
        "cutlass_pack_scale_fp8",
        *_TAKE_CHECKPOINTS,
    ),
    "gather_columns": ("permute_cols",),
    "unswizzle_scales": ("cutlass_scaled_fp4_mm", "cutlass_fp4_group_mm", "cutlass_mxfp4_group_mm"),
}


class RepackingOps(Family):
    """A result has the shape that vLLM's has, and is fit only for the products of `VllmOps`."""

    def permute_cols(self, A: Tensor, perm: Tensor) -> Tensor:
        """Return `A[..., perm]`."""
        *leading, width = expect("A", A, None, FLOATS)
        expect("perm", perm, (width,), INDICES)
        return self.backend.gather_columns(A.flatten(0, -2) if leading else A[None], perm).view(A.shape)

    def _shuffle(self, q_weight: Tensor, q_perm: Tensor | None, bit: int) -> None:
        words, _ = expect("q_weight", q_weight, ("words", "outputs"), ("int32",))
        if bit not in (2, 3, 4, 8):
            raise ValueError(f"bit must be 2, 3, 4 or 8, got {bit}")
        if (q_perm := given(q_perm)) is not None:
            expect("q_perm", q_perm, (words * 32 // bit,), INDICES)
        q_weight.copy_(self.backend.repack(q_weight, q_perm, layout="gptq", bits=bit, to="exllama"))

    @also_as(_shuffle)
    def gptq_shuffle(self, q_weight: Tensor, bit: int) -> None:
        """Put `q_weight` in exllama's order, in place. The older `(q_weight, q_perm, bit)` also reorders its inputs."""
        self._shuffle(q_weight, None, bit)

    def _repack_gptq(
        self, b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool = False
    ) -> Tensor:
        _expect_marlin_sizes(size_k, num_bits)
        expect("b_q_weight", b_q_weight, (size_k * num_bits // 32, size_n), ("int32",))
        if (perm := given(perm)) is not None:
            expect("perm", perm, (size_k,), INDICES)
        return _in_marlins_shape(self.backend.repack(b_q_weight, perm, layout="gptq", bits=num_bits), size_k)

    @also_as(_repack_gptq)
    def gptq_marlin_repack(self, b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
        """Prepare GPTQ's weights for `marlin_gemm`. The older form, with `perm` and `is_a_8bit`, works too."""
        return self._repack_gptq(b_q_weight, None, size_k, size_n, num_bits)

    def _repack_awq(self, b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int, is_a_8bit: bool) -> Tensor:
        _expect_marlin_sizes(size_k, num_bits)
        expect("b_q_weight", b_q_weight, (size_k, size_n * num_bits // 32), ("int32",))
        return _in_marlins_shape(self.backend.repack(b_q_weight, layout="awq", bits=num_bits), size_k)

    @also_as(_repack_awq)
    def awq_marlin_repack(self, b_q_weight: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
        """Prepare AWQ's weights for `marlin_gemm`. The older form, with `is_a_8bit`, works too."""
        return self._repack_awq(b_q_weight, size_k, size_n, num_bits, False)

    def marlin_int4_fp8_preprocess(self, qweight: Tensor, qzeros_or_none: Tensor | None, inplace: bool) -> Tensor:
        """Return the same codes, since our product reads them as they are under any activations."""
        expect("qweight", qweight, None, ("int32",))
        return qweight if inplace else qweight.clone()

    def machete_prepack_B(
        self, B: Tensor, a_type: torch.dtype, b_type: int, group_scales_type: torch.dtype | None
    ) -> Tensor:
        """Return weights in GPTQ's layout as a column-major matrix, which `machete_mm` reads in place."""
        return self._column_major(B, WeightType.of("b_type", b_type).bits)

    def cutlass_encode_and_reorder_int4b(self, B: Tensor) -> Tensor:
        """As `machete_prepack_B`, for `cutlass_w4a8_mm`."""
        return self._column_major(B, 4)

    def cutlass_encode_and_reorder_int4b_grouped(self, b_tensors: Tensor) -> tuple[Tensor, Tensor]:
        """Return a dense copy of `[experts, outputs, inputs / 8]`, and a `b_strides` that nothing reads."""
        experts, _, _ = expect("b_tensors", b_tensors, ("experts", "outputs", "words"), ("int32",))
        return b_tensors.clone(memory_format=torch.contiguous_format), b_tensors.new_zeros(experts, 3)

    def cutlass_pack_scale_fp8(self, scales: Tensor) -> Tensor:
        """Return a copy of `[..., groups, outputs]` in which each output's scales are adjacent. It keeps that shape."""
        expect("scales", scales, None, (FP8,))
        return scales.mT.clone(memory_format=torch.contiguous_format).mT if scales.ndim > 1 else scales.clone()

    def _column_major(self, B: Tensor, bits: int) -> Tensor:
        expect("B", B, ("words", "outputs"), ("int32",))
        return B.clone() if B.stride(0) == 1 else rows_of(self.backend, B, bits).view(torch.int32).T


def _expect_marlin_sizes(size_k: int, num_bits: int) -> None:
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, got {num_bits}")
    if size_k <= 0 or size_k % 16:
        raise ValueError(f"size_k must be a positive multiple of 16, got {size_k}")


def _in_marlins_shape(codes: Tensor, size_k: int) -> Tensor:
    return codes.view(torch.int32).view(size_k // 16, -1)
