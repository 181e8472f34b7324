"""Checkpoints that are published quantized: each family, dense and with experts, and the ones that must be refused."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import torch
from quantized_models import (
    FP8,
    PROMPTS,
    awq,
    by_input,
    expected_logits,
    fp8,
    gptq,
    nvfp4,
    save_tensors,
    write,
    write_compressed,
)
from safetensors.torch import load_file
from tiny_models import Oracle, assert_refused, edit_json, edit_tensors, greedy, logits_of_every_token, reference_llm

from gemel.models import LLM
from gemel.models.layers.quantized import Formats, Quantized, SideBySide

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
FAMILIES = {
    "fp8 blocks": (BLOCKS, fp8(128)),
    "fp8 dynamic": ({"quant_method": "fp8"}, fp8()),
    "fp8 static": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8(static=True)),
    "modelopt fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, fp8(static=True)),
    "modelopt nvfp4": (NVFP4, nvfp4),
    "awq": (AWQ, awq(64)),
    "gptq 2": (GPTQ | {"bits": 2, "format": "gptq_v2"}, gptq(2, 32, v2=True)),
    "gptq 3": (GPTQ | {"bits": 3, "group_size": 128}, gptq(3, 128)),
    "gptq 4 v2": (GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}, gptq(4, -1, v2=True)),
    "gptq 8": (GPTQ | {"bits": 8}, gptq(8, 32)),
    "gptq reordered": (GPTQ | {"desc_act": True}, gptq(4, 32, order_seed=by_input)),
}
Q_PROJ = "model.layers.0.self_attn.q_proj"

each_kind = pytest.mark.parametrize("kind", ["dense", "moe"])


def assert_matches(llm, expected):
    """An activation near a tie may round either way, which spoils the rest of its prompt a little."""
    errors = np.linalg.norm(logits_of_every_token(llm, PROMPTS) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    rounds_x = any(matrix.formats.x for matrix in matrices(llm))
    assert np.median(errors) < 1e-4 and errors.max() < (0.3 if rounds_x else 1e-4), errors


def matrices(llm):
    leaves = jax.tree.leaves(llm.engine.runner.params, is_leaf=lambda node: isinstance(node, Quantized))
    return [leaf for leaf in leaves if isinstance(leaf, Quantized)]


def layer(llm, index=0):
    return llm.engine.runner.params.layers[index]


@each_kind
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_its_dequantized_model(tmp_path, family, kind):
    model = write(tmp_path, kind, *FAMILIES[family])
    llm = reference_llm(tmp_path)
    assert len(matrices(llm)) == 8 and all(matrix.codes.itemsize == 1 for matrix in matrices(llm))
    assert_matches(llm, expected_logits(model))


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize(
    ("family", "kind"),
    [("fp8 blocks", "moe"), ("modelopt nvfp4", "dense"), ("awq", "dense"), ("gptq reordered", "moe")],
)
def test_both_backends_run_them(tmp_path, family, kind, backend):
    expected = expected_logits(write(tmp_path, kind, *FAMILIES[family], num_hidden_layers=1))
    llm = LLM(tmp_path, backend=backend, dtype="float32", max_num_seqs=8, max_num_batched_tokens=16)
    errors = np.linalg.norm(logits_of_every_token(llm, PROMPTS) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # The fp8 tensor cores sum in few bits, which moves the next product's activations across ties.
    assert np.median(errors) < (0.1 if "fp8" in family else 1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "weight_format"),
    [("aligned", {}, "fp8:128x128"), ("dense", {}, "fp8:128"), ("moe", {"moe_intermediate_size": 192}, "fp8:128")],
)
def test_block_scales_stay_blocks_only_if_the_fused_parts_end_on_one(tmp_path, kind, options, weight_format):
    model = write(tmp_path, kind, BLOCKS, fp8(128), **options)
    llm = reference_llm(tmp_path)
    gate_up = layer(llm).mlp.gate_up
    assert (gate_up if kind == "moe" else gate_up.weight).formats.weight == weight_format
    if kind == "moe":
        # Groups of 128 do not divide the experts' width, so none of their activations are quantized.
        for block in model.model.layers:
            for module in block.mlp.modules():
                module._forward_pre_hooks.clear()
    assert_matches(llm, expected_logits(model))


@pytest.mark.parametrize(
    ("settings", "encode", "floats"),
    [
        (AWQ | {"modules_to_not_convert": ["k_proj"]}, awq(64), "lm_head|k_proj"),
        (GPTQ | {"desc_act": True}, gptq(4, 32, order_seed=str), "lm_head"),
        (
            GPTQ | {"dynamic": {r"-:.*\.1\.mlp": {}, r"+:.*v_proj": {"bits": 8, "group_size": 64}}},
            lambda name, linear: (gptq(8, 64) if "v_proj" in name else gptq(4, 32))(name, linear),
            r"lm_head|\.1\.mlp",
        ),
    ],
    ids=["skipped", "other orders", "other schemes"],
)
def test_parts_that_cannot_fuse_run_side_by_side(tmp_path, settings, encode, floats):
    model = write(tmp_path, "dense", settings, encode, floats=floats)
    llm = reference_llm(tmp_path)
    assert isinstance(layer(llm).attention.qkv.weight, SideBySide)
    assert_matches(llm, expected_logits(model))


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_may_be_quantized(tmp_path, tied):
    model = write(tmp_path, "dense", GPTQ | {"lm_head": True}, gptq(4, 32), floats="^$", vocab_size=264)
    edit_json(tmp_path / "config.json", tie_word_embeddings=tied)
    llm = reference_llm(tmp_path)
    assert isinstance(llm.engine.runner.params.head, Quantized)
    assert_matches(llm, expected_logits(model))


def test_experts_may_be_stacked_on_disk(tmp_path):
    model = write(tmp_path, "moe", BLOCKS, fp8(128))
    tensors = load_file(tmp_path / "model.safetensors")
    for experts in (f"model.layers.{index}.mlp.experts" for index in range(2)):
        for stack, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            for suffix in ("", "_scale_inv"):
                each = [
                    [tensors.pop(f"{experts}.{index}.{part}.weight{suffix}") for part in parts] for index in range(4)
                ]
                tensors[f"{experts}.{stack}{suffix}"] = torch.stack(list(map(torch.cat, each)))
    save_tensors(tmp_path, tensors)
    assert_matches(reference_llm(tmp_path), expected_logits(model))


@pytest.mark.parametrize(
    ("file", "settings", "encode"),
    [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}, awq(64)),
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": True}, gptq(4, 32)),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}, nvfp4),
    ],
)
def test_settings_may_be_in_a_side_file(tmp_path, file, settings, encode):
    model = write(tmp_path, "dense", settings, encode, file=file)
    assert_matches(reference_llm(tmp_path), expected_logits(model))
    (tmp_path / file).write_text("{")
    assert_refused(tmp_path, f"{file} is truncated")


def test_a_side_file_supplies_what_the_config_leaves_out(tmp_path):
    model = write(tmp_path, "dense", GPTQ, gptq(4, 32, v2=True))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "gptq_v2"}))
    assert_matches(reference_llm(tmp_path), expected_logits(model))


@pytest.mark.parametrize(
    ("entry", "skipped"),
    [
        ("gate", []),
        ("model.layers.1", [4, 5, 6, 7]),
        ("model.layers.1*", [4, 5, 6, 7]),
        ("self_attn.o_proj", [1, 5]),
        ("*.0.mlp.*", [2, 3]),
        ("re:.*down_proj$", [3, 7]),
    ],
)
def test_without_weights_the_skip_list_says_what_stays_in_floats(tmp_path, entry, skipped):
    write(tmp_path, "dense", AWQ | {"modules_to_not_convert": [entry]}, awq(64))
    layers = reference_llm(tmp_path, load_format="dummy").engine.runner.params.layers
    linears = [linear for each in layers for linear in (each.attention.qkv, each.attention.o, *each.mlp)]
    assert [index for index, linear in enumerate(linears) if isinstance(linear.weight, np.ndarray)] == skipped


@pytest.mark.parametrize("family", ["fp8 blocks", "fp8 static", "modelopt nvfp4", "gptq 2"])
def test_dummy_weights_have_the_checkpoints_formats(tmp_path, family):
    write(tmp_path, "moe", *FAMILIES[family])
    real, dummy = reference_llm(tmp_path), reference_llm(tmp_path, load_format="dummy")
    for ours, theirs in zip(matrices(dummy), matrices(real), strict=True):
        assert ours.map(np.shape) == theirs.map(np.shape)
    assert 0.5 < logits_of_every_token(dummy, PROMPTS).std() < 2


def _int(bits, **options):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32, **options}


COMPRESSED = {
    "FP8": Formats("fp8:row", "fp8:tensor"),
    "FP8_DYNAMIC": Formats("fp8:row", "fp8:row"),
    "FP8_BLOCK": Formats("fp8:128x128", "fp8:128"),
    "W8A16": Formats("uint8:128"),
    "W4A16": Formats("uint4:128"),
    "W4A16_ASYM": Formats("uint4:128:asymmetric"),
    "NVFP4A16": Formats("nvfp4"),
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", ["aligned", "moe"])
@pytest.mark.parametrize("preset", COMPRESSED)
def test_what_compressed_tensors_writes_matches_transformers(tmp_path, preset, kind):
    expected = write_compressed(tmp_path, kind, {preset: ["Linear"]})
    llm = reference_llm(tmp_path)
    assert {matrix.formats for matrix in matrices(llm)} == {COMPRESSED[preset]}
    assert_matches(llm, expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", ["aligned", "moe"])
def test_int8_activations_match_within_their_rounding(tmp_path, kind):
    """compressed-tensors spreads a token over 127.5 steps each way, and the kernels over 127."""
    expected = write_compressed(tmp_path, kind, {"W8A8": ["Linear"]})
    llm = reference_llm(tmp_path)
    assert {matrix.formats for matrix in matrices(llm)} == {Formats("int8:row", "int8:row")}
    assert np.linalg.norm(logits_of_every_token(llm, PROMPTS) - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize("preset", ["NVFP4", "W4A8"])
def test_activations_stay_floats_under_4_bit_weights(tmp_path, preset):
    expected = write_compressed(tmp_path / "without", "aligned", {preset.removesuffix("A8") + "A16": ["Linear"]})
    write_compressed(tmp_path / "with", "aligned", {preset: ["Linear"]})
    assert_matches(reference_llm(tmp_path / "with"), expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_mixed_schemes_generate_as_transformers_does_from_the_same_files(tmp_path, backend):
    groups = {
        "rest": {"targets": ["Linear"], "weights": _int(4)},
        "mlp": {"targets": ["re:.*mlp"], "weights": _int(8, symmetric=False, strategy="channel", group_size=None)},
        "one": {"targets": ["model.layers.1.mlp.up_proj"], "weights": _int(2, symmetric=False)},
    }
    write_compressed(tmp_path, "aligned", groups, ignore=["lm_head", "re:.*0.self_attn.k_proj"])
    llm = LLM(tmp_path, backend=backend, dtype="float32", max_num_seqs=1, max_num_batched_tokens=1)
    Oracle(tmp_path).assert_greedy(PROMPTS[1:2], llm.generate(PROMPTS[1:2], greedy(2)), atol=1e-3)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    write(folder, "moe", *FAMILIES["gptq reordered"])
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_zero_biases_and_the_caches_scales_are_passed_over(original, folder):
    names = ["k_scale", "v_scale", "kv_scale", "k_proj.k_scale"]
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor(0.1) for name in names}
    edit_tensors(folder, {f"{Q_PROJ}.bias": torch.zeros(256), **scales})
    assert_matches(reference_llm(folder), logits_of_every_token(reference_llm(original), PROMPTS))


def compressed(weights=(), stored="pack-quantized", **settings):
    group = {"targets": ["Linear"], "weights": _int(4) | dict(weights)}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"0": group}, **settings}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported; it must be fp8 or "),
        ({"load_in_4bit": True}, "quant_method is missing"),
        ("awq", "quantization_config must be an object"),
        (AWQ | {"version": "gemv"}, "version 'gemv' is not supported"),
        (AWQ | {"bits": 3}, "bits 3 is not supported"),
        (AWQ | {"zero_point": False}, "zero_point False is not supported"),
        (AWQ | {"group_size": 0}, "group_size 0 is not supported"),
        (AWQ | {"group_size": "128"}, "group_size must be an integer"),
        (AWQ | {"modules_to_not_convert": "gate"}, "modules_to_not_convert must be a list of strings"),
        (GPTQ | {"bits": 5}, "bits 5 is not supported"),
        (GPTQ | {"group_size": 24}, "group_size 24 is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin' is not supported"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "is not a regular expression"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "experts must all be quantized alike, but .* is uint8"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt 'e5m2' is not supported"),
        (BLOCKS | {"weight_block_size": 128}, "weight_block_size must be a list of two"),
        (BLOCKS | {"activation_scheme": "static"}, "activation_scheme 'static' is not supported"),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ' is not supported"),
        (compressed(stored="marlin-24"), "format 'marlin-24' is not supported"),
        (compressed({"actorder": "group"}), "actorder 'group' is not supported"),
        (compressed({"num_bits": 5}), "num_bits 5 is not supported"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config is not supported"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config is not supported"),
        (compressed(config_groups={"0": {"targets": ["Embedding"], "weights": _int(4)}}), "target 'Embedding' is not"),
        (compressed(config_groups=None), "config_groups is missing"),
    ],
)
def test_a_bad_scheme_is_refused_before_any_weight_is_opened(original, tmp_path, settings, message):
    edit_json(shutil.copy(original / "config.json", tmp_path / "config.json"), quantization_config=settings)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q_PROJ}.qzeros": None}, f"lack {Q_PROJ}.qzeros$"),
        ({f"{Q_PROJ}.g_idx": None}, f"lack {Q_PROJ}.g_idx$"),
        ({f"{Q_PROJ}.g_idx": torch.zeros(256).int()}, "q_proj: g_idx must put 32 inputs in each group"),
        ({f"{Q_PROJ}.scales": torch.ones(4, 256)}, r"scales has shape \[4, 256\], but config.json implies \[8, 256\]"),
        ({f"{Q_PROJ}.scales": torch.full((8, 256), torch.nan)}, "q_proj: scales must be finite"),
        ({f"{Q_PROJ}.qweight": torch.ones(32, 256).to(FP8)}, "qweight is F8_E4M3, but config.json implies I32"),
        ({f"{Q_PROJ}.bias": torch.ones(256)}, "q_proj.bias, unexplained"),
        ({f"{Q_PROJ}.weight": torch.ones(256, 256)}, "q_proj.g_idx and 3 more, unexplained"),
        ({"model.layers.1.mlp.experts.2.up_proj.g_idx": torch.arange(256) // 32}, "layers.1: .* the same g_idx"),
    ],
)
def test_bad_tensors_are_refused(folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


def test_a_config_must_tell_the_truth_about_its_weights(folder, tmp_path):
    edit_json(folder / "config.json", quantization_config=AWQ | {"group_size": 32})
    assert_refused(folder, re.escape("qweight has shape [32, 256], but config.json implies [256, 32]"))
    write(tmp_path / "floats", "dense", AWQ, None, floats="")
    assert_refused(tmp_path / "floats", "says awq, but no weight is quantized")


def test_a_quantized_checkpoint_is_not_quantized_again(original):
    assert matrices(reference_llm(original, quantization="gptq"))
    assert_refused(original, "quantization 'int4' needs a float checkpoint, but .* is gptq", quantization="int4")
