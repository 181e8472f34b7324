"""The delta rule's chunked form, in NumPy. The whole of it is judged token by token, with no chunks."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..contracts import delta_chunks as contract
from ..contracts.delta_chunks import CHUNK
from ..contracts.delta_rule import Heads
from .convolution import causal_conv
from .delta_rule import activated_gates, advance, by_value_head
from .precision import Array, rounded, widened
from .sequences import sequences_of

__all__ = ["chunked_delta_rule", "prepare_delta_chunks", "walk_delta_chunks"]


def chunked_delta_rule(
    q: Array,
    k: Array | None,
    v: Array | None,
    gate: Array,
    beta: Array,
    state: Array,
    slots: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_slots: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """See `contracts.delta_chunks.chunked_delta_rule`."""
    contract.chunked_delta_rule(**locals())
    heads, dtype = Heads.of(q, state), q.dtype
    q, k, v = by_value_head(heads, q, k, v, normalize)
    gate, beta = activated_gates(gate, beta, a_log, gate_bias, lower_bound)
    results, states = np.zeros(v.shape), _States(state, checkpoints, checkpoint_offsets, checkpoint_slots)
    for number, rows, held, _ in sequences_of(len(q), state, slots, query_starts, has_state):
        for row in rows:
            results[row], held = advance(held, q[row], k[row], v[row], gate[row], beta_scale * beta[row])
            states.offer(number, row + 1 - rows.start, held)
        states.state[slots[number]] = rounded(held, state.dtype)
    return rounded(results * _scale(scale, heads.key_size), dtype), states.state, states.checkpoints


def prepare_delta_chunks(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    query_starts: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    conv_weight: Array | None = None,
    conv_state: Array | None = None,
    slots: Array | None = None,
    has_state: Array | None = None,
    out_q: Array | None = None,
    out_w: Array | None = None,
    out_u: Array | None = None,
    out_k: Array | None = None,
    out_scores: Array | None = None,
    out_decay: Array | None = None,
) -> tuple[Array, Array, Array, Array, Array, Array, Array | None]:
    """See `contracts.delta_chunks.prepare_delta_chunks`. In a new array, what is not written has every bit set."""
    described = contract.prepare_delta_chunks(**locals())
    decayed_q, w, u, decayed_k, scores, decay = (
        np.full(result.shape, -1, f"int{8 * np.dtype(result.dtype).itemsize}").view(result.dtype)
        if buffer is None
        else buffer.copy()
        for buffer, result in zip((out_q, out_w, out_u, out_k, out_scores, out_decay), described, strict=False)
        if result
    )
    heads = Heads(q.shape[1], v.shape[1], q.shape[2], v.shape[2])
    packed = np.concatenate([x.reshape(len(x), width) for x, width in zip((q, k, v), heads.widths, strict=True)], 1)
    if conv_weight is not None and conv_state is not None and slots is not None:
        taps = conv_weight.reshape(len(conv_weight), -1)
        packed, conv_state = causal_conv(
            packed, taps, conv_state, slots, query_starts=query_starts, has_state=has_state
        )
    q, k, v = by_value_head(heads, packed, None, None, normalize)
    gate, beta = activated_gates(gate, beta, a_log, gate_bias, lower_bound)

    scale = _scale(scale, heads.key_size)
    for chunk, (_, rows) in enumerate(_chunks(query_starts)):
        length = len(rows)
        decayed_k[chunk], scores[rows] = 0, 0
        for head in range(heads.value_heads):
            queries, keys, strength = q[rows, head], k[rows, head], np.diag(beta_scale * beta[rows, head])
            # A gate of -1000 already leaves nothing, and an infinite one has no differences.
            c = np.cumsum(np.maximum(gate[rows, head], -1000).reshape(length, -1), 0)
            seen = keys * np.exp(np.minimum(c[:, None] - c, 0))
            overlaps = np.tril(np.einsum("tk,tsk->ts", keys, seen), -1)
            inverse = np.linalg.solve(np.eye(length) + strength @ overlaps, strength)
            decayed_q[rows, head] = queries * np.exp(c)
            w[rows, head], u[rows, head] = inverse @ (keys * np.exp(c)), inverse @ v[rows, head]
            decayed_k[chunk, head, :length], decay[chunk, head] = seen[-1], np.exp(c[-1])
            scores[rows, head, :length] = np.tril(np.einsum("tk,tsk->ts", queries, seen)) * scale
    return decayed_q, w, u, decayed_k, scores, decay, conv_state


def walk_delta_chunks(
    decayed_q: Array,
    w: Array,
    u: Array,
    decayed_k: Array,
    scores: Array,
    decay: Array,
    state: Array,
    slots: Array,
    query_starts: Array,
    *,
    scale: float | None = None,
    has_state: Array | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_slots: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """See `contracts.delta_chunks.walk_delta_chunks`."""
    contract.walk_delta_chunks(**locals())
    results, states = np.zeros(u.shape), _States(state, checkpoints, checkpoint_offsets, checkpoint_slots)
    held = {each.number: each.start for each in sequences_of(len(u), state, slots, query_starts, has_state)}
    for chunk, (number, rows) in enumerate(_chunks(query_starts)):
        if number not in held:
            continue
        before, length = held[number], len(rows)
        change = widened(u[rows]) - np.einsum("thk,hvk->thv", widened(w[rows]), before)
        causal = np.where(np.tri(length, dtype=bool)[:, None], scores[rows, :, :length], 0)
        results[rows] = _scale(scale, w.shape[2]) * np.einsum("thk,hvk->thv", widened(decayed_q[rows]), before)
        results[rows] += np.einsum("ths,shv->thv", widened(causal), change)
        gained = np.einsum("thv,htk->hvk", change, widened(decayed_k[chunk, :, :length]))
        held[number] = before * decay[chunk, :, None] + gained
        states.offer(number, rows.stop - query_starts[number], held[number])
        states.state[slots[number]] = rounded(held[number], state.dtype)
    return rounded(results, u.dtype), states.state, states.checkpoints


class _States:
    """Copies of the arrays that states are stored in."""

    def __init__(self, state: Array, checkpoints: Array | None, offsets: Array | None, rows: Array | None) -> None:
        self.state, self.checkpoints = state.copy(), None if checkpoints is None else checkpoints.copy()
        self._offsets, self._rows = offsets, rows

    def offer(self, sequence: int, tokens: int, held: Array) -> None:
        """Keep a sequence's state after `tokens`, if that is its checkpoint."""
        if self._offsets is None or self._rows is None or tokens % CHUNK or tokens != self._offsets[sequence]:
            return
        target = self.state if self.checkpoints is None else self.checkpoints
        if 0 <= self._rows[sequence] < len(target):
            target[self._rows[sequence]] = rounded(held, target.dtype)


def _chunks(query_starts: Array) -> Iterator[tuple[int, range]]:
    """Each chunk's sequence and rows."""
    for number, (start, end) in enumerate(pairwise(query_starts)):
        for first in range(start, end, CHUNK):
            yield number, range(first, min(first + CHUNK, end))


def _scale(scale: float | None, key_size: int) -> float:
    return key_size**-0.5 if scale is None else scale
