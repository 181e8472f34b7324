"""Whole models on both backends, on the default device, against transformers."""

import contextlib
import functools
import gc

import jax
import numpy as np
import pytest
import torch
import transformers
import triton
from tiny_models import (
    Oracle,
    edit_json,
    greedy,
    logits_of_every_token,
    random_prompts,
    reference_llm,
    save_model,
    save_tokenizer,
)

from gemel.models import LLM, SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-3},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 7, "shard_size": "1MB"},
    "qwen2": {"tie_word_embeddings": True, "stored": torch.bfloat16},
    "qwen3": {"head_dim": 128, "stored": torch.float16, "rope_parameters": {"rope_theta": 1e6}},
}
# Three buckets: decoding one sequence, decoding two, and up to 16 tokens of prompts.
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16}

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = save_model(tmp_path_factory.mktemp(model_type), model_type, **MODELS[model_type])
        if model_type == "llama":  # As publishers write it, which transformers no longer does.
            old_style = {"rope_theta": 500000, "rope_scaling": LLAMA3_ROPE, "torch_dtype": "float32"}
            edit_json(folder / "config.json", remove=["rope_parameters", "dtype", "head_dim"], **old_style)
        return save_tokenizer(folder)

    return save


@pytest.fixture(scope="module")
def warm(checkpoint):
    @functools.cache
    def load(backend):
        llm = LLM(checkpoint("qwen3"), backend=backend, dtype="float32", **SMALL)
        llm.warmup()
        return llm

    yield load
    load.cache_clear()


@contextlib.contextmanager
def compilations():
    """Collect what XLA and Triton themselves report compiling."""
    seen = []

    def on_event(event, duration, **details):
        if "compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(on_event)
    try:
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = lambda **details: seen.append(details["repr"])
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(on_event)


def test_a_compilation_would_be_noticed():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1)
    assert seen


@each_backend
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_match_transformers(checkpoint, model_type, backend):
    prompts, oracle = random_prompts(19, 1, 4), Oracle(checkpoint(model_type))
    llm = LLM(checkpoint(model_type), backend=backend, dtype="float32", max_num_seqs=4, max_num_batched_tokens=32)
    expected = torch.cat([oracle.logits(prompt) for prompt in prompts])
    np.testing.assert_allclose(logits_of_every_token(llm, prompts), expected, atol=1e-4, rtol=0)


@each_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_are_as_close_as_those_of_transformers(checkpoint, dtype, backend):
    [prompt], oracle = random_prompts(16), Oracle(checkpoint("qwen2"))
    exact = oracle.logits(prompt).numpy()
    oracle.model.to(getattr(torch, dtype))
    their_error = np.linalg.norm(oracle.logits(prompt).float().numpy() - exact)
    llm = LLM(checkpoint("qwen2"), backend=backend, dtype=dtype, **SMALL)
    assert their_error / 10 < np.linalg.norm(logits_of_every_token(llm, [prompt]) - exact) < 1.5 * their_error


@each_backend
def test_a_warm_model_generates_without_compiling_or_moving_its_cache(checkpoint, warm, backend):
    llm, prompts = warm(backend), random_prompts(14, 21, 1)
    runner = llm.engine.runner
    programs, addresses = dict(runner.programs), runner.cache_addresses()
    with compilations() as seen:
        completions = llm.generate(prompts, [greedy(4), greedy(2), greedy(4)])
    Oracle(checkpoint("qwen3")).assert_greedy(prompts, completions)
    assert not seen
    assert runner.programs == programs and len(programs) == 3 + len(llm.engine.limits.scorings)
    assert runner.cache_addresses() == addresses


@each_backend
def test_a_seed_draws_the_same_tokens_on_every_backend(checkpoint, warm, backend):
    params = [
        SamplingParams(seed=2**40, temperature=1.5, top_k=40, max_tokens=3),
        SamplingParams(seed=-3, top_p=0.8, max_tokens=3),
    ]
    expected = reference_llm(checkpoint("qwen3")).generate(["a", "bc"], params)
    for done, wanted in zip(warm(backend).generate(["a", "bc"], params), expected, strict=True):
        assert (done.token_ids, done.text) == (wanted.token_ids, wanted.text)
        np.testing.assert_allclose(done.logprobs, wanted.logprobs, atol=1e-4)


