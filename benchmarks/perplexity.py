"""A model's perplexity on a fixed text, in bfloat16 and in each scheme that quantizes its weights or its cache.

python -m benchmarks.perplexity [MODEL] [--backend jax|torch] [--kv-cache]
"""

import math
import tempfile
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from numpy.typing import NDArray

from gemel.interop.preallocation import share_gpu_memory
from gemel.models import LLM, SamplingParams
from gemel.models.cli.commands import calibrate
from gemel.models.layers.cache_types import CACHE_TYPES
from gemel.models.quantization.on_load import SCHEMES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_suffix(".txt")
CALIBRATION_TEXT = TEXT.with_name("calibration.txt")
MAX_TOKENS = 1024


def logprobs(llm: LLM, token_ids: list[int]) -> NDArray[np.float64]:
    """The log-probability of each token but the first."""
    [done] = llm.generate(token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return np.array(done.prompt_logprobs[1:])


def score(model: str, backend: str, **options: Any) -> tuple[LLM, NDArray[np.float64]]:
    """A model loaded with `options`, and its `logprobs` of the text."""
    llm = LLM(model, backend=backend, dtype="bfloat16", max_model_len=MAX_TOKENS, max_num_seqs=1, **options)
    token_ids = llm.tokenizer.encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=True)[: MAX_TOKENS - 1]
    return llm, logprobs(llm, token_ids)


def weight_rows(model: str, backend: str) -> tuple[LLM, NDArray[np.float64]]:
    """Print a row for each scheme that quantizes weights while loading. Returns the last `score`."""
    print("| `quantization` | Perplexity | Weights, MB |\n|---|---:|---:|")
    for scheme in (None, *SCHEMES):
        llm, found = score(model, backend, quantization=scheme)
        size = sum(
            leaf.nbytes
            for leaf in jax.tree.leaves(llm.engine.runner.params._replace(rope_table=None, config=None))
            if hasattr(leaf, "nbytes")
        )
        print(f"| {scheme or 'none'} | {math.exp(-found.mean()):.2f} | {size / 1e6:.0f} |", flush=True)
    return llm, found


def cache_rows(model: str, backend: str) -> tuple[LLM, NDArray[np.float64]]:
    """Print a row for each type of cache and source of scales. Returns the `score` of a plain cache."""
    plain, exact = score(model, backend)

    def print_row(name: str, source: str, found: NDArray[np.float64]) -> None:
        print(f"| {name} | {source} | {math.exp(-found.mean()):.2f} | {np.abs(found - exact).mean():.3f} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        sources: dict[str, dict[str, Any]] = {"none": {}, "measured": {"calculate_kv_scales": True}}
        for unit in ("tensor", "head"):
            file = Path(folder, f"{unit}.json")
            calibrate(model, CALIBRATION_TEXT, file, per_head=unit == "head", backend=backend)
            sources[f"calibrated, per {unit}"] = {"kv_scales": file}

        print("| `kv_cache_dtype` | Scales | Perplexity | Mean change in a logprob |\n|---|---|---:|---:|")
        print_row("auto", "", exact)
        for name, cache_type in CACHE_TYPES.items():
            if name != "fp8_e4m3":  # Another name for fp8.
                for source, options in (sources if cache_type.reach else {"each token's own": {}}).items():
                    print_row(name, source, score(model, backend, kv_cache_dtype=name, **options)[1])
    return plain, exact


def main(model: Annotated[str, typer.Argument()] = MODEL, backend: str = "jax", kv_cache: bool = False) -> None:
    """Print a table of perplexities, with quantized weights or else a quantized cache."""
    share_gpu_memory()
    llm, found = (cache_rows if kv_cache else weight_rows)(model, backend)
    print(f"\n{len(found) + 1} tokens, on {llm.device.name} ({llm.backend}, target {llm.device.target})")


if __name__ == "__main__":
    typer.run(main)
