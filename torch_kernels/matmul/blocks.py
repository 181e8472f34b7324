"""The product of blocks of routes, on the tensor cores. `docs/kernels.md` has the schedule."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..runtime import Strided, device_of, launch
from ..tiles import at, await_inputs
from .projection import Projection, finish, load_routed, weight_rows


class Blocks(NamedTuple):
    """Routes in blocks that each have one expert, as `align_routes` gives them."""

    routes: Tensor
    experts: Tensor
    used: Tensor


class Tiling(NamedTuple):
    """Launch settings. `outputs` counts the rows of weights in a tile, both parts of a gate together."""

    outputs: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    tiles: int = 1
    together: int = 16


def block_size(job: Projection, routes: int) -> int:
    """About the routes that an expert gets, since padding costs as much as they do."""
    routes_per_expert = routes / len(job.weights)
    largest = 128 if job.weights.itemsize == 2 else 32
    return min(16 if routes_per_expert <= 8 else triton.next_power_of_2(int(1.5 * routes_per_expert)), largest)


def choose_tiling(job: Projection, blocks: int, rows: int) -> Tiling:
    """The widest tile that leaves work for every processor. A narrow one goes deeper, to keep as much in flight."""
    device = device_of(job.x)
    if device.capability == 0:
        # The interpreter's cost is by the operation, whatever its size.
        return Tiling(min(triton.next_power_of_2(max(job.weights.shape[1], 32)), 512), 512, warps=4, stages=1)
    if job.weights.itemsize == 4:
        return Tiling(64, 32, warps=4, stages=3)
    if rows == 128:
        return Tiling(256, 64, warps=8, stages=4) if device.capability == 90 else Tiling(128, 64, warps=8, stages=3)
    outputs = 128
    while outputs > 16 * job.parts and blocks * job.weights.shape[1] < outputs * device.processors:
        outputs //= 2
    return Tiling(outputs, min(8192 // outputs, 8192 // rows, 256), warps=4, stages=4)


def project(job: Projection, size: int, blocks: Blocks | None) -> None:
    """Run `job` in blocks of `size` routes. Without `blocks`, the routes are the rows in order, of the one expert."""
    count = len(blocks.experts) if blocks else triton.cdiv(len(job.out), size)
    tiling = choose_tiling(job, min(count, len(job.weights) + len(job.out) // size), size)
    columns = tiling.outputs // job.parts
    arguments = job.arguments()
    if tiling.tma:
        parts = job.in_parts(job.weights)
        arguments["weights"] = TensorDescriptor.from_tensor(parts, [1, job.parts, columns, tiling.depth])
    launch(
        _blocks_kernel,
        (count * triton.cdiv(job.width, columns) // tiling.tiles,),
        warps=tiling.warps,
        stages=tiling.stages,
        **arguments,
        blocks=blocks,
        TOP_K=1 if job.factors is None else job.factors.shape[1],
        ROWS=size,
        COLUMNS=columns,
        DEPTH=tiling.depth,
        TMA=tiling.tma,
        TILES=tiling.tiles,
        TOGETHER=tiling.together,
    )


@triton.jit(do_not_specialize=["rows"])
def _blocks_kernel(
    x: Strided,
    weights: Strided,
    bias: Strided | None,
    factors: Strided | None,
    addend: Strided | None,
    out: Strided,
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
    TMA: tl.constexpr,
    TILES: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Neighbouring programs go down several blocks before they move across, so that both operands are found in L2.
    across = tl.cdiv(WIDTH, COLUMNS) // TILES
    first = tl.program_id(0) // (TOGETHER * across) * TOGETHER
    height, rest = tl.minimum(tl.num_programs(0) // across - first, TOGETHER), tl.program_id(0) - first * across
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
            if TMA:
                matrix = weights.load([expert, 0, column_tile * COLUMNS, start]).reshape(PARTS * COLUMNS, DEPTH)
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
