"""The convolution before a recurrence and the gated norm after it, at Qwen3-Next's sizes."""

from types import SimpleNamespace

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from .. import peer
from ..frameworks import Framework
from ..row import Row, normal
from .norm import normed

CHANNELS, TAPS, HEADS, SIZE = 8192, 4, 32, 128
# The tokens that a program of vLLM's prefill takes.
_PEER_PIECE = 8


def silu(f: Framework, x: Array) -> Array:
    return x / (1 + f.xp.exp(-x))


def convolved(f: Framework, x: Array, weight: Array, state: Array, slots: Array) -> tuple[Array, Array]:
    """The float32 result for sequences of one length, and the new state."""
    inputs = f.xp.concatenate([state[slots], x.reshape(len(slots), -1, x.shape[1])], 1)
    wide, length = f.cast(inputs, f.xp.float32), len(x) // len(slots)
    sums = sum(wide[:, tap : tap + length] * weight[tap] for tap in range(len(weight)))
    return silu(f, sums).reshape(x.shape), f.put(state, slots, inputs[:, length:])


def plain_conv(f: Framework, x: Array, weight: Array, state: Array, slots: Array, **_: Array) -> tuple[Array, Array]:
    result, state = convolved(f, x, weight, state, slots)
    return f.cast(result, x.dtype), state


def plain_gated_norm(f: Framework, x: Array, gate: Array, weight: Array) -> Array:
    return f.cast(normed(f, x, weight) * silu(f, f.cast(gate, f.xp.float32)), x.dtype)


def vllm_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, query_starts: Tensor | None = None) -> peer.Call:
    ops, by_channel = peer.module("model_executor.layers.mamba.ops.causal_conv1d"), weight.T.contiguous()
    if query_starts is None:
        return lambda: (ops.causal_conv1d_update(x, state.mT, by_channel, None, "silu", slots), state)
    pieces = len(x) // len(slots) // _PEER_PIECE
    program = torch.arange(len(slots) * pieces, dtype=torch.int32, device=x.device)
    tables = {"batch_ptr": program // pieces, "token_chunk_offset_ptr": program % pieces}
    counts = {"tot": len(program), "mlist_len": len(program), "mlist": None, "offsetlist": None}
    plan, resumes = SimpleNamespace(nums_dict={_PEER_PIECE: tables | counts}, **tables), slots > 0
    return lambda: (
        ops.causal_conv1d_fn(x.T, by_channel, None, state.mT, query_starts, slots, resumes, metadata=plan).T,
        state,
    )


def vllm_gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> peer.Call:
    ops = peer.module("third_party.flash_linear_attention.ops.layernorm_guard")
    return lambda: ops.rmsnorm_fn(x, weight, None, gate)


def shuffled_slots(count: int) -> Tensor:
    """From 1, since vLLM pads with slot 0."""
    return torch.randperm(count).int() + 1


def conv(sequences: int, length: int, channels: int = CHANNELS) -> Row:
    def build() -> dict[str, Tensor]:
        arrays = {"x": normal(sequences * length, channels), "weight": normal(TAPS, channels) / 2}
        arrays |= {"state": normal(sequences + 1, TAPS - 1, channels), "slots": shuffled_slots(sequences)}
        return arrays | ({"query_starts": torch.arange(sequences + 1).int() * length} if length > 1 else {})

    moved = 2 * channels * (2 * sequences * (length + TAPS - 1) + TAPS)
    return Row("recurrent", "causal_conv", f"Qwen3-Next, {sequences} x {length}", build, moved, plain_conv, vllm_conv)


def gated_norm(tokens: int) -> Row:
    def build() -> dict[str, Tensor]:
        return {"x": normal(tokens, HEADS, SIZE), "gate": normal(tokens, HEADS, SIZE), "weight": normal(SIZE)}

    shape, moved = f"Qwen3-Next, {tokens} x {HEADS} x {SIZE}", 6 * tokens * HEADS * SIZE
    return Row("recurrent", "gated_rms_norm", shape, build, moved, plain_gated_norm, vllm_gated_norm)


ROWS = [conv(64, 1), conv(4, 2048), gated_norm(64), gated_norm(8192)]
