"""Counting and looking up within a warpgroup, through shared memory.

Thread `t` holds entries `t`, `128 + t`, ... of a list, one in each register. Every function ends on a barrier, since
the next may be given the same shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, nvvm

from .mosaic_memory import i32_of, laid_out, lane_of, vector_of

_THREADS, _LANES, _WARPS = 128, 32, 4

type Registers = list[ir.Value]


def histogram(layout: Any, keys: Array, bins: int) -> Array:
    """Sums of integers do not depend on their order, so atomics will do."""

    def count(shared: _Shared, keys: Registers) -> Registers:
        for entry in _own_entries(bins):
            shared.store(entry, i32_of(0))
        mgpu.warpgroup_barrier()
        for key in keys:
            with mgpu.when(_below(key, i32_of(bins))):
                shared.update(llvm.AtomicBinOp.add, key, i32_of(1))
        mgpu.warpgroup_barrier()
        return [shared.load(entry) for entry in _own_entries(bins)]

    return _run(count, layout, [keys], size=bins, words=bins)


def take(layout: Any, table: Array, index: Array) -> Array:
    """An index outside the table reads its last entry."""
    size = table.shape[1]

    def look_up(shared: _Shared, table: Registers, index: Registers) -> Registers:
        for entry, value in zip(_own_entries(size), table, strict=True):
            shared.store(entry, value)
        mgpu.warpgroup_barrier()
        return [shared.load(arith.minui(entry, i32_of(size - 1))) for entry in index]

    return _run(look_up, layout, [table, index], size=index.shape[1], words=size)


def prefix_sum(layout: Any, values: Array) -> Array:
    """Each warp sums its runs of 32 by shuffles, then adds the totals of the runs before."""

    def scan(shared: _Shared, values: Registers) -> Registers:
        warp, lane = _warp_and_lane()
        sums = [_sum_across_lanes(value, lane) for value in values]
        with mgpu.when(_below(i32_of(_LANES - 2), lane)):
            for register, total in enumerate(sums):
                shared.store(arith.addi(i32_of(_WARPS * register), warp), total)
        mgpu.warpgroup_barrier()
        results, carried = [], i32_of(0)
        for register, result in enumerate(sums):
            result = arith.addi(result, carried)
            for other in range(_WARPS):
                total = shared.load(i32_of(_WARPS * register + other))
                result = arith.addi(result, arith.select(_below(i32_of(other), warp), total, i32_of(0)))
                carried = arith.addi(carried, total)
            results.append(result)
        return results

    return _run(scan, layout, [values], size=values.shape[1], words=values.shape[1] // _LANES)


def rank(layout: Any, keys: Array, bins: int) -> Array:
    """Each key has a mask of 128 bits. A thread sets its own bit there, and counts the bits below."""

    def count_earlier(shared: _Shared, keys: Registers) -> Registers:
        [key], (warp, lane) = keys, _warp_and_lane()
        first = arith.muli(arith.minui(key, i32_of(bins)), i32_of(_WARPS))
        mask, bit = [arith.addi(first, i32_of(word)) for word in range(_WARPS)], arith.shli(i32_of(1), lane)
        for word in mask:
            shared.store(word, i32_of(0))
        mgpu.warpgroup_barrier()
        with mgpu.when(_below(key, i32_of(bins))):
            shared.update(llvm.AtomicBinOp._or, arith.addi(first, warp), bit)
        mgpu.warpgroup_barrier()
        earlier = i32_of(0)
        for other, word in enumerate(mask):
            lanes = arith.select(_below(warp, i32_of(other)), i32_of(0), arith.subi(bit, i32_of(1)))
            lanes = arith.select(_below(i32_of(other), warp), i32_of(-1), lanes)
            earlier = arith.addi(earlier, math.ctpop(arith.andi(shared.load(word), lanes)))
        return [earlier]

    return _run(count_earlier, layout, [keys], size=_THREADS, words=_WARPS * (bins + 1))


class _Shared:
    """Words of shared memory."""

    def __init__(self, ref: ir.Value) -> None:
        self._base, self._word = mgpu.utils.memref_ptr(ref), ref.type.element_type

    def load(self, index: ir.Value) -> ir.Value:
        return llvm.load(self._word, self._pointer(index))

    def store(self, index: ir.Value, value: ir.Value) -> None:
        llvm.store(value, self._pointer(index))

    def update(self, operation: Any, index: ir.Value, value: ir.Value) -> None:
        llvm.atomicrmw(operation, self._pointer(index), value, llvm.AtomicOrdering.monotonic, syncscope="block")

    def _pointer(self, index: ir.Value) -> ir.Value:
        return mgpu.utils.getelementptr(self._base, [index], self._word)


def _run(function: Callable[..., Registers], layout: Any, lists: Sequence[Array], *, size: int, words: int) -> Array:
    """Call `function(shared memory, *each list's registers)`, which returns the registers of a list of `size`."""
    fragments = layout.to_mgpu()
    result_type = plgpu.ShapeDtypeStruct((1, size), jnp.int32, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [layout] * len(lists)), return_type=result_type)
    def inlined(_: Any, scratch: ir.Value, lists: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        unpacked = ([lane_of(register, 0) for register in each.registers.flat] for each in lists)
        results = function(_Shared(scratch), *unpacked)
        mgpu.warpgroup_barrier()
        registers = np.empty(fragments.registers_shape((1, size)), dtype=object)
        for place, result in zip(np.ndindex(registers.shape), results, strict=True):
            registers[place] = vector_of([result])
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments, _is_signed=True)

    return pl.run_scoped(lambda scratch: inlined(scratch, laid_out(lists, layout)), plgpu.SMEM((words,), jnp.int32))


def _sum_across_lanes(value: ir.Value, lane: ir.Value) -> ir.Value:
    for distance in (1, 2, 4, 8, 16):
        lower = nvvm.shfl_sync(i32_of(-1), value, i32_of(distance), i32_of(0), nvvm.ShflKind.up)
        value = arith.addi(value, arith.select(_below(lane, i32_of(distance)), i32_of(0), lower))
    return value


def _own_entries(size: int) -> Registers:
    return [arith.addi(mgpu.thread_idx(), i32_of(first)) for first in range(0, size, _THREADS)]


def _warp_and_lane() -> tuple[ir.Value, ir.Value]:
    return arith.divui(mgpu.thread_idx(), i32_of(_LANES)), arith.remui(mgpu.thread_idx(), i32_of(_LANES))


def _below(a: ir.Value, b: ir.Value) -> ir.Value:
    """Unsigned, so a negative key is below no bound."""
    return arith.cmpi(arith.CmpIPredicate.ult, a, b)
