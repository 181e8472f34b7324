"""The walk for Hopper. Chunks arrive in a ring of shared memory, where the tensor cores read them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....interop.contracts.delta_chunks import CHUNK
from ...targets import mosaic_rows
from ...targets.base import Listed, Ref, iota, spread
from ...targets.mosaic import swizzled
from .chunks import Chunks, Path, adjacent
from .triangles import without_later

# Given a chunk's place in its sequence and the state after it.
type Keep = Callable[[Array, Array], None]

# A program's values: operands in shared memory must have rows of equal length, which for the keys' is 128 bytes.
VALUES = 64
_STAGES = 3


def supports(dtype: Any, key_size: int, value_size: int) -> bool:
    """Whether the rows can be copied as they are, and the ring fits."""
    return dtype != jnp.float32 and key_size in (64, 128) and value_size % VALUES == 0


def follow(path: Path, held: Array, out: Ref, keep: Keep) -> Array:
    """Take `held`, the transposed state, along `path`, and fill its part of `out`."""
    chunks, head = path.chunks, path.head
    (_, heads, _, key_size), dtype = chunks.decayed_k.shape, chunks.w.dtype
    first_value = head * (chunks.u.shape[1] // heads) + path.piece * VALUES

    def store(rows: Listed, result: Array) -> None:
        mosaic_rows.row_storer(out, rows, VALUES)(first_value, result)

    def with_buffers(ring: Chunks, arrived: Ref, before: Ref, change: Ref) -> Array:
        def fetch(place: Array) -> None:
            # A sequence starts at any row, which the copy engine's tiles cannot, so threads copy the tokens' rows.
            slot, rows, chunk = lax.rem(place, _STAGES), path.rows(place), path.chunk(place)
            for source, buffer, column in (
                (chunks.w, ring.w, head * key_size),
                (chunks.decayed_q, ring.decayed_q, head * key_size),
                (chunks.u, ring.u, first_value),
                (chunks.scores, ring.scores, head * CHUNK),
            ):
                mosaic_rows.row_copier(source, rows, buffer.shape[-1])(column, buffer, arrived, slot)
            for source, buffer in ((chunks.decayed_k, ring.decayed_k), (chunks.decay, ring.decay)):
                plgpu.copy_gmem_to_smem(source.ref.at[chunk, head], buffer.at[slot], arrived.at[slot])

        def advance(place: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """The last result is stored during the first two products, and a later chunk fetched during the others."""
            (held, last_result), slot, following = carry, lax.rem(place, _STAGES), place + (_STAGES - 1)
            own = Chunks(*(buffer.at[slot] for buffer in ring))
            before[...] = held.astype(dtype)
            plgpu.barrier_wait(arrived.at[slot])
            # This also shows the threads' copies to the tensor cores, and that every warp is done with the last slot.
            plgpu.commit_smem()

            def read_state(erased: Ref, recalled: Ref) -> Array:
                plgpu.wgmma(erased, own.w, before)
                plgpu.wgmma(recalled, own.decayed_q, before)
                store(adjacent(path.start + (place - 1) * CHUNK, jnp.where(place > 0, path.end, 0)), last_result)
                u = own.u[...].astype(jnp.float32)
                # Rows past the sequence's end hold whatever the slot did.
                used = iota(u.shape, 0) < path.end - path.start - place * CHUNK
                change[...] = jnp.where(used, u - erased[...], 0.0).astype(dtype)
                return recalled[...] * path.scale

            sums = plgpu.WGMMAAccumulatorRef((CHUNK, VALUES), jnp.float32)
            result = pl.run_scoped(read_state, sums, sums)
            held *= spread(plgpu.load(own.decay, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False), held)
            scores = own.scores if path.causal else without_later(own.scores[...])
            plgpu.commit_smem()

            def add_change(totals: tuple[Ref, Ref]) -> None:
                plgpu.wgmma(totals[0], own.decayed_k.transpose((1, 0)), change)
                plgpu.wgmma(totals[1], scores, change)
                pl.when(following < path.steps)(lambda: fetch(following))

            held, result = pl.run_state(add_change)(tuple(map(plgpu.WGMMAAccumulatorRef.init, (held, result))))
            keep(place, held)
            return held, lax.optimization_barrier(result.astype(dtype))

        pl.loop(0, jnp.minimum(_STAGES - 1, path.steps))(fetch)
        last, result = lax.fori_loop(0, path.steps, advance, (held, jnp.zeros((CHUNK, VALUES), dtype)))
        store(path.rows(path.steps - 1), result)
        return last

    widths = (key_size, key_size, VALUES, key_size, CHUNK)
    tiles = [swizzled((_STAGES, CHUNK, width), dtype) for width in widths]
    return pl.run_scoped(
        with_buffers,
        Chunks._make([*tiles, plgpu.SMEM((_STAGES, key_size), jnp.float32)]),
        plgpu.Barrier(num_arrivals=len(chunks), num_barriers=_STAGES),
        swizzled((key_size, VALUES), dtype),
        swizzled((CHUNK, VALUES), dtype),
    )
