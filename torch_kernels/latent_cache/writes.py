"""The latent cache's writes, each a list of work for `latent_write_kernel`."""

import dataclasses

import triton
from torch import Tensor

from ...interop.contracts import latent_cache as contracts
from ...interop.contracts.latent_cache import Scaling, Split
from ...interop.records import record_named
from ...interop.replay import replayed
from ..cache.codes import Encoding, as_operand
from ..runtime import allocate, device_of, expect_one_device, launch, strided, torch_op
from ..tiles import with_leading_axis
from .kernel import Heads, Operand, Plan, Rows, Storing, Tiling, latent_write_kernel
from .records import Packing, e4m3_on

__all__ = ["join_heads", "latent_rope_and_cache", "write_latent_cache"]

_WARPS = 4
# The elements of a program's wider tile: few while latency counts, and more once the card is full.
_SHORT_TILE, _LONG_TILE = 2048, 4096
_SHORT_TILES_PER_PROCESSOR = 4
_MOST_TOKENS = 32


@replayed
def write_latent_cache(
    latent: Tensor,
    k_rope: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    *,
    scale: Tensor | None = None,
    record: str | None = None,
) -> Tensor:
    """Store float `[latent, k_rope]`, each `[tokens, size]`, or their codes, over the rows of `cache` at `slots`."""
    contracts.write_latent_cache(latent, k_rope, cache, slots, scale=scale, record=record)
    _write_latent_cache(latent, k_rope, cache, slots, scale, record)
    return cache


