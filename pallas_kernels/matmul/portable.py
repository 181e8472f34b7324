"""The product of blocks of routes, for every target and dtype."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.plans.decoding import Plan
from ..targets.base import Block, Listed, Program, Ref, Scalar, Target, iota
from .decoding import IndexedRows, Rows, WholeRows, decoded, loadable, operands, rescaled, scales_of
from .projection import Blocks, Projection, for_each_row, locate

_GPU_ROWS, _GPU_COLUMNS, _GPU_DEPTH = 64, 64, 32
_TPU_LANES, _TPU_BLOCK_BYTES = 128, 4 << 20


def block_size(target: Target, routes_per_expert: float, batch_invariant: bool) -> int:
    """The routes that a program should take."""
    if target.is_gpu:
        return _GPU_ROWS
    return 32 if batch_invariant or 8 < routes_per_expert <= 64 else 8 if routes_per_expert <= 8 else 128


def project(target: Target, job: Projection, blocks: Blocks) -> Array:
    """Run `job` with a program for each block and column tile."""
    rows, (columns, depth) = blocks.size, _tile(target, job)
    column_tiles, steps = pl.cdiv(job.width, columns), pl.cdiv(job.inputs, depth)
    plan = _plan(target, job)

    def where(item: Scalar, experts: Ref) -> tuple[Array, Array, Scalar]:
        block, column_tile = locate(item, blocks.most(job), column_tiles)
        return block, jnp.int32(0) if experts is None else experts[block], column_tile if column_tiles > 1 else 0

    def place_weights(item: Scalar, _: Ref = None, experts: Ref = None) -> tuple[Scalar, ...]:
        _, expert, column_tile = where(item, experts)
        return jnp.maximum(expert, 0), column_tile, 0

    def place_bias(item: Scalar, *scalars: Ref) -> tuple[Scalar, ...]:
        return place_weights(item, *scalars)[0], 0, 0, 0

    def blocks_kernel(p: Program, routes: Ref, experts: Ref, x: Ref, weights: Ref, *refs: Ref) -> None:
        bias, factors, addend, *scalings, out = refs
        block, expert, column_tile = where(p.ids[0], experts)
        listed = Listed(routes, block * rows, rows, limit=job.out.shape[0])
        in_tile = pl.ds(column_tile * columns, columns)

        def products(step: Scalar) -> list[Array]:
            inputs = pl.ds(step * depth, depth)
            tile = p.load_listed(x.at[:, inputs], listed._replace(divisor=job.divisor)).astype(weights.dtype)
            parts = (p.load(job.part(weights, part).at[:, inputs]) for part in range(job.parts))
            return [p.dot(tile, part, transpose_b=True) for part in parts]

        def sum_up(products: Callable[[Scalar], list[Array]]) -> list[Array]:
            def accumulate(step: Array, sums: list[Array]) -> list[Array]:
                return [total + product for total, product in zip(sums, products(step), strict=True)]

            zeros = [jnp.zeros((rows, columns), jnp.float32)] * job.parts
            return products(0) if steps == 1 else lax.fori_loop(0, steps, accumulate, zeros)

        def x_rows(width: int) -> Rows:
            by_row = listed._replace(divisor=job.divisor)
            if target.is_gpu:
                return IndexedRows.listed(p, job.inputs, x, by_row, (rows, width))
            return WholeRows(lambda ref: p.load_listed(ref, by_row), across_sums=False)

        def outputs(part: int, shape: tuple[int, int], axis: int) -> Rows:
            if target.is_gpu:
                return job.outputs(p, expert, part, column_tile * columns + iota(shape, axis), columns)
            return WholeRows(lambda ref: p.load(job.part(ref, part)), across_sums=True)

        def decoded_sums(plan: Plan) -> list[Array]:
            left, right = operands(plan, x, weights, scalings)
            own, across = x_rows(columns), [outputs(part, (rows, columns), 1) for part in range(job.parts)]

            def product(tile: Array, part: int, start: Scalar) -> Array:
                matrix = decoded(right, outputs(part, (columns, depth), 0), start, (columns, depth))
                sums = p.dot(tile.astype(plan.dtype), matrix.astype(plan.dtype), transpose_b=True)
                scales = scales_of("step", [(left, own), (right, across[part])], sums.shape, start)
                return sums if scales is None else sums * scales

            def products(step: Scalar) -> list[Array]:
                tile = decoded(left, x_rows(depth), step * depth, (rows, depth))
                return [product(tile, part, step * depth) for part in range(job.parts)]

            return [rescaled(sums, left, own, right, across[part]) for part, sums in enumerate(sum_up(products))]

        @pl.when(expert >= 0)
        def _() -> None:
            result = job.finish(
                decoded_sums(plan) if plan else sum_up(products),
                None if bias is None else job.load_bias(p, bias, column_tile, (rows, columns)),
                None if factors is None else p.load_listed(factors, listed, columns),
            )
            if addend is not None:
                result += p.load_listed(addend.at[:, in_tile], listed).astype(jnp.float32)
            p.store_listed(out.at[:, in_tile], listed, result)

    def by_column_tile(array: Array) -> Block:
        # Experts and parts share an axis: on a CPU, XLA would copy the weights to lay out an axis of 1.
        parts = job.in_parts(array)
        return Block(parts.reshape(-1, *parts.shape[2:]), (parts.shape[1], columns, parts.shape[3]), place_weights)

    def beside_codes(array: Any) -> Block:
        """Off a GPU, each row of codes needs its own row of scales."""
        if target.is_gpu or not plan:
            return Block(loadable(target, array))
        if array.ndim == 2:
            return Block(for_each_row(array, 1, job.x.shape[0]))
        return by_column_tile(for_each_row(array, plan.weights.rows, job.weights.shape[1]))

    bias = job.bias_rows()
    [out] = target.launch(
        blocks_kernel,
        grid=(blocks.most(job) * column_tiles,),
        tile=None,
        scalars=[blocks.routes, blocks.experts],
        inputs=[
            beside_codes(job.x),
            beside_codes(job.weights) if plan else by_column_tile(job.weights),
            None if bias is None else Block(bias, (None, *bias.shape[1:]), place_bias),
            None if job.factors is None else Block(job.factors.reshape(-1, 1)),
            None if job.addend is None else Block(job.addend),
            *(None if array is None else beside_codes(array) for array in job.scalings()),
        ],
        outputs=[Block(job.out)],
    )
    return out


def _plan(target: Target, job: Projection) -> Plan | None:
    """Off a GPU there is one step, so groups' scales go on the codes, and only float32 then holds them exactly."""
    if job.quantization is None:
        return None
    return job.quantization.plan("bfloat16" if target.is_gpu or not job.quantization.x_form else "float32")


def _tile(target: Target, job: Projection) -> tuple[int, int]:
    """A program's columns, and the inputs that it takes at a time."""
    if target.is_gpu:
        return _GPU_COLUMNS, _GPU_DEPTH
    # Whole rows of weights, and columns that divide the width, since rows are copied out with no mask.
    itemsize = 8 if job.quantization else job.weights.dtype.itemsize  # Codes are decoded through float32.
    most = max(_TPU_BLOCK_BYTES // (job.parts * job.inputs * itemsize), _TPU_LANES)
    divisors = (size for size in range(_TPU_LANES, most + 1, _TPU_LANES) if job.width % size == 0)
    return max(divisors, default=job.width), job.inputs
