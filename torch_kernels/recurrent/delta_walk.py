"""The kernel of `delta_step`: one head's walk over one sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at, await_inputs, padded_range
from .gates import exp, l2_normalized, log_decay, sigmoid, silu
from .sequences import resumes, rows_of, slot_of, source_column
from .window import as_stored, convolved, read_filter


class Stream(NamedTuple):
    """The queries, the keys or the values, with their share of a convolution. Each ends in `[heads, size]`."""

    x: Strided
    weight: Strided | None
    bias: Strided | None
    history: Strided | None


@triton.jit(do_not_specialize=["tokens", "sequences", "capacity", "columns"])
def delta_step_kernel(
    streams: tl.tuple,
    gate: Strided,
    beta: Strided,
    state: Strided,
    slots: Strided,
    a_log: Strided | None,
    gate_bias: Strided | None,
    query_starts: Strided | None,
    has_state: Strided | None,
    accepted: Strided | None,
    norm_gate: Strided | None,
    norm_weight: Strided | None,
    out: Strided,
    tokens: int,
    sequences: int,
    capacity: int,
    columns: int,
    first_slot: int,
    beta_scale: float,
    scale: float,
    norm_eps: float,
    LOWER_BOUND: tl.constexpr,
    NORMALIZE: tl.constexpr,
    NORM_ACTIVATION: tl.constexpr,
    HISTORY: tl.constexpr,
    CONV_COLUMNS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TOGETHER: tl.constexpr,
    LINE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `ROWS` rows of the states of `TOGETHER` value heads, in turn."""
    PARTS: tl.constexpr = (VALUE_SIZE + ROWS - 1) // ROWS
    first_head = tl.program_id(0) // PARTS * TOGETHER
    sequence, first_head = first_head // VALUE_HEADS, first_head % VALUE_HEADS
    key, value = padded_range(KEY_SIZE), tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    is_key, is_value = key < KEY_SIZE, value < VALUE_SIZE if VALUE_SIZE % ROWS else tl.full((ROWS,), True, tl.int1)
    cell = (value[:, None, None], (tl.arange(0, key.shape[0] // LINE)[:, None] * LINE + tl.arange(0, LINE))[None, :, :])
    in_state = is_value[:, None, None] & (cell[1] < KEY_SIZE)
    await_inputs(PDL)
    first, end = rows_of(query_starts, sequence, sequences, tokens)
    # This also brings the other columns into L1, before `accepted` says which is the source.
    home = slot_of(slots, sequence, sequences, capacity, 0, columns, first_slot)
    column, has_start = source_column(accepted, sequence, sequences), resumes(has_state, sequence, sequences)
    source = home if accepted is None else slot_of(slots, sequence, sequences, capacity, column, columns, first_slot)

    for head in range(first_head, first_head + TOGETHER):
        by_key, by_value = ((head // GROUP, key), is_key), ((head, value), is_value)
        if (source >= 0) & (first < end) & ((home >= 0) | (HISTORY == 0)):
            # The small loads go first, so that the first token is made ready while the state arrives.
            sources: tl.tuple = (streams[0].x, streams[1].x, streams[2].x, gate, beta)
            if norm_gate is not None:
                sources += (norm_gate,)
            places = (by_key, by_key, by_value, ((head, key), is_key), by_value, by_value)
            inputs = _fetch(sources, places, first)
            rate, bias, gain = (
                _read(a_log, (head,), True),
                _read(gate_bias, (head, key), is_key),
                _read(norm_weight, (value,), is_value),
            )
            filters: tl.tuple = ()
            windows: tl.tuple = ()
            for i in tl.static_range(3 * (HISTORY > 0)):
                filters += (read_filter(streams[i].weight, streams[i].bias, places[i][0], places[i][1], HISTORY + 1),)
                windows += (_recall(streams[i].history, home, column, places[i], has_start, HISTORY),)
            held = tl.load(at(state, (source, head) + cell), in_state & has_start, 0.0).to(tl.float32)
            # Several threads may read one element of what is about to be overwritten.
            tl.debug_barrier()

            for row in range(first, end):
                widened = [each.to(tl.float32) for each in inputs]
                q, k, v, decay, rise = widened[:5]
                inputs = _fetch(sources, places, tl.minimum(row + 1, end - 1))
                if accepted is None:
                    place, slot, keeps = 0, home, row == end - 1
                else:
                    place, keeps = row - first, row - first <= CONV_COLUMNS - HISTORY
                    slot = slot_of(slots, sequence, sequences, capacity, place, columns, first_slot)
                if HISTORY > 0:
                    # The other value heads of its group have still to read the history of the queries and keys.
                    is_last = head % GROUP == GROUP - 1
                    q, for_q = _convolve(
                        q, windows[0], filters[0], streams[0].history, home, place, by_key, keeps & is_last
                    )
                    k, for_k = _convolve(
                        k, windows[1], filters[1], streams[1].history, home, place, by_key, keeps & is_last
                    )
                    v, for_v = _convolve(v, windows[2], filters[2], streams[2].history, home, place, by_value, keeps)
                    windows = (for_q, for_k, for_v)
                if NORMALIZE:
                    q, k = l2_normalized(q), l2_normalized(k)
                if a_log is not None:
                    decay, rise = log_decay(decay + bias, rate, LOWER_BOUND), sigmoid(rise)

                held *= _across(exp(decay), LINE)
                held += (beta_scale * rise * (v - _times(held, k)))[:, None, None] * _across(k, LINE)
                if (slot >= 0) & ((accepted is not None) | (row == end - 1)):
                    tl.store(at(state, (slot, head) + cell), held, in_state)
                result = _times(held, q) * scale
                if norm_gate is not None:
                    result = as_stored(result, out)
                    result *= tl.rsqrt(tl.sum(result * result, 0) * (1 / VALUE_SIZE) + norm_eps) * gain
                    result *= silu(widened[5]) if NORM_ACTIVATION == "silu" else sigmoid(widened[5])
                tl.store(at(out, (row, head, value)), result, is_value)
        else:
            for row in range(first, end):
                tl.store(at(out, (row, head, value)), 0.0, is_value)


@triton.jit
def _across(vector: tl.tensor, LINE: tl.constexpr) -> tl.tensor:
    """Lay a vector over the keys, or a scalar, along the rows of a state.

    A state is held as `[rows, lines, LINE]`. Eight lanes then take a cache line of a row, and sum that row in three
    shuffles. As a matrix it would take five, for four times as many rows.
    """
    return vector if len(vector.shape) == 0 else tl.reshape(vector, (vector.shape[0] // LINE, LINE))[None, :, :]


@triton.jit
def _times(state: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(state * _across(vector, state.shape[2]), 1), 1)


@triton.jit
def _load(array: Strided | None, index: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """An array that lacks the last axis gives a scalar, and None gives 0."""
    if array is None:
        loaded = tl.zeros((), tl.float32)
    elif len(array.strides) < len(index):
        loaded = tl.load(at(array, index[:-1]))
    else:
        loaded = tl.load(at(array, index), inside, 0.0)
    return loaded


@triton.jit
def _read(array: Strided | None, index: tl.tuple, inside: tl.tensor) -> tl.tensor:
    return _load(array, index, inside).to(tl.float32)


@triton.jit
def _fetch(sources: tl.tuple, places: tl.tuple, row: tl.tensor) -> tl.tuple:
    """A token's inputs in their own dtypes. Until they are widened, the program need not wait for them."""
    inputs: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        inputs += (_load(sources[i], (row,) + places[i][0], places[i][1]),)
    return inputs


@triton.jit
def _recall(
    history: Strided, slot: tl.tensor, column: tl.tensor, place: tl.tuple, wanted: tl.tensor, HISTORY: tl.constexpr
) -> tl.tuple:
    window: tl.tuple = ()
    for i in tl.static_range(HISTORY):
        window += (_read(history, (slot, column + i) + place[0], place[1] & wanted),)
    return window


@triton.jit
def _convolve(
    x: tl.tensor,
    window: tl.tuple,
    terms: tl.tuple,
    history: Strided,
    slot: tl.tensor,
    column: tl.tensor,
    place: tl.tuple,
    keeps: tl.tensor,
) -> tl.tuple:
    """The activated sum, and the next window, which it stores from `column` on if it `keeps` it."""
    window += (as_stored(x, history),)
    for i in tl.static_range(1, len(window)):
        tl.store(at(history, (slot, column + i - 1) + place[0]), window[i], place[1] & keeps)
    return silu(convolved(terms, window)), window[1:]
