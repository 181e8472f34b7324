"""The changes of layout, in NumPy. A loader may call `repack` on whole weights, so it works on bytes."""

import numpy as np

from ..contracts import repacking as contract
from .precision import Array

__all__ = ["gather_columns", "repack", "unswizzle_scales"]


def repack(
    packed: Array,
    order: Array | None = None,
    *,
    layout: str,
    bits: int,
    to: str = "codes",
    out: Array | None = None,
) -> Array:
    """See `contracts.repacking.repack`."""
    [result] = contract.repack(**locals())
    assert result
    if 0 in result.shape:
        return np.zeros(result.shape, result.dtype)
    source = contract.packing(layout, bits)
    streams = packed if source.packed_axis else packed.swapaxes(-1, -2)
    codes = _unpacked(np.ascontiguousarray(streams).view(np.uint8), bits, source.interleaved)
    codes = np.ascontiguousarray(codes if source.packs_inputs else codes.swapaxes(-1, -2))
    if order is not None:
        codes = codes.take(order, axis=-1, mode="clip")
    if to == "zeros":
        return codes.astype(result.dtype) + source.increment
    if to == "exllama":
        return np.ascontiguousarray(_packed(codes, bits, interleaved=bits < 8).view(np.int32).swapaxes(-1, -2))
    return _packed(codes, 4 if bits == 3 else bits, interleaved=False)


def gather_columns(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """See `contracts.repacking.gather_columns`."""
    contract.gather_columns(**locals())
    gathered, inside = np.zeros((len(x), len(indices)), x.dtype), (indices >= 0) & (indices < x.shape[1])
    gathered[:, inside] = x[:, indices[inside]]
    return gathered


def unswizzle_scales(
    scales: Array,
    *,
    rows: int,
    offsets: Array | None = None,
    counts: Array | None = None,
    scale_offsets: Array | None = None,
    out: Array | None = None,
) -> Array:
    """See `contracts.repacking.unswizzle_scales`."""
    contract.unswizzle_scales(**locals())
    height, columns = scales.shape
    plain = scales.reshape(height // 128, columns // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(height, columns)
    if offsets is None or counts is None or scale_offsets is None:
        return plain[:rows].copy()
    result, row = np.zeros((rows, columns), scales.dtype) if out is None else out.copy(), np.arange(rows)
    for first, count, scale_first in zip(offsets.tolist(), counts.tolist(), scale_offsets.tolist(), strict=True):
        source = row - first + scale_first // 128 * 128
        own = (row >= first) & (row < first + count) & (source >= 0) & (source < height)
        result[own] = plain[source[own]]
    return result


def _places(bits: int, interleaved: bool) -> list[list[tuple[int, int]]]:
    """For each code of the shortest run that repeats, its pieces as (place in the stream, bits), the lowest first."""
    if bits != 3:
        count = (32 if interleaved else 8) // bits
        return [[(i // 2 * bits + i % 2 * 16 if interleaved else i * bits, bits)] for i in range(count)]
    if not interleaved:
        return [[(3 * i + bit, 1) for bit in range(3)] for i in range(8)]
    whole = [[(i // 10 * 32 + i % 10 // 2 * 3 + i % 2 * 16 + bit, 1) for bit in range(3)] for i in range(30)]
    return whole + [[(32 * word + spare, 1) for word in range(3)] for spare in (15, 31)]


def _unpacked(streams: Array, bits: int, interleaved: bool) -> Array:
    """One byte for each code of the streams of bytes along the last axis."""
    places = _places(bits, interleaved)
    period = len(places) * bits // 8
    codes = np.zeros((*streams.shape[:-1], streams.shape[-1] * 8 // bits), np.uint8)
    for i, pieces in enumerate(places):
        for piece, (place, width) in enumerate(pieces):
            codes[..., i :: len(places)] |= (streams[..., place // 8 :: period] >> place % 8 & 2**width - 1) << piece
    return codes


def _packed(codes: Array, bits: int, *, interleaved: bool) -> Array:
    """The inverse of `_unpacked`."""
    places = _places(bits, interleaved)
    period = len(places) * bits // 8
    streams = np.zeros((*codes.shape[:-1], codes.shape[-1] * bits // 8), np.uint8)
    for i, pieces in enumerate(places):
        for piece, (place, width) in enumerate(pieces):
            streams[..., place // 8 :: period] |= (codes[..., i :: len(places)] >> piece & 2**width - 1) << place % 8
    return streams
