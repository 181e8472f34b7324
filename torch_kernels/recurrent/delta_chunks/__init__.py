"""The delta rule in chunks: one launch for all that needs no state, and one that walks the states."""

import torch
from torch import Tensor

from ....interop.contracts import delta_chunks as contracts
from ....interop.contracts.delta_rule import Heads
from ....interop.replay import replayed
from ...runtime import allocate, torch_op
from .chunks import Chunks
from .prepare import Convolution, Gates, prepare
from .walk import Checkpoints, walk

__all__ = ["chunked_delta_rule", "prepare_delta_chunks", "walk_delta_chunks"]


@replayed
def chunked_delta_rule(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    *,
    a_log: Tensor | None = None,
    gate_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    checkpoints: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Run the delta rule over float `[tokens, heads, size]`. Overwrites `state`, `checkpoints` and `out`."""
    result, _, _ = contracts.chunked_delta_rule(
        q, k, v, gate, beta, state, slots, a_log=a_log, gate_bias=gate_bias, lower_bound=lower_bound,
        beta_scale=beta_scale, normalize=normalize, scale=scale, query_starts=query_starts, has_state=has_state,
        checkpoint_offsets=checkpoint_offsets, checkpoint_slots=checkpoint_slots, checkpoints=checkpoints, out=out,
    )  # fmt: skip
    out = allocate(result, out, q)
    _chunked_delta_rule(
        q, k, v, gate, beta, state, slots, a_log, gate_bias, query_starts, has_state, checkpoint_offsets,
        checkpoint_slots, checkpoints, out, lower_bound, beta_scale, normalize, _scale(scale, state.shape[3]),
    )  # fmt: skip
    return out, state, checkpoints


@replayed
def prepare_delta_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    query_starts: Tensor,
    *,
    a_log: Tensor | None = None,
    gate_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    conv_weight: Tensor | None = None,
    conv_state: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    out_q: Tensor | None = None,
    out_w: Tensor | None = None,
    out_u: Tensor | None = None,
    out_k: Tensor | None = None,
    out_scores: Tensor | None = None,
    out_decay: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Make the chunks of float `[tokens, heads, size]`. Overwrites `conv_state` and the arguments named `out_`."""
    results = contracts.prepare_delta_chunks(
        q, k, v, gate, beta, query_starts, a_log=a_log, gate_bias=gate_bias, lower_bound=lower_bound,
        beta_scale=beta_scale, normalize=normalize, scale=scale, conv_weight=conv_weight, conv_state=conv_state,
        slots=slots, has_state=has_state, out_q=out_q, out_w=out_w, out_u=out_u, out_k=out_k, out_scores=out_scores,
        out_decay=out_decay,
    )  # fmt: skip
    given = (out_q, out_w, out_u, out_k, out_scores, out_decay)
    chunks = Chunks(*[allocate(result, buffer, q) for result, buffer in zip(results[:-1], given, strict=True)])
    _prepare_delta_chunks(
        q, k, v, gate, beta, query_starts, a_log, gate_bias, conv_weight, conv_state, slots, has_state, *chunks,
        lower_bound, beta_scale, normalize, _scale(scale, q.shape[2]),
    )  # fmt: skip
    return *chunks, conv_state


@replayed
def walk_delta_chunks(
    decayed_q: Tensor,
    w: Tensor,
    u: Tensor,
    decayed_k: Tensor,
    scores: Tensor,
    decay: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    *,
    scale: float | None = None,
    has_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    checkpoints: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Take each state through its sequence's chunks. Overwrites `state`, `checkpoints` and `out`."""
    result, _, _ = contracts.walk_delta_chunks(
        decayed_q, w, u, decayed_k, scores, decay, state, slots, query_starts, scale=scale, has_state=has_state,
        checkpoint_offsets=checkpoint_offsets, checkpoint_slots=checkpoint_slots, checkpoints=checkpoints, out=out,
    )  # fmt: skip
    out = allocate(result, out, u)
    _walk_delta_chunks(
        decayed_q, w, u, decayed_k, scores, decay, state, slots, query_starts, has_state, checkpoint_offsets,
        checkpoint_slots, checkpoints, out, _scale(scale, w.shape[2]),
    )  # fmt: skip
    return out, state, checkpoints


@torch_op("state", "checkpoints", "out")
def _chunked_delta_rule(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    a_log: Tensor | None,
    gate_bias: Tensor | None,
    query_starts: Tensor | None,
    has_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_slots: Tensor | None,
    checkpoints: Tensor | None,
    out: Tensor,
    lower_bound: float | None,
    beta_scale: float,
    normalize: bool,
    scale: float,
) -> None:
    heads, tokens, sequences = Heads.of(q, state), len(q), len(slots)
    count, (_, value_heads, key_size, _) = contracts.most_chunks(tokens, sequences), heads
    chunks = Chunks(
        decayed_q=q.new_empty(tokens, value_heads, key_size),
        w=q.new_empty(tokens, value_heads, key_size),
        u=q.new_empty(out.shape),
        decayed_k=q.new_empty(count, value_heads, contracts.CHUNK, key_size),
        scores=q.new_empty(tokens, value_heads, contracts.CHUNK),
        decay=q.new_empty(count, value_heads, key_size, dtype=torch.float32),
    )
    prepare(
        _unpacked(q, heads) if k is None or v is None else (q, k, v), Gates(gate, beta, a_log, gate_bias), None,
        query_starts, chunks, sequences=sequences, lower_bound=lower_bound, beta_scale=beta_scale, normalize=normalize,
        scale=scale,
    )  # fmt: skip
    kept = _checkpoints(checkpoint_offsets, checkpoint_slots, checkpoints, state)
    walk(chunks, state, slots, query_starts, has_state, kept, out, scale, causal=True)


@torch_op("conv_state", "out_q", "out_w", "out_u", "out_k", "out_scores", "out_decay")
def _prepare_delta_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    query_starts: Tensor,
    a_log: Tensor | None,
    gate_bias: Tensor | None,
    conv_weight: Tensor | None,
    conv_state: Tensor | None,
    slots: Tensor | None,
    has_state: Tensor | None,
    out_q: Tensor,
    out_w: Tensor,
    out_u: Tensor,
    out_k: Tensor,
    out_scores: Tensor,
    out_decay: Tensor,
    lower_bound: float | None,
    beta_scale: float,
    normalize: bool,
    scale: float,
) -> None:
    convolution, heads = None, Heads(q.shape[1], v.shape[1], q.shape[2], v.shape[2])
    if conv_weight is not None and conv_state is not None:
        in_parts = conv_weight.ndim == 3
        weights = conv_weight.unflatten(2, q.shape[1:]).unbind(1) if in_parts else _unpacked(conv_weight, heads)
        convolution = Convolution(weights, _unpacked(conv_state, heads), slots, has_state)
    prepare(
        (q, k, v), Gates(gate, beta, a_log, gate_bias), convolution, query_starts,
        Chunks(out_q, out_w, out_u, out_k, out_scores, out_decay), sequences=len(query_starts) - 1,
        lower_bound=lower_bound, beta_scale=beta_scale, normalize=normalize, scale=scale,
    )  # fmt: skip


@torch_op("state", "checkpoints", "out")
def _walk_delta_chunks(
    decayed_q: Tensor,
    w: Tensor,
    u: Tensor,
    decayed_k: Tensor,
    scores: Tensor,
    decay: Tensor,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    has_state: Tensor | None,
    checkpoint_offsets: Tensor | None,
    checkpoint_slots: Tensor | None,
    checkpoints: Tensor | None,
    out: Tensor,
    scale: float,
) -> None:
    kept = _checkpoints(checkpoint_offsets, checkpoint_slots, checkpoints, state)
    chunks = Chunks(decayed_q, w, u, decayed_k, scores, decay)
    walk(chunks, state, slots, query_starts, has_state, kept, out, scale, causal=False)


def _scale(scale: float | None, key_size: int) -> float:
    return key_size**-0.5 if scale is None else float(scale)


def _unpacked(packed: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries', keys' and values' heads in a last axis of all their channels."""
    q, k, v = packed.split(heads.widths, -1)
    key_shape, value_shape = (heads.key_heads, heads.key_size), (heads.value_heads, heads.value_size)
    return q.unflatten(-1, key_shape), k.unflatten(-1, key_shape), v.unflatten(-1, value_shape)


def _checkpoints(offsets: Tensor | None, slots: Tensor | None, own: Tensor | None, state: Tensor) -> Checkpoints | None:
    return None if offsets is None else Checkpoints(offsets, slots, state if own is None else own)
