"""The product of large blocks of routes in 8 bits, for Hopper, in Gluon. `docs/kernels.md` has the schedule."""

import math
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...interop.plans.decoding import Plan, Scaling
from ...interop.plans.matmul import tiles_per_item
from ..activation import activated
from ..runtime import Strided, device_of, launch
from ..tiles import at, await_inputs
from .decoding import rescaled, scales_at
from .projection import Blocks, Projection, finish, is_aligned, load_routed, locate

# A tile is a block of routes by two halves of as many rows of weights. A stage has as many inputs.
SIZE = 128
_SIZE, _STAGES = gl.constexpr(SIZE), gl.constexpr(4)
# A warpgroup's warps and threads, and the routes of its products.
_WARPS, _THREADS, _ROWS = gl.constexpr(4), gl.constexpr(128), gl.constexpr(SIZE // 2)
# The three warpgroups start with equal registers, and the producer lends most of its own.
_REGISTERS, _CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 168, gl.constexpr(232), gl.constexpr(40)

_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
_COPIED = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
_HALF = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 32]))


class Ring(NamedTuple):
    """The stages in shared memory, and the barriers that say when each has been filled and read."""

    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    arrived: gl.shared_memory_descriptor
    released: gl.shared_memory_descriptor


class Item(NamedTuple):
    """A program's work: some tiles of one block. Without a list of `routes`, they are the rows in order."""

    routes: gl.tensor | None
    first_route: gl.tensor
    rows: gl.tensor
    expert: gl.tensor
    first_tile: gl.tensor


class Shape(NamedTuple):
    """What a kernel is compiled for. It `gathers` if threads fetch `x`, and not the copy engine."""

    inputs: int
    width: int
    parts: int
    tiles: int
    divisor: int
    top_k: int
    gathers: bool


def suits(job: Projection, plan: Plan, blocks: int) -> bool:
    """It is for codes that go to the tensor cores untouched, in tiles enough for over half of the processors."""
    device, how, (experts, outputs, _) = device_of(job.x), plan.weights, job.weights.shape
    is_large = device.capability == 90 and blocks * outputs > SIZE * device.processors and not job.batch_invariant
    as_stored = plan.itemsize == 1 and plan.x is not None and plan.x.as_stored and how.as_stored
    # With groups, each half has one scale a step.
    in_one_block = how.rows % SIZE == 0 and (job.parts == 1 or job.width % SIZE == 0)
    in_steps = job.inputs % SIZE == 0 and plan.step in (0, SIZE) and (how.stage != "step" or in_one_block)
    # The copy engine takes all the experts' weights as one matrix.
    is_stacked = experts == 1 or job.weights.stride(0) == outputs * job.weights.stride(1)
    in_order = is_stacked and not (job.formula and job.formula.gate == "interleaved")
    return is_large and as_stored and in_steps and in_order and is_aligned(job.x) and is_aligned(job.weights)


