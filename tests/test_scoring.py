"""Penalties, `min_p`, logprobs and speculation, against transformers, on the reference ops and on both backends."""

import dataclasses
import shutil
from array import array

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_scheduling import TINY, assert_same
from tiny_models import VOCABULARY, Oracle, edit_tensors, greedy, random_prompts, reference_llm, save_model

from gemel.interop import reference
from gemel.models import LLM, SamplingParams
from gemel.models.engine.speculation import NgramDrafter, Speculation

ALL_AT_ONCE = {"repetition_penalty": 1.4, "frequency_penalty": -0.3, "presence_penalty": 0.5, "min_p": 0.3}
OPTIONS = [
    {"temperature": 0, "repetition_penalty": 0.5},
    {"temperature": 0, "repetition_penalty": 2},
    {"temperature": 0, "frequency_penalty": -2},
    {"temperature": 0.1, "presence_penalty": 2},
    {"temperature": 2, "min_p": 0.7},
    {"temperature": 0.7, "top_k": 30, "top_p": 0.8, **ALL_AT_ONCE},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), **TINY)


@pytest.fixture(scope="module")
def draft(folder, tmp_path_factory):
    """A model that often agrees."""
    draft, name = shutil.copytree(folder, tmp_path_factory.mktemp("draft") / "model"), "model.layers.1.mlp.down_proj"
    edit_tensors(draft, {f"{name}.weight": load_file(folder / "model.safetensors")[f"{name}.weight"] * 0.4})
    return draft


def expected_token(logits, prompt, reply, params):
    ids, scores = torch.tensor([prompt + reply]), logits[None].clone()
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(ids, scores)
    for token in set(reply):
        scores[0, token] -= params.frequency_penalty * reply.count(token) + params.presence_penalty
    if params.temperature:
        scores[transformers.MinPLogitsWarper(params.min_p)(ids, scores / params.temperature).isinf()] = -np.inf
    floats, ints = (params.temperature, params.top_p), (params.top_k, params.seed, len(reply))
    (temperature, top_p), (top_k, *noise) = np.float32(floats)[:, None], np.int32(ints)[:, None]
    return reference.sample(scores.numpy(), temperature, top_k, top_p, *noise)[0].item()


def assert_top(found, logprobs, count):
    for top, row in zip(found, logprobs, strict=True):
        best = row.topk(count)
        assert list(top) == best.indices.tolist()
        assert list(top.values()) == pytest.approx(best.values.tolist(), abs=1e-4)


def assert_as_specified(oracle, prompt, params, done):
    text, split = prompt + done.token_ids, len(prompt) - 1
    logits = oracle.logits(text)[:-1]
    logprobs = logits.log_softmax(-1)
    chosen = logprobs[range(len(logits)), text[1:]].tolist()
    drawn = [expected_token(row, prompt, done.token_ids[:i], params) for i, row in enumerate(logits[split:])]
    assert done.token_ids == drawn and len(drawn) == params.max_tokens
    assert done.logprobs == pytest.approx(chosen[split:], abs=1e-4)
    assert (done.top_logprobs is None) == (params.logprobs is None)
    assert (done.prompt_logprobs is None) == (done.prompt_top_logprobs is None) == (params.prompt_logprobs is None)
    if params.logprobs is not None:
        assert_top(done.top_logprobs, logprobs[split:], params.logprobs)
    if params.prompt_logprobs is not None:
        assert done.prompt_logprobs == pytest.approx([None, *chosen[:split]], abs=1e-4)
        assert_top(done.prompt_top_logprobs[1:], logprobs[:split], params.prompt_logprobs)


def assert_run_as_specified(llm, folder, prompts, params):
    oracle = Oracle(folder)
    for prompt, each, done in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert_as_specified(oracle, prompt, each, done)


@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_changes_the_draws_as_specified(folder, options):
    llm, prompts = reference_llm(folder, max_num_batched_tokens=20), random_prompts(60) * 2
    params = greedy(40, seed=3, **options)
    plain = dataclasses.replace(params, **{name: getattr(SamplingParams, name) for name in ALL_AT_ONCE})
    # The second never runs its first pages, and must still be penalized for their tokens.
    assert_run_as_specified(llm, folder, prompts, [plain, params])
    assert len({tuple(done.token_ids) for done in llm.generate(prompts, [plain, params])}) == 2


@pytest.mark.parametrize("budget", [7, 512])
def test_logprobs_match_transformers_in_any_chunks_and_past_a_cached_prefix(folder, budget):
    llm, prompts = reference_llm(folder, max_num_batched_tokens=budget), random_prompts(100, 1, 90, 5)
    llm.generate(prompts, greedy(1))
    wanted = [(20, 3), (0, 0), (None, 20), (1, None)]
    params = [greedy(3, temperature=1, seed=5, logprobs=top, prompt_logprobs=ahead) for top, ahead in wanted]
    assert_run_as_specified(llm, folder, prompts, params)


