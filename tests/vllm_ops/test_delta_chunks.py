"""vLLM's names for the delta rule's chunked form. KDA's two run only on AMD's cards, so nothing was recorded."""

import numpy as np
import pytest
import torch
from ops.harness import numpy_array

from gemel import torch_kernels
from gemel.interop.reference.convolution import causal_conv
from gemel.interop.vllm import VllmOps

from .harness import expected, integers, normal

SCHEMAS = [
    "chunk_gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale=None,"
    " Tensor? initial_state=None, bool output_final_state=False, Tensor? cu_seqlens=None, Tensor? chunk_indices=None,"
    " Tensor? chunk_offsets=None, bool use_qk_l2norm_in_kernel=False, Tensor!? core_attn_out=None,"
    " Tensor!? checkpoint_state=None, Tensor? checkpoint_offsets=None) -> (Tensor, Tensor?)",
    "fused_kda_prologue(Tensor q, Tensor k, Tensor v, Tensor raw_g, Tensor raw_beta, Tensor a_log, Tensor dt_bias,"
    " Tensor! qg, Tensor! w, Tensor! u, Tensor! kg_t, Tensor! aqk, Tensor! decay, Tensor cu_seqlens,"
    " Tensor chunk_indices, Tensor? conv_weight, Tensor!? conv_state, Tensor? conv_state_indices,"
    " Tensor? conv_has_initial_state, float scale, float lower_bound) -> ()",
    "fused_kda_chunk(Tensor qg, Tensor w, Tensor u, Tensor kg_t, Tensor aqk, Tensor decay, Tensor? initial_state,"
    " Tensor!? final_state, Tensor! out, Tensor cu_seqlens, Tensor chunk_offsets, float scale, Tensor!? group_state,"
    " int groups, Tensor!? checkpoint_state, Tensor? checkpoint_offsets, Tensor? checkpoint_state_indices,"
    " Tensor!? state_cache, Tensor? state_indices, Tensor? has_initial_state) -> ()",
]
RECORDINGS = []

# Three sequences, of 70, 0 and 64 tokens.
TOKENS, SIZE = 134, 16
STARTS, OFFSETS = (integers(values, torch.int32) for values in ([0, 70, 70, 134], [64, 64, 64]))
EACH = integers([0, 1, 2], torch.int32)


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def gdn_arguments():
    q, k = normal(2, 1, TOKENS, 1, SIZE)
    g, beta = normal(2, 1, TOKENS, 2).sigmoid()
    arrays = {"q": q, "k": k, "v": normal(1, TOKENS, 2, SIZE), "g": -g / 50, "beta": beta}
    return arrays | {"initial_state": normal(3, 2, SIZE, SIZE).bfloat16(), "cu_seqlens": STARTS.long()}


def test_gdn_returns_new_states_and_keeps_no_checkpoint_at_a_sequences_end(ops):
    arguments, kept, storage = gdn_arguments(), 0 * normal(3, 2, SIZE, SIZE), 0 * normal(TOKENS * 2 * SIZE + 5)
    out, state = ops.chunk_gated_delta_rule(
        **arguments, output_final_state=True, use_qk_l2norm_in_kernel=True, core_attn_out=storage,
        checkpoint_state=kept, checkpoint_offsets=OFFSETS,
    )  # fmt: skip
    inputs, start = [arguments[name][0] for name in ("q", "k", "v", "g", "beta")], gdn_arguments()["initial_state"]
    assert arguments["initial_state"].equal(start)
    assert out.data_ptr() == storage.data_ptr()
    options = {"normalize": True, "query_starts": numpy_array(STARTS)}
    close([out[0], state], expected("chunked_delta_rule", *inputs, start.float(), EACH, **options))
    _, after_64 = expected("chunked_delta_rule", *(x[:64] for x in inputs), start[:1].float(), EACH[:1], normalize=True)
    close(kept, torch.cat([after_64, 0 * kept[1:]]))


