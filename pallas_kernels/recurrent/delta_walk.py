"""The body of `delta_step`: one head's walk over one sequence."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.delta_rule import Heads
from ..targets.base import Program, Ref, Scalar, divide, spread
from ..targets.matrix import Matrix
from .gates import exp, l2_normalized, log_decay, sigmoid, silu
from .sequences import Sequences
from .window import Filter, as_stored, either, fetch_row, finish_reading, read_row, write_row


class Operands(NamedTuple):
    """What a launch reads, each as a matrix with the heads side by side. In a program, they are one head's columns."""

    q: Any
    k: Any
    v: Any
    gate: Any
    beta: Any
    norm_gate: Any
    a_log: Any
    gate_bias: Any
    norm_weight: Any
    conv_weight: Any
    conv_bias: Any


class Options(NamedTuple):
    """The arguments that are compiled in."""

    lower_bound: float | None
    beta_scale: float
    normalize: bool
    scale: float
    first_slot: int
    norm_activation: str
    norm_eps: float


class Head(NamedTuple):
    """Picks one value head's columns out of refs that have all heads', and of its values only some `rows`."""

    heads: Heads
    number: Array
    rows: Any

    def of(self, ref: Ref) -> Ref:
        size = ref.shape[1] // self.heads.value_heads
        return ref.at[:, pl.ds(self.number * size, size)]

    def values(self, ref: Ref) -> Ref:
        return self.of(ref) if ref.shape[1] == self.heads.value_heads else self.of(ref).at[:, self.rows]

    def streams(self, q: Ref, k: Ref | None = None, v: Ref | None = None) -> list[Ref]:
        """Its queries, keys and values. Alone, `q` is packed."""
        if k is None:
            q, k, v = (q.at[:, pl.ds(i * self.heads.widths[0], width)] for i, width in enumerate(self.heads.widths))
        keys = pl.ds(divide(self.number, self.heads.group) * self.heads.key_size, self.heads.key_size)
        return [q.at[:, keys], k.at[:, keys], self.values(v)]


def walk(
    p: Program,
    batch: Sequences,
    sequence: Array,
    head: Head,
    refs: Operands,
    options: Options,
    out: Ref,
    states: Ref,
    histories: Ref | None,
) -> None:
    """All of a sequence's tokens, for one head."""
    (first, end), resumes, speculative = batch.rows_of(sequence), batch.resumes(sequence), batch.accepted is not None
    key_size, rows = head.heads.key_size, head.rows.size
    sources = [*head.streams(refs.q, refs.k, refs.v), head.of(refs.gate), head.values(refs.beta)]
    sources += [] if refs.norm_gate is None else [head.of(refs.norm_gate)]

    def fetch(row: Array) -> list[Array]:
        widths = (key_size, key_size, rows, key_size, rows, rows)
        return [fetch_row(p, ref, row, width) for ref, width in zip(sources, widths, strict=False)]

    def state_in(slot: Array) -> Ref:
        return states.at[slot, head.number, head.rows]

    # The small loads go first, so that the first token is made ready while the state arrives.
    inputs = fetch(first)
    a_log, gate_bias = (
        None if ref is None else read_row(p, head.of(ref), 0, key_size) for ref in (refs.a_log, refs.gate_bias)
    )
    norm_weight = None if refs.norm_weight is None else read_row(p, refs.norm_weight, 0)
    held, filters, windows = [], [], []
    if histories is not None:
        held, column = head.streams(histories.at[batch.slot_of(sequence)]), batch.source_column(sequence)
        biases = [None] * 3 if refs.conv_bias is None else head.streams(refs.conv_bias)
        filters = [Filter.of(p, *each) for each in zip(head.streams(refs.conv_weight), biases, strict=True)]
        windows = [[read_row(p, ref, column + i) for i in range(refs.conv_weight.shape[0] - 1)] for ref in held]
    source = state_in(batch.source_of(sequence))
    matrix = Matrix.of(p, source)
    state = matrix.load(source)
    finish_reading(p)

    def remember(windows: list[list[Array]], column: Scalar) -> None:
        def write(stream: int) -> None:
            for i, each in enumerate(windows[stream]):
                write_row(p, held[stream], column + i, each)

        # The other value heads of its group have still to read the history of the queries and keys.
        is_last = lax.rem(head.number + 1, head.heads.group) == 0
        for stream in range(3):
            pl.when(is_last | (stream == 2))(functools.partial(write, stream))

    def advance(row: Array, carried: tuple[Array, list[list[Array]], list[Array]]) -> Any:
        state, windows, inputs = carried
        following = fetch(jnp.minimum(row + 1, end - 1))
        q, k, v, gate, beta, *norm_gate = (each.astype(jnp.float32) for each in inputs)
        column = row - first if speculative else 0
        slot = batch.slot_of(sequence, column)
        if histories is not None:
            windows = [[*window, as_stored(x, histories)] for window, x in zip(windows, (q, k, v), strict=True)]
            q, k, v = (silu(convolve(window)) for convolve, window in zip(filters, windows, strict=True))
            windows = [window[1:] for window in windows]
            room = histories.shape[1] - len(windows[0])
            pl.when(column <= room if speculative else row == end - 1)(lambda: remember(windows, column))
        if options.normalize:
            q, k = l2_normalized(q), l2_normalized(k)
        if a_log is not None:
            gate = log_decay(gate if gate_bias is None else gate + gate_bias, a_log, options.lower_bound)
            beta = sigmoid(beta)

        decay, k, v, beta = matrix.spread([exp(gate), k], [v, beta * options.beta_scale])
        state *= decay
        state += beta * (v - spread(jnp.sum(state * k, 1), state)) * k
        pl.when((slot >= 0) & (speculative | (row == end - 1)))(lambda: matrix.store(state_in(slot), state))
        result = matrix.row_sums(state * matrix.spread([q * options.scale])[0])
        if norm_weight is not None:
            result = as_stored(result, out)
            result *= spread(lax.rsqrt(jnp.sum(result * result, 1) * (1 / rows) + options.norm_eps), result)
            result *= norm_weight * (silu if options.norm_activation == "silu" else sigmoid)(*norm_gate)
        write_row(p, head.values(out), row, result)
        return state, windows, following

    if batch.has_state is not None:
        state, windows = either(resumes, state, 0), [[either(resumes, x, 0) for x in each] for each in windows]
    lax.fori_loop(first, end, advance, (state, windows, inputs))
