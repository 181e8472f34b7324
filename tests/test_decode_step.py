"""The decode-step benchmark at a tiny shape, with the reference in place of vLLM's kernels. No time is judged."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from ops.harness import numpy_array, torch_tensor

from benchmarks import decode_step, peer
from benchmarks.families import attention, moe, norm, rope
from gemel.interop import reference

pytestmark = pytest.mark.no_gpu

TINY = {
    "vocab_size": 4096,
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY |= {"full_attention_interval": 2, "shared_expert_intermediate_size": 32}
DENSE, FP8, INT4, MOE, HYBRID = (model._replace(config=model.config | TINY) for model in decode_step.MODELS)


def run(op, *tensors, into=(), **options):
    """A reference op on tensors. Its results overwrite `into`, as they do in vLLM."""
    options = {name: numpy_array(value) if torch.is_tensor(value) else value for name, value in options.items()}
    results = jax.tree.map(torch_tensor, getattr(reference, op)(*map(numpy_array, tensors), **options))
    return [tensor.copy_(result) for tensor, result in zip(into, results, strict=False)] if into else results


def rope_and_cache(qkv, keys, values, positions, slots, table, q_weight, k_weight):
    arguments = (qkv, keys, values, positions.int(), slots.int(), table)
    q = qkv[:, : -2 * keys.shape[2]]
    return run("rope_and_cache", *arguments, into=(q, keys, values), q_weight=q_weight, k_weight=k_weight)


def silu_and_mul(out, x):
    out.copy_(run("gated_activation", x))


def topk_softmax(weights, ids, sources, logits, renormalize, bias, is_padding):
    run("route", logits, into=(weights, ids), top_k=ids.shape[1], renormalize=renormalize)


def causal_conv1d_update(x, history, taps, bias, activation, conv_state_indices):
    return run("causal_conv", x, taps.T, history.mT, conv_state_indices, into=(x, history.mT))[0]


def gdn_decode(qkv, gate, beta, a_log, gate_bias, slots, starts, accepted, state, norm_gate, weight, out, scale, eps):
    gates = {"a_log": a_log, "gate_bias": gate_bias, "norm_gate": norm_gate, "norm_weight": weight, "norm_eps": eps}
    options = {"query_starts": starts, "accepted": accepted, "scale": scale, "normalize": True, **gates}
    run("delta_step", qkv, into=(out, state), k=None, v=None, gate=gate, beta=beta, state=state, slots=slots, **options)


@pytest.fixture(autouse=True)
def rehearsal(monkeypatch):
    calls = {
        (norm, "vllm_rms_norm"): functools.partial(run, "rms_norm"),
        (norm, "vllm_add_rms_norm"): lambda *tensors: run("add_rms_norm", *tensors, into=tensors[:2]),
        (rope, "vllm_rope_and_cache"): rope_and_cache,
        (attention, "vllm_paged_attention"): functools.partial(run, "paged_attention"),
        (moe, "vllm_layer"): functools.partial(run, "fused_experts"),
    }
    for (family, name), call in calls.items():
        monkeypatch.setattr(family, name, functools.partial(functools.partial, call))
    monkeypatch.setattr(torch.ops._moe_C, "topk_softmax", topk_softmax, raising=False)
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", silu_and_mul, raising=False)
    monkeypatch.setattr(torch.ops._C, "fused_gdn_decode_post_conv_mtp", gdn_decode, raising=False)
    monkeypatch.setattr(peer, "module", lambda name: SimpleNamespace(causal_conv1d_update=causal_conv1d_update))
    monkeypatch.setattr(peer, "load", lambda folder: None)
    stand_ins = {
        "BATCHES": (1, 16),
        "CONTEXT": 24,
        "PROMPT": 16,
        "REPLY": 16,
        "MODELS": [DENSE, FP8, INT4, MOE, HYBRID],
        "BACKENDS": {"pallas": "jax"},
        "_peak_bytes": lambda backend: 1,
        "_time_replays": lambda step: 1.0,
        "in_new_process": lambda function, *arguments: function(*arguments),
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(decode_step, name, value)


@pytest.mark.parametrize("model", [DENSE, MOE, HYBRID], ids=lambda model: model.name)
def test_a_chosen_row_is_raced_alone(model):
    name = model.row_name(16)
    [row] = decode_step.race_steps(lambda text: text == f"model: {name}", peer_folder="peer")
    assert (row["name"], row["group"], list(row["us"])) == (name, model.group, ["pallas", "vllm"])


@pytest.mark.parametrize("model", [FP8, INT4], ids=lambda model: model.quantization)
def test_a_quantized_row_is_checked_and_set_against_bfloat16_of_the_same_run(monkeypatch, model):
    measure = decode_step.measure
    plain = [decode_step.Measurement(us=1e9, peer_us=1.0, memory_ratio=1.0, bytes=0)]
    monkeypatch.setattr(decode_step, "measure", lambda each, *rest: measure(each, *rest) if each is model else plain)
    baseline, row = decode_step.race_steps(lambda text: model.quantization in text, peer_folder="peer")
    assert (baseline["name"], row["name"], list(row["us"])) == (DENSE.row_name(1), model.row_name(1), ["pallas"])
    assert row["speedup"] == {"pallas": round(1e9 / row["us"]["pallas"], 3)}


def test_each_check_can_fail():
    llm = decode_step.load(MOE, "jax", [1])
    with pytest.raises(AssertionError, match="came after the warm-up"), decode_step.forbid_compiling():
        done = decode_step.generate(llm, 1)
    assert [bucket.tokens for bucket in llm.engine.runner.programs] == [16 * 32, 1]
    params, caches = decode_step.in_torch((llm.engine.runner.params, llm.engine.runner.caches))

    def check(params, tolerance=MOE.tolerance):
        decode_step.check_against_peer(params, caches, done, tolerance)

    check(params)
    misrouted = [layer._replace(mlp=layer.mlp._replace(router=layer.mlp.router.roll(1, 0))) for layer in params.layers]
    with pytest.raises(AssertionError, match="logprobs differ"):
        check(params._replace(layers=misrouted))
    with pytest.raises(AssertionError, match="would pass"):
        check(params, tolerance=np.inf)

    tied = [layer._replace(mlp=layer.mlp._replace(router=0 * layer.mlp.router)) for layer in params.layers]
    with pytest.raises(AssertionError, match=r"hit 2\.0 experts a layer"):
        decode_step.comparable_step(params._replace(layers=tied), caches, done._replace(texts=16 * done.texts))

    # One token reads 2 experts in each of 3 layers, and many read all 4. Each reads 24 keys and values.
    expert, pages = 3 * 64 * 128 * 2, 3 * 24 * 2 * 64 * 2
    one, many = (decode_step.step_bytes(params, caches, batch) for batch in (1, 101))
    assert many - one == 3 * 2 * expert + 100 * pages
