"""From the ways in which vLLM passes quantized operands to the arguments of `quantized_matmul`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contracts import Ops
from ..contracts.checks import FLOATS, INDICES, dtype_name, expect
from ..formats import ELEMENTS, FP8, SWIZZLE_GROUPS, SWIZZLE_ROWS

type Arguments = dict[str, Any]

EIGHT_BITS = {FP8: "fp8", "int8": "int8"}
# The shortest group that a product takes.
_LEAST_GROUP = 16


class WeightType(NamedTuple):
    """One of vLLM's scalar types. One that `needs_zeros` has no offset of its own."""

    element: str
    needs_zeros: bool = False

    @property
    def bits(self) -> int:
        """The bits of a code."""
        return ELEMENTS[self.element].bits

    @staticmethod
    def of(name: str, type_id: int) -> "WeightType":
        """Read an id, whose fields are the exponent's bits, the mantissa's, whether there is a sign, and an offset."""
        fields = (type_id & 0xFF, type_id >> 8 & 0xFF, type_id >> 16 & 1, type_id >> 17 & 0xFFFFFFFF)
        if fields not in _WEIGHT_TYPES:
            known = "uint4, uint4b8, uint8, uint8b128, int4, int8, float8_e4m3fn or float4_e2m1f"
            raise ValueError(f"{name} must be the id of {known}, got {type_id}")
        return _WEIGHT_TYPES[fields]


_WEIGHT_TYPES = {
    (0, 4, 0, 0): WeightType("uint4", needs_zeros=True),
    (0, 4, 0, 8): WeightType("uint4"),
    (0, 8, 0, 0): WeightType("uint8", needs_zeros=True),
    (0, 8, 0, 128): WeightType("uint8"),
    (0, 3, 1, 0): WeightType("int4"),
    (0, 7, 1, 0): WeightType("int8"),
    (4, 3, 1, 0): WeightType("fp8"),
    (2, 1, 1, 0): WeightType("nvfp4"),
}


def given(tensor: Tensor | None) -> Tensor | None:
    """vLLM's layers pass an empty tensor for one that they lack."""
    return None if tensor is None or tensor.is_meta or not tensor.numel() else tensor


def shaped(name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[str]) -> Tensor:
    """A tensor of which vLLM reads only the elements, as `shape`."""
    if math.prod(expect(name, tensor, None, dtypes)) != math.prod(shape):
        raise ValueError(f"{name} must have {math.prod(shape)} elements, got shape {list(tensor.shape)}")
    return tensor.reshape(*shape)


def into(name: str, out: Tensor, *shape: int) -> Arguments:
    """The arguments that make `out` a product's result."""
    expect(name, out, shape, FLOATS)
    return {"out": out, "out_dtype": dtype_name(out)}


def by_row(name: str, x: Tensor, scales: Tensor) -> Arguments:
    """8-bit activations, with one scale or one for each row."""
    rows = 1 if scales.numel() == 1 else len(x)
    x_format = f"{EIGHT_BITS[dtype_name(x)]}:{'tensor' if rows == 1 else 'row'}"
    return {"x": x, "x_format": x_format, "x_scales": shaped(name, scales, (rows, 1), ("float32",))}


