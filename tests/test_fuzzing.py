"""Every reader, on seeded damage to a good file. It must work, or refuse in one clear line, within the caps."""

import functools
import json
import shutil
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import quantized_models
from effort import examples
from hostile import (
    ESCAPES,
    VALUES,
    assert_clear,
    capped,
    damaged,
    edited,
    read_or_refused,
    safetensors_bytes,
    spliced,
    split_safetensors,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny_models import SIZES, TEMPLATE, greedy, reference_llm, save_model, save_tokenizer

from gemel.interop import tuning
from gemel.models import SamplingParams
from gemel.models.architectures import MODEL_TYPES
from gemel.models.cli.prompt_file import Line, read_lines
from gemel.models.cli.results_file import ResultsFile
from gemel.models.engine.calibration import read_sample, split_sample
from gemel.models.files.checkpoint import Checkpoint
from gemel.models.files.store import STORED_DTYPES
from gemel.models.loading.kv_scales import ScalesFile, fingerprint, stored_ranges
from gemel.models.loading.source import Source
from gemel.models.quantization import SIDE_FILES

# Damaged weights and settings may well overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENTS = EXPERTS | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32}
LATENTS |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
LINEAR = {"head_dim": 16, "num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]}
OPTIONS = {
    **dict.fromkeys(["granitemoe", "mixtral", "qwen3_moe", "gpt_oss"], EXPERTS),
    **dict.fromkeys(["deepseek_v3", "kimi_k2"], LATENTS),
    "deepseek_v32": LATENTS | {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8},
    "kimi_linear": LATENTS | {"linear_attn_config": LINEAR},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 16, "time_step_limit": [0, 1]},
    "qwen3_next": EXPERTS | {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
CONFIGS = {
    name: {"model_type": name, **module.DEFAULTS, **SIZES, **SMALL, "num_hidden_layers": 2, **OPTIONS.get(name, {})}
    for name, module in MODEL_TYPES.items()
}
OTHER_KEYS = """architectures dtype hidden_act layer_types mlp_layer_types mlp_only_layers decoder_sparse_step
    sliding_window use_sliding_window rms_norm_eps rope_theta rope_parameters partial_rotary_factor attention_bias
    original_max_position_embeddings tie_word_embeddings num_experts embedding_multiplier logits_scaling
    attention_multiplier residual_multiplier quantization_config""".split()  # noqa: SIM905
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
ROPES = {
    "linear": {},
    "dynamic": {"alpha": 2, "max_trained_positions": 64},
    "llama3": {"low_freq_factor": 1, "high_freq_factor": 4},
    "yarn": {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "attention_factor": 1},
    "longrope": {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8},
    "proportional": {"partial_rotary_factor": 0.5},
}
GROUP = {
    "targets": ["Linear", "re:.*q_proj$"],
    "weights": {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "group", "group_size": 32},
    "input_activations": {"type": "int", "num_bits": 8, "dynamic": True, "strategy": "group", "group_size": 32},
}
QUANTIZATIONS = [
    {"quant_method": "fp8", "weight_block_size": [32, 32], "ignored_layers": ["lm_head", "*.o_proj", "re:.*gate"]},
    {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "modules_to_not_convert": ["lm_head"]},
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "dynamic": {"+:.*mlp": {"bits": 8}}},
    {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["a"]}},
    {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    *(
        {"quant_method": "compressed-tensors", "format": form, "config_groups": {"a": GROUP}, "ignore": ["lm_head"]}
        for form in ("int-quantized", "pack-quantized")
    ),
]
ENCODINGS = {
    "fp8": (QUANTIZATIONS[0], quantized_models.fp8(32)),
    "awq": (QUANTIZATIONS[1], quantized_models.awq(32)),
    "gptq": (QUANTIZATIONS[2] | {"desc_act": True, "dynamic": {}}, quantized_models.gptq(4, 32, order_seed=str)),
    "nvfp4": (QUANTIZATIONS[3], quantized_models.nvfp4),
}
TURNS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
ROOM = {"max_num_seqs": 1, "max_num_batched_tokens": 4}


def fuzz(usual):
    chosen = settings(
        max_examples=examples(usual),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(data=st.data())(test))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("llama"), **SMALL))


