"""Writing the indexer's keys to their cache, and gathering them from it. Bound by memory, or by the trips to it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import index_keys as contracts
from ...interop.contracts.index_keys import ScaleFormat
from ...interop.formats import FP8
from ...interop.plans import index as index_plan
from ...interop.plans.index import KeyPages
from ..cache.codes import as_stored, fp8
from ..cache.slots import at_slot
from ..quantization.codes import LARGEST, bits_of
from ..targets import dispatch
from ..targets.base import Block, Listed, Program, Ref, Target, divide, iota, next_power_of_2, spread
from ..targets.exact import Exact
from ..targets.gpu import Access, GpuProgram
from .pages import PagedKeys, as_pages, run_of

__all__ = ["gather_index_keys", "write_index_keys"]

# What a GPU's program writes and gathers at a time.
_WRITTEN_ELEMENTS, _GATHERED_ROWS = 1024, 64


def write_index_keys(
    k: Array,
    cache: Array,
    slots: Array,
    *,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-6,
    positions: Array | None = None,
    table: Array | None = None,
    scale_format: ScaleFormat = "power_of_two",
) -> Array:
    """Overwrite `slots` of a float or uint8 `cache` with float `k` `[tokens, size]`, perhaps normed and rotated."""
    results = contracts.write_index_keys(**locals())
    arrays = (k, cache, slots, weight, bias, positions, table)
    return dispatch(_write_index_keys, results, *arrays, eps=float(eps), scale_format=scale_format)


def gather_index_keys(
    cache: Array, block_table: Array, key_starts: Array, k: Array, k_scale: Array
) -> tuple[Array, Array]:
    """Overwrite each sequence's rows of fp8 `k` `[rows, size]` and float32 `k_scale` `[rows, groups]` from `cache`."""
    results = contracts.gather_index_keys(**locals())
    return dispatch(_gather_index_keys, results, cache, block_table, key_starts, k, k_scale)


class _Tokens(NamedTuple):
    """The keys that a program writes, a row of the tile for each. Off a GPU there is one."""

    p: Program
    shape: tuple[int, int]
    tokens: int
    size: int

    @property
    def token(self) -> Any:
        """Rows past the last token repeat it, and store the same bytes again."""
        if not isinstance(self.p, GpuProgram) or self.tokens == 1:
            return self.p.ids[0]
        return jnp.minimum(self.p.ids[0] * self.shape[0] + iota(self.shape, 0), self.tokens - 1)

    def entries(self, vector: Ref) -> Array:
        """Each token's entry of a scalar ref."""
        if not isinstance(self.p, GpuProgram):
            return vector[self.token]
        return self.p.gather(Access(vector, self.shape, (self.token,), None, run=1, ways=1))[0]

    def read(self, ref: Ref, row: Any) -> Array:
        """Whole rows, padded with 0."""
        if not isinstance(self.p, GpuProgram):
            return self.p.fetch(ref.at[pl.ds(row, 1)], self.shape)
        column = iota(self.shape, 1)
        return self.p.gather(Access(ref.ref, self.shape, (row, column), self.inside(), run_of(ref), 1))[0]

    def read_halves(self, ref: Ref, row: Any, first: int, second: int, pairs: int) -> Array:
        """`pairs` columns from `first`, as many from `second`, and then anything, as float32."""
        if not isinstance(self.p, GpuProgram):
            whole = self.p.fetch(ref.at[pl.ds(row, 1)], (1, ref.shape[1])).astype(jnp.float32)
            pieces = [whole[:, first : first + pairs], whole[:, second : second + pairs]]
            rest = [jnp.zeros((1, self.size - 2 * pairs))] if 2 * pairs < self.size else []
            return jnp.concatenate(pieces + rest, 1)
        column, run = iota(self.shape, 1), math.gcd(pairs, run_of(ref))
        column = jnp.where(column < pairs, column + first, jnp.where(column < 2 * pairs, column - pairs + second, 0))
        return self.p.gather(Access(ref.ref, self.shape, (row, column), None, run, 1))[0].astype(jnp.float32)

    def inside(self) -> Array | None:
        """Which columns are not padding, unless all are."""
        return iota(self.shape, 1) < self.size if self.size < self.shape[1] else None


