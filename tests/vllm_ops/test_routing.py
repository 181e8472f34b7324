"""vLLM's routers, beyond their recordings. torch's own functions judge them."""

import pytest
import torch
from torch.nn.functional import softplus

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "grouped_topk(Tensor scores, int n_group, int topk_group, int topk, bool renormalize, float routed_scaling_factor,"
    " Tensor bias, int scoring_func, Tensor? is_padding=None) -> (Tensor, Tensor)",
    "topk_softmax(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, Tensor gating_output,"
    " bool renormalize, Tensor? bias, Tensor? is_padding) -> ()",
    "topk_sigmoid(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, Tensor gating_output,"
    " bool renormalize, Tensor? bias, float routed_scaling_factor, Tensor? is_padding) -> ()",
    "topk_softplus_sqrt(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, Tensor gating_output,"
    " bool renormalize, float routed_scaling_factor, Tensor? bias, Tensor? input_ids, Tensor? tid2eid,"
    " Tensor? is_padding, Tensor? bias_vl=None, int image_sentinel_lo=0) -> ()",
    "muse_spark_routing(Tensor! topk_weights, Tensor! topk_ids, Tensor logits, Tensor bias, float multiplier,"
    " float route_scale, float division_eps, Tensor? is_padding) -> ()",
]
RECORDINGS = recordings("routing", "grouped_topk|topk_")

TOKENS, EXPERTS, TOP_K = 4, 24, 3


def buffers(id_dtype=torch.int32):
    ids, places = (integers([[77] * TOP_K] * TOKENS, dtype) for dtype in (id_dtype, torch.int32))
    return normal(TOKENS, TOP_K), ids, places


def second_is_padding():
    return integers([0, 1, 0, 0], torch.bool)


def expect_routes(weights, ids, wanted_weights, wanted_ids, *, padded=False):
    if padded:
        wanted_weights[1], wanted_ids[1] = 0, -1
    assert (ids.view(torch.int32) if ids.dtype == torch.uint32 else ids).tolist() == wanted_ids.tolist()
    torch.testing.assert_close(weights, wanted_weights)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
def test_topk_softmax_takes_any_ids_and_a_row_stride(ops, id_dtype):
    logits, (weights, ids, places) = normal(TOKENS, EXPERTS + 5)[:, :EXPERTS], buffers(id_dtype)
    ops.topk_softmax(weights, ids, places, logits, False, None, second_is_padding())
    expect_routes(weights, ids, *logits.softmax(1).topk(TOP_K), padded=True)
    assert places.T.flatten().tolist() == list(range(TOKENS * TOP_K))


def test_topk_sigmoid_scales_after_it_renormalizes(ops):
    logits, (weights, ids, places) = normal(TOKENS, EXPERTS), buffers()
    ops.topk_sigmoid(weights, ids, places, logits, True, None, 2.5, None)
    best, wanted_ids = logits.sigmoid().topk(TOP_K)
    expect_routes(weights, ids, 2.5 * best / best.sum(1, keepdim=True), wanted_ids)


def test_grouped_topk_without_a_bias_scores_a_group_by_its_best(ops):
    scores = integers([[9, 0, 6, 5], [0, 0, 0, 0]], torch.float32)
    weights, ids = ops.grouped_topk(scores, 2, 1, 1, False, 2.0, None, 0)
    assert (weights.tolist(), ids.tolist()) == ([[18], [0]], [[0], [0]])
    weights, ids = ops.grouped_topk(scores, 2, 1, 1, False, 2.0, scores[1], 0, second_is_padding()[:2])
    assert (weights.tolist(), ids.tolist()) == ([[12], [0]], [[2], [-1]])


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize("image_sentinel_lo", [0, 2])
def test_five_image_tokens_choose_with_their_own_bias(ops, hashed, image_sentinel_lo):
    logits, (bias, bias_vl), (weights, ids, places) = normal(TOKENS, EXPERTS), normal(2, EXPERTS), buffers()
    input_ids, table = integers([1, 2, 6, 7]), integers(range(EXPERTS)).view(-1, TOP_K)
    ops.topk_softplus_sqrt(
        weights,
        ids,
        places,
        logits,
        False,
        1.0,
        bias,
        input_ids,
        table if hashed else None,
        None,
        bias_vl,
        image_sentinel_lo,
    )
    scores = softplus(logits).sqrt()
    wanted_ids = table[input_ids] if hashed else (scores + bias).topk(TOP_K).indices
    if image_sentinel_lo:
        wanted_ids[1:3] = (scores + bias_vl).topk(TOP_K).indices[1:3]
    expect_routes(weights, ids, scores.gather(1, wanted_ids), wanted_ids)


def test_muse_spark_routing(ops):
    logits, bias, (weights, ids, _) = normal(TOKENS, EXPERTS), normal(EXPERTS) / 8, buffers(torch.int64)
    ops.muse_spark_routing(weights, ids, logits, bias, 0.4, 3.0, 0.5, second_is_padding())
    scores = (0.4 * logits).sigmoid()
    wanted_ids = (scores + bias).topk(TOP_K).indices
    best = scores.gather(1, wanted_ids)
    expect_routes(weights, ids, 3 * best / (best.sum(1, keepdim=True) + 0.5), wanted_ids, padded=True)


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("grouped_topk.small", {"scoring_func": 2}, "scoring_func must be 0 or 1"),
        ("grouped_topk.small", {"n_group": 16}, "at least two experts each"),
        ("grouped_topk.small", {"topk": 5}, "top_k must be from 1 to 4"),
        ("topk_softmax.bias", {"bias": torch.zeros(60, dtype=torch.bfloat16)}, "bias must be float32"),
        ("topk_softmax.bias", {"topk_indices": torch.zeros(5, 3, dtype=torch.int64)}, "topk_indices must have shape"),
        ("topk_sigmoid.plain", {"topk_indices": torch.zeros(7, 8)}, "topk_indices must be int32 or uint32 or int64"),
        ("topk_softplus_sqrt.hash", {"input_ids": None}, "input_ids must be given"),
    ],
)
def test_a_bad_call_writes_nothing(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)


def test_hash_mode_takes_unsigned_ids(ops):
    table, tokens = integers([[3, 1], [0, 2]], torch.uint32), integers([1, 0], torch.uint32)
    ids, places = (integers([[0, 0]] * 2, torch.int32) for _ in range(2))
    ops.topk_softplus_sqrt(normal(2, 2), ids, places, normal(2, 4), False, 1.0, None, tokens, table, None)
    assert ids.tolist() == [[0, 2], [3, 1]]
