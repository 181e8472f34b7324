"""Records, to and from tiles that have a row for each token. The bytes are the reference's."""

import dataclasses

import triton
import triton.language as tl
from torch import Tensor

from ...interop.formats import FP8
from ...interop.records import Field, Record
from ..cache.codes import Encoding, fp8, from_fp8, without_nan
from ..quantization.codes import LARGEST, divided, minifloat, quotient
from ..runtime import Strided, device_of
from ..tiles import at, columns

_FP8 = tl.constexpr(FP8)


@dataclasses.dataclass(frozen=True)
class Place:
    """A field in the pages of one cache.

    Attributes:
        addressing: by "row" if it lies in `cache[page, row]`, by "page" if pages are dense, else by "byte".
        row_size: the cache's last axis.
    """

    dtype: str
    itemsize: int
    count: int
    offset: int
    stride: int
    addressing: str
    row_size: int


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Record` in the pages of one cache, as a kernel is compiled for it."""

    codes: Place
    scales: Place
    tail: Place | None
    group: int
    coded: int
    is_fp4: bool
    min_amax: float
    min_scale: float
    rounds_up: bool
    e4m3: Encoding

    @staticmethod
    def of(record: Record, cache: Tensor) -> "Packing":
        """That of a cache whose last two axes are a page."""
        is_dense = cache.stride(-2) == record.size * cache.stride(-1)
        addressing = "row" if not record.has_scales_apart else "page" if is_dense else "byte"

        def place(field: Field) -> Place:
            offset = field.offset(0, cache.shape[-2])
            return Place(field.dtype, field.itemsize, field.count, offset, field.stride, addressing, record.size)

        return Packing(
            place(record.codes), place(record.scales), record.tail and place(record.tail), record.group, record.coded,
            record.is_fp4, record.min_amax, record.min_scale, record.rounds_up, e4m3_on(cache),
        )  # fmt: skip


def e4m3_on(tensor: Tensor) -> Encoding:
    """Plain e4m3, on the device of `tensor`."""
    return Encoding("e4m3", 448.0, has_fp8=device_of(tensor).rounds_to_fp8)


@triton.jit
def store_codes(
    cache: Strided,
    slot: tl.tuple,
    wanted: tl.tensor,
    x: tl.tensor,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    PACKING: tl.constexpr,
) -> None:
    """Encode `SIZE` float32 of each row, from column `START` on, and store their codes and scales."""
    CODES: tl.constexpr = PACKING.codes
    SCALES: tl.constexpr = PACKING.scales
    ROWS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // PACKING.group
    groups = x.reshape(ROWS, GROUPS, PACKING.group)
    amax = tl.minimum(tl.max(tl.abs(without_nan(groups)), 2, keep_dims=True), LARGEST)
    if PACKING.is_fp4:
        codes, scales = _fp4(groups, amax, PACKING)
    else:
        codes, scales = _fp8(groups, amax, PACKING)
    PER_BYTE: tl.constexpr = 2 if PACKING.is_fp4 else 1
    byte = columns(SIZE // PER_BYTE)
    pointers = _address(cache, slot, START // PER_BYTE + byte, CODES)
    tl.store(pointers, codes.reshape(ROWS, byte.shape[1]), wanted & (byte < SIZE // PER_BYTE))

    group, scales = START // PACKING.group + tl.arange(0, GROUPS)[None, :], scales.reshape(ROWS, GROUPS)
    END: tl.constexpr = (START + SIZE) // PACKING.group
    wanted &= group < (PACKING.scales.count if PACKING.coded == START + SIZE else END)
    scales, place = tl.where(group < END, scales, 0), _scale_place(group, PACKING)
    if PACKING.scales.itemsize == 4:
        byte = tl.arange(0, 4 * GROUPS)[None, :]
        scales = (scales[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :]).reshape(ROWS, 4 * GROUPS)
        place = 4 * (START // PACKING.group) + byte
        wanted = tl.broadcast_to(wanted[:, :, None], (ROWS, GROUPS, 4)).reshape(ROWS, 4 * GROUPS)
    tl.store(_address(cache, slot, place, SCALES), scales.to(tl.uint8), wanted)


@triton.jit
def store_tail(cache: Strided, slot: tl.tuple, wanted: tl.tensor, x: tl.tensor, PACKING: tl.constexpr) -> None:
    """Round a row's last values into its tail."""
    TAIL: tl.constexpr = PACKING.tail
    if TAIL.dtype == _FP8:
        stored = _to_e4m3(x.to(tl.float32), PACKING)
    else:
        bits = x.to(tl.float16 if TAIL.dtype == "float16" else tl.bfloat16).to(tl.uint16, bitcast=True)
        stored = tl.interleave(bits.to(tl.uint8), (bits >> 8).to(tl.uint8))
    tl.store(_address(cache, slot, columns(stored.shape[1]), TAIL), stored, wanted)


@triton.jit
def load_record(cache: Strided, slot: tl.tuple, wanted: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """The bytes of the codes, of the scales in their groups' order, and of any tail. Rows not `wanted` are 0."""
    CODES: tl.constexpr = PACKING.codes
    SCALES: tl.constexpr = PACKING.scales
    byte = columns(CODES.count)
    codes = tl.load(_address(cache, slot, byte, CODES), wanted & (byte < CODES.count), 0)
    byte = _scale_place(tl.arange(0, SCALES.count * SCALES.itemsize)[None, :], PACKING)
    fields: tl.tuple = codes, tl.load(_address(cache, slot, byte, SCALES), wanted, 0)
    if PACKING.tail is not None:
        TAIL: tl.constexpr = PACKING.tail
        byte = columns(TAIL.count * TAIL.itemsize)
        fields = fields + (tl.load(_address(cache, slot, byte, TAIL), wanted, 0),)
    return fields


@triton.jit
def decoded(fields: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    """The values of what `load_record` gave: those of the codes, and those of any tail."""
    codes, scales = fields[0], fields[1]
    ROWS: tl.constexpr = codes.shape[0]
    GROUPS: tl.constexpr = PACKING.scales.count
    if PACKING.is_fp4:
        # E2M1 is a float16 with a shorter exponent.
        nibbles = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
        values = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32)
        scales = _from_e4m3(scales, PACKING) * 16384.0
    else:
        values = _from_e4m3(codes, PACKING)
        if PACKING.scales.itemsize == 4:
            bits = tl.sum(scales.reshape(ROWS, GROUPS, 4).to(tl.int32) << 8 * tl.arange(0, 4)[None, None, :], 2)
        else:
            bits = scales.to(tl.int32) << 23
        scales = bits.to(tl.float32, bitcast=True)
    pieces: tl.tuple = ((values.reshape(ROWS, GROUPS, PACKING.group) * scales[:, :, None]).reshape(values.shape),)
    if PACKING.tail is not None:
        if PACKING.tail.dtype == _FP8:
            tail = _from_e4m3(fields[2], PACKING)
        else:
            low, high = tl.split(fields[2].to(tl.uint16).reshape(ROWS, PACKING.tail.count, 2))
            tail = (low | high << 8).to(tl.float16 if PACKING.tail.dtype == "float16" else tl.bfloat16, bitcast=True)
        pieces = pieces + (tail,)
    return pieces


@triton.jit
def _fp8(groups: tl.tensor, amax: tl.tensor, PACKING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes, and the bits of the scales."""
    if PACKING.rounds_up:
        # 448 is 1.75 * 2**8, so the exponent carries exactly when the mantissa is past 1.75.
        amax = tl.maximum(amax, max(PACKING.min_amax, 448 * PACKING.min_scale))
        bits = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) & 0x7F800000) - (8 << 23)
        scaled = groups * ((254 << 23) - bits).to(tl.float32, bitcast=True)
    else:
        scales = tl.maximum(divided(tl.maximum(amax, PACKING.min_amax), 448.0), PACKING.min_scale)
        bits, scaled = scales.to(tl.int32, bitcast=True), quotient(groups, scales, divided(1.0, scales))
        scaled = tl.where(groups == groups, scaled, groups)
    return _to_e4m3(scaled, PACKING), bits if PACKING.scales.itemsize == 4 else bits >> 23


@triton.jit
def _fp4(groups: tl.tensor, amax: tl.tensor, PACKING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    least = tl.clamp(divided(amax, 6.0), PACKING.min_scale, 448.0)
    nearest, value = minifloat(least, 3, -6)
    scales = nearest + (value < least).to(tl.int32)
    scaled = without_nan(groups) * divided(1.0, _from_e4m3(scales.to(tl.uint8), PACKING))
    codes, _ = minifloat(tl.minimum(tl.abs(scaled), 6.0), 1, 0)
    codes |= (scaled.to(tl.int32, bitcast=True) >> 28) & 8
    even, odd = tl.split(codes.reshape(codes.shape[0], codes.shape[1], PACKING.group // 2, 2))
    return (even | odd << 4).to(tl.uint8), scales


@triton.jit
def _to_e4m3(x: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    E4M3: tl.constexpr = PACKING.e4m3
    return fp8(x, None, E4M3)


@triton.jit
def _from_e4m3(codes: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    E4M3: tl.constexpr = PACKING.e4m3
    return from_fp8(codes, E4M3)


@triton.jit
def _scale_place(group: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return (group & 3) * 8 + (group >> 2) if PACKING.is_fp4 else group


@triton.jit
def _address(cache: Strided, slot: tl.tuple, byte: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Pointers to bytes of a field. `slot` indexes all but the last axis of `cache`."""
    if PLACE.addressing == "row":
        pointers = at(cache, slot + (PLACE.offset + byte,))
    else:
        byte += PLACE.offset + slot[-1] * PLACE.stride
        row = 0 if PLACE.addressing == "page" else byte // PLACE.row_size
        pointers = at(cache, slot[:-1] + (row, byte - row * PLACE.row_size))
    return pointers
