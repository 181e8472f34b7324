"""vLLM's sorts of routes, its movers of rows, and the tables that it makes for CUTLASS."""

import math
from typing import Any

import torch
from torch import Tensor

from ..contracts import rows, sorting
from ..contracts.checks import INDICES, dtype_name, expect, expect_count, expect_writable
from .family import Family, numbers_below

_PERMUTES = ("moe_permute", "moe_permute_with_scratch")
REPLACES = {
    "sort_routes": (*_PERMUTES, "moe_prepare_scatter", "moe_permute_sort_workspace_size", "get_cutlass_moe_mm_data"),
    "align_routes": ("moe_align_block_size", "moe_lora_align_block_size", "fused_globalize_align_block_size"),
    "align_batches": ("batched_moe_align_block_size",),
    "describe_groups": (
        "get_cutlass_moe_mm_data",
        "get_cutlass_moe_mm_problem_sizes_from_expert_offsets",
        "get_cutlass_batched_moe_mm_data",
    ),
    "scatter_rows": (*_PERMUTES, "moe_permute_unpermute_supported"),
    "gather_rows": ("shuffle_rows",),
    "combine_rows": ("moe_unpermute", "moe_sum"),
}

# Up to this many rows, vLLM's grouped GEMM computes the transposed product.
MOST_TRANSPOSED_ROWS = 64


