"""The `gemel` command, and what a process imports."""

import io
import re
import subprocess
import sys

import pytest
from hostile import ESCAPES
from kv_caches import coding_llm
from tiny_models import ReferenceDevice, edit_json, greedy, reference_llm, save_model, save_tokenizer

from gemel.models import SamplingParams, cli
from gemel.models.runners import backends
from gemel.models.text.tokenizer import Tokenizer

MAIN = "from gemel.models.cli import main; main()"


@pytest.fixture
def folder(tmp_path):
    return save_tokenizer(save_model(tmp_path / "model"))


@pytest.fixture
def gemel(monkeypatch, capsys):
    return command(monkeypatch, capsys)


def command(monkeypatch, capsys):
    """Runs `gemel` in this process, on the reference ops unless told otherwise. Gives its status and both outputs."""
    monkeypatch.setattr(cli.commands, "LLM", coding_llm)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gemel", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return run


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, encoding="utf-8")


def test_prompts_are_answered_as_chats_with_progress_and_a_summary(gemel, folder):
    answers = reference_llm(folder).chat([[{"role": "user", "content": text}] for text in "ab"], greedy(4))
    status, out, err = gemel("generate", folder, "a", "b", "--max-tokens", 4)
    assert (status, out) == (0, f"{answers[0].text}\n\n{answers[1].text}\n")
    assert err.startswith("Loading weights\nCompiling")
    assert re.search(r"\n8 tokens.*, [\d.]+ tokens/s on NumPy \(reference, float32, target reference\)\n$", err)


@pytest.mark.parametrize("has_template", [True, False])
def test_raw_completion_and_sampling_options(gemel, folder, has_template):
    if not has_template:
        edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    [done] = reference_llm(folder).generate("a", SamplingParams(temperature=2, top_k=9, seed=1, max_tokens=5))
    options = ["--temperature", 2, "--top-k", 9, "--seed", 1, "--max-tokens", 5] + ["--raw"] * has_template
    assert gemel("generate", folder, "a", *options)[:2] == (0, done.text + "\n")


def test_quantization_reaches_the_model(gemel, folder):
    plain, small = (reference_llm(folder, quantization=name).generate("a", greedy(12))[0] for name in (None, "int4"))
    assert plain.text != small.text
    assert gemel("generate", folder, "a", "--raw", "--max-tokens", 12, "--quantization", "int4")[1] == small.text + "\n"


def test_model_text_is_not_markup_and_cannot_steer_a_terminal(gemel, folder, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: "[/bold] :smile: \x1b[2J" * len(ids))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := Terminal())
        gemel("generate", folder, "a", "--max-tokens", 1)
    assert terminal.getvalue() == "[/bold] :smile: [2J\n"


def test_a_pipe_gets_the_exact_text_in_any_locale(gemel, folder, monkeypatch):
    text = f"[/bold] {ESCAPES} 模型"
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: text * len(ids))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "ascii"))
        gemel("generate", folder, "a", "--max-tokens", 1)
    assert pipe.buffer.getvalue() == f"{text}\n".encode()


def test_a_files_name_cannot_steer_a_terminal(gemel, folder, tmp_path):
    (text := tmp_path / "text").write_text("a")
    name, shown = tmp_path / f"[bold]{ESCAPES}", f"[bold]{ascii(ESCAPES)[1:-1]}"
    for status, arguments in enumerate([("calibrate", folder, text, "-o", name), ("generate", name, "a")]):
        code, _, err = gemel(*arguments)
        assert code == status and shown in err and err.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"model_type": "[bold]"}, ["a"], "model_type '[bold]' is not supported"),
        ({}, ["a", "--quantization", "int3"], "quantization must be one of fp8, int8, int4"),
        ({"architectures": ["FooForCausalLM"]}, ["a"], "architectures ['FooForCausalLM'] is not supported"),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["a"], "RoPE kind must be one of"),
        ({}, ["a" * 200, "--raw"], "has 201 tokens, but max_model_len is 128"),
        ({}, ["a", "--top-p", 7], "top_p must be a number from 0 to 1"),
    ],
)
def test_an_error_is_one_line(gemel, folder, config, arguments, message):
    edit_json(folder / "config.json", **config)
    status, out, err = gemel("generate", folder, *arguments)
    [line] = err.removeprefix("Loading weights\n").splitlines()
    assert (status, out) == (1, "")
    assert line.startswith("error: ") and message in line


def test_a_device_that_cannot_start_is_one_line(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "absent")
    run = python(MAIN, "info")
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert run.stderr.splitlines()[-1].startswith("error: JAX could not start")


def test_info_says_what_runs_where(gemel, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    status, out, _ = gemel("info")
    assert status == 0
    for backend in backends.BACKENDS:
        device = backends.open_device(backend)
        assert re.search(rf"^{backend} .* {device.name} +{device.target} ", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("installed", "with_gpu", "expected"),
    [(["jax", "torch"], "torch", "torch"), (["jax", "torch"], None, "jax"), (["torch"], None, "torch")],
)
def test_the_default_backend_is_installed_and_prefers_a_gpu(monkeypatch, installed, with_gpu, expected):
    def open_device(backend):
        device = ReferenceDevice()
        device.is_cpu = backend != with_gpu
        return device

    monkeypatch.setattr(backends, "is_installed", installed.__contains__)
    monkeypatch.setattr(backends, "open_device", open_device)
    assert backends.default_backend() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "neither JAX nor PyTorch is installed; install gemel[jax] or gemel[torch]"),
        (["--backend", "torch"], "the torch backend needs torch and triton; install gemel[torch]"),
        (["--backend", "mlx"], "backend must be one of jax, torch, got 'mlx'"),
    ],
)
def test_a_missing_backend_is_one_line(folder, tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = python(f"import sys; sys.modules.update(jax=None, torch=None); {MAIN}", "generate", folder, "a", *options)
    assert (run.returncode, run.stderr) == (1, f"error: {message}\n")


@pytest.mark.parametrize(("backend", "other"), [("jax", "torch"), ("torch", "jax")])
def test_a_backend_imports_only_its_own_framework(tmp_path, backend, other):
    code = f"""
import sys
from gemel.models import LLM, SamplingParams
assert not {{"jax", "torch", "triton"}} & sys.modules.keys()
LLM(sys.argv[1], backend="{backend}").generate([1], SamplingParams(max_tokens=1))
assert not {{"{other}", "transformers"}} & sys.modules.keys()
"""
    run = python(code, save_model(tmp_path, num_hidden_layers=1))
    assert run.returncode == 0, run.stderr


@pytest.mark.hub
def test_smollm2_answers_a_question():
    question = "What is the capital of France?"
    run = python(MAIN, "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", question, "--backend", "jax")
    assert run.stdout == "The capital of France is Paris.\n", run.stderr
    assert re.search(r"^8 tokens, [\d.]+ tokens/s on ", run.stderr, re.MULTILINE)
