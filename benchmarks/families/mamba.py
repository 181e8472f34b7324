"""Mamba, against vLLM's Triton kernels. Each sequence resumes from a float32 state.

Mamba-1's scan has no peer, since vLLM 0.35 lacks its kernel.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from .. import peer
from ..frameworks import Framework
from ..row import Row, normal


class Model(NamedTuple):
    """Mamba-2's channels are heads and their size. Mamba-1 has no heads, and gates its own result."""

    name: str
    channels: tuple[int, ...]
    state_size: int
    groups: int


JAMBA = Model("Jamba", (8192,), 16, 1)
NEMOTRON_H = Model("Nemotron-H", (128, 64), 128, 8)
# The tokens of one of vLLM's chunks, as Nemotron-H sets them.
PEER_CHUNK = 128


def plain_mamba(
    f: Framework,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    state: Array,
    slots: Array,
    skip: Array,
    dt_bias: Array,
    softplus: bool,
    gate: Array | None = None,
) -> tuple[Array, Array]:
    """Token by token, for sequences of one length."""
    xp, sequences, groups = f.xp, len(slots), b.shape[1]

    def grouped(array: Array, *leading: int) -> Array:
        """As `[*leading, groups, a group's heads or channels, head_size or 1, 1]`."""
        return f.cast(array, xp.float32).reshape(*leading, groups, x.shape[1] // groups, -1, 1)

    values, steps = (grouped(each, sequences, len(x) // sequences) for each in (x, xp.log1p(xp.exp(dt + dt_bias))))
    b, c = (f.cast(each, xp.float32).reshape(sequences, -1, groups, 1, 1, each.shape[2]) for each in (b, c))
    held, rate, results = state[slots].reshape(*values[:, 0].shape[:-1], -1), grouped(a).swapaxes(2, 3), []
    for step, value, into, out_of in zip(*(each.swapaxes(0, 1) for each in (steps, values, b, c)), strict=True):
        held = xp.exp(step * rate) * held + step * value * into
        results.append((held * out_of).sum(4))
    out = (xp.stack(results, 1)[..., None] + grouped(skip) * values).reshape(x.shape)
    if gate is not None:
        out = out * gate / (1 + xp.exp(-f.cast(gate, xp.float32)))
    return f.cast(out, x.dtype), f.put(state, slots, held.reshape(sequences, *state.shape[1:]))


def vllm_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    slots: Tensor,
    skip: Tensor,
    dt_bias: Tensor,
    softplus: bool,
    gate: Tensor | None = None,
) -> peer.Call:
    update, out = peer.module("model_executor.layers.mamba.ops.mamba_ssm").selective_state_update, torch.empty_like(x)
    if x.ndim == 3:
        dt, skip, dt_bias = (each[..., None].expand(*each.shape, x.shape[2]) for each in (dt, skip, dt_bias))
        a = a[:, None, None].expand(state.shape[1:])

    def call() -> tuple[Tensor, Tensor]:
        update(state, x, dt, a, b, c, skip, dt_bias, gate, softplus, slots, out=out)
        return out, state

    return call


def vllm_chunks(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    slots: Tensor,
    skip: Tensor,
    dt_bias: Tensor,
    softplus: bool,
) -> peer.Call:
    """The first states are gathered beforehand, which spares vLLM a launch."""
    scan = peer.module("model_executor.layers.mamba.ops.ssd_combined").mamba_chunk_scan_combined_varlen
    count = functools.partial(torch.arange, dtype=torch.int32, device=x.device)
    length, out = len(x) // len(slots), torch.empty_like(x)
    starts, chunk_starts = count(0, len(x) + 1, length), count(0, len(x) + 1, min(length, PEER_CHUNK))
    lists = starts, chunk_starts, starts[1:] // min(length, PEER_CHUNK) - 1, chunk_starts[:-1] // length
    options: dict[str, Any] = {"initial_states": state[slots], "final_states_out": state, "final_state_indices": slots}
    # Its kernel does not compile unless the chunks' states have the dtype of the first ones.
    options["state_dtype"] = state.dtype

    def call() -> tuple[Tensor, Tensor]:
        scan(x, dt, a, b, c, PEER_CHUNK, *lists, out, skip, dt_bias=dt_bias, dt_softplus=softplus, **options)
        return out, state

    return call


def mamba(op: str, label: str, model: Model, sequences: int, length: int = 1) -> Row:
    """Steps are from 0.001 to 0.1 and rates from 1 to 16, as in a new model."""
    _, channels, state_size, groups = model
    tokens, width, has_heads = sequences * length, math.prod(channels), len(channels) == 2

    def build() -> dict[str, Tensor]:
        arrays = {
            "x": normal(tokens, *channels),
            "dt": normal(tokens, channels[0]),
            "a": -1 - 15 * torch.rand(channels[:1] if has_heads else (width, state_size)),
            "b": normal(tokens, groups, state_size),
            "c": normal(tokens, groups, state_size),
            # Slot 0 is vLLM's null one.
            "state": torch.randn(sequences + 1, *channels, state_size) / 8,
            "slots": 1 + torch.randperm(sequences, dtype=torch.int32),
            "skip": torch.randn(channels[0]),
            "dt_bias": torch.linspace(-7, -2.3, channels[0]),
        }
        return arrays if has_heads else arrays | {"gate": normal(tokens, width)}

    by_token = 2 * groups * state_size + (2 * width + channels[0] if has_heads else 4 * width)
    return Row(
        "recurrent",
        op,
        f"{model.name}, {sequences} x {length}",
        build,
        2 * tokens * by_token + 8 * sequences * width * state_size,
        plain_mamba,
        {"selective_step": vllm_step, "chunked_scan": vllm_chunks}.get(op),
        flops=5 * tokens * width * state_size,
        options={"softplus": True},
        label=label,
        # A loop over many tokens takes the compilers too long.
        without=("xla", "torch.compile") if length > 1 else (),
    )


ROWS = [
    mamba("selective_step", "selective_step", NEMOTRON_H, 1),
    mamba("selective_step", "selective_step", NEMOTRON_H, 64),
    mamba("selective_step", "Mamba state update", NEMOTRON_H, 256),
    mamba("selective_step", "Mamba state update", JAMBA, 256),
    mamba("chunked_scan", "chunked_scan", NEMOTRON_H, 1, 8192),
    mamba("chunked_scan", "chunked_scan", NEMOTRON_H, 8, 1024),
    mamba("chunked_scan", "chunked_scan, other lengths", NEMOTRON_H, 1, 64),
    mamba("chunked_scan", "chunked_scan, other lengths", NEMOTRON_H, 1, 32768),
    mamba("selective_scan", "selective_scan", JAMBA, 1, 8192),
]
