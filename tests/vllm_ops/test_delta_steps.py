"""vLLM's names for the stepwise delta rule."""

import math

import pytest
import torch

from .harness import backend_calls, expect_refusal, expected, integers, normal, recorded_call, recordings

_STATES = (
    "float? scale=None, Tensor!? initial_state=None, bool inplace_final_state=True, Tensor? cu_seqlens=None,"
    " Tensor? ssm_state_indices=None, Tensor? num_accepted_tokens=None, bool use_qk_l2norm_in_kernel=False"
)
SCHEMAS = [
    "fused_gdn_gating(Tensor A_log, Tensor a, Tensor b, Tensor dt_bias, float beta=1., float threshold=20.)"
    " -> (Tensor, Tensor)",
    f"fused_recurrent_gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta=None, {_STATES})"
    " -> (Tensor, Tensor)",
    "fused_sigmoid_gating_delta_rule_update(Tensor A_log, Tensor a, Tensor b, Tensor dt_bias, Tensor q, Tensor k,"
    f" Tensor v, float beta=1., float threshold=20., {_STATES}, bool is_kda=False, float beta_scale=1.)"
    " -> (Tensor, Tensor)",
    "fused_recurrent_gated_delta_rule_packed_decode(Tensor mixed_qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias,"
    " float scale, Tensor! initial_state, Tensor! out, Tensor ssm_state_indices, bool use_qk_l2norm_in_kernel=False)"
    " -> (Tensor, Tensor)",
    "fused_gdn_decode_post_conv_mtp(Tensor mixed_qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias,"
    " Tensor state_indices, Tensor cu_seqlens, Tensor num_accepted_tokens, Tensor! state, Tensor output_gate,"
    " Tensor norm_weight, Tensor! out, float scale, float norm_eps=1e-5, str output_gate_activation='silu') -> ()",
    "fused_kda_decode(Tensor x, Tensor weight, Tensor? bias, Tensor! conv_state, Tensor raw_g, Tensor raw_beta,"
    " Tensor A_log, Tensor dt_bias, Tensor state_indices, Tensor! state, Tensor! out, float? lower_bound=None,"
    " Tensor? output_gate=None, Tensor? norm_weight=None, float norm_eps=1e-5) -> ()",
]
RECORDINGS = recordings("recurrent")


def int32(values):
    return integers(values, torch.int32)


def one_head(*rows):
    return integers(rows).float()[None, :, None]


def test_two_tokens_on_paper(ops):
    # Each token halves the state, and then makes it answer its key with its value.
    q, k, v = one_head([1, 1], [1, 1], [1, 1]), one_head([1, 0], [0, 1], [1, 0]), one_head([6], [5], [9])
    g, starts = torch.full_like(v[..., 0], -math.log(2)), int32([0, 2, 3])
    state = one_head([0, 0], [0, 0], [2, 8])[0, :, None]
    given = {"scale": 1.0, "initial_state": state, "cu_seqlens": starts, "ssm_state_indices": int32([[1, 2], [0, 0]])}
    given["num_accepted_tokens"] = int32([2, 1])

    out, each = ops.fused_recurrent_gated_delta_rule(q, k, v, g, inplace_final_state=False, **given)
    torch.testing.assert_close(out, one_head([10], [8], [0]))
    torch.testing.assert_close(each, one_head([6, 4], [3, 5], [0, 0])[0, :, None])
    assert state.flatten().tolist() == [0, 0, 0, 0, 2, 8]

    again, updated = ops.fused_recurrent_gated_delta_rule(q, k, v, g, **given)
    assert updated is state
    torch.testing.assert_close((again, state), (out, each.roll(1, 0)))