@pytest.fixture(scope="module")
def llm(folder):
    return reference_llm(folder, **ROOM)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ENCODINGS]
    for folder, encoding in zip(folders, ENCODINGS.values(), strict=True):
        quantized_models.write(folder, "aligned", *encoding, **SMALL)
    return folders


@contextmanager
def replaced(path, data):
    """Not in place, since the old file may be mapped."""
    kept = path.rename(path.with_name("kept"))
    path.write_bytes(data)
    try:
        yield
    finally:
        kept.replace(path)


def run(folder, **options):
    reference_llm(folder, **ROOM, **options).generate([0], greedy(1))


def run_config(folder, data):
    """On a machine of 16 MiB, so that whatever is accepted is quick to make."""
    (folder / "config.json").write_bytes(data)
    with mock.patch("os.sysconf", {"SC_PHYS_PAGES": 4096, "SC_PAGE_SIZE": 4096}.get):
        if Source.locate(folder, None, None, is_dummy=True).footprint("float32", None).slot < 2**24:
            run(folder, load_format="dummy", max_model_len=2)


def with_rope(model_type, rope):
    return json.dumps(CONFIGS[model_type] | {"rope_scaling": rope}).encode()


def with_quantization(model_type, quantization):
    return json.dumps(CONFIGS[model_type] | {"quantization_config": quantization}).encode()


def test_the_undamaged_files_run(tmp_path, quantized):
    for config in CONFIGS.values():
        run_config(tmp_path, json.dumps(config).encode())
    for kind, options in ROPES.items():
        run_config(tmp_path, with_rope("llama", {"type": kind, **STRETCH, **options}))
    for quantization in QUANTIZATIONS:
        run_config(tmp_path, with_quantization("mixtral", quantization))
    for folder in quantized:
        run(folder)


@fuzz(300)
def test_config(tmp_path, data):
    content = data.draw(damaged(CONFIGS[data.draw(st.sampled_from(list(CONFIGS)))], OTHER_KEYS))
    with read_or_refused("config.json"):
        run_config(tmp_path, content)


@fuzz(100)
def test_rope_settings(tmp_path, data):
    kind = data.draw(st.sampled_from(list(ROPES)))
    rope = data.draw(edited({"type": kind, **STRETCH, **ROPES[kind]}))
    with read_or_refused("config.json"):
        run_config(tmp_path, with_rope(data.draw(st.sampled_from(["llama", "deepseek_v3"])), rope))


@fuzz(100)
def test_quantization_settings(tmp_path, data):
    words = st.sampled_from(["float", "tensor", "channel", "block", "static", "FP8", "gptq_v2", "awq", 4, 8, 64])
    quantization = data.draw(edited(data.draw(st.sampled_from(QUANTIZATIONS)), values=VALUES | words))
    with read_or_refused("config.json", "model.layers.", "lm_head"):
        run_config(
            tmp_path, with_quantization(data.draw(st.sampled_from(["llama", "mixtral", "gpt_oss"])), quantization)
        )


@fuzz(40)
def test_quantization_side_file(tmp_path, data):
    name = data.draw(st.sampled_from(list(SIDE_FILES)))
    [original] = (each for each in QUANTIZATIONS if each["quant_method"] == SIDE_FILES[name])
    (folder := tmp_path / name).mkdir(exist_ok=True)
    (folder / name).write_bytes(data.draw(damaged(original)))
    with read_or_refused(folder / name, "config.json or", "model.layers.", "lm_head"):
        run_config(folder, with_quantization("llama", data.draw(st.sampled_from([None, original]))))


@fuzz(60)
def test_generation_config(folder, data):
    original = {"eos_token_id": [1, 2], "do_sample": True, "temperature": 0.5, "top_k": 5, "top_p": 0.9}
    content = data.draw(damaged(original, ["min_p", "repetition_penalty"]))
    with replaced(folder / "generation_config.json", content), read_or_refused("generation_config.json"):
        llm = reference_llm(folder, max_model_len=3, **ROOM)
        llm.generate([1])


