"""Records, in NumPy. Their bytes are specified, so the arithmetic is float32, step for step."""

import ml_dtypes
import numpy as np

from ..formats import FP8
from ..records import Field, Record
from .cache import nearest_fp8
from .precision import Array, rounded

_F32 = np.float32
_FP4 = ml_dtypes.float4_e2m1fn


@np.errstate(all="ignore")
def encode(rows: Array, record: Record) -> dict[Field, Array]:
    """The bytes of each field, `[tokens, field.size]`, for float `[tokens, record.width]`."""
    groups = rows[:, : record.coded].astype(_F32).reshape(len(rows), record.groups, record.group)
    scales = _scales(np.abs(np.nan_to_num(groups)).max(2), record)
    if record.is_fp4:
        nibbles = np.nan_to_num(groups * (1 / scales)[..., None]).clip(-6, 6).astype(_FP4).view(np.uint8)
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    else:
        codes = nearest_fp8(groups / scales[..., None], FP8)
    stored = np.zeros((len(rows), record.scales.count), record.scales.dtype)
    exponents = record.scales.dtype == "uint8"
    stored[:, record.scale_place(np.arange(record.groups))] = scales.view(np.int32) >> 23 if exponents else scales
    fields = {record.codes: codes.reshape(len(rows), record.codes.count), record.scales: stored}
    if tail := record.tail:
        rest = rows[:, record.coded :]
        fields[tail] = nearest_fp8(rest.astype(_F32), FP8) if tail.dtype == FP8 else rounded(rest, tail.dtype)
    return {field: np.ascontiguousarray(elements).view(np.uint8) for field, elements in fields.items()}


def write(cache: Array, slots: Array, rows: Array, record: Record) -> Array:
    """A copy of `cache` with `rows` encoded at `slots`. A slot outside it writes nothing."""
    cache, (pages, page_size, _) = cache.copy(), cache.shape
    inside = (slots >= 0) & (slots < pages * page_size)
    for field, encoded in encode(rows[inside], record).items():
        cache.reshape(pages, -1)[_places(field, slots[inside], page_size)] = encoded
    return cache


def read(cache: Array, slots: Array, field: Field) -> Array:
    """One field at each of `slots`, in its own dtype: `[len(slots), field.count]`."""
    pages, page_size, _ = cache.shape
    return np.ascontiguousarray(cache.reshape(pages, -1)[_places(field, slots, page_size)]).view(field.dtype)


@np.errstate(all="ignore")
def decode(cache: Array, record: Record) -> Array:
    """The float32 values that a cache stands for: `[pages, page_size, record.width]`."""
    pages, page_size, _ = cache.shape
    slots = np.arange(pages * page_size)
    codes, scales = read(cache, slots, record.codes), read(cache, slots, record.scales)
    if record.is_fp4:
        codes = np.stack([codes & 15, codes >> 4], 2).reshape(len(slots), record.coded).view(_FP4)
    scales = scales[:, record.scale_place(np.arange(record.groups))].astype(_F32)
    if record.scales.dtype == "uint8":
        scales = np.exp2(scales - 127)
    pieces = [codes.astype(_F32) * scales.repeat(record.group, 1)]
    if record.tail:
        pieces.append(read(cache, slots, record.tail).astype(_F32))
    return np.concatenate(pieces, 1).reshape(pages, page_size, record.width)


def _scales(amax: Array, record: Record) -> Array:
    scales: Array = np.maximum(np.maximum(amax, _F32(record.min_amax)) / _F32(record.top), _F32(record.min_scale))
    if record.is_fp4:
        every = np.arange(0x7F, dtype=np.uint8).view(FP8).astype(_F32)
        return every[np.searchsorted(every, np.minimum(scales, every[-1]))]
    if not record.rounds_up:
        return scales
    fraction, exponent = np.frexp(scales)
    return np.where(fraction == 0.5, scales, np.ldexp(_F32(1), exponent))


def _places(field: Field, slots: Array, page_size: int) -> tuple[Array, Array]:
    """The page, and the bytes of it, that hold a field at each slot."""
    page, row = np.divmod(slots.astype(np.int64), page_size)
    return page[:, None], field.offset(row, page_size)[:, None] + np.arange(field.size)