class SortingOps(Family):
    def moe_align_block_size(
        self,
        topk_ids: Tensor,
        num_experts: int,
        block_size: int,
        sorted_token_ids: Tensor,
        experts_ids: Tensor,
        num_tokens_post_pad: Tensor,
        maybe_expert_map: Tensor | None,
        scatter_idx: Tensor | None = None,
    ) -> None:
        """Sort the routes into padded blocks, and fill both buffers to their ends. An expert's routes ascend."""
        ids = _as_ids(topk_ids)
        self.backend.align_routes(
            ids,
            experts=num_experts,
            block_size=block_size,
            expert_map=None if maybe_expert_map is None else maybe_expert_map[:num_experts],
            out=sorted_token_ids,
            out_block_experts=experts_ids,
            out_used=_leading("num_tokens_post_pad", num_tokens_post_pad, 1),
            out_kept=None if scatter_idx is None else _leading("scatter_idx", scatter_idx, *ids.shape),
        )

    def fused_globalize_align_block_size(
        self,
        topk_idx: Tensor,
        psum: Tensor,
        rank_expert_offset: int,
        global_num_experts: int,
        local_num_experts: int,
        block_size: int,
        sorted_ids: Tensor,
        expert_ids: Tensor,
        num_tokens_post_pad: Tensor,
        scatter_idx: Tensor | None = None,
    ) -> None:
        """Align the routes of the first `psum[-1]` tokens by local id, then make their ids global and others -1."""
        tokens, _ = expect("topk_idx", topk_idx, ("tokens", "top_k"), INDICES)
        if expect("psum", psum, ("ranks",), INDICES) == (0,):
            raise ValueError("psum must end with the number of tokens, got no entries")
        expect_count("rank_expert_offset", rank_expert_offset)
        expect_writable("topk_idx", topk_idx)
        held = min(local_num_experts, global_num_experts - rank_expert_offset)
        kept = (topk_idx >= 0) & (topk_idx < held) & (torch.arange(tokens, device=psum.device)[:, None] < psum[-1])
        buffers = sorted_ids, expert_ids, num_tokens_post_pad
        self.moe_align_block_size(topk_idx.where(kept, -1), local_num_experts, block_size, *buffers, None, scatter_idx)
        topk_idx.add_(rank_expert_offset).masked_fill_(~kept, -1)

    def batched_moe_align_block_size(
        self,
        max_tokens_per_batch: int,
        block_size: int,
        expert_num_tokens: Tensor,
        sorted_token_ids: Tensor,
        experts_ids: Tensor,
        num_tokens_post_pad: Tensor,
    ) -> None:
        """As `moe_align_block_size`, for rows that lie in a batch for each expert."""
        self.backend.align_batches(
            expert_num_tokens,
            capacity=max_tokens_per_batch,
            block_size=block_size,
            out=sorted_token_ids,
            out_block_experts=experts_ids,
            out_used=_leading("num_tokens_post_pad", num_tokens_post_pad, 1),
        )

    def moe_lora_align_block_size(
        self,
        topk_ids: Tensor,
        token_lora_mapping: Tensor,
        num_experts: int,
        block_size: int,
        max_loras: int,
        max_num_tokens_padded: int,
        max_num_m_blocks: int,
        sorted_token_ids: Tensor,
        experts_ids: Tensor,
        num_tokens_post_pad: Tensor,
        adapter_enabled: Tensor,
        lora_ids: Tensor,
        maybe_expert_map: Tensor | None,
    ) -> None:
        """`moe_align_block_size` for each enabled adapter of `lora_ids`, into that adapter's row of the buffers."""
        ids = _as_ids(topk_ids)
        self.backend.align_routes(
            ids,
            experts=num_experts,
            block_size=block_size,
            expert_map=None if maybe_expert_map is None else maybe_expert_map[:num_experts],
            token_adapters=token_lora_mapping[: len(ids)],
            adapters=lora_ids,
            enabled=adapter_enabled,
            out=_leading("sorted_token_ids", sorted_token_ids, max_loras, max_num_tokens_padded),
            out_block_experts=_leading("experts_ids", experts_ids, max_loras, max_num_m_blocks),
            out_used=_leading("num_tokens_post_pad", num_tokens_post_pad, max_loras),
        )

    def moe_permute(
        self,
        input: Tensor,
        topk_ids: Tensor,
        token_expert_indices: Tensor,
        expert_map: Tensor | None,
        n_expert: int,
        n_local_expert: int,
        topk: int,
        permuted_input: Tensor,
        expert_first_token_offset: Tensor,
        inv_permuted_idx: Tensor,
        permuted_idx: Tensor,
    ) -> None:
        """Copy each token's row to its routes' places in the order of experts.

        Routes to other devices take the last places, where `permuted_input` and `permuted_idx` are not written.
        `token_expert_indices` is taken to count the routes from 0, and is not read.
        """
        ids = _as_ids(topk_ids)
        expect("topk_ids", ids, ("tokens", topk), INDICES)
        positions = _leading("inv_permuted_idx", inv_permuted_idx, *ids.shape)
        order = _leading("permuted_idx", permuted_idx, ids.numel())
        rows.scatter_rows(input, positions, permuted_input)
        if len(permuted_input) < ids.numel():
            raise ValueError(f"permuted_input must have room for {ids.numel()} rows, got {len(permuted_input)}")
        offsets = self._sort(ids, expert_map, n_expert, n_local_expert, expert_first_token_offset, positions, order)
        self.backend.scatter_rows(input, positions, permuted_input, offsets=offsets)
        expert_first_token_offset[: len(offsets)] = offsets

    def moe_permute_with_scratch(
        self,
        input: Tensor,
        topk_ids: Tensor,
        token_expert_indices: Tensor,
        expert_map: Tensor | None,
        n_expert: int,
        n_local_expert: int,
        topk: int,
        permuted_input: Tensor,
        expert_first_token_offset: Tensor,
        inv_permuted_idx: Tensor,
        permuted_idx: Tensor,
        sort_workspace: Tensor,
        permuted_experts_id: Tensor,
        sorted_row_idx: Tensor,
        topk_ids_for_sort: Tensor,
    ) -> None:
        """`moe_permute`. The last four tensors are not used."""
        outputs = (permuted_input, expert_first_token_offset, inv_permuted_idx, permuted_idx)
        self.moe_permute(input, topk_ids, token_expert_indices, expert_map, n_expert, n_local_expert, topk, *outputs)

    def moe_prepare_scatter(
        self,
        topk_ids: Tensor,
        token_expert_indices: Tensor,
        expert_map: Tensor | None,
        n_expert: int,
        n_local_expert: int,
        expert_first_token_offset: Tensor,
        scatter_idx: Tensor,
        sort_workspace: Tensor,
        sorted_experts: Tensor,
        sorted_rows: Tensor,
        topk_ids_for_sort: Tensor,
    ) -> None:
        """The offsets and places that `moe_permute` gives, with no row moved. The last four tensors are not used."""
        ids = _as_ids(topk_ids)
        positions = _leading("scatter_idx", scatter_idx, *ids.shape)
        offsets = self._sort(ids, expert_map, n_expert, n_local_expert, expert_first_token_offset, positions, None)
        expert_first_token_offset[: len(offsets)] = offsets

    def moe_permute_sort_workspace_size(self, num_expanded_rows: int, n_expert: int) -> int:
        """The bytes of `sort_workspace` that are needed: none."""
        return 0

    def moe_permute_unpermute_supported(self) -> bool:
        """Always."""
        return True

    def moe_unpermute(
        self,
        permuted_hidden_states: Tensor,
        topk_weights: Tensor,
        inv_permuted_idx: Tensor,
        expert_first_token_offset: Tensor | None,
        topk: int,
        hidden_states: Tensor,
    ) -> None:
        """Sum each token's weighted rows into `hidden_states`. Places from the last offset on are skipped."""
        positions = _leading("inv_permuted_idx", inv_permuted_idx, len(hidden_states), topk)
        weights = _leading("topk_weights", topk_weights, len(hidden_states), topk)
        self.backend.combine_rows(
            permuted_hidden_states, positions, weights, offsets=expert_first_token_offset, out=hidden_states
        )

    def shuffle_rows(self, input_tensor: Tensor, dst2src_map: Tensor, output_tensor: Tensor) -> None:
        """Fill each row of `output_tensor` from the row that the map names, or with zeros if there is no such row."""
        indices = _leading("dst2src_map", dst2src_map, len(output_tensor))
        expect("output_tensor", output_tensor, None, (dtype_name(input_tensor),))
        if dtype_name(input_tensor) not in rows.COPYABLE:
            input_tensor, output_tensor = input_tensor.view(torch.uint8), output_tensor.view(torch.uint8)
        self.backend.gather_rows(input_tensor, indices, out=output_tensor)

    def moe_sum(
        self, input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
    ) -> None:
        """Sum `input`, `[tokens, top_k, width]`, over the routes whose ids, once mapped, are not negative."""
        if topk_ids is None:
            self.backend.combine_rows(input, out=output)
        else:
            self.backend.combine_rows(input, ids=_as_ids(topk_ids), expert_map=expert_map, out=output)

    def get_cutlass_moe_mm_data(
        self,
        topk_ids: Tensor,
        expert_offsets: Tensor,
        problem_sizes1: Tensor,
        problem_sizes2: Tensor,
        input_permutation: Tensor,
        output_permutation: Tensor,
        num_experts: int,
        n: int,
        k: int,
        blockscale_offsets: Tensor | None,
        is_gated: bool,
        sorted_expert_ids: Tensor | None = None,
    ) -> None:
        """Sort the routes, and size each expert's products. `blockscale_offsets` is written too.

        Past the last expert's rows, `input_permutation` and `sorted_expert_ids` hold -1.
        """
        ids = _as_ids(topk_ids)
        routes, offsets = ids.numel(), _leading("expert_offsets", expert_offsets, num_experts + 1)
        products: dict[str, Any] = {
            "hidden": k,
            "inner": n,
            "gated": is_gated,
            "transposed": routes <= MOST_TRANSPOSED_ROWS and blockscale_offsets is None,
            "out": _leading("problem_sizes1", problem_sizes1, num_experts, 3),
            "out_down": _leading("problem_sizes2", problem_sizes2, num_experts, 3),
        }
        if blockscale_offsets is not None:
            products["out_starts"] = _leading("blockscale_offsets", blockscale_offsets, num_experts + 1)
        sorting.describe_groups(offsets, **products)
        self.backend.sort_routes(
            ids,
            experts=num_experts,
            as_tokens=True,
            out=_leading("input_permutation", input_permutation, routes),
            out_positions=_leading("output_permutation", output_permutation, *ids.shape),
            out_offsets=offsets,
            out_sorted_experts=None
            if sorted_expert_ids is None
            else _leading("sorted_expert_ids", sorted_expert_ids, routes),
        )
        self.backend.describe_groups(offsets, **products)

    def get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
        self,
        expert_first_token_offset: Tensor,
        problem_sizes1: Tensor,
        problem_sizes2: Tensor,
        n: int,
        k: int,
        swap_ab: bool,
    ) -> None:
        """Size each expert's gated products from the offsets that `moe_permute` gives."""
        expect("expert_first_token_offset", expert_first_token_offset, (len(problem_sizes1) + 1,), ("int64",))
        self.backend.describe_groups(
            expert_first_token_offset,
            hidden=k,
            inner=n,
            transposed=swap_ab,
            out=problem_sizes1,
            out_down=problem_sizes2,
        )

    def get_cutlass_batched_moe_mm_data(
        self,
        expert_offsets: Tensor,
        problem_sizes1: Tensor,
        problem_sizes2: Tensor,
        expert_num_tokens: Tensor,
        num_local_experts: int,
        padded_m: int,
        n: int,
        k: int,
    ) -> None:
        """Size each expert's gated products, for rows that lie in batches of `padded_m`."""
        self.backend.describe_groups(
            _leading("expert_num_tokens", expert_num_tokens, num_local_experts),
            hidden=k,
            inner=n,
            transposed=num_local_experts * padded_m <= MOST_TRANSPOSED_ROWS,
            capacity=padded_m,
            out=_leading("problem_sizes1", problem_sizes1, num_local_experts, 3),
            out_down=_leading("problem_sizes2", problem_sizes2, num_local_experts, 3),
            out_starts=_leading("expert_offsets", expert_offsets, num_local_experts),
        )

    def _sort(
        self,
        ids: Tensor,
        expert_map: Tensor | None,
        all_experts: int,
        experts: int,
        wide_offsets: Tensor,
        positions: Tensor,
        order: Tensor | None,
    ) -> Tensor:
        """Sort as `moe_permute` does. Returns the offsets, which the caller widens last, off the rows' path."""
        expect("expert_first_token_offset", wide_offsets, ("offsets",), ("int64",))
        _leading("expert_first_token_offset", wide_offsets, experts + 1)
        if expert_map is None and experts < all_experts:
            # The other experts' routes go last in order of id, as they do with a map.
            expert_map = numbers_below(all_experts, ids)
            expert_map[experts:] = -1
        options = {} if order is None else {"out": order, "fill": None}
        return self.backend.sort_routes(
            ids, experts=experts, expert_map=expert_map, dropped_last=True, out_positions=positions, **options
        )[2]


def _as_ids(topk_ids: Tensor) -> Tensor:
    """vLLM reads ids of any integer type, flat. Its routers write -1 as all bits set, also when unsigned."""
    if topk_ids.dtype in (torch.uint32, torch.uint64):
        topk_ids = topk_ids.view(torch.int32 if topk_ids.itemsize == 4 else torch.int64)
    elif topk_ids.dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16):
        topk_ids = topk_ids.int()
    expect("topk_ids", topk_ids, None, INDICES)
    return topk_ids if topk_ids.ndim == 2 else topk_ids.reshape(-1, 1)


def _leading(name: str, tensor: Tensor, *shape: int) -> Tensor:
    """View the first elements of a buffer, which may be flat or longer than needed, as `shape`."""
    if tensor.shape == shape:
        return tensor
    for size in shape:
        expect_count(f"a size of {name}", size)
    size = math.prod(shape)
    if tensor.numel() < size:
        raise ValueError(f"{name} must have room for {size} entries, got {tensor.numel()}")
    if tensor.ndim > 1 and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous or have shape {list(shape)}, got strides {list(tensor.stride())}")
    return tensor.view(-1)[:size].view(shape)
