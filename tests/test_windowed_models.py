"""Models with sliding windows, caps and sinks, against transformers and well past their windows."""

import dataclasses
import functools
import json
import shutil
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import (
    Oracle,
    assert_refused,
    edit_json,
    edit_tensors,
    greedy,
    logits_of_every_token,
    random_prompts,
    reference_llm,
    save_model,
)

from gemel.interop import reference
from gemel.models import LLM

SLIDING, FULL = "sliding_attention", "full_attention"
SWITCHED_ON = {"sliding_window": 6, "use_sliding_window": True}
FEW_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}
MODELS = {
    # The root of the hidden size is not a bfloat16, and the caps are low enough to bite.
    "gemma2": {
        "hidden_size": 224,
        "head_dim": 32,
        "sliding_window": 6,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": {"intermediate_size": 96, "sliding_window": 6, "rope_parameters": {**YARN}, **FEW_EXPERTS},
    "mistral": {"sliding_window": 6},
    "qwen2": {"max_window_layers": 1, **SWITCHED_ON},
    "qwen3": {"layer_types": [SLIDING, FULL], "head_dim": 32, **SWITCHED_ON},
    "mixtral": {"sliding_window": 6, **FEW_EXPERTS},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, **SWITCHED_ON},
}
# A whole page of the first falls behind its window. The second passes its window only while decoding.
PROMPTS = random_prompts(25, 5)
CHUNKED = {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 16}
WHOLE = {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 32}
EXPERTS = "model.layers.1.mlp.experts"
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])