def project(job: Projection, plan: Plan, blocks: Blocks | None, count: int, likely: int) -> None:
    """Run `job` in `count` blocks, of which about `likely` are used."""
    assert job.addend is None, "no op adds to a quantized product"
    column_tiles, arguments = math.ceil(job.weights.shape[1] / (2 * SIZE)), job.arguments(plan)
    tiles = tiles_per_item(column_tiles, min(7168 // job.inputs, 8), likely, device_of(job.x).processors)
    # The copy engine cannot follow a list. Sums that are scaled at each step gain nothing by it.
    gathers = blocks is not None or plan.step > 0
    launch(
        _hopper_kernel,
        (count * column_tiles // tiles,),
        warps=_WARPS.value,
        registers=_REGISTERS,
        **{name: arguments[name] for name in _hopper_kernel.arg_names if name in arguments},
        x_tiles=None if gathers else _tiles_of(job.x),
        weight_tiles=_tiles_of(job.weights.flatten(0, 1)),
        blocks=blocks,
        SHAPE=Shape(job.inputs, job.width, job.parts, tiles, job.divisor, job.top_k, gathers),
    )


def _tiles_of(codes: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(codes, [SIZE, SIZE], _SWIZZLED.value)


@gluon.jit(do_not_specialize=["rows"])
def _hopper_kernel(
    x: Strided,
    x_tiles: tma.tensor_descriptor | None,
    weight_tiles: tma.tensor_descriptor,
    bias: Strided | None,
    factors: Strided | None,
    out: Strided,
    x_scaling: Scaling,
    scaling: Scaling,
    blocks: Blocks | None,
    rows: int,
    FORMULA: gl.constexpr,
    X_HOW: gl.constexpr,
    HOW: gl.constexpr,
    SCALE: gl.constexpr,
    SHAPE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A producer warpgroup fetches for two consumers. Where the second has no routes, the first is alone."""
    block, place = locate(gl.cdiv(SHAPE.parts * SHAPE.width, 2 * _SIZE) // SHAPE.tiles)
    await_inputs(PDL)

    if blocks is None:
        item = Item(None, block * _SIZE, rows, gl.to_tensor(0), place * SHAPE.tiles)
    else:
        item = Item(blocks.routes, block * _SIZE, rows, gl.load(blocks.experts + block), place * SHAPE.tiles)
    if item.expert >= 0:
        ring = _new_ring(weight_tiles.dtype, _route_at(item, _ROWS) >= rows, 1 + SHAPE.gathers * _THREADS)
        # A tuple that is given a name loses its constants, and with them the unit strides.
        gl.warp_specialize(
            [
                (_consume, (item, ring, x_scaling, scaling, bias, factors, out, 0, X_HOW, HOW, FORMULA, SCALE, SHAPE)),
                (_consume, (item, ring, x_scaling, scaling, bias, factors, out, 1, X_HOW, HOW, FORMULA, SCALE, SHAPE)),
                (_produce, (item, ring, x, x_tiles, weight_tiles, SHAPE)),
            ],
            [_WARPS, _WARPS],
            [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
        )


@gluon.jit
def _new_ring(DTYPE: gl.constexpr, alone: gl.tensor, ARRIVALS: gl.constexpr) -> Ring:
    """One thread of each consumer that has routes releases a stage."""
    x = gl.allocate_shared_memory(DTYPE, [_STAGES, _SIZE, _SIZE], _SWIZZLED)
    weights = gl.allocate_shared_memory(DTYPE, [2 * _STAGES, _SIZE, _SIZE], _SWIZZLED)
    arrived = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    released = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_STAGES):
        mbarrier.init(arrived.index(slot), count=ARRIVALS)
        if alone:
            mbarrier.init(released.index(slot), count=1)
        else:
            mbarrier.init(released.index(slot), count=2)
    fence_async_shared()
    return Ring(x, weights, arrived, released)


@gluon.jit
def _route_at(item: Item, place: gl.tensor) -> gl.tensor:
    route = item.first_route + place
    if item.routes is not None:
        route = gl.load(item.routes + route)
    return route


@gluon.jit
def _first_output(tile: gl.tensor, HALF: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """With a gate the halves are its two parts, and else they are adjacent."""
    return HALF * SHAPE.width + tile * _SIZE if SHAPE.parts == 2 else (2 * tile + HALF) * _SIZE


@gluon.jit
def _produce(
    item: Item,
    ring: Ring,
    x: Strided,
    x_tiles: tma.tensor_descriptor | None,
    weight_tiles: tma.tensor_descriptor,
    SHAPE: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = SHAPE.inputs // _SIZE
    if SHAPE.gathers:
        route = _route_at(item, gl.arange(0, _SIZE, gl.SliceLayout(1, _COPIED))[:, None])
        pointers = at(x, (route // SHAPE.divisor, gl.arange(0, _SIZE, gl.SliceLayout(0, _COPIED))[None, :]))
    for step in range(SHAPE.tiles * STEPS):
        slot, tile, start = step % _STAGES, item.first_tile + step // STEPS, step % STEPS * _SIZE
        arrived = ring.arrived.index(slot)
        # A new barrier counts as having finished an odd lap.
        mbarrier.wait(ring.released.index(slot), (step // _STAGES + 1) & 1)
        mbarrier.expect(arrived, (2 if SHAPE.gathers else 3) * _SIZE * _SIZE)
        for half in gl.static_range(2):
            first = item.expert * (SHAPE.parts * SHAPE.width) + _first_output(tile, half, SHAPE)
            tma.async_copy_global_to_shared(weight_tiles, [first, start], arrived, ring.weights.index(2 * slot + half))
        if SHAPE.gathers:
            async_copy.async_copy_global_to_shared(ring.x.index(slot), pointers + start, route < item.rows)
            async_copy.mbarrier_arrive(arrived, increment_count=False)
        else:
            tma.async_copy_global_to_shared(x_tiles, [item.first_route, start], arrived, ring.x.index(slot))
    if SHAPE.gathers:
        # A thread's copies must not outlive it.
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _consume(
    item: Item,
    ring: Ring,
    x_scaling: Scaling,
    scaling: Scaling,
    bias: Strided | None,
    factors: Strided | None,
    out: Strided,
    ROLE: gl.constexpr,
    X_HOW: gl.constexpr,
    HOW: gl.constexpr,
    FORMULA: gl.constexpr,
    SCALE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = SHAPE.inputs // _SIZE
    if _route_at(item, ROLE * _ROWS) < item.rows:
        route = _route_at(item, ROLE * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, _HALF))[:, None])
        row = gl.minimum(route, item.rows - 1) // SHAPE.divisor
        for turn in range(SHAPE.tiles):
            tile = item.first_tile + turn
            if X_HOW.stage == "step" or HOW.stage == "step":
                where = (row, item.expert, tile)
                sums = _scaled_sums(ring, turn * STEPS, (x_scaling, scaling), where, ROLE, X_HOW, HOW, SHAPE)
            else:
                sums = _sums(ring, turn * STEPS, ROLE, SHAPE)

            factor = load_routed(factors, route, route < item.rows, SHAPE.top_k)
            halves: gl.tuple = ()
            for half in gl.static_range(2):
                output = _first_output(tile, half, SHAPE) + gl.arange(0, _SIZE, gl.SliceLayout(0, _HALF))[None, :]
                # Columns past the end repeat the last.
                output = gl.minimum(output, SHAPE.parts * SHAPE.width - 1)
                total = rescaled(sums[half], x_scaling, scaling, (row, item.expert, output), X_HOW, HOW)
                part, column = output // SHAPE.width, output % SHAPE.width
                offset = None if bias is None else gl.load(at(bias, (item.expert, part, column)))
                if SHAPE.parts == 1:
                    result = finish(total, offset, factor, FORMULA, SCALE, 1)
                    _store(item, out, ROLE, _first_output(tile, half, SHAPE), result, SHAPE.width)
                else:
                    halves += (finish(total, offset, factor, None, SCALE, 1),)
            if SHAPE.parts == 2:
                GATE: gl.constexpr = 1 if FORMULA.gate == "second" else 0
                result = activated(halves[GATE], halves[1 - GATE], FORMULA)
                _store(item, out, ROLE, tile * _SIZE, result, SHAPE.width)


@gluon.jit
def _sums(ring: Ring, before: gl.tensor, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """Each half's sums over a tile's stages. One step's products run while the next are started."""
    STEPS: gl.constexpr = SHAPE.inputs // _SIZE
    first = gl.zeros([_ROWS, _SIZE], gl.int32 if ring.x.dtype == gl.int8 else gl.float32, _HALF)
    second = first
    for step in range(before, before + STEPS):
        x, upper, lower = _await(ring, step, ROLE, SHAPE)
        pending = warpgroup_mma(x, upper, first, is_async=True), warpgroup_mma(x, lower, second, is_async=True)
        first, second = warpgroup_mma_wait(2, pending)
        _release(ring, step + _STAGES - 1, step > before)
    sums = warpgroup_mma_wait(0, [first, second])
    _release(ring, before + STEPS - 1, True)
    return sums


@gluon.jit
def _scaled_sums(
    ring: Ring,
    before: gl.tensor,
    scalings: gl.tuple,
    where: gl.tuple,
    ROLE: gl.constexpr,
    X_HOW: gl.constexpr,
    HOW: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """As `_sums`, with each step's scales. While a consumer scales a half, the other has the tensor cores."""
    STEPS: gl.constexpr = SHAPE.inputs // _SIZE
    first, second = gl.zeros([_ROWS, _SIZE], gl.float32, _HALF), gl.zeros([_ROWS, _SIZE], gl.float32, _HALF)
    products = gl.zeros([_ROWS, _SIZE], gl.int32 if ring.x.dtype == gl.int8 else gl.float32, _HALF)
    upcoming = _step_scales(scalings, where, 0, X_HOW, HOW, SHAPE)
    for step in range(STEPS):
        scales = upcoming[0] * upcoming[1], upcoming[0] * upcoming[2]
        x, upper, lower = _await(ring, before + step, ROLE, SHAPE)
        pending = warpgroup_mma(x, upper, products, use_acc=False, is_async=True)
        upcoming = _step_scales(scalings, where, gl.minimum(step + 1, STEPS - 1) * _SIZE, X_HOW, HOW, SHAPE)
        products = warpgroup_mma_wait(0, [pending])
        # Without this wait the compiler would put off the scaling, and need registers for both halves' products.
        first = warpgroup_mma_wait(0, [first + products.to(gl.float32) * scales[0]])
        pending = warpgroup_mma(x, lower, products, use_acc=False, is_async=True)
        products = warpgroup_mma_wait(0, [pending])
        _release(ring, before + step, True)
        second += products.to(gl.float32) * scales[1]
    return first, second


@gluon.jit
def _step_scales(
    scalings: gl.tuple, where: gl.tuple, start: gl.tensor, X_HOW: gl.constexpr, HOW: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Those of the rows of `x`, and of each half."""
    row, expert, tile = where
    scales: gl.tuple = (scales_at(scalings[0], 0, row, start, X_HOW) if X_HOW.stage == "step" else 1.0,)
    for half in gl.static_range(2):
        output = gl.minimum(_first_output(tile, half, SHAPE), SHAPE.parts * SHAPE.width - 1)
        scales += (scales_at(scalings[1], expert, output, start, HOW) if HOW.stage == "step" else 1.0,)
    return scales


@gluon.jit
def _await(ring: Ring, step: gl.tensor, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """A stage's rows of `x` for this consumer, and both halves of its weights."""
    slot = step % _STAGES
    mbarrier.wait(ring.arrived.index(slot), (step // _STAGES) & 1)
    if SHAPE.gathers:
        fence_async_shared()  # The tensor cores read shared memory by another path than threads' copies wrote it.
    upper, lower = ring.weights.index(2 * slot).permute((1, 0)), ring.weights.index(2 * slot + 1).permute((1, 0))
    return ring.x.index(slot).slice(ROLE * _ROWS, _ROWS), upper, lower


@gluon.jit
def _release(ring: Ring, step: gl.tensor, wanted: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(ring.released.index(step % _STAGES), pred=wanted)


@gluon.jit
def _store(
    item: Item, out: Strided, ROLE: gl.constexpr, first_column: gl.tensor, result: gl.tensor, WIDTH: gl.constexpr
) -> None:
    route = _route_at(item, ROLE * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, _STORED))[:, None])
    column = first_column + gl.arange(0, _SIZE, gl.SliceLayout(0, _STORED))[None, :]
    result = gl.convert_layout(result.to(out.base.dtype.element_ty), _STORED)
    gl.store(at(out, (route, column)), result, (route < item.rows) & (column < WIDTH))
