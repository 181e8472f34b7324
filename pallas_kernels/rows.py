"""Moving rows between the order of tokens and the order of experts. Bound by memory.

A program takes one stretch of one token's rows, and has all of its loads in flight together.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import rows as contracts
from ..interop.contracts.sorting import INT32_MAX
from ..interop.contracts.tokens import Span
from ..interop.plans.rows import band_bytes
from .targets import dispatch
from .targets.base import Block, Buffer, Listed, Program, Ref, Scalar, Target, divide, output_buffer
from .targets.copying import copies_bits

__all__ = ["combine_rows", "gather_rows", "scatter_rows"]

# On a GPU, a program's stretch of a row gives each of 128 threads one access of 16 bytes.
STRETCH_BYTES = 2048
GATHERED_ROWS = 4


def scatter_rows(x: Array, positions: Array, out: Array, *, offsets: Array | None = None) -> Array:
    """Copy each row of `x` `[tokens, width]` over the rows of `out` at its int `positions` `[tokens, top_k]`."""
    results = contracts.scatter_rows(x, positions, out, offsets=offsets)
    return dispatch(_scatter_rows, results, x, positions, out, offsets)


def gather_rows(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """Copy the rows of `x` `[rows, width]` at int `indices`, or zeros where there are none. Overwrites only `out`."""
    return dispatch(gather_spans, contracts.gather_rows(x, indices, out=out), x, indices, out)


def combine_rows(
    y: Array,
    positions: Array | None = None,
    weights: Array | None = None,
    *,
    offsets: Array | None = None,
    ids: Array | None = None,
    expert_map: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Sum float `y`'s rows at `positions` `[tokens, top_k]`, times `weights`, in float32. Overwrites only `out`."""
    results = contracts.combine_rows(y, positions, weights, offsets=offsets, ids=ids, expert_map=expert_map, out=out)
    return dispatch(_combine_rows, results, y, positions, weights, offsets, ids, expert_map, out, experts=INT32_MAX)


def sum_routes(
    target: Target, y: Array, ids: Array, expert_map: Array | None, out: Array | None, *, experts: int
) -> Array:
    """Sum `y` `[tokens, top_k, width]` over the routes that `block_routes` keeps. For use inside an op."""
    return _combine_rows(target, y, None, None, None, ids, expert_map, out, experts=experts)


