"""Attention over a token's residuals. Bound by memory: a running softmax reads each source once."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import residuals as contracts
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, output_buffer, spread
from .targets.mosaic_threads import prefetch_row

__all__ = ["attend_residuals"]

# The sources whose loads are in flight while another is weighed.
_AHEAD = 1
_CALLED = 2
NEXT = 0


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

    def attend_residuals_kernel(p: Program, *refs: Ref) -> None:
        norm_weight, query, out_weight, delta, residual, saved, out, summed, extended = refs
        residual, saved = residual if summed is None else summed, saved if extended is None else extended

        def load(ref: Ref) -> Array:
            return p.load(ref, tile).astype(jnp.float32)

        def entry(i: int) -> Ref:
            return saved.at[:, pl.ds(i * width, width)]

        def inverse_rms(x: Array, eps: float) -> Array:
            return lax.rsqrt(jnp.sum(x * x, 1) * (1 / width) + eps)

        latest, direction = p.load(residual), load(norm_weight) * load(query)
        sources = [p.load(entry(i)) for i in range(min(_AHEAD, count))]
        for i in range(_AHEAD, min(_AHEAD + _CALLED, count)):
            prefetch_row(p, entry(i))
        if delta is not None:
            latest = (latest.astype(jnp.float32) + load(delta)).astype(residual.dtype)
            p.store(residual, latest)
        if save_at is not None:
            p.store(entry(save_at), latest)

        mix = latest.astype(jnp.float32)
        best = jnp.sum(mix * direction, 1) * inverse_rms(mix, eps)
        total: Any = 1.0
        for i in range(count):
            if i + _AHEAD < count:
                sources.append(p.load(entry(i + _AHEAD)))
            if _CALLED and i + _AHEAD + _CALLED < count:
                prefetch_row(p, entry(i + _AHEAD + _CALLED))
            if NEXT and i == count - 2:
                for ref in (residual, delta, entry(0)):
                    prefetch_row(p, ref, NEXT)
            source = (latest if i == save_at else sources[i]).astype(jnp.float32)
            score = jnp.sum(source * direction, 1) * inverse_rms(source, eps)
            peak = jnp.maximum(best, score)
            kept, weight = jnp.exp(best - peak), jnp.exp(score - peak)
            mix = mix * spread(kept, mix) + source * spread(weight, mix)
            total, best = total * kept + weight, peak
        if count:
            mix *= spread(1 / total, mix)
        p.store(out, mix if out_weight is None else mix * spread(inverse_rms(mix, out_eps), mix) * load(out_weight))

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
