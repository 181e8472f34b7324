"""The stepwise delta rule, its convolution and its norm: against transformers, split up, and over long sequences."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from cases.compare import rounded_once, same_bits
from cases.convolution import conv
from cases.data import BF16, F32, normal
from gemel import torch_kernels
from gemel.interop import reference

from .harness import BACKENDS, call, converted, numpy_array, run, torch_tensor

each_backend = pytest.mark.parametrize("backend", BACKENDS)
TOKENS, HEADS, KEY_SIZE, VALUE_SIZE = 36, 2, 8, 4
CHANNELS = HEADS * (2 * KEY_SIZE + VALUE_SIZE)


def ints(*values):
    return np.array(values, np.int32)


def layer(by_key):
    """One sequence's inputs, then the weights and states."""
    rng, gate = np.random.default_rng(0), (HEADS, KEY_SIZE)[: 1 + by_key]
    shapes = {"q": (CHANNELS,), "gate": gate, "beta": (HEADS,), "norm_gate": (HEADS, VALUE_SIZE)}
    rows = {name: normal(rng, (TOKENS, *shape), F32) for name, shape in shapes.items()}
    shapes = {"a_log": HEADS, "gate_bias": gate, "conv_weight": (4, CHANNELS), "conv_bias": CHANNELS}
    shapes |= {"norm_weight": VALUE_SIZE, "state": (3, HEADS, VALUE_SIZE, KEY_SIZE), "conv_state": (3, 5, CHANNELS)}
    fixed = {name: normal(rng, shape, F32) for name, shape in shapes.items()}
    fixed["a_log"] -= 3
    return rows, fixed | {"k": None, "v": None, "normalize": True, "norm_activation": "sigmoid" if by_key else "silu"}


