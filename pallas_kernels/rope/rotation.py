"""The heads of one token in registers: their load, norm, rotation and store."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..targets.base import Program, Ref, iota, spread
from ..targets.gpu import Access, GpuProgram, View


class Heads(NamedTuple):
    """Float32 tiles of the pairs' first elements, their second elements, and the rest that does not rotate."""

    first: Array
    second: Array
    rest: Array | None = None


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Which elements of a head turn. `rest` counts those after them that are normed or moved too."""

    pairs: int
    interleaved: bool
    offset: int = 0
    inverse: bool = False
    rest: int = 0
    eps: float = 0.0

    @staticmethod
    def of_whole_heads(qkv: Array, table: Array, interleaved: bool, eps: float) -> "Rotation":
        """A rotation that carries the rest of each head along."""
        return Rotation(table.shape[1] // 2, interleaved, rest=qkv.shape[2] - table.shape[1], eps=float(eps))

    @property
    def tile(self) -> tuple[int, int]:
        """Four pairs for each of a warpgroup's threads: few enough heads that the keys leave no thread idle."""
        return max(512 // self.pairs, 1), self.pairs

    def apply(self, p: Program, ref: Ref, angles: Ref, weight: Ref | None = None) -> Heads:
        """Load the heads in `ref`, norm them if there is a `weight`, and rotate them."""
        rows = ref.shape[0]
        heads = self._load(p, ref, rows)
        if weight is not None:
            heads = self._normalize(heads, self._load(p, weight, rows))
        cos, sin, _ = Rotation(self.pairs, interleaved=False)._load(p, angles, rows)
        sin = -sin if self.inverse else sin
        return Heads(heads.first * cos - heads.second * sin, heads.second * cos + heads.first * sin, heads.rest)

    def apply_by_parity(self, p: Program, ref: Ref, angles: Ref, weight: Ref | None) -> list[Array]:
        """`apply`, giving the even and the odd columns of whole heads, as NVFP4 packs them."""
        if isinstance(p, GpuProgram):
            return self._gather_by_parity(p, ref, angles, weight)
        first, second, rest = self.apply(p, ref, angles, weight)
        turned = [jnp.stack([first, second], 2).reshape(len(first), -1)] if self.interleaved else [first, second]
        pairs = jnp.concatenate(turned if rest is None else [*turned, rest], 1).reshape(len(first), -1, 2)
        return [pairs[:, :, 0], pairs[:, :, 1]]

    def store(self, p: Program, ref: Ref, heads: Heads) -> None:
        """Write what `apply` gave."""
        if self.interleaved:
            p.store_pairs(self._columns(ref, 0, 2 * self.pairs), heads.first, heads.second)
        else:
            p.store(self._columns(ref, 0, self.pairs), heads.first)
            p.store(self._columns(ref, self.pairs, self.pairs), heads.second)
        if heads.rest is not None:
            p.store(self._columns(ref, 2 * self.pairs, self.rest), heads.rest)

    def _gather_by_parity(self, p: GpuProgram, ref: View, angles: View, weight: View | None) -> list[Array]:
        """Columns cannot move between threads, so each reads its partner in the rotation for itself."""
        (rows, size), pairs = ref.shape, self.pairs
        shape = p.padded((rows, size // 2))
        head = iota(shape, 0)

        def read(view: View, column: Array) -> Array:
            token, row, _ = (0, 0, 0) if view is weight else (axis.start for axis in view.axes)
            index = (token, row + head if view is ref else 0, column)[-len(view.axes) :]
            inside = (head < rows) & (column < view.shape[1])
            return p.gather(Access(view.ref, shape, index, inside, run=1, ways=1))[0].astype(jnp.float32)

        columns = [2 * iota(shape, 1), 2 * iota(shape, 1) + 1]
        if weight is not None:
            even, odd = (read(ref, column) for column in columns)
            scale = spread(lax.rsqrt(jnp.sum(even * even + odd * odd, 1) * (1 / size) + self.eps), even)

        def normed(column: Array) -> Array:
            return read(ref, column) if weight is None else read(ref, column) * scale * read(weight, column)

        def turned(column: Array) -> Array:
            pair = column >> 1 if self.interleaved else jnp.where(column < pairs, column, column - pairs)
            first, second = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + pairs)
            x, y, cos, sin = normed(first), normed(second), read(angles, pair), read(angles, pair + pairs)
            rotated = jnp.where(column == first, x * cos - y * sin, y * cos + x * sin)
            return jnp.where(column < 2 * pairs, rotated, normed(column))

        return [turned(column) for column in columns]

    def _load(self, p: Program, ref: Ref, rows: int) -> Heads:
        def load(start: int, size: int) -> Array:
            return p.load(self._columns(ref, start, size), (rows, size)).astype(jnp.float32)

        if self.interleaved:
            first, second = (t.astype(jnp.float32) for t in p.load_pairs(self._columns(ref, 0, 2 * self.pairs), rows))
        else:
            first, second = load(0, self.pairs), load(self.pairs, self.pairs)
        return Heads(first, second, load(2 * self.pairs, self.rest) if self.rest else None)

    def _normalize(self, heads: Heads, gains: Heads) -> Heads:
        square = jnp.sum(heads.first * heads.first + heads.second * heads.second, 1)
        if heads.rest is not None:
            square += jnp.sum(heads.rest * heads.rest, 1)
        scale = lax.rsqrt(square * (1 / (2 * self.pairs + self.rest)) + self.eps)
        return jax.tree.map(lambda tile, gain: tile * spread(scale, tile) * gain, heads, gains)

    def _columns(self, ref: Ref, start: int, size: int) -> Ref:
        return ref.at[:, pl.ds(self.offset + start, size)]
