"""vLLM's names for sorting routes and moving rows, away from the recorded calls."""

import pytest
import torch
from ops.harness import TORCH_DEVICE

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "batched_moe_align_block_size(int max_tokens_per_batch, int block_size, Tensor expert_num_tokens, Tensor! "
    "sorted_token_ids, Tensor! experts_ids, Tensor! num_tokens_post_pad) -> ()",
    "fused_globalize_align_block_size(Tensor! topk_idx, Tensor psum, int rank_expert_offset, int global_num_experts, "
    "int local_num_experts, int block_size, Tensor! sorted_ids, Tensor! expert_ids, Tensor! num_tokens_post_pad, "
    "Tensor(a!)? scatter_idx=None) -> ()",
    "get_cutlass_batched_moe_mm_data(Tensor! expert_offsets, Tensor! problem_sizes1, Tensor! problem_sizes2, Tensor"
    " expert_num_tokens, int num_local_experts, int padded_m, int n, int k) -> ()",
    "get_cutlass_moe_mm_data(Tensor topk_ids, Tensor! expert_offsets, Tensor! problem_sizes1, Tensor! "
    "problem_sizes2, Tensor! input_permutation, Tensor! output_permutation, int num_experts, int n, int k, Tensor? "
    "blockscale_offsets, bool is_gated, Tensor!? sorted_expert_ids=None) -> ()",
    "get_cutlass_moe_mm_problem_sizes_from_expert_offsets(Tensor expert_first_token_offset, Tensor! problem_sizes1,"
    " Tensor! problem_sizes2, int n, int k, bool swap_ab) -> ()",
    "moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, Tensor! sorted_token_ids, Tensor! "
    "experts_ids, Tensor! num_tokens_post_pad, Tensor? maybe_expert_map, Tensor(a!)? scatter_idx=None) -> ()",
    "moe_lora_align_block_size(Tensor topk_ids, Tensor token_lora_mapping, int num_experts, int block_size, int "
    "max_loras, int max_num_tokens_padded, int max_num_m_blocks, Tensor !sorted_token_ids, Tensor !experts_ids, "
    "Tensor !num_tokens_post_pad, Tensor !adapter_enabled, Tensor !lora_ids, Tensor? maybe_expert_map) -> ()",
    "moe_permute(Tensor input, Tensor topk_ids, Tensor token_expert_indices, Tensor? expert_map, int n_expert, int "
    "n_local_expert, int topk, Tensor! permuted_input, Tensor! expert_first_token_offset, Tensor! inv_permuted_idx,"
    " Tensor! permuted_idx)->()",
    "moe_permute_sort_workspace_size(int num_expanded_rows, int n_expert) -> int",
    "moe_permute_unpermute_supported() -> bool",
    "moe_permute_with_scratch(Tensor input, Tensor topk_ids, Tensor token_expert_indices, Tensor? expert_map, int "
    "n_expert, int n_local_expert, int topk, Tensor! permuted_input, Tensor! expert_first_token_offset, Tensor! "
    "inv_permuted_idx, Tensor! permuted_idx, Tensor! sort_workspace, Tensor! permuted_experts_id, Tensor! "
    "sorted_row_idx, Tensor! topk_ids_for_sort)->()",
    "moe_prepare_scatter(Tensor topk_ids, Tensor token_expert_indices, Tensor? expert_map, int n_expert, int "
    "n_local_expert, Tensor! expert_first_token_offset, Tensor! scatter_idx, Tensor! sort_workspace, Tensor! "
    "sorted_experts, Tensor! sorted_rows, Tensor! topk_ids_for_sort)->()",
    "moe_sum(Tensor input, Tensor! output, Tensor? topk_ids=None, Tensor? expert_map=None) -> ()",
    "moe_unpermute(Tensor permuted_hidden_states, Tensor topk_weights, Tensor inv_permuted_idx, Tensor? "
    "expert_first_token_offset, int topk, Tensor! hidden_states)->()",
    "shuffle_rows(Tensor input_tensor, Tensor dst2src_map, Tensor! output_tensor) -> ()",
]
RECORDINGS = recordings("routing", "(batched_)?moe_|get_cutlass_|shuffle_rows")

# Small enough to sort on paper. Routes 1 and 4 go to expert 0, routes 0, 2 and 5 to expert 2, and route 3 to expert 3.
IDS = [[2, 0], [2, 3], [0, 2]]
UPPER_HALF = [-1, -1, 0, 1]
STALE = -77


def ints(values):
    return integers(values, torch.int32)


def stale(*shape, dtype=torch.int32):
    return torch.full(shape, STALE, dtype=dtype, device=TORCH_DEVICE)


def lists(*tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32, torch.int16], ids=str)
def test_align_pads_both_buffers_to_their_ends(ops, dtype):
    buffers = stale(11), stale(7), stale(1)
    ops.moe_align_block_size(ints(IDS).to(dtype), 4, 2, *buffers, None)
    assert lists(*buffers) == [[1, 4, 0, 2, 5, 6, 3, 6, 6, 6, 6], [0, 2, 2, 3, -1, -1, -1], [8]]