def test_gdn_takes_a_batch_from_zeros():
    inputs = [x[0, :6].unflatten(0, (2, 3)) / 4 for x in list(gdn_arguments().values())[:5]]
    out, state = VllmOps(torch_kernels).chunk_gated_delta_rule(*inputs, scale=2.0)
    flat, zeros = (x.flatten(0, 1) for x in inputs), 0 * normal(2, 2, SIZE, SIZE)
    close(out.flatten(0, 1), expected("chunked_delta_rule", *flat, zeros, EACH[:2], scale=2.0)[0])
    assert state is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial_state": normal(2, 2, SIZE, SIZE)}, "initial_state must have shape"),
        ({"q": normal(2, 67, 1, SIZE), "v": normal(2, 67, 2, SIZE)}, "the batch size must be 1"),
        ({"checkpoint_offsets": OFFSETS}, "must be given together"),
        ({"core_attn_out": normal(5)}, "core_attn_out must have at least"),
    ],
)
def test_gdn_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        VllmOps(None).chunk_gated_delta_rule(**gdn_arguments() | changes)


def kda_pieces():
    shapes = [(1, TOKENS, 1, SIZE)] * 3 + [(3, 1, SIZE, 64), (1, TOKENS, 1, 64), (3, 1, SIZE)]
    return [normal(*shape) * torch.nan for shape in shapes]


def test_the_halves_of_kda_are_the_convolution_and_the_rule(ops):
    packed, (raw_g, raw_beta) = normal(TOKENS, 3 * SIZE), (normal(1, TOKENS, 1, SIZE), normal(1, TOKENS, 1))
    a_log, dt_bias, weight = normal(1) / 4, normal(SIZE) - 5, normal(3, 4, SIZE)
    history, cache = normal(6, 3, 3 * SIZE), normal(6, 1, SIZE, SIZE)
    slots, resumes, rows = integers([0, 1, 2], torch.int32), integers([1, 1, 0], torch.bool), EACH + 3
    batch = {"query_starts": numpy_array(STARTS), "has_state": numpy_array(resumes)}
    taps = weight.transpose(0, 1).flatten(1)
    convolved, new_history = causal_conv(*map(numpy_array, (packed, taps, history, slots)), **batch)
    gates = {"a_log": numpy_array(a_log), "gate_bias": numpy_array(dt_bias[None]), "lower_bound": -5.0}
    kept = {"checkpoint_offsets": numpy_array(OFFSETS), "checkpoint_slots": numpy_array(rows)}
    wanted = expected(
        "chunked_delta_rule", torch.from_numpy(convolved), None, None, raw_g[0], raw_beta[0], cache, slots,
        normalize=True, scale=0.5, **gates, **batch, **kept,
    )  # fmt: skip

    pieces, indices, out = kda_pieces(), integers([[0, 0], [0, 1], [2, 0]], torch.int32), normal(1, TOKENS, 1, SIZE)
    q, k, v = packed.view(1, TOKENS, 3, SIZE).split(1, 2)
    convolution = (weight, history.mT, slots, resumes)
    ops.fused_kda_prologue(q, k, v, raw_g, raw_beta, a_log, dt_bias, *pieces, STARTS, indices, *convolution, 0.5, -5.0)
    np.testing.assert_array_equal(numpy_array(history), new_history)
    start, final = cache[:3] * resumes[:, None, None, None], normal(3, 1, SIZE, SIZE)
    shared = (out, STARTS, integers([0, 2, 2, 3]), 0.5, None, 1)
    ops.fused_kda_chunk(*pieces, None, None, *shared, cache, OFFSETS, rows, cache, slots, resumes)
    close([out[0], cache], wanted)
    # The pair of states, of which an empty sequence's passes through.
    VllmOps(torch_kernels).fused_kda_chunk(*pieces, start, final, *shared, *[None] * 6)
    close([out[0], final], [wanted[0], wanted[1][:3]])


def test_a_bad_walk_leaves_the_final_state_alone(ops):
    final, short = normal(3, 1, SIZE, SIZE), normal(1, TOKENS - 1, 1, SIZE)
    rest = (STARTS, None, 0.5, None, 1, None, None, None)
    with pytest.raises(ValueError, match="out must have shape"):
        ops.fused_kda_chunk(*kda_pieces(), None, final, short, *rest, None, None, None)
    with pytest.raises(ValueError, match="state_cache must not be given with"):
        ops.fused_kda_chunk(*kda_pieces(), None, final, short, *rest, final, EACH, EACH)
    assert final.equal(normal(3, 1, SIZE, SIZE))
