"""Every kind of model and of checkpoint on several ranks, against one device. The ranks are threads, over NumPy."""

import collections
import functools
import json
import re
import shutil
import threading

import jax
import numpy as np
import pytest
import test_latent_models
import test_moe_models
import test_recurrent_models
import test_windowed_models
import torch
from quantized_models import gptq, write, write_compressed
from test_quantized_checkpoints import BLOCKS, FAMILIES, GPTQ
from tiny_models import (
    assert_refused,
    edit_json,
    edit_tensors,
    greedy,
    in_block_fp8,
    random_prompts,
    reference_llm,
    save_model,
)

from gemel.models import SamplingParams
from gemel.models.files.checkpoint import Checkpoint
from gemel.models.loading.params import weight_bytes
from gemel.models.loading.source import Source

from .threads import on_ranks

NEXT = test_recurrent_models.NEXT | {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
KIMI = test_recurrent_models.KIMI | {"linear_num_heads": 4}
MODELS = {
    # Four ranks pad its MLP and its vocabulary, and the last has none of the first.
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 40}),
    "tied": ("qwen3", {"tie_word_embeddings": True, "head_dim": 64}),
    "wide_experts": ("mixtral", {"num_local_experts": 4, "intermediate_size": 256, "num_hidden_layers": 1}),
    "granitemoe": ("granitemoe", test_moe_models.MODELS["granitemoe"] | {"num_local_experts": 8}),
    **{name: (name, test_windowed_models.MODELS[name]) for name in ("gemma2", "gpt_oss", "mixtral", "qwen3_moe")},
    **{name: test_latent_models.MODELS[name] for name in ("v3", "v32", "stacked", "biases", "no_q_latent")},
    **{name: test_recurrent_models.MODELS[name] for name in ("mamba", "mamba2")},
    "qwen3_next": ("qwen3_next", NEXT),
    "next_biases": ("qwen3_next", NEXT | {"attention_bias": True, "mlp_only_layers": [1]}),
    "kimi_linear": ("kimi_linear", KIMI),
    "kimi_stacked": ("kimi_linear", KIMI | {"as_published": False}),
}
DENSE = ("llama", "tied", "gemma2", "mamba", "mamba2")
PROMPTS = random_prompts(19, 1, 4)
SMALL = {"max_model_len": 32, "max_num_seqs": 4, "max_num_batched_tokens": 16}
BY_EXPERTS = {"enable_expert_parallel": True}
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "num_attention_heads": 128}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, options = MODELS[name]
        folder = save_model(tmp_path_factory.mktemp(name), model_type, **json.loads(json.dumps(options)))
        return test_recurrent_models.with_long_memory(folder)

    return save


def answers(llm):
    return llm.generate(PROMPTS, greedy(3, prompt_logprobs=0))


def logprobs(completions):
    return np.concatenate([done.prompt_logprobs[1:] + done.logprobs for done in completions])


def alone_and_shared(folder, ranks, enable_expert_parallel=False, use=answers, **options):
    first, *others = on_ranks(ranks, use, folder, enable_expert_parallel=enable_expert_parallel, **SMALL, **options)
    assert all(other == first for other in others)
    return use(reference_llm(folder, **SMALL, **options)), first


def assert_as_alone(*arguments, **options):
    alone, shared = alone_and_shared(*arguments, **options)
    assert [done.token_ids for done in shared] == [done.token_ids for done in alone]
    np.testing.assert_allclose(logprobs(shared), logprobs(alone), atol=1e-4, rtol=0)


def assert_as_alone_but_for_ties(*arguments, **options):
    """Where activations are quantized, one near a tie may round either way, which spoils the rest of its prompt."""
    prompts, sampling = random_prompts(*[2] * 9), greedy(2, prompt_logprobs=0)
    results = alone_and_shared(*arguments, use=lambda llm: llm.generate(prompts, sampling), **options)
    same = [
        alone.token_ids == shared.token_ids and np.abs(logprobs([alone]) - logprobs([shared])).max() < 1e-4
        for alone, shared in zip(*results, strict=True)
    ]
    assert np.median(same)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_each_model_gives_the_tokens_of_one_device(checkpoint, name, ranks):
    assert_as_alone(checkpoint(name), ranks)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in DENSE])
