"""A whole decode step at Qwen3-8B's shape: `LLM.generate` by the wall clock, against a bare graph of vLLM's kernels."""

import contextlib
import gc
import json
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
import torch
import triton
from torch import Tensor

from gemel.models import LLM, SamplingParams
from gemel.models.llama import Params
from gemel.models.runner import Cache

from . import peer
from .rows import PAGE_SIZE

CONFIG: dict[str, Any] = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": False,
}
NAME = "decode step, Qwen3-8B"
BATCHES = (1, 64)
BACKENDS = {"pallas": "jax", "triton": "torch"}
# Over the timed steps, the context averages CONTEXT.
CONTEXT, PROMPT, REPLY = 1024, 960, 128
# Two bfloat16 runs of 36 layers drift this far apart. An unrelated token's logprob is some 5 lower.
_MAX_LOGPROB_ERROR = 0.15


def race_steps(with_peer: bool) -> list[dict[str, Any]]:
    """A row for each batch size. Raises if the cache moves, anything compiles, or the peer disagrees."""
    rows: list[dict[str, Any]] = [
        {"name": f"{NAME}, {batch} x {CONTEXT}", "family": "model", "group": "decode step", "flops": 0}
        | {"us": {}, "memory_ratio": {}}
        for batch in BATCHES
    ]
    for contender in BACKENDS:
        torch.cuda.reset_peak_memory_stats()
        _measure(contender, rows, with_peer)
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def _measure(contender: str, rows: list[dict[str, Any]], with_peer: bool) -> None:
    llm = load(BACKENDS[contender])
    llm.warmup()
    runner = llm.engine.runner
    addresses = runner.cache_addresses()
    with _forbid_compiling():
        runs = [generate(llm, batch) for batch in BATCHES]
    if runner.cache_addresses() != addresses:
        raise AssertionError(f"{contender} copied the cache")
    peak = _peak_bytes(llm.backend)

    params, caches = in_torch(runner.params), in_torch(runner.caches)
    weights, cache = (sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree)) for tree in (params, caches))
    for row, batch, (us, token_ids, logprobs) in zip(rows, BATCHES, runs, strict=True):
        row["bytes"] = weights - params.embedding.nbytes + cache * batch * CONTEXT // (len(caches[0].keys) * PAGE_SIZE)
        row["us"][contender] = round(us, 1)
        row["memory_ratio"][contender] = round(peak / (weights + cache), 3)
        if with_peer:
            check_against_peer(params, caches, token_ids, logprobs)
            # The peer runs once on each backend's weights, and keeps its better time.
            row["us"]["vllm"] = min(round(time_peer(params, caches, batch), 1), row["us"].get("vllm", math.inf))