def test_more_logprobs_than_tokens_gives_them_all(folder):
    [done] = reference_llm(folder, max_logprobs=300).generate([1], greedy(1, logprobs=300))
    assert sorted(done.top_logprobs[0]) == list(range(VOCABULARY))


def test_requests_without_such_options_are_never_scored(folder):
    llm = reference_llm(folder)
    llm.generate([1, 2], greedy(3, temperature=1, top_k=5, top_p=0.5, logprobs=0))
    assert len(llm.engine.runner.events) == 2 * len(llm.engine.runner.batches)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation_gives_the_tokens_of_plain_decoding_in_fewer_steps(folder, draft, method):
    settings = {"model": draft} if method == "draft_model" else {"prompt_lookup_max": 1}
    llm, prompts = reference_llm(folder, speculative_config=settings | {"method": method}), random_prompts(30) * 7
    params = [greedy(40, seed=4, logprobs=2, **options) for options in (*OPTIONS, {"temperature": 1})]
    assert_run_as_specified(llm, folder, prompts, params)

    llm.engine.runner.batches.clear()
    repetitive = greedy(60, temperature=1, seed=1, presence_penalty=-2, top_k=3)
    assert_same(*llm.generate([1], repetitive), *reference_llm(folder).generate([1], repetitive))
    # Fewer still would mean that no draft was rejected.
    assert 13 < len(llm.engine.runner.batches) < 50


def test_a_perfect_draft_is_always_kept_and_a_stop_within_it_is_heeded(folder):
    llm = reference_llm(folder, speculative_config={"model": folder, "num_speculative_tokens": 3})
    params = greedy(41, temperature=1, seed=2)
    [free] = llm.generate([1, 2], params)
    assert len(llm.engine.runner.batches) == 1 + 40 // 4
    [stopped] = llm.generate([1, 2], dataclasses.replace(params, stop_token_ids=[free.token_ids[2]]))
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:3], "stop")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3], [7, 8, 9]),  # the longest match
        ([2, 3, 7, 2, 3, 8, 9, 2, 3], [8, 9, 2]),  # the latest of equals
        ([4, 5, 4, 5], [4, 5, 4]),
        ([1, 2, 3, 9, 3], []),
        ([1 << 8, 2 << 8, 0, 7, 1, 2], []),  # The same bytes lie across tokens.
        ([1, 2, 6, 1 << 8, 2 << 8, 0, 7, 1, 2], [6, 1 << 8, 2 << 8]),
        ([1], []),
    ],
)
def test_ngrams_continue_the_best_match(tokens, expected):
    assert list(NgramDrafter(Speculation.read({}))._continuation(array("i", tokens), 3)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("ngram", "speculative_config must be a dict"),
        ({"method": "eagle"}, "the method of speculative_config must be one of"),
        ({"tokens": 3}, "each key of speculative_config must be one of"),
        ({"method": "draft_model"}, 'must have a "model"'),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens must be an integer of at least 1"),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 2}, r"prompt_lookup_min \(3\) must be at most"),
    ],
)
def test_bad_speculation_is_named(folder, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        reference_llm(folder, speculative_config=settings)


def test_a_draft_model_must_fit_the_main_one(folder, tmp_path):
    with pytest.raises(ValueError, match="vocabulary of 261 tokens, got 300"):
        reference_llm(folder, speculative_config={"model": save_model(tmp_path, vocab_size=300, **TINY)})
    short = {"model": save_model(tmp_path, max_position_embeddings=64, **TINY)}
    with pytest.raises(ValueError, match=r"at most 64 \(the draft model's context\)"):
        reference_llm(folder, max_model_len=100, speculative_config=short)


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("speculates", [False, True])
def test_both_backends_score_share_and_speculate(folder, draft, backend, speculates):
    settings = {"model": draft, "num_speculative_tokens": 2} if speculates else None
    limits = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8}
    llm = LLM(folder, backend=backend, dtype="float32", speculative_config=settings, **limits)
    llm.engine.launcher.limits = dataclasses.replace(llm.engine.limits, shapes=((8, 2),))
    params = [greedy(5, seed=1, logprobs=3, prompt_logprobs=2, **OPTIONS[-1]), greedy(4, seed=2, **OPTIONS[2])]
    assert_run_as_specified(llm, folder, random_prompts(18) * 2, params)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_many_scorings_are_in_flight_at_once_with_a_real_vocabulary(tmp_path, backend):
    folder = save_model(tmp_path, vocab_size=151936, max_position_embeddings=512, **TINY)
    llm = LLM(folder, backend=backend, dtype="float32", max_num_seqs=4, max_num_batched_tokens=512)
    params = [greedy(6, seed=i, logprobs=1, prompt_logprobs=0, **each) for i, each in enumerate(OPTIONS)]
    assert_run_as_specified(llm, folder, random_prompts(300, 3, 200, 17, 450, 64), params)
