"""vLLM's products for a few tokens."""

from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect
from .family import Family

REPLACES = {"skinny_matmul": ("fp32_router_gemm", "dsv3_fused_a_gemm", "wvSplitK", "wvSplitKrc", "LLMM1")}


class MatmulOps(Family):
    """None has vLLM's limits on shapes, and their tuning arguments change nothing."""

    def fp32_router_gemm(self, output: Tensor, mat_a: Tensor, mat_b: Tensor) -> None:
        """Overwrite float32 `output` with `mat_a @ mat_b.T`, for float32 `mat_b` `[experts, hidden]`."""
        expect("mat_b", mat_b, ("experts", "hidden"), ("float32",))
        self.backend.skinny_matmul(mat_a, mat_b, out=output)

    def dsv3_fused_a_gemm(self, output: Tensor, mat_a: Tensor, mat_b: Tensor, enable_pdl: bool = False) -> None:
        """Overwrite `output` with `mat_a @ mat_b`. `mat_b` is `[inputs, outputs]`, and fast only if column-major."""
        _, inputs = expect("mat_a", mat_a, ("tokens", "inputs"), FLOATS)
        expect("mat_b", mat_b, (inputs, "outputs"), (dtype_name(mat_a),))
        self.backend.skinny_matmul(mat_a, mat_b.T, out=output)

    def wvSplitK(self, in_a: Tensor, in_b: Tensor, in_bias: Tensor | None, CuCount: int) -> Tensor:
        """Return `in_b @ in_a.T + in_bias`: the weight comes first. The bias broadcasts."""
        return self._linear(("in_b", in_b), ("in_a", in_a), in_bias)

    def wvSplitKrc(self, in_a: Tensor, in_b: Tensor, in_bias: Tensor | None, CuCount: int) -> Tensor:
        """As `wvSplitK`. vLLM 0.35's ROCm build swapped the two matrices, and its earlier releases did not."""
        return self.wvSplitK(in_a, in_b, in_bias, CuCount)

    def LLMM1(self, in_a: Tensor, in_b: Tensor, rows_per_block: int) -> Tensor:
        """Return `in_b @ in_a.T`: the weight comes first."""
        return self._linear(("in_b", in_b), ("in_a", in_a), None)

    def _linear(self, x: tuple[str, Tensor], weight: tuple[str, Tensor], bias: Tensor | None) -> Tensor:
        tokens, inputs = expect(*x, ("tokens", "inputs"), FLOATS)
        outputs, _ = expect(*weight, ("outputs", inputs), (dtype_name(x[1]),))
        if bias is not None and bias.numel():
            shape = (tokens, outputs)[-bias.ndim :]
            if bias.ndim not in (1, 2) or any(
                size not in (1, full) for size, full in zip(bias.shape, shape, strict=True)
            ):
                raise ValueError(f"in_bias must broadcast to [{tokens}, {outputs}], got {list(bias.shape)}")
            return self.backend.skinny_matmul(x[1], weight[1], bias.expand(shape))
        return self.backend.skinny_matmul(x[1], weight[1])
