"""The half that needs no state. A program takes one chunk of one value head."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ....interop.contracts.delta_chunks import CHUNK, LEAST_GATE, most_chunks
from ....interop.contracts.delta_rule import Heads
from ....interop.polynomials import LOG2_E
from ...targets.base import Block, Listed, Program, Ref, Target, divide, iota, spread
from ...targets.gpu import GpuProgram
from ...targets.products import Times, for_products, narrowed, tile_shape
from ..gates import l2_normalized, log_decay, sigmoid, silu
from ..sequences import Sequences, as_scalars
from .chunks import Chunks, adjacent, as_rows, chunk_starts, part
from .triangles import decayed_by_channel, decayed_by_head, invert, summing, token_pairs


class Gates(NamedTuple):
    """The two gates, and what activates them."""

    gate: Any
    beta: Any
    a_log: Any
    bias: Any


class Convolution(NamedTuple):
    """The arguments of `causal_conv`."""

    weight: Any
    state: Any
    slots: Any
    has_state: Any


class Options(NamedTuple):
    """What is compiled in."""

    lower_bound: float | None
    beta_scale: float
    normalize: bool
    scale: float


def prepare(
    target: Target,
    inputs: Sequence[Array],
    gates: Gates,
    convolution: Convolution | None,
    query_starts: Array,
    chunks: Chunks,
    heads: Heads,
    options: Options,
) -> tuple[Chunks, Array | None]:
    """Fill `chunks` from the queries, keys and values, or from all of them packed. Also returns the new history."""
    tokens, sequences, by_channel = len(gates.beta), len(query_starts) - 1, gates.gate.ndim == 3
    capacity = 0 if convolution is None else len(convolution.state)

    def prepare_delta_chunks_kernel(p: Program, firsts: Ref, a_log: Ref, head_bias: Ref, *refs: Ref) -> None:
        gate, beta, channel_bias, weight, *sources = refs[4:-7]
        *results, history = refs[-7:]
        starts, slots, has_state = refs[:3]
        batch = Sequences(starts, slots, has_state, None, sequences, tokens, capacity)
        chunk, head = divide(p.ids[0], heads.value_heads), lax.rem(jnp.int32(p.ids[0]), heads.value_heads)
        sequence = batch._replace(query_starts=firsts).sequence_at(chunk)

        @pl.when(sequence < sequences)
        def _() -> None:
            start, end = batch.rows_of(sequence)
            work = _Work(for_products(p), heads, options, chunk, head, start, (chunk - firsts[sequence]) * CHUNK, end)
            columns = work.own(sources if len(sources) == 3 else _unpacked(sources[0], heads))
            if weight is None:
                tiles = (work.p.load_listed(each, work.rows) for each in columns)
            else:
                slot, resumes = batch.slot_of(sequence), batch.resumes(sequence)
                weights, histories = (work.own(_unpacked(x, heads)) for x in (weight, history.at[jnp.maximum(slot, 0)]))
                tiles = (work.convolved(*x, slot >= 0, resumes) for x in zip(columns, weights, histories, strict=True))
            activated = work.activated(Gates(gate, beta, a_log, channel_bias if by_channel else head_bias), by_channel)
            work.fill(Chunks(*results), tiles, *activated, by_channel)

    a_log, head_bias = (x if x is None else x.astype(jnp.float32) for x in (gates.a_log, gates.bias))
    head_bias, channel_bias = (None, gates.bias) if by_channel else (head_bias, None)
    weight, history, slots, has_state = convolution or (None, None, query_starts, None)
    arrays = [gates.gate, gates.beta, channel_bias if channel_bias is None else channel_bias[None], weight, *inputs]
    *filled, history = target.launch(
        prepare_delta_chunks_kernel,
        grid=(min(chunks.decay.shape[0], most_chunks(tokens, sequences)) * heads.value_heads,),
        tile=None,
        scalars=[chunk_starts(query_starts, tokens), a_log, head_bias, *as_scalars(query_starts, slots, has_state)],
        inputs=[None if array is None else Block(as_rows(array)) for array in arrays],
        outputs=[*map(Block, chunks.as_operands()), None if history is None else Block(history)],
    )
    return Chunks(*(array.reshape(like.shape) for array, like in zip(filled, chunks, strict=True))), history


@dataclasses.dataclass(frozen=True)
class _Work:
    """A program's chunk, which lies `offset` tokens into the sequence of rows `[start, end)`."""

    p: Program
    heads: Heads
    options: Options
    chunk: Array
    head: Array
    start: Array
    offset: Array
    end: Array

    @property
    def rows(self) -> Listed:
        return adjacent(self.start + self.offset, self.end)

    @property
    def length(self) -> Array:
        return jnp.minimum(self.end - self.start - self.offset, CHUNK)

    def own(self, refs: Sequence[Ref]) -> list[Ref]:
        """This head's columns, of refs with those of all queries, all keys and all values."""
        (q, k, v), heads = refs, self.heads
        key_parts = (part(x, divide(self.head, heads.group), heads.key_size) for x in (q, k))
        return [*key_parts, part(v, self.head, heads.value_size)]

    def convolved(self, x: Ref, weight: Ref, history: Ref, is_live: Array, resumes: Array) -> Array:
        """The chunk after the convolution. Only a first chunk reads the history, so it also replaces it."""
        p, (taps, size) = self.p, weight.shape
        end, remembered = jnp.where(is_live, self.end, 0), jnp.int32(is_live & resumes) * (taps - 1)

        def inputs_from(position: Array) -> Array:
            new = p.load_listed(x, adjacent(self.start + position, end))
            old = p.load_listed(history, adjacent(position + (taps - 1), remembered))
            return jnp.where(position + iota(new.shape, 0) < 0, old, new)

        def add_tap(tap: Array, sums: Array) -> Array:
            factors = p.fetch(weight.at[pl.ds(tap, 1)], (CHUNK, size)).astype(jnp.float32)
            return sums + inputs_from(self.offset + (tap - (taps - 1))).astype(jnp.float32) * factors

        sums = lax.fori_loop(0, taps, add_tap, jnp.zeros(tile_shape(p, CHUNK, size), jnp.float32))

        @pl.when(is_live & (self.offset == 0))
        def _() -> None:
            latest = inputs_from(self.end - self.start - (taps - 1))
            if isinstance(p, GpuProgram):
                p.synchronize()
            p.store_listed(history, adjacent(0, taps - 1), latest)

        return jnp.where(iota(sums.shape, 0) < self.length, silu(sums), 0.0).astype(x.dtype)

    def activated(self, gates: Gates, by_channel: bool) -> tuple[Array, Array]:
        """A tile of the decays as powers of two, and a vector of `beta`. Both are 0 past the chunk's end."""
        p, head, size = self.p, self.head, self.heads.key_size

        def vector(ref: Ref) -> Array:
            # Not by a maximum, which drops NaN on some targets.
            tile = p.load_listed(part(ref, head, 1), self.rows, CHUNK).astype(jnp.float32)
            return jnp.sum(jnp.where(iota(tile.shape, 1) == 0, tile, 0.0), 1)

        beta, (row, _) = vector(gates.beta), token_pairs()
        if by_channel:
            gate = p.load_listed(part(gates.gate, head, size), self.rows).astype(jnp.float32)
            if gates.bias is not None:
                gate += p.fetch(part(gates.bias, head, size), (CHUNK, size)).astype(jnp.float32)
        else:
            gate = vector(gates.gate) if gates.bias is None else vector(gates.gate) + gates.bias[head]
        if gates.a_log is not None:
            gate, beta = log_decay(gate, gates.a_log[head], self.options.lower_bound), sigmoid(beta)
        gate = jnp.maximum(gate * LOG2_E, LEAST_GATE)
        gate = gate if by_channel else spread(gate, row)
        beta = jnp.where(jnp.max(row, 1) < self.length, beta * self.options.beta_scale, 0.0)
        return jnp.where(iota(gate.shape, 0) < self.length, gate, 0.0), beta

    def fill(self, chunks: Chunks, tiles: Iterator[Array], gate: Array, beta: Array, by_channel: bool) -> None:
        """Store the chunk's six results. `tiles` loads q, k and v, the last of them only when registers are free."""
        q, k = next(tiles), next(tiles)
        p, dtype, scale = self.p, q.dtype, self.options.scale
        if self.options.normalize:
            q, k = (narrowed(p, l2_normalized(x.astype(jnp.float32)), dtype) for x in (q, k))

        def store(ref: Ref, tile: Array) -> None:
            p.store_listed(part(ref, self.head, ref.shape[1] // self.heads.value_heads), self.rows, tile)

        def store_decayed(decay_over: Times) -> Array:
            """Returns the keys as the state meets them."""
            row, column = token_pairs()
            until_end = decay_over(column > row)
            p.store_listed(chunks.decayed_k.at[self.chunk, self.head], adjacent(0, CHUNK), k * until_end)
            since_start = decay_over(column <= row)
            p.store_listed(chunks.decay.at[self.chunk, pl.ds(self.head, 1)], adjacent(1 - CHUNK, 1), since_start)
            store(chunks.decayed_q, q * since_start)
            return narrowed(p, k * since_start, dtype)

        def with_channels(summed: Times) -> tuple[Array, Array]:
            scores, overlaps = decayed_by_channel(p, q, k, summed, scale, self.length)
            store(chunks.scores, scores)
            return overlaps, store_decayed(lambda tokens: jnp.exp2(summed(tokens)))

        def with_heads(summed: Times) -> Array:
            return store_decayed(lambda tokens: spread(jnp.exp2(jnp.max(summed(tokens), 1)), k))

        # Each branch has the order that needs the fewest registers.
        if by_channel:
            overlaps, erasers = summing(p, gate, dtype, self.length, with_channels)
        else:
            erasers = summing(p, gate, dtype, self.length, with_heads)
            scores, overlaps = decayed_by_head(p, q, k, gate, scale, self.length)
            store(chunks.scores, scores)
        inverse = invert(p, overlaps, beta, self.length)
        store(chunks.w, p.dot(inverse, erasers))
        store(chunks.u, p.dot(inverse, next(tiles)))


def _unpacked(packed: Ref, heads: Heads) -> list[Ref]:
    starts = itertools.accumulate(heads.widths, initial=0)
    return [packed.at[:, pl.ds(start, width)] for start, width in zip(starts, heads.widths, strict=False)]
