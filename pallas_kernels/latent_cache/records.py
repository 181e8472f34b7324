"""Records, to and from tiles that have a row for each token. The bytes are the reference's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...interop.formats import FP8
from ...interop.records import Field, Record
from ..cache.codes import fp8, from_fp8, without_nan
from ..quantization.codes import LARGEST, bits_of, from_bits, minifloat
from ..targets.exact import Exact
from ..targets.located import Located, Piece, Span
from ..targets.runs import reduce_runs


@dataclasses.dataclass(frozen=True)
class Packing:
    """A record in pages of `page_size`."""

    record: Record
    page_size: int

    def operand(self, cache: Array) -> Array:
        """A cache as `Located` must see it."""
        return cache.reshape(len(cache), -1) if self.record.has_scales_apart else cache

    @property
    def ways(self) -> int:
        """The values in a byte of codes."""
        return 2 if self.record.is_fp4 else 1

    def spans(self) -> list[Span]:
        """Those that `decoded` needs: the codes, a scale for each byte of them, and any tail."""
        record, tail = self.record, self.record.tail
        spans = [self._span(record.codes, 0, record.codes.count), self._scales(0, record.codes.count, self.ways)]
        return [*spans, self._span(tail, 0, tail.count, tail.itemsize)] if tail else spans

    def decoded(self, exact: Exact, fields: Sequence[Piece]) -> list[Piece]:
        """The values of the bytes of `spans`."""
        record, [codes], scale_bytes = self.record, fields[0].tiles, fields[1].tiles
        if record.is_fp4:
            scales, codes = _from_e4m3(exact, scale_bytes[0]) * 2.0**14, codes.astype(jnp.int32)
            # E2M1 is a float16 with a shorter exponent.
            values = [_from_half((code & 8) << 12 | (code & 7) << 9, jnp.float16) for code in (codes, codes >> 4)]
        else:
            scales = from_bits(_word(scale_bytes) << (23 if record.scales.itemsize == 1 else 0))
            values = [_from_e4m3(exact, codes)]
        scaled = [exact.held(way.astype(jnp.float32)) * scales for way in values]
        pieces = [Piece(Span(0, record.codes.count, self.ways), scaled)]
        if tail := record.tail:
            stored = fields[2].tiles
            rest = _from_e4m3(exact, stored[0]) if tail.dtype == FP8 else _from_half(_word(stored), tail.dtype)
            pieces.append(Piece(Span(record.coded, tail.count), [rest]))
        return pieces

    def encoded(self, rows: Located, exact: Exact, values: Sequence[Piece]) -> list[Piece]:
        """All of a record's bytes, as fp8 or as the low bits of integers, from pieces that make up a row."""
        record, pieces = self.record, []
        for piece in values:
            is_coded = piece.span.start < record.coded
            pieces += self._coded(rows, exact, piece) if is_coded else [self._tail(exact, piece)]
        if spare := record.scales.count - record.groups:
            pieces.append(rows.zeros(self._span(record.scales, record.groups, spare), jnp.int32))
        return pieces

    def _coded(self, rows: Located, exact: Exact, piece: Piece) -> list[Piece]:
        (start, size, ways, *_), tiles = piece.span, [tile.astype(jnp.float32) for tile in piece.tiles]
        # Hopper's maximum passes over a NaN by itself.
        numbers = tiles if exact.is_hopper else map(without_nan, tiles)
        magnitudes = functools.reduce(jnp.maximum, map(jnp.abs, numbers))
        amax = reduce_runs(rows.p, exact, "max", magnitudes, self.record.group // ways)
        amax = jnp.minimum(jnp.maximum(amax, self.record.min_amax), LARGEST)
        codes, scales = (self._fp4 if self.record.is_fp4 else self._fp8)(exact, tiles, amax)
        return [
            Piece(self._span(self.record.codes, start // self.ways, size, ways // self.ways), codes),
            Piece(self._scales(start, size, ways), _bytes(scales, self.record.scales.itemsize)),
        ]

    def _fp8(self, exact: Exact, tiles: Sequence[Array], amax: Array) -> tuple[list[Array], Array]:
        """The codes, and the bits of the scales."""
        record = self.record
        if not record.rounds_up:
            scales = jnp.maximum(exact.divided(amax, record.top), record.min_scale)
            inverse = exact.divided(1.0, scales)
            quotients = [jnp.where(x == x, exact.quotient(x, scales, inverse), x) for x in tiles]
            return [fp8(exact, x, None, FP8) for x in quotients], bits_of(scales)
        # 448 is 1.75 * 2**8, so the exponent carries exactly when the mantissa is past 1.75.
        bits = ((bits_of(jnp.maximum(amax, record.top * record.min_scale)) + 0x1FFFFF) & 0x7F800000) - (8 << 23)
        codes = [fp8(exact, x * from_bits((254 << 23) - bits), None, FP8) for x in tiles]
        return codes, bits if record.scales.itemsize == 4 else bits >> 23

    def _fp4(self, exact: Exact, tiles: Sequence[Array], amax: Array) -> tuple[list[Array], Array]:
        least = jnp.minimum(jnp.maximum(exact.divided(amax, self.record.top), self.record.min_scale), 448.0)
        nearest, value = minifloat(least, 3, -6)
        scales = jnp.where(exact.held(value) < least, nearest + 1, nearest)
        inverse = exact.inverse(from_fp8(scales, FP8))
        scaled = [exact.held(without_nan(x) * inverse) for x in tiles]
        even, odd = (minifloat(jnp.minimum(jnp.abs(x), 6.0), 1, 0)[0] | (bits_of(x) >> 28) & 8 for x in scaled)
        return [even | odd << 4], scales

    def _tail(self, exact: Exact, piece: Piece) -> Piece:
        tail, (start, size, ways, *_) = self.record.tail, piece.span
        assert tail is not None
        span = self._span(tail, (start - self.record.coded) * tail.itemsize, size, ways * tail.itemsize)
        if tail.dtype == FP8:
            return Piece(span, [fp8(exact, tile.astype(jnp.float32), None, FP8) for tile in piece.tiles])
        halves = (x if x.dtype == tail.dtype else x.astype(jnp.float32).astype(tail.dtype) for x in piece.tiles)
        words = (lax.bitcast_convert_type(half, jnp.uint16).astype(jnp.int32) for half in halves)
        return Piece(span, [byte for word in words for byte in _bytes(word, 2)])

    def _scales(self, start: int, size: int, ways: int) -> Span:
        """The scales of `size` columns of `ways` values, from value `start` on."""
        record, itemsize = self.record, self.record.scales.itemsize
        span = self._span(record.scales, start // record.group * itemsize, size, itemsize)
        return span._replace(step=record.group // ways, place=record.scale_place)

    def _span(self, field: Field, byte: int, size: int, ways: int = 1) -> Span:
        pitch = field.stride if self.record.has_scales_apart else 0
        return Span(field.offset(0, self.page_size) + byte, size, ways, pitch=pitch)


def _bytes(word: Array, count: int) -> list[Array]:
    return [word >> 8 * i if i else word for i in range(count)]


def _word(parts: Sequence[Array]) -> Array:
    return functools.reduce(jnp.bitwise_or, [byte.astype(jnp.int32) << 8 * i for i, byte in enumerate(parts)])


def _from_half(bits: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)


def _from_e4m3(exact: Exact, codes: Array) -> Array:
    return from_fp8(lax.bitcast_convert_type(codes, FP8) if exact.is_hopper else codes, FP8)
