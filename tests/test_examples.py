"""Every Python example of the README and the docs, as written, and those of `examples/`.

A page's examples run in order and share their names. A tiny model stands in for each published one.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_latent_models import V3
from test_scheduling import TINY
from tiny_models import edit_json, save_model, save_tokenizer

from gemel import torch_kernels
from gemel.models import LLM, SamplingParams, cli

ROOT = Path(__file__).parents[1]
SMOL, DEEPSEEK = "HuggingFaceTB/SmolLM2-135M-Instruct", "deepseek-ai/DeepSeek-V3"
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# The op reference's blocks are signatures.
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.name != "ops.md"]
PAGES = {page.name: blocks for page in PAGES if (blocks := BLOCK.findall(page.read_text(encoding="utf-8")))}
# These change the process, or need it started in their own way.
ENVIRONMENTS = {
    "adding-a-model.md": {},
    "collectives.md": {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
    "drop-in.md": {},
    "parallel.md": {"JAX_NUM_CPU_DEVICES": "8"},
}


def tiny(name):
    """A folder in the working directory with the model's name is found before the Hub is asked."""
    sizes = V3 | {"num_attention_heads": 8, "num_key_value_heads": 8} if name == DEEPSEEK else TINY
    model_type = "deepseek_v3" if name == DEEPSEEK else "llama"
    return save_tokenizer(save_model(Path(name), model_type, **sizes | {"max_position_embeddings": 48}))


def for_a_new_model():
    folder = save_model(Path("willow"), "qwen2", num_hidden_layers=1, max_position_embeddings=8, **TINY)
    edit_json(folder / "config.json", remove=["architectures"], model_type="willow")
    tensors = load_file(folder / "model.safetensors")
    save_file({name.replace(".mlp.", ".ffn."): each for name, each in tensors.items()}, folder / "model.safetensors")
    return {"folder": folder}


def for_engine():
    trainer = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    return {"LLM": LLM, "SamplingParams": SamplingParams, "llm": LLM(SMOL), "trainer": trainer} | dict.fromkeys(
        ["model", "smaller_model"], SMOL
    )


def for_kv_cache():
    Path("sample.txt").write_text("Some text to calibrate on. " * 4)
    [command] = re.findall(r"^gemel (calibrate .*)", (ROOT / "docs/kv-cache.md").read_text(encoding="utf-8"), re.M)
    cli.app(command.split(), standalone_mode=False)
    return {}


def for_recurrent():
    shapes = {"qkv": (1, 96), "gate": (1, 2), "beta": (1, 2), "state": (1, 2, 16, 16), "z": (1, 2, 16)}
    shapes |= {"conv_weight": (4, 96), "conv_state": (1, 3, 96), "a_log": (2,), "dt_bias": (2,), "norm_weight": (16,)}
    return {name: torch.rand(shape) for name, shape in shapes.items()} | {
        "ops": torch_kernels,
        "slots": torch.zeros(1, dtype=torch.int32),
    }


# What a page takes for granted.
GIVEN = {
    "adding-a-model.md": for_a_new_model,
    "collectives.md": lambda: {"x": torch.ones(2, 8), "weight": torch.ones(8, 8)},
    "drop-in.md": lambda: (
        {"torch": torch, "name": SMOL, "weight": torch.ones(8), "x": torch.ones(2, 8)} | {"out": torch.empty(2, 8)}
    ),
    "engine.md": for_engine,
    "kv-cache.md": for_kv_cache,
    "parallel.md": lambda: {"folder": tiny(DEEPSEEK)},
    "recurrent.md": for_recurrent,
}


def run_page(name):
    tiny(SMOL)
    names = GIVEN.get(name, dict)()
    for number, block in enumerate(PAGES[name], 1):
        # Triton and torch.compile read a function's source from its file.
        (file := Path(f"example_{number}.py").absolute()).write_text(block, encoding="utf-8")
        names = runpy.run_path(str(file), names)


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", PAGES)
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in ENVIRONMENTS:
        paths = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
        subprocess.run([sys.executable, __file__, name], env=os.environ | paths | ENVIRONMENTS[name], check=True)
    else:
        run_page(name)
    assert len(list(tmp_path.glob("example_*.py"))) == len(PAGES[name])


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_passes_its_own_check(example, capsys):
    runpy.run_path(str(example))
    assert capsys.readouterr().out


if __name__ == "__main__":
    run_page(sys.argv[1])
