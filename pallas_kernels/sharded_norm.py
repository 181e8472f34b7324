"""RMS norms of rows that are spread over devices: one launch sums squares, and one scales after the exchange."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import collectives as contracts
from ..interop.contracts.checks import Result
from .collectives import all_reduce, count_ranks
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, spread

__all__ = ["sharded_qk_norm"]

_GPU_TILE = (1, 512)


def sharded_qk_norm(
    qkv: Array, q_weight: Array, k_weight: Array, *, group: str, eps: float = 1e-6
) -> tuple[Array, Array]:
    """Normalize the queries and keys in float `qkv` `[tokens, columns]` over the mesh axis `group`, into new arrays."""
    ranks = count_ranks(group)
    results = contracts.sharded_qk_norm(qkv, q_weight, k_weight, group=ranks, eps=eps)
    column = Result((len(qkv), 1), "float32")
    sums = dispatch(_sum_squares, (column, column), qkv, widths=(len(q_weight), len(k_weight)))
    q_sums, k_sums = all_reduce(jnp.stack(sums), group=group)
    return dispatch(_scale_shards, results, qkv, q_sums, k_sums, q_weight, k_weight, ranks=ranks, eps=float(eps))


def _sum_squares(target: Target, qkv: Array, *, widths: tuple[int, int]) -> list[Array]:
    tile = _tile(target, qkv)

    def sum_squares_kernel(p: Program, qkv: Ref, *sums: Ref) -> None:
        for run, out in zip(_runs(qkv, widths), sums, strict=True):
            values = p.load(run).astype(jnp.float32)
            p.store(out, spread(jnp.sum(values * values, 1), values))

    return target.launch(
        sum_squares_kernel,
        grid=(pl.cdiv(len(qkv), tile[0]),),
        tile=tile,
        inputs=[_rows(qkv, tile)],
        outputs=[_rows(jax.ShapeDtypeStruct((len(qkv), 1), jnp.float32), tile) for _ in widths],
    )


def _scale_shards(
    target: Target,
    qkv: Array,
    q_sums: Array,
    k_sums: Array,
    q_weight: Array,
    k_weight: Array,
    *,
    ranks: int,
    eps: float,
) -> list[Array]:
    tile, widths = _tile(target, qkv), (len(q_weight), len(k_weight))

    def scale_shards_kernel(p: Program, qkv: Ref, *refs: Ref) -> None:
        for run, width, sums, weight, out in zip(
            _runs(qkv, widths), widths, refs[:2], refs[2:4], refs[4:], strict=True
        ):
            values, gain = p.load(run).astype(jnp.float32), p.load(weight, run.shape).astype(jnp.float32)
            p.store(out, values * lax.rsqrt(p.load(sums, run.shape) * (1 / (ranks * width)) + eps) * gain)

    return target.launch(
        scale_shards_kernel,
        grid=(pl.cdiv(len(qkv), tile[0]),),
        tile=tile,
        inputs=[
            *(_rows(array, tile) for array in (qkv, q_sums, k_sums)),
            *(Block(weight[None], (1, len(weight)), lambda _: (0, 0)) for weight in (q_weight, k_weight)),
        ],
        outputs=[_rows(jax.ShapeDtypeStruct((len(qkv), width), qkv.dtype), tile) for width in widths],
    )


def _tile(target: Target, qkv: Array) -> tuple[int, int]:
    return _GPU_TILE if target.is_gpu else (target.rows_per_program(*qkv.shape), qkv.shape[1])


def _rows(array: Buffer, tile: tuple[int, int]) -> Block:
    return Block(array, (tile[0], array.shape[1]), lambda i: (i, 0))


def _runs(qkv: Ref, widths: tuple[int, int]) -> tuple[Ref, Ref]:
    """The queries' columns and the keys'."""
    return qkv.at[:, : widths[0]], qkv.at[:, pl.ds(*widths)]
