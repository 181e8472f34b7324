"""The latent cache's writes, each a list of tasks."""

import math
from typing import Any

from jax import Array

from ...interop.contracts import latent_cache as contracts
from ...interop.contracts.checks import Result, Results
from ...interop.contracts.latent_cache import Scaling, Split
from ...interop.records import record_named
from ..targets import dispatch
from ..targets.base import Buffer, Target, output_buffer
from ..targets.copying import copies_bits
from .bodies import Source, Storing, heads_task, zeros_task
from .records import Packing
from .tasks import run_tasks

__all__ = ["join_heads", "latent_rope_and_cache", "write_latent_cache"]

_OPTIONS = ("interleaved", "rotate_q", "q_eps", "update_k_rope", "scaling", "record", "batch_invariant")


def write_latent_cache(
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    *,
    scale: Array | None = None,
    record: str | None = None,
) -> Array:
    """Store float `[latent, k_rope]`, each `[tokens, size]`, or their codes, over the rows of `cache` at `slots`."""
    results = contracts.write_latent_cache(**locals())
    return dispatch(_write_latent_cache, results, latent, k_rope, cache, slots, scale, record=record)


def latent_rope_and_cache(
    q: Array,
    q_rope: Array | None,
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    positions: Array | None = None,
    table: Array | None = None,
    *,
    k: Array | None = None,
    v: Array | None = None,
    interleaved: bool = False,
    rotate_q: bool = True,
    q_eps: float | None = None,
    update_k_rope: bool = False,
    scale: Array | None = None,
    scaling: Scaling = "quotient",
    record: str | None = None,
    q_factor: Array | None = None,
    k_factor: Array | None = None,
    v_factor: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    out_k: Array | None = None,
    out_v: Array | None = None,
) -> tuple[Array, ...]:
    """Rotate and join float queries `[tokens, heads, size]` into `out`, and overwrite `cache` at `slots`."""
    arguments = dict(locals())
    results = contracts.latent_rope_and_cache(**arguments)
    options = {name: arguments.pop(name) for name in _OPTIONS} | {"q_eps": None if q_eps is None else float(q_eps)}
    return dispatch(_latent_rope_and_cache, results, arguments, described=results, **options)


def join_heads(
    x: Array,
    rope: Array,
    v: Array | None = None,
    *,
    rope_size: int | None = None,
    value_size: int = 0,
    fp8: bool = False,
    out: Array | None = None,
    out_v: Array | None = None,
) -> Array | tuple[Array, Array]:
    """Append `rope` to the heads of float `x` `[tokens, heads, size]`. Overwrites only `out` and `out_v`."""
    results = contracts.join_heads(**locals())
    return dispatch(_join_heads, results, x, rope, v, out, out_v, described=results, value_size=int(value_size))


@copies_bits
def _write_latent_cache(
    target: Target,
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    scale: Array | None,
    *,
    record: str | None,
) -> Array:
    storing = _storing(latent, k_rope, cache, slots, None, record)
    written = run_tasks(
        target,
        "write_latent_cache_kernel",
        [storing.task(target)],
        scalars={"slots": slots},
        inputs={"latent": _rows(latent), "k_rope": _rows(k_rope), "scale": _numbers(scale)},
        outputs={"cache": _pages(cache, storing)},
    )
    return written["cache"].reshape(cache.shape)