def pack_experts(folder):
    """Replace the experts by random MXFP4, laid out as it is published."""
    generator, changes = torch.Generator().manual_seed(0), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj"):
            groups = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, groups, generator=generator, dtype=torch.uint8)
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=MXFP4)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model type, or "mxfp4" for gpt_oss in that form."""

    @functools.cache
    def save(name):
        model_type = "gpt_oss" if name == "mxfp4" else name
        folder = save_model(tmp_path_factory.mktemp(name), model_type, stored=torch.bfloat16, **MODELS[model_type])
        if name == "gpt_oss":  # Enough for the activation's clamps to bite.
            name = f"{EXPERTS}.gate_up_proj"
            edit_tensors(folder, {name: 4 * load_file(folder / "model.safetensors")[name]})
        if name == "mxfp4":
            pack_experts(folder)
        return folder

    return save


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


def oracle_of(folder):
    if "quantization_config" not in json.loads((folder / "config.json").read_text()):
        return Oracle(folder)
    decoded = transformers.Mxfp4Config(dequantize=True)
    return Oracle(transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=decoded).float())


def expected_logits(oracle):
    return torch.cat([oracle.logits(prompt) for prompt in PROMPTS]).float().numpy()


def assert_logits_match(llm, oracle):
    np.testing.assert_allclose(logits_of_every_token(llm, PROMPTS), expected_logits(oracle), atol=2e-4, rtol=0)


def spy_on(llm):
    """Run a model on a mock of the reference ops, which is returned."""
    runner, kernels = llm.engine.runner, mock.Mock(wraps=reference)
    runner.ops = dataclasses.replace(runner.ops, kernels=kernels)
    return kernels


@each_backend
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "mxfp4", "qwen2"])
def test_prefill_matches_transformers(checkpoint, name, backend):
    assert_logits_match(LLM(checkpoint(name), backend=backend, dtype="float32", **WHOLE), oracle_of(checkpoint(name)))


@each_backend
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "mxfp4", "mistral", "qwen3"])
def test_chunked_prefill_and_decoding_match_transformers(checkpoint, name, backend):
    llm = LLM(checkpoint(name), backend=backend, dtype="float32", **CHUNKED)
    oracle_of(checkpoint(name)).assert_greedy(PROMPTS, llm.generate(PROMPTS, greedy(4)), atol=2e-4)


@each_backend
@pytest.mark.parametrize("name", ["gemma2", "mxfp4"])
def test_bfloat16_logits_are_as_close_as_those_of_transformers(checkpoint, name, backend):
    oracle = oracle_of(checkpoint(name))
    exact = expected_logits(oracle)
    oracle.model.bfloat16()
    ours = logits_of_every_token(LLM(checkpoint(name), backend=backend, dtype="bfloat16", **WHOLE), PROMPTS)
    # The median passes over the tokens at which rounding picks another expert.
    theirs, ours = (np.median(np.linalg.norm(logits - exact, axis=1)) for logits in (expected_logits(oracle), ours))
    assert theirs / 10 < ours < 1.5 * theirs


@pytest.mark.parametrize("name", [*MODELS, "mxfp4"])
def test_every_type_generates_far_past_its_window(checkpoint, name):
    completions = reference_llm(checkpoint(name), **CHUNKED).generate(PROMPTS, greedy(20))
    oracle_of(checkpoint(name)).assert_greedy(PROMPTS, completions, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "op", "fault"),
    [
        *((name, "paged_attention", {"window": None}) for name in (*MODELS, "mxfp4")),
        ("mistral", "paged_attention", {"window": 7}),
        ("gemma2", "paged_attention", {"window": 6}),
        ("gemma2", "paged_attention", {"soft_cap": None}),
        ("gemma2", "paged_attention", {"scale": None}),
        ("gemma2", "gated_activation", {"activation": "silu"}),
        ("gpt_oss", "paged_attention", {"sinks": None}),
        ("gpt_oss", "fused_experts", {"limit": None}),
        ("gpt_oss", "fused_experts", {"w1_bias": None}),
        ("mxfp4", "paged_attention", {"sinks": None}),
        ("mxfp4", "fused_experts", {"w2_bias": None}),
    ],
    ids=str,
)
def test_a_wrong_option_would_be_noticed(checkpoint, name, op, fault):
    llm = reference_llm(checkpoint(name), **WHOLE)
    right = logits_of_every_token(llm, PROMPTS)
    getattr(spy_on(llm), op).side_effect = lambda *arrays, **options: getattr(reference, op)(*arrays, **options | fault)
    assert np.abs(logits_of_every_token(llm, PROMPTS) - right).max() > 0.05


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"attn_logit_softcapping": None, "hidden_act": "gelu"}),
        ("gemma2", {"layer_types": [FULL, SLIDING]}),
        ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 64}),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": True}}),
        ("gpt_oss", {"rope_parameters": None, "rope_theta": 1000, "rope_scaling": YARN}),
        ("gpt_oss", {"rope_parameters": None, "max_position_embeddings": 131072}),
    ],
    ids=str,
)
def test_an_option_changes_the_logits_as_in_transformers(checkpoint, copy, name, entries):
    edit_json((folder := copy(name)) / "config.json", **entries)
    oracle = oracle_of(folder)
    assert_logits_match(reference_llm(folder, **WHOLE), oracle)
    assert np.abs(expected_logits(oracle) - expected_logits(oracle_of(checkpoint(name)))).max() > 0.01


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma2", {"attention_bias": True, "tie_word_embeddings": False, "num_hidden_layers": 3}),
        ("gpt_oss", {"attention_bias": False, "as_published": False, "shard_size": "500KB"}),
        ("gpt_oss", {"intermediate_size": 256}),  # Square, as published, so no shape says which way round it lies.
    ],
    ids=str,
)
def test_other_tensors_match_transformers(tmp_path, model_type, options):
    folder = save_model(tmp_path, model_type, **MODELS[model_type] | options)
    assert_logits_match(reference_llm(folder, **WHOLE), Oracle(folder))


@pytest.mark.parametrize(
    ("entries", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 24}, (None, None)),
        ({"model_type": "granitemoe", "sliding_window": 24}, (None, None)),
        ({"model_type": "mistral"}, (4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
        ({"model_type": "qwen2", "sliding_window": 24, "max_window_layers": 0}, (None, None)),
        ({"model_type": "qwen2", "max_window_layers": 2, **SWITCHED_ON}, (None, None)),
        ({"model_type": "qwen3", "max_window_layers": 1, **SWITCHED_ON}, (None, 6)),
        ({"model_type": "qwen3", "max_window_layers": 1, "layer_types": [SLIDING, FULL], **SWITCHED_ON}, (6, None)),
        ({"model_type": "mixtral"}, (None, None)),
        ({"model_type": "mixtral", "sliding_window": 24}, (24, 24)),
        ({"model_type": "qwen3_moe", "num_experts": 8, "sliding_window": 24}, (None, None)),
        ({"model_type": "qwen3_moe", "num_experts": 8, "max_window_layers": 2, **SWITCHED_ON}, (6, 6)),
        ({"model_type": "gemma2"}, (4096, None)),
        ({"model_type": "gpt_oss", "num_experts": 4}, (128, None)),
    ],
    ids=str,
)
def test_which_layers_slide(copy, entries, windows):
    edit_json((folder := copy("mistral")) / "config.json", remove=["sliding_window"], **entries)
    assert reference_llm(folder, load_format="dummy").config.windows == windows


@pytest.mark.parametrize(("max_model_len", "window"), [(6, None), (7, 6)])
def test_a_window_that_no_sequence_can_pass_is_left_out(checkpoint, max_model_len, window):
    llm = reference_llm(checkpoint("mistral"), max_model_len=max_model_len)
    kernels = spy_on(llm)
    llm.generate([1, 2], greedy(1))
    assert kernels.paged_attention.call_args.kwargs.get("window") == window


def test_bfloat16_rounds_gemmas_embedding_scale_and_neither_its_norms_nor_sinks(checkpoint):
    llm = reference_llm(checkpoint("gemma2"), dtype="bfloat16")
    runner, stored = llm.engine.runner, load_file(checkpoint("gemma2") / "model.safetensors")
    np.testing.assert_array_equal(runner.params.final_norm, 1 + stored["model.norm.weight"].float(), strict=True)
    runner.ops = dataclasses.replace(runner.ops, multiply=mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        llm.generate([1], greedy(1))
    assert runner.ops.multiply.call_args.args[1] == float(ml_dtypes.bfloat16(224**0.5)) != 224**0.5
    [layer, _] = reference_llm(checkpoint("gpt_oss"), dtype="bfloat16").engine.runner.params.layers
    assert layer.attention.sinks.dtype == np.float32


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_mxfp4_experts_stay_in_four_and_a_quarter_bits(checkpoint, load_format):
    llm = reference_llm(checkpoint("mxfp4"), load_format=load_format, quantization="mxfp4")
    down = llm.engine.runner.params.layers[1].mlp.down
    assert 8 * sum(array.nbytes for array in down[1:] if array is not None) == 4.25 * 4 * 256 * 96
    decoded = reference.dequantize(down.codes[0], down.scales[0], format="mxfp4", out_dtype="float32")
    assert 0.5 < np.linalg.norm(decoded, axis=1).mean() < 2


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    ("quantization", "least", "most"), [("int8", 1e-3, 0.05), ("fp8", 0.01, 0.3), ("int4", 0.05, 0.6)]
)
def test_quantizing_while_loading_costs_only_its_rounding(checkpoint, name, quantization, least, most):
    exact = expected_logits(Oracle(checkpoint(name)))
    logits = logits_of_every_token(reference_llm(checkpoint(name), quantization=quantization, **WHOLE), PROMPTS)
    assert least < np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)) < most


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_quantized_products_take_the_models_activation(checkpoint, name):
    llm = reference_llm(checkpoint(name), quantization="fp8", **WHOLE)
    kernels = spy_on(llm)
    llm.generate(PROMPTS, greedy(2))
    calls = [call for call in kernels.method_calls if "activat" in call[0] or call[0] == "fused_experts"]
    assert len(calls) == 4 and all(call.kwargs.items() >= llm.config.activation._asdict().items() for call in calls)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("gemma2", {"layer_types": [SLIDING]}, "layer_types must list all 2 layers"),
        ("gemma2", {"layer_types": [FULL, "chunked_attention"]}, "'chunked_attention' in layer_types is not supported"),
        ("qwen3", {"layer_types": "sliding"}, "layer_types must be a list of strings"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be an integer of at least 1"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation 'gelu' is not supported"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ("gemma2", {"attn_logit_softcapping": 0}, "attn_logit_softcapping must be above 0"),
        ("gemma2", {"final_logit_softcapping": "30"}, "final_logit_softcapping must be a number"),
        ("gemma2", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar must be a number"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit 10 is not supported"),
        ("gpt_oss", {"intermediate_size": 64}, r"gate_up_proj has shape \[4, 256, 192\], .* \[4, 256, 128\]"),
        ("gpt_oss", {"quantization_config": MXFP4}, "says mxfp4, but no weight is quantized"),
        ("mxfp4", {"quantization_config": None}, "lack model.layers.0.mlp.experts.gate_up_proj and 3 more"),
        ("mxfp4", {"quantization_config": {"quant_method": "fp8"}}, "must be stored in floats or mxfp4; fp8 is not"),
        ("mxfp4", {"intermediate_size": 80}, "down_proj cannot be 256 by 80: mxfp4 needs a multiple of 32"),
    ],
)
def test_a_bad_config_is_refused(copy, name, entries, message):
    edit_json((folder := copy(name)) / "config.json", **entries)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma2", {"model.layers.0.pre_feedforward_layernorm.weight": None}, "lack .*pre_feedforward_layernorm"),
        ("gpt_oss", {"model.layers.1.self_attn.sinks": None}, "lack model.layers.1.self_attn.sinks$"),
        ("gpt_oss", {f"{EXPERTS}.down_proj": torch.ones(4, 256, 96)}, r"implies \[4, 96, 256\]"),
        ("mxfp4", {f"{EXPERTS}.down_proj_bias": None}, "lack .*down_proj_bias$"),
        ("mxfp4", {f"{EXPERTS}.down_proj_scales": None}, "lack .*down_proj_scales$"),
        ("mxfp4", {f"{EXPERTS}.down_proj_scales": torch.ones(4, 256, 3)}, "is F32, but config.json implies U8"),
        ("mxfp4", {f"{EXPERTS}.down_proj_scales": torch.full((4, 256, 3), 255).byte()}, "255 stands for NaN"),
        ("mxfp4", {f"{EXPERTS}.down_proj": torch.ones(4, 96, 256)}, "experts must all be quantized alike"),
    ],
)
def test_bad_tensors_are_refused(copy, name, changes, message):
    edit_tensors(folder := copy(name), changes)
    assert_refused(folder, message)


def test_mxfp4_is_not_quantized_again(checkpoint):
    assert_refused(checkpoint("mxfp4"), "'int4' needs a float checkpoint, but .* is mxfp4", quantization="int4")


@pytest.mark.gpu
@each_backend
@pytest.mark.parametrize("name", ["gemma2", "mxfp4"])
def test_steps_replay_with_other_lengths_on_a_gpu(checkpoint, name, backend):
    llm = LLM(checkpoint(name), backend=backend, dtype="float32", max_num_seqs=2, max_num_batched_tokens=64)
    llm.warmup()
    for lengths in [(100, 3, 65), (17,)]:
        prompts = random_prompts(*lengths)
        oracle_of(checkpoint(name)).assert_greedy(prompts, llm.generate(prompts, greedy(8)), atol=2e-4)
