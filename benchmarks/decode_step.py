"""A whole decode step at real models' shapes: `LLM.generate` by the wall clock, against a graph of vLLM's kernels."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tokenizers
import torch
import triton

from gemel.models import LLM, SamplingParams
from gemel.models.config import Mixture
from gemel.models.layers.caches import AnyCache, States
from gemel.models.layers.decoder import Params
from gemel.models.layers.mlp import Experts

from . import peer
from .peer_model import PeerStep
from .row import PAGE_SIZE

BATCHES = (1, 64)
BACKENDS = {"pallas": "jax", "triton": "torch"}
# Over the timed steps, the context averages CONTEXT.
CONTEXT, PROMPT, REPLY = 1024, 960, 128
# The share by which the experts that are hit may differ from what even routing gives.
_MAX_HIT_ERROR = 0.05


class Model(NamedTuple):
    """A model's shape, the group of its rows, and the mean distance from the peer's logprobs that is allowed."""

    name: str
    group: str
    config: dict[str, Any]
    tolerance: float
    quantization: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} in {self.quantization}" if self.quantization else self.name

    @property
    def batches(self) -> Sequence[int]:
        """Fewer bytes of weights matter most to a lone sequence."""
        return BATCHES[:1] if self.quantization else BATCHES

    def row_name(self, batch: int) -> str:
        return f"decode step, {self.label}, {batch} x {CONTEXT}"


class Run(NamedTuple):
    """One call of `generate`: microseconds a step, each prompt with its reply, and the last reply's logprobs."""

    us: float
    texts: list[list[int]]
    logprobs: list[float]


class Measurement(NamedTuple):
    """One backend's figures for one row."""

    us: float
    peer_us: float | None
    memory_ratio: float
    bytes: int


_QWEN3 = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
}
_QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
}
_QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "rope_theta": 10000000,
}
MODELS = [
    Model("Qwen3-8B", "decode step", _QWEN3 | _QWEN3_8B, tolerance=0.05),
    # Gemel rounds the prompt's activations to fp8, and the peer does not.
    Model("Qwen3-8B", "fp8 decode step", _QWEN3 | _QWEN3_8B, tolerance=0.1, quantization="fp8"),
    Model("Qwen3-8B", "int4 decode step", _QWEN3 | _QWEN3_8B, tolerance=0.05, quantization="int4"),
    # In bfloat16, near-ties send a token to different experts in two correct runs.
    Model("Qwen3-30B-A3B", "MoE decode step", _QWEN3 | _QWEN3_30B_A3B, tolerance=0.12),
    Model("8 layers of Qwen3-Next", "hybrid decode step", _QWEN3_NEXT, tolerance=0.12),
]
GROUPS = {model.row_name(batch): model.group for model in MODELS for batch in model.batches}


def race_steps(chosen: Callable[[str], object], peer_folder: Path | None) -> Iterator[dict[str, Any]]:
    """A row for each chosen model and batch size. Raises if the cache moves, anything compiles, or the peer differs.

    A quantized row has a `speedup` over the same model's row in bfloat16, which is therefore run with it.
    """
    rows = [(model, batch) for model in MODELS for batch in model.batches if chosen(f"model: {model.row_name(batch)}")]
    wanted = {(model.name, scheme, batch) for model, batch in rows for scheme in (None, model.quantization)}
    times = {}
    for model in MODELS:
        batches = [batch for batch in model.batches if (model.name, model.quantization, batch) in wanted]
        if not batches:
            continue
        measured = [in_new_process(measure, model, backend, batches, peer_folder) for backend in BACKENDS.values()]
        for batch, *each in zip(batches, *measured, strict=True):
            us = {name: round(found.us, 1) for name, found in zip(BACKENDS, each, strict=True)}
            times[model.name, model.quantization, batch] = us
            if each[0].peer_us:  # The peer runs once on each backend's weights, and keeps its better time.
                us["vllm"] = round(min(found.peer_us for found in each), 1)
            memory = {name: round(found.memory_ratio, 3) for name, found in zip(BACKENDS, each, strict=True)}
            row = {"name": model.row_name(batch), "family": "model", "group": model.group, "flops": 0}
            if model.quantization:
                row["speedup"] = {name: round(times[model.name, None, batch][name] / us[name], 3) for name in BACKENDS}
            yield row | {"us": us, "memory_ratio": memory, "bytes": each[0].bytes}


