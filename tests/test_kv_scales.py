"""Where a cache's static scales come from: `gemel calibrate` and its file, and checkpoints."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from kv_caches import RoundedOracle, coding_llm, save_uneven_model, scales_of
from quantized_models import gptq, write, write_compressed
from safetensors.torch import load_file
from test_cli import command
from tiny_models import BOS, edit_json, edit_tensors, save_model, save_tokenizer

TEXT = "Tide tables, 1931.\nHigh water came at 4:07 — naïve crews left late.\n\n終わり!"
VERSION_1 = Path(__file__).parent / "fixtures" / "kv_scales_v1.json"
ATTENTION = "model.layers.{}.self_attn"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_uneven_model(tmp_path_factory.mktemp("uneven"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def gemel(monkeypatch, capsys, tmp_path):
    """Run the command in an empty folder but for `text.txt`."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    return command(monkeypatch, capsys)


@pytest.fixture
def calibrated(gemel, original):
    assert gemel("calibrate", original, "text.txt", "--per-head")[0] == 0
    return Path("kv_scales.json")


def peaks_in(path):
    return np.array([[layer["k_max"], layer["v_max"]] for layer in json.loads(Path(path).read_text())["layers"]])


def loaded_scales(folder, kv_cache_dtype="fp8", **options):
    return scales_of(coding_llm(folder, kv_cache_dtype=kv_cache_dtype, **options))


def assert_refused(folder, message, **options):
    with pytest.raises((ValueError, OSError), match=message) as caught:
        loaded_scales(folder, **options)
    assert "\n" not in str(caught.value)


def assert_fails_at_once(result, message):
    """With one line, and so before any progress."""
    status, out, err = result
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


@pytest.mark.parametrize("backend", ["reference", "jax", "torch"])
def test_calibration_finds_the_peaks_of_transformers(gemel, original, backend):
    options = ["--per-head", "--max-tokens", 23, "--max-model-len", 16, "--backend", backend, "--dtype", "float32"]
    status, out, err = gemel("calibrate", original, "text.txt", *options)
    assert (status, out) == (0, "")
    assert err.endswith("Wrote per-head scales for 2 layers to kv_scales.json, from 25 tokens\n")
    tokens = coding_llm(original).tokenizer.encode(TEXT, add_special_tokens=False)
    expected = RoundedOracle(original).peaks([[BOS, *tokens[:14]], [BOS, *tokens[14:23]]])
    np.testing.assert_allclose(peaks_in("kv_scales.json"), expected, rtol=1e-4)
    assert sorted(os.listdir()) == ["kv_scales.json", "text.txt"]


def test_a_tensors_peak_is_its_heads_largest(gemel, original, calibrated):
    gemel("calibrate", original, "text.txt", "-o", "tensor.json")
    np.testing.assert_array_equal(peaks_in("tensor.json"), peaks_in(calibrated).max(2, keepdims=True))
    expected = np.repeat(peaks_in("tensor.json") / 224, 2, axis=2)
    np.testing.assert_allclose(loaded_scales(original, kv_scales="tensor.json"), expected, rtol=1e-6)


@pytest.mark.parametrize(("cache_type", "code"), [("fp8_e4m3", 224), ("fp8_e5m2", 224), ("nvfp4", 1344)])
def test_one_file_serves_each_type_with_static_scales(original, calibrated, cache_type, code):
    scales = loaded_scales(original, cache_type, kv_scales=calibrated)
    np.testing.assert_allclose(scales, peaks_in(calibrated) / code, rtol=1e-6)


def test_generate_takes_the_caches_options(gemel, original, calibrated):
    def answer(*options):
        status, out, _ = gemel("generate", original, "abc", "--raw", "--max-tokens", 24, *options)
        assert status == 0
        return out

    nvfp4 = ["--kv-cache-dtype", "nvfp4"]
    answers = (
        answer(),
        answer(*nvfp4),
        answer(*nvfp4, "--kv-scales", calibrated),
        answer(*nvfp4, "--calculate-kv-scales"),
    )
    assert len(set(answers)) == 4


