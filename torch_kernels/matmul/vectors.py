"""The product for a few rows, with no tensor cores and no sorting. A program streams whole rows of weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...interop.plans.decoding import Scaling
from ...interop.plans.matmul import VECTOR_ROWS, problem_of
from ...interop.tuning import tuned
from ..runtime import Strided, device_of, launch, strided
from ..tiles import at, await_inputs, padded_range
from .decoding import code_range, decoded, rescaled
from .projection import Projection, finish, load_routed, output_of, weight_rows


class Tiling(NamedTuple):
    """Launch settings: a program's columns of the result, and the inputs that it takes at a time."""

    columns: int
    depth: int
    warps: int
    unroll: int = 1


class Routing(NamedTuple):
    """Unsorted routes. Each row of the result is the sum of `terms` of them in turn."""

    ids: Tensor
    expert_map: Tensor | None
    terms: int


def choose_tiling(job: Projection, routing: Routing | None) -> Tiling:
    """Warps take different terms if there are several, and else different stretches of one row."""
    terms, inputs = triton.next_power_of_2(routing.terms if routing else 1), triton.next_power_of_2(job.inputs)
    if device_of(job.x).capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        depth = min(max(inputs, 16 if job.quantization else 1), 1024)
        return Tiling(min(triton.next_power_of_2(job.width), 2**17 // (depth * terms)), depth, warps=4)
    per_warp, results = 32 * 16 // job.weights.itemsize, triton.cdiv(len(job.out), _together(job, routing)) * job.width
    if job.quantization:
        # Several rows of weights share each input, which would otherwise cost more to load than their codes do.
        columns, warps = 8 if results >= 4096 else 4, 4
        return Tiling(columns, min(max(inputs, 16), per_warp * max(warps // terms, 1)), warps, unroll=2)
    if terms > 1:
        columns, warps = 8 if results >= 4096 else 2, 8
    elif routing and results >= 4096:
        columns, warps = 1, 1
    else:
        columns, warps = min(triton.next_power_of_2(triton.cdiv(results, 512)), 4), 4
    depth = min(inputs, per_warp * max(warps // terms, 1))
    return Tiling(columns, depth, max(min(warps, terms * depth // per_warp), 1), max(8 // columns, 2))


def _together(job: Projection, routing: Routing | None) -> int:
    return 1 if routing else min(triton.next_power_of_2(len(job.out)), VECTOR_ROWS)


def project(job: Projection, routing: Routing | None) -> None:
    """Run `job`. Without `routing`, every row has the one expert, and a program's few rows share its loads."""
    if len(job.out) == 0:
        return
    tiling, rows, together = choose_tiling(job, routing), len(job.out), _together(job, routing)
    problem, choices = (
        problem_of(job, terms=routing.terms if routing else 0),
        {"columns": (1, 2, 4, 8), "unroll": (2, 4, 8)},
    )
    tiling = tuned(device_of(job.x).card, "triton.vectors", tiling, problem, warps=(1, 2, 4, 8), **choices)
    launch(
        _vectors_kernel,
        (triton.cdiv(rows, together) * triton.cdiv(job.width, tiling.columns),),
        warps=tiling.warps,
        **job.arguments(job.quantization and job.quantization.plan("float32")),
        ids=routing and strided(routing.ids),
        expert_map=routing and strided(routing.expert_map),
        MAPPED=len(routing.expert_map) if routing and routing.expert_map is not None else 0,
        EXPERTS=len(job.weights),
        TOP_K=routing.ids.shape[1] if routing else 1,
        ROUTES=routing.terms if routing else together,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        UNROLL=tiling.unroll,
    )


@triton.jit(do_not_specialize=["rows"])
def _vectors_kernel(
    x: Strided,
    weights: Strided,
    bias: Strided | None,
    factors: Strided | None,
    addend: Strided | None,
    out: Strided,
    x_scaling: Scaling,
    scaling: Scaling,
    ids: Strided | None,
    expert_map: Strided | None,
    rows: int,
    FORMULA: tl.constexpr,
    X_HOW: tl.constexpr,
    HOW: tl.constexpr,
    SCALE: tl.constexpr,
    DIVISOR: tl.constexpr,
    MAPPED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUTES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program's `ROUTES` are the terms of one row if there are `ids`, and else rows of their own."""
    column_tiles = tl.cdiv(WIDTH, COLUMNS)
    row, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    place = padded_range(ROUTES)[:, None]
    route = row * ROUTES + place
    part, weight_row = weight_rows(column_tile, PARTS, COLUMNS)
    # Columns past the end repeat the last, which spares the loop a mask.
    weight_row = tl.minimum(weight_row, WIDTH - 1)
    await_inputs(PDL)

    if ids is None:
        expert, present, has_expert = 0, route < rows, True
    else:
        expert = load_routed(ids, route, place < ROUTES, TOP_K)
        if expert_map is not None:
            expert = tl.load(at(expert_map, (expert,)), (expert >= 0) & (expert < MAPPED), -1)
        present = (expert >= 0) & (expert < EXPERTS)
        has_expert = present
    factor = load_routed(factors, route, present, TOP_K)

    if HOW is not None:
        # A route to no expert reads the first, and is dropped at the end.
        chosen = tl.zeros([1, 1], tl.int32) if ids is None else tl.where(present, expert, 0).to(tl.int32)
        x_row = tl.where(present, route // DIVISOR, 0)
        experts, parts, weight_columns = _flat(chosen.trans(), part[:, None], weight_row[:, None])
        outputs = output_of(parts, weight_columns, FORMULA, WIDTH)

    # Tiles are [weight rows, routes, inputs]. A thread sums its own 8 inputs, and the warps meet only at the end.
    RUN: tl.constexpr = min(8, DEPTH)
    sums = tl.zeros([PARTS * COLUMNS, place.shape[0], DEPTH // RUN], tl.float32)
    for start in tl.range(0, INPUTS, DEPTH, loop_unroll_factor=UNROLL):
        if HOW is None:
            # Triton deals warps out along a load's first axis. With routes there, `x` need not move between them.
            depth = start + tl.arange(0, DEPTH)[None, None, :]
            inside = True if INPUTS % DEPTH == 0 else depth < INPUTS
            wanted = present[:, :, None] & inside
            vector = tl.load(at(x, (route[:, :, None] // DIVISOR, depth)), wanted, 0.0).permute(1, 0, 2)
            index = (
                0 if ids is None else tl.expand_dims(expert, 2),
                part[None, :, None],
                weight_row[None, :, None],
                depth,
            )
            matrix = tl.load(at(weights, index), inside if ids is None else wanted, 0.0).permute(1, 0, 2)
        else:
            column, inside = code_range(start, DEPTH, INPUTS, X_HOW)
            vector = tl.load(at(x, (x_row, column)), present & inside, 0.0)
            vector = decoded(vector, x_scaling, (0, x_row, start), X_HOW, INPUTS)[None, :, :]
            column, inside = code_range(start, DEPTH, INPUTS, HOW)
            matrix = tl.load(at(weights, (experts, parts, weight_columns, column)), inside, 0.0)
            matrix = decoded(matrix, scaling, (experts, outputs, start), HOW, INPUTS)
            matrix = matrix.reshape(PARTS * COLUMNS, experts.shape[0] // (PARTS * COLUMNS), DEPTH)
        products = matrix.to(tl.float32) * vector.to(tl.float32)
        sums += tl.sum(tl.reshape(products, sums.shape[0], sums.shape[1], DEPTH // RUN, RUN), 3)

    offset = None if bias is None else tl.load(at(bias, (expert, part[None, :], weight_row[None, :])), has_expert, 0.0)
    totals = tl.trans(tl.sum(sums, 2))
    if HOW is not None:
        output = output_of(part, weight_row, FORMULA, WIDTH)[None, :]
        totals = rescaled(totals, x_scaling, scaling, (x_row, chosen, output), X_HOW, HOW)
    result = finish(totals, offset, factor, FORMULA, SCALE, PARTS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    stored = column < WIDTH
    if ids is None:
        row, stored = route, stored & present
    else:
        result = tl.sum(tl.where(present, result, 0.0), 0, keep_dims=True)
    if addend is not None:
        result += tl.load(at(addend, (row, column)), stored).to(tl.float32)
    tl.store(at(out, (row, column)), result, stored)


@triton.jit
def _flat(expert: tl.tensor, part: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Broadcast indices to `[weight rows, experts]`, and make each one column."""
    expert, part = tl.broadcast(expert, part)
    column = column.broadcast_to(expert.shape)
    return tl.ravel(expert)[:, None], tl.ravel(part)[:, None], tl.ravel(column)[:, None]
