"""The delta rule's chunked form, against vLLM's Triton kernels. Each sequence resumes from a float32 state."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array
from gemel.interop.contracts.delta_chunks import CHUNK

from .. import peer
from ..frameworks import TORCH, Framework
from ..row import Row, normal


class Model(NamedTuple):
    """GDN's gates come activated, as vLLM's kernel takes them, and KDA's raw."""

    name: str
    key_heads: int
    value_heads: int
    by_channel: bool = False
    lower_bound: float | None = None
    size: int = 128


QWEN3_NEXT = Model("Qwen3-Next", 16, 32)
KIMI_LINEAR = Model("Kimi-Linear", 32, 32, by_channel=True)
KIMI_K3 = Model("Kimi-K3", 96, 96, by_channel=True, lower_bound=-5.0)
# A loop over even one chunk's tokens takes the compilers too long.
COMPILERS = ("xla", "torch.compile")


def activated(
    f: Framework,
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
) -> list[Array]:
    """The five in float32, as `[tokens, value_heads, size or 1]`."""
    xp, (tokens, heads, _) = f.xp, v.shape
    shared = f.arange(heads, v) // (heads // q.shape[1])
    q, k, v, gate, beta = (f.cast(x, xp.float32) for x in (q[:, shared], k[:, shared], v, gate, beta))
    q, k = (x * ((x * x).sum(2)[..., None] + 1e-6) ** -0.5 for x in (q, k))
    if a_log is not None:
        x, rate, beta = gate + gate_bias, xp.exp(a_log)[:, None], 1 / (1 + xp.exp(-beta))
        gate = -rate * xp.log1p(xp.exp(x)) if lower_bound is None else lower_bound / (1 + xp.exp(-rate * x))
    return [q, k, v, gate.reshape(tokens, heads, -1), beta[..., None]]


def plain_rule(
    f: Framework, state: Array, slots: Array, query_starts: Array, normalize: bool, **inputs: Array
) -> tuple[Array, Array]:
    """Token by token, with no chunks."""
    by_step = [x.reshape(len(slots), -1, *x.shape[1:]).swapaxes(0, 1) for x in activated(f, **inputs)]
    results = []
    for q, k, v, gate, beta in zip(*by_step, strict=True):
        state = state * f.xp.exp(gate)[:, :, None]
        state = state + (beta * (v - (state * k[:, :, None]).sum(3)))[..., None] * k[:, :, None]
        results.append((state * q[:, :, None]).sum(3))
    out = f.xp.stack(results, 1).reshape(inputs["v"].shape) * state.shape[3] ** -0.5
    return f.cast(out, inputs["v"].dtype), state


def plain_prepare(f: Framework, query_starts: Array, normalize: bool, **inputs: Array) -> list[Array]:
    """For one sequence of whole chunks, with a gate for each head."""
    xp, dtype = f.xp, inputs["v"].dtype
    q, k, v, gate, beta = (x.reshape(-1, CHUNK, *x.shape[1:]).swapaxes(1, 2) for x in activated(f, **inputs))
    sums, place = gate.cumsum(2), f.arange(CHUNK, q)
    between = xp.tril(xp.exp((sums - sums.mT).clip(max=0)))
    identity = f.cast(place[:, None] == place, xp.float32)
    inverse = xp.linalg.solve(identity + beta * xp.tril(k @ k.mT * between, -1), beta * identity)
    by_chunk = q * xp.exp(sums), inverse @ (k * xp.exp(sums)), inverse @ v, q @ k.mT * between * q.shape[3] ** -0.5
    decayed_q, w, u, scores = (f.cast(x, dtype).swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in by_chunk)
    decayed_k, decay = f.cast(k * xp.exp(sums[:, :, -1:] - sums), dtype), xp.exp(sums[:, :, -1])
    return [decayed_q, w, u, decayed_k, scores, xp.tile(decay, (1, 1, k.shape[3]))]


def plain_walk(f: Framework, state: Array, slots: Array, query_starts: Array, **pieces: Array) -> tuple[Array, Array]:
    """For one sequence of whole chunks."""
    xp, [held], results = f.xp, state, []
    for chunk, (keys, decay) in enumerate(zip(pieces["decayed_k"], pieces["decay"], strict=True)):
        rows = (pieces[name][chunk * CHUNK :][:CHUNK] for name in ("decayed_q", "w", "u", "scores"))
        q, w, u, scores = (f.cast(x, xp.float32).swapaxes(0, 1) for x in rows)
        change = u - w @ held.mT
        results.append((q @ held.mT * q.shape[2] ** -0.5 + scores @ change).swapaxes(0, 1))
        held = held * decay[:, None] + change.mT @ f.cast(keys, xp.float32)
    return f.cast(xp.concatenate(results), pieces["u"].dtype), held[None]


