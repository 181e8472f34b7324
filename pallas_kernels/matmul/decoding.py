"""Quantized operands on their way into a product, and their scales on the way out."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.plans.decoding import Decoding, Plan, Scaling
from ..quantization.codes import from_bits
from ..targets import mosaic_pairs
from ..targets.base import Listed, Program, Ref, Scalar, Target, iota
from ..targets.gpu import Access, GpuProgram
from ..targets.mosaic import MosaicProgram
from ..targets.triton import Triton

type Shape = tuple[int, ...]


class Operand(NamedTuple):
    """One side of a product, as a kernel sees it. Floats have neither of the last two."""

    codes: Ref
    scaling: Scaling | None
    how: Decoding | None


class Rows(abc.ABC):
    """Some rows of an operand, and the way to their entries in each of its arrays."""

    p: Program | None = None

    @abc.abstractmethod
    def codes(self, ref: Ref, start: Scalar, shape: Shape, per_byte: int) -> Array:
        """For each input from `start`, the element that holds it."""

    @abc.abstractmethod
    def entries(self, ref: Ref, start: Scalar, shape: Shape, down: int, across: int) -> Array:
        """For each input from `start`, the entry of its block of `down` rows by `across` inputs, or 0 for all."""

    @abc.abstractmethod
    def for_sums(self, ref: Ref, shape: Shape, down: int = 1, group: Scalar = 0) -> Array:
        """For each of a tile of sums, its row's entry in one column."""


