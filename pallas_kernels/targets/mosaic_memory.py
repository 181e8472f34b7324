"""Masked, vectorized access to main memory, which Pallas does not offer on Mosaic GPU.

Each thread moves the elements that the layout gives it, in runs of up to 16 bytes. Only the first index of each run is
used, and the compiler drops the arithmetic behind the others.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from .gpu import Access


def gather(access: Access, layout: Any) -> Sequence[Array]:
    """Load the tiles of `access` in `layout`."""
    where, where_types = operands_of(access, layout)
    tile_type = plgpu.ShapeDtypeStruct(access.shape, access.ref.dtype, layout=layout)
    fragments = layout.to_mgpu()

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types), return_type=[tile_type] * access.ways)
    def load(_: Any, ref: ir.Value, where: Any) -> list[mgpu.FragmentedArray]:
        element, itemsize = _as_llvm(ref.type.element_type), access.ref.dtype.itemsize
        registers = np.empty((access.ways, *fragments.registers_shape(access.shape)), dtype=object)
        for place in np.ndindex(registers.shape[1:]):
            elements = []
            for offset, valid, run in runs_of(access, fragments, ref, where, place):
                count = max(run // access.repeat, 1)
                run_type = ir.VectorType.get((count,), element)
                if access.remote and valid is not None and count * itemsize > 1:
                    loaded = vector.bitcast(run_type, _load_if(valid, pointer_to(ref, offset), count * itemsize))
                else:
                    # A masked run reads element 0. With no branch, all of a thread's loads are in flight at once.
                    offset = offset if valid is None else arith.select(valid, offset, mgpu.c(0, offset.type))
                    loaded = llvm.load(run_type, pointer_to(ref, offset), alignment=count * itemsize)
                    loaded = loaded if valid is None else arith.select(valid, loaded, mgpu.c(0, run_type))
                elements += [lane_of(loaded, lane // access.repeat) for lane in range(run)]
            for way in range(access.ways):
                packed = vector_of(elements[way :: access.ways])
                as_stored = ir.VectorType.get(packed.type.shape, ref.type.element_type)
                registers[way][place] = packed if packed.type == as_stored else vector.bitcast(as_stored, packed)
        signed = mgpu.utils.is_signed(access.ref.dtype)
        return [mgpu.FragmentedArray(_registers=way, _layout=fragments, _is_signed=signed) for way in registers]

    return load(access.ref, where)


def scatter(access: Access, layout: Any, tiles: Sequence[Array]) -> None:
    """Store `tiles`, which are in `layout`, or scalars."""
    where, where_types = operands_of(access, layout)
    fragments = layout.to_mgpu()
    # LLVM knows fp8 only as bytes.
    tiles = [
        lax.bitcast_convert_type(tile, jnp.uint8) if tile.dtype.name.startswith("float8") else tile for tile in tiles
    ]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), where_types, _types(tiles, layout)))
    def store(_: Any, ref: ir.Value, where: Any, ways: list[mgpu.FragmentedArray]) -> None:
        for place in np.ndindex(fragments.registers_shape(access.shape)):
            elements = (element_of(way, place, lane) for lane in range(fragments.vector_length) for way in ways)
            for offset, valid, run in runs_of(access, fragments, ref, where, place):
                packed, size = vector_of([next(elements) for _ in range(run)]), run * access.ref.dtype.itemsize
                if valid is None:
                    llvm.store(packed, pointer_to(ref, offset), alignment=size)
                else:
                    _store_if(valid, pointer_to(ref, offset), packed, size)

    store(access.ref, where, laid_out(tiles, layout))


def _load_if(valid: ir.Value, pointer: ir.Value, size: int) -> ir.Value:
    """A predicated load of `size` bytes, at least 2, as a vector of words. It gives zeros otherwise."""
    bits = min(8 * size, 32)
    count, word = 8 * size // bits, ir.IntegerType.get_signless(bits)
    registers = [f"${i}" for i in range(count)]
    loaded = llvm.inline_asm(
        llvm.StructType.get_literal([word] * count) if count > 1 else word,
        [valid, llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer)],
        "".join(f"mov.b{bits} {register}, 0;" for register in registers)
        + f"@${count} ld.global{f'.v{count}' if count > 1 else ''}.b{bits} {{{', '.join(registers)}}}, [${count + 1}];",
        ("=r," if bits == 32 else "=h,") * count + "b,l",
        has_side_effects=True,
    )
    return vector_of([llvm.extractvalue(word, loaded, [i]) for i in range(count)] if count > 1 else [loaded])


def _store_if(valid: ir.Value, pointer: ir.Value, packed: ir.Value, size: int) -> None:
    """A predicated store of `size` bytes. LLVM would branch around each, and redo its address inside."""
    bits = min(8 * size, 32)
    count = 8 * size // bits
    words = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(bits)), packed)
    registers = ", ".join(f"${2 + word}" for word in range(count))
    llvm.inline_asm(
        ir.Type.parse("!llvm.void"),
        [valid, llvm.addrspacecast(llvm.PointerType.get(address_space=1), pointer)]
        + [lane_of(words, word) for word in range(count)],
        f"@$0 st.global{f'.v{count}' if count > 1 else ''}.b{bits} [$1], {{{registers}}};",
        "b,l" + (",r" if bits == 32 else ",h") * count + ",~{memory}",
        has_side_effects=True,
    )


def operands_of(access: Access, layout: Any) -> tuple[Any, Any]:
    """The indices and mask of `access` as `inline_mgpu` takes them, and their types."""
    index = laid_out([jnp.int32(entry) for entry in access.indices], layout)
    if access.mask is None:
        return (index, None), (_types(index, layout), None)
    return (index, *laid_out([access.mask], layout)), (_types(index, layout), layout)


def laid_out(values: Sequence[Array], layout: Any) -> list[Array]:
    """Fit for `inline_mgpu`. It would be handed a tile that folds to a constant as one number, and fail to compile."""
    return [plgpu.layout_cast(value, layout) if value.ndim else value for value in values]


def _types(values: Sequence[Array], layout: Any) -> list[Any]:
    return [layout if value.ndim else plgpu.Layout.WG_SPLAT(()) for value in values]


def runs_of(
    access: Access, fragments: Any, ref: ir.Value, where: Any, place: tuple[int, ...]
) -> Iterator[tuple[ir.Value, ir.Value | None, int]]:
    """The 64-bit offset, mask and length of each run in one register."""
    index, mask = where
    i64 = ir.IntegerType.get_signless(64)
    strides, _ = ref.type.get_strides_and_offset()
    elements = fragments.vector_length * access.ways
    run = min(access.run, elements)
    for first in range(0, elements, run):
        lane, way = divmod(first, access.ways)
        offset = mgpu.c(way, i64)
        for entry, stride in zip(index, strides, strict=True):
            offset = arith.addi(
                offset, arith.muli(arith.extsi(i64, element_of(entry, place, lane)), mgpu.c(stride, i64))
            )
        yield offset, None if mask is None else element_of(mask, place, lane), run


def i32_of(value: int) -> ir.Value:
    """A constant of 32 bits."""
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def element_of(value: Any, place: tuple[int, ...], lane: int) -> ir.Value:
    """One element of a tile's register, or a scalar."""
    if isinstance(value, ir.Value):
        return value
    return lane_of(value.registers[place], lane) if value.shape else value.registers.item()


def lane_of(register: Any, lane: int) -> ir.Value:
    """One element of a vector register."""
    return vector.extract(register, dynamic_position=[], static_position=ir.DenseI64ArrayAttr.get([lane]))


def vector_of(elements: list[ir.Value]) -> ir.Value:
    """Pack elements into a vector register."""
    packed = llvm.mlir_undef(ir.VectorType.get((len(elements),), elements[0].type))
    for lane, element in enumerate(elements):
        packed = llvm.insertelement(packed, element, i32_of(lane))
    return packed


def pointer_to(ref: ir.Value, offset: ir.Value) -> ir.Value:
    """The address of an element."""
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [offset], _as_llvm(ref.type.element_type))


def _as_llvm(element: ir.Type) -> ir.Type:
    """LLVM knows fp8 only as bytes."""
    return ir.IntegerType.get_signless(8) if mgpu.utils.bitwidth(element) == 8 else element
