"""The half that needs no state. A program takes one chunk of one value head."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....interop.contracts import delta_chunks as contracts
from ...activation import LOG2_E
from ...runtime import Strided, fixed_strides, launch, strided
from ...tiles import at, await_inputs
from ..gates import l2_normalized, log_decay, sigmoid, silu
from ..sequences import resumes, rows_of, slot_of
from .chunks import CHUNK, Chunks, owner_of, tile_width
from .triangles import (
    blank_tile,
    decay_over,
    decayed_by_channel,
    decayed_by_head,
    invert,
    product,
    split_gates,
    token_pairs,
)

_LEAST_GATE = tl.constexpr(contracts.LEAST_GATE)
_WARPS, _REGISTERS = 4, 255


class Gates(NamedTuple):
    """The two gates, and what activates them."""

    gate: Any
    beta: Any
    a_log: Any
    bias: Any


class Convolution(NamedTuple):
    """`weight` and `state` are tuples, with the `[taps or slots, ..., heads, size]` views for q, k and v."""

    weight: Any
    state: Any
    slots: Any
    has_state: Any


def prepare(
    inputs: tuple[Tensor, Tensor, Tensor],
    gates: Gates,
    convolution: Convolution | None,
    query_starts: Tensor | None,
    chunks: Chunks,
    *,
    sequences: int,
    lower_bound: float | None,
    beta_scale: float,
    normalize: bool,
    scale: float,
) -> None:
    """Fill `chunks` from the queries, keys and values."""
    q, k, v = inputs
    (tokens, key_heads, key_size), (_, value_heads, value_size) = q.shape, v.shape
    by_channel, taps, conv_slots = gates.gate.ndim == 3, 0, 0
    if convolution is not None:
        weights, states, slots, has_state = convolution
        taps, conv_slots = len(weights[0]), len(states[0])
        weights, states = (tuple(map(strided, parts)) for parts in (weights, states))
        convolution = Convolution(weights, states, strided(slots), strided(has_state))
    launch(
        _prepare_delta_chunks_kernel,
        (min(len(chunks.decay), contracts.most_chunks(tokens, sequences)) * value_heads,),
        warps=_WARPS,
        registers=_REGISTERS,
        q=fixed_strides(q),
        k=fixed_strides(k),
        v=fixed_strides(v),
        gates=Gates(*map(strided, gates)),
        convolution=convolution,
        query_starts=strided(query_starts),
        chunks=Chunks(*map(fixed_strides, chunks)),
        sequences=sequences,
        tokens=tokens,
        conv_slots=conv_slots,
        beta_scale=beta_scale,
        scale=scale,
        HEADS=value_heads,
        GROUP=value_heads // key_heads,
        KEY_SIZE=key_size,
        KEY_WIDTH=tile_width(key_size),
        VALUE_SIZE=value_size,
        VALUE_WIDTH=tile_width(value_size),
        TAPS=taps,
        BY_CHANNEL=by_channel,
        LOWER_BOUND=lower_bound,
        NORMALIZE=normalize,
    )


@triton.jit(do_not_specialize=["sequences", "tokens", "conv_slots"])
def _prepare_delta_chunks_kernel(
    q: Strided,
    k: Strided,
    v: Strided,
    gates: Gates,
    convolution: Convolution | None,
    query_starts: Strided | None,
    chunks: Chunks,
    sequences: int,
    tokens: int,
    conv_slots: int,
    beta_scale: float,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    await_inputs(PDL)
    sequence, place = owner_of(query_starts, chunk, sequences, tokens)
    if sequence == sequences:
        return
    start, end = rows_of(query_starts, sequence, sequences, tokens)
    first = start + place * CHUNK
    length = tl.minimum(end - first, CHUNK)
    row, column = token_pairs()
    token, used = first.to(tl.int64) + row, row < length
    key, value = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    in_keys, in_values = used & (key < KEY_SIZE), used & (value < VALUE_SIZE)

    if convolution is not None:
        slot = slot_of(convolution.slots, sequence, sequences, conv_slots)
        span = (start, end, place * CHUNK, slot, resumes(convolution.has_state, sequence, sequences))
        queries = _convolved(q, convolution.weight[0], convolution.state[0], span, head, key, KEY_SIZE, TAPS)
        keys = _convolved(k, convolution.weight[1], convolution.state[1], span, head, key, KEY_SIZE, TAPS)
        values = _convolved(v, convolution.weight[2], convolution.state[2], span, head, value, VALUE_SIZE, TAPS)
    else:
        queries = tl.load(at(q, (token, head // GROUP, key)), in_keys, 0.0)
        keys = tl.load(at(k, (token, head // GROUP, key)), in_keys, 0.0)
        values = tl.load(at(v, (token, head, value)), in_values, 0.0)
    dtype: tl.constexpr = keys.dtype
    beta = tl.load(at(gates.beta, (token, head)), used, 0.0).to(tl.float32)
    beta = tl.where(used, (beta if gates.a_log is None else sigmoid(beta)) * beta_scale, 0.0)
    if BY_CHANNEL:
        channel = tl.broadcast_to(tl.minimum(key, KEY_SIZE - 1) if KEY_SIZE < KEY_WIDTH else key, (CHUNK, KEY_WIDTH))
        gate = _log2_decay(gates, token, (head, channel), used, LOWER_BOUND)
    else:
        step = tl.arange(0, CHUNK)
        gate = _log2_decay(gates, first + step, (head,), step < length, LOWER_BOUND)
    if NORMALIZE:
        queries, keys = l2_normalized(queries.to(tl.float32)).to(dtype), l2_normalized(keys.to(tl.float32)).to(dtype)

    each_key = tl.arange(0, KEY_WIDTH)
    tl.store(at(chunks.decay, (chunk, head, each_key)), tl.exp2(tl.sum(gate, 0)), each_key < KEY_SIZE)
    # Each branch has the order that needs the fewest registers.
    decayed_q, decayed_k = at(chunks.decayed_q, (token, head, key)), at(chunks.decayed_k, (chunk, head, row, key))
    if BY_CHANNEL:
        terms, blank = split_gates(gate, dtype), blank_tile().to(tl.bfloat16)
        scores, overlaps = decayed_by_channel(queries, keys, terms, blank, scale, length)
        tl.store(at(chunks.scores, (token, head, column)), scores, used)
        tl.store(decayed_k, keys * decay_over(column > row, terms, blank, length), key < KEY_SIZE)
        since_start = decay_over(column <= row, terms, blank, length)
        tl.store(decayed_q, queries * since_start, in_keys)
        erasers = (keys * since_start).to(dtype)
    else:
        # After a strong gate, float32 sums would lose the weak ones.
        sums = tl.cumsum(gate.to(tl.float64), 0)
        tl.store(decayed_k, keys * tl.exp2((tl.min(sums, 0) - sums).to(tl.float32))[:, None], key < KEY_SIZE)
        since_start = tl.exp2(sums.to(tl.float32))[:, None]
        tl.store(decayed_q, queries * since_start, in_keys)
        erasers = (keys * since_start).to(dtype)
        scores, overlaps = decayed_by_head(queries, keys, sums, scale)
        tl.store(at(chunks.scores, (token, head, column)), scores, used)

    inverse = invert(overlaps, beta, length)
    tl.store(at(chunks.w, (token, head, key)), product(inverse, erasers), in_keys)
    tl.store(at(chunks.u, (token, head, value)), product(inverse, values), in_values)


@triton.jit
def _log2_decay(gates: Gates, token: tl.tensor, index: tl.tuple, used: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """The activated gates at `index`, as powers of two. Tokens that are not `used` do not decay."""
    gate = tl.load(at(gates.gate, (token,) + index), used, 0.0).to(tl.float32)
    if gates.bias is not None:
        gate += tl.load(at(gates.bias, index)).to(tl.float32)
    if gates.a_log is not None:
        gate = log_decay(gate, tl.load(at(gates.a_log, (index[0],))).to(tl.float32), BOUND)
    return tl.where(used, tl.maximum(gate * LOG2_E, _LEAST_GATE, tl.PropagateNan.ALL), 0.0)


@triton.jit
def _convolved(
    x: Strided,
    weight: Strided,
    state: Strided,
    span: tl.tuple,
    head: tl.tensor,
    column: tl.tensor,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """A chunk of one head after the convolution. Only a first chunk reads the history, so it also replaces it."""
    start, end, offset, slot, _ = span
    row, inside = tl.arange(0, CHUNK)[:, None], (column < SIZE) & (slot >= 0)
    sums = tl.zeros((CHUNK, column.shape[1]), tl.float32)
    for tap in range(TAPS):
        inputs = _inputs_at(x, state, span, offset + row + (tap - (TAPS - 1)), head, column, inside, TAPS)
        sums += inputs.to(tl.float32) * tl.load(at(weight, (tap, head, column)), inside, 0.0).to(tl.float32)
    if offset == 0:
        kept = tl.arange(0, 8)[:, None]
        latest = _inputs_at(x, state, span, end - start - (TAPS - 1) + kept, head, column, inside, TAPS)
        tl.debug_barrier()
        tl.store(at(state, (slot, kept, head, column)), latest, inside & (kept < TAPS - 1))
    return tl.where(start + offset + row < end, silu(sums), 0.0).to(x.base.dtype.element_ty)


@triton.jit
def _inputs_at(
    x: Strided,
    state: Strided,
    span: tl.tuple,
    position: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """A sequence's inputs at positions counted from its first token. The negative ones are its history."""
    start, end, _, slot, has_history = span
    new = tl.load(at(x, (start + position, head, column)), inside & (position >= 0) & (start + position < end), 0.0)
    old = tl.load(at(state, (slot, position + (TAPS - 1), head, column)), inside & (position < 0) & has_history, 0.0)
    return tl.where(position < 0, old, new)
