"""vLLM's activations, beyond their recordings. torch's own functions judge them."""

import math

import pytest
import torch
from torch.nn.functional import gelu, relu, silu

from .harness import expect_refusal, integers, normal, recordings

SCHEMAS = [
    "silu_and_mul(Tensor! result, Tensor input) -> ()",
    "mul_and_silu(Tensor! out, Tensor input) -> ()",
    "gelu_and_mul(Tensor! out, Tensor input) -> ()",
    "gelu_tanh_and_mul(Tensor! out, Tensor input) -> ()",
    "fatrelu_and_mul(Tensor! out, Tensor input, float threshold) -> ()",
    "silu_and_mul_with_clamp(Tensor! result, Tensor input, float limit, float alpha=1.0, float beta=0.0) -> ()",
    "swigluoai_and_mul(Tensor! out, Tensor input, float alpha=1.702, float limit=7.0) -> ()",
    "situ_and_mul(Tensor! out, Tensor input, float beta=1.0, float linear_beta=-1.0) -> ()",
    "gelu_new(Tensor! out, Tensor input) -> ()",
    "gelu_fast(Tensor! out, Tensor input) -> ()",
    "gelu_quick(Tensor! out, Tensor input) -> ()",
    "relu_squared(Tensor! out, Tensor input) -> ()",
    "masked_situ_and_mul(Tensor! out, Tensor input, Tensor expert_num_tokens, float beta=1.0, float linear_beta=-1.0)"
    " -> ()",
    "masked_moe_activation(Tensor! out, Tensor input, Tensor valid_token_counts, str activation, float clamp_limit=0.0,"
    " float alpha=1.0, float beta=0.0, float situ_beta=1.0, float situ_linear_beta=-1.0) -> ()",
]
RECORDINGS = recordings("elementwise", r"\w*(elu|silu|situ|swiglu|activation)")

CLAMP_LIMIT, ALPHA, BETA, SITU_BETA, SITU_LINEAR_BETA = OPTIONS = (1.5, 1.3, 0.25, 2.0, 3.0)


def halves(function):
    return lambda x: function(*x.chunk(2, -1))


def clamped(gate, up, beta=BETA):
    gate = gate.clamp(max=CLAMP_LIMIT)
    return gate * torch.sigmoid(ALPHA * gate) * (up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + beta)


def situ(gate, up):
    return SITU_BETA * (gate / SITU_BETA).tanh() * gate.sigmoid() * SITU_LINEAR_BETA * (up / SITU_LINEAR_BETA).tanh()


MASKED = {
    "silu": halves(lambda gate, up: silu(gate) * up),
    "gelu": halves(lambda gate, up: gelu(gate) * up),
    "gelu_tanh": halves(lambda gate, up: gelu(gate, approximate="tanh") * up),
    "situ": halves(situ),
    "silu_with_clamp": halves(clamped),
    "swigluoai_uninterleave": halves(clamped),
    "swigluoai": lambda x: clamped(x[..., 0::2], x[..., 1::2], beta=1),
    "swiglustep": halves(lambda gate, up: silu(gate).clamp(max=CLAMP_LIMIT) * up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)),
    "silu_no_mul": silu,
    "gelu_no_mul": gelu,
    "gelu_tanh_no_mul": lambda x: gelu(x, approximate="tanh"),
    "relu2_no_mul": lambda x: relu(x) ** 2,
}


@pytest.mark.parametrize("activation", MASKED)
def test_a_masked_activation_takes_only_its_own_options(ops, activation):
    x = 2 * normal(5, 24)
    want = MASKED[activation](x)
    out = torch.full_like(want, -7)
    ops.masked_moe_activation(out, x, integers([3], torch.int32), activation, *OPTIONS)
    want[3:] = -7
    torch.testing.assert_close(out, want)


def test_masked_situ_and_mul_clamps_its_counts(ops):
    x, out = normal(3, 4, 24), normal(3, 4, 12)
    want = MASKED["situ"](x)
    want[0], want[2, 1:] = out[0], out[2, 1:]
    ops.masked_situ_and_mul(out, x, integers([-2, 9, 1], torch.int32), SITU_BETA, SITU_LINEAR_BETA)
    torch.testing.assert_close(out, want)


@pytest.mark.parametrize(("name", "function"), [("silu_and_mul", "silu"), ("relu_squared", "relu2_no_mul")])
def test_an_activation_takes_any_number_of_axes(ops, name, function):
    x = normal(2, 3, 1, 2, 24)
    want = MASKED[function](x)
    out = normal(3, 2, *want.shape[2:]).transpose(0, 1)
    getattr(ops, name)(out, x)
    torch.testing.assert_close(out, want)


def test_a_limit_of_zero_clamps_and_an_infinite_one_does_not(ops):
    x, out = normal(2, 24), normal(2, 12)
    ops.silu_and_mul_with_clamp(out, x, math.inf)
    torch.testing.assert_close(out, MASKED["silu"](x))
    ops.silu_and_mul_with_clamp(out, x, 0.0, beta=1.0)
    torch.testing.assert_close(out, silu(x[:, :12].clamp(max=0)))


@pytest.mark.parametrize(
    ("recording", "changes", "message"),
    [
        ("masked_moe_activation.silu", {"activation": "relu2"}, "activation must be one of"),
        ("masked_moe_activation.silu", {"activation": "silu_no_mul"}, "out must have shape"),
        ("masked_moe_activation.silu", {"valid_token_counts": torch.zeros(99, dtype=torch.int32)}, "counts must have"),
        ("situ_and_mul.float32", {"beta": 0.0}, "must be positive"),
    ],
)
def test_a_bad_call_writes_nothing(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)


def test_a_single_count_may_have_no_axis(ops):
    x, out = normal(3, 8), normal(3, 8)
    wanted = torch.cat([x[:2].relu().square(), out[2:]])
    ops.masked_moe_activation(out, x, torch.tensor(2, dtype=torch.int32, device=x.device), "relu2_no_mul")
    torch.testing.assert_close(out, wanted)
