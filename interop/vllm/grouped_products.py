"""vLLM's quantized products with a weight for each expert."""

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect
from ..formats import FP8, SWIZZLE_GROUPS, SWIZZLE_ROWS
from .family import Family
from .operands import Arguments, as_codes, by_row, granularity, into, scale_bytes, scale_groups, shaped, unswizzled
from .sorting import MOST_TRANSPOSED_ROWS
from .weight_only import marlin_weights


class GroupedProductOps(Family):
    """None has vLLM's limits on sizes. Strides are read from the tensors, and tuning arguments change nothing."""

    def cutlass_moe_mm(
        self,
        out_tensors: Tensor,
        a_tensors: Tensor,
        b_tensors: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        expert_offsets: Tensor,
        problem_sizes: Tensor,
        a_strides: Tensor,
        b_strides: Tensor,
        c_strides: Tensor,
        per_act_token: bool,
        per_out_ch: bool,
    ) -> None:
        """Overwrite each expert's rows of `out_tensors`, in fp8. Up to 64 rows, `problem_sizes` must be swapped."""
        rows, inputs = expect("a_tensors", a_tensors, ("rows", "inputs"), (FP8,))
        # vLLM reads only the memory, which some callers pass as `[experts, inputs, outputs]`.
        is_transposed = b_tensors.ndim == 3 and b_tensors.stride(1) == 1 != b_tensors.stride(2)
        weight = b_tensors.mT if is_transposed else b_tensors
        experts, outputs, _ = expect("b_tensors", weight, ("experts", "outputs", inputs), (FP8,))
        a_scales = shaped("a_scales", a_scales, (rows if per_act_token else 1,), ("float32",))
        self.backend.quantized_matmul(
            **by_row("a_scales", a_tensors, a_scales),
            weight=weight,
            weight_format="fp8:row" if per_out_ch else "fp8:tensor",
            weight_scales=shaped("b_scales", b_scales, (experts, outputs if per_out_ch else 1, 1), ("float32",)),
            **_groups(expert_offsets, problem_sizes, experts, swapped=rows <= MOST_TRANSPOSED_ROWS),
            **into("out_tensors", out_tensors, rows, outputs),
        )

    def cutlass_w4a8_moe_mm(
        self,
        out_tensors: Tensor,
        a_tensors: Tensor,
        b_tensors: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        b_group_scales: Tensor,
        b_group_size: int,
        expert_offsets: Tensor,
        problem_sizes: Tensor,
        a_strides: Tensor,
        b_strides: Tensor,
        c_strides: Tensor,
        group_scale_strides: Tensor,
        maybe_schedule: str | None,
    ) -> None:
        """As `cutlass_w4a8_mm` for each expert's rows. `b_tensors` is `[experts, outputs, inputs / 8]`."""
        rows, inputs = expect("a_tensors", a_tensors, ("rows", "inputs"), (FP8,))
        experts, outputs, _ = expect("b_tensors", b_tensors, ("experts", "outputs", inputs // 8), ("int32",))
        groups = inputs // b_group_size if b_group_size > 0 else 1
        self.backend.quantized_matmul(
            **by_row("a_scales", a_tensors, a_scales),
            weight=as_codes(b_tensors, "int4"),
            weight_format=f"int4:{granularity('b_group_size', groups, inputs)}",
            weight_scales=shaped("b_group_scales", b_group_scales, (experts, groups, outputs), (FP8,)).mT,
            output_scales=shaped("b_scales", b_scales, (experts, outputs), ("float32",)),
            **_groups(expert_offsets, problem_sizes, experts, swapped=True),
            **into("out_tensors", out_tensors, rows, outputs),
        )

    def cutlass_fp4_group_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_blockscale: Tensor,
        b_blockscales: Tensor,
        alphas: Tensor,
        problem_sizes: Tensor,
        expert_offsets: Tensor,
        sf_offsets: Tensor,
    ) -> None:
        """As `cutlass_scaled_fp4_mm` for each expert's rows, whose scales start at its row of `sf_offsets`."""
        tables = (problem_sizes, expert_offsets, sf_offsets)
        self._fp4_groups("nvfp4", out, a, b, a_blockscale, b_blockscales, alphas, *tables)

    def cutlass_mxfp4_group_mm(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_blockscale: Tensor,
        b_blockscales: Tensor,
        problem_sizes: Tensor,
        expert_offsets: Tensor,
        sf_offsets: Tensor,
    ) -> None:
        """As `cutlass_fp4_group_mm`, in MXFP4."""
        tables = (problem_sizes, expert_offsets, sf_offsets)
        self._fp4_groups("mxfp4", out, a, b, a_blockscale, b_blockscales, None, *tables)

    def _fp4_groups(
        self,
        element: str,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        alphas: Tensor | None,
        problem_sizes: Tensor,
        expert_offsets: Tensor,
        sf_offsets: Tensor,
    ) -> None:
        rows, width = expect("a", a, ("rows", "inputs / 2"), ("uint8",))
        experts, outputs, _ = expect("b", b, ("experts", "outputs", width), ("uint8",))
        groups, across = _groups(expert_offsets, problem_sizes, experts, swapped=False), scale_groups(width, element)
        tiles = scale_bytes("a_blockscale", a_scales, element)
        expect("a_blockscale", tiles, ("rows", across + -across % SWIZZLE_GROUPS), (dtype_name(tiles),))
        x_scales = self.backend.unswizzle_scales(
            tiles[: len(tiles) - len(tiles) % SWIZZLE_ROWS],
            rows=rows,
            scale_offsets=_starts("sf_offsets", sf_offsets, experts),
            out=tiles.new_empty(rows, tiles.shape[1]),
            **groups,
        )
        self.backend.quantized_matmul(
            a,
            b,
            unswizzled(self.backend, "b_blockscales", b_scales, b.shape, element),
            weight_format=element,
            output_scales=None if alphas is None else shaped("alphas", alphas, (experts, 1), ("float32",)),
            x_format=element,
            x_scales=x_scales[:, :across],
            **groups,
            **into("out", out, rows, outputs),
        )

    def moe_wna16_gemm(
        self,
        input: Tensor,
        output: Tensor,
        b_qweight: Tensor,
        b_scales: Tensor,
        b_qzeros: Tensor | None,
        topk_weights: Tensor | None,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_pad: Tensor,
        top_k: int,
        BLOCK_SIZE_M: int,
        BLOCK_SIZE_N: int,
        BLOCK_SIZE_K: int,
        bit: int,
    ) -> Tensor:
        """Overwrite and return `output`, a row for each route. A route that no expert's block lists gets zeros."""
        tokens, inputs = expect("input", input, ("tokens", "inputs"), FLOATS)
        if bit not in (4, 8):
            raise ValueError(f"bit must be 4 or 8, got {bit}")
        experts, outputs, _ = expect("b_qweight", b_qweight, ("experts", "outputs", inputs * bit // 8), ("uint8",))
        *_, groups = expect("b_scales", b_scales, (experts, outputs, "groups"), FLOATS)
        form = f"uint{bit}:{granularity('b_scales', groups, inputs)}"
        if b_qzeros is not None:
            form += ":asymmetric"
            expect("b_qzeros", b_qzeros, (experts, outputs * bit // 8, groups), ("uint8",))
            if bit == 4:
                b_qzeros = self.backend.repack(b_qzeros, layout="compressed_zeros", bits=4, to="zeros")
        rows = _as_route_rows("output", output, tokens * top_k, outputs)
        blocks = (sorted_token_ids, expert_ids, num_tokens_post_pad, BLOCK_SIZE_M)
        routes = self._routes(tokens, top_k, topk_weights, *blocks)
        output.zero_()
        self.backend.quantized_matmul(
            input, b_qweight, b_scales, weight_format=form, weight_zeros=b_qzeros, **routes, **rows
        )
        return output

    def moe_wna16_marlin_gemm(
        self,
        a: Tensor,
        c_or_none: Tensor | None,
        b_q_weight: Tensor,
        b_bias_or_none: Tensor | None,
        b_scales: Tensor,
        global_scale: Tensor | None,
        b_zeros_or_none: Tensor | None,
        workspace: Tensor,
        sorted_token_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_past_padded: Tensor,
        topk_weights: Tensor,
        moe_block_size: int,
        top_k: int,
        mul_topk_weights: bool,
        b_type_id: int,
        size_m: int,
        size_n: int,
        size_k: int,
        use_atomic_add: bool,
        use_fp32_reduce: bool,
        is_zp_float: bool,
        thread_k: int,
        thread_n: int,
        blocks_per_sm: int,
    ) -> Tensor:
        """As `marlin_gemm`, with a row for each route. One that no expert's block lists is not written, or else 0."""
        expect("a", a, (size_m, size_k), FLOATS)
        expect("b_q_weight", b_q_weight, ("experts", "rows", "columns"), (dtype_name(b_q_weight),))
        rows = {} if c_or_none is None else _as_route_rows("c_or_none", c_or_none, size_m * top_k, size_n)
        weights = (b_q_weight, b_bias_or_none, b_scales, global_scale, b_zeros_or_none)
        blocks = (sorted_token_ids, expert_ids, num_tokens_past_padded, moe_block_size)
        product = self.backend.quantized_matmul(
            a,
            **marlin_weights(self.backend, *weights, b_type_id, size_n, size_k),
            **self._routes(size_m, top_k, topk_weights if mul_topk_weights else None, *blocks),
            **rows,
        )
        return product if c_or_none is None else c_or_none

    def _routes(
        self, tokens: int, top_k: int, weights: Tensor | None, routes: Tensor, experts: Tensor, used: Tensor, size: int
    ) -> Arguments:
        """Undo `moe_align_block_size`: give each route the expert of the block that lists it."""
        (length,) = expect("sorted_token_ids", routes, ("routes",), INDICES)
        (labels,) = expect("expert_ids", experts, ("blocks",), ("int32",))
        if size < 1 or top_k < 1:
            raise ValueError(f"top_k and the block size must be positive, got {top_k} and {size}")
        factors = None if weights is None else shaped("topk_weights", weights, (tokens, top_k), FLOATS).float()
        blocks = min(length // size, labels)
        is_unused = torch.arange(0, blocks * size, size, device=routes.device)[:, None] >= used.flatten()[:1]
        listed = routes[: blocks * size].unflatten(0, (blocks, size)).masked_fill(is_unused, -1)
        ids = self.backend.scatter_rows(experts[:blocks, None], listed, experts.new_full((tokens * top_k, 1), -1))
        return {"ids": ids.view(tokens, top_k), "factors": factors}


def _groups(expert_offsets: Tensor, problem_sizes: Tensor, experts: int, *, swapped: bool) -> Arguments:
    expect("problem_sizes", problem_sizes, (experts, 3), INDICES)
    return {"offsets": _starts("expert_offsets", expert_offsets, experts), "counts": problem_sizes[:, int(swapped)]}


def _starts(name: str, offsets: Tensor, experts: int) -> Tensor:
    """The offsets, without the end that `get_cutlass_moe_mm_data` puts after them."""
    expect(name, offsets, (experts + (len(offsets) == experts + 1),), INDICES)
    return offsets[:experts]


def _as_route_rows(name: str, out: Tensor, routes: int, outputs: int) -> Arguments:
    if out.shape[-1:] != (outputs,) or out.numel() != routes * outputs:
        raise ValueError(f"{name} must have {routes} rows of {outputs}, got shape {list(out.shape)}")
    return into(name, out.view(routes, outputs), routes, outputs)