def test_a_head_of_zeros_gets_a_scale(gemel, folder):
    edit_tensors(folder, {f"{ATTENTION.format(1)}.v_proj.weight": torch.zeros(128, 256)})
    gemel("calibrate", folder, "text.txt")
    for source in ({"kv_scales": "kv_scales.json"}, {"calculate_kv_scales": True}):
        assert (loaded_scales(folder, **source) > 1e-10).all()


def save_fixed_model(folder):
    """Its weights come from no library's random numbers, so that they stay what the fixture was made for."""
    tensors = load_file(save_tokenizer(save_model(folder)) / "model.safetensors")
    for index, (name, tensor) in enumerate(sorted(tensors.items())):
        residues = (torch.arange(tensor.numel()) + index) ** 2 % 1021
        tensors[name] = ((residues - 510) / 4096 + ("norm" in name)).view_as(tensor)
    edit_tensors(folder, tensors)
    return folder


def test_a_file_of_version_1_opens(tmp_path):
    scales = loaded_scales(save_fixed_model(tmp_path), kv_scales=VERSION_1)
    np.testing.assert_allclose(scales, peaks_in(VERSION_1) / 224, rtol=1e-6)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"backend": "torch"}])
def test_the_same_checkpoint_is_accepted_however_it_is_loaded(original, folder, calibrated, options):
    expected = loaded_scales(original, kv_scales=calibrated)
    np.testing.assert_array_equal(loaded_scales(folder, kv_scales=calibrated, **options), expected)


def test_the_same_weights_are_accepted_in_other_shards(original, calibrated, tmp_path):
    RoundedOracle(original).model.save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    expected = loaded_scales(original, kv_scales=calibrated)
    np.testing.assert_array_equal(loaded_scales(tmp_path / "shards", kv_scales=calibrated), expected)


@pytest.mark.parametrize("module", ["layers.1.self_attn.v_proj", "layers.0.mlp.down_proj", "embed_tokens"])
def test_a_model_of_the_same_shape_is_refused(folder, calibrated, module):
    name = f"model.{module}.weight"
    edit_tensors(folder, {name: load_file(folder / "model.safetensors")[name] * 1.001})
    assert_refused(folder, r"made for another model, 'uneven\d*': the weights in .* differ", kv_scales=calibrated)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"num_hidden_layers": 1}, "2 layers, and .* has 1;"), ({"num_key_value_heads": 4}, "2 KV heads, and .* has 4;")],
)
def test_a_model_of_another_shape_is_refused(tmp_path, calibrated, sizes, message):
    assert_refused(save_model(tmp_path / "other", **sizes), message, kv_scales=calibrated)


def test_a_quantized_checkpoint_is_calibrated_and_told_from_others(gemel, tmp_path):
    for name, bits in (("four", 4), ("eight", 8)):
        write(tmp_path / name, "aligned", {"quant_method": "gptq", "bits": bits, "group_size": 128}, gptq(bits, 128))
    assert gemel("calibrate", save_tokenizer(tmp_path / "four"), "text.txt")[0] == 0
    assert loaded_scales(tmp_path / "four", kv_scales="kv_scales.json").shape == (2, 2, 2)
    assert_refused(tmp_path / "eight", "another model, 'four'", kv_scales="kv_scales.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_saved_by_other_editors_give_the_same(gemel, original, calibrated, encoding):
    Path("text.txt").write_text(TEXT + "\n", encoding=encoding, newline="\r\n")
    gemel("calibrate", original, "text.txt", "--per-head", "-o", "again.json")
    assert Path("again.json").read_bytes() == calibrated.read_bytes()
    Path("again.json").write_text(calibrated.read_text(), encoding=encoding, newline="\r\n")
    expected = loaded_scales(original, kv_scales=calibrated)
    np.testing.assert_array_equal(loaded_scales(original, kv_scales="again.json"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "text.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "text.txt holds no text"),
        ("naïve".encode("cp1252"), "text.txt is not UTF-8 text: invalid continuation byte at byte 2"),
        ("終わり".encode()[:-1], "unexpected end of data"),
        (b"PK\3\4\0\0", "text.txt is not text"),
    ],
)
def test_a_bad_text_is_named(gemel, original, content, message):
    Path("text.txt").write_bytes(content)
    assert_fails_at_once(gemel("calibrate", original, "text.txt"), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "absent.txt does not exist"),
        (["."], ". is not a regular file"),
        (["text.txt", "-o", "absent/scales.json"], "cannot write absent/scales.json: No such file or directory"),
        (["text.txt", "-o", "text.txt/scales.json"], "cannot write text.txt/scales.json: Not a directory"),
        (["text.txt", "-o", "."], "cannot write .: it is not a regular file"),
        (["text.txt", "-o", "x" * 300], "File name too long"),
        (["text.txt", "-o", "../cwd/text.txt"], "would overwrite TEXT_FILE"),
        (["text.txt", "--max-tokens", 0], "max_tokens must be an integer of at least 1"),
    ],
)
def test_a_bad_argument_is_found_before_the_work(gemel, original, arguments, message):
    assert_fails_at_once(gemel("calibrate", original, *arguments), message)
    assert os.listdir() == ["text.txt"]


