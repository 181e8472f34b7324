"""The fused insert beside an indexer: a task for each kind of head."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..interop.contracts import indexed_rope as contracts
from ..interop.contracts.cache import NVFP4_GROUP, SWIZZLE_ROWS
from ..interop.formats import FP8
from .cache.codes import fp8, without_nan
from .latent_cache.tasks import Numbering, Refs, Task, each_tile, run_tasks, store
from .quantization.codes import minifloat
from .targets import dispatch
from .targets.base import Target, spread
from .targets.exact import Exact
from .targets.located import Located, Locator, Piece, Shape, Slot, Span, quotient_and_rest
from .targets.runs import RUN, reduce_runs

__all__ = ["indexed_rope_and_cache"]

_BUFFERS = ("qkv", "out_q", "out_q_fp8", "out_index_q", "kv_cache", "index_cache")
_INDICES = ("positions", "slots", "index_slots")
_OPTIONS = {"q_heads": int, "kv_heads": int, "eps": float, "zero_centered": bool, "q_scale": float, "round_keys": bool}


def indexed_rope_and_cache(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    kv_heads: int,
    index_q_weight: Array | None = None,
    index_k_weight: Array | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    slots: Array | None = None,
    index_slots: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_scale: float = 1.0,
    round_keys: bool = False,
    out_q: Array | None = None,
    out_q_fp8: Array | None = None,
    out_index_q: Array | None = None,
    kv_cache: Array | None = None,
    index_cache: Array | None = None,
) -> Array | tuple[Array, ...]:
    """Norm and rotate float `qkv` `[tokens, heads, head_size]` in place, overwriting the buffers that are given."""
    arguments = dict(locals())
    results = contracts.indexed_rope_and_cache(**arguments)
    options = {name: kind(arguments.pop(name)) for name, kind in _OPTIONS.items()}
    return dispatch(_indexed_rope_and_cache, results, arguments, **options)


def _indexed_rope_and_cache(
    target: Target,
    arrays: dict[str, Any],
    *,
    q_heads: int,
    kv_heads: int,
    eps: float,
    zero_centered: bool,
    q_scale: float,
    round_keys: bool,
) -> list[Array]:
    (tokens, heads, size), kv_cache, index_cache = arrays["qkv"].shape, arrays["kv_cache"], arrays["index_cache"]
    sections = contracts.Sections.of(heads, q_heads, kv_heads, arrays["index_q_weight"] is not None)
    is_nvfp4, pairs = arrays["k_scale"] is not None, arrays["table"].shape[1] // 2

    def queries(h: _Heads) -> None:
        turned, refs = h.turned("q_weight"), h.refs
        if refs["out_q"] is not None:
            h.store("out_q", h.numbering.own, turned)
        if refs["out_q_fp8"] is not None:
            factor = float(1 / np.float32(q_scale))
            h.store("out_q_fp8", h.numbering.own, each_tile(lambda x: x * factor, h.rounded(turned)))
        elif refs["out_q"] is None:
            h.store("qkv", h.in_projection, turned)

    def keys(h: _Heads) -> None:
        turned = h.turned("k_weight", ways=2 if is_nvfp4 else 1)
        if kv_cache is not None:
            cache(h, h.rounded(turned) if round_keys or is_nvfp4 else turned, side=0)
        h.store("qkv", h.in_projection, turned)

    def values(h: _Heads) -> None:
        ways = 2 if is_nvfp4 else 1
        cache(h, [h.rows.load(h.refs["qkv"], h.in_projection, Span(0, size // ways, ways))], side=1)

    def cache(h: _Heads, pieces: Sequence[Piece], side: int) -> None:
        pages, slabs, page_size, _ = kv_cache.shape
        locate = h.at_slots("slots", pages, page_size, slabs, side if is_nvfp4 else 0)
        if is_nvfp4:
            return h.store_nvfp4(locate, pieces, page_size, side)
        moved = [Piece(span._replace(start=side * size + span.start), tiles) for span, tiles in pieces]
        return h.store("kv_cache", locate, moved, kv_cache.dtype.name)

    def index_queries(h: _Heads) -> None:
        place = ("qkv", h.in_projection) if h.refs["out_index_q"] is None else ("out_index_q", h.numbering.own)
        h.store(*place, h.rounded(h.turned("index_q_weight")))

    def index_key(h: _Heads) -> None:
        turned = h.turned("index_k_weight")
        if index_cache is not None:
            h.store("index_cache", h.at_slots("index_slots", *index_cache.shape[:2]), turned)
        h.store("qkv", h.in_projection, turned)

    def task(body: Callable[[_Heads], None], section: range) -> Task:
        def run(rows: Located, refs: Refs) -> None:
            numbering = Numbering(rows, tokens, len(section))
            body(_Heads(numbering, Exact(target, rows.p), refs, section.start, size, pairs, eps, zero_centered))

        return Task(run, tokens, len(section), size, adjacent=body not in (keys, values), narrowest=pairs)

    if kv_cache is None:
        sections = sections._replace(v=range(0))
    outputs = {name: arrays[name] for name in _BUFFERS}
    if kv_cache is not None:
        # Each head's part of a page counts as a page.
        slab = (math.prod(kv_cache.shape[2:]),) if is_nvfp4 else kv_cache.shape[2:]
        outputs["kv_cache"] = kv_cache.reshape(-1, *slab)
    inputs = {name: array for name, array in arrays.items() if name not in (*_BUFFERS, *_INDICES)}
    written = run_tasks(
        target,
        "indexed_rope_and_cache_kernel",
        [*map(task, (queries, keys, values, index_queries, index_key), sections)],
        scalars={name: arrays[name] for name in _INDICES},
        inputs={name: None if a is None else a.reshape(-1, 1, *a.shape[-1:] or (1,)) for name, a in inputs.items()},
        outputs=outputs,
    )
    return [array.reshape(arrays[name].shape) for name, array in written.items()]


@dataclasses.dataclass(frozen=True)
class _Heads:
    """A program's heads of one kind, which begins at head `first` of the projection."""

    numbering: Numbering
    exact: Exact
    refs: Refs
    first: int
    size: int
    pairs: int
    eps: float
    zero_centered: bool

    @property
    def rows(self) -> Located:
        return self.numbering.rows

    def in_projection(self, shape: Shape) -> Slot:
        token, head, valid = self.numbering.own(shape)
        return Slot(token, self.first + head, valid)

    def at_slots(self, name: str, pages: int, page_size: int, slabs: int = 1, side: int = 0) -> Locator:
        """In a cache whose pages each count as `slabs`, which the heads share equally."""

        @functools.cache
        def locate(shape: Shape) -> Slot:
            token, head, valid = self.numbering.own(shape)
            slot = self.rows.look_up(self.refs[name], jnp.int32(token), valid)
            page, row = quotient_and_rest(slot, page_size)
            return Slot(page * slabs + head * (slabs // self.numbering.heads) + side, row, (slot >= 0) & (page < pages))

        return locate

    def turned(self, weight: str, ways: int = 1) -> list[Piece]:
        """The heads, normed and rotated."""
        pairs, rest = self.pairs // ways, (self.size - 2 * self.pairs) // ways
        spans = [Span(0, pairs, ways), Span(self.pairs, pairs, ways), Span(2 * self.pairs, rest, ways)][
            : 2 + (rest > 0)
        ]

        def load(name: str, locate: Locator, spans: Sequence[Span]) -> list[Array]:
            pieces = [self.rows.load(self.refs[name], locate, span) for span in spans]
            return [tile.astype(jnp.float32) for piece in pieces for tile in piece.tiles]

        angles = self.numbering.in_table(self.refs, pairs)
        x, gains = load("qkv", self.in_projection, spans), load(weight, self.numbering.first_row, spans)
        table = load("table", angles, spans[:2])
        scale = lax.rsqrt(sum(jnp.sum(tile * tile, 1) for tile in x) * (1 / self.size) + self.eps)
        x = [
            tile * spread(scale, tile) * (gain + float(self.zero_centered)) for tile, gain in zip(x, gains, strict=True)
        ]
        for a, b in enumerate(range(ways, 2 * ways)):
            x[a], x[b] = x[a] * table[a] - x[b] * table[b], x[b] * table[a] + x[a] * table[b]
        return [Piece(span, x[i * ways : (i + 1) * ways]) for i, span in enumerate(spans)]

    def rounded(self, pieces: Sequence[Piece]) -> list[Piece]:
        return each_tile(lambda x: self.exact.rounded(x, self.refs["qkv"].dtype), pieces)

    def store(self, name: str, locate: Locator, pieces: Sequence[Piece], codes: str = FP8) -> None:
        """Round heads into a ref, or encode them as `codes` if it holds bytes."""
        if self.refs[name].dtype.itemsize == 1:
            pieces = each_tile(lambda x: fp8(self.exact, x.astype(jnp.float32), None, codes), pieces)
        store(self.rows, self.refs[name], locate, pieces)

    def store_nvfp4(self, locate: Locator, pieces: Sequence[Piece], page_size: int, side: int) -> None:
        """Encode keys, on side 0, or values. They come as their even and their odd columns."""
        row_bytes, groups, codes, scales = self.size // 2, self.size // NVFP4_GROUP, [], []
        gap = SWIZZLE_ROWS if side else 1
        for (start, size, *_), tiles in pieces:
            scale = self.numbering.number(self.refs["v_scale" if side else "k_scale"], size)
            packed, group_scales = _nvfp4(self.rows, self.exact, tiles, scale)
            codes.append(Piece(Span(start // 2, size, pitch=row_bytes), [packed]))
            first = page_size * row_bytes + gap * start // NVFP4_GROUP
            scales.append(Piece(Span(first, size, step=RUN, place=lambda group: gap * group, pitch=1), [group_scales]))

        def locate_scales(shape: Shape) -> Slot:
            slab, row, valid = locate(shape)
            return Slot(slab, (row & -gap) * groups + (row & gap - 1) if side else row * groups, valid)

        store(self.rows, self.refs["kv_cache"], locate, codes)
        store(self.rows, self.refs["kv_cache"], locate_scales, scales)


def _nvfp4(rows: Located, exact: Exact, halves: Sequence[Array], scale: Array) -> tuple[Array, Array]:
    """The bytes of codes, and the scale of each."""
    even, odd = (without_nan(x.astype(jnp.float32)) for x in halves)
    amax = reduce_runs(rows.p, exact, "max", jnp.maximum(jnp.abs(even), jnp.abs(odd)))
    amax = jnp.maximum(amax, contracts.LEAST_AMAX)
    # A row that is not stored has a scale of 0.
    inverse = exact.inverse(jnp.maximum(scale, 2.0**-126))
    wanted = exact.held(inverse * exact.divided(amax, 6.0))
    scales, step = minifloat(jnp.minimum(jnp.maximum(wanted, contracts.LEAST_SCALE), 448.0), 3, -6)
    step = exact.held(step)

    def code(x: Array) -> Array:
        magnitude = jnp.minimum(jnp.abs(x) * inverse, 6 * 448.0)
        code, _ = minifloat(jnp.minimum(exact.quotient(magnitude, step, exact.inverse(step)), 6.0), 1, 0)
        return jnp.where((x < 0) & (code > 0), code | 8, code)

    return code(even) | code(odd) << 4, scales