def measure(model: Model, backend: str, batches: Sequence[int], peer_folder: Path | None) -> list[Measurement]:
    """Load a model on one backend and time it at each batch size, then check it against the peer and time that."""
    if peer_folder:
        peer.load(peer_folder)
    llm = load(model, backend, batches)
    llm.engine.launcher.compile(sorted(llm.engine.launcher.limits.buckets, reverse=True))
    print(f"{model.label} on {backend} warmed up in {llm.engine.compile_seconds:.0f} s", flush=True)
    runner = llm.engine.runner
    addresses = runner.cache_addresses()
    with forbid_compiling():
        runs = [generate(llm, batch) for batch in batches]
    if runner.cache_addresses() != addresses:
        raise AssertionError(f"{backend} copied the cache")
    memory_ratio = _peak_bytes(backend) / _bytes((runner.params, runner.caches))

    params, caches = in_torch(runner.params), in_torch(runner.caches)
    measurements = []
    for batch, run in zip(batches, runs, strict=True):
        print(f"  batch {batch}: {run.us:.0f} µs a step", flush=True)
        peer_us = None
        if peer_folder:
            check_against_peer(params, caches, run, model.tolerance)
            torch.cuda.empty_cache()
            peer_us = None if model.quantization else _time_replays(comparable_step(params, caches, run))
        measurements.append(Measurement(run.us, peer_us, memory_ratio, step_bytes(params, caches, batch)))
    return measurements


def dummy_llm(model: Model, backend: str, **options: Any) -> LLM:
    """The model with random weights, and a tokenizer, so that turning tokens into text is timed too."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config))
        words = tokenizers.models.WordLevel({f"w{token}": token for token in range(model.config["vocab_size"])}, "w0")
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        options |= {"dtype": "bfloat16", "quantization": model.quantization, "load_format": "dummy"}
        return LLM(folder, backend=backend, **options)


def load(model: Model, backend: str, batches: Sequence[int], **options: Any) -> LLM:
    """With room for the largest of `BATCHES`, and few buckets."""
    options |= {"max_model_len": PROMPT + REPLY, "max_num_seqs": max(BATCHES)}
    llm = dummy_llm(model, backend, num_gpu_blocks_override=max(BATCHES) * (PROMPT + REPLY) // PAGE_SIZE, **options)
    # The timed steps keep their usual buckets. All the others fit in the largest.
    limits = llm.engine.limits
    shapes = (*((batch, batch) for batch in batches), (limits.max_num_batched_tokens, limits.max_num_seqs))
    llm.engine.launcher.limits = dataclasses.replace(limits, shapes=shapes)
    return llm


def generate(llm: LLM, batch: int) -> Run:
    """Time the steps in which every request is decoding."""
    prompts = np.random.default_rng(batch).integers(llm.config.vocabulary, size=(batch, PROMPT)).tolist()
    arrivals: list[list[float]] = [[] for _ in prompts]
    sampling = SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True)
    replies = llm.generate(prompts, sampling, on_text=lambda index, _: arrivals[index].append(time.perf_counter()))
    steady = [moment for moment in arrivals[-1][1:] if moment <= arrivals[0][-1]]
    texts = [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]
    return Run((steady[-1] - steady[0]) / (len(steady) - 1) * 1e6, texts, replies[-1].logprobs)


def in_torch(tree: Any) -> Any:
    """The same memory as torch tensors, which the peer is free to overwrite."""
    return jax.tree.map(lambda leaf: torch.from_dlpack(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def check_against_peer(params: Params, caches: list[AnyCache], run: Run, tolerance: float) -> None:
    """The peer, reading a whole text, must give its reply the same logprobs. With mismatched MLPs, it must not."""
    text, reply = torch.tensor(run.texts[-1], device=params.embedding.device), len(run.logprobs)

    def error_of(params: Params) -> float:
        logits = PeerStep(params, caches, text[None, :-1], len(text) - 1)()[-reply:]
        expected = logits.float().log_softmax(1).gather(1, text[-reply:, None])[:, 0].cpu()
        return float((torch.tensor(run.logprobs) - expected).abs().mean())

    mismatched = [
        layer._replace(mlp=layer.mlp._replace(down=params.layers[index - 1].mlp.down))
        for index, layer in enumerate(params.layers)
    ]
    error, wrong = error_of(params), error_of(params._replace(layers=mismatched))
    print(f"    logprobs differ from the peer's by {error:.3f}, and by {wrong:.3f} with mismatched MLPs", flush=True)
    if not error <= tolerance:
        raise AssertionError(f"the logprobs differ from the peer's by {error:.2g} on average")
    if not wrong > tolerance:
        raise AssertionError("the check of logprobs would pass a model with mismatched MLPs")


def comparable_step(params: Params, caches: list[AnyCache], run: Run) -> PeerStep:
    """The peer's step on the tokens that Gemel decoded mid-run. They must hit the experts that `step_bytes` counts."""
    token_ids = torch.tensor([[text[CONTEXT - 1]] for text in run.texts], device=params.embedding.device)
    step = PeerStep(params, caches, token_ids, CONTEXT)
    step()
    if mixture := params.config.mixture:
        hit, even = step.experts_hit(), even_hits(mixture, len(token_ids))
        print(f"    {hit:.1f} experts a layer are hit, and {even:.1f} under even routing", flush=True)
        if abs(hit / even - 1) > _MAX_HIT_ERROR:
            raise AssertionError(f"the tokens hit {hit:.1f} experts a layer, where even routing hits {even:.1f}")
    return step


