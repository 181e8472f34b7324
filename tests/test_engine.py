"""Buckets, stopping and argument checks. These are shared by the backends, so they run on the reference ops."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_models import BOS, Oracle, greedy, random_prompts, reference_llm, save_model, save_tokenizer

from gemel.models import SamplingParams
from gemel.models.limits import Limits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def llm(folder):
    return reference_llm(folder, max_num_seqs=4)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_num_seqs": 3, "max_num_batched_tokens": 7},
        {"max_num_seqs": 2, "max_num_batched_tokens": 2, "block_size": 32},
        {"num_gpu_blocks_override": 5},
    ],
)
def test_unequal_prompts_match_transformers_however_they_queue(folder, limits):
    prompts, lengths = random_prompts(1, 17, 70, 16, 2, 33, 15), [5, 1, 4, 17, 9, 2, 3]
    completions = reference_llm(folder, **limits).generate(prompts, [greedy(length) for length in lengths])
    assert [len(done.token_ids) for done in completions] == lengths
    Oracle(folder).assert_greedy(prompts, completions)


def test_the_default_limits_have_18_buckets_and_decodes_keep_a_token_per_sequence():
    limits = Limits(8192, 64, 2048, 16, pages=512)
    assert len(limits.buckets) == 18
    for tokens in range(1, 301):
        for sequences in range(1, min(tokens, 64) + 1):
            bucket = limits.bucket_for(tokens, sequences)
            assert tokens <= bucket.tokens <= max(2 * tokens, 128) and sequences <= bucket.sequences
            assert (bucket.tokens == bucket.sequences) == (tokens == sequences)


def test_padding_has_no_slots_queries_or_keys(llm):
    llm.generate(random_prompts(3, 2, 4), greedy(2))
    prefill, decode = llm.engine.runner.batches
    assert (prefill.slots >= 0).tolist() == [True] * 9 + [False] * 55
    assert (prefill.query_starts.tolist(), prefill.kv_lengths.tolist()) == ([0, 3, 5, 9, 9], [3, 2, 4, 0])
    assert (decode.query_starts.tolist(), decode.kv_lengths.tolist()) == ([0, 1, 2, 3, 3], [4, 3, 5, 0])


def test_a_step_is_launched_before_the_one_before_is_read(llm):
    llm.generate("a", greedy(3))
    assert llm.engine.runner.events == ["launch", "launch", "read", "launch", "read", "read"]


def test_a_stop_token_ends_the_ids_but_not_the_text(llm):
    [free] = llm.generate("Hello", greedy(8))
    stopped, other = llm.generate(["Hello"] * 2, [greedy(8, stop_token_ids=[free.token_ids[3]]), greedy(8)])
    assert (stopped.token_ids, len(stopped.logprobs), stopped.finish_reason) == (free.token_ids[:4], 4, "stop")
    assert (stopped.stop_reason, other.stop_reason) == (free.token_ids[3], None)
    assert stopped.prompt_token_ids == llm.tokenizer.encode("Hello", add_special_tokens=True)
    assert stopped.text == llm.tokenizer.decode(free.token_ids[:3])
    assert (other.token_ids, other.finish_reason) == (free.token_ids, "length")


def test_a_stop_string_cuts_the_text_and_is_never_streamed(llm):
    [free] = llm.generate("Hello", greedy(40))
    stop = next(pair for i in range(5, 30) if (pair := free.text[i : i + 2]).isascii())
    streamed = ["", ""]

    def on_text(index, text):
        streamed[index] += text

    stopped, other = llm.generate(["Hello"] * 2, [greedy(40, stop=stop), greedy(40)], on_text=on_text)
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")
    assert len(stopped.token_ids) < 40 and stopped.stop_reason == stop
    assert streamed == [stopped.text, other.text] and other.text == llm.tokenizer.decode(free.token_ids)


def test_generation_ends_when_the_context_is_full(llm):
    [done] = llm.generate(random_prompts(125), greedy(None))
    assert (len(done.token_ids), done.finish_reason) == (3, "length")


def test_a_seed_fixes_the_draws_in_any_batch_and_chunking(llm, folder):
    prompts, params = random_prompts(9, 20), SamplingParams(seed=7, max_tokens=8, top_k=50, top_p=0.9)
    [alone] = llm.generate(prompts[1], params)
    together = reference_llm(folder, max_num_seqs=2, max_num_batched_tokens=6).generate(prompts, params)
    assert together[1].token_ids == alone.token_ids
    assert [batch.steps[0] for batch in llm.engine.runner.batches] == list(range(8))


def test_other_seeds_and_no_seed_give_other_draws(llm):
    seeds = [0, 1, -1, 2**31, 2**32, 2**32 + 1, 2**64, -(2**200), np.int64(5), None, None]
    params = [SamplingParams(seed=seed, temperature=5, max_tokens=6, ignore_eos=True) for seed in seeds]
    assert len({tuple(done.token_ids) for done in llm.generate(["a"] * len(seeds), params)}) == len(seeds)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_filters_reach_the_sampler(llm, narrow):
    assert llm.generate("a", greedy(6, temperature=5, **narrow)) == llm.generate("a", greedy(6))


def test_prompts_may_be_text_ids_or_arrays(llm):
    ids = llm.tokenizer.encode("Hi", add_special_tokens=True)
    expected = llm.generate(["Hi"], greedy(2))
    for prompts in ("Hi", ids, [ids], np.array([ids]), (np.array(ids),)):
        assert llm.generate(prompts, greedy(2)) == expected
    assert llm.generate([]) == llm.chat([]) == []


def test_a_chat_is_its_rendered_template_with_one_bos(folder):
    llm = reference_llm(folder, enable_prefix_caching=False)
    conversation = [{"role": "user", "content": "Hi"}]
    [expected] = llm.generate("user: Hi\nassistant:", greedy(3))
    assert llm.chat(conversation, greedy(3)) == llm.chat([conversation], greedy(3)) == [expected]
    assert all(batch.token_ids.tolist().count(BOS) == 1 for batch in llm.engine.runner.batches[::3])


def test_without_a_tokenizer_only_ids_work(tmp_path):
    llm = reference_llm(save_model(tmp_path))
    assert llm.generate([1, 2], greedy(2))[0].text == ""
    with pytest.raises(ValueError, match="text prompts need a tokenizer"):
        llm.generate("a")
    with pytest.raises(ValueError, match="stop strings need a tokenizer"):
        llm.generate([1], greedy(2, stop="a"))
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat([{"role": "user", "content": "a"}])


def test_threads_take_turns_and_a_callback_cannot_reenter(llm):
    def answer(prompt):
        return llm.generate(prompt, greedy(6))

    with pytest.raises(RuntimeError, match="inside its own on_text"):
        llm.generate("a", greedy(6), on_text=lambda index, text: answer("b"))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, "abc")) == list(map(answer, "abc"))


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1], []], None, "prompt 1 is empty"),
        ([[1] * 128], None, "prompt 0 has 128 tokens.*max_model_len"),
        ([[1, 261]], None, "from 0 to 260, got 261"),
        ([[-1]], None, "got -1"),
        ([[1.5]], None, "got 1.5"),
        (["a\ud800"], None, "not valid Unicode"),
        ([None], None, "prompt 0 must be a list"),
        (None, None, "prompts must be a list"),
        (["a", "b"], [greedy(1)], "one for each of 2 prompts"),
        (["a"], greedy(1, stop_token_ids=[261]), "stop_token_ids must be token ids from 0 to 260, got 261"),
        (["a"], greedy(1, logprobs=21), r"logprobs must be at most the LLM's max_logprobs \(20\), got 21"),
        (["a"], greedy(1, prompt_logprobs=21), "prompt_logprobs must be at most"),
        (["a"], {"temperature": 0}, "sampling_params must be"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(llm, prompts, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        llm.generate(prompts, params)
    assert not llm.engine.runner.events


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        pytest.param("temperature", 10**400, id="temperature-huge"),
        ("top_k", 1.5),
        ("top_p", 2),
        ("n", 0),
        ("n", 10**9),
        ("min_p", 1.5),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("presence_penalty", float("inf")),
        ("logprobs", True),
        ("prompt_logprobs", -1),
        ("seed", "1"),
        ("max_tokens", 0),
        ("stop", [""]),
        ("stop_token_ids", 2),
        ("ignore_eos", "no"),
    ],
)
def test_bad_sampling_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        dataclasses.replace(SamplingParams(), **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"load_format": "pt"},
        {"block_size": 24},
        {"max_num_seqs": 0},
        {"max_num_batched_tokens": -1},
        {"max_model_len": 129},
        {"max_logprobs": 0},
        {"enable_prefix_caching": "no"},
        {"batch_invariant": 1},
        {"gpu_memory_utilization": 90},
        {"kv_cache_memory_bytes": "1G"},
        {"kv_cache_memory_bytes": 2**20, "num_gpu_blocks_override": 8},
        {"num_gpu_blocks_override": 2, "max_model_len": 33},
    ],
)
def test_bad_limits_are_named(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reference_llm(folder, **options)


def test_a_content_may_be_text_parts_and_nothing_else(llm):
    def ask(content):
        return llm.chat([{"role": "user", "content": content}], greedy(2))

    assert ask([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == ask("a\nb")
    for content in (None, [{"type": "image_url", "image_url": "cat.png"}]):
        with pytest.raises(ValueError, match="content of a user message must be a string or a list of text parts"):
            ask(content)
