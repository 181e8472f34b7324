"""Each subcommand with its flags, and how the program ends."""

import dataclasses
import platform
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...interop.preallocation import share_gpu_memory
from ..architectures import MODEL_TYPES
from ..checks import expect_int
from ..engine.calibration import measure_peaks, read_sample, split_sample
from ..files.checkpoint import Checkpoint
from ..files.paths import expect_writable, replace_text
from ..layers.cache_types import CACHE_TYPES, RECORD_TYPES
from ..llm import LLM
from ..loading.kv_scales import ScalesFile, fingerprint
from ..messages import first_line, printable
from ..quantization import METHODS
from ..runners.backends import BACKENDS, default_backend, is_installed, open_device
from ..sampling import SamplingParams
from ..text.tokenizer import TOKENIZER_FILE
from .answers import answer_lines, answer_prompts
from .prompt_file import read_lines
from .results_file import ResultsFile
from .screen import show_progress

TARGET_NOTES = {
    ("jax", "interpret"): "Pallas kernels, compiled by XLA for the CPU",
    ("jax", "mosaic_gpu"): "Pallas kernels, through Mosaic GPU",
    ("jax", "triton"): "Pallas kernels, through Triton",
    ("jax", "tpu"): "Pallas kernels, through Mosaic TPU",
    ("torch", "interpret"): "Triton's interpreter: slow, meant for checking",
    ("torch", "triton"): "Triton kernels, in CUDA graphs",
}

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")]
Backend = Annotated[str | None, typer.Option(help="jax or torch. `gemel info` shows the default.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16 or auto.")]
Quantization = Annotated[str | None, typer.Option(help="fp8, int8 or int4: quantize while loading.")]

