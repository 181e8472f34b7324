"""Arrivals, cancellations, shared prefixes, preemption and the cache's size, on the reference ops."""

import dataclasses
import gc
import sys
from collections import Counter

import numpy as np
import pytest
from tiny_models import Oracle, ReferenceDevice, greedy, random_prompts, reference_llm, save_model, save_tokenizer

from benchmarks import scheduling
from gemel.models import SamplingParams
from gemel.models.engine.pages import Pages

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
PAGE_BYTES = 16 * 2 * 2 * 32 * 4
RECURRENT = {"state_size": 16, "hidden_size": 64, "intermediate_size": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("llama"), **TINY))


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mamba"), "mamba", **RECURRENT)


def tokens_run(llm):
    """Since the last call."""
    batches, llm.engine.runner.batches = llm.engine.runner.batches, []
    return sum(int((batch.slots >= 0).sum()) for batch in batches)


def assert_accounted(llm):
    """Every page has the users that it says, or is free. Every slot has one holder."""
    scheduler, limits = llm.engine.scheduler, llm.engine.limits
    held = Counter(page for request in scheduler.running for page in request.pages)
    assert scheduler.pages.users == [held[page] for page in range(limits.pages)]
    assert sorted([*held, *scheduler.pages.free]) == list(range(limits.pages))
    slots = [request.state_slot for request in scheduler.running]
    assert sorted(slots + scheduler.free_slots) == list(range(limits.max_num_seqs))


def assert_same(done, alone):
    """Or its beginning, if it was cancelled."""
    end = len(done.token_ids) if done.finish_reason == "cancelled" else None
    assert done.token_ids == alone.token_ids[:end]
    assert done.logprobs == pytest.approx(alone.logprobs[:end], abs=1e-4)
    if end is None:
        assert (done.text, done.finish_reason) == (alone.text, alone.finish_reason)
        assert (done.prompt_logprobs or []) == pytest.approx(alone.prompt_logprobs or [], abs=1e-4)


def random_request(draw, openings):
    prompt = openings[draw(len(openings))][: draw(1, 36)] + draw(256, size=draw(4)).tolist()
    extras = [{}, {}, {"n": 2}, {"frequency_penalty": 1.0, "repetition_penalty": 1.3}, {"prompt_logprobs": 0}]
    stops = draw(256, size=3).tolist()
    params = SamplingParams(seed=draw(99), temperature=draw(2), max_tokens=draw(1, 56), stop_token_ids=stops)
    return prompt, dataclasses.replace(params, **extras[draw(len(extras))])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_arrivals_cancellations_and_a_tiny_cache_leak_no_page_and_change_no_token(folder, seed, method):
    draw, openings = np.random.default_rng(seed).integers, random_prompts(36, 36, seed=seed)
    drafting = {"model": folder} if method == "draft_model" else {"prompt_lookup_min": 1}
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": (6, 24, 64)[seed], "num_gpu_blocks_override": 6}
    llm = reference_llm(folder, max_model_len=96, speculative_config=method and drafting, **limits)
    requests, finished, added = [random_request(draw, openings) for _ in range(14)], {}, 0
    waiting = iter(requests)
    with llm.queue() as queue:
        while queue or added < sum(params.n for _, params in requests):
            if (not queue or draw(2)) and (request := next(waiting, None)):
                added = queue.add(*request).stop
            if not draw(16):
                queue.cancel(draw(added))
            finished.update(queue.step())
            assert_accounted(llm)
    assert_accounted(llm)
    assert len(llm.engine.scheduler.pages.free) == 6 and llm.engine.scheduler.preemptions
    assert {done.finish_reason for done in finished.values()} >= {"cancelled", "length"}
    assert max((batch.slots >= 0).sum() for batch in llm.engine.runner.batches) <= limits["max_num_batched_tokens"]

    plain = reference_llm(folder, max_num_seqs=1, enable_prefix_caching=False)
    alone = plain.generate(*zip(*requests, strict=True))
    assert sorted(finished) == list(range(len(alone)))
    for number, done in finished.items():
        assert_same(done, alone[number])


def test_a_preempted_recurrent_request_starts_its_state_again(tmp_path):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 32, "mlp_only_layers": [0, 1]}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_experts": 2, "num_experts_per_tok": 1}
    folder = save_model(tmp_path, "qwen3_next", layer_types=["linear_attention", "full_attention"], **TINY, **sizes)
    llm, prompts = reference_llm(folder, num_gpu_blocks_override=4, max_num_seqs=3), random_prompts(14, 15, 3)
    Oracle(folder).assert_greedy(prompts, llm.generate(prompts, greedy(22)))
    assert llm.engine.scheduler.preemptions


def test_only_the_pages_of_an_equal_beginning_are_reused(folder):
    llm, [prompt, other] = reference_llm(folder), random_prompts(48, 48)
    [first] = llm.generate(prompt, greedy(18))
    assert tokens_run(llm) == 48 + 17
    # The last token is always run. A reply's pages serve the next turn. A page's own tokens are not enough.
    cases = [(prompt, 16), ([*prompt, 1], 1), (prompt[:40] + other, 56), (prompt + first.token_ids, 2)]
    for text, fresh in (*cases, (other[:16] + prompt[16:], 48)):
        Oracle(folder).assert_greedy([text], llm.generate(text, greedy(1)))
        assert tokens_run(llm) == fresh