@functools.cache
def _shared_starts(sequences: int, tokens: int, device: torch.device) -> Tensor:
    """vLLM makes its tables of chunks on the host, once for each tensor. So no timed call may bring a new one."""
    return torch.arange(0, tokens + 1, tokens // sequences, dtype=torch.int32, device=device)


def vllm_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    normalize: bool,
    a_log: Tensor | None = None,
    gate_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> peer.Call:
    arrays = [x[None] for x in (q, k, v, gate, beta)]
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    options["cu_seqlens"] = _shared_starts(len(slots), len(q), q.device)
    if a_log is None or gate_bias is None:
        rule = peer.module("third_party.flash_linear_attention.ops.chunk").chunk_gated_delta_rule
    else:
        rule = peer.module("models.kimi_k3.nvidia.ops.third_party.kda.chunk").chunk_kda_with_fused_gate
        arrays += [a_log, gate_bias.flatten()]
        options |= {"lower_bound": lower_bound, "out": torch.empty_like(v[None])}

    def call() -> tuple[Tensor, Tensor]:
        out, final_state = rule(*arrays, **options)
        return out[0], final_state

    return call


def inputs_of(model: Model, sequences: int, length: int) -> dict[str, Tensor]:
    """Heads remember from a few tokens to a few hundred."""
    tokens, heads, size = sequences * length, model.value_heads, model.size
    arrays = {name: normal(tokens, model.key_heads, size) for name in "qk"} | {"v": normal(tokens, heads, size)}
    arrays["query_starts"] = torch.arange(0, tokens + 1, length, dtype=torch.int32)
    memories = torch.linspace(-6, -1, heads)
    if not model.by_channel:
        return arrays | {"gate": -2 * torch.rand(tokens, heads) * memories.exp(), "beta": torch.rand(tokens, heads)}
    raw = {"gate": normal(tokens, heads, size), "beta": normal(tokens, heads), "a_log": torch.randn(heads) / 8}
    return arrays | raw | {"gate_bias": memories[:, None] - 1 + torch.randn(heads, size) / 4}


def states_of(model: Model, sequences: int) -> dict[str, Tensor]:
    state = torch.randn(sequences, model.value_heads, model.size, model.size) / 8
    return {"state": state, "slots": torch.arange(sequences, dtype=torch.int32)}


def rule(label: str, model: Model, sequences: int, length: int) -> Row:
    tokens, heads, size = sequences * length, model.value_heads, model.size
    moved = 2 * tokens * size * (2 * model.key_heads + (2 + model.by_channel) * heads) + 8 * sequences * heads * size**2
    return Row(
        "recurrent",
        "chunked_delta_rule",
        f"{model.name}, {sequences} x {length}",
        lambda: inputs_of(model, sequences, length) | states_of(model, sequences),
        moved,
        plain_rule,
        vllm_rule,
        flops=2 * tokens * heads * size * (3 * size + 5 * CHUNK),
        options={"normalize": True, "lower_bound": model.lower_bound},
        label=label,
        without=COMPILERS,
        peer_error=2e-2,
    )


def halves(model: Model, tokens: int) -> list[Row]:
    """vLLM has these two only for AMD's cards."""
    heads, size, shape = model.value_heads, model.size, f"{model.name}, 1 x {tokens}"
    between = 2 * tokens * heads * (4 * size + CHUNK)

    def pieces() -> dict[str, Tensor]:
        inputs = inputs_of(model, 1, tokens)
        names = ("decayed_q", "w", "u", "decayed_k", "scores", "decay")
        made = (piece.contiguous() for piece in plain_prepare(TORCH, **inputs, normalize=True))
        return dict(zip(names, made, strict=True)) | states_of(model, 1) | {"query_starts": inputs["query_starts"]}

    row = functools.partial(Row, "recurrent", without=COMPILERS)
    return [
        row(
            "prepare_delta_chunks",
            shape,
            lambda: inputs_of(model, 1, tokens),
            between + 2 * tokens * size * (2 * model.key_heads + heads),
            plain_prepare,
            flops=8 * tokens * heads * size * CHUNK,
            options={"normalize": True},
        ),
        row(
            "walk_delta_chunks",
            shape,
            pieces,
            between + 2 * tokens * heads * size,
            plain_walk,
            flops=2 * tokens * heads * size * (3 * size + CHUNK),
        ),
    ]


ROWS = [
    rule("chunked GDN", QWEN3_NEXT, 1, 8192),
    rule("chunked GDN", QWEN3_NEXT, 8, 1024),
    rule("chunked KDA", KIMI_LINEAR, 1, 8192),
    rule("chunked KDA", KIMI_K3, 1, 8192),
    rule("chunked GDN, other lengths", QWEN3_NEXT, 1, 64),
    rule("chunked GDN, other lengths", QWEN3_NEXT, 1, 32768),
    *halves(QWEN3_NEXT, 8192),
]
