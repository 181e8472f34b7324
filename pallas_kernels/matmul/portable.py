"""The product of blocks of routes, for every target and dtype."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..targets.base import Block, Listed, Program, Ref, Scalar, Target
from .projection import Blocks, Projection, locate

_GPU_ROWS, _GPU_COLUMNS, _GPU_DEPTH = 64, 64, 32
_TPU_LANES, _TPU_BLOCK_BYTES = 128, 4 << 20


def block_size(target: Target, routes_per_expert: float) -> int:
    """The routes that a program should take."""
    return _GPU_ROWS if target.is_gpu else 8 if routes_per_expert <= 8 else 32 if routes_per_expert <= 64 else 128


def project(target: Target, job: Projection, blocks: Blocks) -> Array:
    """Run `job` with a program for each block and column tile."""
    rows, (columns, depth) = blocks.size, _tile(target, job)
    column_tiles, steps = pl.cdiv(job.width, columns), pl.cdiv(job.inputs, depth)

    def where(item: Scalar, experts: Ref) -> tuple[Array, Array, Scalar]:
        block, column_tile = locate(item, blocks.most(job), column_tiles)
        return block, jnp.int32(0) if experts is None else experts[block], column_tile if column_tiles > 1 else 0

    def place_weights(item: Scalar, _: Ref = None, experts: Ref = None) -> tuple[Scalar, ...]:
        _, expert, column_tile = where(item, experts)
        return jnp.maximum(expert, 0), column_tile, 0

    def place_bias(item: Scalar, *scalars: Ref) -> tuple[Scalar, ...]:
        return place_weights(item, *scalars)[0], 0, 0, 0

    def blocks_kernel(p: Program, routes: Ref, experts: Ref, x: Ref, weights: Ref, *refs: Ref) -> None:
        bias, factors, addend, out = refs
        block, expert, column_tile = where(p.ids[0], experts)
        listed = Listed(routes, block * rows, rows, limit=job.out.shape[0])
        in_tile = pl.ds(column_tile * columns, columns)

        def products(step: Scalar) -> list[Array]:
            inputs = pl.ds(step * depth, depth)
            tile = p.load_listed(x.at[:, inputs], listed._replace(divisor=job.divisor)).astype(weights.dtype)
            parts = (p.load(job.part(weights, part).at[:, inputs]) for part in range(job.parts))
            return [p.dot(tile, part, transpose_b=True) for part in parts]

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            return [total + product for total, product in zip(sums, products(step), strict=True)]

        @pl.when(expert >= 0)
        def _() -> None:
            zeros = [jnp.zeros((rows, columns), jnp.float32)] * job.parts
            sums = products(0) if steps == 1 else lax.fori_loop(0, steps, accumulate, zeros)
            result = job.finish(
                sums,
                None if bias is None else job.load_bias(p, bias, column_tile, (rows, columns)),
                None if factors is None else p.load_listed(factors, listed, columns),
            )
            if addend is not None:
                result += p.load_listed(addend.at[:, in_tile], listed).astype(jnp.float32)
            p.store_listed(out.at[:, in_tile], listed, result)

    weights, bias = job.in_parts(job.weights), job.bias_rows()
    [out] = target.launch(
        blocks_kernel,
        grid=(blocks.most(job) * column_tiles,),
        tile=None,
        scalars=[blocks.routes, blocks.experts],
        inputs=[
            Block(job.x),
            # Experts and parts share an axis: on a CPU, XLA would copy the weights to lay out an axis of 1.
            Block(
                weights.reshape(-1, *weights.shape[2:]), (weights.shape[1], columns, weights.shape[3]), place_weights
            ),
            None if bias is None else Block(bias, (None, *bias.shape[1:]), place_bias),
            None if job.factors is None else Block(job.factors.reshape(-1, 1)),
            None if job.addend is None else Block(job.addend),
        ],
        outputs=[Block(job.out)],
    )
    return out


def _tile(target: Target, job: Projection) -> tuple[int, int]:
    """A program's columns, and the inputs that it takes at a time."""
    if target.is_gpu:
        return _GPU_COLUMNS, _GPU_DEPTH
    # Whole rows of weights, and columns that divide the width, since rows are copied out with no mask.
    most = max(_TPU_BLOCK_BYTES // (job.parts * job.inputs * job.weights.dtype.itemsize), _TPU_LANES)
    divisors = (size for size in range(_TPU_LANES, most + 1, _TPU_LANES) if job.width % size == 0)
    return max(divisors, default=job.width), job.inputs
