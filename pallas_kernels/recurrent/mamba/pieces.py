"""A sequence as pieces, after each of which the state is stored.

Checkpoints cut a sequence into pieces, and speculation makes each token one. Otherwise the sequence is a single piece.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ....interop.contracts.mamba import Sizes
from ....interop.contracts.sampling import GOLDEN
from ...attention.work import last_reached
from ...sampling.noise import mix, wrapped
from ...targets.base import Program, Ref, Scalar, Target, iota
from ..sequences import Sequences
from .terms import Share, Terms


class Places(NamedTuple):
    """Where a program's sequence and its states lie."""

    share: Share
    sequence: Scalar
    sequences: Sequences
    destinations: Ref | None
    checkpoint_ends: Ref
    checkpoint_slots: Ref
    rounding_key: Ref | None
    checkpoints: int
    state: Ref

    def destination(self, column: Scalar) -> Array:
        """The slot that one of the sequence's columns names for writing, or -1."""
        lists = self.sequences if self.destinations is None else self.sequences._replace(slots=self.destinations)
        return lists.slot_of(self.sequence, column)

    def checkpoints_through(self, row: Array) -> Array:
        """How many end at or before `row`."""
        return last_reached(lambda count: self.checkpoint_ends[jnp.maximum(count - 1, 0)] <= row, self.checkpoints)

    def state_in(self, slot: Array) -> Ref:
        """The program's rows of a slot."""
        return self.share.of(self.state.at[slot], 0)


class Pieces(NamedTuple):
    """Those of a sequence that has rows, from `first` up to `end`, and a slot to start from."""

    places: Places
    first: Array
    end: Array
    slot: Array

    @property
    def is_single(self) -> bool:
        """Whether the one piece is the whole sequence."""
        return self.places.sequences.accepted is None and not self.places.checkpoints

    def start(self, p: Program) -> Array:
        """The first state, in float32."""
        source = self.places.state_in(self.slot)
        state = p.fetch(source, source.shape).astype(jnp.float32)
        return jnp.where(jnp.broadcast_to(self.places.sequences.resumes(self.places.sequence), state.shape), state, 0)

    def walk(self, p: Program, advance: Callable[[Array, Array, Array], Array], state: Array) -> None:
        """Call `advance(first row, end, state)` for each piece, which may be empty, and store what it returns."""
        places = self.places

        def take(first: Array, end: Array, slot: Array, state: Array) -> Array:
            state = advance(first, end, state)
            pl.when((slot >= 0) & (slot < places.sequences.capacity))(lambda: self._store(p, slot, state))
            return state

        def speculate(row: Array, state: Array) -> Array:
            return take(row, row + 1, places.destination(row - self.first), state)

        if places.sequences.accepted is not None:
            lax.fori_loop(self.first, self.end, speculate, state)
            return
        final = self.slot if places.destinations is None else places.destination(0)
        if not places.checkpoints:
            take(self.first, self.end, final, state)
            return
        last = places.checkpoints_through(self.end)

        def reach(piece: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (first, state), entry = carry, jnp.minimum(piece, places.checkpoints - 1)
            end = jnp.where(piece < last, jnp.clip(places.checkpoint_ends[entry], first, self.end), self.end)
            return end, take(first, end, jnp.where(piece < last, places.checkpoint_slots[entry], final), state)

        lax.fori_loop(places.checkpoints_through(self.first), last + 1, reach, (self.first, state))

    def _store(self, p: Program, slot: Array, state: Array) -> None:
        share, key = self.places.share, self.places.rounding_key
        if key is not None:
            element = (share.first_channel + iota(state.shape, 0)) * share.sizes.state_size + iota(state.shape, 1)
            state = _rounded_at_random(state, mix(mix(mix(key[0] + wrapped(GOLDEN)) + slot) + element))
        p.fill(self.places.state_in(slot), lambda ref: p.store(ref, state))


class Plan(NamedTuple):
    """A kernel, the rows of a state that a program takes, and the `tile` of its launch."""

    body: Callable[[Any, Terms, Pieces], None]
    rows: int
    tile: tuple[int, int] | None


# Given the dtype of `x`.
type Planner = Callable[[Target, Sizes, jnp.dtype], Plan]


def _rounded_at_random(values: Array, noise: Array) -> Array:
    # The first normal binade has the subnormals' gap, so lifting them there lets the same 13 bits serve.
    lift = jnp.where(jnp.abs(values) < 2.0**-14, jnp.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((values + lift).view(jnp.int32) + (noise & 0x1FFF)) & -0x2000
    return jnp.where(jnp.abs(values) < 65504.0, bits.view(jnp.float32) - lift, values)