class Stretches(NamedTuple):
    """How a row is cut among programs. Neighbouring programs take neighbouring memory."""

    per_row: int
    columns: int

    @staticmethod
    def of(target: Target, rows: Array, size: int = STRETCH_BYTES) -> "Stretches":
        width = rows.shape[-1]
        columns = max(min(width, size // rows.dtype.itemsize) if target.is_gpu else width, 1)
        return Stretches(pl.cdiv(width, columns), columns)

    def place(self, program: Scalar) -> tuple[Scalar, Scalar]:
        """A program's row, or group of rows, and its stretch."""
        return (divide(program, self.per_row), lax.rem(program, self.per_row)) if self.per_row > 1 else (program, 0)

    def block(self, array: Buffer) -> Block:
        """A program's part of `[rows, 1, width]`."""
        return Block(array, (None, 1, self.columns), lambda i, *_: (self.place(i)[0], 0, self.place(i)[1]))

    def narrow(self, p: Program, rows: Ref) -> Ref:
        """A program's stretch of every row."""
        own = pl.ds(self.place(p.ids[0])[1] * self.columns, self.columns)
        return rows.at[*[slice(None)] * (len(rows.shape) - 1), own] if self.per_row > 1 else rows


def _as_integers(rows: Array) -> Array:
    """Not every target can hold a float8, and a copy needs none."""
    return rows.view(jnp.uint8) if rows.dtype.itemsize == 1 else rows


def _rows_in_use(rows: int, offsets: Ref | None) -> Scalar:
    return rows if offsets is None else jnp.minimum(rows, offsets[offsets.shape[0] - 1])


@copies_bits
def _scatter_rows(target: Target, x: Array, positions: Array, out: Array, offsets: Array | None) -> Array:
    (tokens, top_k), (rows, width), stretches = positions.shape, out.shape, Stretches.of(target, x)

    def scatter_rows_kernel(p: Program, positions: Ref, offsets: Ref | None, x: Ref, out: Ref) -> None:
        token, _ = stretches.place(p.ids[0])
        places = Listed(positions, token * top_k, top_k, _rows_in_use(rows, offsets))
        copies = p.fetch(stretches.narrow(p, x.at[token]), (top_k, stretches.columns))
        p.store_listed(stretches.narrow(p, out), places, copies)

    [scattered] = target.launch(
        scatter_rows_kernel,
        grid=(tokens * stretches.per_row if rows and top_k else 0,),
        tile=(1, stretches.columns),
        scalars=[positions.reshape(-1), offsets],
        # Left in main memory: given a block of it, XLA on a CPU copies the whole array for each token.
        inputs=[Block(_as_integers(x).reshape(tokens, 1, width))],
        outputs=[Block(_as_integers(out))],
    )
    return scattered.view(x.dtype)


@copies_bits
def gather_spans(target: Target, x: Array, indices: Array, out: Array | None, *, spans: tuple[Span, ...] = ()) -> Array:
    """`gather_rows`, or with `spans`, of the rows that they give the `indices`. For use inside an op."""
    (count,), (rows, width) = indices.shape, x.shape
    if not rows:
        return jnp.zeros((count, width), x.dtype)
    band = band_bytes(rows, width * x.dtype.itemsize, count) if target.is_gpu else None
    stretches = Stretches.of(target, x, band or STRETCH_BYTES)
    together = GATHERED_ROWS * STRETCH_BYTES // band if band else GATHERED_ROWS
    together = min(together if target.is_gpu else target.rows_per_program(count, width), max(count, 1))
    groups = pl.cdiv(count, together)

    def place(program: Scalar, *_: Ref) -> tuple[Scalar, Scalar]:
        return (lax.rem(program, groups), divide(program, groups)) if band else stretches.place(program)

    def gather_rows_kernel(p: Program, indices: Ref, x: Ref, out: Ref) -> None:
        group, stretch = place(p.ids[0])
        sources = Listed(indices, group * together, together, rows, overhangs=count % together > 0, spans=spans)
        own = x.at[:, pl.ds(stretch * stretches.columns, stretches.columns)] if stretches.per_row > 1 else x
        p.store(out, p.load_listed(own, sources))

    source = _as_integers(x)
    buffer = output_buffer(None if out is None else _as_integers(out), (count, width), source.dtype)
    [gathered] = target.launch(
        gather_rows_kernel,
        grid=(groups * stretches.per_row,),
        tile=(together if band else 1, stretches.columns),
        scalars=[indices],
        inputs=[Block(source)],
        outputs=[Block(buffer, (together, stretches.columns), place)],
    )
    return gathered.view(x.dtype)


def _combine_rows(
    target: Target,
    y: Array,
    positions: Array | None,
    weights: Array | None,
    offsets: Array | None,
    ids: Array | None,
    expert_map: Array | None,
    out: Array | None,
    *,
    experts: int,
) -> Array:
    (tokens, top_k), width = (y if positions is None else positions).shape[:2], y.shape[-1]
    if not (y.size and top_k):
        return jnp.zeros((tokens, width), y.dtype)
    rows, stretches = y.size // width, Stretches.of(target, y)

    def combine_rows_kernel(p: Program, *refs: Ref) -> None:
        positions, weights, offsets, ids, expert_map, y, out = refs
        token, _ = stretches.place(p.ids[0])
        end, terms = _rows_in_use(rows, offsets), []
        for choice in range(top_k):
            route = jnp.int32(token * top_k + choice)
            row = route if positions is None else positions[route]
            kept = True if positions is None else (row >= 0) & (row < end)
            if ids is not None:
                kept &= _is_local(ids[route], expert_map, experts)
            first = jnp.where(kept, row, 0)
            term = p.load_rows(stretches.narrow(p, y), first, first + jnp.int32(kept), 1).astype(jnp.float32)
            terms.append(term if weights is None else term * jnp.where(kept, weights[route], 0))
        p.store(out, sum(terms[1:], terms[0]))

    tables = (positions, weights, offsets, ids, expert_map)
    [combined] = target.launch(
        combine_rows_kernel,
        grid=(tokens * stretches.per_row,),
        tile=(1, stretches.columns),
        scalars=[None if table is None else table.reshape(-1) for table in tables],
        inputs=[Block(y.reshape(rows, 1, width))],
        outputs=[stretches.block(output_buffer(out, (tokens, 1, width), y.dtype))],
    )
    return combined.reshape(tokens, width)


def _is_local(expert: Array, expert_map: Ref | None, experts: int) -> Array:
    if expert_map is not None:
        inside = jnp.clip(expert, 0, expert_map.shape[0] - 1)
        expert = jnp.where(inside == expert, expert_map[inside], -1)
    return (expert >= 0) & (expert < experts)
