"""The limits on what a checkpoint or a prompt may ask for. Each refusal is made under a cap on time and memory."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hostile import ESCAPES, capped, refused, safetensors_bytes, split_safetensors
from test_fuzzing import CONFIGS, SMALL
from tiny_models import edit_json, edit_tensors, greedy, reference_llm, save_model, save_tokenizer

from gemel.models.cli.prompt_file import read_lines
from gemel.models.engine.calibration import read_sample
from gemel.models.files.folder import SMALL_FILES
from gemel.models.loading.kv_scales import ScalesFile
from gemel.models.loading.source import Source
from gemel.models.quantization import patterns
from gemel.models.text import sandbox

INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
SLOW = "(.|.|..)*(.|.)*[!?]$"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("llama"), **SMALL))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def answer(folder):
    return reference_llm(folder).chat([{"role": "user", "content": "a"}], greedy(2))


def hollow(path, size, start=b""):
    """A large file that takes no room on the disk."""
    path.write_bytes(start)
    os.truncate(path, size)


def write_index(folder, file):
    names = split_safetensors(folder / WEIGHTS)[0].keys() - {"__metadata__"}
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, file)}))


def test_no_code_or_pickle_of_a_checkpoint_is_run(original, folder, tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name in ("custom", "jinja2", "json", "sitecustomize"):
        (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(folder / name, auto_map={"AutoConfig": "custom.A", "AutoTokenizer": ["custom.B", None]})
    expected = answer(original)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("sys.path", ["", os.getcwd(), *sys.path])
    sandbox._worker.stop()
    assert answer(".") == expected
    (folder / "pytorch_model.bin").replace(folder / WEIGHTS)
    with refused("not a safetensors file"):
        reference_llm(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_huge_file_is_not_read(folder, name):
    hollow(folder / name, 2**33)
    with refused(rf"{name} must be at most \d+ MiB"):
        reference_llm(folder)


@pytest.mark.parametrize("read", [read_lines, read_sample, ScalesFile.read])
def test_a_huge_file_of_the_users_is_not_read(tmp_path, read):
    hollow(tmp_path / "file", 2**33)
    with refused(r"file must be at most \d+ MiB"):
        read(tmp_path / "file")


def test_a_file_of_prompts_has_a_limit_on_lines(tmp_path):
    (tmp_path / "file").write_text("a\n" * (2**22 + 1))
    with refused("must have at most 4,194,304 lines"):
        read_lines(tmp_path / "file")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 100 + "]" * 100, "nested too deeply"),
        ("[" * 10**6, "nested too deeply"),
        ("[" + "[]," * 2**21 + "0]", "at most 4,194,304 values"),
        ("9" * 10**6, "an integer of 1,000,000 digits"),
    ],
    ids=["deep", "deeper", "dense", "digits"],
)
def test_json_has_limits(folder, value, message):
    (folder / "generation_config.json").write_text(f'{{"a": {"[" * 99}{"]" * 99}}}')
    reference_llm(folder)
    (folder / "generation_config.json").write_text(f'{{"a": {value}}}')
    with refused(f"generation_config.json: .*{message}"):
        reference_llm(folder)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"vocab_size": 10**8}, "vocab_size must be at most 4194304"),
        ("mamba", {"vocab_size": 10**8}, "vocab_size must be at most 4194304"),
        ("llama", {"hidden_size": 2**21}, "hidden_size must be at most 1048576"),
        ("llama", {"num_attention_heads": 2048}, "num_attention_heads must be at most 1024"),
        ("llama", {"max_position_embeddings": 10**400}, "max_position_embeddings must be at most 2147483647"),
        ("mistral", {"sliding_window": 2**31}, "sliding_window must be at most 2147483647"),
        ("llama", {"hidden_size": 2**20, "intermediate_size": 2**20}, "implies 24,.* GiB of weights"),
        ("deepseek_v3", {"num_hidden_layers": 10**6, "first_k_dense_replace": 10**6}, "layers must be at most 1024"),
        ("mixtral", {"num_hidden_layers": 1024, "num_local_experts": 1024}, "times num_hidden_layers must be at most"),
        ("qwen3_next", {"num_hidden_layers": 1024, "linear_num_value_heads": 1024}, "heads times num_hidden_layers"),
        ("mamba", {"expand": 1e308}, "expand must be a number from"),
        ("granitemoe", {"logits_scaling": 1e-320}, "logits_scaling must be a number from"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 1e308}}, "RoPE settings give no finite angles"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 1e-9}}, "must give 2 positions or more"),
        ("deepseek_v3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
    ],
)
def test_a_config_has_limits(folder, model_type, changes, message, load_format):
    (folder / "config.json").write_text(json.dumps(CONFIGS[model_type] | changes))
    with refused(f"config.json.*{message}"):
        reference_llm(folder, load_format=load_format)


def test_the_limits_are_above_a_model_of_trillions(tmp_path):
    sizes = {"num_hidden_layers": 126, "num_attention_heads": 256, "hidden_size": 32768, "vocab_size": 2**20}
    sizes |= {"num_local_experts": 1024, "moe_intermediate_size": 4096, "max_position_embeddings": 10**8}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["deepseek_v3"] | sizes))
    with capped():
        assert Source.locate(tmp_path, None, None, is_dummy=True).footprint("bfloat16", None).weights > 10**14


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fp8", "ignored_layers": [f"re:{SLOW}"]}, "takes too long"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {f"-:{SLOW}": {}}}, "takes too long"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": [f"re:{SLOW}"]}}}, "takes too long"),
        ({"quant_method": "fp8", "ignored_layers": ["re:((a{999}){999}){999}"]}, "with repeats written out"),
        ({"quant_method": "fp8", "ignored_layers": [f"re:{'(' * 40}a{')+' * 40}"]}, "with repeats written out"),
        ({"quant_method": "fp8", "ignored_layers": ["re:(?x)a{ 999 999 999}"]}, "verbose flag"),
        ({"quant_method": "fp8", "ignored_layers": ["re:"] * 10**5}, "at most 16,384 patterns"),
        ({"quant_method": "fp8", "ignored_layers": [f"re:{'(' * 9000}"]}, "not a regular expression"),
    ],
)
def test_a_pattern_cannot_hang_loading(folder, monkeypatch, settings, message):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.1)
    edit_json(folder / "config.json", quantization_config=settings)
    with refused(message):
        reference_llm(folder, load_format="dummy")


def test_overrides_do_not_multiply_the_other_settings(folder):
    many = {f"-{number}": {} for number in range(10**5)}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dict(list(many.items())[:5000]), **many}
    edit_json(folder / "config.json", quantization_config=settings)
    with capped():
        assert Source.locate(folder, None, None, is_dummy=True).scheme.scheme_of("lm_head").bits == 4


def test_slow_matches_add_up(monkeypatch):
    monkeypatch.setattr(patterns, "TOTAL_SECONDS", 0.1)
    slow = patterns.Patterns([SLOW])
    assert slow.first_match("12345") is None
    with refused("takes too long"):
        for number in range(10**5, 2 * 10**5):
            slow.first_match(str(number))


def test_headers_have_a_limit_in_all(folder, monkeypatch):
    shutil.copy(folder / WEIGHTS, folder / "a.safetensors")
    (folder / INDEX).write_text("{}")
    edit_json(folder / INDEX, weight_map={"lm_head.weight": WEIGHTS, "model.norm.weight": "a.safetensors"})
    with monkeypatch.context() as patch, refused("headers must be at most"):
        length = int.from_bytes((folder / WEIGHTS).read_bytes()[:8], "little")
        patch.setattr("gemel.models.files.checkpoint.MAX_HEADER_BYTES", length)
        reference_llm(folder)
    hollow(folder / "a.safetensors", 2**33, (2**32).to_bytes(8, "little"))
    with refused("a.safetensors: a checkpoint's headers must be at most 96 MiB in all"):
        reference_llm(folder)
    edit_json(folder / INDEX, weight_map={str(number): f"{number}.safetensors" for number in range(4097)})
    with refused("must name at most 4096 files"):
        reference_llm(folder)


@pytest.mark.parametrize("name", [ESCAPES, f"model.layers.{'9' * 5000}.a"], ids=["escapes", "long"])
def test_a_name_must_be_printable(folder, name):
    edit_tensors(folder, {name: torch.ones(1)})
    with refused(f"{WEIGHTS}: a name must be at most 512 printable characters"):
        reference_llm(folder)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": f"{name}.safetensors"}}))
    with refused(f"{INDEX}: a name must be"):
        reference_llm(folder)


def test_a_scale_of_an_unknown_dtype_is_named(folder):
    header, data = split_safetensors(folder / WEIGHTS)
    scale = {"dtype": "BOOL", "shape": [1], "data_offsets": [len(data), len(data) + 1]}
    (folder / WEIGHTS).write_bytes(safetensors_bytes(header | {"model.layers.0.self_attn.k_scale": scale}, data + b"1"))
    with refused("k_scale is BOOL"):
        reference_llm(folder, kv_cache_dtype="fp8")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer_config.json"])
def test_a_link_may_not_leave_the_folder(original, folder, name):
    (folder / "inner").mkdir()
    (folder / name).symlink_to((folder / name).rename(folder / "inner" / name))
    assert answer(folder) == answer(original)
    (folder / "inner" / name).unlink()
    with refused(f"{name} is a link to nothing"):
        reference_llm(folder)
    (folder / "inner" / name).symlink_to(original / name)
    with refused(f"{name} is a link out of the model's folder"):
        reference_llm(folder)


def test_an_index_may_not_leave_through_a_linked_folder(original, folder):
    (folder / "inner").symlink_to(original)
    write_index(folder, f"inner/{WEIGHTS}")
    with refused("is a link out of the model's folder"):
        reference_llm(folder)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_a_snapshot_of_links_loads_by_any_path(original, tmp_path, store):
    blobs, snapshot = shutil.copytree(original, tmp_path / store), tmp_path / "models--a--b/snapshots/commit"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(os.path.relpath(blob, snapshot))
    (tmp_path / "short").symlink_to(snapshot)
    assert answer(snapshot) == answer(tmp_path / "short") == answer(original)


def test_a_pipe_is_not_waited_for(folder):
    os.mkfifo(folder / "chat_template.jinja")
    with refused("chat_template.jinja is not a regular file"):
        reference_llm(folder)


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_clone_without_its_large_files_is_explained(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with refused(f"{name} is a Git LFS pointer"):
        reference_llm(folder)


def test_a_tokenizer_that_panics_is_an_error(folder):
    processor = json.loads((folder / "tokenizer.json").read_bytes())["post_processor"]
    edit_json(folder / "tokenizer.json", post_processor=processor | {"special_tokens": {}})
    with refused("tokenizer.json cannot encode this text"):
        reference_llm(folder).generate("a")


@pytest.mark.parametrize(
    ("length", "message"),
    [(2**24 - 99, "far more than fit in a max_model_len of 128"), (2**24 + 1, "at most 16,777,216")],
)
def test_a_huge_prompt_is_not_tokenized(original, length, message):
    llm = reference_llm(original)
    with refused(message):
        llm.generate("a" * length)
    with refused(message):
        llm.chat([{"role": "user", "content": "a" * length}])


def test_a_long_prompt_of_few_tokens_is_accepted(folder):
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "WhitespaceSplit"})
    [done] = reference_llm(folder).generate(("a" + " " * 5000) * 126, greedy(1))
    assert len(done.prompt_token_ids) == 127