def granularity(name: str, groups: int, inputs: int) -> str:
    """The part of a format that says how a row of `inputs` shares its scales."""
    if groups < 1 or inputs % groups or (groups > 1 and inputs // groups % _LEAST_GROUP):
        raise ValueError(f"{name} must cut {inputs} inputs into equal multiples of {_LEAST_GROUP}, got {groups} groups")
    return "row" if groups == 1 else str(inputs // groups)


def as_codes(words: Tensor, element: str) -> Tensor:
    """Rows of words or bytes, as the dtype that `element` has."""
    dtype = getattr(torch, ELEMENTS[element].dtype)
    return (words if words.itemsize == 1 or words.stride(-1) == 1 else words.contiguous()).view(dtype)


def rows_of(backend: Ops, packed: Tensor, bits: int) -> Tensor:
    """The uint8 codes of a matrix in GPTQ's layout. One that is column-major lies as they do already."""
    if packed.stride(0) == 1:
        return packed.T.view(torch.uint8)
    return backend.repack(packed, layout="gptq", bits=bits)


def layout_by_shape(name: str, weight: Tensor, outputs: int, inputs: int, bits: int) -> str:
    """Which layout a matrix, or a stack, is in: "marlin" from our own repacking, "bytes", "gptq" or "awq"."""
    shape = expect(name, weight, None, ("int32", "uint8", "int8", FP8))[-2:]
    layouts: dict[tuple[float, ...], str] = {(outputs, inputs * bits / 8): "bytes"}
    if weight.itemsize > 1:
        layouts = {
            (inputs / 16, outputs * bits / 2): "marlin",
            (inputs * bits / 32, outputs): "gptq",
            (inputs, outputs * bits / 32): "awq",
        }
    if shape not in layouts:
        choices = " or ".join(f"[{down:g}, {across:g}]" for down, across in layouts)
        raise ValueError(f"{name} must end in shape {choices}, got {list(weight.shape)}")
    return layouts[shape]


def codes_in(backend: Ops, weight: Tensor, layout: str, outputs: int, bits: int) -> Tensor:
    """The uint8 codes of weights in a layout that `layout_by_shape` names."""
    if layout == "marlin":
        return weight.flatten(-2).contiguous().view(torch.uint8).unflatten(-1, (outputs, -1))
    return weight.view(torch.uint8) if layout == "bytes" else backend.repack(weight, layout=layout, bits=bits)


def outputs_first(name: str, table: Tensor, outputs: int, *, is_likely: bool) -> Tensor:
    """Scales or zero points as `[..., outputs, groups]`, from either order. `is_likely` settles a square."""
    if table.ndim < 2 or outputs not in table.shape[-2:]:
        raise ValueError(f"{name} must end in shape [groups, {outputs}], got {list(table.shape)}")
    return table if table.shape[-2] == outputs and (is_likely or table.shape[-1] != outputs) else table.mT


def in_groups_of_16(backend: Ops, product: Arguments, g_idx: Tensor) -> Arguments:
    """Put a product's inputs in the order of their groups, which may be of any sizes, as those of a shard are.

    Each group is padded to a multiple of 16 with inputs that are 0, and every 16 get a copy of its scale.
    """
    x, scales, (element, _, *modifiers) = product["x"], product["weight_scales"], product["weight_format"].split(":")
    expect("g_idx", g_idx, (x.shape[1],), INDICES)
    blocks = len(g_idx) // _LEAST_GROUP + scales.shape[1]
    order, groups, used = (x.new_empty(size, dtype=torch.int32) for size in (blocks * _LEAST_GROUP, blocks, 1))
    lists = {"out": order, "out_block_experts": groups, "out_used": used}
    backend.align_routes(g_idx[:, None], experts=scales.shape[1], block_size=_LEAST_GROUP, **lists)
    tables = [name for name in ("weight_scales", "weight_zeros") if product.get(name) is not None]
    return product | {
        "x": backend.gather_columns(x, order),
        "weight": backend.repack(product["weight"], order, layout="compressed", bits=ELEMENTS[element].bits),
        "weight_format": ":".join([element, str(_LEAST_GROUP), *modifiers]),
        **{name: backend.gather_columns(product[name], groups) for name in tables},
    }


def unswizzled(backend: Ops, name: str, scales: Tensor, shape: Sequence[int], element: str) -> Tensor:
    """The plain scales of fp4 codes of `shape`, which may be that of a stack."""
    *stack, rows, width = shape
    groups = scale_groups(width, element)
    padded = (*stack, rows + -rows % SWIZZLE_ROWS, groups + -groups % SWIZZLE_GROUPS)
    tiles = shaped(name, scale_bytes(name, scales, element), padded, (FP8, "uint8")).flatten(0, -2)
    plain = backend.unswizzle_scales(tiles, rows=len(tiles) if stack else rows)
    return (plain.view(padded) if stack else plain)[..., :rows, :groups]


def scale_groups(width: int, element: str) -> int:
    """The scales in a row of `width` bytes of fp4."""
    return -(-2 * width // (ELEMENTS[element].group or 1))


def scale_bytes(name: str, scales: Tensor, element: str) -> Tensor:
    """fp4's scales as their format's dtype. vLLM also holds them as uint8, as words, or as UE8M0."""
    expect(name, scales, None, (FP8, "uint8", "float8_e8m0fnu", "int32"))
    return scales.view(torch.float8_e4m3fn if element == "nvfp4" else torch.uint8)
