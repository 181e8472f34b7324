"""The product of blocks of routes, on the tensor cores. `docs/kernels.md` has the schedule."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...interop.matmul_plan import BLOCKS_TOGETHER, tiles_per_item
from ..runtime import Strided, device_of, launch
from ..tiles import at, await_inputs
from .projection import Projection, finish, load_routed, weight_rows

_TOGETHER = tl.constexpr(BLOCKS_TOGETHER)


class Blocks(NamedTuple):
    """Routes in blocks that each have one expert, as `align_routes` gives them."""

    routes: Tensor
    experts: Tensor
    used: Tensor


class Tiling(NamedTuple):
    """Launch settings. `outputs` counts a tile's rows of weights, both parts of a gate. A program takes `tiles`."""

    outputs: int
    depth: int
    warps: int
    stages: int
    tiles: int = 1


def block_size(job: Projection, routes: float) -> int:
    """The size of block for experts that each get up to about `routes`. Padding costs as much as they do."""
    return min(max(triton.next_power_of_2(math.ceil(routes)), 16), 128 if job.weights.itemsize == 2 else 32)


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


def project(job: Projection, size: int, blocks: Blocks | None) -> None:
    """Run `job` in blocks of `size` routes. Without `blocks`, the routes are the rows in order, of the one expert."""
    count = len(blocks.experts) if blocks else triton.cdiv(len(job.out), size)
    tiling = choose_tiling(job, min(count, len(job.weights) + len(job.out) // size), size)
    columns, parts = tiling.outputs // job.parts, job.in_parts(job.weights)
    by_copy_engine = size == 128 and device_of(job.x).capability == 90 and _is_aligned(parts)
    launch(
        _blocks_kernel,
        (count * triton.cdiv(job.width, columns) // tiling.tiles,),
        warps=tiling.warps,
        stages=tiling.stages,
        **job.arguments(),
        descriptor=TensorDescriptor.from_tensor(parts, [1, job.parts, columns, tiling.depth])
        if by_copy_engine
        else None,
        blocks=blocks,
        TOP_K=1 if job.factors is None else job.factors.shape[1],
        ROWS=size,
        COLUMNS=columns,
        DEPTH=tiling.depth,
        TILES=tiling.tiles,
    )


def _is_aligned(weights: Tensor) -> bool:
    """Whether the copy engine can read them: dense rows that start on 16 bytes."""
    *outer, inner = weights.stride()
    offsets = [weights.data_ptr(), *(stride * weights.itemsize for stride in outer)]
    return weights.itemsize == 2 and inner == 1 and all(offset and offset % 16 == 0 for offset in offsets)


@triton.jit(do_not_specialize=["rows"])
def _blocks_kernel(
    x: Strided,
    weights: Strided,
    bias: Strided | None,
    factors: Strided | None,
    addend: Strided | None,
    out: Strided,
    descriptor: tl.tensor_descriptor | None,
    blocks: Blocks | None,
    rows: int,
    FORMULA: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, COLUMNS) // TILES
    first = tl.program_id(0) // (_TOGETHER * across) * _TOGETHER
    height, rest = tl.minimum(tl.num_programs(0) // across - first, _TOGETHER), tl.program_id(0) - first * across
    block, first_tile = first + rest % height, rest // height * TILES
    route, expert = block * ROWS + tl.arange(0, ROWS)[:, None], 0
    await_inputs(PDL)

    if blocks is not None:
        route, expert = tl.load(blocks.routes + route), tl.load(blocks.experts + block)
        if expert < 0:
            return
    present = route < rows
    factor = load_routed(factors, route, present, TOP_K)

    for turn in tl.range(TILES, flatten=TILES > 1):
        column_tile = first_tile + turn
        part, weight_row = weight_rows(column_tile, PARTS, COLUMNS)
        # Columns past the end repeat the last, which spares the loop a mask.
        weight_row = tl.minimum(weight_row, WIDTH - 1)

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

        offset = None if bias is None else tl.load(at(bias, (expert, part, weight_row)))[None, :]
        result = finish(sums, offset, factor, FORMULA, SCALE, PARTS)
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        stored = present & (column < WIDTH)
        if addend is not None:
            result += tl.load(at(addend, (route, column)), stored).to(tl.float32)
        tl.store(at(out, (route, column)), result, stored)
