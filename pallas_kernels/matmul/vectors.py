"""The product for a few rows on a GPU, with no tensor cores and no sorting. A warp streams whole rows of weights."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.plans.decoding import Plan
from ...interop.plans.matmul import VECTOR_ROWS, problem_of
from ...interop.tuning import tuned
from ..targets import mosaic_pairs
from ..targets.base import Block, Buffer, Program, Ref, Scalar, Target, divide, iota, spread
from ..targets.mosaic import MosaicGpu, MosaicProgram
from .decoding import IndexedRows, decoded, loadable, operands, rescaled
from .projection import Projection

# Each of four warps takes a column of the result, and its 32 threads load 8 inputs each.
_COLUMNS, _DEPTH = 4, 256
_LOADS_IN_FLIGHT = 8


class Tiling(NamedTuple):
    """Launch settings: a program's columns of the result, and the steps whose loads are in flight together."""

    columns: int
    unroll: int


class Routing(NamedTuple):
    """Unsorted routes. Each row of the result is the sum of `terms` of them in turn."""

    ids: Array
    expert_map: Array | None
    terms: int


def choose_tiling(target: Target, job: Projection, routing: Routing | None) -> Tiling:
    """With codes, a warp takes several columns, or its inputs would cost more to load than its weights."""
    columns = _COLUMNS * (1 if not job.quantization else 4 if job.width >= 8192 else 2)
    terms = routing.terms if routing else 0
    tiling = Tiling(columns, unroll=max(_LOADS_IN_FLIGHT // (max(terms, 1) * job.parts), 1))
    problem = problem_of(job, terms=terms)
    return tuned(target.card, "pallas.vectors", tiling, problem, columns=(4, 8, 16), unroll=(1, 2, 4, 8))


def project(target: Target, job: Projection, routing: Routing | None) -> Array:
    """Run `job`. Without `routing`, every row has the one expert, and a program's few rows share its loads."""
    plan = _plan(target, job)
    in_pairs = bool(plan and plan.weights.pairs)
    columns, unroll = choose_tiling(target, job, routing)
    (rows, width), experts, shape = job.out.shape, len(job.weights), (columns, _DEPTH)
    column_tiles, terms = pl.cdiv(width, columns), routing.terms if routing else 1
    together = 1 if routing else max(min(rows, VECTOR_ROWS), 1)

    def vectors_kernel(p: Program, *refs: Ref) -> None:
        ids, expert_map, factors, x, weights, bias, addend, *scalings, out = refs
        first_row = divide(p.ids[0], column_tiles) * together
        column_tile = lax.rem(jnp.int32(p.ids[0]), column_tiles)
        in_tile = pl.ds(column_tile * columns, columns)
        # A row past the end repeats the last, and is not stored.
        routes = [jnp.minimum(first_row + row, rows - 1) * terms + t for row in range(together) for t in range(terms)]
        chosen = [_expert(ids, expert_map, route, experts) if routing else (0, True) for route in routes]

        def own_rows(array: Ref, expert: Scalar, present: Array | bool) -> list[Ref]:
            # Routes to no expert all read the same few rows, which stay cached. That is cheaper than a mask.
            first = column_tile if present is True else jnp.where(present, column_tile, 0)
            return [job.part(array.at[expert], part).at[pl.ds(first * columns, columns)] for part in range(job.parts)]

        def plain_tiles(step: Scalar) -> tuple[list[list[Array]], list[Array]]:
            def load(ref: Ref) -> Array:
                return p.load(ref.at[:, pl.ds(step * _DEPTH, _DEPTH)], shape).astype(jnp.float32)

            matrices = [[load(part) for part in own_rows(weights, *expert)] for expert in chosen[:terms]]
            return matrices, [load(x.at[pl.ds(divide(route, job.divisor), 1)]) for route in routes]

        if plan:
            left, right = operands(plan, x, weights, scalings)
            x_rows, column = (
                [IndexedRows(p, job.inputs, divide(r, job.divisor)) for r in routes],
                in_tile.start + iota(shape, 0),
            )
            outputs = [
                [job.outputs(p, expert, part, column, columns) for part in range(job.parts)] for expert, _ in chosen
            ]

        def decoded_tiles(step: Scalar) -> tuple[list[list[Array]], list[Array]]:
            matrices = [[decoded(right, part, step * _DEPTH, shape) for part in parts] for parts in outputs[:terms]]
            return matrices, [decoded(left, row, step * _DEPTH, shape) for row in x_rows]

        def product(matrix: Array, vector: Array) -> Array:
            if in_pairs and isinstance(p, MosaicProgram):
                return mosaic_pairs.multiply(p, matrix, vector.astype(matrix.dtype))
            return matrix * vector.astype(jnp.float32)

        def accumulate(step: Scalar, sums: list[list[Array]]) -> list[list[Array]]:
            matrices, vectors = decoded_tiles(step) if plan else plain_tiles(step)
            return [
                [total + product(matrix, vector) for total, matrix in zip(totals, parts, strict=True)]
                for totals, parts, vector in zip(sums, matrices * together, vectors, strict=True)
            ]

        zeros = [[jnp.zeros(shape, jnp.float32)] * job.parts] * len(routes)
        sums = _fold(pl.cdiv(job.inputs, _DEPTH), unroll, accumulate, zeros)
        results = []
        for i, (route, (expert, present)) in enumerate(zip(routes, chosen, strict=True)):
            terms_of_sums = map(mosaic_pairs.wanted_terms, sums[i]) if in_pairs else sums[i]
            totals = [spread(jnp.sum(total, axis=1), total) for total in terms_of_sums]
            if plan:
                totals = [
                    rescaled(total, left, x_rows[i], right, outputs[i][part]) for part, total in enumerate(totals)
                ]
            result = job.finish(
                totals,
                None if bias is None else [p.load(part, shape) for part in own_rows(bias, expert, present)],
                None if factors is None else factors.ref[route],
            )
            results.append(result if present is True else jnp.where(jnp.full(shape, present), result, 0))
        for row in range(together):
            result = functools.reduce(operator.add, results[row * terms :][:terms])
            if addend is not None:
                result += p.load(addend.at[jnp.minimum(first_row + row, rows - 1), in_tile], shape).astype(jnp.float32)
            pl.when(first_row + row < rows)(functools.partial(p.store, out.at[first_row + row, in_tile], result))

    inputs = (
        routing and routing.ids.reshape(-1),
        routing and routing.expert_map,
        None if job.factors is None else job.factors.reshape(-1),
        job.x,
        job.weights if plan else job.in_parts(job.weights),
        None if job.bias is None else job.in_parts(job.bias[:, :, None]),
        None if job.addend is None else job.addend[:, :, None],
        *job.scalings(),
    )
    [out] = target.launch(
        vectors_kernel,
        grid=(pl.cdiv(rows, together) * column_tiles,),
        tile=shape,
        inputs=[None if array is None else Block(array) for array in loadable(target, inputs)],
        outputs=[Block(_as_columns(job.out))],
    )
    return out.reshape(rows, width)


def _plan(target: Target, job: Projection) -> Plan | None:
    """16-bit operands where Mosaic GPU can decode in pairs, and else float32."""
    if job.quantization is None:
        return None
    narrow = job.quantization.plan("bfloat16")
    return narrow if isinstance(target, MosaicGpu) and narrow.weights.pairs else job.quantization.plan("float32")


def _expert(ids: Ref, expert_map: Ref | None, route: Scalar, experts: int) -> tuple[Array, Array]:
    """A route's expert, always in range, and whether it has one."""
    expert, present = ids.ref[route], jnp.bool_(True)
    if expert_map is not None:
        present = (expert >= 0) & (expert < expert_map.shape[0])
        expert = expert_map.ref[jnp.where(present, expert, 0)]
    present &= (expert >= 0) & (expert < experts)
    return jnp.where(present, expert, 0), present


def _fold[C](steps: int, unroll: int, step: Callable[[Scalar, C], C], carry: C) -> C:
    """Run `steps` steps, `unroll` to a turn of the loop, so that their loads are in flight together."""

    def run(first: Scalar, count: int, carry: C) -> C:
        return functools.reduce(lambda carry, offset: step(first + offset, carry), range(count), carry)

    turns = steps // unroll if steps >= 2 * unroll else 0
    if turns:
        carry = lax.fori_loop(0, turns, lambda turn, carry: run(turn * unroll, unroll, carry), carry)
    return run(turns * unroll, steps - turns * unroll, carry)


def _as_columns(out: Buffer) -> Buffer:
    shape = (*out.shape, 1)
    return out.update(shape=shape) if isinstance(out, jax.ShapeDtypeStruct) else out.reshape(shape)