def in_torch(tree: Any) -> Any:
    """The same memory as torch tensors, which the peer is free to overwrite."""
    return jax.tree.map(lambda leaf: torch.from_dlpack(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def load(backend: str) -> LLM:
    """The model with random weights, and a tokenizer, so that turning tokens into text is timed too."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        words = tokenizers.models.WordLevel({f"w{token}": token for token in range(CONFIG["vocab_size"])}, "w0")
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        return LLM(
            folder,
            backend=backend,
            dtype="bfloat16",
            load_format="dummy",
            max_model_len=PROMPT + REPLY,
            max_num_seqs=max(BATCHES),
            num_gpu_blocks_override=max(BATCHES) * (PROMPT + REPLY) // PAGE_SIZE,
        )


def generate(llm: LLM, batch: int) -> tuple[float, list[int], list[float]]:
    """Microseconds a step while every request is decoding, and the last request's tokens and logprobs."""
    prompts = np.random.default_rng(batch).integers(CONFIG["vocab_size"], size=(batch, PROMPT)).tolist()
    arrivals: list[list[float]] = [[] for _ in prompts]
    sampling = SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True)
    *_, done = llm.generate(prompts, sampling, on_text=lambda index, _: arrivals[index].append(time.perf_counter()))
    steady = [moment for moment in arrivals[-1][1:] if moment <= arrivals[0][-1]]
    return (steady[-1] - steady[0]) / (len(steady) - 1) * 1e6, prompts[-1] + done.token_ids, done.logprobs


def check_against_peer(params: Params, caches: list[Cache], token_ids: list[int], logprobs: list[float]) -> None:
    """Read the whole text with vLLM's kernels, which must give the reply the same logprobs."""
    text = torch.tensor(token_ids, device="cuda")
    logits = _peer_step(params, caches, text[None, :-1], len(text) - 1)()[PROMPT - 1 :]
    expected = logits.float().log_softmax(1).gather(1, text[PROMPT:, None])[:, 0].cpu()
    error = float((torch.tensor(logprobs) - expected).abs().mean())
    if not error <= _MAX_LOGPROB_ERROR:
        raise AssertionError(f"the logprobs differ from the peer's by {error:.2g} on average")


def time_peer(params: Params, caches: list[Cache], batch: int) -> float:
    """Microseconds a replay, back to back. The peer has no scheduler, no transfers and no logprobs to pay for."""
    step = _peer_step(params, caches, torch.randint(CONFIG["vocab_size"], (batch, 1), device="cuda"), CONTEXT)
    step()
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


def _peer_step(params: Params, caches: list[Cache], token_ids: Tensor, length: int) -> peer.Call:
    """The logits of `token_ids` `[sequences, queries]`, the last of `length` tokens, from vLLM's kernels and cuBLAS."""
    (sequences, queries), config = token_ids.shape, params.config
    with torch.device("cuda"):
        pages = torch.randperm(len(caches[0].keys))[: sequences * -(-length // PAGE_SIZE)].int().view(sequences, -1)
        positions = torch.arange(length - queries, length)
        slots = (pages[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten()
        ragged = pages, queries * torch.arange(sequences + 1).int(), torch.full((sequences,), length).int()
    rotation = positions.repeat(sequences), slots, params.rope_table.bfloat16()
    first = params.layers[0]
    x, residual, qkv, gate_up = (
        params.embedding.new_empty(token_ids.numel(), len(linear.weight))
        for linear in (first.o, first.o, first.qkv, first.gate_up)
    )
    heads = qkv.view(len(x), -1, config.head_size)
    activate = peer.gated_activation(gate_up)
    norms = [layer.attention_norm for layer in params.layers[1:]] + [params.final_norm]
    layers = [
        (
            layer,
            peer.rope_and_cache(heads, *cache, *rotation, layer.q_norm, layer.k_norm),
            peer.paged_attention(heads[:, : config.q_heads], *cache, *ragged),
            peer.add_rms_norm(x, residual, layer.mlp_norm),
            peer.add_rms_norm(x, residual, next_norm),
        )
        for layer, cache, next_norm in zip(params.layers, caches, norms, strict=True)
    ]
    first_norm = peer.rms_norm(residual, first.attention_norm)

    def step() -> Tensor:
        torch.index_select(params.embedding, 0, token_ids.flatten(), out=residual)
        normed = first_norm()
        for layer, rotate, attend, mlp_norm, next_norm in layers:
            torch.mm(normed, layer.qkv.weight.T, out=qkv)
            rotate()
            torch.mm(attend().flatten(1), layer.o.weight.T, out=x)
            torch.mm(mlp_norm()[0], layer.gate_up.weight.T, out=gate_up)
            torch.mm(activate(), layer.down.weight.T, out=x)
            normed, _ = next_norm()
        return normed @ params.head.T

    return step


@contextlib.contextmanager
def _forbid_compiling() -> Iterator[None]:
    compiled = []

    def on_jax_event(event: str, *_: Any, **__: Any) -> None:
        if event.startswith("/jax/core/compile"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(on_jax_event)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        yield
    jax.monitoring.unregister_event_duration_listener(on_jax_event)
    if compiled:
        raise AssertionError(f"{compiled[0]} came after the warm-up")


def _peak_bytes(backend: str) -> int:
    if backend == "torch":
        return torch.cuda.max_memory_reserved()
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
