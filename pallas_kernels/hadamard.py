"""The Hadamard transform, by small products on the tensor cores. Bound by memory: a row is read once."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..interop.contracts import hadamard as contracts
from ..interop.plans.hadamard import NARROWEST, RUN, Runs
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, iota, output_buffer
from .targets.gpu import Access
from .targets.mosaic import MosaicGpu
from .targets.mosaic_hadamard import WARPGROUP, RunProgram

__all__ = ["hadamard_transform"]

# The rows of a tile, when each is a row of `x`.
ROWS = 64


def hadamard_transform(x: Array, *, out: Array | None = None) -> Array:
    """Multiply 16-bit `x` `[..., width]` by the orthonormal Hadamard matrix, in float32. Overwrites only `out`."""
    return dispatch(_hadamard_transform, contracts.hadamard_transform(x, out=out), x)


def _hadamard_transform(target: Target, x: Array) -> Array:
    if isinstance(target, MosaicGpu) and x.shape[-1] >= NARROWEST:
        return _in_runs(target, x.reshape(-1, x.shape[-1])).reshape(x.shape)
    return _in_squares(target, x)


def _in_runs(target: MosaicGpu, x: Array) -> Array:
    (rows, width), terms = x.shape, contracts.terms_of(x)
    lanes, warps, chunks, threads, turns = plan = Runs.of(width)
    per_row, warpgroups = lanes * warps, threads // WARPGROUP

    def hadamard_transform_kernel(program: Program, x: Ref, out: Ref) -> None:
        p = RunProgram(warpgroups)
        first_row = program.ids[0] * plan.rows + (p.thread >> per_row.bit_length() - 1)
        lane, warp = p.thread & lanes - 1, p.thread >> 5 & warps - 1

        def place(ref: Ref, turn: int, chunk: Array) -> Access:
            row = first_row + turn * (threads // per_row)
            exists = row < rows if rows % plan.rows else None
            return Access(ref.ref, p.shape, (row, (chunk * lanes + lane) * RUN), exists, RUN, ways=1)

        loaded = [[p.gather(place(x, turn, warp * chunks + i))[0] for i in range(chunks)] for turn in range(turns)]
        for turn, runs in enumerate(loaded):
            tiles = _butterflies([p.transform(run, lanes, terms) for run in runs])
            if warps > 1:
                swapped = p.swap_with_warps(tiles, warps)
                tiles = [tile for i in range(0, chunks, warps) for tile in _butterflies(swapped[i : i + warps])]
            for i, tile in enumerate(tiles):
                chunk = i % warps * chunks + (i & -warps) + warp
                p.scatter(place(out, turn, chunk), [(tile * width**-0.5).astype(out.dtype)])

    [rotated] = dataclasses.replace(target, warpgroups=warpgroups).launch(
        hadamard_transform_kernel,
        grid=(pl.cdiv(rows, plan.rows),),
        tile=None,
        inputs=[Block(x)],
        outputs=[Block(output_buffer(None, x.shape, x.dtype))],
    )
    return rotated


def _in_squares(target: Target, x: Array) -> Array:
    width, terms = x.shape[-1], contracts.terms_of(x)
    rows, (chunks, down, across) = x.size // width, contracts.Factors.of(width)

    def chunk_of(ref: Ref, chunk: int) -> Ref:
        return ref.at[:, pl.ds(chunk * across, across)] if down == 1 else ref.at[pl.ds(chunk * down, down)]

    def transform(p: Program, tile: Array) -> Array:
        if across == 1:
            return tile.astype(jnp.float32)
        # The matrix is symmetric. Given the tile's shape it may have too many rows, whose results the store drops.
        if down == 1:
            return p.dot(tile, _signs(tile.shape, tile.dtype), transpose_b=True)
        rest, products = p.dot(_signs((len(tile), len(tile)), tile.dtype), tile), []
        for i in range(terms):
            # A mask is cheaper than a conversion there and back. The last term is rounded.
            term = rest if i == terms - 1 else (rest.view(jnp.int32) & -65536).view(jnp.float32)
            products.append(p.dot(term.astype(jnp.bfloat16), _signs(tile.shape, jnp.bfloat16), transpose_b=True))
            rest -= term
        return sum(products[1:], products[0])

    def hadamard_transform_kernel(p: Program, x: Ref, out: Ref) -> None:
        loaded = [p.load(chunk_of(x, chunk)) for chunk in range(chunks)]
        for chunk, tile in enumerate(_butterflies([transform(p, tile) for tile in loaded])):
            p.store(chunk_of(out, chunk), tile * width**-0.5)

    def block(array: Buffer) -> Block:
        if down == 1:
            return Block(array, (ROWS, width), lambda i: (i, 0))
        return Block(array, (None, chunks * down, across), lambda i: (i, 0, 0))

    shape = (rows, width) if down == 1 else (rows, chunks * down, across)
    [rotated] = target.launch(
        hadamard_transform_kernel,
        grid=(pl.cdiv(rows, ROWS) if down == 1 else rows,),
        tile=None,
        inputs=[block(x.reshape(shape))],
        outputs=[block(output_buffer(None, shape, x.dtype))],
    )
    return rotated.reshape(x.shape)


def _butterflies(tiles: list[Array]) -> list[Array]:
    """The transform along a list of tiles."""
    for _ in range(len(tiles).bit_length() - 1):
        pairs = list(zip(tiles[::2], tiles[1::2], strict=True))
        tiles = [a + b for a, b in pairs] + [a - b for a, b in pairs]
    return tiles


def _signs(shape: tuple[int, ...], dtype: Any) -> Array:
    """The top left of the Hadamard matrix, up to 64 by 64."""
    shared = iota(shape, 0) & iota(shape, 1)
    odd = contracts.ODD_BITS >> ((shared ^ shared >> 3) & 7) & 1
    return jnp.where(odd == 1, -1.0, 1.0).astype(dtype)
