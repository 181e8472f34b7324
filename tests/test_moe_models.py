"""Models with experts, against transformers: every way to store them, their options, and broken checkpoints."""

import dataclasses
import functools
import gc
import json
import shutil
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import jax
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
from gemel.models.layers.ops import SKINNY_RESULTS, SKINNY_ROWS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = {
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "embedding_multiplier": 12,
        "attention_multiplier": 1 / 32,
        "residual_multiplier": 0.22,
        "logits_scaling": 6,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 96, "stored": torch.bfloat16},
    # Only the second layer has experts.
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "decoder_sparse_step": 2},
}
PROMPTS = random_prompts(9, 1, 3)
EXPERT = "model.layers.1.block_sparse_moe.experts"

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])
each_type = pytest.mark.parametrize("model_type", MODELS)


def unstack_granite(folder):
    changes = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, kind = name.partition("block_sparse_moe.")
        if kind == "router.layer.weight":
            changes |= {name: None, f"{module}block_sparse_moe.gate.weight": tensor}
        elif kind:
            names = ("w1", "w3") if kind == "input_linear.weight" else ("w2",)
            changes[name] = None
            for index, expert in enumerate(tensor):
                for part, matrix in zip(names, expert.chunk(len(names)), strict=True):
                    changes[f"{module}block_sparse_moe.experts.{index}.{part}.weight"] = matrix
    edit_tensors(folder, changes)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The same weights "published", "stacked" as transformers holds them in memory, or "single"."""

    @functools.cache
    def save(model_type, form="published"):
        folder = tmp_path_factory.mktemp(model_type)
        save_model(folder, model_type, as_published=form != "stacked", **MODELS[model_type])
        if form == "single" and model_type == "granitemoe":
            unstack_granite(folder)
        names = load_file(folder / "model.safetensors")
        assert form == "published" or any(".experts.0." in name for name in names) == (form == "single")
        return folder

    return save


@pytest.fixture
def mixtral(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mixtral"), tmp_path / "model")


def assert_logits_match(llm, folder):
    oracle = Oracle(folder)
    expected = torch.cat([oracle.logits(prompt) for prompt in PROMPTS])
    np.testing.assert_allclose(logits_of_every_token(llm, PROMPTS), expected, atol=1e-4, rtol=0)


def spy_on_routes(llm):
    """A list that gains the ids of each call of the router."""
    routes, runner = [], llm.engine.runner

    def route(*arguments, **options):
        weights, ids = reference.route(*arguments, **options)
        routes.append(ids)
        return weights, ids

    runner.ops = dataclasses.replace(runner.ops, kernels=SimpleNamespace(**{**vars(reference), "route": route}))
    return routes


@each_backend
@each_type
@pytest.mark.parametrize("form", ["single", "stacked"])
def test_logits_match_transformers(checkpoint, model_type, form, backend):
    folder = checkpoint(model_type, form)
    llm = LLM(folder, backend=backend, dtype="float32", max_num_seqs=4, max_num_batched_tokens=16)
    assert_logits_match(llm, checkpoint(model_type))


@each_backend
def test_generation_matches_transformers_with_the_skinny_matmul(checkpoint, backend):
    folder = checkpoint("granitemoe")
    llm = LLM(folder, backend=backend, dtype="float32", max_num_seqs=2, max_num_batched_tokens=2)
    runner, prompts = llm.engine.runner, random_prompts(2, 1)
    runner.ops = dataclasses.replace(runner.ops, on_gpu=True)
    Oracle(folder).assert_greedy(prompts, llm.generate(prompts, greedy(2)))


@pytest.mark.parametrize(
    ("on_gpu", "rows", "outputs", "skinny"),
    [
        (True, SKINNY_ROWS, SKINNY_RESULTS, True),
        (True, SKINNY_ROWS + 1, SKINNY_RESULTS, False),
        (True, 64, SKINNY_RESULTS // 64, True),
        (True, 64, SKINNY_RESULTS // 64 + 1, False),
        (False, 1, 1, False),
    ],
)
def test_which_products_are_skinny(mixtral, on_gpu, rows, outputs, skinny):
    kernels, matmul = mock.Mock(), mock.Mock()
    ops = dataclasses.replace(reference_llm(mixtral).engine.runner.ops, kernels=kernels, matmul=matmul, on_gpu=on_gpu)
    ops.linear(np.zeros((rows, 8)), np.zeros((outputs, 8)))
    assert (kernels.skinny_matmul.called, matmul.called) == (skinny, not skinny)


@each_type
def test_published_checkpoints_generate_as_transformers_does(checkpoint, model_type):
    llm = reference_llm(checkpoint(model_type), max_num_seqs=2, max_num_batched_tokens=8)
    Oracle(checkpoint(model_type)).assert_greedy(PROMPTS, llm.generate(PROMPTS, greedy(4)))


@pytest.mark.parametrize(
    ("form", "old", "new"), [("single", "block_sparse_moe", "mlp"), ("stacked", "mlp", "block_sparse_moe")]
)
def test_mixtral_may_keep_either_form_under_either_name(checkpoint, tmp_path, form, old, new):
    folder = shutil.copytree(checkpoint("mixtral", form), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, dict.fromkeys(tensors) | {name.replace(old, new): t for name, t in tensors.items()})
    assert_logits_match(reference_llm(folder), folder)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", {"head_dim": 32, "shard_size": "200KB"}),
        ("qwen3_moe", {"norm_topk_prob": True, "attention_bias": True, "head_dim": 32}),
        ("qwen3_moe", {"num_hidden_layers": 4, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 1, "mlp_only_layers": [1], "num_experts_per_tok": 5}),
        ("qwen3_moe", {"num_experts": 0}),
    ],
)
def test_options_match_transformers(tmp_path, model_type, options):
    folder = save_model(tmp_path, model_type, **{**MODELS[model_type], **options})
    assert_logits_match(reference_llm(folder), folder)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_the_experts_may_be_counted_by_their_other_name(checkpoint, tmp_path, model_type):
    folder = shutil.copytree(checkpoint(model_type), tmp_path / "model")
    count = json.loads((folder / "config.json").read_text())["num_local_experts"]
    edit_json(folder / "config.json", remove=["num_local_experts"], num_experts=count)
    assert_logits_match(reference_llm(folder), folder)


@each_type
def test_absent_keys_mean_what_they_do_to_transformers(tmp_path, model_type):
    sizes = {"vocab_size": 261, "hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 16}
    sizes |= {"moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size": 16}
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **sizes}))
    llm = reference_llm(tmp_path, max_model_len=64)
    assert (llm.config.eps, llm.config.rope.base) == (config.rms_norm_eps, config.rope_parameters["rope_theta"])
    assert_logits_match(llm, tmp_path)


def test_padding_goes_to_no_expert(mixtral):
    llm = reference_llm(mixtral, max_num_seqs=4)
    routes = spy_on_routes(llm)
    llm.generate(PROMPTS, greedy(2))
    routed = [(ids >= 0).sum(1).tolist() for ids in routes]
    assert routed == 2 * [[2] * 13 + [0] * 51] + 2 * [[2, 2, 2, 0]]


@pytest.mark.parametrize("tied", [False, True])
def test_dummy_weights_spread_a_deep_models_tokens_over_its_experts(tmp_path, tied):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_experts": 32, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(vocab_size=512, num_experts_per_tok=4, tie_word_embeddings=tied, **sizes)
    config.save_pretrained(tmp_path)
    llm = reference_llm(tmp_path, load_format="dummy", max_model_len=256, max_num_seqs=1)
    routes = spy_on_routes(llm)
    [done] = llm.generate(random_prompts(128), greedy(4))
    # Even routing would hit all 32.
    assert min(len(np.unique(ids[-64:])) for ids in routes[: config.num_hidden_layers]) >= 26
    assert len(set(done.token_ids)) > 1 and max(done.logprobs) < -1


@pytest.mark.parametrize("as_published", [True, False])
def test_loading_holds_no_second_copy(tmp_path, as_published):
    folder = save_model(tmp_path, "mixtral", as_published=as_published, stored=torch.bfloat16, num_hidden_layers=6)
    tracemalloc.start()
    llm = reference_llm(folder, max_model_len=16, max_num_seqs=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(llm.engine.runner.params) if isinstance(leaf, np.ndarray))
    assert held < peak < 1.1 * held


@pytest.mark.parametrize(
    ("model_type", "entries", "message"),
    [
        ("mixtral", {"num_local_experts": 10**12}, "num_local_experts must be at most 1024"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts must be an integer of at least 1"),
        ("mixtral", {"num_local_experts": 1024}, "lack model.layers.0.block_sparse_moe.experts.4.w1.weight and"),
        ("mixtral", {"num_local_experts": 3}, r"gate.weight has shape \[4, 256\], but config.json implies \[3, 256\]"),
        ("mixtral", {"num_experts": 8}, r"num_local_experts \(4\) and num_experts \(8\) must agree"),
        ("mixtral", {"num_experts_per_tok": 5}, r"num_experts_per_tok must be at most num_local_experts \(4\)"),
        ("mixtral", {"num_local_experts": 128, "num_experts_per_tok": 65}, "and 64, got 65"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok must be an integer of at least 1"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("granitemoe", {"intermediate_size": 32}, r"input_linear.weight has shape \[6, 128, 256\]"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling must be above 0"),
        ("granitemoe", {"residual_multiplier": None}, "residual_multiplier must be a number"),
        ("granitemoe", {"architectures": ["GraniteMoeSharedForCausalLM"]}, "architectures .* is not supported"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be an integer of at least 1"),
        ("qwen3_moe", {"decoder_sparse_step": 1}, "lack model.layers.0.mlp.gate.weight"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"mlp_only_layers": ["1"]}, "each of mlp_only_layers must be an integer"),
        ("qwen3_moe", {"norm_topk_prob": "yes"}, "norm_topk_prob must be true or false"),
    ],
)
def test_a_bad_config_is_refused(checkpoint, tmp_path, model_type, entries, message):
    folder = shutil.copytree(checkpoint(model_type), tmp_path / "model")
    edit_json(folder / "config.json", **entries)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.2.w3.weight": None}, f"lack {EXPERT}.2.w3.weight$"),
        ({f"{EXPERT}.0.{name}.weight": None for name in ("w1", "w2", "w3")}, f"lack {EXPERT}.0.w1.weight and 2 more"),
        ({f"{EXPERT}.3.w2.weight": torch.ones(96, 256)}, r"3.w2.weight has shape \[96, 256\], .* \[256, 96\]"),
        ({f"{EXPERT}.4.w1.weight": torch.ones(96, 256)}, "experts.4.w1.weight, unexplained"),
        ({f"{EXPERT}.0.w1.bias": torch.ones(96)}, "experts.0.w1.bias, unexplained"),
        ({f"{EXPERT}.down_proj": torch.ones(4, 256, 96)}, "experts.down_proj, unexplained"),
        ({f"{EXPERT}.1.w1.weight": torch.ones(96, 256, dtype=torch.int8)}, "experts.1.w1.weight is I8"),
    ],
)
def test_bad_experts_are_refused(mixtral, changes, message):
    edit_tensors(mixtral, changes)
    assert_refused(mixtral, message)


@pytest.mark.hub
@pytest.mark.xdist_group("granite")  # Each holds over 5 GiB.
@pytest.mark.parametrize(("backend", "text", "max_tokens"), [("jax", "Once upon a", 16), ("torch", "Once", 2)])
def test_granite_gives_the_greedy_tokens_of_transformers(backend, text, max_tokens):
    llm = LLM(GRANITE, backend=backend, dtype="float32", max_model_len=32, max_num_seqs=1, max_num_batched_tokens=4)
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(GRANITE).encode(text)
    completions = llm.generate(text, greedy(max_tokens))
    assert len(completions[0].token_ids) == max_tokens
    del llm
    gc.collect()
    Oracle(GRANITE).assert_greedy([prompt], completions)


@pytest.mark.gpu
@each_backend
@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe"])
def test_steps_replay_with_other_routes_on_a_gpu(checkpoint, model_type, backend):
    llm = LLM(checkpoint(model_type), backend=backend, dtype="float32", max_num_seqs=2, max_num_batched_tokens=64)
    assert llm.engine.runner.ops.on_gpu
    llm.warmup()
    for lengths in [(100, 3, 65), (17,)]:
        prompts = random_prompts(*lengths)
        completions = llm.generate(prompts, [greedy(5 + 4 * index) for index in range(len(prompts))])
        Oracle(checkpoint(model_type)).assert_greedy(prompts, completions)
