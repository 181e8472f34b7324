"""What the tasks of the latent cache's writes do. A row and a head are alike plain columns, then rope columns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts.checks import FLOATS
from ...interop.contracts.latent_cache import Split
from ...interop.formats import FP8
from ..cache.codes import fp8
from ..targets.base import Ref, Target, divide, spread
from ..targets.exact import Exact
from ..targets.located import Located, Locator, Piece, Shape, Slot, Span, quotient_and_rest
from .records import Packing
from .tasks import Numbering, Refs, Task, each_tile, store


class Source(NamedTuple):
    """The names of the refs that hold the plain columns, from `start`, and that end with the rope columns."""

    plain: str
    rope: str
    split: Split
    rotates: bool = False
    interleaved: bool = False
    start: int = 0

    def load(self, numbering: Numbering, refs: Refs, ways: int = 1) -> list[Piece]:
        """The plain columns in `ways`, then the rope columns, in pairs if they rotate. The spans are the result's."""
        rows, (plain, rope), pieces = numbering.rows, self.split, []

        def load(ref: Ref, locate: Locator, start: int, span: Span) -> Piece:
            return Piece(span, rows.load(ref, locate, span._replace(start=start + span.start)).tiles)

        if plain:
            pieces.append(load(refs[self.plain], numbering.own, self.start, Span(0, plain // ways, ways)))
        if rope:
            ref, pairs = refs[self.rope], rope // 2
            locate = numbering.shared if ref.shape[1] == 1 else numbering.own
            halves = [Span(plain, pairs, 2)] if self.interleaved else [Span(plain, pairs), Span(plain + pairs, pairs)]
            spans = halves if self.rotates else [Span(plain, rope)]
            pieces += [load(ref, locate, ref.shape[2] - rope - plain, span) for span in spans]
        return pieces

    def angles(self, numbering: Numbering, refs: Refs) -> Locator | None:
        """Where the angles lie, if any are needed."""
        return numbering.in_table(refs, self.split.rope // 2) if self.rotates else None

    def rotated(self, rows: Located, refs: Refs, angles: Locator | None, pieces: Sequence[Piece]) -> list[Piece]:
        """What `load` gave, with the rope columns as float32."""
        if angles is None:
            return [*pieces]
        pairs, halves = self.split.rope // 2, 1 if self.interleaved else 2
        [cos], [sin] = (_widened([rows.load(refs["table"], angles, Span(i, pairs))])[0].tiles for i in (0, pairs))
        x, y = (tile for piece in _widened(pieces[-halves:]) for tile in piece.tiles)
        turned = iter((x * cos - y * sin, y * cos + x * sin))
        return [*pieces[:-halves], *each_tile(lambda _: next(turned), pieces[-halves:])]


def heads_task(
    target: Target,
    source: Source,
    out: str,
    tokens: int,
    heads: int,
    *,
    factor: str | None = None,
    eps: float | None = None,
) -> Task:
    """Norm heads if there is an `eps`, rotate them, multiply them by any `factor`, and round them into `out`."""

    def body(rows: Located, refs: Refs) -> None:
        numbering, exact = Numbering(rows, tokens, heads), Exact(target, rows.p)
        angles, pieces = source.angles(numbering, refs), source.load(numbering, refs)
        factors = _numbers(numbering, refs[factor] if factor else None, pieces)
        if eps is not None:
            pieces = _widened(pieces)
            square = sum(jnp.sum(tile * tile, 1) for piece in pieces for tile in piece.tiles)
            gain = lax.rsqrt(square * (1 / source.split.width) + eps)
        pieces = source.rotated(rows, refs, angles, pieces)
        if eps is not None:
            pieces = each_tile(lambda x: x * spread(gain, x), pieces)
        if factors:
            pieces = each_tile(lambda x: exact.held(x) * factors[x.shape], _widened(pieces))
        if refs[out].dtype.itemsize == 1:
            pieces = each_tile(lambda x: x if x.itemsize == 1 else fp8(exact, x.astype(jnp.float32), None, FP8), pieces)
        store(rows, refs[out], numbering.own, pieces)

    plain, rope = source.split
    return Task(body, tokens, heads, max(plain, rope), narrowest=None if plain else rope // 2)


def zeros_task(out: str, tokens: int, heads: range, columns: range) -> Task:
    """Fill these heads and columns of `out` with 0."""

    def body(rows: Located, refs: Refs) -> None:
        def locate(shape: Shape) -> Slot:
            token, head, valid = Numbering(rows, tokens, len(heads)).own(shape)
            return Slot(token, heads.start + head, valid)

        dtype = jnp.int32 if refs[out].dtype.itemsize == 1 else refs[out].dtype
        store(rows, refs[out], locate, [rows.zeros(Span(columns.start, len(columns)), dtype)])

    return Task(body, tokens, len(heads), len(columns))


@dataclasses.dataclass(frozen=True)
class Storing:
    """How each of `layers` stores the first `tokens` rows of `source`, in its own `pages` of the ref "cache"."""

    source: Source
    layers: int
    tokens: int
    pages: int
    page_size: int
    dtype: str
    packing: Packing | None
    scaling: str = "quotient"
    updates_rope: bool = False

    def task(self, target: Target) -> Task:
        """The task that does it."""
        return Task(functools.partial(self._body, target), self.layers * self.tokens, 1, max(self.source.split))

    def _body(self, target: Target, rows: Located, refs: Refs) -> None:
        source, packing, exact = self.source, self.packing, Exact(target, rows.p)
        numbering = Numbering(rows, self.layers * self.tokens)

        def layer(token: Any) -> Any:
            return divide(token, self.tokens) if self.layers > 1 else 0

        @functools.cache
        def locate(shape: Shape) -> Slot:
            token, _, valid = numbering.own(shape)
            slot = rows.look_up(refs["slots"], jnp.int32(token), valid)
            page, row = quotient_and_rest(slot, self.page_size)
            return Slot(layer(token) * self.pages + page, row, (slot >= 0) & (page < self.pages))

        angles, pieces = source.angles(numbering, refs), source.load(numbering, refs, packing.ways if packing else 1)
        # The rows are loaded whatever the slot says, so that all the loads are in flight together.
        for piece in pieces:
            locate(piece.tiles[0].shape)
        scales = _numbers(numbering, refs["scale"], pieces, layer)
        pieces, dtype = source.rotated(rows, refs, angles, pieces), refs[source.plain].dtype

        if self.updates_rope:
            turned = [Piece(span._replace(start=span.start - source.split.plain), tiles) for span, tiles in pieces[1:]]
            store(rows, refs[source.rope], lambda s: numbering.own(s)._replace(valid=locate(s).valid), turned)
        if self.dtype not in FLOATS and (packing or self.scaling == "quotient"):
            pieces = each_tile(lambda x: x if x.dtype == dtype else exact.held(x.astype(dtype)), pieces)
        if packing:
            if missing := packing.record.width - source.split.width:
                pieces.append(rows.zeros(Span(source.split.width, missing), dtype))
            pieces = packing.encoded(rows, exact, pieces)
        elif self.dtype.startswith("float8"):
            pieces = each_tile(lambda x: self._fp8(exact, x, scales.get(x.shape)), _widened(pieces))
        store(rows, refs["cache"], locate, pieces)

    def _fp8(self, exact: Exact, x: Array, scale: Array | None) -> Array:
        if scale is None or self.scaling == "quotient":
            return fp8(exact, x, scale, self.dtype)
        factor = scale if self.scaling == "product" else exact.inverse(scale)
        return fp8(exact, exact.held(x) * factor, None, self.dtype)


def _numbers(numbering: Numbering, ref: Ref | None, pieces: Sequence[Piece], *page: Any) -> dict[Shape, Array]:
    """A tile of the number in `ref` for each shape among `pieces`."""
    shapes = {tile.shape for piece in pieces for tile in piece.tiles}
    return {} if ref is None else {shape: numbering.number(ref, shape[1], *page) for shape in sorted(shapes)}


def _widened(pieces: Sequence[Piece]) -> list[Piece]:
    return each_tile(lambda tile: tile.astype(jnp.float32), pieces)
