"""A model's perplexity on a fixed text, in bfloat16 and in each scheme that quantizes it while loading.

python -m benchmarks.perplexity [MODEL] [--backend jax|torch]
"""

import math
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer
from numpy.typing import NDArray

from gemel.interop.preallocation import share_gpu_memory
from gemel.models import LLM, SamplingParams, decoder
from gemel.models.batch import pack, unpack
from gemel.models.quantization.on_load import SCHEMES
from gemel.models.request import Request
from gemel.models.scheduler import Scheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_suffix(".txt")
MAX_TOKENS = 1024


def logprobs(llm: LLM, token_ids: list[int]) -> NDArray[np.float64]:
    """The log-probability of each token but the first, from one step over the whole text."""
    limits, runner, device = llm.engine.limits, llm.engine.runner, llm.device
    request = Request(token_ids, SamplingParams(max_tokens=1), max_model_len=limits.max_model_len)
    bucket = limits.bucket_for(len(token_ids), 1)
    packed = pack(bucket, Scheduler(limits, [request]).next_step(), limits.block_size)
    batch = unpack(bucket, device.put(packed), device.put(packed.view(np.float32)))

    def run(params, caches, batch):
        return decoder.logits(runner.ops, params, decoder.forward(runner.ops, params, caches, batch)[0])

    logits = device.get((jax.jit(run) if llm.backend == "jax" else run)(runner.params, runner.caches, batch))
    logits = logits[: len(token_ids) - 1].astype(np.float64)
    return logits[np.arange(len(logits)), token_ids[1:]] - np.logaddexp.reduce(logits, axis=1)


def main(model: Annotated[str, typer.Argument()] = MODEL, backend: str = "jax") -> None:
    """Print a table of perplexities."""
    share_gpu_memory()
    print("| `quantization` | Perplexity | Weights, MB |\n|---|---:|---:|")
    for scheme in (None, *SCHEMES):
        llm = LLM(
            model, backend=backend, dtype="bfloat16", quantization=scheme, max_model_len=MAX_TOKENS, max_num_seqs=1
        )
        token_ids = llm.tokenizer.encode(TEXT.read_text(encoding="utf-8"), add_special_tokens=True)[: MAX_TOKENS - 1]
        perplexity = math.exp(-logprobs(llm, token_ids).mean())
        size = sum(
            leaf.nbytes
            for leaf in jax.tree.leaves(llm.engine.runner.params._replace(rope_table=None, config=None))
            if hasattr(leaf, "nbytes")
        )
        print(f"| {scheme or 'none'} | {perplexity:.2f} | {size / 1e6:.0f} |", flush=True)
    print(f"\n{len(token_ids)} tokens, on {llm.device.name} ({llm.backend}, target {llm.device.target})")


if __name__ == "__main__":
    typer.run(main)