def test_so_it_does_with_whole_experts(checkpoint, name):
    assert_as_alone(checkpoint(name), 4, **BY_EXPERTS)


def test_a_rank_may_hold_none_of_the_vocabulary(tmp_path):
    folder = save_model(tmp_path, "llama", vocab_size=20, bos_token_id=0, eos_token_id=1, num_hidden_layers=1)
    assert_as_alone(folder, 4, use=lambda llm: llm.generate([0, 15, 16, 19], greedy(3, prompt_logprobs=0)))


@pytest.mark.parametrize(("ranks", "by_experts"), [(2, False), (4, True)])
@pytest.mark.parametrize("name", ["v3", "v32", "no_q_latent", "qwen3_next"])
def test_checkpoints_in_block_fp8(checkpoint, tmp_path, name, ranks, by_experts):
    assert_as_alone_but_for_ties(in_block_fp8(checkpoint(name), tmp_path)[0], ranks, by_experts)


@pytest.mark.parametrize(
    ("kind", "width", "by_experts"),
    [("dense", 192, False), ("dense", 384, False), ("moe", 256, False), ("moe", 128, True)],
)
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("fp8 dynamic", "gptq reordered")])
def test_each_family_of_quantized_checkpoints(tmp_path, family, kind, width, by_experts):
    # The dense model's shares end inside blocks of 128, and its MLP is padded, after half a block or a whole one.
    sizes = {"moe_intermediate_size" if kind == "moe" else "intermediate_size": width}
    write(tmp_path, kind, *FAMILIES[family], num_hidden_layers=1, **sizes)
    (assert_as_alone_but_for_ties if "fp8" in family else assert_as_alone)(tmp_path, 2, by_experts)


@pytest.mark.parametrize(("kind", "by_experts"), [("dense", False), ("moe", True)])
def test_packed_integers_with_zero_points(tmp_path, kind, by_experts):
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    write_compressed(tmp_path, kind, {"group": {"targets": ["Linear"], "weights": weights}})
    assert_as_alone(tmp_path, 4, by_experts)


def test_a_quantized_head_and_parts_that_run_side_by_side(tmp_path):
    write(tmp_path, "dense", GPTQ | {"lm_head": True}, gptq(4, 32), floats="k_proj", vocab_size=264)
    assert_as_alone(tmp_path, 4)


@pytest.mark.parametrize("by_experts", [False, True])
def test_gpt_oss_in_mxfp4(tmp_path, by_experts):
    folder = save_model(tmp_path, "gpt_oss", **json.loads(json.dumps(MODELS["gpt_oss"][1] | {"intermediate_size": 64})))
    test_windowed_models.pack_experts(folder)
    assert_as_alone(folder, 2, by_experts)


@pytest.mark.parametrize(("name", "by_experts"), [("tied", False), ("wide_experts", False), ("gpt_oss", True)])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_quantizing_on_load_gives_the_same_weights(checkpoint, name, by_experts, scheme):
    assert_as_alone(checkpoint(name), 2, by_experts, quantization=scheme)


def test_activations_that_are_scaled_by_token_take_a_scale_on_each_rank(checkpoint):
    """The tokens may then differ, but the result is no further from that of floats."""
    exact = answers(reference_llm(checkpoint("tied"), **SMALL))[0].prompt_logprobs[1:]
    alone, shared = (
        np.linalg.norm(np.subtract(done[0].prompt_logprobs[1:], exact))
        for done in alone_and_shared(checkpoint("tied"), 2, quantization="fp8")
    )
    assert 0 < shared < 1.5 * alone


