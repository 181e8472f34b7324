"""Attention over a token's residuals. Bound by memory: a running softmax reads each source once."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import residuals as contracts
from .targets import dispatch
from .targets.base import Block, Buffer, Ref, Target, output_buffer, spread
from .targets.mosaic import MosaicProgram
from .targets.mosaic_sums import dots
from .targets.prefetching import prefetch_row

__all__ = ["attend_residuals"]

# On Hopper, a wider row has a program to itself, and leaves its registers room for only one source in flight.
_NARROW = 2048


def attend_residuals(
    residual: Array,
    saved: Array,
    norm_weight: Array,
    query: Array,
    *,
    count: int,
    delta: Array | None = None,
    save_at: int | None = None,
    eps: float = 1e-6,
    out_weight: Array | None = None,
    out_eps: float = 1e-6,
    out: Array | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """Mix float `residual` `[tokens, width]` with `count` of `saved`. `delta` and `save_at` overwrite those two."""
    results = contracts.attend_residuals(**locals())
    arrays = (residual, saved, norm_weight, query, delta, out_weight, out)
    return dispatch(
        _attend_residuals, results, *arrays, count=count, save_at=save_at, eps=float(eps), out_eps=float(out_eps)
    )


def _attend_residuals(
    target: Target,
    residual: Array,
    saved: Array,
    norm_weight: Array,
    query: Array,
    delta: Array | None,
    out_weight: Array | None,
    out: Array | None,
    *,
    count: int,
    save_at: int | None,
    eps: float,
    out_eps: float,
) -> list[Array | None]:
    tokens, capacity, width = saved.shape
    tile = (target.rows_per_program(tokens, width if target.is_gpu else (capacity + 1) * width), width)

    def attend_residuals_kernel(p: Any, *refs: Ref) -> None:
        norm_weight, query, out_weight, delta, residual, saved, out, summed, extended = refs
        residual, saved = residual if summed is None else summed, saved if extended is None else extended
        is_wide = isinstance(p, MosaicProgram) and width > _NARROW

        def load(ref: Ref) -> Array:
            return p.load(ref, tile).astype(jnp.float32)

        def entry(i: int) -> Ref:
            return saved.at[:, pl.ds(i * width, width)]

        def sums(*pairs: tuple[Array, Array]) -> list[Array]:
            return dots(p, pairs) if is_wide else [jnp.sum(a * b, 1) for a, b in pairs]

        def times(x: Array, factor: Array) -> Array:
            return x * (jnp.full_like(x, factor) if is_wide else spread(factor, x))

        def inverse_rms(squares: Array, eps: float) -> Array:
            return lax.rsqrt(squares * (1 / width) + eps)

        def score_of(source: Array, upcoming: int) -> Array:
            if is_wide and upcoming < count:
                prefetch_row(p, entry(upcoming), 0)
            squares, product = sums((source, source), (source, direction))
            return product * inverse_rms(squares, eps)

        latest, direction = p.load(residual), load(norm_weight) * load(query)
        sources = [p.load(entry(0))] if count else []
        if delta is not None:
            latest = (latest.astype(jnp.float32) + load(delta)).astype(residual.dtype)
            p.store(residual, latest)
        if save_at is not None:
            p.store(entry(save_at), latest)

        # While a source is weighed, the next is on its way to registers, and the one after that to L2.
        mix = latest.astype(jnp.float32)
        best = score_of(mix, 1)
        total: Any = 1.0
        for i in range(count):
            if i + 1 < count:
                sources.append(p.load(entry(i + 1)))
            source = (latest if i == save_at else sources[i]).astype(jnp.float32)
            score = score_of(source, i + 2)
            peak = jnp.maximum(best, score)
            kept, weight = jnp.exp(best - peak), jnp.exp(score - peak)
            mix, total, best = times(mix, kept) + times(source, weight), total * kept + weight, peak
        if count:
            mix = times(mix, 1 / total)
        if out_weight is not None:
            gain, [squares] = load(out_weight), sums((mix, mix))
            mix = times(mix, inverse_rms(squares, out_eps)) * gain
        p.store(out, mix)

    def rows(array: Buffer | None) -> Block | None:
        return None if array is None else Block(array, (tile[0], array.shape[1]), lambda i: (i, 0))

    weights = [
        None if w is None else Block(w[None], (1, width), lambda _: (0, 0)) for w in (norm_weight, query, out_weight)
    ]
    flat = saved.reshape(tokens, capacity * width)
    summed, extended = None if delta is None else residual, None if save_at is None else flat
    mix, summed, extended = target.launch(
        attend_residuals_kernel,
        grid=(pl.cdiv(tokens, tile[0]),),
        tile=tile,
        inputs=[
            *weights,
            rows(delta),
            rows(residual if summed is None else None),
            rows(flat if count and extended is None else None),
        ],
        outputs=[rows(output_buffer(out, residual.shape, residual.dtype)), rows(summed), rows(extended)],
    )
    return [mix, summed, None if extended is None else extended.reshape(saved.shape)]
