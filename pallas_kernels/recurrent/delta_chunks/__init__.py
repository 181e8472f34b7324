"""The delta rule in chunks: one launch for all that needs no state, and one that walks the states."""

import jax.numpy as jnp
from jax import Array

from ....interop.contracts import delta_chunks as contracts
from ....interop.contracts.delta_chunks import CHUNK, most_chunks
from ....interop.contracts.delta_rule import Heads
from ...targets import dispatch
from ...targets.base import Target, output_buffer
from .chunks import Chunks
from .prepare import Convolution, Gates, Options, prepare
from .walk import Checkpoints, walk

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
    """Run the delta rule over float `[tokens, heads, size]`. Overwrites `state`, `checkpoints` and `out`."""
    results = contracts.chunked_delta_rule(**locals())
    gates, kept = Gates(gate, beta, a_log, gate_bias), Checkpoints(checkpoint_offsets, checkpoint_slots, checkpoints)
    arrays = ((q,) if k is None else (q, k, v), gates, state, slots, query_starts, has_state, kept, out)
    options = _options(lower_bound, beta_scale, normalize, scale, state.shape[3])
    return dispatch(_chunked_delta_rule, results, *arrays, options=options)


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
    """Make the chunks of float `[tokens, heads, size]`. Overwrites `conv_state` and the arguments named `out_`."""
    results = contracts.prepare_delta_chunks(**locals())
    convolution = None if conv_weight is None else Convolution(conv_weight, conv_state, slots, has_state)
    given = Chunks(out_q, out_w, out_u, out_k, out_scores, out_decay)
    arrays = ((q, k, v), Gates(gate, beta, a_log, gate_bias), convolution, query_starts, given)
    options = _options(lower_bound, beta_scale, normalize, scale, q.shape[2])
    return dispatch(_prepare_delta_chunks, results, *arrays, options=options)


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
    """Take each state through its sequence's chunks. Overwrites `state`, `checkpoints` and `out`."""
    results = contracts.walk_delta_chunks(**locals())
    chunks = Chunks(decayed_q, w, u, decayed_k, scores, decay)
    arrays = (
        chunks,
        state,
        slots,
        query_starts,
        has_state,
        Checkpoints(checkpoint_offsets, checkpoint_slots, checkpoints),
    )
    return dispatch(_walk_delta_chunks, results, *arrays, out, scale=_scale(scale, w.shape[2]))


def _chunked_delta_rule(
    target: Target,
    inputs: tuple[Array, ...],
    gates: Gates,
    state: Array,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    checkpoints: Checkpoints,
    out: Array | None,
    *,
    options: Options,
) -> list[Array | None]:
    q, heads, sequences = inputs[0], Heads.of(inputs[0], state), len(slots)
    if query_starts is None:
        query_starts = jnp.arange(sequences + 1) * (len(q) // max(sequences, 1))
    buffers = _buffers(Chunks._make([None] * 6), q, heads, sequences)
    chunks, _ = prepare(target, inputs, gates, None, query_starts, buffers, heads, options)
    return _walk_delta_chunks(
        target, chunks, state, slots, query_starts, has_state, checkpoints, out, scale=options.scale, causal=True
    )


def _prepare_delta_chunks(
    target: Target,
    inputs: tuple[Array, Array, Array],
    gates: Gates,
    convolution: Convolution | None,
    query_starts: Array,
    given: Chunks,
    *,
    options: Options,
) -> tuple[Chunks, Array | None]:
    q, _, v = inputs
    heads = Heads(q.shape[1], v.shape[1], q.shape[2], v.shape[2])
    buffers = _buffers(given, q, heads, len(query_starts) - 1)
    return prepare(target, inputs, gates, convolution, query_starts, buffers, heads, options)


def _walk_delta_chunks(
    target: Target,
    chunks: Chunks,
    state: Array,
    slots: Array,
    query_starts: Array,
    has_state: Array | None,
    checkpoints: Checkpoints,
    out: Array | None,
    *,
    scale: float,
    causal: bool = False,
) -> list[Array | None]:
    buffer = output_buffer(out, chunks.u.shape, chunks.u.dtype)
    return walk(target, chunks, state, slots, query_starts, has_state, checkpoints, buffer, scale, causal)


def _buffers(given: Chunks, q: Array, heads: Heads, sequences: int) -> Chunks:
    """The `given` arrays, and requests for the others."""
    count = most_chunks(len(q), sequences) if given.decayed_k is None else len(given.decayed_k)
    tokens, chunks, size = (len(q), heads.value_heads), (count, heads.value_heads), heads.key_size
    shapes = (*tokens, size), (*tokens, size), (*tokens, heads.value_size), (*chunks, CHUNK, size), (*tokens, CHUNK)
    return Chunks._make(map(output_buffer, given, (*shapes, (*chunks, size)), [q.dtype] * 5 + [jnp.float32]))


def _options(lower_bound: float | None, beta_scale: float, normalize: bool, scale: float | None, size: int) -> Options:
    bound = None if lower_bound is None else float(lower_bound)
    return Options(bound, float(beta_scale), bool(normalize), _scale(scale, size))


def _scale(scale: float | None, key_size: int) -> float:
    return key_size**-0.5 if scale is None else float(scale)
