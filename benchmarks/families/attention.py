"""Attention. A batch is a list of runs of like sequences, whose keys fill their pages."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import PAGE_SIZE, Row, normal
from .cache import caches

# FlashAttention-3 rounds the weights to fp8 too, which costs about 3%.
_FP8_PEER_ERROR = 5e-2
WINDOW, WINDOW_CONTEXTS = 4096, (8192, 131072)


class Run(NamedTuple):
    sequences: int
    queries: int
    keys: int

    def __str__(self) -> str:
        sequences, queries, keys = self
        return f"{sequences} x " + (f"{keys}" if queries in (1, keys) else f"last {queries} of {keys}")


class Model(NamedTuple):
    name: str
    q_heads: int
    kv_heads: int
    head_size: int


LLAMA, QWEN = Model("Llama-3-8B", 32, 8, 128), Model("Qwen2.5-7B", 28, 4, 128)


def plain_paged_attention(
    runs: list[Run], f: Framework, q: Array, k_cache: Array, v_cache: Array, block_table: Array, **others: Any
) -> Array:
    """Gather each run's pages, then attend. A window is whole pages, and only for decodes."""

    def values(codes: Array, scale: str) -> Array:
        return f.cast(f.cast(codes, f.xp.float32) * others[scale][0], f.xp.bfloat16) if scale in others else codes

    q, results, token, first = values(q, "q_scale"), [], 0, 0
    for sequences, queries, keys in runs:
        seen = min(others.get("window", keys), keys)
        pages = block_table[first : first + sequences, (keys - seen) // PAGE_SIZE : keys // PAGE_SIZE]
        k, v = (
            values(cache[pages], scale).reshape(sequences, seen, *cache.shape[2:])
            for cache, scale in ((k_cache, "k_scale"), (v_cache, "v_scale"))
        )
        own = q[token : token + sequences * queries]
        results.append(f.attend(own.reshape(sequences, queries, *q.shape[1:]), k, v).reshape(own.shape))
        token, first = token + len(own), first + sequences
    return results[0] if len(results) == 1 else f.xp.concatenate(results)


def plain_ragged_attention(f: Framework, q: Array, k: Array, v: Array, query_starts: Array, **_: Array) -> Array:
    batched = (array.reshape(len(query_starts) - 1, -1, *array.shape[1:]) for array in (q, k, v))
    return f.attend(*batched).reshape(q.shape)


def vllm_paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_starts: Tensor,
    kv_lengths: Tensor,
    window: int | None = None,
    **scales: Tensor,
) -> Call:
    """FlashAttention-3 with its schedule made beforehand, and its own choice of splits and packing."""
    flash = torch.ops._vllm_fa3_C
    _, q_heads, head_size = q.shape
    _, page_size, kv_heads, _ = k_cache.shape
    longest = int(query_starts.diff().max()), int(kv_lengths.max())
    sight = (True, -1, -1) if window is None else (True, window - 1, 0)
    schedule = flash.get_scheduler_metadata(
        len(kv_lengths), *longest, q_heads, kv_heads, head_size, head_size, q.dtype, kv_lengths, query_starts,
        None, None, None, None, page_size, 0, *sight, False, 0, None, 0,
    )  # fmt: skip
    descales = [scales[f"{of}_scale"].expand(len(kv_lengths), kv_heads) if scales else None for of in "qkv"]
    out = q.new_empty(q.shape, dtype=torch.bfloat16)
    arguments = (
        q, k_cache, v_cache, None, None, None, out, query_starts, None, None, None, kv_lengths, *longest, block_table,
        *[None] * 5, *descales, head_size**-0.5, *sight, 0.0, True, schedule, 0, None, 0, None, 1, 0, None,
    )  # fmt: skip
    return lambda: flash.fwd(*arguments)[0]


def vllm_ragged_attention(q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor, key_starts: Tensor) -> Call:
    """As vLLM calls it for unpaged keys, with no schedule made beforehand."""
    longest, out = int(query_starts.diff().max()), torch.empty_like(q)
    arguments = (
        q, k, v, None, None, None, out, query_starts, key_starts, None, None, None, longest, longest, None,
        *[None] * 8, q.shape[-1] ** -0.5, True, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None,
    )  # fmt: skip
    return lambda: torch.ops._vllm_fa3_C.fwd(*arguments)[0]


