"""Models with a quantized cache, against transformers with its keys and values rounded."""

import jax
import numpy as np
import pytest
import torch
from kv_caches import ROUNDINGS, RoundedOracle, coding_llm, contents_of, save_uneven_model, scales_of
from test_models import compilations
from tiny_models import ReferenceDevice, edit_tensors, greedy, logits_of_every_token, random_prompts, save_model

from gemel.models import LLM
from gemel.models.engine.calibration import warm_up_prompt

QUANTIZED = [name for name in ROUNDINGS if name != "auto"]
# By layer, side and head. No two are a power of two apart, which would round alike, and the first clips.
SCALES = np.array([[[0.0013, 0.031], [0.047, 0.0057]], [[0.019, 0.0029], [0.067, 0.043]]], np.float32)
# What a checkpoint's scales become in each type of cache.
USED = {"fp8": SCALES, "fp8_e5m2": SCALES, "nvfp4": SCALES / 6}
# Two buckets: one token, and up to 16 of one prompt.
SMALL = {"dtype": "float32", "max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16}

each_backend = pytest.mark.parametrize("backend", ["jax", "torch"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_uneven_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """The same weights, with `SCALES` beside them."""
    folder = save_uneven_model(tmp_path_factory.mktemp("scaled"))
    names = [f"model.layers.{layer}.self_attn.{side}_scale" for layer in range(2) for side in "kv"]
    edit_tensors(folder, dict(zip(names, torch.from_numpy(SCALES).view(4, 2, 1, 1), strict=True)))
    return folder


def mistaken(scales):
    """Ignored, or on the wrong layer, side or head."""
    return [1, *(np.flip(scales, axis) for axis in range(3))]


def generate_and_judge(llm, folder, length=18):
    """Gives a function that checks the cache and the logprobs against a type of cache and its scales."""
    [prompt] = random_prompts(length)
    llm.engine.forget()
    [done] = llm.generate(prompt, greedy(3))

    def judge(cache_type, scales=1):
        logits = RoundedOracle(folder, cache_type, scales, contents_of(llm)).logits(prompt + done.token_ids[:-1])
        expected = logits[length - 1 :].log_softmax(1).max(1)
        assert done.token_ids == expected.indices.tolist()
        np.testing.assert_allclose(done.logprobs, expected.values, atol=1e-4, rtol=0)

    return judge


@pytest.mark.parametrize("cache_type", QUANTIZED)
@pytest.mark.parametrize("has_scales", [False, True])
def test_the_reference_ops_match_the_judge(plain, scaled, cache_type, has_scales):
    judge = generate_and_judge(coding_llm(scaled if has_scales else plain, kv_cache_dtype=cache_type), plain)
    judge(cache_type, USED.get(cache_type, 1) if has_scales else 1)


@pytest.mark.parametrize("cache_type", USED)
def test_the_judge_notices_scales_that_are_ignored_or_swapped(plain, scaled, cache_type):
    judge = generate_and_judge(coding_llm(scaled, kv_cache_dtype=cache_type), plain)
    for scales in mistaken(USED[cache_type]):
        with pytest.raises(AssertionError):
            judge(cache_type, scales)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gemma2", {"attn_logit_softcapping": 2.0}), ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2})],
)
def test_windows_caps_and_sinks_combine_with_scales(tmp_path, model_type, options):
    folder = save_uneven_model(tmp_path, model_type, head_dim=64, sliding_window=8, **options)
    llm = coding_llm(folder, kv_cache_dtype="fp8", calculate_kv_scales=True, **SMALL)
    generate_and_judge(llm, folder)("fp8", scales_of(llm))


@each_backend
def test_a_16_bit_model_heeds_its_scales(plain, scaled, backend):
    """Its own rounding tips many more values, so it needs only to be well nearer to the right judge."""
    llm = LLM(scaled, backend=backend, kv_cache_dtype="fp8", **SMALL | {"dtype": "bfloat16"})
    [prompt] = random_prompts(16)
    found = logits_of_every_token(llm, [prompt])
    judges = [RoundedOracle(plain, "fp8", scales) for scales in (SCALES, *mistaken(SCALES))]
    error, *faults = (np.linalg.norm(found - judge.logits(prompt).numpy()) for judge in judges)
    assert error < 0.6 * min(faults)


@each_backend
@pytest.mark.parametrize("cache_type", QUANTIZED)
def test_a_warm_model_matches_the_judge_without_compiling_or_moving_its_cache(plain, scaled, cache_type, backend):
    llm = LLM(scaled, backend=backend, kv_cache_dtype=cache_type, **SMALL)
    llm.warmup()
    addresses = llm.engine.runner.cache_addresses()
    with compilations() as seen:
        judge = generate_and_judge(llm, plain)
    assert not seen
    judge(cache_type, USED.get(cache_type, 1))
    assert llm.engine.runner.cache_addresses() == addresses


@pytest.mark.no_gpu
@pytest.mark.parametrize("cache_type", ["fp8", "int8_per_token_head", "nvfp4"])
def test_xla_keeps_no_second_cache(scaled, cache_type):
    """Addresses would miss a copy that is made and copied back within a step."""
    options = SMALL | {"dtype": "bfloat16", "max_num_batched_tokens": 1, "num_gpu_blocks_override": 2**16}
    llm = LLM(scaled, backend="jax", kv_cache_dtype=cache_type, **options)
    llm.engine.launcher.compile(llm.engine.limits.buckets)
    [program] = llm.engine.runner.programs.values()
    assert program.memory_analysis().temp_size_in_bytes < min(
        a.nbytes for a in llm.engine.runner.caches[0][:4] if a is not None
    )


@pytest.mark.parametrize("backend", ["reference", "jax", "torch"])
def test_measured_scales_are_fixed_before_any_request(plain, scaled, backend):
    llm = coding_llm(scaled, backend, kv_cache_dtype="fp8", calculate_kv_scales=True, **SMALL)
    peaks = RoundedOracle(plain).peaks([warm_up_prompt(llm.config.vocabulary, 32)]).max(2, keepdims=True)
    scales = scales_of(llm)
    np.testing.assert_allclose(scales, np.repeat(peaks / [[200], [100]], 2, axis=2), rtol=1e-4)
    generate_and_judge(llm, plain, length=5)("fp8", scales)
    llm.warmup()
    np.testing.assert_array_equal(scales_of(llm), scales)


def test_jax_keeps_its_scales_when_an_interrupt_loses_the_cache(scaled):
    llm = LLM(scaled, backend="jax", kv_cache_dtype="fp8", **SMALL | {"max_num_batched_tokens": 1})
    before = llm.generate([1, 2], greedy(2))
    for array in jax.tree.leaves(llm.engine.runner._held):
        array.delete()
    assert llm.generate([1, 2], greedy(2)) == before
    np.testing.assert_array_equal(scales_of(llm), SCALES)


@pytest.mark.parametrize(
    ("cache_type", "head_bytes"),
    [("auto", 256), ("fp8", 64), ("fp8_e5m2", 64), ("int8_per_token_head", 68), ("nvfp4", 36)],
)
def test_a_smaller_type_fits_more_tokens_in_the_same_bytes(plain, monkeypatch, cache_type, head_bytes):
    monkeypatch.setattr("gemel.models.memory.CACHE_BYTES", 2**20)
    llm = coding_llm(plain, kv_cache_dtype=cache_type)
    page_bytes = 16 * SCALES.size * head_bytes
    assert llm.engine.limits.pages == 2**20 // page_bytes
    held = sum(array.nbytes for cache in llm.engine.runner.caches for array in cache if array is not None)
    assert held == llm.engine.limits.pages * page_bytes


def test_a_cache_too_large_in_floats_fits_in_fp8(plain, monkeypatch):
    monkeypatch.setattr(ReferenceDevice, "free", 2**24)
    coding_llm(plain, kv_cache_dtype="fp8", num_gpu_blocks_override=1024)
    with pytest.raises(MemoryError):
        coding_llm(plain, num_gpu_blocks_override=1024)


@pytest.mark.parametrize("options", [{}, {"calculate_kv_scales": True}])
def test_dummy_weights_need_only_a_config(plain, tmp_path, options):
    (tmp_path / "config.json").write_bytes((plain / "config.json").read_bytes())
    [done] = coding_llm(tmp_path, load_format="dummy", kv_cache_dtype="fp8", **options).generate([1, 2], greedy(2))
    assert np.isfinite(done.logprobs).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype must be one of auto, fp8, .* got 'int8'"),
        ({"kv_scales": "a.json"}, r"kv_scales needs a kv_cache_dtype with static scales \(fp8, .* got 'auto'"),
        ({"kv_cache_dtype": "fp8_per_token_head", "calculate_kv_scales": True}, "calculate_kv_scales needs a"),
        ({"kv_cache_dtype": "fp8", "kv_scales": "a.json", "calculate_kv_scales": True}, "not both"),
        ({"kv_cache_dtype": "fp8", "calculate_kv_scales": "no"}, "must be True or False"),
        ({"kv_cache_dtype": "fp8", "kv_scales": {0: 1.0}}, "kv_scales must be the path of a file"),
        ({"kv_cache_dtype": "fp8", "kv_scales": "absent.json"}, "kv_scales: absent.json does not exist"),
        ({"kv_cache_dtype": "fp8", "kv_scales": "a.json", "load_format": "dummy"}, "'dummy' does not read"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_opened(tmp_path, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        LLM(tmp_path / "absent", **options)


def test_nvfp4_refuses_a_head_that_its_groups_do_not_fill(tmp_path):
    with pytest.raises(ValueError, match="needs a head size that 16 divides, got 24"):
        coding_llm(save_model(tmp_path, head_dim=24), kv_cache_dtype="nvfp4")
