"""What the prefill kernel's producer does that Pallas has no words for. Each is called by a whole warpgroup."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from ..targets import mosaic_memory
from ..targets.base import Ref, divide, iota
from ..targets.gpu import Access, View
from ..targets.mosaic import MosaicProgram, swizzled_type
from ..targets.mosaic_warps import WARPS
from ..targets.pages import Span

# The 16-bit elements that a thread moves at once, and those in a row of the widest swizzle.
_RUN, _STRIP = 8, 64


def own_warp() -> Array:
    """A thread's warp, within its warpgroup."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=plgpu.Layout.WG_SPLAT(())))
    def warp(_: Any) -> mgpu.FragmentedArray:
        return mgpu.FragmentedArray.splat(mgpu.utils.warp_idx(sync=True), (), is_signed=True) % WARPS

    return warp()


def draw_ticket(counter: Ref, ticket: Ref) -> None:
    """Add 1 to a `counter` in main memory, and leave what it held in shared memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: ir.Value, ticket: ir.Value) -> None:
        first = mgpu.utils.single_thread_predicate(mgpu.utils.ThreadSubset.WARPGROUP)
        operands = [first, mgpu.utils.memref_ptr(counter), mgpu.utils.memref_ptr(ticket)]
        mgpu.warpgroup_barrier()
        _emit("{ .reg .b32 n; @$0 atom.relaxed.gpu.add.s32 n, [$1], 1; @$0 st.shared.b32 [$2], n; }", "b,l,r", operands)
        mgpu.warpgroup_barrier()

    draw(counter, ticket)


def copy_queries(q: View, kv_head: Array, first_row: Array, end_row: Array, ring: Ref, slot: Array) -> None:
    """Start copying packed rows into a slot of a `swizzled` ring. Those from `end_row` on arrive as zeros.

    A token's heads may straddle two tiles, which the copy engine cannot express. So the threads copy them.
    """
    shape, group, layout = ring.shape[1:], q.shape[2], _layout_for(ring)
    row = first_row + iota(shape, 0)
    index = (divide(row, group), kv_head, lax.rem(row, group) if group > 1 else 0, iota(shape, 1))
    access = Access(q.ref, shape, index, row < end_row, _RUN, ways=1)
    where, where_types = mosaic_memory.operands_of(access, layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types, swizzled_type(ring), layout))
    def start(_: Any, far: ir.Value, where: Any, near: ir.Value, offsets: Any) -> None:
        i32, in_main_memory = ir.IntegerType.get_signless(32), llvm.PointerType.get(address_space=1)
        for place in np.ndindex(offsets.registers.shape):
            [(offset, valid, _)] = mosaic_memory.runs_of(access, offsets.layout, far, where, place)
            origin = llvm.addrspacecast(in_main_memory, mosaic_memory.pointer_to(far, offset))
            target = mosaic_memory.pointer_to(near, mosaic_memory.element_of(offsets, place, 0))
            read = arith.select(valid, mgpu.c(16, i32), mgpu.c(0, i32))
            _emit("cp.async.cg.shared.global [$0], [$1], 16, $2;", "r,l,r", [target, origin, read])

    start(q.ref, where, ring, _offsets_in(ring, slot))


def clear_unused(ring: Ref, slot: Array, span: Span) -> None:
    """Write zeros over the rows of a slot that `span` does not hold."""
    layout = _layout_for(ring)

    @plgpu.inline_mgpu(arg_types=(swizzled_type(ring), layout, layout))
    def clear(_: Any, near: ir.Value, offsets: Any, used: Any) -> None:
        for place in np.ndindex(offsets.registers.shape):
            target = mosaic_memory.pointer_to(near, mosaic_memory.element_of(offsets, place, 0))
            operands = [mosaic_memory.element_of(used, place, 0), target]
            _emit("@!$0 st.shared.v4.b32 [$1], {0, 0, 0, 0};", "b,r", operands)

    clear(ring, _offsets_in(ring, slot), span.holds(iota(ring.shape[1:], 0)))
    plgpu.commit_smem()


def _layout_for(ring: Ref) -> Any:
    return MosaicProgram((), (ring.shape[1], math.gcd(ring.shape[2], _STRIP)), _RUN).layout


def _offsets_in(ring: Ref, slot: Array) -> Array:
    """Where each element of a slot lies. Tiles of 8 rows are as wide as the swizzle, which reorders their runs."""
    shape = ring.shape[1:]
    row, column, width = iota(shape, 0), iota(shape, 1), math.gcd(shape[1], _STRIP)
    tile = (row >> 3) * (shape[1] // width) + (column >> width.bit_length() - 1)
    plain = (tile * 8 + (row & 7)) * width + (column & width - 1)
    return slot * math.prod(shape) + (plain ^ (plain >> 3 & width - _RUN))


def _emit(instruction: str, constraints: str, operands: Sequence[ir.Value]) -> None:
    llvm.inline_asm(
        ir.Type.parse("!llvm.void"), operands, instruction, f"{constraints},~{{memory}}", has_side_effects=True
    )
