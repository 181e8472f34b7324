"""`LLM` in each framework, on the other's kernels."""

import functools

import pytest
from tiny_models import greedy, random_prompts, save_model

from gemel.models import LLM
from gemel.models.runners import backends

OWN = {"jax": "pallas", "torch": "triton"}
MODELS = {
    "qwen3": ({"head_dim": 32}, {"kv_cache_dtype": "fp8"}),
    "mixtral": ({"num_local_experts": 4, "num_experts_per_tok": 2}, {}),
    "mamba": ({}, {}),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: save_model(tmp_path_factory.mktemp(name), name, **MODELS[name][0]))


@pytest.mark.parametrize("model_type", MODELS)
def test_the_other_frameworks_kernels_give_the_same_tokens(checkpoint, model_type):
    def generate(backend, kernels):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32} | MODELS[model_type][1]
        llm = LLM(checkpoint(model_type), backend=backend, kernels=kernels, dtype="float32", **limits)
        assert llm.engine.runner.ops.rms_norm is llm.device.kernels.rms_norm
        assert (llm.device.kernels is backends.open_device(backend).kernels) == (kernels == OWN[backend])
        return llm.generate(random_prompts(9, 2), greedy(3))

    wanted = generate("jax", "pallas")
    for completions in (generate("jax", "triton"), generate("torch", "pallas")):
        for got, want in zip(completions, wanted, strict=True):
            assert got.token_ids == want.token_ids
            assert got.logprobs == pytest.approx(want.logprobs, abs=1e-3)


def test_kernels_alone_choose_their_own_framework(checkpoint):
    assert LLM(checkpoint("qwen3"), kernels="triton").backend == "torch"


def test_kernels_that_cannot_run_are_named(checkpoint, monkeypatch):
    with pytest.raises(ValueError, match="kernels must be one of pallas, triton, got 'cuda'"):
        LLM(checkpoint("qwen3"), backend="jax", kernels="cuda")
    monkeypatch.setattr(backends, "is_installed", lambda backend: backend == "jax")
    with pytest.raises(ImportError, match=r"kernels='triton' needs torch and triton; install gemel\[torch\]"):
        LLM(checkpoint("qwen3"), backend="jax", kernels="triton")