def paged(label: str, model: Model, *runs: Run, window: int | None = None, fp8: bool = False) -> Row:
    _, q_heads, kv_heads, size = model
    seen = [run._replace(keys=min(run.keys, window or run.keys)) for run in runs]
    tokens, stored = sum(n * queries for n, queries, _ in runs), sum(n * keys for n, _, keys in seen)

    def build() -> dict[str, Tensor]:
        queries, lengths = torch.tensor([run[1:] for run in runs for _ in range(run.sequences)]).T
        # As in vLLM, the table names page 0 past a sequence's end and behind its window.
        behind = lengths[:, None] - PAGE_SIZE * torch.arange(max(run.keys for run in runs) // PAGE_SIZE)
        table = torch.zeros_like(behind)
        table[(behind > 0) & (behind <= (window or behind))] = torch.randperm(stored // PAGE_SIZE)
        # Sharp scores, so that a wrong key moves the result by more than the tolerance.
        arrays = caches(stored, kv_heads, size) | {"q": 3 * normal(tokens, q_heads, size)}
        if fp8:
            arrays = {name: (16 * array).to(torch.float8_e4m3fn) for name, array in arrays.items()}
            arrays |= {f"{of}_scale": torch.full((1,), 1 / 16) for of in "qkv"}
        starts = torch.nn.functional.pad(queries.cumsum(0), (1, 0))
        return arrays | {"block_table": table.int(), "query_starts": starts.int(), "kv_lengths": lengths.int()}

    return Row(
        "attention",
        "paged_attention",
        f"{model.name}, {' and '.join(map(str, runs))}",
        build,
        size * (tokens * q_heads * (3 if fp8 else 4) + stored * kv_heads * (2 if fp8 else 4)),
        functools.partial(plain_paged_attention, list(runs)),
        vllm_paged_attention,
        flops_of(model, seen),
        {} if window is None else {"window": window},
        label=label,
        peer_error=_FP8_PEER_ERROR if fp8 else None,
    )


def ragged(model: Model, sequences: int, length: int) -> Row:
    _, q_heads, kv_heads, size = model
    run, tokens = Run(sequences, length, length), sequences * length

    def build() -> dict[str, Tensor]:
        starts = {name: length * torch.arange(sequences + 1).int() for name in ("query_starts", "key_starts")}
        return (
            {"q": 3 * normal(tokens, q_heads, size)} | {name: normal(tokens, kv_heads, size) for name in "kv"} | starts
        )

    moved = 4 * tokens * size * (q_heads + kv_heads)
    shape, flops = f"{model.name}, {run}", flops_of(model, [run])
    return Row(
        "attention", "ragged_attention", shape, build, moved, plain_ragged_attention, vllm_ragged_attention, flops
    )


def flops_of(model: Model, runs: list[Run]) -> int:
    return (
        2 * model.q_heads * model.head_size * sum(n * queries * (2 * keys - queries + 1) for n, queries, keys in runs)
    )


def decodes(*counts_and_keys: tuple[int, int]) -> list[Run]:
    return [Run(sequences, 1, keys) for sequences, keys in counts_and_keys]


EVEN = decodes((1, 1024), (1, 32768), (1, 131072), (8, 32768), (64, 1024), (64, 4096), (256, 1024))
UNEVEN = [decodes((7, 2048), (1, 131072), (8, 1024)), decodes((40, 1024), (4, 32768), (20, 4096))]

ROWS = [
    *(paged("paged decode", LLAMA, run) for run in EVEN),
    paged("paged decode", QWEN, Run(16, 1, 2048)),
    *(paged("paged decode", LLAMA, *runs) for runs in UNEVEN),
    *(paged("fp8 paged decode", LLAMA, run, fp8=True) for run in decodes((1, 32768), (64, 4096), (256, 1024))),
    *(paged("windowed decode", LLAMA, Run(16, 1, keys), window=WINDOW) for keys in WINDOW_CONTEXTS),
    *(paged("paged prefill", LLAMA, Run(n, keys, keys)) for n, keys in ((8, 1024), (1, 8192))),
    paged("paged prefill", QWEN, Run(4, 512, 4096)),
    paged("mixed batch", LLAMA, Run(32, 1, 4096), Run(1, 512, 4096)),
    paged("mixed batch", LLAMA, Run(128, 1, 1024), Run(1, 2048, 2048)),
    *(ragged(LLAMA, n, keys) for n, keys in ((8, 1024), (1, 8192))),
]
