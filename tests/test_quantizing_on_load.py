"""`LLM(..., quantization=...)`: what it computes, and how little of the device it takes."""

import weakref

import jax
import numpy as np
import pytest
import torch
import transformers
from quantized_models import FP8, MODELS, PROMPTS, expected_logits, float_model, projections, round_inputs_to_fp8
from tiny_models import (
    Oracle,
    ReferenceDevice,
    assert_refused,
    greedy,
    logits_of_every_token,
    random_prompts,
    reference_llm,
    save_model,
)

from benchmarks import perplexity
from gemel.models import LLM
from gemel.models.loading.params import weight_bytes
from gemel.models.quantization import on_load

each_scheme = pytest.mark.parametrize("scheme", on_load.SCHEMES)
each_kind = pytest.mark.parametrize("kind", ["dense", "moe"])
each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])


def rounded(weight, scheme, dtype):
    if scheme == "int4":
        groups = weight.unflatten(1, (-1, 64 if weight.shape[1] % 128 else 128))
        scales = ((groups.amax(2, True) - groups.amin(2, True)) / 15).to(dtype).float()
        zeros = (-groups.amin(2, True) / scales).round()
        return ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).flatten(1)
    scales = weight.abs().amax(1, True) / (448 if scheme == "fp8" else 127)
    return ((weight / scales).to(FP8).float() if scheme == "fp8" else (weight / scales).round()) * scales


def rounded_model(folder, kind, scheme, *, rounds_x=False, stored=torch.float32, **options):
    """Saves a float checkpoint, and returns transformers' model of it with the weights rounded."""
    model = float_model(folder, kind, stored=stored, **options)
    for linear in projections(model.model).values():
        linear.weight.data = rounded(linear.weight.data, scheme, stored)
        if rounds_x:
            round_inputs_to_fp8(linear)
    return model


def error(found, expected):
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def held_bytes(tree):
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


@each_scheme
@each_kind
def test_each_scheme_rounds_to_nearest(tmp_path, monkeypatch, kind, scheme):
    monkeypatch.setattr(on_load, "CHUNK_ELEMENTS", 128 * 256)
    model = rounded_model(tmp_path, kind, scheme, rounds_x=scheme == "fp8")
    llm = reference_llm(tmp_path, quantization=scheme)
    assert error(logits_of_every_token(llm, PROMPTS), expected_logits(model)) < 1e-3


@each_kind
def test_fp8_leaves_a_small_steps_activations_in_floats(tmp_path, kind):
    oracle = Oracle(rounded_model(tmp_path, kind, "fp8"))
    llm = reference_llm(tmp_path, quantization="fp8", max_num_batched_tokens=on_load.FLOAT_ROWS)
    oracle.assert_greedy(PROMPTS[:2], llm.generate(PROMPTS[:2], greedy(3)), atol=1e-3)


def test_stacked_experts_quantize_as_single_ones_do(tmp_path):
    single, stacked = (save_model(tmp_path / str(form), as_published=form, **MODELS["moe"]) for form in (True, False))
    found, expected = (logits_of_every_token(reference_llm(f, quantization="int4"), PROMPTS) for f in (stacked, single))
    np.testing.assert_array_equal(found, expected)


@each_backend
@pytest.mark.parametrize(("kind", "scheme"), [("moe", "fp8"), ("dense", "int8"), ("dense", "int4")])
def test_both_backends_quantize_and_generate(tmp_path, kind, scheme, backend):
    oracle = Oracle(rounded_model(tmp_path, kind, scheme, num_hidden_layers=1))
    llm = LLM(tmp_path, backend=backend, dtype="float32", quantization=scheme, max_num_batched_tokens=1)
    oracle.assert_greedy(PROMPTS[1:2], llm.generate(PROMPTS[1:2], greedy(2)), atol=1e-2)


@pytest.mark.gpu
@each_backend
@each_scheme
@each_kind
def test_each_scheme_generates_in_16_bits_on_a_gpu(tmp_path, kind, scheme, backend):
    oracle = Oracle(rounded_model(tmp_path, kind, scheme, stored=torch.bfloat16))
    llm = LLM(tmp_path, backend=backend, dtype="bfloat16", quantization=scheme, max_num_seqs=1)
    [prompt] = random_prompts(40)
    [done] = llm.generate(prompt, greedy(24))
    expected = oracle.logprobs(prompt, done.token_ids)
    drawn = expected[np.arange(24), done.token_ids]
    # Medians, since rounding sends the odd token to another expert.
    assert np.median(abs(drawn - done.logprobs)) < 0.1 and np.median(expected.max(1) - drawn) < 0.05


@each_scheme
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_device_never_holds_much_more_than_the_quantized_weights(tmp_path, monkeypatch, scheme, load_format):
    """With one layer of stacked experts, a float copy of either stack would show."""
    folder = save_model(tmp_path, "granitemoe", num_hidden_layers=1, num_local_experts=32, stored=torch.bfloat16)
    live, peaks = {}, []

    def counted(method):
        def allocate(*arguments):
            array = method(*arguments).copy()
            live[id(array)] = array.nbytes
            weakref.finalize(array, live.pop, id(array))
            peaks.append(sum(live.values()))
            return array

        return allocate

    for name in ("put", "uniform"):
        monkeypatch.setattr(ReferenceDevice, name, counted(getattr(ReferenceDevice, name)))
    llm = reference_llm(folder, dtype="bfloat16", quantization=scheme, load_format=load_format, max_model_len=16)
    held = held_bytes(llm.engine.runner.params)
    assert held <= max(peaks) < 1.02 * held
    assert held == pytest.approx(weight_bytes(llm.config, scheme, 2), rel=0.02)
    assert held < (0.31 if scheme == "int4" else 0.53) * weight_bytes(llm.config, None, 2)


def test_a_model_that_fits_only_quantized_loads(tmp_path, monkeypatch):
    folder = save_model(tmp_path)
    monkeypatch.setattr(ReferenceDevice, "free", 2**21)
    assert_refused(folder, "GiB of float32 weights", max_model_len=16)
    assert reference_llm(folder, quantization="int4", max_model_len=16).generate(PROMPTS[0], greedy(1))


def test_what_cannot_be_done_is_refused_before_any_weight_is_opened(tmp_path):
    transformers.LlamaConfig(intermediate_size=1000).save_pretrained(tmp_path)
    assert_refused(tmp_path, "quantization must be one of fp8, int8, int4 .* got 'awq'", quantization="awq")
    assert_refused(tmp_path, r"'int4' needs widths that are multiples of 16, got \[1000\]", quantization="int4")


def test_the_perplexity_benchmark_scores_a_text_as_transformers_does(tmp_path):
    folder, [text] = save_model(tmp_path), random_prompts(50)
    expected = Oracle(folder).logprobs(text[:1], text[1:])[np.arange(49), text[1:]]
    np.testing.assert_allclose(perplexity.logprobs(reference_llm(folder), text), expected, atol=1e-4)
