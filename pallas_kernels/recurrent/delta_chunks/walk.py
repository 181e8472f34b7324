"""The half that walks. A program holds some values' part of one head's state, and takes it through a sequence."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ....interop.contracts.delta_chunks import CHUNK
from ...targets.base import Block, Buffer, Program, Ref, Target, divide, iota, spread
from ...targets.mosaic import MosaicGpu
from ...targets.products import fetch_transposed, fill_transposed, for_products
from ..sequences import Sequences, as_scalars
from . import hopper
from .chunks import Chunks, Path, as_rows, chunk_starts, part
from .triangles import without_later


class Checkpoints(NamedTuple):
    """After how many tokens each sequence's state is kept, and in which row of `states`, or else of the state."""

    offsets: Any
    slots: Any
    states: Any


def walk(
    target: Target,
    chunks: Chunks,
    state: Array,
    slots: Array,
    query_starts: Array,
    has_state: Array | None,
    checkpoints: Checkpoints,
    out: Buffer,
    scale: float,
    causal: bool,
) -> list[Array | None]:
    """Fill `out` and overwrite the states. Returns it, the state and the checkpoints."""
    (capacity, heads, value_size, key_size), tokens, sequences = state.shape, out.shape[0], len(slots)
    # Only Hopper's tensor cores want as many as 64 columns.
    block = hopper.VALUES if isinstance(target, MosaicGpu) else 32 if target.is_gpu else value_size
    blocks = pl.cdiv(value_size, block)
    fits_hopper = isinstance(target, MosaicGpu) and hopper.supports(out.dtype, key_size, value_size)

    def walk_delta_chunks_kernel(p: Program, firsts: Ref, offsets: Ref, kept_slots: Ref, *refs: Ref) -> None:
        starts, slots, has_state, _accepted, *operands, out, state, kept = refs
        p, flat = for_products(p), jnp.int32(p.ids[0])
        batch = Sequences(starts, slots, has_state, None, sequences, tokens, capacity)
        sequence, head, piece = (
            divide(flat, blocks * heads),
            lax.rem(divide(flat, blocks), heads),
            lax.rem(flat, blocks),
        )
        slot = batch.slot_of(sequence)
        path = Path(Chunks(*operands), head, piece, block, firsts[sequence], *batch.rows_of(sequence), scale, causal)

        def own_part(states: Ref, slot: Array) -> Ref:
            return states.at[slot, head, pl.ds(piece * block, block)]

        def keep(place: Array, held: Array) -> None:
            if offsets is not None:
                states, passed = state if kept is None else kept, (place + 1) * CHUNK
                row = batch._replace(slots=kept_slots, capacity=states.shape[0]).slot_of(sequence)
                is_due = (passed == offsets[sequence]) & (passed <= path.end - path.start) & (row >= 0)
                pl.when(is_due)(lambda: fill_transposed(p, own_part(states, row), held))

        @pl.when((slot >= 0) & (path.start < path.end))
        def walk_sequence() -> None:
            # The state is held transposed, so that what streams by is always a product's left operand.
            held = fetch_transposed(p, own_part(state, slot))
            held = jnp.where(iota(held.shape, 0) < jnp.int32(batch.resumes(sequence)) * key_size, held, 0.0)
            held = hopper.follow(path, held, out, keep) if fits_hopper else _follow(p, path, held, out, keep)
            fill_transposed(p, own_part(state, slot), held)

        @pl.loop(0, jnp.where(slot < 0, path.steps, 0))
        def clear_results(place: Array) -> None:
            # Mosaic GPU fails on a tile that it knows to be constant.
            zeros = jnp.minimum(iota((CHUNK, block), 1), 0).astype(jnp.float32)
            p.store_listed(path.values(out), path.rows(place), zeros)

    result, state, kept = target.launch(
        walk_delta_chunks_kernel,
        grid=((sequences + 1) * heads * blocks if tokens else 0,),
        tile=None,
        scalars=[chunk_starts(query_starts, tokens), *checkpoints[:2], *as_scalars(query_starts, slots, has_state)],
        inputs=[*map(Block, chunks.as_operands())],
        outputs=[Block(as_rows(out)), Block(state), None if checkpoints.states is None else Block(checkpoints.states)],
    )
    return [result.reshape(out.shape), state, kept]


def _follow(p: Program, path: Path, held: Array, out: Ref, keep: hopper.Keep) -> Array:
    """Take `held` along `path`, on any target."""
    chunks, head = path.chunks, path.head
    key_size, dtype = chunks.decay.shape[2], chunks.w.dtype

    def advance(place: Array, held: Array) -> Array:
        rows, chunk = path.rows(place), path.chunk(place)
        w, queries = (p.load_listed(part(ref, head, key_size), rows) for ref in (chunks.w, chunks.decayed_q))
        scores = p.load_listed(part(chunks.scores, head, CHUNK), rows)
        scores = scores if path.causal else without_later(scores)
        keys = fetch_transposed(p, chunks.decayed_k.at[chunk, head]).astype(dtype)
        decay = jnp.sum(fetch_transposed(p, chunks.decay.at[chunk, pl.ds(head, 1)]), 1)

        before = held.astype(dtype)
        change = (p.load_listed(path.values(chunks.u), rows) - p.dot(w, before)).astype(dtype)
        held = held * spread(decay, held) + p.dot(keys, change)
        p.store_listed(path.values(out), rows, p.dot(queries, before) * path.scale + p.dot(scores, change))
        keep(place, held)
        return held

    return lax.fori_loop(0, path.steps, advance, held)
