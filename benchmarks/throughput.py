"""A thousand requests at Qwen3-8B's shape, and the time to start: `python -m benchmarks.throughput --peer FOLDER`."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer

from gemel.models import LLM, SamplingParams

from . import decode_step, peer, peer_engines
from .decode_step import BACKENDS, Model, Run, in_new_process
from .row import PAGE_SIZE
from .targets import MAX_WARM_START_SECONDS, MIN_BUSY_SHARE, THROUGHPUT_RATIOS

SHORTEST, LONGEST = 100, 1000
# Every contender has these.
SEQUENCES, STEP_TOKENS, CACHE_TOKENS = 256, 2048, 2**18
_TRANSFORMERS_PAGE = 256

type Workload = list[tuple[list[int], int]]  # Each prompt, and the length of its reply.


class Figures(NamedTuple):
    """One contender's run."""

    tokens_per_second: float
    busy: float
    compile_seconds: float | None = None
    preemptions: int | None = None


def workload(model: Model, requests: int) -> Workload:
    """Random tokens, so no two prompts share a page."""
    draw = np.random.default_rng(0).integers
    lengths = draw(SHORTEST, LONGEST + 1, (requests, 2)).tolist()
    return [(draw(model.config["vocab_size"], size=prompt).tolist(), reply) for prompt, reply in lengths]


def start(model: Model, contender: str, peer_folder: Path) -> LLM:
    """Load a model, and compile all its programs."""
    peer.load(peer_folder)
    limits = {"max_model_len": 2 * LONGEST, "max_num_seqs": SEQUENCES, "max_num_batched_tokens": STEP_TOKENS}
    with peer_engines.on_vllm_kernels() if contender == "vllm" else contextlib.nullcontext():
        backend = BACKENDS.get(contender, "torch")
        llm = decode_step.dummy_llm(model, backend, num_gpu_blocks_override=CACHE_TOKENS // PAGE_SIZE, **limits)
    llm.warmup()
    return llm


def cold_start(model: Model, contender: str, peer_folder: Path) -> float:
    """The seconds spent compiling. It fills the caches on disk."""
    return start(model, contender, peer_folder).engine.compile_seconds


def race_engine(model: Model, contender: str, requests: int, peer_folder: Path) -> Figures:
    """Gemel's engine on a contender's kernels. A reply from the middle of the run is checked against the peer model."""
    llm, work = start(model, contender, peer_folder), workload(model, requests)
    params = [SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True) for _, reply in work]
    with decode_step.forbid_compiling(), _stopwatch() as stop:
        replies = llm.generate([prompt for prompt, _ in work], params)
        figures = stop(work, [reply.token_ids for reply in replies])
    (prompt, _), reply, runner = work[requests // 2], replies[requests // 2], llm.engine.runner
    run = Run(0, [prompt + reply.token_ids], reply.logprobs)
    decode_step.check_against_peer(*decode_step.in_torch((runner.params, runner.caches)), run, model.tolerance)
    return figures._replace(compile_seconds=llm.engine.compile_seconds, preemptions=llm.engine.scheduler.preemptions)


def race_transformers(model: Model, contender: str, requests: int, peer_folder: Path) -> Figures:
    """With its CUDA graphs and its overlap of host and device. A reply is checked against its plain forward pass."""
    import transformers

    peer.load(peer_folder)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**model.config)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    batching = transformers.ContinuousBatchingConfig(
        block_size=_TRANSFORMERS_PAGE,
        num_blocks=CACHE_TOKENS // _TRANSFORMERS_PAGE,
        max_batch_tokens=STEP_TOKENS,
        max_requests_per_batch=SEQUENCES,
        max_blocks_per_request=-(-2 * LONGEST // _TRANSFORMERS_PAGE),
    )
    work, greedy = workload(model, requests), transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with (
        peer_engines.transformers_on_flash_attention(network),
        network.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager,
        _stopwatch() as stop,
    ):
        names = [manager.add_request(prompt, max_new_tokens=reply) for prompt, reply in work]
        results = (manager.get_result(timeout=60) for _ in names)
        replies = {result.request_id: result.generated_tokens for result in results}
        figures = stop(work, [replies[name] for name in names])

    (prompt, _), reply = work[requests // 2], replies[names[requests // 2]]
    with torch.no_grad():
        text = torch.tensor(prompt + reply, device="cuda")
        logits = network(text[None, :-1]).logits[0, len(prompt) - 1 :].float()
    shortfall = float((logits.amax(1) - logits.gather(1, text[len(prompt) :, None])[:, 0]).mean())
    if not shortfall <= 2 * model.tolerance:
        raise AssertionError(f"transformers' tokens lie {shortfall:.2g} below the best logits, on average")
    return figures


@contextlib.contextmanager
def _stopwatch() -> Iterator[Callable[[Workload, list[list[int]]], Figures]]:
    """The driver says, ten times a second, for what share of the time a kernel was running."""
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    card = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
    with subprocess.Popen([*query, card], stdout=subprocess.PIPE, text=True) as watcher:
        began = time.perf_counter()

        def stop(work: Workload, replies: list[list[int]]) -> Figures:
            seconds = time.perf_counter() - began
            watcher.terminate()
            if (lengths := list(map(len, replies))) != [reply for _, reply in work]:
                raise AssertionError("the replies do not have the lengths that were asked for")
            return Figures(sum(lengths) / seconds, statistics.mean(map(int, watcher.communicate()[0].split())) / 100)

        try:
            yield stop
        finally:
            watcher.terminate()


def summary(figures: dict[str, Figures]) -> Iterator[str]:
    """A line for each backend, against the targets."""

    def marked(text: str, is_met: bool) -> str:
        return text if is_met else f"{text} (missed)"

    for name in BACKENDS:
        speed, busy, warm, _ = figures[name]
        ratios = {other: speed / figures[other].tokens_per_second for other in THROUGHPUT_RATIOS}
        parts = [
            marked(f"{ratio:.2f} of {other}", ratio >= THROUGHPUT_RATIOS[other]) for other, ratio in ratios.items()
        ]
        parts += [marked(f"busy {busy:.1%}", busy >= MIN_BUSY_SHARE)]
        yield f"{name}: {', '.join(parts)}, {marked(f'warm start {warm:.1f} s', warm <= MAX_WARM_START_SECONDS)}"


def main(
    vllm: Annotated[Path, typer.Option("--peer", help="An unpacked vLLM 0.35 wheel to race against.")],
    requests: Annotated[int, typer.Option(min=1)] = 1000,
) -> None:
    """Each contender has the card to itself, in a process of its own."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU, and torch sees none.")
    model, figures = decode_step.MODELS[0], {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"GEMEL_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        for name in BACKENDS:
            print(f"{name}: cold start {in_new_process(cold_start, model, name, vllm):.0f} s", flush=True)
        for name in (*BACKENDS, *THROUGHPUT_RATIOS):
            race = race_transformers if name == "transformers" else race_engine
            figures[name] = in_new_process(race, model, name, requests, vllm)
            print(name, figures[name], flush=True)
    print(torch.cuda.get_device_name(), *summary(figures), sep="\n")


if __name__ == "__main__":
    typer.run(main)
