"""The contracts of the ops that turn others' layouts of quantized data into ours. They only move bits."""

from typing import NamedTuple

from ..formats import FP8, SWIZZLE_GROUPS, SWIZZLE_ROWS
from .checks import INDICES, Array, Results, dtype_name, expect, expect_choice, expect_count, output
from .rows import COPYABLE


class Packing(NamedTuple):
    """Where the codes of an `[outputs, inputs]` matrix lie in an array of words.

    Attributes:
        input_axis: which of the array's last two axes runs over the inputs.
        packed_axis: the one along which the words form a stream of bits, the lowest first.
        interleaved: each word has its even codes in its low half and its odd ones in its high half. With 3 bits, three
            words hold ten codes each, and codes 30 and 31 have one bit in each word's bits 15 and 31.
        increment: what to add to a stored code.
    """

    input_axis: int
    packed_axis: int
    interleaved: bool = False
    increment: int = 0

    @property
    def packs_inputs(self) -> bool:
        """Whether a word's codes belong to one output."""
        return self.input_axis == self.packed_axis

    def matrix_shape(self, packed: Array, bits: int) -> tuple[int, int]:
        """The outputs and inputs of `packed`."""
        sizes = list(packed.shape[-2:])
        sizes[self.packed_axis] = sizes[self.packed_axis] * word_bits(packed) // bits
        return sizes[1 - self.input_axis], sizes[self.input_axis]


_PACKINGS = {
    "awq": Packing(0, 1, interleaved=True),
    "gptq": Packing(0, 0),
    "exllama": Packing(0, 0, interleaved=True),
    "gptq_zeros": Packing(0, 1),
    "gptq_v1_zeros": Packing(0, 1, increment=1),
    "compressed": Packing(1, 1),
    "compressed_zeros": Packing(1, 0),
}


