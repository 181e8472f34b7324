"""The stepwise delta rule, with a float32 state. Kimi-K3's heads are those of one GPU in four."""

from typing import Any

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from .. import peer
from ..frameworks import Framework
from ..row import Row, normal
from .convolution import TAPS, convolved, shuffled_slots, silu
from .norm import EPS, normed

SIZE, LOWER_BOUND = 128, -5.0


def sigmoid(f: Framework, x: Array) -> Array:
    return 1 / (1 + f.xp.exp(-f.cast(x, f.xp.float32)))


def plain_gates(
    f: Framework, gate: Array, beta: Array, a_log: Array, gate_bias: Array, lower_bound: float | None = None
) -> tuple[Array, Array]:
    xp, x = f.xp, gate + gate_bias
    if lower_bound is None:
        return -xp.exp(a_log) * xp.log1p(xp.exp(x)), sigmoid(f, beta)
    return lower_bound * sigmoid(f, xp.exp(a_log)[:, None] * x), sigmoid(f, beta)


def plain_steps(f: Framework, q: Array, state: Array, slots: Array, **given: Any) -> tuple[Array, Array, Array | None]:
    """A sequence has a token for each of its slots."""
    xp, table, (_, heads, size, _) = f.xp, slots.reshape(len(slots), -1), state.shape
    x, history = f.cast(q, xp.float32), None
    if "conv_state" in given:
        x, history = convolved(f, q, given["conv_weight"], given["conv_state"], slots)
    x = x.reshape(*table.shape, -1, size)
    key_heads = (x.shape[2] - heads) // 2
    unit = x[:, :, :-heads] * ((x[:, :, :-heads] ** 2).sum(3)[..., None] + 1e-6) ** -0.5
    shared = f.arange(heads, slots) // (heads // key_heads)
    queries, keys, values = unit[:, :, shared], unit[:, :, key_heads + shared], x[:, :, -heads:]
    gates = plain_gates(f, *map(given.get, ("gate", "beta", "a_log", "gate_bias", "lower_bound")))
    decay, beta = (each.reshape(*table.shape, heads, 1, -1) for each in gates)

    held = state[table[f.arange(len(slots), slots), given["accepted"] - 1] if "accepted" in given else slots]
    results = []
    for t in range(table.shape[1]):
        held, key = held * xp.exp(decay[:, t]), keys[:, t, :, None]
        held = held + beta[:, t] * (values[:, t] - (held * key).sum(3))[..., None] * key
        state = f.put(state, table[:, t], held)
        results.append((held * queries[:, t, :, None]).sum(3) * size**-0.5)
    out = xp.stack(results, 1).reshape(len(q), heads, size)
    if "norm_gate" in given:
        opening = (silu if given["norm_activation"] == "silu" else sigmoid)(f, f.cast(given["norm_gate"], xp.float32))
        out = normed(f, out, given["norm_weight"]) * opening
    return f.cast(out, q.dtype), state, history


def vllm_steps(q: Tensor, gate: Tensor, beta: Tensor, state: Tensor, slots: Tensor, **given: Any) -> peer.Call:
    out, gates = q.new_empty(len(q), *state.shape[1:3]), (given["a_log"], given["gate_bias"].flatten())
    norm, history = (given.get("norm_gate"), given.get("norm_weight")), given.get("conv_state")
    if history is not None:
        weight = given["conv_weight"].unflatten(1, (3, -1)).transpose(0, 1).contiguous()
        op = torch.ops._C.fused_kda_decode
        arguments = [q, weight, None, history.mT, gate[None], beta[None], *gates, slots, state, out[None]]
        arguments += [LOWER_BOUND, *norm, EPS]
    elif "accepted" in given:
        op = torch.ops._C.fused_gdn_decode_post_conv_mtp
        arguments = [q, gate, beta, *gates, slots, given["query_starts"], given["accepted"], state, *norm, out]
        arguments += [SIZE**-0.5, EPS, "silu"]
    else:
        ops = peer.module("third_party.flash_linear_attention.ops.fused_recurrent")
        op = ops.fused_recurrent_gated_delta_rule_packed_decode
        arguments = [q, gate, beta, *gates, SIZE**-0.5, state, out[:, None], slots, True]

    def call() -> tuple[Tensor, Tensor, Tensor | None]:
        op(*arguments)
        return out, state, history

    return call


def raw_gates(tokens: int, *shape: int) -> dict[str, Tensor]:
    """Slow decays, which leave the old state a large part of the new one."""
    gates = {"gate": normal(tokens, *shape), "beta": normal(tokens, shape[0])}
    return gates | {"a_log": torch.randn(shape[0]) / 4, "gate_bias": torch.randn(shape) - 4}


def steps(label: str, model: str, sequences: int, drafts: int = 0) -> Row:
    """Kimi-K3's step is fused whole. Qwen3-Next's is bare, or with `drafts` tokens to a sequence, normed."""
    is_kimi, tokens = model == "Kimi-K3", sequences * max(drafts, 1)
    key_heads, heads = (24, 24) if is_kimi else (16, 32)
    channels, norms = (2 * key_heads + heads) * SIZE, is_kimi or drafts > 0

    def build() -> dict[str, Tensor]:
        slots = shuffled_slots(tokens)
        arrays = {"q": normal(tokens, channels), "state": torch.randn(tokens + 1, heads, SIZE, SIZE), "slots": slots}
        arrays |= raw_gates(tokens, heads, SIZE) if is_kimi else raw_gates(tokens, heads)
        if is_kimi:
            arrays |= {
                "conv_weight": torch.randn(TAPS, channels) / 2,
                "conv_state": normal(tokens + 1, TAPS - 1, channels),
            }
        if drafts:
            arrays |= {
                "slots": slots.view(sequences, drafts),
                "accepted": torch.randint(drafts, (sequences,)).int() + 1,
            }
            arrays |= {"query_starts": torch.arange(sequences + 1).int() * drafts}
        return arrays | ({"norm_gate": normal(tokens, heads, SIZE), "norm_weight": torch.randn(SIZE)} if norms else {})

    options: dict[str, Any] = {"k": None, "v": None, "normalize": True}
    options |= {"lower_bound": LOWER_BOUND, "norm_activation": "sigmoid"} if is_kimi else {"norm_activation": "silu"}
    activations = channels * (2 * TAPS - 1 if is_kimi else 1) + heads * SIZE * (1 + norms + is_kimi)
    moved, flops = 4 * (sequences + tokens) * heads * SIZE**2 + 2 * tokens * activations, 7 * tokens * heads * SIZE**2
    shape = f"{model}, {sequences} x {max(drafts, 1)}"
    return Row("recurrent", "delta_step", shape, build, moved, plain_steps, vllm_steps, flops, options, label, 24)


def gates(tokens: int, heads: int = 32) -> Row:
    shape, moved = f"Qwen3-Next, {tokens} x {heads}", 12 * tokens * heads
    return Row("recurrent", "delta_gates", shape, lambda: raw_gates(tokens, heads), moved, plain_gates)


ROWS = [
    *(steps("fused KDA decode", "Kimi-K3", sequences) for sequences in (1, 64)),
    *(steps("fused GDN decode", "Qwen3-Next", sequences, drafts=4) for sequences in (1, 64)),
    *(steps("delta state update", model, 256) for model in ("Kimi-K3", "Qwen3-Next")),
    gates(8192),
]
