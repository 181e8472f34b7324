"""DeepSeek-V3, Kimi-K2 and DeepSeek-V3.2 against transformers: their options, their caches, and block fp8."""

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

from gemel.interop import reference
from gemel.interop.formats import FP8
from gemel.models import LLM
from gemel.models.layers.quantized import Formats
from gemel.models.quantization.on_load import SCHEMES, OnLoad

YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
V3 = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "rope_parameters": YARN,
}
# With 16 heads, no two keys tie at a score of 0.
INDEX = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 6}
FULL_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
MODELS = {
    "v3": ("deepseek_v3", V3),
    "v32": ("deepseek_v32", V3 | INDEX),
    "stacked": ("deepseek_v3", V3 | {"as_published": False}),
    "biases": ("deepseek_v3", V3 | {"attention_bias": True, "rope_interleave": False, "rms_norm_eps": 1e-2}),
    "no_q_latent": ("deepseek_v3", V3 | {"q_lora_rank": None, "rope_parameters": None}),
    "one_group": ("deepseek_v3", V3 | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "experts_first": ("deepseek_v32", V3 | INDEX | {"mlp_layer_types": ["sparse", "dense"]}),
    "v3_full_rows": ("deepseek_v3", V3 | FULL_ROWS),
    "v32_full_rows": ("deepseek_v32", V3 | FULL_ROWS | INDEX | {"index_head_dim": 128, "index_topk": 64}),
}
PROMPTS = random_prompts(21, 1, 9)

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])
each_version = pytest.mark.parametrize("name", ["v3", "v32"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, options = MODELS[name]
        return save_model(tmp_path_factory.mktemp(name), model_type, **json.loads(json.dumps(options)))

    return save


@pytest.fixture
def v3(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("v3"), tmp_path / "model")


def logits_of(folder):
    oracle = Oracle(folder)
    return torch.cat([oracle.logits(prompt) for prompt in PROMPTS]).numpy()


def logprobs_of(completions):
    return np.concatenate([done.logprobs for done in completions])


@each_backend
@each_version
def test_a_chunked_prefill_and_decoding_match_transformers(checkpoint, name, backend):
    llm = LLM(checkpoint(name), backend=backend, dtype="float32", max_num_seqs=2, max_num_batched_tokens=12)
    prompts = random_prompts(2, 19)
    Oracle(checkpoint(name)).assert_greedy(prompts, llm.generate(prompts, greedy(3)))


@pytest.mark.parametrize("name", MODELS)
def test_every_option_matches_transformers(checkpoint, name):
    llm, oracle = reference_llm(checkpoint(name)), Oracle(checkpoint(name))
    np.testing.assert_allclose(logits_of_every_token(llm, PROMPTS), logits_of(checkpoint(name)), atol=1e-4, rtol=0)
    oracle.assert_greedy(PROMPTS, llm.generate(PROMPTS, greedy(4)))


@each_version
@pytest.mark.parametrize("budget", [1, 5, 16])
def test_a_chunked_prefill_equals_an_unchunked_one(checkpoint, name, budget):
    whole, chunked = (
        reference_llm(checkpoint(name), max_num_batched_tokens=size).generate(PROMPTS, greedy(4))
        for size in (64, budget)
    )
    assert [done.token_ids for done in chunked] == [done.token_ids for done in whole]
    np.testing.assert_allclose(logprobs_of(chunked), logprobs_of(whole), atol=1e-5, rtol=0)


def test_the_indexer_hides_keys(checkpoint, tmp_path):
    """Or matching transformers would say nothing of it."""
    folder = shutil.copytree(checkpoint("v32"), tmp_path / "model")
    edit_json(folder / "config.json", index_topk=2048)
    differences = np.abs(logits_of_every_token(reference_llm(folder), PROMPTS) - logits_of(checkpoint("v32"))).max(1)
    assert differences[: INDEX["index_topk"]].max() < 1e-4 < 1e-2 < differences[INDEX["index_topk"] : 21].min()


def test_kimi_k2_is_deepseek_v3_with_the_published_spelling_of_yarn(v3):
    expected = logits_of(v3)
    scaling = {"type": "yarn"} | {key: value for key, value in YARN.items() if not key.startswith("rope_")}
    published = {"rope_theta": 10000, "rope_scaling": scaling, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    edit_json(v3 / "config.json", ["rope_parameters", "head_dim", "rope_interleave"], model_type="kimi_k2", **published)
    edit_tensors(v3, {"model.layers.2.eh_proj.weight": torch.ones(4, 4)})  # A draft layer is not used.
    np.testing.assert_allclose(logits_of_every_token(reference_llm(v3), PROMPTS), expected, atol=1e-4, rtol=0)


def test_the_bias_of_the_choice_stays_in_float32(v3):
    [_, layer] = reference_llm(v3, dtype="bfloat16").engine.runner.params.layers
    stored = load_file(v3 / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"]
    np.testing.assert_array_equal(layer.mlp.choice_bias, stored.numpy(), strict=True)


@pytest.fixture
def float_activations(monkeypatch):
    """transformers has no rounding of activations to compare with."""
    monkeypatch.setattr(Formats, "of_x", lambda *_: None)


@each_version
@pytest.mark.usefixtures("float_activations")
def test_block_fp8_loads_as_published(checkpoint, tmp_path, name):
    quantized, decoded = in_block_fp8(checkpoint(name), tmp_path)
    llm = reference_llm(quantized)
    layer = llm.engine.runner.params.layers[1]
    for matrix in (layer.attention.down.weight, layer.attention.o.weight, layer.mlp.down, layer.mlp.shared.down.weight):
        assert matrix.formats == Formats("fp8:16x16", "fp8:16")
    np.testing.assert_allclose(logits_of_every_token(llm, PROMPTS), logits_of(decoded), atol=1e-4, rtol=0)


@each_backend
def test_the_backends_run_block_fp8_as_the_reference_does(checkpoint, tmp_path, backend):
    quantized, _ = in_block_fp8(checkpoint("v32"), tmp_path)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 9, "dtype": "float32", "max_model_len": 48}
    logits, expected = (
        logits_of_every_token(llm, PROMPTS[2:])
        for llm in (LLM(quantized, backend=backend, **options), reference_llm(quantized, **options))
    )
    # An activation near a tie may take either code, and then send its token to other keys or experts.
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.015


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.usefixtures("float_activations")
def test_quantizing_on_load_spares_the_expansion_and_the_router(v3, scheme):
    logits, rounded = logits_of_every_token(reference_llm(v3, quantization=scheme), PROMPTS), {}
    for name, weight in load_file(v3 / "model.safetensors").items():
        if weight.ndim == 2 and ".layers." in name and not name.endswith(("gate.weight", "kv_b_proj.weight")):
            format = OnLoad.choose(scheme, weight.shape if ".experts." in name else weight.shape[1:]).formats.weight
            codes = reference.quantize(weight.numpy(), format=format)
            rounded[name] = torch.from_numpy(reference.dequantize(*codes, format=format, out_dtype="float32"))
    edit_tensors(v3, rounded)
    np.testing.assert_allclose(logits, logits_of(v3), atol=1e-4, rtol=0)


def rounding_rows(oracle, row_bytes, record):
    """Make transformers round each latent and rotated key as a cache does."""

    def expand(attention, latent, k_rope):
        rows = torch.cat([latent, k_rope], 3)[0, 0].numpy()
        cache = np.zeros((1, len(rows), row_bytes), "uint8" if record else FP8)
        cache = reference.write_latent_cache(rows, None, cache, np.arange(len(rows)), record=record)
        place = np.zeros((1, 1), np.int32), np.zeros(1, np.int32)
        rows = reference.gather_latent_cache(cache, *place, rows=len(rows), out_dtype="float32", record=record)
        return type(attention).expand_kv(attention, *torch.from_numpy(rows)[None, None].split([512, 64], 3))

    for layer in oracle.model.model.layers:
        layer.self_attn.expand_kv = functools.partial(expand, layer.self_attn)
    return oracle


@each_version
@pytest.mark.parametrize(
    ("cache", "row_bytes", "record"),
    [("fp8", 576, None), ("fp8_ds_mla", 656, "fp8_g128"), ("nvfp4_ds_mla", 352, "fp4_g16")],
)
def test_a_quantized_cache_matches_transformers_with_rounded_rows(checkpoint, name, cache, row_bytes, record):
    folder, prompts = checkpoint(f"{name}_full_rows"), PROMPTS[2:]
    llm = reference_llm(folder, kv_cache_dtype=cache, max_num_batched_tokens=1)
    held = [array[0, 0].nbytes for array in llm.engine.runner.caches[0] if array is not None]
    assert held == ([row_bytes, 132] if name == "v32" else [row_bytes])
    completions = llm.generate(prompts, greedy(4))
    rounding_rows(Oracle(folder), row_bytes, record).assert_greedy(prompts, completions, atol=1e-3)
    with pytest.raises(AssertionError):
        Oracle(folder).assert_greedy(prompts, completions, atol=1e-3)


@each_backend
@pytest.mark.parametrize(("name", "cache"), [("v3", "fp8"), ("v32", "fp8_ds_mla")])
def test_the_backends_read_a_quantized_cache_as_the_reference_does(checkpoint, name, cache, backend):
    folder, prompts = checkpoint(f"{name}_full_rows"), random_prompts(7)
    options = {"kv_cache_dtype": cache, "calculate_kv_scales": cache == "fp8", "max_model_len": 16, "dtype": "float32"}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    [done], [expected] = (
        llm.generate(prompts, greedy(2))
        for llm in (LLM(folder, backend=backend, **options), reference_llm(folder, **options))
    )
    assert done.token_ids == expected.token_ids
    np.testing.assert_allclose(done.logprobs, expected.logprobs, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ({"topk_method": "greedy"}, "topk_method 'greedy' is not supported"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2 is not supported"),
        ({"n_group": 3}, r"n_group \(3\) must cut the 8 experts"),
        ({"topk_group": 1}, r"topk_group \(1\) must be at most n_group, and keep 3"),
        ({"topk_group": 5}, r"topk_group \(5\) must be at most n_group"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank must be a multiple of 16 up to 512"),
        ({"qk_rope_head_dim": 8}, "qk_rope_head_dim must be a multiple of 16"),
        ({"first_k_dense_replace": -1}, "first_k_dense_replace"),
        ({"v_head_dim": 16}, "kv_b_proj.weight has shape"),
        ({"n_shared_experts": 0}, "shared_experts.* unexplained"),
        ({"model_type": "deepseek_v32"}, "lack .*indexer"),
        ({"model_type": "deepseek_v32", "q_lora_rank": None}, "q_lora_rank is missing"),
        ({"model_type": "deepseek_v32", "index_topk": 10000}, "index_topk must be at most"),
        ({"model_type": "deepseek_v32", "index_head_dim": 24}, "index_head_dim must be"),
        ({"model_type": "deepseek_v32", "mlp_layer_types": ["dense"]}, "mlp_layer_types must be"),
    ],
)
def test_a_bad_config_is_refused_by_name(v3, changes, message):
    edit_json(v3 / "config.json", **changes)
    assert_refused(v3, message)


def test_a_cache_of_another_kind_of_attention_is_refused(v3, tmp_path):
    assert_refused(v3, "kv_cache_dtype must be auto, fp8, fp8_ds_mla or nvfp4_ds_mla", kv_cache_dtype="nvfp4")
    assert_refused(v3, r"needs kv_lora_rank and qk_rope_head_dim of \(512, 64\)", kv_cache_dtype="fp8_ds_mla")
    assert_refused(save_model(tmp_path / "llama"), "is for latent attention", kv_cache_dtype="fp8_ds_mla")