@pytest.mark.parametrize(("step", "error"), [("fsync", OSError(28, "No space left")), ("replace", KeyboardInterrupt)])
def test_an_existing_file_survives_a_failed_write(gemel, original, calibrated, monkeypatch, step, error):
    def fail(*_):
        raise error

    before = calibrated.read_bytes()
    monkeypatch.setattr(os, step, fail)
    assert gemel("calibrate", original, "text.txt")[0] != 0
    assert calibrated.read_bytes() == before
    assert sorted(os.listdir()) == ["kv_scales.json", "text.txt"]


@pytest.mark.parametrize("step", ["gemel.models.cli.commands.measure_peaks", "os.fsync"])
def test_a_terminated_calibration_leaves_nothing(gemel, original, monkeypatch, step):
    monkeypatch.setattr(step, lambda *_, **__: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None))
    assert gemel("calibrate", original, "text.txt")[0] == 128 + signal.SIGTERM
    assert os.listdir() == ["text.txt"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_that_overflow_are_named_and_write_nothing(gemel, folder, calibrated, backend):
    before = calibrated.read_bytes()
    edit_tensors(folder, {f"{ATTENTION.format(1)}.v_proj.weight": torch.full((128, 256), 3e4)})
    options = ["--max-model-len", 8, "--max-tokens", 6, "--backend", backend, "--dtype", "float16"]
    status, _, err = gemel("calibrate", folder, "text.txt", *options)
    assert status == 1 and "the values of layer 1 hold NaN or infinity" in err
    assert calibrated.read_bytes() == before


def test_a_link_and_a_files_mode_are_kept(gemel, original, calibrated):
    calibrated.chmod(0o640)
    Path("link.json").symlink_to(calibrated)
    gemel("calibrate", original, "text.txt", "-o", "link.json")
    assert Path("link.json").is_symlink() and calibrated.stat().st_mode & 0o777 == 0o640
    assert peaks_in(calibrated).shape == (2, 2, 1)


def test_calibrating_needs_a_tokenizer(gemel, folder):
    (folder / "tokenizer.json").unlink()
    assert "needs a tokenizer.json" in gemel("calibrate", folder, "text.txt")[2]


def layers_with(v_max):
    return {"layers": [{"k_max": [1, 1], "v_max": [1, 1]}, {"k_max": [1, 1], "v_max": v_max}]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "layers": "new"}, "version 2 needs a newer Gemel"),
        ({"version": "1"}, "version must be an integer"),
        ({"version": None}, "version is missing"),
        ({"format": None}, "`gemel calibrate` did not write it"),
        ({"fingerprint": None}, "fingerprint must be a string"),
        ({"layers": []}, "layers must be a list with an object for each layer"),
        (layers_with(None), "v_max of layer 1 must be a list of numbers"),
        (layers_with([1]), "v_max of layer 1 has 1 numbers, but k_max of layer 0 has 2"),
        *((layers_with([1, bad]), "v_max of layer 1 must be a number from") for bad in (np.nan, np.inf, 0, -1, "1")),
    ],
)
def test_a_bad_entry_is_named_before_the_model_is_opened(tmp_path, changes, message):
    edit_json(path := Path(shutil.copy(VERSION_1, tmp_path)), **changes)
    assert_refused(tmp_path / "absent", f"kv_scales_v1.json: .*{message}", kv_scales=path)


