"""The product of blocks of routes, on the tensor cores. `docs/kernels.md` has the schedule."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ...interop.plans.decoding import Plan, Scaling
from ...interop.plans.matmul import problem_of, tiles_per_item
from ...interop.tuning import tuned
from ..runtime import Strided, device_of, launch
from ..tiles import at, await_inputs
from . import hopper
from .decoding import DTYPES, code_range, decoded, plan_for_tensor_cores, rescaled, scales_at
from .projection import Blocks, Projection, finish, is_aligned, load_routed, locate, output_of, weight_rows

_LEAST_ROWS = 16  # of a tile on the tensor cores
_WGMMA_ROWS = 64


class Tiling(NamedTuple):
    """Launch settings. `outputs` counts a tile's rows of weights, both parts of a gate. A program takes `tiles`."""

    outputs: int
    depth: int
    warps: int
    stages: int
    tiles: int = 1


def block_size(job: Projection, routes: float) -> int:
    """The size of block for experts that each get up to about `routes`. Padding costs as much as they do."""
    in_float32 = torch.float32 in (job.x.dtype, job.weights.dtype)
    # Below 64 rows, Hopper's tensor cores would take fp8 only by way of float16.
    least = (
        64
        if job.x.dtype == job.weights.dtype == torch.float8_e4m3fn and device_of(job.x).capability == 90
        else _LEAST_ROWS
    )
    return min(max(triton.next_power_of_2(math.ceil(routes)), least), 32 if in_float32 else 128)


def sorted_block_size(job: Projection) -> int:
    """As `block_size`, with room for experts that get more than their share."""
    return block_size(job, 1.5 * len(job.out) / len(job.weights))


