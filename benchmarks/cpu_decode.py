"""Decode speed on the CPU, at batch 1 in float32: Gemel on JAX against transformers.

python -m benchmarks.cpu_decode [MODEL]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers

from gemel.models import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time"
TOKENS = 64
ROUNDS = 5

type Generate = Callable[[int], list[int]]


def with_gemel(model: str) -> Generate:
    llm = LLM(model, backend="jax", dtype="float32")

    def generate(tokens: int) -> list[int]:
        return llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))[0].token_ids

    return generate


def with_transformers(model: str) -> Generate:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(model)(PROMPT, return_tensors="pt")

    def generate(tokens: int) -> list[int]:
        output = network.generate(**prompt, do_sample=False, max_new_tokens=tokens, eos_token_id=None)
        return output[0, -tokens:].tolist()

    return generate


def seconds_per_token(generate: Generate) -> tuple[float, float]:
    """Wall-clock and processor time. A run that ends with the prompt is subtracted, to leave decoding alone."""
    marks = [(time.perf_counter(), time.process_time())]
    for tokens in (1, 1 + TOKENS):
        generate(tokens)
        marks.append((time.perf_counter(), time.process_time()))
    wall, processor = (((end - middle) - (middle - start)) / TOKENS for start, middle, end in zip(*marks, strict=True))
    return wall, processor


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    model = sys.argv[1] if len(sys.argv) > 1 else MODEL
    contenders = {"Gemel on JAX": with_gemel(model), "transformers": with_transformers(model)}
    ours, theirs = (generate(1 + TOKENS) for generate in contenders.values())
    if ours != theirs:
        sys.exit(f"the greedy tokens differ:\n{ours}\n{theirs}")

    # Rounds alternate, so that other load on the machine falls on both.
    rounds = [[seconds_per_token(generate) for generate in contenders.values()] for _ in range(ROUNDS)]
    speeds = []
    for name, timings in zip(contenders, zip(*rounds, strict=True), strict=True):
        wall, processor = map(statistics.median, zip(*timings, strict=True))
        speeds.append(1 / wall)
        print(f"{name}: {1 / wall:.1f} tokens/s, {1000 * processor:.0f} ms of processor time a token")
    print(f"ratio {speeds[0] / speeds[1]:.2f}, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