def repack(
    packed: Array,
    order: Array | None = None,
    *,
    layout: str,
    bits: int,
    to: str = "codes",
    out: Array | None = None,
) -> Results:
    """Move the integer codes of a matrix `[outputs, inputs]` from a checkpoint's packing to that of `quantized_matmul`.

    For zero points, the inputs are the groups. With `n = 32 / bits`, the layouts are:

    - "awq": `[inputs, outputs / n]`, interleaved. Its zero points lie as its weights do.
    - "gptq": `[inputs / n, outputs]`.
    - "exllama": the same after vLLM's `gptq_shuffle`.
    - "gptq_zeros": `[inputs, outputs / n]`.
    - "gptq_v1_zeros": the same, stored 1 too low. Adding that does not wrap.
    - "compressed": `[outputs, inputs / n]`, as compressed-tensors has its weights.
    - "compressed_zeros": `[outputs / n, inputs]`, as it has its zero points.

    Args:
        packed: int32 in `layout`, or a stack of such matrices. The "compressed" layouts may also be uint8, with
            `n = 8 / bits`.
        order: int, an entry for each input of the result. Input `i` is then the source's `order[i]`, clamped to those
            that exist. For activation order it is the stable `argsort` of `g_idx`, and `gather_columns` puts the
            activations in the same order.
        layout: one of the above.
        bits: 2, 3, 4 or 8. "awq" has 4 or 8.
        to: "codes", "zeros" or "exllama".
        out: overwritten with the result. It must not overlap `packed`.

    Returns:
        As "codes", uint8 `[outputs, inputs * bits / 8]` with the first code lowest, where 3 bits widen to 4. As
        "zeros", uint8 `[outputs, inputs]`, or int32 if 256 can occur. As "exllama", that layout. A stack stays one.
    """
    source = packing(layout, bits)
    expect_choice("to", to, ("codes", "zeros", "exllama"))
    shape = expect("packed", packed, None, ("int32", "uint8") if source.input_axis else ("int32",))
    if len(shape) not in (2, 3):
        raise ValueError(f"packed must be a matrix or a stack of them, got shape {list(shape)}")
    if shape[source.packed_axis - 2] * word_bits(packed) % bits:
        raise ValueError(f"packed must hold a whole number of {bits}-bit codes, got shape {list(shape)}")
    if source.increment and to != "zeros":
        raise ValueError(f"to must be 'zeros' for the layout {layout!r}, got {to!r}")
    outputs, inputs = source.matrix_shape(packed, bits)
    if order is not None:
        (inputs,) = expect("order", order, ("inputs" if inputs else 0,), INDICES)
    if to == "zeros":
        return (output(out, (*shape[:-2], outputs, inputs), "int32" if source.increment and bits == 8 else "uint8"),)
    field, word = (bits, 32) if to == "exllama" else (bits + (bits == 3), 8)
    if inputs * field % word:
        raise ValueError(f"packed must have inputs that fill whole words of {word} bits, got {inputs}")
    if to == "exllama":
        return (output(out, (*shape[:-2], inputs * field // word, outputs), "int32"),)
    return (output(out, (*shape[:-2], outputs, inputs * field // word), "uint8"),)


def gather_columns(x: Array, indices: Array, *, out: Array | None = None) -> Results:
    """Copy the columns that `indices` names, bit for bit.

    Args:
        x: `[rows, width]`: float, float8, int8, uint8 or int32.
        indices: int `[count]`, which may repeat. One outside `x` gives a column of zeros.
        out: a buffer for the result. It must not overlap `x`.

    Returns:
        `[rows, count]`, in the dtype of `x`.
    """
    rows, _ = expect("x", x, ("rows", "width"), COPYABLE)
    (count,) = expect("indices", indices, ("count",), INDICES)
    return (output(out, (rows, count), dtype_name(x)),)


def unswizzle_scales(
    scales: Array,
    *,
    rows: int,
    offsets: Array | None = None,
    counts: Array | None = None,
    scale_offsets: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Turn one-byte scales from the 128x4 tiles that Blackwell's tensor cores read into a plain matrix.

    Tiles follow one another along the rows. In a tile, element `(r, c)` is byte `r % 32 * 16 + r // 32 * 4 + c`. A
    stack of swizzled matrices is itself one.

    Args:
        scales: fp8 or uint8 `[padded rows, columns]`, multiples of 128 and of 4.
        rows: those of the result. Without `offsets`, at most those of `scales`.
        offsets: int `[groups]`, each group's first row in the result. Groups must not overlap.
        counts: int `[groups]`, how many rows each has. It comes with `offsets`.
        scale_offsets: int `[groups]`, each group's first row in `scales`, rounded down to a multiple of 128. It comes
            with `offsets`. A row that lies outside either array belongs to no group.
        out: overwritten in the rows that belong to a group. Without it, the other rows are 0.

    Returns:
        `[rows, columns]`, in the dtype of `scales`.
    """
    height, columns = expect("scales", scales, ("padded rows", "columns"), (FP8, "uint8"))
    if height % SWIZZLE_ROWS or columns % SWIZZLE_GROUPS:
        raise ValueError(f"scales must be made of whole 128x4 tiles, got shape {[height, columns]}")
    expect_count("rows", rows)
    if offsets is not None or counts is not None or scale_offsets is not None:
        groups = expect("offsets", offsets, ("groups",), INDICES)
        expect("counts", counts, groups, INDICES)
        expect("scale_offsets", scale_offsets, groups, INDICES)
    elif rows > height:
        raise ValueError(f"rows must be at most the {height} of scales, got {rows}")
    return (output(out, (rows, columns), dtype_name(scales)),)


def packing(layout: str, bits: int) -> Packing:
    """Check a layout's name and describe it."""
    expect_choice("layout", layout, tuple(_PACKINGS))
    expect_count("bits", bits)
    if bits not in (allowed := (4, 8) if layout == "awq" else (2, 3, 4, 8)):
        raise ValueError(f"bits must be one of {', '.join(map(str, allowed))} for the layout {layout!r}, got {bits}")
    return _PACKINGS["gptq" if (layout, bits) == ("exllama", 8) else layout]


def word_bits(packed: Array) -> int:
    """The bits in each element of an int32 or uint8 array."""
    return 8 if dtype_name(packed) == "uint8" else 32


OPS = (repack, unswizzle_scales, gather_columns)
