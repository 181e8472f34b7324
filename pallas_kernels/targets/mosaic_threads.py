"""Work thread by thread on Mosaic GPU: every tile is `[1, 128]`, and holds one register of each thread."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from .base import LIST, Ref, Scalar
from .gpu import Access
from .mosaic import WARPGROUP_AXIS, MosaicProgram
from .mosaic_memory import lane_of, operands_of, pointer_to, runs_of, vector_of

# One register of each thread, or a constant.
type Register = Array | int | float

_LANES = 32


class Place(NamedTuple):
    """Each thread's own element of a ref."""

    ref: Ref
    index: tuple[Scalar, ...]  # type: ignore[assignment]
    is_shared: bool = False


def instruction(p: MosaicProgram, code: str, operands: Sequence[Register], results: Sequence[Any]) -> list[Array]:
    """Run PTX that makes int32 or float32 `results` from `operands`, and has no other effect."""
    tiles = [each for each in operands if isinstance(each, Array)]
    letters = ["f" if jnp.result_type(each) == jnp.float32 else "r" for each in (*results, *operands)]
    constraints = ",".join("=" * (i < len(results)) + letter for i, letter in enumerate(letters))

    @plgpu.inline_mgpu(arg_types=([p.layout] * len(tiles),), return_type=[_typed(p, dtype) for dtype in results])
    def run(_: Any, tiles: list[Any]) -> list[Any]:
        own, types = map(_own, tiles), [mgpu.utils.dtype_to_ir_type(dtype) for dtype in results]
        values = [next(own) if isinstance(each, Array) else _constant(each) for each in operands]
        if len(types) == 1:
            return [_tile(p, llvm.inline_asm(types[0], values, code, constraints))]
        made = llvm.inline_asm(llvm.StructType.get_literal(types), values, code, constraints)
        return [_tile(p, llvm.extractvalue(kind, made, [i])) for i, kind in enumerate(types)]

    return run(tiles)


def load_words(p: MosaicProgram, source: Place) -> list[Array]:
    """16 aligned bytes, as four int32."""
    space = "shared" if source.is_shared else "global"
    return _access(p, f"ld.{space}.v4.b32 {{$0, $1, $2, $3}}, [$4];", [source], words=4)


def prefetch(p: MosaicProgram, source: Place) -> None:
    """Call an element into L2."""
    _access(p, "prefetch.global.L2 [$0];", [source])


def start_copy(p: MosaicProgram, source: Place, destination: Place, wanted: Array) -> None:
    """Start copying 16 aligned bytes into shared memory. Only this thread may read them, so it needs no barrier."""
    _access(p, "@$2 cp.async.cg.shared.global [$1], [$0], 16;", [source, destination], [wanted])


def end_batch(unfinished: int | None = None) -> None:
    """Close this thread's batch of copies. With `unfinished`, wait until only so many of the latest batches are."""
    wait = "" if unfinished is None else f" cp.async.wait_group {unfinished};"
    plgpu.inline_mgpu()(lambda _: mgpu.utils.inline_ptx("cp.async.commit_group;" + wait))()


def with_shared[T](body: Callable[[Ref], T], words: int, dtype: Any, warps: int) -> T:
    """Run `body` with a vector in shared memory, which a program's `warps` all see."""
    return pl.run_scoped(body, plgpu.SMEM((words,), dtype), collective_axes=WARPGROUP_AXIS if warps > 4 else ())


def sum_over_warps(p: MosaicProgram, fours: Sequence[Sequence[Array]], warps: int) -> list[Array]:
    """Add up float32 registers over all of a program's warps, in order. Of each four, warp `w` gets number `w % 4`."""
    tiles = [tile for four in fours for tile in four]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [p.layout] * len(tiles)), return_type=[_typed(p, jnp.float32)] * len(fours)
    )
    def add(_: Any, shared: ir.Value, tiles: list[Any]) -> list[Any]:
        thread, threads = mgpu.thread_idx(), warps * _LANES
        for i, tile in enumerate(tiles):
            llvm.store(_own(tile), pointer_to(shared, arith.addi(thread, _constant(i * threads))))
        gpu.barrier()
        lane, warp = arith.remui(thread, _constant(_LANES)), arith.divui(thread, _constant(_LANES))
        first = arith.addi(lane, arith.muli(arith.remui(warp, _constant(4)), _constant(threads)))
        totals = []
        for four in range(len(fours)):
            total = _constant(-0.0)
            for other in range(warps):
                place = arith.addi(first, _constant(4 * four * threads + other * _LANES))
                total = arith.addf(total, llvm.load(total.type, pointer_to(shared, place)))
            totals.append(_tile(p, total))
        return totals

    return with_shared(lambda shared: add(shared, tiles), len(tiles) * warps * _LANES, jnp.float32, warps)


def _access(
    p: MosaicProgram, code: str, places: Sequence[Place], flags: Sequence[Array] = (), words: int = 0
) -> list[Array]:
    """Run PTX whose operands are the int32 results, the addresses and the flags."""
    accesses = [Access(place.ref, LIST, place.index, None, run=1, ways=1) for place in places]
    wheres, where_types = zip(*(operands_of(access, p.layout) for access in accesses), strict=True)
    types, fragments = ([plgpu.RefType()] * len(places), where_types, [p.layout] * len(flags)), p.layout.to_mgpu()
    letters = "".join("r" if place.is_shared else "l" for place in places) + "b" * len(flags)

    @plgpu.inline_mgpu(arg_types=types, return_type=[_typed(p, jnp.int32)] * words)
    def run(_: Any, refs: list[ir.Value], wheres: Any, flags: list[Any]) -> list[Any]:
        [register], addresses = np.ndindex(fragments.registers_shape(LIST)), []
        for place, access, ref, where in zip(places, accesses, refs, wheres, strict=True):
            [(offset, _, _)] = runs_of(access, fragments, ref, where, register)
            pointer = pointer_to(ref, offset)
            in_global = llvm.PointerType.get(address_space=1)
            addresses.append(pointer if place.is_shared else llvm.addrspacecast(in_global, pointer))
        return [_tile(p, word) for word in _with_effects(code, [*addresses, *map(_own, flags)], letters, words)]

    return run([place.ref for place in places], wheres, list(flags))


def _with_effects(code: str, operands: list[ir.Value], letters: str, words: int) -> list[ir.Value]:
    i32 = ir.IntegerType.get_signless(32)
    kind = llvm.StructType.get_literal([i32] * words) if words else ir.Type.parse("!llvm.void")
    made = llvm.inline_asm(kind, operands, code, ",".join([*["=r"] * words, *letters]), has_side_effects=True)
    return [llvm.extractvalue(i32, made, [word]) for word in range(words)]


def _typed(p: MosaicProgram, dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct(LIST, dtype, layout=p.layout)


def _constant(value: int | float) -> ir.Value:
    return mgpu.c(value, ir.F32Type.get() if isinstance(value, float) else ir.IntegerType.get_signless(32))


def _own(tile: mgpu.FragmentedArray) -> ir.Value:
    return lane_of(tile.registers.item(), 0)


def _tile(p: MosaicProgram, value: ir.Value) -> mgpu.FragmentedArray:
    layout = p.layout.to_mgpu()
    registers = np.full(layout.registers_shape(LIST), vector_of([value]), object)
    signed = True if isinstance(value.type, ir.IntegerType) else None
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)
