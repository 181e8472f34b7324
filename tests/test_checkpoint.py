"""Reading checkpoints in the forms that publishers ship, and refusing broken ones in one line."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    EOS,
    Oracle,
    ReferenceDevice,
    assert_refused,
    edit_json,
    edit_tensors,
    greedy,
    random_prompts,
    reference_llm,
    save_model,
    save_tokenizer,
)

from gemel.models import SamplingParams

PROMPTS = random_prompts(21)
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return save_model(tmp_path / "sharded", shard_size="1MB")


def answer(folder, **options):
    return reference_llm(folder, **options).generate(PROMPTS, greedy(3))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
        {
            "original_max_position_embeddings": 8,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        },
        {"rope_parameters": {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.5}},
        {
            "original_max_position_embeddings": 32,
            "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 32, "long_factor": [7.0] * 32},
        },
    ],
)
def test_old_and_new_rope_settings_match_transformers(folder, rope):
    edit_json(folder / "config.json", remove=["rope_parameters", "head_dim"], **rope)
    Oracle(folder).assert_greedy(PROMPTS, answer(folder))


def test_scaling_added_to_a_new_config_keeps_its_base(folder):
    edit_json(
        folder / "config.json",
        rope_parameters={"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        rope_scaling={"type": "linear", "factor": 2},
    )
    rope = reference_llm(folder).config.rope
    assert (rope.base, rope.size, rope.context) == (500, 32, 256)


@pytest.mark.parametrize(
    ("entries", "on_gpu"),
    [({"torch_dtype": "float16"}, "float16"), ({"torch_dtype": "float16", "dtype": "bfloat16"}, "bfloat16")],
)
def test_auto_dtype_is_the_checkpoints_except_on_a_cpu(folder, monkeypatch, entries, on_gpu):
    edit_json(folder / "config.json", remove=["dtype"], **entries)
    assert reference_llm(folder).dtype == "float32"
    monkeypatch.setattr(ReferenceDevice, "is_cpu", False)
    assert reference_llm(folder).engine.runner.params.embedding.dtype.name == on_gpu


def test_a_tied_model_uses_a_stored_head_only_if_it_differs(folder):
    untied = answer(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert answer(folder) == untied
    edit_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    assert reference_llm(folder).engine.runner.params.head is None


def test_a_tied_model_may_store_only_its_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {"model.embed_tokens.weight": None})
    Oracle(folder).assert_greedy(PROMPTS, answer(folder))


def test_buffers_and_draft_layers_are_skipped(folder):
    expected = answer(folder)
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.layers.2.mlp.up_proj.weight"]
    edit_tensors(folder, dict.fromkeys(names, torch.ones(3)))
    assert answer(folder) == expected


def test_only_the_files_of_the_index_are_read(original, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 1
    (sharded / "consolidated.safetensors").write_bytes(b"a second copy")
    assert answer(save_tokenizer(sharded)) == answer(original)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_files_may_come_from_a_windows_editor(original, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    (folder / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", encoding=encoding, newline="\r\n")
    assert answer(folder) == answer(original)
    assert reference_llm(folder).chat_format.render([{"content": "a"}], None, {}) == "é\na"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({}, SamplingParams(temperature=0)),
        ({"do_sample": True}, SamplingParams()),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, SamplingParams(temperature=0.6, top_k=20)),
        ({"do_sample": False, "temperature": 0.6}, SamplingParams(temperature=0)),
        ({"min_p": 0.1, "repetition_penalty": 1.1}, SamplingParams(min_p=0.1, repetition_penalty=1.1)),
        ({"repetition_penalty": 1.1}, SamplingParams(temperature=0, repetition_penalty=1.1)),
    ],
)
def test_generation_config_suggests_the_sampling(folder, entries, expected):
    edit_json(folder / "generation_config.json", **entries)
    assert reference_llm(folder).default_sampling_params == expected


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_either_config_may_list_end_tokens(folder, name):
    [free] = answer(folder)
    edit_json(folder / name, eos_token_id=[EOS, free.token_ids[1]])
    if name == "config.json":
        (folder / "generation_config.json").unlink()
    [done] = reference_llm(folder).generate(PROMPTS)
    assert (done.token_ids, done.finish_reason) == (free.token_ids[:2], "stop")


def test_a_long_context_model_gets_a_modest_cache(folder, monkeypatch):
    edit_json(folder / "config.json", max_position_embeddings=131072)
    monkeypatch.setattr(ReferenceDevice, "free", 2**25)
    limits = reference_llm(folder).engine.limits
    assert limits.max_model_len == limits.pages * limits.block_size == 8192
    assert_refused(folder, "GiB of cache do not fit", max_model_len=131072)


def test_a_cache_past_a_cpus_memory_is_refused_before_it_is_made(folder, monkeypatch):
    monkeypatch.setattr(ReferenceDevice, "free", None)
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 4096, "SC_PAGE_SIZE": 4096}.get)
    reference_llm(folder, num_gpu_blocks_override=64)
    assert_refused(folder, "this machine's memory; lower .*num_gpu_blocks_override", num_gpu_blocks_override=4096)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported; Gemel runs llama, "),
        ({"rope_parameters": {"rope_type": "spiral"}}, "config.json: the RoPE kind .* got 'spiral'"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "needs a positive low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "one flat object"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be an integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most 1024"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"head_dim": 1024}, "head_dim must be from 16 to 512"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[192, 256\], but config.json implies \[64, 256\]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2.input_layernorm.weight and 8 more"),
    ],
)
def test_a_bad_config_is_refused(folder, entries, message):
    edit_json(folder / "config.json", **entries)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}, "q_proj.bias, unexplained by config.json"),
        ({NORM: torch.ones(256).to(torch.float8_e4m3fn)}, "model.norm.weight is F8_E4M3"),
    ],
)
def test_bad_tensors_are_refused(folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(len(data) * kept)])
    assert_refused(folder, f"{name} is truncated")


def test_a_missing_file_is_named(folder, sharded, tmp_path):
    assert_refused(tmp_path / "nowhere", "there is no folder")
    assert_refused(folder / "config.json", "is a file; give the folder")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "has neither model.safetensors nor")
    (folder / "config.json").unlink()
    assert_refused(folder, "config.json is missing")
    shard = min(sharded.glob("*.safetensors"))
    shard.unlink()
    assert_refused(sharded, f"{shard.name} is missing")


def test_an_index_must_stay_in_its_folder_and_tell_the_truth(folder, sharded):
    file_of = json.loads((sharded / INDEX).read_text())["weight_map"]
    for name in ["../model/model.safetensors", "..\\model.safetensors", str(folder / "model.safetensors"), "a.bin"]:
        edit_json(sharded / INDEX, weight_map={**file_of, NORM: name})
        assert_refused(sharded, "is not a .safetensors file inside the model's folder")
    edit_json(sharded / INDEX, weight_map={**file_of, NORM: min(set(file_of.values()) - {file_of[NORM]})})
    assert_refused(sharded, f"lacks {NORM}")


def test_the_hub_is_asked_only_for_the_indexed_weights(sharded, tmp_path, monkeypatch):
    snapshot, fetched = tmp_path / "commit", []
    shutil.copytree(sharded, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))

    def download(repository, name, revision):
        fetched.append((repository, name, revision))
        shutil.copy(sharded / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *arguments, **options: snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert answer("owner/name") == answer(sharded)
    assert fetched == [("owner/name", path.name, "commit") for path in sorted(sharded.glob("*.safetensors"))]


def test_a_hub_failure_is_one_line(monkeypatch):
    class ConnectError(Exception):
        """Like that of the Hub's HTTP library, it is no `OSError`."""

    def fail(*arguments, **options):
        raise ConnectError("no route\nand much advice")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert_refused("owner/name", "owner/name is not a folder, and cannot be fetched .*: no route$")