def test_without_indices_a_sequence_starts_from_its_own_row(ops):
    (q, k, v), g, state = normal(3, 2, 2, 1, 4), -normal(2, 2, 1).abs(), normal(2, 1, 4, 4)
    out, each = ops.fused_recurrent_gated_delta_rule(q, k, v, g, -g, None, state, False)
    want, final = expected("delta_step", *(x.flatten(0, 1) for x in (q, k, v, g, -g)), state, int32([0, 1]))
    torch.testing.assert_close((out.flatten(0, 1), each[1::2]), (want, final))
    with pytest.raises(ValueError, match="ssm_state_indices too if it is updated in place"):
        ops.fused_recurrent_gated_delta_rule(q, k, v, g, initial_state=state)
    with pytest.raises(ValueError, match="with cu_seqlens, the batch must be 1"):
        ops.fused_recurrent_gated_delta_rule(q, k, v, g, initial_state=state, cu_seqlens=int32([0, 4]))


@pytest.mark.parametrize(("sharpness", "is_kda"), [(1.0, True), (0.5, False)])
def test_raw_gates_are_activated_as_by_the_gating_op(ops, sharpness, is_kda):
    (q, k, v), b, a_log, state = normal(3, 1, 2, 2, 4), normal(2, 2), normal(2), normal(3, 2, 4, 4)
    a, bias = (normal(2, 2, 4), normal(2, 4)) if is_kda else (normal(2, 2) + 1, -normal(2))
    g = -a_log.exp().view(2, *[1] * is_kda) * torch.nn.functional.softplus(a + bias, sharpness)
    if not is_kda:
        torch.testing.assert_close(ops.fused_gdn_gating(a_log, a, b, bias, sharpness), (g[None], b.sigmoid()[None]))
    want = expected("delta_step", q[0], k[0], v[0], g, 2 * b.sigmoid(), state, int32([2, -1]), normalize=True)
    out, _ = ops.fused_sigmoid_gating_delta_rule_update(
        *(a_log, a.flatten(1), b, bias.flatten(), q, k, v, sharpness, 20.0, None, state, True),
        *(int32([0, 1, 2]), int32([2, 0]), None, True, is_kda, 2.0),
    )
    torch.testing.assert_close([out[0], state], want)


def test_a_packed_decode(ops):
    qkv, (a, b), (a_log, bias), state = normal(2, 16), normal(2, 2, 2), normal(2, 2), normal(2, 2, 4, 4)
    g, out = -a_log.exp() * torch.nn.functional.softplus(a + bias), normal(2, 1, 2, 4)
    want = expected("delta_step", qkv, None, None, g, b.sigmoid(), state, int32([-1, 1]), scale=0.3)
    ops.fused_recurrent_gated_delta_rule_packed_decode(qkv, a, b, a_log, bias, 0.3, state, out, int32([0, 1]))
    torch.testing.assert_close([out[:, 0], state], want)


@pytest.mark.parametrize("recording", ["fused_kda_decode.bounded_gate", "fused_gdn_decode_post_conv_mtp.single_token"])
def test_a_fused_decode_is_one_op_on_the_callers_own_memory_and_slot_0_is_null(recording):
    op, arguments = recorded_call(recording)
    arguments["state_indices"].zero_()
    state = arguments["state"].clone()
    [(_, positional, named)] = backend_calls(op, arguments)

    def storages(values):
        return {each.untyped_storage().data_ptr() for each in values if isinstance(each, torch.Tensor)}

    assert storages([*positional, *named.values()]) == storages(arguments.values())
    assert not arguments["out"].any()
    torch.testing.assert_close(arguments["state"], state, atol=0, rtol=0, equal_nan=True)


def test_refusals(ops):
    expect_refusal(ops, "fused_kda_decode.bounded_gate", {"norm_weight": None}, "must be given together")
    expect_refusal(ops, "fused_kda_decode.bounded_gate", {"norm_eps": -1.0}, "norm_eps must be finite and at least 0")
    changes = {"output_gate_activation": "gelu"}
    expect_refusal(ops, "fused_gdn_decode_post_conv_mtp.speculative", changes, "must be one of silu, sigmoid")