app = typer.Typer(
    help="LLM inference on kernels written once in Pallas and once in Triton.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def generate(
    model: Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Each is answered in turn.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", help="Prompts, as .jsonl or as text with one a line.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The .jsonl file of results. If it exists, it is resumed.")
    ] = None,
    max_num_seqs: Annotated[int, typer.Option(help="The most lines of --input that run at once.")] = 64,
    gpu_memory_utilization: Annotated[
        float | None, typer.Option(help="The share of the free memory for the weights and the cache.")
    ] = None,
    backend: Backend = None,
    dtype: Dtype = "auto",
    quantization: Quantization = None,
    kv_cache_dtype: Annotated[str, typer.Option(help=f"{', '.join(CACHE_TYPES | RECORD_TYPES)} or auto.")] = "auto",
    kv_scales: Annotated[Path | None, typer.Option(help="A file that `gemel calibrate` wrote.")] = None,
    calculate_kv_scales: Annotated[
        bool, typer.Option("--calculate-kv-scales", help="Measure the cache's scales on random tokens.")
    ] = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Give a prompt the same bits whatever runs beside it.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 256,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw from this many tokens. Default: the model's own.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from this much probability. Default: likewise.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End an answer at this text. May be repeated.")] = None,
    max_model_len: Annotated[int | None, typer.Option(help="The most tokens in a prompt and its answer.")] = None,
) -> None:
    """Answer each PROMPT or each line of --input, as a chat if the model has a template."""
    if bool(prompts) == (source is not None) or (source is None) != (output is None):
        raise ValueError("give either one or more PROMPTs, or both --input and --output")
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    given |= {"max_tokens": max_tokens, "seed": seed, "stop": stop}
    SamplingParams(**given)  # A mistake should not wait for the model to load.
    numerics: dict[str, Any] = {"dtype": dtype, "quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
    numerics |= {"kv_scales": kv_scales, "calculate_kv_scales": calculate_kv_scales, "batch_invariant": batch_invariant}

    def load() -> tuple[LLM, SamplingParams]:
        room: dict[str, Any] = {"max_model_len": max_model_len, "gpu_memory_utilization": gpu_memory_utilization}
        llm = LLM(model, backend=backend, max_num_seqs=1 if prompts else max_num_seqs, **room, **numerics)
        return llm, dataclasses.replace(llm.default_sampling_params, **given)

    if source is None or output is None:
        return answer_prompts(load, prompts or [], raw=raw)
    source, output = source.expanduser(), output.expanduser()
    lines = read_lines(source)
    _expect_apart(output, "--input", source)
    folder = Path(model).expanduser()
    settings = {"model": folder.resolve() if folder.is_dir() else model, "raw": raw, **numerics, **given}
    with ResultsFile(output, lines, settings) as results:
        return answer_lines(load, lines, results, raw=raw)


@app.command()
def calibrate(
    model: Model,
    text_file: Annotated[Path, typer.Argument(metavar="TEXT_FILE", help="Text like that which the model will meet.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("kv_scales.json"),
    per_head: Annotated[bool, typer.Option("--per-head/--per-tensor", help="What shares a scale.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens of the text to read.")] = 2**17,
    max_model_len: Annotated[int | None, typer.Option(help="The text is read in pieces that fit this.")] = None,
    backend: Backend = None,
    dtype: Dtype = "auto",
    quantization: Quantization = None,
) -> None:
    """Measure MODEL's keys and values on TEXT_FILE, and write scales for a quantized cache."""
    expect_int("max_tokens", max_tokens, 1)
    text_file, output = text_file.expanduser(), output.expanduser()
    text = read_sample(text_file)
    expect_writable(output)
    _expect_apart(output, "TEXT_FILE", text_file)

    with show_progress() as screen:
        llm = LLM(
            model, backend=backend, dtype=dtype, quantization=quantization, max_model_len=max_model_len, max_num_seqs=1
        )
        if llm.tokenizer is None:
            raise ValueError(f"calibrating on text needs a {TOKENIZER_FILE}, which the model lacks")
        name = llm.folder.repository or llm.folder.path.resolve().name
        weights = fingerprint(Checkpoint(llm.folder))
        prompts = split_sample(
            text, llm.tokenizer, max_tokens=max_tokens, max_model_len=llm.engine.limits.max_model_len
        )
        peaks = measure_peaks(llm.engine, llm.device, prompts, per_head=per_head)
    scales = ScalesFile(name, weights, sum(map(len, prompts)), peaks)
    replace_text(output, scales.text())
    kind = "per-head" if per_head else "per-tensor"
    message = f"Wrote {kind} scales for {len(peaks)} layers to {output}, from {scales.tokens} tokens"
    screen.console.print(Text(printable(message)))


@app.command()
def info() -> None:
    """Say which backends are installed, and what each will run on."""
    share_gpu_memory()
    table = Table("Backend", "Installed", "Device", "Target", "Runs", box=None, pad_edge=False)
    for backend, packages in BACKENDS.items():
        if is_installed(backend):
            device = open_device(backend)
            versions = ", ".join(f"{package} {version(package)}" for package in packages)
            table.add_row(backend, versions, device.name, device.target, TARGET_NOTES.get((backend, device.target)))
        else:
            table.add_row(backend, f"no: install gemel[{backend}]")
    console = Console(markup=False, highlight=False)
    console.print(f"Gemel {version('gemel')} on Python {platform.python_version()}\n", table, "", sep="")
    if any(map(is_installed, BACKENDS)):
        console.print(f"Default backend: {default_backend()}")
    console.print(f"Model types: {', '.join(MODEL_TYPES)}")
    console.print(f"Quantized checkpoints: {', '.join(METHODS)}")
    console.print(f"Quantized caches: {', '.join(CACHE_TYPES | RECORD_TYPES)}")


def main() -> None:
    """Run the command. A problem that the user can fix is reported in one line."""
    previous = signal.signal(signal.SIGTERM, _unwind)
    try:
        app(prog_name="gemel")
    except (OSError, ValueError, ImportError, MemoryError, RuntimeError) as error:
        print(f"error: {first_line(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _expect_apart(output: Path, argument: str, source: Path) -> None:
    if output.exists() and output.samefile(source):
        raise ValueError(f"the output {output} would overwrite {argument}")


def _unwind(number: int, frame: object) -> NoReturn:
    """End as Ctrl-C does, so that a download or a draft is removed. A second signal ends the process at once."""
    signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + number)
