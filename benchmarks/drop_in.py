"""What each fusion gains, and what an eager call costs the host: `python -m benchmarks.drop_in`."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gemel import pallas_kernels
from gemel import torch_kernels as ops
from gemel.interop import for_torch, replay, rope_table
from gemel.torch_kernels.fusion import enable_fusions

from .families import ROWS
from .frameworks import TORCH
from .race import expect_close
from .row import TOKENS, Row, normal
from .timing import time_torch

# The most microseconds of host time for an eager call.
HOST_TARGETS = {"Triton": 15, "Pallas, from torch": 100}
_HOST_SHAPES = (
    "rms_norm, Llama-3-8B, 1 x",
    "add_rms_norm, Llama-3-8B, 1 x",
    "route, Qwen3-30B-A3B, 1 x",
    "paged decode, Llama-3-8B, 1 x 1024",
)
HOST_ROWS = [row for row in ROWS if row.name.startswith(_HOST_SHAPES)]
_CALLS, _LONG_CALLS = 24, 6


class Graph(NamedTuple):
    """A function in which one pass fires, and its arguments for so many tokens."""

    model: str
    function: Callable[..., Any]
    build: Callable[[int], tuple[Tensor, ...]]


def latents(p: Tensor, q_weight: Tensor, kv_weight: Tensor) -> tuple[Tensor, ...]:
    q, kv = p.split([1536, 576], -1)
    c, pe = kv.split([512, 64], -1)
    return ops.rms_norm(q, q_weight), ops.rms_norm(c, kv_weight), pe


def heads(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, table: Tensor) -> Any:
    return ops.apply_rope(ops.rms_norm(qkv[:, :32], q_weight), ops.rms_norm(qkv[:, 32:40], k_weight), positions, table)


def head_arguments(tokens: int) -> tuple[Tensor, ...]:
    table = torch.tensor(rope_table(128, 8192))
    return normal(tokens, 48, 128), normal(128), normal(128), torch.randint(8192, (tokens,)), table


def block(attended: Tensor, projection: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The sum needs a term that the graph owns, so the product before it is timed too."""
    residual = residual + attended @ projection
    return ops.rms_norm(residual, weight), residual


GRAPHS = {
    "mla_dual_norm": Graph("Kimi-K2", latents, lambda tokens: (normal(tokens, 2112), normal(1536), normal(512))),
    "qk_norm_rope": Graph("Qwen3-8B", heads, head_arguments),
    "residual_norm": Graph(
        "an eighth of Llama-3-8B",
        block,
        lambda tokens: (normal(tokens, 512), normal(512, 4096), normal(tokens, 4096), normal(4096)),
    ),
    "norm_quantize": Graph(
        "Llama-3-8B",
        lambda x, weight: ops.quantize(ops.rms_norm(x, weight), format="fp8:row")[:2],
        lambda tokens: (normal(tokens, 4096), normal(4096)),
    ),
    "activation_quantize": Graph(
        "Llama-3-8B",
        lambda x: ops.quantize(ops.gated_activation(x), format="fp8:128")[:2],
        lambda tokens: (normal(tokens, 2 * 14336),),
    ),
}


def checked(name: str, arguments: tuple[Tensor, ...], *, fused: bool) -> Callable[..., Any]:
    """A pass's graph, compiled with it or without. Raises unless it fired as asked and the result is eager code's."""
    torch.compiler.reset()
    function = GRAPHS[name].function
    with enable_fusions(**{each: fused and each == name for each in GRAPHS}) as fusions:
        compiled = torch.compile(function, fullgraph=True, dynamic=False)
        expect_close(name, tree_leaves(compiled(*arguments)), tree_leaves(function(*arguments)))
    if sum(fusions.matches.values()) != fused:
        raise AssertionError(f"{name} should have matched {int(fused)} times, got {fusions.matches}")
    return compiled


def launches(call: Callable[[], object]) -> int:
    """The kernels and copies that a profile of one call shows."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def host_us(call: Callable[[], object]) -> float:
    """The median over bursts that are short enough never to fill the GPU's queue."""
    bursts = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) * 1e4)
    return statistics.median(bursts)


def print_fusion(name: str) -> None:
    graph = GRAPHS[name]
    for tokens in TOKENS:
        with torch.device("cuda"):
            sets = [graph.build(tokens) for _ in range(_CALLS if tokens < 1024 else _LONG_CALLS)]
        measured = []
        for fused in (False, True):
            compiled = checked(name, sets[0], fused=fused)
            calls = [functools.partial(compiled, *arguments) for arguments in sets]
            measured.append((launches(calls[0]), time_torch(calls)))
        (before, slow), (after, fast) = measured
        figures = f"{before} to {after} launches, {slow:.2f} to {fast:.2f} µs, ratio {slow / fast:.2f}"
        print(f"{name}, {graph.model}, {tokens} tokens: {figures}")


def print_host_time(row: Row) -> None:
    for (label, target), backend in zip(HOST_TARGETS.items(), (ops, for_torch(pallas_kernels)), strict=True):
        with torch.device("cuda"):
            arrays = row.build()
        call = functools.partial(getattr(backend, row.op), **arrays, **row.options)
        us = host_us(call)
        with replay.suspended():
            in_python = host_us(call)
        wanted = row.plain(TORCH, **{name: array.clone() for name, array in arrays.items()}, **row.options)
        expect_close(label, tree_leaves(call()), tree_leaves(wanted))
        print(f"{row.name}, {label}: {us:.1f} µs of host time{' (missed)' * (us > target)}, {in_python:.0f} unreplayed")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU, and torch sees none.")
    print(torch.cuda.get_device_name())
    for name in GRAPHS:
        print_fusion(name)
    for row in HOST_ROWS:
        print_host_time(row)


if __name__ == "__main__":
    with torch.no_grad():
        main()
