"""Several sums along one row, which share their shuffles and barriers. Pallas would reduce each by itself."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, nvvm

from .base import next_power_of_2
from .mosaic import MosaicProgram
from .mosaic_memory import i32_of, laid_out, lane_of, pointer_to

_WARPS = 4


def dots(p: MosaicProgram, pairs: Sequence[tuple[Array, Array]]) -> list[Array]:
    """The sum of the products of each of up to 32 pairs of float32 tiles, as a scalar."""
    count = next_power_of_2(len(pairs))
    scalar = plgpu.ShapeDtypeStruct((), jnp.float32, layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [[p.layout] * 2] * len(pairs)), return_type=[scalar] * len(pairs))
    def add_up(_: Any, scratch: ir.Value, tiles: list[list[Any]]) -> list[mgpu.FragmentedArray]:
        thread, f32 = mgpu.thread_idx(), ir.F32Type.get()
        sums = [_own_dot(*pair) for pair in tiles] + [mgpu.c(0, f32)] * (count - len(tiles))
        # A lane ends with the sum that its low bits name.
        own = arith.andi(thread, i32_of(count - 1))
        first = arith.muli(arith.shrui(thread, i32_of(5)), i32_of(count))
        llvm.store(_across_lanes(sums, thread), pointer_to(scratch, arith.addi(first, own)))
        nvvm.barrier()
        of_warps = [llvm.load(f32, pointer_to(scratch, arith.addi(own, i32_of(i * count)))) for i in range(_WARPS)]
        # The next sums are given the same memory.
        nvvm.barrier()
        while len(of_warps) > 1:
            of_warps = [*of_warps[2:], arith.addf(*of_warps[:2])]
        totals = (
            nvvm.shfl_sync(i32_of(-1), of_warps[0], i32_of(i), i32_of(31), nvvm.ShflKind.idx) for i in range(len(tiles))
        )
        return [mgpu.FragmentedArray.splat(total, ()) for total in totals]

    tiles = [laid_out(pair, p.layout) for pair in pairs]
    shared = plgpu.SMEM((_WARPS * count,), jnp.float32)
    return pl.run_scoped(lambda scratch: add_up(scratch, tiles), shared)


def _own_dot(a: Any, b: Any) -> ir.Value:
    total = mgpu.c(0, a.mlir_dtype)
    for left, right in zip(a.registers.flat, b.registers.flat, strict=True):
        for lane in range(a.layout.vector_length):
            total = math.fma(lane_of(left, lane), lane_of(right, lane), total)
    return total


def _across_lanes(sums: list[ir.Value], thread: ir.Value) -> ir.Value:
    """At each step a lane hands half of its sums to its partner, until it has only one."""
    for bit in (1, 2, 4, 8, 16):
        is_upper = arith.cmpi(arith.CmpIPredicate.ne, arith.andi(thread, i32_of(bit)), i32_of(0))
        halves = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [
            arith.addf(arith.select(is_upper, b, a), mgpu.utils.shfl_bfly(arith.select(is_upper, a, b), bit))
            for a, b in halves
        ]
    return sums[0]
