"""Models with a quantized cache, against transformers with its keys and values rounded."""

import jax
import numpy as np
import pytest
import torch
from kv_caches import ROUNDINGS, CodingDevice, RoundedOracle, coding_llm, save_uneven_model, scales_of
from test_models import compilations
from tiny_models import edit_tensors, greedy, logits_of_every_token, random_prompts, save_model

from gemel.models import LLM
from gemel.models.calibration import warm_up_prompt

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


def misjudged(folder, cache_type, scales):
    """Judges that stand for faults: no rounding, and scales that are ignored or on the wrong layer, side or head."""
    wrong = [1, *(np.flip(scales, axis) for axis in range(3) if np.shape(scales)[axis] > 1)] if np.ndim(scales) else []
    return [RoundedOracle(folder), *(RoundedOracle(folder, cache_type, each) for each in wrong)]


def assert_judged(found, expected_of, folder, cache_type, scales=1):
    """float32 noise can tip a value to its other neighbour, so the bar is a share of what each fault would cost."""
    error = np.linalg.norm(found - expected_of(RoundedOracle(folder, cache_type, scales)))
    faults = [np.linalg.norm(found - expected_of(judge)) for judge in misjudged(folder, cache_type, scales)]
    assert error < 0.15 * min(faults)


def assert_generates(llm, folder, cache_type, scales=1, length=18):
    [prompt] = random_prompts(length)
    [done] = llm.generate(prompt, greedy(4))

    def expected_of(judge):
        return judge.logprobs(prompt, done.token_ids)[np.arange(4), done.token_ids]

    assert_judged(np.array(done.logprobs), expected_of, folder, cache_type, scales)


@pytest.mark.parametrize("cache_type", QUANTIZED)
@pytest.mark.parametrize("has_scales", [False, True])
def test_logits_match_the_judge(plain, scaled, cache_type, has_scales):
    prompts = random_prompts(19, 1, 4)
    found = logits_of_every_token(coding_llm(scaled if has_scales else plain, kv_cache_dtype=cache_type), prompts)
    scales = USED.get(cache_type, 1) if has_scales else 1
    assert_judged(found, lambda judge: torch.cat(list(map(judge.logits, prompts))).numpy(), plain, cache_type, scales)


@each_backend
@pytest.mark.parametrize("cache_type", QUANTIZED)
def test_a_warm_model_matches_the_judge_without_compiling_or_moving_its_cache(plain, scaled, cache_type, backend):
    llm = LLM(scaled, backend=backend, kv_cache_dtype=cache_type, **SMALL)
    llm.warmup()
    addresses = llm.engine.runner.cache_addresses()
    with compilations() as seen:
        assert_generates(llm, plain, cache_type, USED.get(cache_type, 1))
    assert not seen
    assert llm.engine.runner.cache_addresses() == addresses


@pytest.mark.parametrize("cache_type", QUANTIZED)
def test_xla_keeps_no_second_cache(scaled, cache_type):
    """Addresses would miss a copy that is made and copied back within a step."""

    def scratch_bytes(pages):
        options = SMALL | {"dtype": "bfloat16", "max_num_batched_tokens": 1, "num_gpu_blocks_override": pages}
        llm = LLM(scaled, backend="jax", kv_cache_dtype=cache_type, **options)
        llm.warmup()
        [program] = llm.engine.runner.programs.values()
        return program.memory_analysis().temp_size_in_bytes, llm.engine.runner.caches[0].keys.nbytes

    scratch, keys = scratch_bytes(2**14)
    assert scratch < keys / 4


@pytest.mark.parametrize("backend", ["reference", "jax", "torch"])
def test_measured_scales_are_fixed_before_any_request(plain, scaled, backend):
    llm = coding_llm(scaled, backend, kv_cache_dtype="fp8", calculate_kv_scales=True, **SMALL)
    peaks = RoundedOracle(plain).peaks([warm_up_prompt(llm.config.vocabulary, 32)]).max(2, keepdims=True)
    scales = scales_of(llm)
    np.testing.assert_allclose(scales, np.repeat(peaks / [[200], [100]], 2, axis=2), rtol=1e-4)
    assert_generates(llm, plain, "fp8", scales[..., :1], length=5)
    llm.warmup()
    np.testing.assert_array_equal(scales_of(llm), scales)


def test_jax_keeps_its_scales_when_an_interrupt_loses_the_cache(scaled):
    llm = LLM(scaled, backend="jax", kv_cache_dtype="fp8", **SMALL | {"max_num_batched_tokens": 1})
    before = llm.generate([1, 2], greedy(2))
    for array in jax.tree.leaves(llm.engine.runner.caches):
        array.delete()
    assert llm.generate([1, 2], greedy(2)) == before
    np.testing.assert_array_equal(scales_of(llm), SCALES)


@pytest.mark.parametrize(
    ("cache_type", "head_bytes"),
    [("auto", 256), ("fp8", 64), ("fp8_e5m2", 64), ("int8_per_token_head", 68), ("nvfp4", 36)],
)
def test_a_smaller_type_fits_more_tokens_in_the_same_bytes(plain, monkeypatch, cache_type, head_bytes):
    monkeypatch.setattr("gemel.models.llm.CACHE_BYTES", 2**20)
    llm = coding_llm(plain, kv_cache_dtype=cache_type)
    page_bytes = 16 * SCALES.size * head_bytes
    assert llm.engine.limits.pages == 2**20 // page_bytes
    held = sum(array.nbytes for cache in llm.engine.runner.caches for array in cache.arrays())
    assert held == llm.engine.limits.pages * page_bytes


def test_a_cache_too_large_in_floats_fits_in_fp8(plain, monkeypatch):
    monkeypatch.setattr(CodingDevice, "free", 2**24)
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