@pytest.mark.parametrize(("name", "dtype"), [("llama", "int8_per_token_head"), ("llama", "nvfp4"), ("v32", "fp8")])
def test_quantized_caches(checkpoint, name, dtype):
    assert_as_alone_but_for_ties(checkpoint(name), 4, kv_cache_dtype=dtype)


def key_scales(llm):
    return llm.engine.runner.caches[-1].k_scale.tolist()


def test_each_rank_takes_the_scales_of_its_own_heads(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "scaled")
    edit_tensors(folder, {"model.layers.1.self_attn.k_scale": torch.tensor([0.25, 3.0])})
    assert on_ranks(4, key_scales, folder, kv_cache_dtype="fp8", **SMALL) == [[0.25], [0.25], [3.0], [3.0]]


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_measured_scales_cover_every_rank(checkpoint, name):
    alone, shared = alone_and_shared(
        checkpoint(name), 2, use=key_scales, kv_cache_dtype="fp8", calculate_kv_scales=True
    )
    assert shared == pytest.approx(alone[:1], rel=1e-4)


def test_penalties_top_logprobs_and_a_draft_model(checkpoint):
    def use(llm):
        sampling = SamplingParams(seed=1, max_tokens=6, repetition_penalty=1.5, logprobs=2, prompt_logprobs=0)
        return llm.generate(PROMPTS, sampling)

    assert_as_alone(checkpoint("llama"), 2, use=use, speculative_config={"model": checkpoint("tied")})


def test_ranks_agree_on_the_seeds_of_unseeded_requests(checkpoint):
    def use(llm):
        return [done.token_ids for done in llm.generate([[1], [1]], SamplingParams(max_tokens=8, temperature=5))]

    _, (first, second) = alone_and_shared(checkpoint("llama"), 2, use=use)
    assert first != second


@pytest.mark.parametrize("scheme", [None, "int4"])
@pytest.mark.parametrize("by_experts", [False, True])
def test_dummy_weights_have_the_shapes_of_real_ones_and_one_router(checkpoint, scheme, by_experts):
    folder = checkpoint("wide_experts" if scheme else "v3")
    options = {"quantization": scheme, "enable_expert_parallel": by_experts, **SMALL}

    def use(llm):
        assert np.isfinite(logprobs(answers(llm))).all()
        return llm.engine.runner.params

    def shapes(params):
        return [leaf.shape for leaf in jax.tree.leaves(params) if isinstance(leaf, np.ndarray)]

    first, second = on_ranks(2, use, folder, load_format="dummy", **options)
    assert shapes(first) == shapes(second) == shapes(on_ranks(2, use, folder, **options)[0])
    assert np.array_equal(first.layers[-1].mlp.router, second.layers[-1].mlp.router)
    assert not np.array_equal(first.head, second.head)


def shares_read(monkeypatch, folder, ranks, **options):
    """For each rank, the share of each tensor's bytes that it read."""
    take, counts = Checkpoint.take, collections.defaultdict(collections.Counter)

    def counted(self, name, *arguments):
        taken = take(self, name, *arguments)
        counts[threading.get_ident()][name] += taken.nbytes / take(self, name).nbytes
        return taken

    monkeypatch.setattr(Checkpoint, "take", counted)
    return on_ranks(ranks, lambda _: counts[threading.get_ident()], folder, **SMALL, **options)