def choose_tiling(job: Projection, blocks: int, rows: int) -> Tiling:
    """The widest tile that leaves work for every processor. A narrow one goes deeper, to keep as much in flight."""
    device, all_outputs = device_of(job.x), job.weights.shape[1]
    if device.capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        outputs = min(triton.next_power_of_2(max(all_outputs // 2, 32)), 512)
        return Tiling(outputs, 512, warps=4, stages=1, tiles=math.gcd(triton.cdiv(all_outputs, outputs), 2))
    if job.weights.itemsize == 4:
        return Tiling(64, 32, warps=4, stages=3)
    if job.batch_invariant and rows >= 64 and blocks * all_outputs <= rows * device.processors:
        # Such products are otherwise the framework's. No sum is split, so only narrower tiles can fill the device.
        outputs = rows
        while outputs > 32 and 2 * blocks * all_outputs <= outputs * device.processors:
            outputs //= 2
        depth = 128 if outputs <= 64 and device.capability == 90 else 64
        return Tiling(outputs, depth, warps=rows // 16, stages=4 if device.capability == 90 else 3)
    if rows == 128 and device.capability == 90 and all_outputs > 128:
        # Between tiles the stages stay in use, which leaves shared memory for only a plain 16-bit epilogue.
        most = 3584 // job.inputs if job.out.itemsize == 2 and job.addend is None else 1
        tiles = tiles_per_item(triton.cdiv(all_outputs, 256), most, blocks, device.processors)
        return Tiling(256, 64, warps=8, stages=4, tiles=tiles)
    if rows >= 64:
        return Tiling(128, 64, warps=rows // 16, stages=4 if device.capability == 90 else 3)
    outputs = 64 if rows == 16 and job.inputs >= 2048 else 128
    while outputs > 16 * job.parts and blocks * all_outputs < outputs * device.processors:
        outputs //= 2
    depth = min(128 if outputs == 128 else 256, max(triton.next_power_of_2(job.inputs), 16))
    return Tiling(outputs, depth, warps=4, stages=6 if outputs == 16 and device.capability == 90 else 3)


def choose_quantized_tiling(job: Projection, plan: Plan, blocks: int, rows: int) -> Tiling:
    """As `choose_tiling`. Decoded tiles and partial sums take registers, which bounds the tile."""
    device, all_outputs, as_stored = device_of(job.x), job.weights.shape[1], plan.weights.as_stored
    if plan.itemsize == 4:
        return choose_tiling(job, blocks, rows) if device.capability == 0 else Tiling(64, 32, warps=4, stages=3)
    if device.capability == 0:
        return choose_tiling(job, blocks, rows)._replace(depth=plan.step or 512)

    outputs = 256 if rows == 128 and as_stored and not plan.step and device.capability == 90 else 128
    # Decoded weights keep to wgmma, which sums the inputs in order. The older instruction takes them shuffled.
    least = _WGMMA_ROWS if job.batch_invariant and not as_stored else 32
    while outputs > least and (blocks * all_outputs < outputs * device.processors or outputs >= 2 * all_outputs):
        outputs //= 2
    warps = 8 if rows * outputs >= 2**14 else 4
    if rows <= 16 and not as_stored and not job.batch_invariant:
        # With two warps Triton takes the older tensor core instruction, for which a thread's codes lie together.
        outputs, warps = 32, 2
    row_bytes = rows * max(job.x.itemsize, plan.itemsize)
    depth = plan.step or min(2**14 // row_bytes, 2**15 // outputs if as_stored else min(2**14 // outputs, 256))
    depth = min(depth, max(triton.next_power_of_2(job.inputs), 32))
    stage_bytes = depth * (row_bytes + outputs * plan.weights.bits // 8)
    # With few rows, several programs share a processor.
    room = (192 if rows == 128 and device.capability == 90 else 72 if warps > 2 else 40) * 1024
    return Tiling(outputs, depth, warps, stages=min(max(room // stage_bytes, 2), 5))


def _as_measured(tiling: Tiling, job: Projection, plan: Plan | None, rows: int) -> Tiling:
    """With the card's own settings, if it has any. A step that has scales sets the depth."""
    choices = {"outputs": (32, 64, 128, 256), "warps": (4, 8), "stages": (3, 4, 5)}
    choices |= {} if plan and plan.step else {"depth": (64, 128, 256)}
    tiling = tuned(device_of(job.x).card, "triton.blocks", tiling, problem_of(job, block=rows), **choices)
    return tiling._replace(tiles=math.gcd(tiling.tiles, triton.cdiv(job.weights.shape[1], tiling.outputs)))


def project(job: Projection, size: int, blocks: Blocks | None) -> None:
    """Run `job` in blocks of `size` routes. Without `blocks`, the routes are the rows in order, of the one expert."""
    count = len(blocks.experts) if blocks else triton.cdiv(len(job.out), size)
    likely = min(count, len(job.weights) + len(job.out) // size)
    plan = job.quantization and plan_for_tensor_cores(job.quantization)
    if plan and size == hopper.SIZE and hopper.suits(job, plan, likely):
        hopper.project(job, plan, blocks, count, likely)
        return
    tiling = choose_quantized_tiling(job, plan, likely, size) if plan else choose_tiling(job, likely, size)
    tiling = tiling if job.batch_invariant else _as_measured(tiling, job, plan, size)
    columns, parts = tiling.outputs // job.parts, job.in_parts(job.weights)
    if plan and not plan.weights.as_stored:
        # Threads would copy codes that are to be decoded only 4 bytes at a time.
        elements = tiling.depth * plan.weights.bits // 8
        is_large = size >= 32 and elements >= 16
    else:
        elements, is_large = tiling.depth, size == 128 and parts.itemsize <= 2
    by_copy_engine = is_large and device_of(job.x).capability == 90 and is_aligned(parts)
    launch(
        _blocks_kernel,
        (count * triton.cdiv(job.width, columns) // tiling.tiles,),
        warps=tiling.warps,
        stages=tiling.stages,
        **job.arguments(plan),
        descriptor=TensorDescriptor.from_tensor(parts, [1, job.parts, columns, elements]) if by_copy_engine else None,
        blocks=blocks,
        TOP_K=job.top_k,
        ROWS=size,
        COLUMNS=columns,
        DEPTH=tiling.depth,
        TILES=tiling.tiles,
        OPERANDS=plan and DTYPES[plan.dtype],
        IN_ONE_BLOCK=plan and job.parts == 1 and plan.weights.rows % columns == 0,
    )


@triton.jit(do_not_specialize=["rows"])
def _blocks_kernel(
    x: Strided,
    weights: Strided,
    bias: Strided | None,
    factors: Strided | None,
    addend: Strided | None,
    out: Strided,
    x_scaling: Scaling,
    scaling: Scaling,
    descriptor: tl.tensor_descriptor | None,
    blocks: Blocks | None,
    rows: int,
    FORMULA: tl.constexpr,
    X_HOW: tl.constexpr,
    HOW: tl.constexpr,
    SCALE: tl.constexpr,
    DIVISOR: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILES: tl.constexpr,
    OPERANDS: tl.constexpr,
    IN_ONE_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block, place = locate(tl.cdiv(WIDTH, COLUMNS) // TILES)
    route, expert = block * ROWS + tl.arange(0, ROWS)[:, None], 0
    await_inputs(PDL)

    if blocks is not None:
        route, expert = tl.load(blocks.routes + route), tl.load(blocks.experts + block)
        if expert < 0:
            return
    present = route < rows
    factor = load_routed(factors, route, present, TOP_K)

    for turn in tl.range(TILES, flatten=TILES > 1):
        column_tile = place * TILES + turn
        part, weight_row = weight_rows(column_tile, PARTS, COLUMNS)
        # Columns past the end repeat the last, which spares the loop a mask.
        weight_row = tl.minimum(weight_row, WIDTH - 1)

        if HOW is None:
            sums = tl.zeros([ROWS, PARTS * COLUMNS], tl.float32)
            for start in range(0, INPUTS, DEPTH):
                depth = start + tl.arange(0, DEPTH)[None, :]
                inside = True if INPUTS % DEPTH == 0 else depth < INPUTS
                tile = tl.load(at(x, (route // DIVISOR, depth)), present & inside, 0.0)
                if descriptor is not None:
                    matrix = descriptor.load([expert, 0, column_tile * COLUMNS, start]).reshape(PARTS * COLUMNS, DEPTH)
                else:
                    matrix = tl.load(at(weights, (expert, part[:, None], weight_row[:, None], depth)), inside, 0.0)
                sums = tl.dot(tile.to(matrix.dtype), tl.trans(matrix), sums, input_precision="ieee")
        else:
            row, output = tl.minimum(route, rows - 1) // DIVISOR, output_of(part, weight_row, FORMULA, WIDTH)
            left = (x, x_scaling, row, present)
            right = (weights, scaling, descriptor, expert, part, weight_row, output, column_tile * COLUMNS)
            sums = _quantized_sums(left, right, X_HOW, HOW, OPERANDS, IN_ONE_BLOCK, INPUTS, DEPTH)
            sums = rescaled(sums, x_scaling, scaling, (row, expert, output[None, :]), X_HOW, HOW)

        offset = None if bias is None else tl.load(at(bias, (expert, part, weight_row)))[None, :]
        result = finish(sums, offset, factor, FORMULA, SCALE, PARTS)
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        stored = present & (column < WIDTH)
        if addend is not None:
            result += tl.load(at(addend, (route, column)), stored).to(tl.float32)
        tl.store(at(out, (route, column)), result, stored)


@triton.jit
def _quantized_sums(
    left: tl.tuple,
    right: tl.tuple,
    X_HOW: tl.constexpr,
    HOW: tl.constexpr,
    OPERANDS: tl.constexpr,
    IN_ONE_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """One tile's sums, `[routes, weight rows]`, with the scales of groups applied.

    A tile that lies `IN_ONE_BLOCK` of weights has one scale a step.
    """
    x, x_scaling, row, present = left
    weights, scaling, descriptor, expert, part, weight_row, output, first_column = right
    part, weight_row, output = part[:, None], weight_row[:, None], output[:, None]
    X_IN_STEPS: tl.constexpr = X_HOW is not None and X_HOW.stage == "step"
    IN_STEPS: tl.constexpr = X_IN_STEPS or HOW.stage == "step"
    PRODUCTS: tl.constexpr = tl.int32 if tl.int8 == OPERANDS else tl.float32
    # Only the left operand of Hopper's tensor cores may come from registers, so decoded weights go there.
    SWAPPED: tl.constexpr = not HOW.as_stored
    sums = tl.zeros([row.shape[0], output.shape[0]], tl.float32 if IN_STEPS else PRODUCTS)
    if SWAPPED:
        sums = sums.trans()

    for start in range(0, INPUTS, DEPTH):
        column, inside = code_range(start, DEPTH, INPUTS, X_HOW)
        tile = tl.load(at(x, (row, column)), present & inside, 0.0)
        if X_HOW is not None and not X_HOW.as_stored:
            tile = decoded(tile, x_scaling, (0, row, start), X_HOW, INPUTS).to(OPERANDS)
        if descriptor is not None:
            matrix = descriptor.load([expert, 0, first_column, start // (8 // HOW.bits)])
            matrix = matrix.reshape(output.shape[0], DEPTH * HOW.bits // 8)
        else:
            column, inside = code_range(start, DEPTH, INPUTS, HOW)
            matrix = tl.load(at(weights, (expert, part, weight_row, column)), inside, 0.0)
        if SWAPPED:
            a, b = decoded(matrix, scaling, (expert, output, start), HOW, INPUTS).to(OPERANDS), tile.trans()
        else:
            a, b = tile, matrix.trans()

        if IN_STEPS:
            scale = tl.full([1, 1], 1, tl.float32)
            if X_IN_STEPS:
                scale *= scales_at(x_scaling, 0, row, start, X_HOW)
            if HOW.stage == "step":
                scale *= scales_at(scaling, expert, first_column if IN_ONE_BLOCK else output.trans(), start, HOW)
            sums += tl.dot(a, b, out_dtype=PRODUCTS).to(tl.float32) * (scale.trans() if SWAPPED else scale)
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=PRODUCTS)
    if SWAPPED:
        sums = sums.trans()
    return sums
