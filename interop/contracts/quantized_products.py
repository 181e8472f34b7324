"""Contracts of the products of quantized weights. `docs/quantization.md` has the names of the formats."""

from ..formats import FP8, Format, parse
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, output
from .matmul import expect_weights

# The elements that activations may have.
_X_ELEMENTS = ("fp8", "int8", "nvfp4", "mxfp4")


def quantized_matmul(
    x: Array,
    weight: Array,
    weight_scales: Array,
    bias: Array | None = None,
    *,
    weight_format: str,
    weight_zeros: Array | None = None,
    output_scales: Array | None = None,
    x_format: str | None = None,
    x_scales: Array | None = None,
    x_zeros: Array | None = None,
    weight_sums: Array | None = None,
    offsets: Array | None = None,
    counts: Array | None = None,
    ids: Array | None = None,
    factors: Array | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Results:
    """Compute `x @ weight.T * output_scales + bias` from quantized weights, which are decoded inside the kernel.

    8-bit activations run on the 8-bit tensor cores with weights of their own type, or with integers of up to 4 bits.
    Other weights and their scales may be rounded to the dtype of a float `x`, or else both operands to bfloat16. As the
    one exception, int4 weights with fp8 scales under fp8 activations are rounded to fp8.

    With `offsets` or `ids` there is a weight for each of at most 1024 groups, and the arguments marked `[G, ...]` have
    that first axis. Without either, they lack it.

    Args:
        x: float `[rows, inputs]`, or its codes in `x_format`.
        weight: the codes of `[G, outputs, inputs]`.
        weight_scales: `[G, blocks down, blocks across]`, float or fp8. nvfp4's are fp8 and mxfp4's uint8.
        bias: float `[G, outputs]`.
        weight_format: such as "fp8:row", "fp8:128x128", "uint4:128:asymmetric" or "nvfp4". A group's size must be a
            multiple of 16.
        weight_zeros: uint8, int32 or float, shaped as `weight_scales`, if the format has zero points. Each is
            between 0 and `2 ** bits`, unless the format is additive.
        output_scales: float32 `[G, outputs]` or `[G, 1]`. For nvfp4, 1 over the product of the global scales.
        x_format: fp8 or int8 by "tensor", "row" or a group, or "nvfp4" or "mxfp4".
        x_scales: `[1 or rows, groups across]`, float32 unless the format says otherwise. It comes with `x_format`.
        x_zeros: int32 `[1 or rows, 1]`, the zero points of int8 `x`. It needs `weight_sums`.
        weight_sums: int32 `[G, outputs]`, the sum of each row of int8 codes. Times `x_zeros`, or 1 without those, it is
            taken off the integer sums. Neither operand may have groups.
        offsets: int `[G + 1]`, as in `grouped_matmul`. With `counts`, `[G]`.
        counts: int `[G]`, how many rows each group has from its offset on. Groups must not overlap.
        ids: int `[rows, top_k]`. Row `r` of the result is row `r // top_k` of `x` by weight `ids.flat[r]`. A route
            whose id names no weight belongs to no group.
        factors: float32, shaped as `ids`. Each multiplies its route's result, bias included.
        out_dtype: "float32", "bfloat16" or "float16". If not given, that of a float `x`, or else bfloat16.
        batch_invariant: as in `skinny_matmul`.
        out: overwritten in the rows that belong to a group. Without it, the other rows are 0. It must not overlap `x`.

    Returns:
        `[rows, outputs]`, or `[rows * top_k, outputs]` with `ids`. Sums are float32, or int32 on the int8
        tensor cores. Hopper's fp8 tensor cores keep fewer bits while they sum.
    """
    form, x_form = product_formats(weight_format, x_format)
    if x_form is None:
        rows, inputs = expect("x", x, ("rows", "inputs"), FLOATS)
        if x_scales is not None:
            raise ValueError("x_scales needs an x_format")
    else:
        rows, width = expect("x", x, ("rows", "inputs"), (x_form.element.dtype,))
        inputs = width * x_form.element.per_byte
        expect("x_scales", x_scales, x_form.scales_shape(rows, inputs), (x_form.element.scale_dtype or "float32",))

    if offsets is not None and ids is not None:
        raise ValueError("offsets and ids must not both be given")
    stacked = () if offsets is None and ids is None else ("groups",)
    *groups, outputs, _ = expect_codes("weight", weight, (*stacked, "outputs", inputs), form)
    expect_scales("weight", weight_scales, weight_zeros, output_scales, (*groups, outputs, inputs), form)
    if bias is not None:
        expect("bias", bias, (*groups, outputs), FLOATS)
    if weight_sums is not None:
        if not all(each and each.element.dtype == "int8" and each.columns is None for each in (form, x_form)):
            raise ValueError(f"weight_sums needs int8 operands without groups, got {x_format!r} and {weight_format!r}")
        expect("weight_sums", weight_sums, (*groups, outputs), ("int32",))
    if x_zeros is not None:
        if weight_sums is None:
            raise ValueError("x_zeros needs weight_sums")
        expect("x_zeros", x_zeros, (1 if len(x_zeros) == 1 else rows, 1), ("int32",))

    if offsets is not None:
        expect("offsets", offsets, (groups[0] + (counts is None),), INDICES)
    if counts is not None:
        if offsets is None:
            raise ValueError("counts needs offsets")
        expect("counts", counts, groups, INDICES)
    if ids is not None:
        _, top_k = expect("ids", ids, (rows, "top_k"), INDICES)
        if top_k == 0:
            raise ValueError(f"ids must have at least one route for each row, got shape {[rows, top_k]}")
        rows *= top_k
    if factors is not None:
        if ids is None:
            raise ValueError("factors needs ids")
        expect("factors", factors, ids.shape, ("float32",))
    if out_dtype is not None:
        expect_choice("out_dtype", out_dtype, FLOATS)
    return (output(out, (rows, outputs), out_dtype or ("bfloat16" if x_form else dtype_name(x))),)


def dequantize(
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    format: str,
    out_dtype: str = "bfloat16",
    out: Array | None = None,
) -> Results:
    """Decode a matrix, as `quantized_matmul` does its weights.

    Args:
        codes: those of `[rows, columns]`.
        scales: as `weight_scales` there.
        zeros: as `weight_zeros` there.
        format: as `weight_format` there.
        out_dtype: "float32", "bfloat16" or "float16".
        out: overwritten with the result.

    Returns:
        `[rows, columns]`, computed in float32 and rounded once.
    """
    form = _decodable(format, "format")
    rows, width = expect_weights("codes", codes, ("rows", "columns"), form.element.dtype)
    shape = (rows, width * form.element.per_byte)
    expect_scales("", scales, zeros, None, shape, form)
    expect_choice("out_dtype", out_dtype, FLOATS)
    return (output(out, shape, out_dtype),)


def product_formats(weight_format: str, x_format: str | None) -> tuple[Format, Format | None]:
    """Check the formats of a product's weights and activations."""
    form = _decodable(weight_format, "weight_format")
    if x_format is None:
        return form, None
    x_form = _decodable(x_format, "x_format")
    if x_format.partition(":")[0] not in _X_ELEMENTS or x_form.has_zeros or x_form.rows not in (1, None):
        raise ValueError(f"x_format must be {' or '.join(_X_ELEMENTS)}, with no blocks or zeros, got {x_format!r}")
    return form, x_form


def expect_codes(name: str, codes: Array, shape: tuple[int | str, ...], form: Format) -> tuple[int, ...]:
    """Check the codes of weights whose `shape` ends in a known number of inputs."""
    *leading, inputs = shape
    assert not isinstance(inputs, str)
    if inputs % form.element.per_byte:
        raise ValueError(f"{name} packs {form.element.per_byte} codes a byte, so it cannot have {inputs} inputs")
    return expect_weights(name, codes, (*leading, inputs // form.element.per_byte), form.element.dtype)


def expect_scales(
    name: str, scales: Array, zeros: Array | None, output_scales: Array | None, shape: tuple[int, ...], form: Format
) -> None:
    """Check what comes with the codes of weights of `shape`, in arguments whose names start with `name`."""
    *groups, outputs, inputs = shape
    prefix, dtype = name and f"{name}_", form.element.scale_dtype
    blocks = (*groups, *form.scales_shape(outputs, inputs))
    expect(f"{prefix}scales", scales, blocks, (dtype,) if dtype else (*FLOATS, FP8))
    if form.has_zeros:
        expect(f"{prefix}zeros", zeros, blocks, FLOATS if "additive" in form.modifiers else ("uint8", "int32", *FLOATS))
    elif zeros is not None:
        raise ValueError(f"{prefix}zeros needs a format that is asymmetric")
    if output_scales is not None:
        each = 1 if getattr(output_scales, "shape", ())[-1:] == (1,) else outputs
        expect(f"{prefix.removeprefix('weight_')}output_scales", output_scales, (*groups, each), ("float32",))


def _decodable(text: str, name: str) -> Format:
    form = parse(text, name)
    if form.columns and form.columns % 16:
        raise ValueError(f"{name} must have groups that are a multiple of 16, got {text!r}")
    if form.has_zeros and form.element.kind != "unsigned":
        raise ValueError(f"{name} may have zero points only with unsigned codes, got {text!r}")
    if stored := [word for word in form.modifiers if word in ("swizzled", "packed")]:
        raise ValueError(f"{name} must have its scales as a plain matrix, not {stored[0]}, got {text!r}")
    return form


OPS = (quantized_matmul, dequantize)
