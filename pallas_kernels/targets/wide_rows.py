"""Rows that are too wide for one warpgroup. On Hopper several share a row, and elsewhere a program has all of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, nvvm

from .base import Ref, Target, next_power_of_2, spread
from .mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram
from .mosaic_memory import laid_out, lane_of, pointer_to

# A warpgroup's tiles are multiples of the first. It takes more than the second only if there are the most warpgroups.
_UNIT, _SHARE, _MOST_WARPGROUPS = 1024, 2048, 4
_WARPS = 4
_NARROW = 2048


class Shares(NamedTuple):
    """How many warpgroups share a row, and the columns of each."""

    count: int  # type: ignore[assignment]
    columns: int
    # Whether sums are scalars, which only a wide row on Hopper has.
    is_wide: bool = False

    @staticmethod
    def of(target: Target, width: int) -> "Shares":
        if not isinstance(target, MosaicGpu) or width <= _NARROW:
            return Shares(1, width)
        columns = _UNIT * pl.cdiv(width, _UNIT * min(pl.cdiv(width, _SHARE), _MOST_WARPGROUPS))
        return Shares(pl.cdiv(width, columns), min(columns, width), is_wide=True)

    def on(self, target: Target) -> Target:
        """The target that launches this many warpgroups."""
        return dataclasses.replace(target, warpgroups=self.count) if isinstance(target, MosaicGpu) else target

    def own(self, rows: Ref) -> Ref:
        """This warpgroup's columns."""
        return (
            rows.at[:, pl.ds(lax.axis_index(WARPGROUP_AXIS) * self.columns, self.columns)] if self.count > 1 else rows
        )

    def dots(self, p: Any, pairs: Sequence[tuple[Array, Array]]) -> list[Array]:
        """The sums of products along whole rows, for up to 32 pairs of float32 tiles."""
        return _dots(p, pairs, self.count) if self.is_wide else [jnp.sum(a * b, 1) for a, b in pairs]

    def spread(self, sums: Array, like: Array) -> Array:
        """Broadcast what comes of `dots` to a tile."""
        return jnp.full_like(like, sums) if self.is_wide else spread(sums, like)


def _dots(p: MosaicProgram, pairs: Sequence[tuple[Array, Array]], warpgroups: int) -> list[Array]:
    """As scalars. All the sums share their shuffles and barriers."""
    count, warps = next_power_of_2(len(pairs)), _WARPS * warpgroups
    scalar = plgpu.ShapeDtypeStruct((), jnp.float32, layout=plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [[p.layout] * 2] * len(pairs)), return_type=[scalar] * len(pairs))
    def add_up(_: Any, scratch: ir.Value, tiles: list[list[Any]]) -> list[mgpu.FragmentedArray]:
        thread, f32 = mgpu.thread_idx(), ir.F32Type.get()
        sums = [_own_dot(*pair) for pair in tiles] + [mgpu.c(0, f32)] * (count - len(tiles))
        # A lane ends with the sum that its low bits name.
        own = arith.andi(thread, _int(count - 1))
        first = arith.muli(arith.shrui(thread, _int(5)), _int(count))
        llvm.store(_across_lanes(sums, thread), pointer_to(scratch, arith.addi(first, own)))
        nvvm.barrier()
        of_warps = [llvm.load(f32, pointer_to(scratch, arith.addi(own, _int(i * count)))) for i in range(warps)]
        # The next sums are given the same memory.
        nvvm.barrier()
        while len(of_warps) > 1:
            of_warps = [*of_warps[2:], arith.addf(*of_warps[:2])]
        totals = (
            nvvm.shfl_sync(_int(-1), of_warps[0], _int(i), _int(31), nvvm.ShflKind.idx) for i in range(len(tiles))
        )
        return [mgpu.FragmentedArray.splat(total, ()) for total in totals]

    tiles = [laid_out(pair, p.layout) for pair in pairs]
    shared = plgpu.SMEM((warps * count,), jnp.float32)
    return pl.run_scoped(
        lambda scratch: add_up(scratch, tiles), shared, collective_axes=WARPGROUP_AXIS if warpgroups > 1 else ()
    )


def _own_dot(a: mgpu.FragmentedArray, b: mgpu.FragmentedArray) -> ir.Value:
    total = mgpu.c(0, a.mlir_dtype)
    for left, right in zip(a.registers.flat, b.registers.flat, strict=True):
        for lane in range(a.layout.vector_length):
            total = math.fma(lane_of(left, lane), lane_of(right, lane), total)
    return total


def _across_lanes(sums: list[ir.Value], thread: ir.Value) -> ir.Value:
    """At each step a lane hands half of its sums to its partner, until it has only one."""
    for bit in (1, 2, 4, 8, 16):
        is_upper = arith.cmpi(arith.CmpIPredicate.ne, arith.andi(thread, _int(bit)), _int(0))
        halves = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [
            arith.addf(arith.select(is_upper, b, a), mgpu.utils.shfl_bfly(arith.select(is_upper, a, b), bit))
            for a, b in halves
        ]
    return sums[0]


def _int(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))
