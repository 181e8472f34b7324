"""What `batch_invariant=True` costs: `python -m benchmarks.invariance`."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from gemel.interop.preallocation import share_gpu_memory
from gemel.models import SamplingParams

from . import decode_step
from .decode_step import BACKENDS, BATCHES, PROMPT, Model

# Few enough that a model's four forms fit on a card together, and so can compile at once.
LAYERS = 8
MODELS = [
    model._replace(config=model.config | {"num_hidden_layers": LAYERS})
    for model in decode_step.MODELS
    if model.group in ("decode step", "MoE decode step")
]


class Times(NamedTuple):
    """Microseconds for a decode step of each of `BATCHES`, and then for each token of many prompts."""

    us: list[float]
    has_same_bits: bool


def measure(model: Model, backend: str, batch_invariant: bool, ready: Any, card: Any) -> Times:
    """Wait until all are `ready`, then for the `card`. Also see whether a reply alone has its bits in a batch."""
    try:
        llm = decode_step.load(model, backend, BATCHES, batch_invariant=batch_invariant, enable_prefix_caching=False)
        llm.engine.launcher.compile(llm.engine.launcher.limits.buckets)
    finally:
        ready.wait()
    prompts = np.random.default_rng(0).integers(llm.config.vocabulary, size=(max(BATCHES), PROMPT)).tolist()
    with card:
        us = [decode_step.generate(llm, batch).us for batch in BATCHES]
        began = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=1))
        us.append((time.perf_counter() - began) * 1e6 / (len(prompts) * PROMPT))
        params = SamplingParams(seed=1, max_tokens=32, ignore_eos=True)
        return Times(us, llm.generate(prompts, params)[7] == llm.generate(prompts[7], params)[0])


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU, and torch sees none.")
    share_gpu_memory()
    print(f"{torch.cuda.get_device_name()}: time with the flag over time without, at batches of {BATCHES} and prefill")
    context, forms = multiprocessing.get_context("spawn"), [(name, flag) for name in BACKENDS for flag in (False, True)]
    for model in MODELS:
        with context.Manager() as manager, ProcessPoolExecutor(len(forms), context) as pool:
            turns = manager.Barrier(len(forms)), manager.Lock()
            jobs = {(name, flag): pool.submit(measure, model, BACKENDS[name], flag, *turns) for name, flag in forms}
            for name in BACKENDS:
                usual, pinned = (jobs[name, flag].result() for flag in (False, True))
                costs = (f"{slow / fast:.2f} ({slow:.1f} µs)" for slow, fast in zip(pinned.us, usual.us, strict=True))
                bits = f"same bits: {pinned.has_same_bits}, and without the flag {usual.has_same_bits}"
                print(f"{LAYERS} layers of {model.name}, {name}: {', '.join(costs)}; {bits}", flush=True)
                if not pinned.has_same_bits:
                    raise SystemExit("A reply changed with its batch.")


if __name__ == "__main__":
    main()