def test_globalize_drops_late_tokens_and_experts_that_do_not_exist(ops):
    ids, buffers, marks = (
        integers([[2, 0], [-1, 3], [0, 4], [1, 2]], torch.int64),
        (stale(12), stale(6), stale(1)),
        stale(8),
    )
    ops.fused_globalize_align_block_size(ids, ints([1, 3]), 4, 7, 4, 2, *buffers, marks)
    assert ids.tolist() == [[6, 4], [-1, -1], [4, -1], [-1, -1]]
    assert lists(*buffers, marks) == [[1, 4, 0, *[8] * 9], [0, 2, *[-1] * 4], [4], [0, 1, -1, -1, 4, -1, -1, -1]]


def test_align_drops_what_the_map_drops_and_marks_it(ops):
    buffers, marks = (stale(10), stale(5), stale(1)), stale(7)
    ops.moe_align_block_size(ints(IDS), 4, 2, *buffers, ints(UPPER_HALF), marks)
    assert lists(*buffers) == [[0, 2, 5, 6, 3, 6, 6, 6, 6, 6], [0, 0, 1, -1, -1], [6]]
    assert marks.tolist() == [0, -1, 2, 3, -1, 5, STALE]


@pytest.mark.parametrize("length", [0, 4])
def test_align_without_tokens_still_fills_its_buffers(ops, length):
    buffers = stale(length), stale(length // 2), stale(1)
    ops.moe_align_block_size(stale(0, 2), 4, 2, *buffers, None)
    assert lists(*buffers) == [[0] * length, [-1] * (length // 2), [0]]


def test_batched_align(ops):
    buffers = stale(12), stale(6), stale(1)
    ops.batched_moe_align_block_size(4, 2, ints([3, 0, 1]), *buffers)
    assert lists(*buffers) == [[0, 1, 2, 12, 8, *[12] * 7], [0, 0, 2, -1, -1, -1], [6]]


def test_lora_align_leaves_idle_adapters_alone(ops):
    routes, experts, used = stale(21), stale(10), stale(2)
    tables = ints([1, 1, 0]), ints([1, -1, -1]), ints(UPPER_HALF)
    ops.moe_lora_align_block_size(ints(IDS), ints([1, 1, 0, 1]), 4, 2, 2, 10, 5, routes, experts, used, *tables)
    assert routes.tolist() == [*[STALE] * 10, 0, 2, 3, *[6] * 7, STALE]
    assert lists(experts, used) == [[*[STALE] * 5, 0, 1, -1, -1, -1], [STALE, 4]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("scratch", [0, 4])
def test_permute_puts_remote_routes_last_and_leaves_their_rows(ops, dtype, scratch):
    x, rows = normal(3, 16).to(dtype), torch.ones(7, 16, device=TORCH_DEVICE).to(dtype)
    tables = stale(3, dtype=torch.int64), stale(3, 2), stale(6)
    permute = ops.moe_permute_with_scratch if scratch else ops.moe_permute
    permute(x, ints(IDS), ints(range(6)), ints(UPPER_HALF), 4, 2, 2, rows, *tables, *[stale(0)] * scratch)
    assert lists(*tables) == [[0, 3, 4], [[0, 4], [1, 3], [5, 2]], [0, 2, 5, 3, STALE, STALE]]
    assert rows.float().tolist() == x.float()[[0, 1, 2, 1]].tolist() + [[1] * 16] * 3


def test_prepare_scatter_sorts_remote_routes_by_id_and_padding_last(ops):
    offsets, places = stale(3, dtype=torch.int64), stale(6)
    workspace = stale(ops.moe_permute_sort_workspace_size(6, 4))
    ids = ints([[-1, 1], [3, 0], [2, 1]])
    ops.moe_prepare_scatter(ids, ints(range(6)), ints(UPPER_HALF), 4, 2, offsets, places, *[workspace] * 4)
    assert lists(offsets, places) == [[0, 1, 2], [5, 3, 1, 2, 0, 4]]


def test_permute_without_tokens_zeroes_the_offsets(ops):
    offsets = stale(5, dtype=torch.int64)
    ops.moe_permute(normal(0, 8), stale(0, 2), stale(0, 2), None, 4, 4, 2, normal(0, 8), offsets, stale(0, 2), stale(0))
    assert offsets.tolist() == [0] * 5


def test_unpermute_undoes_permute_for_the_local_routes(ops):
    assert ops.moe_permute_unpermute_supported()
    x, weights, rows, out = normal(3, 24), normal(3, 2), normal(6, 24) * torch.nan, normal(3, 24) * torch.nan
    offsets, places = stale(3, dtype=torch.int64), stale(6)
    ops.moe_permute(x, ints(IDS), ints(range(6)), ints(UPPER_HALF), 4, 2, 2, rows, offsets, places, stale(6))
    ops.moe_unpermute(rows, weights, places, offsets, 2, out)
    torch.testing.assert_close(out, x * (weights * (ints(IDS) >= 2)).sum(1, keepdim=True))


def test_shuffle_reads_an_index_for_each_row_of_the_output(ops):
    x, out = normal(3, 8), normal(3, 8) * torch.nan
    ops.shuffle_rows(x, ints([2, 3, 2, 0]), out)
    assert out.tolist() == [x[2].tolist(), [0] * 8, x[2].tolist()]


def test_sum_takes_any_strides_and_skips_remote_routes(ops):
    y, out, local = normal(2, 3, 24).transpose(0, 1), normal(3, 24), ints(IDS)[..., None] >= 2
    expected = (y * local).sum(1)
    ops.moe_sum(y.masked_fill_(~local, torch.nan), out, integers(IDS), ints(UPPER_HALF))
    torch.testing.assert_close(out, expected)


def test_cutlass_data_with_a_padding_route(ops):
    tables, scales, experts = (stale(5), stale(4, 3), stale(4, 3), stale(6), stale(6)), stale(5), stale(6)
    ops.get_cutlass_moe_mm_data(ints([[2, 0], [-1, 3], [0, 2]]), *tables, 4, 7, 9, scales, True, experts)
    assert lists(*tables[:3]) == [[0, 2, 2, 4, 5], *([[m, *rest] for m in (2, 0, 2, 1)] for rest in ((14, 9), (9, 7)))]
    assert lists(*tables[3:]) == [[0, 2, 0, 2, 1, -1], [2, 0, 6, 4, 1, 3]]
    assert lists(scales, experts) == [[0, 128, 128, 256, 384], [0, 0, 2, 2, 3, -1]]


@pytest.mark.parametrize(("tokens", "sizes"), [(32, [7, 64, 9]), (33, [66, 7, 9])])
def test_cutlass_data_is_transposed_up_to_64_routes(ops, tokens, sizes):
    up, ids = stale(1, 3), stale(tokens, 2).zero_()
    ops.get_cutlass_moe_mm_data(ids, stale(2), up, stale(1, 3), stale(66), stale(66), 1, 7, 9, None, False)
    assert up.tolist() == [sizes]


def cpu(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


REFUSALS = [
    ("moe_align_block_size.plain", {"sorted_token_ids": cpu(47)}, "must have room for 48 entries"),
    ("moe_align_block_size.plain", {"num_experts": 1025}, "must count 1 to 1024 experts"),
    ("moe_align_block_size.plain", {"topk_ids": cpu(13, 2, dtype=torch.float32)}, "topk_ids must be int32 or int64"),
    ("moe_lora_align_block_size.one_disabled", {"max_loras": 4}, "sorted_token_ids must have room for 192 entries"),
    ("moe_permute.plain", {"topk": 3}, "topk_ids must have shape [tokens, 3]"),
    ("moe_permute.plain", {"permuted_input": cpu(14, 40, dtype=torch.float16)}, "must be bfloat16"),
    ("moe_permute.plain", {"permuted_input": cpu(13, 40, dtype=torch.bfloat16)}, "must have room for 14 rows"),
    ("moe_permute.plain", {"expert_first_token_offset": cpu(7)}, "expert_first_token_offset must be int64"),
    ("moe_permute.plain", {"n_local_expert": 7}, "expert_first_token_offset must have room for 8 entries"),
    ("moe_permute.plain", {"inv_permuted_idx": cpu(8, 4)[:, :2]}, "inv_permuted_idx must be contiguous"),
    ("moe_unpermute.plain", {"topk": 3}, "inv_permuted_idx must have room for 21 entries"),
    ("shuffle_rows.repeats", {"dst2src_map": cpu(10)}, "dst2src_map must have room for 11 entries"),
    ("get_cutlass_moe_mm_data.large", {"k": 2**31}, "hidden is too large"),
    (
        "get_cutlass_moe_mm_problem_sizes_from_expert_offsets.plain",
        {"expert_first_token_offset": cpu(5)},
        "expert_first_token_offset must be int64",
    ),
]


@pytest.mark.parametrize(("recording", "changes", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_a_bad_call_is_refused_before_anything_is_written(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16], ids=str)
def test_shuffle_rows_copies_any_dtype(ops, dtype):
    source, out = integers([[1, -2], [3, 4], [-5, 6]], dtype) << 9, integers([[0, 0]] * 2, dtype)
    ops.shuffle_rows(source, integers([2, 0], torch.int32), out)
    assert torch.equal(out, source[[2, 0]])


def test_moe_permute_sorts_other_experts_by_id_without_a_map(ops):
    ids, x = integers([[3, 0], [2, 1]], torch.int32), normal(2, 8)
    offsets, places, order = integers([0] * 3), torch.zeros_like(ids), ids.new_zeros(4)
    ops.moe_permute(x, ids, ids, None, 4, 2, 2, normal(4, 8), offsets, places, order)
    assert (places.tolist(), offsets.tolist()) == ([[3, 0], [2, 1]], [0, 1, 2])