def _write_index_keys(
    target: Target,
    k: Array,
    cache: Array,
    slots: Array,
    weight: Array | None,
    bias: Array | None,
    positions: Array | None,
    table: Array | None,
    *,
    eps: float,
    scale_format: ScaleFormat,
) -> Array:
    (tokens, size), layout = k.shape, KeyPages.of(cache, k.shape[1])
    shape = (_WRITTEN_ELEMENTS // next_power_of_2(size), next_power_of_2(size)) if target.is_gpu else (1, size)

    def write_index_keys_kernel(p: Program, slots: Ref, positions: Ref, k: Ref, *refs: Ref) -> None:
        weight, bias, table, cache = refs
        own, exact = _Tokens(p, shape, tokens, size), Exact(target, p)
        slot, keys, scales = own.entries(slots), own.read(k, own.token), None
        if weight is not None or table is not None:
            keys = exact.rounded(_transformed(own, keys, k, weight, bias, positions, table, eps), k.dtype)
        if layout.groups:
            values = keys.astype(jnp.float32)
            bits = _scale_bits(exact, values, layout, scale_format)
            keys = as_stored(fp8(exact, values, lax.bitcast_convert_type(bits, jnp.float32), FP8), jnp.uint8)
            # The first four columns of each group hold the bytes of its scale.
            scales = bits >> (23 if scale_format == "exponent" else 8 * (iota(shape, 1) & 3)) & 0xFF
        (_scatter_keys if target.is_gpu else _fill_key)(own, cache, layout, slot, keys, scales)

    [written] = target.launch(
        write_index_keys_kernel,
        grid=(pl.cdiv(tokens, shape[0]),),
        tile=shape,
        scalars=[slots, positions],
        inputs=[None if a is None else Block(jnp.atleast_2d(a)) for a in (k, weight, bias, table)],
        outputs=[as_pages(cache)],
    )
    return written.reshape(cache.shape)


def _transformed(
    own: _Tokens, keys: Array, k: Ref, weight: Ref, bias: Ref, positions: Ref, table: Ref, eps: float
) -> Array:
    """Keys after their norm and rotation. A column cannot move between threads, so each reads its partner itself."""
    keys = keys.astype(jnp.float32)
    if weight is not None:
        mean = spread(jnp.sum(keys, 1), keys) * (1 / own.size)
        centered = keys - mean if (inside := own.inside()) is None else jnp.where(inside, keys - mean, 0.0)
        gain = spread(lax.rsqrt(jnp.sum(centered * centered, 1) * (1 / own.size) + eps), keys)

    def normed(values: Array, read: Callable[[Ref], Array]) -> Array:
        values = values if weight is None else (values - mean) * gain * read(weight)
        return values if bias is None else values + read(bias)

    keys = normed(keys, lambda ref: own.read(ref, 0).astype(jnp.float32))
    if table is None:
        return keys
    (rows, width), column = table.shape, iota(own.shape, 1)
    pairs, position = width // 2, jnp.clip(own.entries(positions), 0, rows - 1) if rows > 1 else 0
    cos, sin = (own.read_halves(table, position, first, first, pairs) for first in (0, pairs))
    partners = own.read_halves(k, own.token, pairs, 0, pairs)
    partners = normed(partners, lambda ref: own.read_halves(ref, 0, pairs, 0, pairs))
    return jnp.where(column < width, keys * cos + jnp.where(column < pairs, -partners, partners) * sin, keys)


def _scale_bits(exact: Exact, values: Array, layout: KeyPages, scale_format: ScaleFormat) -> Array:
    """The scale of each value's group."""
    magnitudes, column = jnp.where(values == values, jnp.abs(values), 0.0), iota(values.shape, 1)
    amax = magnitudes
    for first in range(0, layout.size, layout.group):
        own = (column >= first) & (column < first + layout.group)
        largest = spread(jnp.max(jnp.where(own, magnitudes, 0.0), 1), values)
        amax = jnp.where(own, largest, amax) if first else largest
    bits = bits_of(exact.divided(jnp.minimum(jnp.maximum(amax, layout.record.min_amax), LARGEST), layout.record.top))
    return bits if scale_format == "unrounded" else (bits + 0x7FFFFF) & 0x7F800000


def _scatter_keys(own: _Tokens, cache: Ref, layout: KeyPages, slot: Array, keys: Array, scales: Array | None) -> None:
    assert isinstance(own.p, GpuProgram)
    page, row, column = divide(slot, layout.page_size), lax.rem(slot, layout.page_size), iota(own.shape, 1)
    kept = (slot >= 0) & (page < cache.shape[0]) & (column < layout.size)
    access = Access(cache.ref, own.shape, (page, row * layout.size + column), kept, run_of(cache), 1)
    own.p.scatter(access, [keys if layout.groups else keys.astype(cache.dtype)])
    if scales is not None:
        group, byte = divide(column, layout.group), lax.rem(column, layout.group)
        place = layout.first_scale + 4 * (row * layout.groups + group) + byte
        own.p.scatter(access._replace(indices=(page, place), mask=kept & (byte < 4), run=4), [scales.astype(jnp.uint8)])


def _fill_key(own: _Tokens, cache: Ref, layout: KeyPages, slot: Array, key: Array, scales: Array | None) -> None:
    def write(page: Array, row: Array) -> None:
        def fill(start: Array, tile: Array) -> None:
            own.p.fill(cache.at[pl.ds(page, 1), pl.ds(start, tile.shape[1])], lambda ref: own.p.store(ref, tile))

        fill(row * layout.size, key)
        if scales is not None:
            words = [scales[:, first : first + 4] for first in range(0, layout.size, layout.group)]
            fill(layout.first_scale + 4 * layout.groups * row, jnp.concatenate(words, 1))

    at_slot(slot, cache.shape[0], layout.page_size, write)


def _gather_index_keys(
    target: Target, cache: Array, block_table: Array, key_starts: Array, k: Array, k_scale: Array
) -> list[Array]:
    (rows, size), (sequences, max_pages), layout = k.shape, block_table.shape, KeyPages.of(cache, k.shape[1])
    block, reach = _GATHERED_ROWS if target.is_gpu else layout.page_size, min(max_pages * layout.page_size, rows)
    shares = index_plan.shares(sequences, pl.cdiv(reach, block), 2 * target.processors if target.is_gpu else 0)

    def gather_index_keys_kernel(p: Program, table: Ref, key_starts: Ref, cache: Ref, k: Ref, k_scale: Ref) -> None:
        sequence, share = p.ids
        start = jnp.maximum(key_starts[sequence], 0)
        length = jnp.minimum(jnp.clip(key_starts[sequence + 1], 0, rows) - start, reach)
        keys = PagedKeys(cache, layout, table, sequence * max_pages, length)
        shape = p.padded((block, size)) if isinstance(p, GpuProgram) else (block, size)

        @pl.loop(0, divide(length - share * block + (shares * block - 1), shares * block))
        def _(step: Array) -> None:
            first = (step * shares + share) * block
            codes, places = keys.values(p, first, shape), Listed(None, start + first, block, start + length)
            for group in range(layout.groups):
                scales = keys.scales(p, first, shape, group)
                assert scales is not None
                p.store_listed(k_scale.at[:, pl.ds(group, 1)], places, scales)
            p.store_listed(k, places, codes)

    codes, scales = target.launch(
        gather_index_keys_kernel,
        grid=(sequences, shares),
        tile=(block, size),
        scalars=[block_table.reshape(-1), key_starts],
        inputs=[as_pages(cache)],
        outputs=[Block(k.view(jnp.uint8)), Block(k_scale)],
    )
    return [codes.view(k.dtype), scales]