@replayed
def latent_rope_and_cache(
    q: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    k_rope: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor | None = None,
    table: Tensor | None = None,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    interleaved: bool = False,
    rotate_q: bool = True,
    q_eps: float | None = None,
    update_k_rope: bool = False,
    scale: Tensor | None = None,
    scaling: Scaling = "quotient",
    record: str | None = None,
    q_factor: Tensor | None = None,
    k_factor: Tensor | None = None,
    v_factor: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_k: Tensor | None = None,
    out_v: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Rotate and join float queries `[tokens, heads, size]` into `out`, and overwrite `cache` at `slots`."""
    queries, _, *others = contracts.latent_rope_and_cache(
        q, q_rope, latent, k_rope, cache, slots, positions, table, k=k, v=v, interleaved=interleaved, rotate_q=rotate_q,
        q_eps=q_eps, update_k_rope=update_k_rope, scale=scale, scaling=scaling, record=record, q_factor=q_factor,
        k_factor=k_factor, v_factor=v_factor, out=out, out_k=out_k, out_v=out_v,
    )  # fmt: skip
    out = allocate(queries, out, q)
    out_k = None if k is None else allocate(others[0], out_k, q)
    out_v = None if v is None else allocate(others[0 if k is None else 1], out_v, q)
    read_rope, updated_rope = (None, k_rope) if update_k_rope else (k_rope, None)
    _latent_rope_and_cache(
        q, q_rope, latent, read_rope, updated_rope, cache, slots, positions, table, k, v, scale, q_factor, k_factor,
        v_factor, out, out_k, out_v, interleaved, rotate_q, q_eps, scaling, record, bool(batch_invariant),
    )  # fmt: skip
    return out, cache, *[each for each in (out_k, out_v, updated_rope) if each is not None]


@replayed
def join_heads(
    x: Tensor,
    rope: Tensor,
    v: Tensor | None = None,
    *,
    rope_size: int | None = None,
    value_size: int = 0,
    fp8: bool = False,
    out: Tensor | None = None,
    out_v: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `rope` to the heads of float `x` `[tokens, heads, size]`. Overwrites only `out` and `out_v`."""
    joined, *values = contracts.join_heads(
        x, rope, v, rope_size=rope_size, value_size=value_size, fp8=fp8, out=out, out_v=out_v
    )
    out, out_v = allocate(joined, out, x), allocate(values[0], out_v, x) if values else None
    _join_heads(x, rope, v, out, out_v, value_size)
    return out if out_v is None else (out, out_v)


@torch_op("cache")
def _write_latent_cache(
    latent: Tensor, k_rope: Tensor | None, cache: Tensor, slots: Tensor, scale: Tensor | None, record: str | None
) -> None:
    expect_one_device(locals())
    work = _Work(latent, latent.shape[-2], latent.numel())
    work.add_rows(latent, k_rope, cache, slots, scale, record)
    work.launch()


@torch_op("updated_rope", "cache", "out", "out_k", "out_v")
def _latent_rope_and_cache(
    q: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    k_rope: Tensor | None,
    updated_rope: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor | None,
    table: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    scale: Tensor | None,
    q_factor: Tensor | None,
    k_factor: Tensor | None,
    v_factor: Tensor | None,
    out: Tensor,
    out_k: Tensor | None,
    out_v: Tensor | None,
    interleaved: bool,
    rotate_q: bool,
    q_eps: float | None,
    scaling: str,
    record: str | None,
    batch_invariant: bool,
) -> None:
    expect_one_device(locals())
    k_rope = k_rope if updated_rope is None else updated_rope
    elements = sum(each.numel() for each in (latent, out, out_k, out_v) if each is not None)
    # The tile decides the order of a norm's sum, so a batch-invariant call always has that of a small one.
    work = _Work(latent, len(latent), 0 if batch_invariant else elements, positions, table, interleaved)
    row = contracts.row_split(latent, k_rope, cache, table, record_named(record) if record else None)
    query = contracts.query_split(q, q_rope, row, rotate_q and table is not None)
    work.add_rows(latent, k_rope, cache, slots, scale, record, scaling, updated_rope is not None)
    live, more_heads = out[:, : q.shape[1]], out[:, q.shape[1] :]
    work.add_heads(q, q if q_rope is None else q_rope, live, query, q_factor, q_eps, rotate_q)
    if k is not None and k_rope is not None and out_k is not None:
        work.add_heads(k, _shared(k_rope, k), out_k, Split(k.shape[2], row.rope), k_factor)
    if v is not None and out_v is not None:
        work.add_heads(v, None, out_v, Split(v.shape[2], 0), v_factor)
    for padding in (more_heads, live[..., query.width :]):
        work.add_heads(None, None, padding, Split(padding.shape[2], 0))
    work.launch()


@torch_op("out", "out_v")
def _join_heads(x: Tensor, rope: Tensor, v: Tensor | None, out: Tensor, out_v: Tensor | None, value_size: int) -> None:
    expect_one_device(locals())
    work, size = _Work(x, len(x), out.numel()), x.shape[2] - value_size
    work.add_heads(x, rope if rope.ndim == 3 else _shared(rope, x), out, Split(size, out.shape[2] - size))
    if out_v is not None:
        work.add_heads(x[..., size:] if v is None else v, None, out_v, Split(out_v.shape[2], 0))
    work.launch()


def _shared(rope: Tensor, heads: Tensor) -> Tensor:
    return rope[:, None].expand(-1, heads.shape[1], -1)


@dataclasses.dataclass
class _Work:
    """A launch in the making, which writes about `elements` for `tokens`, on the device of `like`."""

    like: Tensor
    tokens: int
    elements: int
    positions: Tensor | None = None
    table: Tensor | None = None
    interleaved: bool = False
    _heads: list[Heads] = dataclasses.field(default_factory=list)
    _tilings: list[Tiling] = dataclasses.field(default_factory=list)
    _rows: Rows | None = None
    _storing: Storing | None = None

    def add_heads(
        self,
        plain: Tensor | None,
        rope: Tensor | None,
        out: Tensor,
        split: Split,
        factor: Tensor | None = None,
        eps: float | None = None,
        rotates: bool = True,
    ) -> None:
        """Fill `out`, `[tokens, heads, size]`."""
        if (count := out.shape[1]) and split.width:
            sources = _operand(plain if split.plain else None), _operand(_last(rope, split.rope))
            self._heads.append(Heads(*sources, _operand(out), _operand(factor)))
            self._tilings.append(dataclasses.replace(self._tiling(split, rotates, count), eps=eps))

    def add_rows(
        self,
        latent: Tensor,
        k_rope: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scale: Tensor | None,
        record: str | None,
        scaling: str = "quotient",
        updates_rope: bool = False,
    ) -> None:
        """Write the cache's rows."""
        layout = record_named(record) if record else None
        split = contracts.row_split(latent, k_rope, cache, self.table, layout)
        rope = _last(latent if k_rope is None else k_rope, split.rope)
        if layout and layout.tail:
            split = Split(layout.coded, layout.tail.count)
        tiling, packing = self._tiling(split), layout and Packing.of(layout, cache)
        self._storing = Storing(tiling, cache.shape[-2], Encoding.of(cache), packing, scaling, updates_rope)
        layered = (latent, rope, cache, slots)
        arrays = [_operand(a if a is None or latent.ndim == 3 else with_leading_axis(a)) for a in layered]
        self._rows = Rows._make([*arrays, _operand(None if scale is None else scale.reshape(-1))])

    def launch(self) -> None:
        """Do all that was added."""
        rows, plan = self._rows, Plan(self._storing, tuple(self._tilings), e4m3_on(self.like))
        layers, stored = rows.slots.base.shape if rows else (1, 0)
        row_programs = triton.cdiv(stored, plan.storing.tiling.rows) if plan.storing else 0
        if programs := row_programs + self.tokens * plan.parts:
            launch(
                latent_write_kernel,
                (programs, layers),
                warps=_WARPS,
                positions=strided(self.positions),
                table=strided(self.table),
                rows=rows,
                heads=tuple(self._heads),
                row_programs=row_programs,
                stored=stored,
                pages=rows.cache.base.shape[1] if rows else 0,
                max_positions=0 if self.table is None else len(self.table),
                PLAN=plan,
            )

    def _tiling(self, split: Split, rotates: bool = True, heads: int = 0) -> Tiling:
        is_short = self.elements <= _SHORT_TILE * _SHORT_TILES_PER_PROCESSOR * device_of(self.like).processors
        rows = max((_SHORT_TILE if is_short else _LONG_TILE) // triton.next_power_of_2(max(split)), 1)
        rows = min(rows, triton.next_power_of_2(heads or _MOST_TOKENS))
        return Tiling(*split, rows, heads, rotates and self.table is not None and split.rope > 0, self.interleaved)


def _last(tensor: Tensor | None, columns: int) -> Tensor | None:
    return tensor[..., -columns:] if tensor is not None and columns else None


def _operand(tensor: Tensor | None) -> Operand:
    return () if tensor is None else strided(as_operand(tensor))