@fuzz(150)
def test_safetensors(folder, quantized, data):
    path = data.draw(st.sampled_from([folder, *quantized])) / "model.safetensors"
    header, values = split_safetensors(path)
    name = data.draw(st.sampled_from(sorted(header.keys() - {"__metadata__"})))
    start, end = header[name]["data_offsets"]
    # These keep the offsets true, so that they get past the library's checks to ours.
    widths = {dtype: np.dtype(kind).itemsize for dtype, kind in STORED_DTYPES.items()}
    widths |= {"BOOL": 1, "F8_E5M2": 1, "U16": 2, "C64": 8}
    retyped = st.sampled_from(list(widths)).map(
        lambda dtype: {"dtype": dtype, "shape": [(end - start) // widths[dtype]]}
    )
    reshaped = st.permutations([*header[name]["shape"], 1]).map(lambda shape: {"shape": shape})
    names = st.sampled_from([ESCAPES, "", f"model.layers.{'9' * 5000}.a", "model.layers.0.self_attn.k_scale"])
    others = {key: entry for key, entry in header.items() if key != name}
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    headers = st.one_of(
        edited(header),
        (retyped | reshaped).map(lambda change: header | {name: header[name] | change}),
        names.map(lambda new: others | {new: header[name]}),
        names.map(lambda new: header | {new: empty}),
    )
    filled = st.binary(min_size=1, max_size=4).map(lambda fill: (fill * (end - start))[: end - start])
    content = data.draw(
        headers.map(lambda new: safetensors_bytes(new, values))
        | filled.map(lambda new: safetensors_bytes(header, values[:start] + new + values[end:]))
        | spliced(path.read_bytes(), within=2000)
    )
    with replaced(path, content):
        with read_or_refused(path.parent, "model.layers.", "lm_head"):
            run(path.parent)
        with read_or_refused(path.parent):
            source = Source.locate(path.parent, None, None, is_dummy=False)
            fingerprint(Checkpoint(source.folder))
            stored_ranges(source.folder, source.config)


@fuzz(60)
def test_index(folder, tmp_path, data):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    names = split_safetensors(folder / "model.safetensors")[0].keys() - {"__metadata__"}
    paths = st.lists(st.sampled_from(["/", "\\", ".", "..", "C:", "a" * 300, "\0", ESCAPES, "config.json"]), max_size=3)
    files = paths.map(lambda parts: "".join(parts) + "model.safetensors")
    original = {"weight_map": dict.fromkeys(sorted(names), "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_bytes(data.draw(damaged(original, values=files | VALUES)))
    with read_or_refused(tmp_path):
        run(tmp_path)


@fuzz(100)
def test_tokenizer_files(folder, data):
    path = folder / data.draw(st.sampled_from(["tokenizer.json", "tokenizer_config.json"]))
    original = json.loads(path.read_bytes())
    if "model" in original:
        original["model"]["vocab"] = {"a": 0, "s": 1, "as": 2}
        original["model"]["merges"] = [["a", "s"]]
    elif data.draw(st.booleans()):
        original["chat_template"] = [{"name": "default", "template": TEMPLATE}]
    with replaced(path, data.draw(damaged(original))), read_or_refused(path.name, "chat template", "prompt"):
        llm = reference_llm(folder, **ROOM)
        llm.generate("as", greedy(2))
        llm.prompter.encode_chat("prompt", TURNS)


@fuzz(150)
def test_chat_template(llm, data):
    atoms = st.sampled_from(["messages", "bos_token", "tools", "self", "range", "2", "10**10", "'%9s'", "'\\x1b[2J'"])
    forms = ["{} * {}", "{} % {}", "{} ~ {}", "{}[{}]", "{}({})", "[{}, {}]", "{} | center({})", "{} | join({})"]
    forms += ["{} | tojson(indent={})", "{}.__class__ or {}", "raise_exception({}) or {}", "strftime_now({}) ~ {}"]

    def combined(parts):
        return st.builds(lambda form, *pair: f"({form.format(*pair)})", st.sampled_from(forms), parts, parts)

    statements = ["{{ E }}", "{% set a = E %}", "{% for a in E %}a{% endfor %}", "{% include E %}"]
    programs = st.builds(
        lambda statement, expression: statement.replace("E", expression),
        st.sampled_from(statements),
        st.recursive(atoms, combined, max_leaves=5),
    )
    template = data.draw(programs | spliced(TEMPLATE.encode()).map(lambda text: text.decode(errors="surrogateescape")))
    with mock.patch("gemel.models.text.sandbox.MAX_SECONDS", 0.5), read_or_refused("chat template", "prompt"):
        llm.prompter.encode_chat("prompt", TURNS, chat_template=template)


@fuzz(300)
def test_prompt_file(llm, tmp_path, data):
    chat = {"messages": TURNS, "tools": [{"name": "a"}], "chat_template_kwargs": {"a": 1}}
    original = data.draw(st.sampled_from([chat, {"prompt": "a", "stop": ["b"]}, {"prompt": [1, 2], "id": [1]}]))
    path = tmp_path / data.draw(st.sampled_from(["a.jsonl"] * 5 + ["a.txt"]))
    path.write_bytes(data.draw(damaged(original, list(vars(SamplingParams())))))
    lines = []
    with read_or_refused(path):
        lines = read_lines(path)
    for line in lines:
        try:
            with capped():
                requests, _ = line.requests(llm, greedy(1), raw=False)
        except (ValueError, TypeError) as error:  # The command prints these through `first_line`.
            assert type(error) in (ValueError, TypeError)
        else:
            requests[0].max_length = min(requests[0].max_length, requests[0].prompt_length + 1)
            llm.engine.run(requests[0])
            assert len(requests[0].completion().token_ids) == 1


@fuzz(150)
def test_results_file(llm, tmp_path, data):
    path = tmp_path / "results.jsonl"
    path.unlink(missing_ok=True)
    opened = functools.partial(ResultsFile, path, [Line(1, "a", False), Line(2, "b", False)], {})
    [done] = llm.generate([1], greedy(1))
    with opened() as results:
        results.add(1, 0, 1, done, {})
    path.write_bytes(
        content := data.draw(damaged(json.loads(path.read_bytes()))) + data.draw(st.sampled_from([b"\n", b""]))
    )
    try:
        with capped(), opened() as results:
            results.add(2, 0, 1, done, {})
    except ValueError as error:
        assert_clear(error, path)
        assert path.read_bytes() == content
    else:
        with opened() as results:
            assert 2 in results.finished


@fuzz(150)
def test_scales_file(llm, tmp_path, data):
    original = ScalesFile("a", fingerprint(Checkpoint(llm.folder)), 1, np.ones((1, 2, 2)))
    (path := tmp_path / "scales.json").write_bytes(data.draw(damaged(json.loads(original.text()))))
    with read_or_refused(path, "kv_scales"):
        ranges = ScalesFile.read(path).ranges_for(llm.folder, llm.config)
        assert np.isfinite(ranges).all() and (ranges > 0).all()


@fuzz(100)
def test_tuning_table(tmp_path, data):
    original = {"version": 1, "card": "a", "kernels": {"kernel": {"rows=1": {"depth": 2, "warps": 4}}}}
    (path := tmp_path / "a.json").write_bytes(data.draw(damaged(original)))
    with read_or_refused(path):
        settings = [each for problems in tuning.read(path).values() for each in problems.values()]
        assert all(isinstance(value, int) for each in settings for value in each.values())


@fuzz(100)
def test_calibration_text(llm, tmp_path, data):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    (path := tmp_path / "text.txt").write_bytes(data.draw(spliced("One\r\n\r\n二 🦜 три".encode(encoding))))
    with read_or_refused(path):
        prompts = split_sample(read_sample(path), llm.tokenizer, max_tokens=20, max_model_len=8)
        assert prompts and all(1 < len(prompt) < 8 for prompt in prompts)