def in_transformers(rows, fixed, by_key):
    """The layer's result and its last state, from slot 0."""
    given = {name: torch.tensor(array) for name, array in (rows | fixed).items() if isinstance(array, np.ndarray)}
    x = torch.cat([given["conv_state"][0, :3], given["q"]]).T[None]
    x = mamba.causal_conv1d_fn(x, given["conv_weight"].T, given["conv_bias"], activation="silu")[..., 3:].mT
    q, k, v = (each.unflatten(2, (HEADS, -1)) for each in x.split(HEADS * KEY_SIZE, 2))
    rate = given["a_log"].exp().view(HEADS, *[1] * by_key)
    gate = -rate * torch.nn.functional.softplus(given["gate"] + given["gate_bias"])
    recur = kimi.recurrent_kimi_delta_attention if by_key else qwen.torch_recurrent_gated_delta_rule
    options = {"initial_state": given["state"][:1].mT, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, state = recur(q, k, v, gate[None], given["beta"].sigmoid()[None], **options)
    norm = (kimi.KimiLinearRMSNormGated if by_key else qwen.Qwen3NextRMSNormGated)(VALUE_SIZE, eps=1e-6)
    norm.weight.data = given["norm_weight"]
    return norm(out[0], given["norm_gate"]).detach().numpy(), state[0].mT.numpy()


@each_backend
@pytest.mark.parametrize("by_key", [False, True], ids=["gated_delta_rule", "kimi_delta_attention"])
def test_a_speculating_layer_keeps_what_transformers_computes(backend, by_key):
    rows, fixed = layer(by_key)
    rows = {name: array[:9] for name, array in rows.items()}
    want, want_state = in_transformers(rows, fixed, by_key)
    first, accepted = 0, 1
    for kept in (2, 3, 1, 3):
        # The drafts that will be rejected are garbage.
        drafts = {name: np.concatenate([x[first : first + kept], 50 * x[: 3 - kept]]) for name, x in rows.items()}
        step = drafts | fixed | {"slots": ints([0, 2, 1]), "accepted": ints(accepted)}
        out, fixed["state"], fixed["conv_state"] = run(backend, "delta_step", step)
        assert_allclose(out[:kept], want[first : first + kept], atol=2e-5)
        first, accepted = first + kept, kept
    assert_allclose(fixed["state"][1], want_state, atol=1e-5)


@each_backend
@pytest.mark.parametrize("lengths", [[TOKENS], [1, 0, 33, 2]], ids=str)
def test_the_separate_ops_agree_with_transformers_in_any_split(backend, lengths):
    rows, fixed = layer(by_key=False)
    want, want_state = in_transformers(rows, fixed, by_key=False)
    gates = {name: (rows | fixed)[name] for name in ("gate", "beta", "a_log", "gate_bias")}
    gate, beta = run(backend, "delta_gates", gates)
    state, history, results = fixed["state"], fixed["conv_state"], []
    for first, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        x, own_gate, own_beta = (np.roll(each, -first, 0) for each in (rows["q"], gate, beta))
        batch = {"slots": ints(0), "query_starts": ints(0, length)}
        weights = {"weight": fixed["conv_weight"], "bias": fixed["conv_bias"]}
        x, history = run(backend, "causal_conv", {"x": x, "state": history} | weights | batch)
        step = {"q": x, "k": None, "v": None, "gate": own_gate, "beta": own_beta, "state": state, "normalize": True}
        out, state, _ = run(backend, "delta_step", step | batch)
        results.append(out[:length])
    norm = {"x": np.concatenate(results), "gate": rows["norm_gate"], "weight": fixed["norm_weight"]}
    assert_allclose(*run(backend, "gated_rms_norm", norm), want, atol=2e-5)
    assert_allclose(state[0], want_state, atol=1e-5)
    same_bits(history[0, :3], rows["q"][-3:])


@each_backend
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_both_gates_by_key_are_glm_5s(backend, lower_bound):
    rows, fixed = layer(by_key=True)
    sizes = {"linear_head_dim": KEY_SIZE, "linear_num_heads": HEADS, "hidden_size": 1}
    module = Glm5NextTextForgetGate(SimpleNamespace(**sizes, linear_lower_bound=lower_bound))
    module.f_a_proj = module.f_b_proj = torch.nn.Identity()
    module.A_log.data, module.dt_bias.data = torch.tensor(fixed["a_log"]), torch.tensor(fixed["gate_bias"])
    gates = {name: fixed[name] for name in ("a_log", "gate_bias")} | {"gate": 20 * rows["gate"], "beta": rows["beta"]}
    want = module(torch.tensor(gates["gate"]).flatten(1)[None])[0].detach()
    assert_allclose(run(backend, "delta_gates", gates | {"lower_bound": lower_bound})[0], want, rtol=1e-5, atol=1e-6)


@each_backend
def test_a_convolutions_update_is_transformers(backend):
    rng = np.random.default_rng(0)
    x, history, weight = (normal(rng, shape, F32) for shape in ((2, 1, 8), (2, 3, 8), (4, 8)))
    want_history = torch.tensor(history).mT
    want = mamba.causal_conv1d_update(torch.tensor(x).mT, want_history, torch.tensor(weight).T, activation="silu")
    out, history = run(backend, "causal_conv", {"x": x[:, 0], "weight": weight, "state": history, "slots": ints(0, 1)})
    assert_allclose(out, want[..., 0], atol=1e-6)
    same_bits(history, want_history.mT.numpy())


def test_the_norm_with_its_gate_first_is_mamba_2s():
    x, gate = normal(np.random.default_rng(0), (2, 3, 16), F32)
    want = mamba2.MambaRMSNormGated(16)(torch.tensor(x), torch.tensor(gate)).detach()
    assert_allclose(reference.gated_rms_norm(x, gate, np.ones(16, F32), gate_first=True), want, atol=1e-6)


def test_triton_convolves_a_long_sequence_in_place():
    arguments = conv([70], 8, BF16).build(0)
    tensors = converted(arguments, torch_tensor)
    out, _ = torch_kernels.causal_conv(**tensors, out=tensors["x"])
    rounded_once(numpy_array(out), reference.causal_conv(**arguments)[0])


@each_backend
@pytest.mark.parametrize(("tokens", "size"), [(48, 8), pytest.param(2**15, 128, marks=pytest.mark.gpu)])
def test_strong_decay_no_decay_and_near_equal_keys_stay_accurate(backend, tokens, size):
    """Each is a head."""
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, (3, tokens, 3, size), F32)
    k[:, 2] = k[0, 2] + k[:, 2] / 100
    gate = np.broadcast_to(np.array([-80, 0, 0], F32), (tokens, 3)).copy()
    arguments = {"q": q, "k": k, "v": v, "gate": gate, "beta": np.full_like(gate, 0.95), "normalize": True}
    arguments |= {"state": normal(rng, (1, 3, size, size), F32), "slots": ints(0)}
    results, wanted = run(backend, "delta_step", arguments), call(reference, "delta_step", arguments)
    for got, want in zip(results[:2], wanted, strict=False):
        for head in range(3):
            assert_allclose(got[:, head], want[:, head], atol=1e-4 * np.abs(want[:, head]).max(), equal_nan=False)
