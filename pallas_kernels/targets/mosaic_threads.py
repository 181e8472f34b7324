"""Work thread by thread on Mosaic GPU: every tile is `[1, 128]`, and holds one register of each thread."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from .base import LIST, Ref, Scalar
from .gpu import Access
from .mosaic import MosaicProgram
from .mosaic_memory import lane_of, operands_of, pointer_to, runs_of, vector_of

# One register of each thread, or a constant.
type Register = Array | int | float

# PTX's constraint for each kind of dtype.
_LETTERS = {"b": "b", "i": "r", "f": "f"}


class Place(NamedTuple):
    """Each thread's own element of a ref."""

    ref: Ref
    indices: tuple[Scalar, ...]
    is_shared: bool = False


def instruction(
    p: MosaicProgram,
    code: str,
    operands: Sequence[Register | Place],
    results: Sequence[Any] = (),
    *,
    in_order: bool = False,
) -> list[Array]:
    """Run PTX whose first operands are its int32 or float32 `results`. A place stands for its address.

    The compiler may move or drop it, unless it is `in_order` or has a place.
    """
    tiles = [each for each in operands if isinstance(each, Array)]
    accesses = [Access(each.ref, LIST, each.indices, None, 1, 1) for each in operands if isinstance(each, Place)]
    wheres = [operands_of(access, p.layout) for access in accesses]
    in_order, fragments = in_order or bool(accesses), p.layout.to_mgpu()
    letters = ["=" + _letter(dtype) for dtype in results] + [*map(_letter, operands)] + ["~{memory}"] * in_order

    @plgpu.inline_mgpu(
        arg_types=([p.layout] * len(tiles), [plgpu.RefType()] * len(accesses), [types for _, types in wheres]),
        return_type=[plgpu.ShapeDtypeStruct(LIST, dtype, layout=p.layout) for dtype in results],
    )
    def run(_: Any, tiles: list[Any], refs: list[ir.Value], wheres: list[Any]) -> list[Any]:
        [register] = np.ndindex(fragments.registers_shape(LIST))
        next_tiles, next_places = iter(tiles), zip(accesses, refs, wheres, strict=True)

        def value_of(operand: Register | Place) -> ir.Value:
            if isinstance(operand, Array):
                return lane_of(next(next_tiles).registers.item(), 0)
            if not isinstance(operand, Place):
                return mgpu.c(
                    operand, mgpu.utils.dtype_to_ir_type(jnp.float32 if isinstance(operand, float) else jnp.int32)
                )
            access, ref, where = next(next_places)
            [(offset, _, _)] = runs_of(access, fragments, ref, where, register)
            pointer = pointer_to(ref, offset)
            return pointer if operand.is_shared else llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer)

        values = _inline(code, [*map(value_of, operands)], results, ",".join(letters), in_order)
        return [_tile(fragments, value) for value in values]

    return run(tiles, [access.ref for access in accesses], [where for where, _ in wheres])


def load_words(p: MosaicProgram, source: Place, offset: int = 0, *, once: bool = False) -> list[Array]:
    """16 aligned bytes, `offset` bytes on, as four int32. What is read only `once` leaves L1 to the rest."""
    code = f"ld.global{'.L1::no_allocate' * once}.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];"
    return instruction(p, code, [source], [jnp.int32] * 4)


def load_fp8(p: MosaicProgram, source: Place, count: int) -> list[Array]:
    """One e4m3, or an aligned pair, as float32."""
    [word] = instruction(p, f"ld.global.u{8 * count} $0, [$1];", [source], [jnp.int32])
    code = """{ .reg .b16 low, high; .reg .b32 both;
        cvt.u16.u32 low, $2; cvt.rn.f16x2.e4m3x2 both, low; mov.b32 {low, high}, both;
        cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"""
    return instruction(p, code, [word], [jnp.float32] * 2)[:count]


def prefetch(p: MosaicProgram, source: Place, wanted: Array) -> None:
    """Call an element into L2."""
    instruction(p, "@$1 prefetch.global.L2 [$0];", [source, wanted])


def load_shared(p: MosaicProgram, vector: Ref, index: Array, offset: int) -> Array:
    """`vector[index + offset]`, of float32 in shared memory."""
    place = Place(vector, (index,), is_shared=True)
    return instruction(p, f"ld.shared.f32 $0, [$1+{4 * offset}];", [place], [jnp.float32])[0]


def store_shared(p: MosaicProgram, vector: Ref, index: Array, value: Array, wanted: Array) -> None:
    """Write what `load_shared` reads."""
    instruction(p, "@$2 st.shared.f32 [$0], $1;", [Place(vector, (index,), is_shared=True), value, wanted])


def barrier(p: MosaicProgram) -> None:
    """Wait for all of the program's threads."""
    instruction(p, "bar.sync 0;", [], in_order=True)


def sum_of_lanes(p: MosaicProgram, value: Array, lanes: int) -> Array:
    """Give each aligned run of `lanes` threads the sum of their float32."""
    for bit in range(lanes.bit_length() - 1):
        code = f"shfl.sync.bfly.b32 $0, $1, {1 << bit}, 31, -1;"
        value += instruction(p, code, [value], [jnp.float32], in_order=True)[0]
    return value


def _letter(operand: Any) -> str:
    if isinstance(operand, Place):
        return "r" if operand.is_shared else "l"
    return _LETTERS[jnp.result_type(operand).kind]


def _inline(code: str, values: list[ir.Value], results: Sequence[Any], letters: str, in_order: bool) -> list[ir.Value]:
    types = [mgpu.utils.dtype_to_ir_type(dtype) for dtype in results]
    if len(types) == 1:
        return [llvm.inline_asm(types[0], values, code, letters, has_side_effects=in_order)]
    whole = llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
    made = llvm.inline_asm(whole, values, code, letters, has_side_effects=in_order)
    return [llvm.extractvalue(each, made, [i]) for i, each in enumerate(types)]


def _tile(fragments: Any, value: ir.Value) -> mgpu.FragmentedArray:
    registers = np.full(fragments.registers_shape(LIST), vector_of([value]), object)
    signed = True if isinstance(value.type, ir.IntegerType) else None
    return mgpu.FragmentedArray(_registers=registers, _layout=fragments, _is_signed=signed)
