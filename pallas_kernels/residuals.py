"""Attention over a token's residuals. Bound by memory: a running softmax reads each source once."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import residuals as contracts
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, output_buffer
from .targets.prefetching import prefetch_row
from .targets.wide_rows import Shares

NEXT, OWN = 1, 0
__all__ = ["attend_residuals"]

# The sources that are scored together. A program that has its processor to itself takes more of them.
_TOGETHER, _TOGETHER_ALONE = 2, 4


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
    shares = Shares.of(target, width)
    tile = (target.rows_per_program(tokens, width if target.is_gpu else (capacity + 1) * width), shares.columns)
    together = _TOGETHER_ALONE if shares.count > 2 else _TOGETHER

    def attend_residuals_kernel(p: Program, *refs: Ref) -> None:
        norm_weight, query, out_weight, delta, residual, saved, out, summed, extended = refs
        residual, saved = residual if summed is None else summed, saved if extended is None else extended

        def load(ref: Ref) -> Array:
            return p.load(shares.own(ref), tile).astype(jnp.float32)

        def entry(i: int) -> Ref:
            return saved.at[:, pl.ds(i * width, width)]

        def inverse_rms(squares: Array, eps: float) -> Array:
            return lax.rsqrt(squares * (1 / width) + eps)

        latest, direction = p.load(shares.own(residual)), load(norm_weight) * load(query)
        # Two batches of sources are in flight. The residual is the first source.
        entries = [p.load(shares.own(entry(i))) for i in range(min(2 * together - 1, count))]
        if delta is not None:
            latest = (latest.astype(jnp.float32) + load(delta)).astype(residual.dtype)
            p.store(shares.own(residual), latest)
        if save_at is not None:
            p.store(shares.own(entry(save_at)), latest)
        if shares.count > 1 and NEXT:
            # Memory would idle while this program sums, so it calls for the rows of the next one on its processor.
            for ref in (residual, *([] if delta is None else [delta]), *map(entry, range(len(entries)))):
                prefetch_row(p, ref, target.processors)

        state: Any = None
        for first in range(-1, count, together):
            entries += [p.load(shares.own(entry(i))) for i in range(len(entries), min(first + 2 * together, count))]
            for i in range(len(entries), min(len(entries) + together, count) if OWN else 0):
                prefetch_row(p, entry(i), 0)
            batch = range(first, min(first + together, count))
            sources = [(latest if i in (-1, save_at) else entries[i]).astype(jnp.float32) for i in batch]
            sums = shares.dots(p, [(source, other) for source in sources for other in (source, direction)])
            scores = [dot * inverse_rms(squares, eps) for squares, dot in zip(sums[::2], sums[1::2], strict=True)]
            # What is mixed so far counts as one more source.
            terms = [*([state] if state else []), *zip(scores, sources, [1.0] * len(batch), strict=True)]
            peak = functools.reduce(jnp.maximum, (score for score, _, _ in terms))
            weighed = [(jnp.exp(score - peak), source, mass) for score, source, mass in terms]
            mix = functools.reduce(jnp.add, (source * shares.spread(weight, source) for weight, source, _ in weighed))
            state = peak, mix, functools.reduce(jnp.add, (weight * mass for weight, _, mass in weighed))
        mix *= shares.spread(1 / state[2], mix)
        if out_weight is not None:
            gain = load(out_weight)
            mix = mix * shares.spread(inverse_rms(*shares.dots(p, [(mix, mix)]), out_eps), mix) * gain
        p.store(shares.own(out), mix)

    def rows(array: Buffer | None) -> Block | None:
        return None if array is None else Block(array, (tile[0], array.shape[1]), lambda i: (i, 0))

    weights = [
        None if w is None else Block(w[None], (1, width), lambda _: (0, 0)) for w in (norm_weight, query, out_weight)
    ]
    flat = saved.reshape(tokens, capacity * width)
    summed, extended = None if delta is None else residual, None if save_at is None else flat
    mix, summed, extended = shares.on(target).launch(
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