@each_backend
def test_an_interrupted_model_stays_usable(checkpoint, warm, backend):
    def interrupt(index, text):
        raise KeyboardInterrupt

    llm, prompts = warm(backend), random_prompts(5)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b", "c"], greedy(20), on_text=interrupt)
    Oracle(checkpoint("qwen3")).assert_greedy(prompts, llm.generate(prompts, greedy(2)))


def test_jax_recovers_from_an_interrupt_that_loses_the_donated_cache(checkpoint, warm, monkeypatch):
    llm, prompts = warm("jax"), random_prompts(5)
    runner, bucket = llm.engine.runner, llm.engine.limits.bucket_for(5, 1)
    program = runner.programs[bucket]

    def run_then_interrupt(*arguments):
        program(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(runner.programs, bucket, run_then_interrupt)
        llm.generate(prompts, greedy(2))
    assert runner.caches[0].keys.is_deleted()
    Oracle(checkpoint("qwen3")).assert_greedy(prompts, llm.generate(prompts, greedy(2)))


@each_backend
def test_dummy_weights_need_only_a_config(checkpoint, tmp_path, backend):
    (tmp_path / "config.json").write_bytes((checkpoint("qwen3") / "config.json").read_bytes())
    llm = LLM(tmp_path, backend=backend, dtype="bfloat16", load_format="dummy", num_gpu_blocks_override=3, **SMALL)
    [done] = llm.generate([1, 2, 3], greedy(1))
    assert llm.engine.runner.caches[0].keys.shape == (3, 16, 2, 128)
    assert -np.log(llm.config.vocabulary) < done.logprobs[0] < 0


@pytest.mark.hub
@pytest.mark.parametrize(("backend", "max_tokens"), [("jax", 24), ("torch", 8)])
def test_smollm2_gives_the_greedy_tokens_of_transformers(backend, max_tokens):
    llm = LLM(SMOLLM2, backend=backend, dtype="float32", max_model_len=64, max_num_seqs=1, max_num_batched_tokens=4)
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2).encode("Once upon a")
    completions = llm.generate("Once upon a", greedy(max_tokens))
    assert len(completions[0].token_ids) == max_tokens
    Oracle(SMOLLM2).assert_greedy([prompt], completions)


@pytest.mark.gpu
@each_backend
def test_steps_replay_with_other_lengths_on_a_gpu(tmp_path, backend):
    folder = save_model(tmp_path, "qwen3", head_dim=128, max_position_embeddings=1024)
    llm = LLM(folder, backend=backend, dtype="float32", max_num_seqs=4, max_num_batched_tokens=128)
    assert not llm.device.is_cpu
    llm.warmup()
    addresses, oracle = llm.engine.runner.cache_addresses(), Oracle(folder)
    for lengths in [(700, 3, 64, 65, 1, 130), (17,), (255, 256, 2)]:
        prompts = random_prompts(*lengths)
        with compilations() as seen:
            completions = llm.generate(prompts, [greedy(5 + 4 * index) for index in range(len(prompts))])
        assert not seen
        oracle.assert_greedy(prompts, completions)
    assert llm.engine.runner.cache_addresses() == addresses


@pytest.fixture
def tf32_allowed():
    """`monkeypatch` would undo this by deleting the setting, which torch refuses."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32_allowed")
def test_graphs_captured_on_demand_ignore_the_callers_torch_settings(checkpoint):
    prompts = random_prompts(14, 21, 1)
    with torch.inference_mode(), torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        llm = LLM(checkpoint("qwen3"), backend="torch", dtype="float32", **SMALL)
        first = llm.generate(prompts[0], greedy(4))
    Oracle(checkpoint("qwen3")).assert_greedy(prompts, first + llm.generate(prompts[1:], greedy(4)))
    assert all(isinstance(graph, torch.cuda.CUDAGraph) for graph in llm.engine.runner.programs.values())
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.gpu
def test_torch_peaks_within_a_tenth_of_weights_and_cache(tmp_path):
    config = transformers.Qwen3Config(num_hidden_layers=4, intermediate_size=12288, num_key_value_heads=8)
    config.save_pretrained(tmp_path)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    llm = LLM(tmp_path, backend="torch", dtype="bfloat16", load_format="dummy", num_gpu_blocks_override=8192)
    llm.generate(random_prompts(3000, 5), greedy(4))
    runner = llm.engine.runner
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((runner.params, runner.caches)) if torch.is_tensor(leaf))
    assert torch.cuda.max_memory_allocated() - before < 1.1 * held
