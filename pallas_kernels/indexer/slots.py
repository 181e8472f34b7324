"""From chosen positions to the rows that hold their keys. A program takes one token."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts import indexer as contracts
from ..targets import dispatch
from ..targets.base import LIST, Block, Buffer, Program, Ref, Target, divide, iota, output_buffer

__all__ = ["positions_to_slots"]


def positions_to_slots(
    positions: Array,
    block_table: Array,
    sequences: Array,
    *,
    page_size: int,
    gathered: Array | None = None,
    gathered_starts: Array | None = None,
    return_counts: bool = False,
    out: Array | None = None,
) -> Array | tuple[Array, Array]:
    """The int32 cache slots of int32 `positions` `[tokens, k]` in each token's sequence, or -1 where there is none."""
    results = contracts.positions_to_slots(**locals())
    arrays = (positions, block_table, sequences, gathered, gathered_starts, out)
    return dispatch(_positions_to_slots, results, *arrays, page_size=page_size, counted=return_counts)


def _positions_to_slots(
    target: Target,
    positions: Array,
    block_table: Array,
    sequences: Array,
    gathered: Array | None,
    gathered_starts: Array | None,
    out: Array | None,
    *,
    page_size: int,
    counted: bool,
) -> list[Array | None]:
    (tokens, k), (table_rows, max_pages) = positions.shape, block_table.shape
    runs = 0 if gathered_starts is None else len(gathered_starts)

    def positions_to_slots_kernel(p: Program, table: Ref, sequences: Ref, *refs: Ref) -> None:
        gathered, starts, positions, out, counts = refs
        position, sequence = p.load(positions), sequences[p.ids[0]]
        entry, listed = divide(position, page_size), (sequence >= 0) & (sequence < table_rows)
        valid = (position >= 0) & (entry < max_pages * listed.astype(jnp.int32)) & (iota(position.shape, 1) < k)
        page = p.load_at(table, sequence * max_pages + entry, valid)
        is_page = (page >= 0) & (page <= contracts.last_page(page_size))
        slot = jnp.where(is_page, page * page_size + lax.rem(position, page_size), -1)
        if gathered is not None:
            run = gathered[p.ids[0]]
            start = jnp.where(run < runs, starts[jnp.clip(run, 0, max(runs - 1, 0))], -1)
            # Mosaic GPU cannot select on a scalar.
            run, start = jnp.full_like(position, run), jnp.full_like(position, start)
            slot = jnp.where(run < 0, slot, jnp.where(start < 0, -1, start + position))
        valid &= slot >= 0
        p.store(out, jnp.where(valid, slot, -1))
        if counts is not None:
            counts[p.ids[0]] = p.reduce("sum", valid.astype(jnp.int32))

    def row(array: Buffer) -> Block:
        return Block(array, (None, 1, k), lambda token, *_: (token, 0, 0))

    slots, counts = target.launch(
        positions_to_slots_kernel,
        grid=(tokens,),
        # Four adjacent slots to a thread. With more, each store would fill only half of a sector.
        tile=(1, min(max(k, LIST[1]), 4 * LIST[1])),
        scalars=[block_table.reshape(-1), sequences, gathered, gathered_starts],
        inputs=[row(positions.reshape(tokens, 1, k))],
        outputs=[row(output_buffer(out, (tokens, 1, k), jnp.int32))],
        scalar_outputs=[jax.ShapeDtypeStruct((tokens,), jnp.int32) if counted else None],
    )
    return [slots.reshape(tokens, k), counts]
