"""Mamba, Mamba-2, Qwen3-Next and Kimi-Linear against transformers: their options, their states, and their spellings."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    Oracle,
    assert_refused,
    edit_json,
    edit_tensors,
    greedy,
    in_block_fp8,
    logits_of_every_token,
    random_prompts,
    reference_llm,
    save_model,
)

from gemel.models import LLM
from gemel.models.engine.calibration import measure_peaks
from gemel.models.layers.caches import States
from gemel.models.layers.quantized import Formats

MAMBA = {"hidden_size": 48, "intermediate_size": 96, "state_size": 8}
MAMBA2 = {"hidden_size": 48, "num_heads": 6, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 8}
EXPERTS = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
NEXT = EXPERTS | LAYERS | {"num_experts": 4, "shared_expert_intermediate_size": 48, "head_dim": 32}
NEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 16}
KIMI = EXPERTS | LAYERS | {"num_local_experts": 4, "num_key_value_heads": 4, "pad_token_id": 0}
KIMI |= {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
KIMI |= {"linear_num_heads": 3, "linear_head_dim": 16}
MODELS = {
    "mamba": ("mamba", MAMBA),
    "mamba2": ("mamba2", MAMBA2),
    "qwen3_next": ("qwen3_next", NEXT),
    "kimi_linear": ("kimi_linear", KIMI),
    "mamba_biases": ("mamba", MAMBA | {"use_bias": True, "use_conv_bias": False, "conv_kernel": 2}),
    "mamba_untied": ("mamba", MAMBA | {"tie_word_embeddings": False, "time_step_rank": 5, "layer_norm_epsilon": 1e-2}),
    "mamba2_limits": ("mamba2", MAMBA2 | {"time_step_limit": [0.03, 0.06], "use_bias": True}),
    "next_biases": ("qwen3_next", NEXT | {"attention_bias": True, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "next_stacked": ("qwen3_next", NEXT | {"as_published": False, "linear_conv_kernel_dim": 3}),
    "kimi_stacked": ("kimi_linear", KIMI | {"as_published": False}),
    "kimi_q_latent": ("kimi_linear", KIMI | {"q_lora_rank": 48, "mlp_layer_types": ["sparse", "dense"]}),
}
TYPES = ["mamba", "mamba2", "qwen3_next", "kimi_linear"]
PROMPTS = random_prompts(21, 1, 9)

each_type = pytest.mark.parametrize("name", TYPES)


def with_long_memory(folder):
    """Random gates forget within a few tokens, which would hide a state that is lost between steps."""
    tensors = load_file(folder / "model.safetensors")
    biases = [name for name in tensors if name.endswith(("dt_bias", "dt_proj.bias"))]
    edit_tensors(folder, {name: tensors[name] - 3 for name in biases})
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, options = MODELS[name]
        folder = save_model(tmp_path_factory.mktemp(name), model_type, **json.loads(json.dumps(options)))
        return with_long_memory(folder)

    return save


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / "model")


def logits_of(model):
    oracle = Oracle(model)
    return torch.cat([oracle.logits(prompt) for prompt in PROMPTS]).numpy()


def expect_logits(folder, expected):
    np.testing.assert_allclose(logits_of_every_token(reference_llm(folder), PROMPTS), expected, atol=1e-4, rtol=0)


def logprobs_of(completions):
    return np.concatenate([done.logprobs for done in completions])


@pytest.mark.parametrize("backend", ["jax", "torch"])
@each_type
def test_unequal_prompts_in_chunks_and_then_decoding_match_transformers(checkpoint, name, backend):
    """The third prompt inherits a slot."""
    llm = LLM(checkpoint(name), backend=backend, dtype="float32", max_num_seqs=2, max_num_batched_tokens=12)
    prompts, addresses = random_prompts(2, 15, 3), llm.engine.runner.cache_addresses()
    Oracle(checkpoint(name)).assert_greedy(prompts, llm.generate(prompts, greedy(3)))
    assert llm.engine.runner.cache_addresses() == addresses


@pytest.mark.parametrize("name", MODELS)
def test_every_option_matches_transformers(checkpoint, name):
    expect_logits(checkpoint(name), logits_of(checkpoint(name)))
    Oracle(checkpoint(name)).assert_greedy(PROMPTS, reference_llm(checkpoint(name)).generate(PROMPTS, greedy(4)))


@each_type
@pytest.mark.parametrize(("budget", "sequences"), [(1, 1), (5, 2), (16, 3)])
def test_any_split_into_steps_gives_the_same(checkpoint, name, budget, sequences):
    whole = reference_llm(checkpoint(name)).generate(PROMPTS, greedy(4))
    llm = reference_llm(checkpoint(name), max_num_batched_tokens=budget, max_num_seqs=sequences)
    split = llm.generate(PROMPTS, greedy(4))
    assert [done.token_ids for done in split] == [done.token_ids for done in whole]
    np.testing.assert_allclose(logprobs_of(split), logprobs_of(whole), atol=1e-5, rtol=0)


@each_type
def test_a_lost_state_would_show(checkpoint, name):
    llm = reference_llm(checkpoint(name), max_num_batched_tokens=5)
    kept, runner = logprobs_of(llm.generate(PROMPTS, greedy(4))), llm.engine.runner

    def launch(bucket, packed, launch=runner.launch):
        runner.caches[0] = runner.caches[0]._replace(state=np.zeros_like(runner.caches[0].state))
        return launch(bucket, packed)

    runner.launch = launch
    assert np.abs(logprobs_of(llm.generate(PROMPTS, greedy(4))) - kept).max() > 1e-3


def test_mamba2_norms_each_group_as_it_was_trained(tmp_path):
    """transformers norms the whole width."""
    folder = with_long_memory(save_model(tmp_path, "mamba2", **MAMBA2 | {"n_groups": 2}))
    model = Oracle(folder).model

    def by_groups(norm, x, gate):
        groups = (x * torch.nn.functional.silu(gate)).unflatten(-1, (2, -1))
        return torch.nn.functional.rms_norm(groups, groups.shape[-1:], eps=1e-5).flatten(-2) * norm.weight

    for layer in model.backbone.layers:
        layer.mixer.norm.forward = functools.partial(by_groups, layer.mixer.norm)
    expect_logits(folder, logits_of(model))


def test_mamba2_takes_infinity_as_python_writes_it(copy):
    expected = logits_of(folder := copy("mamba2"))
    edit_json(folder / "config.json", time_step_limit=[0.0, float("inf")])
    expect_logits(folder, expected)


def test_qwen3_next_as_published_counts_its_full_layers(copy):
    expected = logits_of(folder := copy("qwen3_next"))
    published = {"full_attention_interval": 2, "rope_theta": 10000, "rope_scaling": None}
    edit_json(folder / "config.json", ["layer_types", "rope_parameters", "partial_rotary_factor"], **published)
    edit_tensors(folder, {"mtp.fc.weight": torch.ones(4, 4)})
    expect_logits(folder, expected)


def test_kimi_linear_as_published_lists_its_layers_from_one(copy):
    expected = logits_of(folder := copy("kimi_linear"))
    linear = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 3, "head_dim": 16, "short_conv_kernel_size": 4}
    unpublished = ["layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]
    published = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "head_dim": 72, "rope_theta": 10000.0}
    edit_json(folder / "config.json", unpublished, linear_attn_config=linear, first_k_dense_replace=1, **published)
    dense = {n: t for n, t in load_file(folder / "model.safetensors").items() if "layers.0.block_sparse_moe" in n}
    assert len(dense) == 3
    edit_tensors(folder, dict.fromkeys(dense) | {n.replace("block_sparse_moe", "mlp"): t for n, t in dense.items()})
    expect_logits(folder, expected)


@pytest.mark.parametrize(("block", "weight_format"), [(16, "fp8:16x16"), (32, "fp8:32")])
def test_regrouped_rows_stay_in_block_fp8(tmp_path, monkeypatch, block, weight_format):
    """Blocks of 32 rows straddle heads of 16, so their scales become one for each row."""
    sizes = {"linear_key_head_dim": 16, "shared_expert_intermediate_size": 32}
    source = with_long_memory(save_model(tmp_path / "floats", "qwen3_next", **NEXT | sizes))
    quantized, decoded = in_block_fp8(source, tmp_path, block)
    monkeypatch.setattr(Formats, "of_x", lambda *_: None)
    expect_logits(quantized, logits_of(decoded))
    [layer, _] = reference_llm(quantized).engine.runner.params.layers
    assert layer.attention.inputs.qkv_norm_gate.weight.formats.weight == weight_format


@each_type
def test_quantizing_on_load_stays_close(checkpoint, name):
    expected = logits_of(checkpoint(name))
    found = logits_of_every_token(reference_llm(checkpoint(name), quantization="int8"), PROMPTS)
    assert 1e-4 < np.median(np.abs(found - expected)) < 0.03 * expected.std()


@each_type
def test_dummy_weights_give_finite_logprobs(checkpoint, name):
    llm = reference_llm(checkpoint(name), load_format="dummy", dtype="bfloat16")
    assert np.isfinite(logprobs_of(llm.generate(PROMPTS, greedy(2)))).all()


def test_states_and_decays_are_float32_in_a_16_bit_model(checkpoint):
    runner = reference_llm(checkpoint("mamba"), dtype="bfloat16", max_num_seqs=5).engine.runner
    a_log = load_file(checkpoint("mamba") / "model.safetensors")["backbone.layers.0.mixer.A_log"].numpy()
    np.testing.assert_array_equal(runner.params.layers[0].attention.a, -np.exp(a_log), strict=True)
    assert [(a.shape, a.dtype.name) for a in runner.caches[0]] == [((5, 96, 8), "float32"), ((5, 3, 96), "bfloat16")]
    assert States.slot_bytes(runner.params.config, "bfloat16") * 5 == sum(a.nbytes for c in runner.caches for a in c)


def test_a_model_without_attention_takes_any_length_at_no_cost(checkpoint):
    short, long = (reference_llm(checkpoint("mamba2"), max_model_len=n).engine.limits for n in (4096, 10**7))
    assert (long.pages, long.buckets) == (short.pages, short.buckets)


@pytest.mark.parametrize("name", ["qwen3_next", "kimi_linear"])
def test_a_hybrid_quantizes_only_its_pages(checkpoint, name):
    llm = reference_llm(checkpoint(name), kv_cache_dtype="fp8", calculate_kv_scales=True)
    states, pages = llm.engine.runner.caches
    assert (states.state.dtype.name, pages[0].dtype.name) == ("float32", "float8_e4m3fn")
    expected = logits_of(checkpoint(name))
    assert np.median(np.abs(logits_of_every_token(llm, PROMPTS) - expected)) < 0.03 * expected.std()


def test_a_model_without_attention_has_no_cache_to_quantize(checkpoint):
    assert_refused(checkpoint("mamba"), "kv_cache_dtype is for a cache of keys and values", kv_cache_dtype="fp8")
    llm = reference_llm(checkpoint("mamba"))
    with pytest.raises(ValueError, match="this mamba has only states"):
        measure_peaks(llm.engine, llm.device, PROMPTS, per_head=False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mamba", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("mamba", {"conv_kernel": 9}, "kernel must have a size from 2 to 8, got 9"),
        ("mamba", {"time_step_rank": "big"}, "time_step_rank must be an integer"),
        ("mamba2", {"state_size": 512}, "sizes must be at most 256"),
        ("mamba2", {"num_heads": 5}, r"num_heads \(5\) times head_dim"),
        ("mamba2", {"n_groups": 4}, r"must be a multiple of n_groups \(4\)"),
        ("mamba2", {"time_step_limit": [0.5, 0.1]}, "the second of time_step_limit"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "must be a multiple of linear_num_key_heads"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 2}, "must be full_attention or linear_attention"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope False is not supported"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [0], "full_attn_layers": [1]}}, "from 1 to 2 once"),
    ],
)
def test_a_bad_config_is_refused_by_name(copy, name, changes, message):
    edit_json((folder := copy(name)) / "config.json", **changes)
    assert_refused(folder, message)
