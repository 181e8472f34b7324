"""The Hadamard transform, as two small products on the tensor cores. Bound by memory: a row is read once."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..interop.contracts import hadamard as contracts
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, iota, output_buffer

__all__ = ["hadamard_transform"]

# The rows of a tile, when each is a row of `x`.
ROWS = 64


def hadamard_transform(x: Array, *, out: Array | None = None) -> Array:
    """Multiply 16-bit `x` `[..., width]` by the orthonormal Hadamard matrix, in float32. Overwrites only `out`."""
    return dispatch(_hadamard_transform, contracts.hadamard_transform(x, out=out), x)


def _hadamard_transform(target: Target, x: Array) -> Array:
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
        tiles = [transform(p, tile) for tile in loaded]
        for _ in range(chunks.bit_length() - 1):
            pairs = list(zip(tiles[::2], tiles[1::2], strict=True))
            tiles = [a + b for a, b in pairs] + [a - b for a, b in pairs]
        for chunk, tile in enumerate(tiles):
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


def _signs(shape: tuple[int, ...], dtype: Any) -> Array:
    """The top left of the Hadamard matrix, up to 64 by 64."""
    shared = iota(shape, 0) & iota(shape, 1)
    odd = contracts.ODD_BITS >> ((shared ^ shared >> 3) & 7) & 1
    return jnp.where(odd == 1, -1.0, 1.0).astype(dtype)