class IndexedRows(Rows):
    """On a GPU. `row` is a scalar or a tile, and in range. `matrix` indexes the arrays' leading axis, if any."""

    p: GpuProgram

    def __init__(self, p: Program, inputs: int, row: Scalar, *matrix: Scalar) -> None:
        assert isinstance(p, GpuProgram)
        self.p, self._inputs, self._row, self._matrix = p, inputs, row, matrix

    @staticmethod
    def listed(p: Program, inputs: int, x: Ref, rows: Listed, shape: Shape) -> "IndexedRows":
        """The listed rows of `x`, for tiles of `shape`. An entry that names none takes a row at either end."""
        assert isinstance(p, GpuProgram)
        return IndexedRows(p, inputs, jnp.clip(p.listed(x, rows, shape, shape[1]).indices[0], 0, x.shape[0] - 1))

    def codes(self, ref: Ref, start: Scalar, shape: Shape, per_byte: int) -> Array:
        column = start + iota(shape, 1)
        inside = column < self._inputs if self._inputs % shape[1] else None
        run = math.gcd(ref.shape[-1], 16 // ref.dtype.itemsize) * per_byte
        return self._gather(ref, shape, (self._row, _divided(column, per_byte)), inside, run, per_byte)

    def entries(self, ref: Ref, start: Scalar, shape: Shape, down: int, across: int) -> Array:
        # Inputs past the end take the last entry, and meet zeros in the other operand.
        column = start + iota(shape, 1)
        column = jnp.minimum(column, self._inputs - 1) if self._inputs % shape[1] else column
        run = math.gcd(across, shape[1])
        return self._gather(ref, shape, (_divided(self._row, down), _divided(column, across or 1)), None, run, run)

    def for_sums(self, ref: Ref, shape: Shape, down: int = 1, group: Scalar = 0) -> Array:
        # Rows that were looked up for a narrower tile serve each stretch of this one.
        own = jnp.shape(self._row) or shape
        entries = self._gather(ref, own, (_divided(self._row, down), group), None, run=1, repeat=1)
        return entries if own == shape else jnp.concatenate([entries] * (shape[1] // own[1]), 1)

    def _gather(self, ref: Ref, shape: Shape, index: tuple[Any, Any], mask: Any, run: int, repeat: int) -> Array:
        # An axis of 1 stands for all.
        indices = tuple(0 if size == 1 else i for size, i in zip(ref.shape, (*self._matrix, *index), strict=True))
        return self.p.gather(Access(ref.ref, (shape[0], shape[1]), indices, mask, run, 1, repeat))[0]


class WholeRows(Rows):
    """Elsewhere. `load` reads the rows whole from any array, which must have one for each of the operand's."""

    def __init__(self, load: Any, *, across_sums: bool) -> None:
        self._load, self._across_sums = load, across_sums

    def codes(self, ref: Ref, start: Scalar, shape: Shape, per_byte: int) -> Array:
        return self.entries(ref, start, shape, 1, per_byte)

    def entries(self, ref: Ref, start: Scalar, shape: Shape, down: int, across: int) -> Array:
        # A TPU moves only 32-bit elements between lanes.
        tile = self._load(ref)
        tile = tile.astype(jnp.float32 if jnp.issubdtype(tile.dtype, jnp.floating) else jnp.int32)
        if across == 1 or tile.shape[1] == 1:
            return jnp.broadcast_to(tile, shape)
        return jnp.broadcast_to(tile[:, :, None], (*tile.shape, across)).reshape(shape[0], -1)[:, : shape[1]]

    def for_sums(self, ref: Ref, shape: Shape, down: int = 1, group: Scalar = 0) -> Array:
        return self.entries(ref, 0, shape[::-1], 1, 0).T if self._across_sums else self.entries(ref, 0, shape, 1, 0)


def loadable(target: Target, arrays: Any) -> Any:
    """A tree of arrays, with fp8 as int8 bytes on the GPUs that may lack the type."""

    def as_bytes(array: Array) -> Array:
        return lax.bitcast_convert_type(array, jnp.int8) if array.dtype == jnp.float8_e4m3fn else array

    return jax.tree.map(as_bytes, arrays) if isinstance(target, Triton) else arrays


def decoded(operand: Operand, rows: Rows, start: Scalar, shape: Shape) -> Array:
    """The values of a tile of inputs, less the scales of a later stage. Codes become float32, or 16-bit pairs."""
    codes, scaling, how = operand
    if how is None or scaling is None:
        return rows.codes(codes, start, shape, 1)
    tile = rows.codes(codes, start, shape, 8 // how.bits)
    zeros = None if scaling.zeros is None else as_floats(rows.entries(scaling.zeros, start, shape, how.rows, how.group))
    if how.pairs and isinstance(rows.p, MosaicProgram) and rows.p.layout != plgpu.Layout.WGMMA:
        values = mosaic_pairs.spread_nibbles(rows.p, tile, how.pairs, jnp.dtype(how.pairs.dtype))
        offset = how.pairs.offset if zeros is None else (how.pairs.offset + zeros).astype(values.dtype)
        values = values - offset if how.pairs.offset else values * how.pairs.factor
    else:
        values = _numbers(tile, how) if zeros is None or how.additive else _numbers(tile, how) - zeros
    if how.stage == "code":
        scales = as_scales(rows.entries(scaling.scales, start, shape, how.rows, how.group), scaling.scales.dtype)
        values *= scales.astype(values.dtype)
    if zeros is not None and how.additive:
        values += zeros
    return _rounded_to_fp8(values) if how.to_fp8 else values


def scales_of(stage: str, sides: list[tuple[Operand, Rows]], shape: Shape, start: Scalar = 0) -> Array | None:
    """The product of the scales that `stage` applies to a tile of sums whose inputs begin at `start`, if any."""
    product = None
    for (_, scaling, how), rows in sides:
        if how and scaling and how.stage == stage:
            entries = rows.for_sums(scaling.scales, shape, how.rows, _divided(start, how.group or 1))
            scales = as_scales(entries, scaling.scales.dtype)
            product = scales if product is None else product * scales
    return product


def rescaled(sums: Array, x: Operand, x_rows: Rows, weights: Operand, outputs: Rows) -> Array:
    """Whole sums in float32, with all that is still owed them."""
    scaling, x_scaling = weights.scaling, x.scaling or Scaling(None)
    assert scaling
    if scaling.offsets is not None:
        excess = outputs.for_sums(scaling.offsets, sums.shape)
        excess = excess if x_scaling.offsets is None else excess * x_rows.for_sums(x_scaling.offsets, sums.shape)
        sums -= excess.astype(sums.dtype)
    sums = sums.astype(jnp.float32)
    # One side at a time: their product would be worked out early, and take as many registers as the sums.
    for side in (x, x_rows), (weights, outputs):
        if (scales := scales_of("sum", [side], sums.shape)) is not None:
            sums *= scales
    if scaling.output_scales is not None:
        sums *= outputs.for_sums(scaling.output_scales, sums.shape)
    return sums if x_scaling.divisor is None else sums / x_rows.for_sums(x_scaling.divisor, sums.shape)


def operands(plan: Plan | None, x: Ref, weights: Ref, scalings: Sequence[Ref]) -> tuple[Operand, Operand]:
    """Both sides, from a kernel's refs. `scalings` has the fields of the weights' `Scaling`, then of that of `x`."""
    if plan is None:
        return Operand(x, None, None), Operand(weights, None, None)
    fields = len(Scaling._fields)
    x_scaling = Scaling(*scalings[fields:]) if plan.x else None
    return Operand(x, x_scaling, plan.x), Operand(weights, Scaling(*scalings[:fields]), plan.weights)


def _divided(index: Any, size: int) -> Any:
    if isinstance(index, int) or size == 1:
        return index // size if size > 1 else index
    return lax.div(index, jnp.full_like(index, size))


def _numbers(codes: Array, how: Decoding) -> Array:
    """What each code stands for before zero points and scales."""
    if jnp.issubdtype(codes.dtype, jnp.floating):
        return codes.astype(jnp.float32)
    fields = codes.astype(jnp.int32)
    if how.bits < 8:
        fields >>= (iota(codes.shape, 1) & (8 // how.bits - 1)) * how.bits
    fields &= 2**how.bits - 1
    if how.kind in ("fp8", "fp4"):
        return small_floats(fields, how.bits)
    # In the mantissa of 2**23, an integer is a float already. The conversion instruction is far slower.
    sign = 2 ** (how.bits - 1) if how.kind == "signed" else 0
    return from_bits(fields ^ (0x4B000000 | sign)) - (2.0**23 + sign + how.zero)


def as_scales(entries: Array, stored: Any) -> Array:
    """In float32, from entries of an array whose dtype is `stored`."""
    if stored == jnp.uint8:
        return from_bits(entries.astype(jnp.int32) << 23)
    if entries.dtype == jnp.float8_e4m3fn:
        # The compiler sees that a group's copies of a scale are equal only through integer arithmetic.
        entries, stored = lax.bitcast_convert_type(entries, jnp.int8), jnp.int8
    return small_floats(entries.astype(jnp.int32) & 255, 8) if stored == jnp.int8 else entries.astype(jnp.float32)


def as_floats(tile: Array) -> Array:
    """Zero points in float32."""
    return (tile.astype(jnp.int32) if tile.dtype == jnp.uint8 else tile).astype(jnp.float32)


def small_floats(fields: Array, bits: int) -> Array:
    """e4m3 or E2M1, from the low bits of int32."""
    mantissa, bias = (3, 7) if bits == 8 else (1, 1)
    normal = from_bits(((fields & (2 ** (bits - 1) - 1)) << (23 - mantissa)) + ((127 - bias) << 23))
    # A subnormal has twice the exponent's value and no leading 1, which is the smaller only there.
    magnitude = jnp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return from_bits(lax.bitcast_convert_type(magnitude, jnp.int32) | (fields >> (bits - 1) << 31))


def _rounded_to_fp8(values: Array) -> Array:
    values = jnp.clip(values, -448.0, 448.0)
    binade = jnp.maximum(from_bits(lax.bitcast_convert_type(values, jnp.int32) & 0x7F800000), 2.0**-6)
    # The last bit of this number is e4m3's last bit, so adding it rounds.
    large = binade * (1.5 * 2.0**20)
    return values + large - large