def _latent_rope_and_cache(
    target: Target,
    arrays: dict[str, Any],
    *,
    described: Results,
    interleaved: bool,
    rotate_q: bool,
    q_eps: float | None,
    update_k_rope: bool,
    scaling: str,
    record: str | None,
    batch_invariant: bool,
) -> list[Array]:
    q, q_rope, k, v = (arrays[name] for name in ("q", "q_rope", "k", "v"))
    latent, k_rope, cache, slots, table = (arrays[name] for name in ("latent", "k_rope", "cache", "slots", "table"))
    storing = _storing(latent, k_rope, cache, slots, table, record, interleaved, scaling, update_k_rope)
    row, rotates = storing.source, rotate_q and table is not None
    split = contracts.query_split(q, q_rope, row.split, rotates)
    query = Source("q", "q" if q_rope is None else "q_rope", split, rotates, interleaved)

    outputs = {"out": _buffer(arrays["out"], described[0]), "cache": _pages(cache, storing)}
    results = iter(described[2:])
    (tokens, heads, _), (_, all_heads, all_columns) = q.shape, outputs["out"].shape
    tasks = [
        storing.task(target),
        heads_task(target, query, "out", tokens, heads, factor="q_factor", eps=q_eps),
        zeros_task("out", tokens, range(heads, all_heads), range(all_columns)),
        zeros_task("out", tokens, range(heads), range(split.width, all_columns)),
    ]
    if k is not None:
        key = row._replace(plain="k", split=Split(k.shape[2], row.split.rope))
        tasks.append(heads_task(target, key, "out_k", tokens, k.shape[1], factor="k_factor"))
        outputs["out_k"] = _buffer(arrays["out_k"], next(results))
    if v is not None:
        value = Source("v", "v", Split(v.shape[2], 0))
        tasks.append(heads_task(target, value, "out_v", tokens, v.shape[1], factor="v_factor"))
        outputs["out_v"] = _buffer(arrays["out_v"], next(results))

    inputs = {"q": q, "q_rope": q_rope, "k": k, "v": v, "latent": _rows(latent), "table": _rows(table)}
    inputs |= {name: _numbers(arrays[name]) for name in ("scale", "q_factor", "k_factor", "v_factor")}
    (outputs if update_k_rope else inputs)["k_rope"] = _rows(k_rope)
    scalars = {"slots": slots, "positions": arrays["positions"]}
    written = run_tasks(
        target,
        "latent_rope_and_cache_kernel",
        tasks,
        scalars=scalars,
        inputs=inputs,
        outputs=outputs,
        batch_invariant=batch_invariant,
    )
    return [array.reshape(result.shape) for array, result in zip(written.values(), described, strict=True) if result]


@copies_bits
def _join_heads(
    target: Target,
    x: Array,
    rope: Array,
    v: Array | None,
    out: Array | None,
    out_v: Array | None,
    *,
    described: Results,
    value_size: int,
) -> list[Array]:
    tokens, heads, size = *x.shape[:2], x.shape[2] - value_size
    outputs = dict(zip(("out", "out_v"), map(_buffer, (out, out_v), described), strict=False))
    tasks = [heads_task(target, Source("x", "rope", Split(size, outputs["out"].shape[2] - size)), "out", tokens, heads)]
    if "out_v" in outputs:
        split = Split(outputs["out_v"].shape[2], 0)
        value = Source("x", "x", split, start=size) if v is None else Source("v", "v", split)
        tasks.append(heads_task(target, value, "out_v", tokens, heads))
    inputs = {"x": x, "rope": rope if rope.ndim == 3 else _rows(rope), "v": v}
    return [*run_tasks(target, "join_heads_kernel", tasks, scalars={}, inputs=inputs, outputs=outputs).values()]


def _storing(
    latent: Array,
    k_rope: Array | None,
    cache: Array,
    slots: Array,
    table: Array | None,
    record: str | None,
    interleaved: bool = False,
    scaling: str = "quotient",
    updates_rope: bool = False,
) -> Storing:
    layout, (*layers, pages, page_size, _) = record_named(record) if record else None, cache.shape
    split = contracts.row_split(latent, k_rope, cache, table, layout)
    source = Source("latent", "latent" if k_rope is None else "k_rope", split, table is not None, interleaved)
    sizes, packing = (math.prod(layers), slots.shape[-1], pages, page_size), layout and Packing(layout, page_size)
    return Storing(source, *sizes, cache.dtype.name, packing, scaling, updates_rope)


def _pages(cache: Array, storing: Storing) -> Array:
    """The pages of all layers, end to end."""
    pages = cache.reshape(storing.layers * storing.pages, *cache.shape[-2:])
    return storing.packing.operand(pages) if storing.packing else pages


def _rows(array: Array | None) -> Any:
    return None if array is None else array.reshape(math.prod(array.shape[:-1]), 1, array.shape[-1])


def _numbers(array: Array | None) -> Array | None:
    return None if array is None else array.reshape(array.size, 1, 1)


def _buffer(out: Array | None, result: Result | None) -> Buffer:
    assert result is not None
    return output_buffer(out, result.shape, result.dtype)