def even_hits(mixture: Mixture, tokens: int) -> float:
    """How many distinct experts are hit, on average, by tokens that choose at random."""
    return mixture.experts * (1 - (1 - mixture.top_k / mixture.experts) ** tokens)


def step_bytes(params: Params, caches: list[AnyCache], batch: int) -> int:
    """What a step must read: its sequences' pages, and all weights but the embedding and the idle experts.

    States count twice, since they are written too.
    """
    idle = 0.0
    if mixture := params.config.mixture:
        experts = [(layer.mlp.gate_up, layer.mlp.down) for layer in params.layers if isinstance(layer.mlp, Experts)]
        idle = _bytes(experts) * (1 - even_hits(mixture, batch) / mixture.experts)
    pages = batch * sum(
        _bytes(cache) / len(cache[0]) * (2 if isinstance(cache, States) else CONTEXT / PAGE_SIZE) for cache in caches
    )
    return round(_bytes(params) - _bytes((params.embedding, params.rope_table)) - idle + pages)


@contextlib.contextmanager
def forbid_compiling() -> Iterator[None]:
    """Raise afterwards if XLA or Triton reported compiling anything."""
    compiled = []

    def on_jax_event(event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(on_jax_event)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
        yield
    jax.monitoring.unregister_event_duration_listener(on_jax_event)
    if compiled:
        raise AssertionError(f"{compiled[0]} came after the warm-up")


def _time_replays(step: PeerStep) -> float:
    """Microseconds a replay, back to back. The peer has no scheduler, no transfers and no logprobs to pay for."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step().argmax(1)
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPLY):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPLY * 1e6


def in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """JAX neither gives back its pool nor forgets its peak, so each model has the card to itself this way."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _let_jax_preallocate) as pool:
        return pool.submit(function, *arguments).result()


def _let_jax_preallocate() -> None:
    """As it does by default in a program that has no torch. This has no effect until JAX starts its device."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | torch.Tensor))


def _peak_bytes(backend: str) -> int:
    if backend == "torch":
        return torch.cuda.max_memory_reserved()
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
