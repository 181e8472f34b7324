"""vLLM's names for the convolution before a recurrence and the gated norm after it. Their kernels were not recorded."""

import pytest
import torch

from .harness import expected, integers, normal

SCHEMAS = [
    "causal_conv1d_fn(Tensor x, Tensor weight, Tensor? bias, Tensor! conv_states, Tensor query_start_loc,"
    " Tensor? cache_indices=None, Tensor? has_initial_state=None, str? activation='silu', int pad_slot_id=-1,"
    " int null_block_id=0, Any? metadata=None, bool validate_data=False) -> Tensor",
    "causal_conv1d_update(Tensor! x, Tensor! conv_state, Tensor weight, Tensor? bias=None, str? activation=None,"
    " Tensor? conv_state_indices=None, Tensor? num_accepted_tokens=None, Tensor? query_start_loc=None,"
    " int max_query_len=-1, int null_block_id=0, bool validate_data=False, Tensor!? out=None) -> Tensor",
    "rmsnorm_fn(Tensor x, Tensor weight, Tensor? bias, Tensor? z=None, float eps=1e-6, int? group_size=None,"
    " bool norm_before_gate=True, str activation='swish') -> Tensor",
]
RECORDINGS = []


def floats(values):
    return integers(values).float()


def int32(values):
    return integers(values, torch.int32)


# One channel, whose result spells its last three inputs.
DIGITS = [[100, 10, 1]]


def test_a_prefill_on_paper(ops):
    x, states = floats([[1, 2, 3, 4, 5, 6]]), floats([[[9, 9]], [[7, 8]], [[9, 9]]])
    starts, resumes = int32([0, 3, 4, 6]), integers([0, 1, 1], torch.bool)
    out = ops.causal_conv1d_fn(x, floats(DIGITS), None, states, starts, int32([2, 1, 0]), resumes, None)
    assert out.tolist() == [[1, 12, 123, 784, 0, 0]]
    assert states.tolist() == [[[9, 9]], [[8, 4]], [[2, 3]]]


def test_an_update_overwrites_x_but_for_null_rows(ops):
    x, states = floats([[[1, 2]], [[3, 4]]]), floats([[[9, 9]], [[7, 8]]])
    assert ops.causal_conv1d_update(x, states, floats(DIGITS), None, None, int32([0, 1])) is x
    assert (x.tolist(), states.tolist()) == ([[[1, 2]], [[783, 834]]], [[[9, 9]], [[3, 4]]])
    # Without indices, slot 0 is an ordinary one.
    x, out = floats([[1], [5]]), floats([[0], [0]])
    ops.causal_conv1d_update(x, states, floats(DIGITS), floats([1000]), "swish", out=out)
    assert (x.tolist(), out.tolist()) == ([[1], [5]], [[1991], [1345]])


def test_speculation_on_paper(ops):
    x, states = floats([[5], [6], [7], [8]]), floats([[[9, 9, 9, 9]], [[1, 2, 3, 4]]])
    ops.causal_conv1d_update(x, states, floats(DIGITS), None, False, int32([1, 0]), int32([2, 1]), int32([0, 2, 3]), 2)
    assert (x.tolist(), states.tolist()) == ([[235], [356], [7], [8]], [[[9, 9, 9, 9]], [[3, 5, 6, 4]]])
    with pytest.raises(ValueError, match=r"state must have shape \[slots, 1, columns\]"):
        ops.causal_conv1d_update(x, states.mT, floats(DIGITS))


@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_the_gated_norm(ops, norm_before_gate):
    x, z, weight = *normal(2, 3, 8), normal(8)
    [want] = expected("gated_rms_norm", x, z, weight, eps=0.5, group_size=4, gate_first=not norm_before_gate)
    torch.testing.assert_close(ops.rmsnorm_fn(x, weight, None, z, 0.5, 4, norm_before_gate), want)