@pytest.mark.parametrize(("length", "message"), [(0, "is empty"), (200, "is truncated"), (-3, "is truncated")])
def test_a_truncated_file_is_named(original, tmp_path, length, message):
    (tmp_path / "cut.json").write_bytes(VERSION_1.read_bytes()[:length])
    assert_refused(original, f"cut.json {message}", kv_scales=tmp_path / "cut.json")


@pytest.mark.no_gpu
@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
@pytest.mark.parametrize("groups", [{}, {"FP8_DYNAMIC": ["Linear"]}], ids=["alone", "with weights"])
def test_the_scales_that_compressed_tensors_writes(tmp_path, strategy, groups):
    write_compressed(
        tmp_path, "aligned", groups, kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": strategy}
    )
    names = [f"{ATTENTION.format(layer)}.{side}_scale" for layer in range(2) for side in "kv"]
    written = load_file(tmp_path / "model.safetensors")
    stored = {name: torch.rand_like(written[name]) + 0.01 for name in names}
    edit_tensors(tmp_path, stored)
    expected = torch.stack(list(stored.values())).view(2, 2, -1)
    assert expected.shape[2] == (1 if strategy == "tensor" else 2)
    np.testing.assert_array_equal(loaded_scales(tmp_path), expected.expand(2, 2, 2))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"k_proj.k_scale": 0.25, "v_proj.v_scale": 0.75}, [0.25, 0.75]),
        ({"kv_scale": 0.375}, [0.375, 0.375]),
        ({"kv_scale": 0.375, "k_scale": 3, "q_scale": 5}, [3, 0.375]),
        ({"v_scale": 0.75}, [1, 0.75]),
    ],
)
def test_other_spellings_of_a_checkpoints_scales(folder, stored, expected):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    edit_tensors(folder, {f"{ATTENTION.format(1)}.{n}": torch.tensor(s).bfloat16() for n, s in stored.items()})
    scales = np.repeat([[[1], [1]], np.c_[expected]], 2, axis=2)
    np.testing.assert_array_equal(loaded_scales(folder), scales)
    np.testing.assert_allclose(loaded_scales(folder, "nvfp4"), scales / 6, rtol=1e-6)


@pytest.mark.parametrize(
    ("scale", "scheme", "message"),
    [
        (0.0, None, "0.self_attn.k_scale: a scale must be a number from"),
        ([1, np.nan], None, "0.self_attn.k_scale: a scale must be .* got nan"),
        ([1.0] * 4, None, "must hold 1 scale or 2, one for each head, got 4"),
        (0.1, {"type": "int", "num_bits": 8}, "only symmetric fp8's scales are read; give kv_scales or"),
        (0.1, {"type": "float", "num_bits": 4}, "only symmetric fp8's scales are read"),
    ],
)
def test_a_checkpoints_bad_scales_matter_only_where_they_would_be_used(gemel, original, folder, scale, scheme, message):
    edit_tensors(folder, {f"{ATTENTION.format(0)}.k_scale": torch.tensor(scale)})
    if scheme:
        settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": scheme}
        edit_json(folder / "config.json", quantization_config=settings)
    assert_refused(folder, message)
    assert gemel("calibrate", folder, "text.txt")[0] == 0
    from_file = loaded_scales(folder, kv_scales="kv_scales.json")
    np.testing.assert_allclose(from_file[..., :1], peaks_in("kv_scales.json") / 224, rtol=1e-6)
    np.testing.assert_array_equal(*(loaded_scales(model, calculate_kv_scales=True) for model in (folder, original)))
    assert coding_llm(folder, kv_cache_dtype="fp8_per_token_head").engine.runner.caches[0].k_scale is None