def test_samples_share_their_prompt_even_in_one_step(folder):
    llm, prompts = reference_llm(folder, num_gpu_blocks_override=20), random_prompts(67, 2)
    params = SamplingParams(n=5, seed=1, max_tokens=3, ignore_eos=True)
    samples = llm.generate(prompts[0], params)
    assert len(llm.engine.runner.batches) == 3 and tokens_run(llm) == 64 + 5 * (3 + 2)
    for done in samples:
        expected = Oracle(folder).logprobs(prompts[0], done.token_ids)[range(3), done.token_ids]
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4)

    drawn = [done.token_ids for done in llm.generate(prompts, [params, dataclasses.replace(params, n=2)])]
    assert len(drawn) == 7 and drawn[:5] == [done.token_ids for done in samples]
    assert llm.generate(prompts[0], dataclasses.replace(params, n=1))[0].token_ids == drawn[0]
    samples += llm.generate(prompts[0], dataclasses.replace(params, seed=2))
    assert len({tuple(done.token_ids) for done in samples}) == 10


def test_unnamed_pages_are_taken_first_and_then_the_ends_of_the_oldest():
    pages = Pages(5)
    old, new = [pages.take() for _ in range(2)], [pages.take() for _ in range(3)]
    for page, name in zip(old + new, (b"a", b"ab", b"c", b"cd"), strict=False):
        pages.publish(page, name)
    pages.release(old)
    pages.release(new)
    assert [pages.take(), pages.take()] == [new[2], old[1]]
    assert (pages.find([b"a", b"ab"]), pages.find([b"c", b"cd"]), pages.find([b"ab", b"c"])) == (old[:1], new[:2], [])


def test_pages_that_a_failed_step_never_wrote_are_not_reused(folder, monkeypatch):
    llm, prompts = reference_llm(folder), random_prompts(40)
    with llm.queue() as queue:
        queue.add(prompts[0], greedy(2))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(llm.engine.runner, "launch", lambda *_: 1 / 0)
            queue.step()
        queue.add(prompts[0], greedy(2))
        (_, lost), (_, again) = queue
    assert (lost.finish_reason, lost.token_ids) == ("cancelled", [])
    Oracle(folder).assert_greedy(prompts, [again])


def test_a_queue_takes_conversations_and_cancels_what_is_left_at_its_end(folder):
    llm, conversation, pieces = reference_llm(folder), [{"role": "user", "content": "Hi"}], []
    with llm.queue(on_text=lambda number, text: pieces.append((number, text))) as queue:
        assert (queue.add("a", greedy(90, n=2)), queue.add(conversation, greedy(4))) == (range(2), range(2, 3))
        number, done = next(iter(queue))
        with pytest.raises(ValueError, match="number must be one that add returned, below 3, got 3"):
            queue.cancel(3)
        with pytest.raises(RuntimeError, match="from inside its own on_text callback or queue"):
            llm.release_cache()
    assert (number, done.token_ids) == (2, llm.chat(conversation, greedy(4))[0].token_ids)
    assert done.text == "".join(text for number, text in pieces if number == 2)
    assert [(number, done.finish_reason, len(done.token_ids)) for number, done in queue] == [
        (number, "cancelled", 4) for number in range(2)
    ]
    assert len(llm.engine.scheduler.pages.free) == llm.engine.limits.pages
    with pytest.raises(RuntimeError, match="this queue is closed"):
        queue.add("a")


def test_a_step_does_the_same_work_whatever_waits():
    def lines_run(requests):
        engine, events = scheduling.queued(requests), Counter()

        def count(frame, event, argument):
            events[event] += 1
            return count

        tracer = sys.gettrace()
        gc.disable()  # A collection runs other libraries' callbacks, whose lines would count.
        sys.settrace(count)
        try:
            for _ in range(120):
                engine.advance()
        finally:
            sys.settrace(tracer)
            gc.enable()
        assert engine.scheduler.waiting
        return events["line"]

    lines_run(1000)  # Lays out the buckets.
    assert lines_run(1000) == lines_run(10000) > 0


def test_the_cache_is_sized_from_a_budget(folder, monkeypatch):
    def pages(**budget):
        return reference_llm(folder, **budget).engine.limits.pages

    assert pages(kv_cache_memory_bytes=21 * PAGE_BYTES - 1) == 20
    weights = reference_llm(folder).source.footprint("float32", None).weights
    monkeypatch.setattr(ReferenceDevice, "free", 2 * (weights + 30 * PAGE_BYTES))
    assert pages(gpu_memory_utilization=0.5) == 30
    for budget in ({"gpu_memory_utilization": 0.1}, {"kv_cache_memory_bytes": 7 * PAGE_BYTES}):
        with pytest.raises(MemoryError, match=f"{next(iter(budget))} leaves .* at least {8 * PAGE_BYTES:,}.*max_model"):
            pages(**budget)


@pytest.mark.parametrize("option", [{"enable_prefix_caching": True}, {"speculative_config": {"method": "ngram"}}])
def test_a_recurrent_model_cannot_go_back(mamba, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs a cache of every token"):
        reference_llm(mamba, **option)


def test_requests_that_cannot_grow_fill_every_row(mamba):
    llm = reference_llm(mamba, max_num_seqs=4)
    llm.generate([[1]] * 4, greedy(2))
    assert len(llm.engine.runner.batches) == 2


def test_a_cancelled_request_streams_the_text_that_it_held_back(folder):
    llm, pieces = reference_llm(folder), []
    [free] = llm.generate("a", greedy(9))
    with llm.queue(on_text=lambda _, text: pieces.append(text)) as queue:
        queue.add("a", greedy(20, stop=free.text + "never"))
        for _ in range(6):
            queue.step()
        assert not pieces
        queue.cancel(0)
        [(_, done)] = queue
    assert pieces == [done.text]


def test_penalties_work_without_pages(mamba):
    [done] = reference_llm(mamba).generate([1, 2], greedy(12, repetition_penalty=1e6))
    assert len({1, 2, *done.token_ids}) == 14