@pytest.mark.parametrize("by_experts", [False, True])
@pytest.mark.parametrize("stored", [None, "fp8 blocks", "awq", "gptq 8", "modelopt nvfp4"])
def test_a_rank_reads_only_its_share(tmp_path, monkeypatch, stored, by_experts):
    sizes = {"moe_intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 128}
    write(tmp_path, "moe", *FAMILIES.get(stored, (None, None)), floats="lm_head" if stored else "", **sizes)
    first, second = shares_read(monkeypatch, tmp_path, 2, enable_expert_parallel=by_experts)
    assert len(first.keys() | second.keys()) >= 24
    for name in first.keys() | second.keys():
        is_common = re.search(r"norm|\.gate\.|scale_2|(q|k|v|gate|up)_proj.g_idx", name)
        expected = (1, 1) if is_common else (0.5, 0.5)
        if by_experts and ".experts." in name:
            expected = (1, 0) if int(name.split(".")[5]) < 2 else (0, 1)
        assert (first[name], second[name]) == expected, name


def test_a_rank_holds_what_the_estimate_says(checkpoint):
    def use(llm):
        params = llm.engine.runner.params._replace(rope_table=None, place=None)
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(params) if isinstance(leaf, np.ndarray))
        return held, weight_bytes(llm.config, None, 4), llm.engine.runner.caches[0].keys.shape[2]

    whole, _, _ = use(reference_llm(checkpoint("mixtral")))
    for held, estimate, kv_heads in on_ranks(4, use, checkpoint("mixtral")):
        assert held == estimate < 0.31 * whole and kv_heads == 1


def deepseek_v3(folder):
    """As published, but for the number of layers."""
    settings = DEEPSEEK_V3 | {"num_hidden_layers": 4, "quantization_config": BLOCKS}
    (folder / "config.json").write_text(json.dumps(settings))
    return Source.locate(folder, None, None, is_dummy=True)


def test_deepseek_v3_divides_among_8_and_with_whole_experts_among_32(tmp_path):
    source = deepseek_v3(tmp_path)
    assert source.sharded(8, False).config.own_q_heads == 16
    assert source.sharded(32, True).config.own_q_heads == 4
    message = "64 of the 2048 inputs of .*groups of 128. The sizes that work are 1, 2, 4, 8, 16; 32 does with enable_ex"
    with pytest.raises(ValueError, match=message):
        source.sharded(32, False)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tensor_parallel_size": 3}, "cannot be 3: it does not divide the 4 attention heads.* are 1, 2, 4$"),
        ({}, {"tensor_parallel_size": 8}, "cannot be 8: .* are 1, 2, 4$"),
        (
            {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 32},
            {"tensor_parallel_size": 6},
            "neither a divisor nor a multiple of the 4 KV heads. The sizes that work are 1, 2, 4, 12$",
        ),
        (
            {"num_local_experts": 6},
            {"tensor_parallel_size": 4, **BY_EXPERTS},
            "the 6 experts. The sizes that work are 1, 2; 4 does with enable_expert_parallel=False",
        ),
        ({"intermediate_size": 30}, {"tensor_parallel_size": 4}, "the 30 channels of an expert. .* are 1, 2; 4 does"),
        (
            {"intermediate_size": 512},
            {"tensor_parallel_size": 4, "quantization": "int4"},
            "64 of the 256 inputs of model.layers.0.self_attn.o_proj, .* groups of 128. .* are 1, 2$",
        ),
        ({"quantization_config": GPTQ | {"desc_act": True}}, {"tensor_parallel_size": 2}, "desc_act .* are 1$"),
        (
            {"model_type": "qwen3_next", "architectures": None, "linear_num_key_heads": 2},
            {"tensor_parallel_size": 4},
            "the 2 key heads of the recurrent layers. .* are 1, 2$",
        ),
        ({}, {"tensor_parallel_size": 0}, "tensor_parallel_size must be an integer of at least 1, got 0"),
        ({}, {"tensor_parallel_size": "2"}, "tensor_parallel_size must be an integer"),
        ({}, {"enable_expert_parallel": "no"}, "enable_expert_parallel must be True or False"),
        ({"model_type": "llama", "architectures": None}, BY_EXPERTS, "needs a model with experts, and this llama has"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_no_weights_at_hand(checkpoint, tmp_path, changes, options, message):
    shutil.copy(checkpoint("mixtral") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, message, **options)


def test_an_order_of_inputs_that_the_config_did_not_declare_is_refused(tmp_path):
    write(tmp_path, "moe", GPTQ, gptq(4, 32, order_seed=lambda name: name[-6:] * ("o_proj" in name)))
    with pytest.raises(ValueError, match="g_idx"):
        on_ranks(2, answers, tmp_path)
