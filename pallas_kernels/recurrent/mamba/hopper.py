"""Mamba-2's body for Hopper: one warpgroup, whose next chunk is copied into shared memory while it works on this one.

A chunk has two phases, each opened by a barrier. What one phase writes to shared memory only the other reads, and each
waits for its own products. So no buffer is overwritten while a slower warp still needs it.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....interop.contracts.mamba import Sizes
from ....interop.polynomials import LOG2_E
from ...targets import mosaic_rows
from ...targets.base import Listed, Ref, divide, iota
from ...targets.gpu import Access
from ...targets.mosaic import MosaicProgram, swizzled
from .decays import Decays, across, down
from .pieces import Pieces
from .terms import Terms

# A chunk's tokens, and a program's rows of the state.
CHUNK = 64
# With two, a processor has room for two programs.
_STAGES = 2
_SQUARE = (CHUNK, CHUNK)
# The narrowest tile, for a value of each token.
_NARROW = (CHUNK, 16)


class Shared(NamedTuple):
    """Rings of operands, the state and the weighed `x` as the tensor cores read them, and two vectors being turned."""

    x: Ref
    b: Ref
    c: Ref
    state: Ref
    added: Ref
    steps: Ref
    elapsed: Ref


def supports(sizes: Sizes, dtype: jnp.dtype) -> bool:
    """Rows are copied in runs of 128 bytes."""
    return dtype.itemsize == 2 and sizes.head_size % CHUNK == sizes.state_size % 64 == 0


def by_chunks(p: MosaicProgram, terms: Terms, pieces: Pieces) -> None:
    """The kernel."""
    dtype, width, vector = terms.x.dtype, terms.b.shape[1], plgpu.SMEM((CHUNK,), jnp.float32)
    rings = [swizzled((_STAGES, CHUNK, size), dtype) for size in (CHUNK, width, width)]
    buffers = *rings, swizzled((CHUNK, width), dtype), swizzled(_SQUARE, dtype), vector, vector
    pl.run_scoped(lambda *refs: _walk(p, terms, pieces, Shared(*refs)), *buffers)


def _walk(p: MosaicProgram, terms: Terms, pieces: Pieces, shared: Shared) -> None:
    def parameter(ref: Ref | None, shape: tuple[int, int]) -> Any:
        return None if ref is None else p.load(ref, shape).astype(jnp.float32)

    rate = jnp.max(parameter(terms.a, _NARROW), 1) * LOG2_E
    bias, skip = parameter(terms.dt_bias, _NARROW), parameter(terms.skip, _SQUARE)

    def advance(first: Array, end: Array, state: Array) -> Array:
        def tokens_of(turn: Array | int) -> Listed:
            return Listed(None, first + turn * CHUNK, CHUNK, end)

        def fetch(turn: Array | int) -> None:
            for source, ring in zip((terms.x, terms.b, terms.c), shared[:3], strict=True):
                mosaic_rows.copy_or_clear(source, tokens_of(turn), ring, lax.rem(jnp.int32(turn), _STAGES))
            mosaic_rows.close_copies()

        def load_dt(turn: Array | int) -> Array:
            # Clamped, since the select that follows a masked load would wait for it.
            token = jnp.minimum(tokens_of(turn).first + iota(_NARROW, 0), end - 1)
            return p.gather(Access(terms.dt.ref, _NARROW, (token, terms.dt.axes[1].start), None, run=1, ways=1))[0]

        def take(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (state, dt), tokens = carry, tokens_of(turn)
            steps = jnp.max(jnp.where(tokens.first + iota(_NARROW, 0) < end, terms.step_of(dt, bias), 0), 1)
            shared.steps[...], shared.state[...] = steps, state.astype(shared.state.dtype)
            mosaic_rows.await_copies(_STAGES - 2)
            plgpu.commit_smem()
            fetch(turn + _STAGES - 1)
            dt, gate = load_dt(turn + 1), None if terms.gate is None else p.load_listed(terms.gate, tokens)
            y, state = _chunk(shared, lax.rem(turn, _STAGES), state, steps, rate, skip)
            terms.store_results(functools.partial(_store_rows, tokens), y, gate)
            return state, dt

        for turn in range(_STAGES - 1):
            fetch(turn)
        state, _ = lax.fori_loop(0, divide(end - first + CHUNK - 1, CHUNK), take, (state, load_dt(0)))
        # The next piece starts again from the first slot.
        mosaic_rows.await_copies(0)
        p.synchronize()
        return state

    pieces.walk(p, advance, pieces.start(p))


def _store_rows(tokens: Listed, ref: Ref, tile: Array) -> None:
    mosaic_rows.row_storer(ref, tokens, CHUNK)(jnp.int32(0), tile)


def _chunk(
    shared: Shared, slot: Array, state: Array, steps: Array, rate: Array, skip: Array | None
) -> tuple[Array, Array]:
    """A chunk's results, and the state after it."""
    x, b, c = (ring.at[slot] for ring in shared[:3])

    def turned(vector: Ref) -> Array:
        return across(plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False), _SQUARE)

    def first_phase(scores: Ref, carried: Ref) -> tuple[Decays, Array, Array]:
        plgpu.wgmma(scores, c, b.transpose((1, 0)))
        plgpu.wgmma(carried, c, shared.state.transpose((1, 0)))
        decays, values = Decays.of(steps, turned(shared.steps), rate), x[...].astype(jnp.float32)
        shared.elapsed[...] = decays.elapsed
        shared.added[...] = (values * down(decays.remaining, _SQUARE)).astype(x.dtype)
        y = carried[...] * down(jnp.exp2(decays.elapsed), _SQUARE)
        return decays, scores[...], y if skip is None else y + skip * values

    decays, scores, y = pl.run_scoped(first_phase, *[plgpu.WGMMAAccumulatorRef(_SQUARE, jnp.float32)] * 2)
    plgpu.commit_smem()

    def second_phase(sums: tuple[Ref, Ref]) -> None:
        y, state = sums
        plgpu.wgmma(state, shared.added.transpose((1, 0)), b)
        plgpu.wgmma(y, (scores * decays.between(turned(shared.elapsed))).astype(x.dtype), x)

    state *= down(jnp.exp2(decays.total), state.shape)
    return pl.run_state(second_phase)((plgpu.WGMMAAccumulatorRef.init(y), plgpu.WGMMAAccumulatorRef.init(state)))
