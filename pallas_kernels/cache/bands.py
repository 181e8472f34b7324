"""Many tokens' writes into a transposed cache. Those in one band of slots share sectors, and are stored together."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..targets.base import LIST, Block, Program, Ref, Scalar, Target, divide, iota
from ..targets.gpu import Access, GpuProgram
from ..targets.prefetching import prefetch
from .slots import Caches, Encoding, Loaded, Writer, at_slot

# The most adjacent elements of a token that a thread takes, and the fewest such runs in a turn.
_WAYS, _RUNS = 8, 16


def write_bands(target: Target, k: Array, v: Array, slots: Array, caches: Caches, band: int) -> list[Array]:
    """For a GPU. A tile has a column for each slot, so that adjacent threads' stores merge."""
    (tokens, heads, head_size), value_size = k.shape, v.shape[2]
    (pages, _, _, page_size, run), rows = caches.k_cache.shape, caches.v_cache.shape[4]
    ways, shape = math.gcd(_WAYS, run, value_size), (max(_RUNS, LIST[1] // band), band)
    turns = pl.cdiv(heads * max(head_size, value_size), shape[0] * ways)

    def write_bands_kernel(p: GpuProgram, slots: Ref, owners: Ref, k: Ref, v: Ref, *refs: Ref) -> None:
        k_writer, v_writer = Caches(*refs).writers(target, p, Encoding(caches.k_cache.dtype.name))
        slot, place = slots[p.ids[0]], iota(shape, 1)

        def runs(ref: Ref, index: tuple[Scalar, ...], mask: Array | None, ways: int = 1) -> Access:
            return Access(ref, shape, index, mask, min(ways, 16 // ref.dtype.itemsize), ways)

        def write(page: Array, own_row: Array) -> None:
            # Nothing clears `owners`. An entry counts only if its token names that slot.
            neighbour, row = (slot & -band) + place, (own_row & -band) + place
            token = jnp.clip(p.gather(runs(owners, (neighbour,), None))[0], 0, tokens - 1)
            filled = p.gather(runs(slots, (token,), None))[0] == neighbour
            # The programs of a band's tokens take turns at its elements. One sum counts them, and those before.
            counts = p.reduce(
                "sum", jnp.where(filled & (iota(shape, 0) == 0), 1 + 256 * jnp.int32(neighbour < slot), 0)
            )
            rank, peers = counts >> 8, jnp.maximum(counts & 255, 1)

            def load(writer: Writer, x: Ref, size: int, element: Array) -> tuple[Loaded, Array, Array, Array]:
                head, inside = divide(element, size), filled & (element < heads * size)
                scale = None
                if writer.scale is not None:
                    index = (jnp.minimum(head, writer.scale.shape[0] - 1), 0)
                    [scale] = p.gather(runs(writer.scale.ref, index, None))
                pieces = p.gather(runs(x.ref, (token, element), inside, ways))
                return Loaded(pieces, [scale] * ways), head, lax.rem(element, size), inside

            @pl.loop(0, divide(turns - rank + peers - 1, peers))
            def _(step: Array) -> None:
                element = ((rank + step * peers) * shape[0] + iota(shape, 0)) * ways
                keys, k_head, k_column, k_inside = load(k_writer, k, head_size, element)
                values, v_head, v_column, v_inside = load(v_writer, v, value_size, element)
                k_place = runs(
                    k_writer.cache.ref,
                    (page, k_head, divide(k_column, run), row, lax.rem(k_column, run)),
                    k_inside,
                    ways,
                )

                def v_place(way: Scalar, wanted: Array) -> Access:
                    index = (page, v_head, divide(row, rows), v_column + way, lax.rem(row, rows))
                    return runs(v_writer.cache.ref, index, wanted)

                # L2 must complete a sector that is written in part, and is slow to fetch it only then.
                @pl.when(peers < band)
                def _() -> None:
                    prefetch(p, k_place._replace(run=1, ways=1))
                    prefetch(p, v_place(place & ways - 1, element < heads * value_size))

                p.scatter(k_place, k_writer.encode(keys).codes)
                for way, codes in enumerate(v_writer.encode(values).codes):
                    p.scatter(v_place(way, v_inside), [codes])

        at_slot(slot, pages, page_size, write)

    results = target.launch(
        write_bands_kernel,
        grid=(tokens,),
        tile=(LIST[1] // band, band),
        scalars=[slots, _owners(target, slots, pages * page_size)],
        inputs=[Block(k.reshape(tokens, -1)), Block(v.reshape(tokens, -1)), *caches.inputs()],
        outputs=caches.outputs(target),
    )
    return caches.restored(results)


def _owners(target: Target, slots: Array, capacity: int) -> Array:
    """The token of each slot that has one. The other entries hold anything."""
    tokens = len(slots)

    def note_owners_kernel(p: Program, slots: Ref, owners: Ref) -> None:
        token = p.ids[0] * LIST[1] + iota(LIST, 1)
        slot = p.load_at(slots, token, token < tokens)
        p.store_at(owners, slot, token, (token < tokens) & (slot >= 0) & (slot < capacity))

    [owners] = target.launch(
        note_owners_kernel,
        grid=(pl.cdiv(tokens, LIST[1]),),
        tile=LIST,
        scalars=[slots],
        scalar_outputs=[jax.ShapeDtypeStruct((capacity,), jnp.int32)],
    )
    return owners
