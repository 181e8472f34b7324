"""Joins the parts of split keys. They are wide, and a schedule leaves most unused, so it loops over those in use."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.plans.latent import plan_merge
from ..attention.softmax import NO_SCORE, Softmax
from ..targets.base import Block, Buffer, Listed, Program, Ref, Scalar, Target, divide
from ..targets.gpu import GpuProgram


def merge_parts(
    target: Target,
    parts: Array,
    part_lse: Array,
    schedule: Array | None,
    query_starts: Array | None,
    sinks: Array | None,
    empty_lse: float,
    out: Buffer,
    lse: Buffer | None,
) -> list[Array]:
    """Average `parts` `[tokens, heads, splits, value_size]` into `out`, but for the padding of any `query_starts`.

    A token that a `schedule` does not split has its result already.
    """
    tokens, heads, splits, value_size = parts.shape
    tile_heads, at_once = plan_merge(tokens, heads, splits, most_at_once=8) if target.is_gpu else (heads, 1)
    tile = (tile_heads, value_size)

    def latent_merge_kernel(p: Program, schedule: Ref, *refs: Ref) -> None:
        used = splits if schedule is None else schedule[p.ids[0]]
        pl.when(used > 1)(lambda: merge(p, used, *refs))

    def merge(
        p: Program, used: Scalar, query_starts: Ref, parts: Ref, part_lse: Ref, sinks: Ref, out: Ref, lse: Ref
    ) -> None:
        token, first_head = p.ids[0], p.ids[1] * tile_heads

        def part(split: Array) -> tuple[Array, Array]:
            """Every element has its head's log-sum-exp beside it, so no thread needs another's."""
            rows = Listed(None, first_head, tile_heads, limit=jnp.where(split < used, jnp.int32(heads), 0))
            values, logs = (p.load_listed(ref.at[token, :, split], rows, value_size) for ref in (parts, part_lse))
            return values, logs + jnp.where(split < used, jnp.float32(0), -math.inf)

        def add(step: Array, state: Softmax) -> Softmax:
            values, logs = zip(*(part(step * at_once + i) for i in range(at_once)), strict=True)
            peak = functools.reduce(jnp.maximum, logs, state.peak)
            decay, *weights = (jnp.exp(each - peak) for each in (state.peak, *logs))
            weighted = sum(map(jnp.multiply, values, weights), state.weighted * decay)
            return Softmax(peak, sum(weights, state.total * decay), weighted)

        zeros = jnp.zeros(p.padded(tile) if isinstance(p, GpuProgram) else tile, jnp.float32)
        state = Softmax(jnp.full_like(zeros, NO_SCORE), zeros, zeros)
        peak, total, weighted = lax.fori_loop(0, divide(used + at_once - 1, at_once), add, state)
        if lse is not None:
            p.store(lse, jnp.where(total == 0, empty_lse, peak + jnp.log(total)))
        whole = total if sinks is None else total + jnp.exp(p.load(sinks, tile) - peak)
        written = True if query_starts is None else token < query_starts[query_starts.shape[0] - 1]
        pl.when(written)(lambda: p.store(out, weighted * jnp.where(total == 0, 0, 1 / whole)))

    def by_heads(array: Buffer) -> Block:
        return Block(array, (None, tile_heads, array.shape[-1]), lambda token, part, *_: (token, part, 0))

    return target.launch(
        latent_merge_kernel,
        grid=(tokens, pl.cdiv(heads, tile_heads)),
        tile=tile,
        scalars=[schedule, query_starts],
        inputs=[
            Block(parts),
            Block(part_lse),
            None if sinks is None else Block(sinks[:, None], (tile_heads, 1), lambda _, part, *__: (part, 0)),
        ],
        outputs=[by_heads(out), None if lse is None else by_heads(lse)],
    )
