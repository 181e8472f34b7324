"""How one token's heads reach their slot, whatever the cache's format."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.cache import CacheShape, Layout, in_layout, swizzled_place
from ...interop.contracts.checks import FLOATS
from ..targets.base import Block, Buffer, Program, Ref, Target, divide, iota
from ..targets.exact import Exact
from ..targets.gpu import Access, GpuProgram
from ..targets.runs import RUN
from . import codes
from .codes import Encoded, as_stored, held_dtype

# A row of this many columns stays within a warp, which then finds its largest magnitude alone.
_WARP_COLUMNS = 256


class Encoding(NamedTuple):
    """What a write is compiled for. `dtype` is that of the caches."""

    dtype: str
    layout: Layout = "NHD"
    swizzled_v_scales: bool = False
    four_over_six: bool = False

    @property
    def is_nvfp4(self) -> bool:
        return self.dtype == "uint8"

    def tile(self, heads: int, head_size: int) -> tuple[int, int]:
        """The launch's tile for heads of this size."""
        if self.dtype in FLOATS:
            return heads, head_size
        return max(heads, 4), min(head_size // 2 if self.is_nvfp4 else head_size, _WARP_COLUMNS)


class Caches(NamedTuple):
    """A write's arrays, or in a kernel their refs: those that it reads, then those that it updates."""

    k_scale: Any
    v_scale: Any
    k_cache: Any
    v_cache: Any
    k_scale_cache: Any = None
    v_scale_cache: Any = None

    def inputs(self) -> list[Block | None]:
        """The scales, as columns."""
        return [None if s is None else Block(s.reshape(-1, 1), (s.size, 1), lambda *_: (0, 0)) for s in self[:2]]

    def outputs(self, target: Target) -> list[Block | None]:
        """The caches, left in main memory."""
        return [None if c is None else Block(c.view(held_dtype(target, c.dtype))) for c in self[2:]]

    def restored(self, results: Sequence[Array | None]) -> list[Array]:
        """What a launch made of `outputs`, in the caches' own dtypes."""
        return [new.view(old.dtype) for old, new in zip(self[2:], results, strict=True) if new is not None]

    def writers(self, target: Target, p: Program, encoding: Encoding) -> tuple["Writer", "Writer"]:
        """Those of the keys and of the values."""
        exact, swizzled = Exact(target, p), encoding.swizzled_v_scales
        return (
            Writer(p, exact, encoding, self.k_cache, self.k_scale, self.k_scale_cache, swizzled=False),
            Writer(p, exact, encoding, self.v_cache, self.v_scale, self.v_scale_cache, swizzled),
        )


class Loaded(NamedTuple):
    """Heads in pieces of any columns, or for NVFP4 as the even and the odd ones, and a tile of scales for each."""

    pieces: Sequence[Array]
    scales: Sequence[Array | None]


@dataclasses.dataclass(frozen=True)
class Writer:
    """Fills one cache. A kernel must load everything before it encodes, since no load moves up past a division."""

    p: Program
    exact: Exact
    encoding: Encoding
    cache: Ref
    scale: Ref | None
    scale_cache: Ref | None
    swizzled: bool

    def load(self, heads: Ref) -> Loaded:
        """Load a `[heads, size]`."""
        rows = heads.shape[0]
        return self.with_scales(
            self.p.load_pairs(heads, rows) if self.encoding.is_nvfp4 else [self.p.load(heads)], rows
        )

    def with_scales(self, pieces: Sequence[Array], heads: int) -> Loaded:
        """Load the scales of heads that are at hand."""
        ref = self.scale
        return Loaded(pieces, [None if ref is None else self.p.load(ref, (heads, piece.shape[1])) for piece in pieces])

    def encode(self, loaded: Loaded) -> Encoded:
        """Floats stay as they are."""
        dtype, scales = self.encoding.dtype, loaded.scales
        if dtype in FLOATS:
            return Encoded([*loaded.pieces])
        pieces = [piece.astype(jnp.float32) for piece in loaded.pieces]
        if self.encoding.is_nvfp4:
            encoded = codes.nvfp4(self.p, self.exact, pieces, scales[0], self.encoding.four_over_six)
        elif self.scale_cache is not None:
            encoded = codes.by_token(self.exact, pieces, scales, dtype)
        else:
            encoded = Encoded([codes.fp8(self.exact, x, scale, dtype) for x, scale in zip(pieces, scales, strict=True)])
        return encoded._replace(codes=[as_stored(tile, self.cache.dtype) for tile in encoded.codes])

    def store(self, slot: Array, encoded: Encoded, place: Callable[..., None] | None = None) -> None:
        """Fill `slot`, if it is inside the cache. `place(row, *codes)` stores codes that are in several pieces."""
        p, layout = self.p, self.encoding.layout
        shape = CacheShape.of(self.cache, layout)

        def write(page: Array, row: Array) -> None:
            heads = in_layout(layout, page, row, slice(None))
            p.fill(self.cache.at[heads], lambda ref: (place or p.store)(ref, *encoded.codes))
            if (scales := encoded.scales) is None or self.scale_cache is None:
                return
            if self.encoding.is_nvfp4:
                self._store_group_scales(self.scale_cache, page, row, scales)
            else:
                p.fill(self.scale_cache.at[heads], lambda ref: p.store(ref, scales))

        at_slot(slot, shape.pages, shape.page_size, write)

    def _store_group_scales(self, ref: Ref, page: Array, row: Array, scales: Array) -> None:
        """`scales` has each group's in all `RUN` columns of its bytes."""
        p, layout = self.p, self.encoding.layout
        _, _, heads, groups = CacheShape.of(ref, layout)
        swizzled = self.swizzled and groups > 1
        if isinstance(p, GpuProgram):
            head, column = iota(scales.shape, 0), iota(scales.shape, 1)
            group = divide(column, RUN)
            line, place = swizzled_place(row, group, groups) if swizzled else (row, group)
            leads = (head < heads) & (group < groups) & (column & RUN - 1 == 0)
            access = Access(ref.ref, p.padded(scales.shape), (*in_layout(layout, page, line, head), place), leads, 1, 1)
            p.scatter(access, [as_stored(scales, ref.dtype)])
        elif swizzled:

            @pl.loop(0, groups)
            def _(group: Array) -> None:
                line, place = swizzled_place(row, group, groups)
                own = jnp.sum(jnp.where(iota(scales.shape, 1) == group * RUN, scales, 0), 1, keepdims=True)
                column = ref.at[*in_layout(layout, page, line, slice(None)), pl.ds(place, 1)]
                p.fill(column, lambda staged: p.store(staged, as_stored(own, ref.dtype)))
        else:
            each = as_stored(jnp.max(scales.reshape(heads, groups, RUN), 2), ref.dtype)
            p.fill(ref.at[in_layout(layout, page, row, slice(None))], lambda staged: p.store(staged, each))


def token_block(array: Buffer) -> Block:
    """Give each program one token's heads."""
    return Block(array, (None, *array.shape[1:]), lambda token, *_: (token, 0, 0))


def at_slot(slot: Array, pages: int, page_size: int, write: Callable[[Array, Array], None]) -> None:
    """Call `write(page, row)` if `slot` is inside the cache."""
    page, row = divide(slot, page_size), lax.rem(slot, page_size)
    pl.when((slot >= 0) & (page < pages))(lambda: write(page, row))
