"""Contracts of the quantizers. `docs/quantization.md` has the names of the formats."""

from ..formats import SWIZZLE_GROUPS, SWIZZLE_ROWS, Format, parse
from .activation import GATES, Activation, Gate, formula
from .checks import (
    FLOATS,
    INDICES,
    Array,
    Result,
    Results,
    dtype_name,
    expect,
    expect_choice,
    expect_count,
    expect_number,
    output,
    updated,
)
from .norm import MAX_WIDTH

# A norm holds a whole row, in which one warp must be able to hold a group.
_NORM_GROUPS = (16, 32, 64, 128, 256)


def quantize(
    x: Array,
    scales: Array | None = None,
    zeros: Array | None = None,
    *,
    format: str,
    global_scale: Array | None = None,
    max_amax: Array | None = None,
    offsets: Array | None = None,
    scale_offsets: Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
    out_zeros: Array | None = None,
) -> Results:
    """Turn a matrix into codes and scales, so that `x` is about `(code - zero) * scale`.

    | Format | A block's scale, from its largest magnitude `amax` | Its zero point |
    | --- | --- | --- |
    | Symmetric | `max(max(amax, min_amax) / max_code, min_scale)` | |
    | Asymmetric | `(max - min) / (max_code - min_code)` | `round(min_code - min / scale)` |
    | nvfp4 | `fp8(global_scale * amax / 6)`, which `global_scale` then divides | |
    | mxfp4 | The power of two that brings `amax` into `[3.5, 7)` | |

    An unsigned range is widened to include 0, and so is a signed one that is all but empty. Codes round to nearest,
    ties to even, and saturate. A block of zeros has finite scales and decodes to 0. Every backend gives the same bytes
    on a CPU and a GPU, unless `x` holds NaN or subnormal float32.

    Args:
        x: float `[rows, columns]`.
        scales: float32 `[blocks down, blocks across]`, to use in place of new ones. A format with blocks of several
            rows, other than "tensor", needs them, and fp4 takes none.
        zeros: int32, shaped as `scales`. It comes with them if the format is asymmetric.
        format: such as "fp8:row", "fp8:128:ue8m0", "int8:tensor", "uint4:128:asymmetric" or "nvfp4:swizzled". A new
            scale covers at most 65536 elements, or the whole tensor.
        global_scale: float32 `[1]`, for nvfp4, or `[experts]` with `offsets`. None means 1.
        max_amax: float32 `[1]`. It caps each `amax` of a symmetric format, so that larger elements saturate.
        offsets: int `[experts + 1]`, ascending, for fp4. Expert `e` has the rows from `offsets[e]` to `offsets[e + 1]`.
            Nothing is written for a row of no expert.
        scale_offsets: int `[experts + 1]`, which swizzled scales need with `offsets`. Each expert's scales are a matrix
            of their own from this row on, a multiple of 128. Their padding is not written.
        out: overwritten with the codes.
        out_scales: overwritten with new scales. In torch its strides may be any, such as column-major. With
            `scale_offsets` it may have any number of rows.
        out_zeros: overwritten with new zero points.

    Returns:
        `(codes, scales, zeros)`, the last None unless the format is asymmetric. New scales are float32, but fp8 for
        nvfp4, uint8 if mxfp4 or packed, and in the dtype of `x` for unsigned codes. New zero points are int32, but
        uint8 for unsigned codes. Where nothing is written, a result holds what its buffer held, or else anything.
    """
    shape = expect("x", x, ("rows", "columns"), FLOATS)
    form = _quantizable(format, shape, static=scales is not None)
    experts = _expect_experts(form, global_scale, offsets, scale_offsets)
    _expect_cap("max_amax", max_amax, form, scales)
    codes, new_scales = _codes_and_scales(form, shape, dtype_name(x), scales, experts, out, out_scales)
    if not form.has_zeros:
        if zeros is not None or out_zeros is not None:
            raise ValueError(f"{'out_zeros' if zeros is None else 'zeros'} needs a format that is asymmetric")
        return codes, new_scales, None
    if (zeros is None) != (scales is None):
        raise ValueError("scales and zeros must come together for a format that is asymmetric")
    dtype = "uint8" if form.element.kind == "unsigned" and zeros is None else "int32"
    return codes, new_scales, _given_or_new("zeros", zeros, out_zeros, new_scales.shape, dtype)


def norm_and_quantize(
    x: Array,
    weight: Array | None = None,
    scales: Array | None = None,
    *,
    format: str,
    residual: Array | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
    round_twice: bool = False,
    global_scale: Array | None = None,
    max_amax: Array | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> Results:
    """`quantize` the result of `rms_norm`, or of `add_rms_norm`, in one launch.

    Args:
        x: float `[rows, columns]`, with at most 65536 columns.
        weight: float `[columns]`. None means 1.
        scales: as in `quantize`. "tensor" needs them.
        format: as in `quantize`, but symmetric. A group is a power of two from 16 to 256 that divides a row.
        residual: like `x`. Overwritten with `x + residual`, which is then what is normed.
        eps: added to the mean square.
        zero_centered: multiply by `1 + weight`.
        round_twice: norm the sum before it is rounded, and round to the dtype of `x` before the weight as well as after
            it, as vLLM's dynamic forms do.
        global_scale: as in `quantize`.
        max_amax: as in `quantize`.
        out: overwritten with the codes.
        out_scales: overwritten with new scales.

    Returns:
        `(codes, scales, residual)`, the last None without one.
    """
    shape = expect("x", x, ("rows", "columns"), FLOATS)
    if shape[1] > MAX_WIDTH:
        raise ValueError(f"x must have at most {MAX_WIDTH} columns, got {shape[1]}")
    form = _fusable(format, shape, static=scales is not None)
    if scales is None and form.columns and (form.columns not in _NORM_GROUPS or shape[1] % form.columns):
        raise ValueError(f"format must have groups of 16, 32, 64, 128 or 256 that divide {shape[1]}, got {format!r}")
    if weight is not None:
        expect("weight", weight, shape[1:], FLOATS)
    if residual is not None:
        expect("residual", residual, shape, (dtype_name(x),))
    expect_number("eps", eps, minimum=0)
    _expect_experts(form, global_scale, None, None)
    _expect_cap("max_amax", max_amax, form, scales)
    codes, new_scales = _codes_and_scales(form, shape, dtype_name(x), scales, 0, out, out_scales)
    return codes, new_scales, None if residual is None else updated("residual", residual)


def activate_and_quantize(
    x: Array,
    scales: Array | None = None,
    *,
    format: str,
    activation: Activation = "silu",
    gate: Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    rounded: bool = True,
    global_scale: Array | None = None,
    max_scale: Array | None = None,
    offsets: Array | None = None,
    scale_offsets: Array | None = None,
    counts: Array | None = None,
    rows_per_count: int = 1,
    unused_scale: float | None = None,
    out: Array | None = None,
    out_scales: Array | None = None,
) -> Results:
    """`quantize` the result of `gated_activation`, in one launch.

    Args:
        x: float `[rows, 2 * columns]`. With `counts` it may be `[experts, capacity, 2 * columns]`, and the results then
            have that first axis too.
        scales: as in `quantize`. "tensor" needs them.
        format: as in `quantize`, but symmetric.
        activation: as in `gated_activation`.
        gate: likewise.
        limit: likewise.
        alpha: likewise.
        beta: likewise.
        rounded: round the activation to the dtype of `x` first, as two launches would.
        global_scale: as in `quantize`.
        max_scale: float32 `[1]`. It caps each new scale, before `min_scale` applies.
        offsets: as in `quantize`.
        scale_offsets: as in `quantize`.
        counts: int `[experts]`, or `[1]`. Only that many of each expert's rows are written. The scales must be new and
            not swizzled.
        rows_per_count: multiplies `counts`, as when they count tokens that each have several rows.
        unused_scale: written to the float32 scales of the rows past a count. None leaves those alone.
        out: overwritten with the codes.
        out_scales: overwritten with new scales.

    Returns:
        `(codes, scales)`.
    """
    *leading, width = found = expect("x", x, None, FLOATS) or (0,)
    if len(leading) not in ((1,) if counts is None else (1, 2)) or width % 2:
        raise ValueError(f"x must have 2 axes, or 3 with counts, and an even width, got {list(found)}")
    shape = (*leading, width // 2)
    form = _fusable(format, shape, static=scales is not None)
    expect_choice("gate", gate, GATES)
    formula(activation, gate, limit, alpha, beta)
    experts = _expect_experts(form, global_scale, offsets, scale_offsets)
    _expect_cap("max_scale", max_scale, form, scales)
    codes, new_scales = _codes_and_scales(form, shape, dtype_name(x), scales, experts, out, out_scales)
    expect_count("rows_per_count", rows_per_count)
    if counts is not None:
        expect("counts", counts, (leading[0] if len(leading) == 2 else 1,), INDICES)
        if scales is not None or offsets is not None or form.layout == "swizzled":
            raise ValueError("counts cannot go with scales, offsets or a format that is swizzled")
    elif rows_per_count != 1 or unused_scale is not None:
        raise ValueError("rows_per_count and unused_scale need counts")
    if unused_scale is not None:
        expect_number("unused_scale", unused_scale)
        if new_scales.dtype != "float32":
            raise ValueError(f"unused_scale needs a format with float32 scales, got {format!r}")
    return codes, new_scales


def _quantizable(text: str, shape: tuple[int, ...], static: bool) -> Format:
    form, columns = parse(text), shape[-1]
    element, modifiers = form.element, form.modifiers
    allowed = {
        "fp4": ("swizzled",),
        "fp8": ("ue8m0", "packed"),
        "signed": ("ue8m0", "packed", "truncated", "asymmetric"),
        "unsigned": ("asymmetric",),
    }[element.kind]
    if refused := [word for word in modifiers if word not in allowed]:
        raise ValueError(f"format cannot be {refused[0]} for a quantizer of this element, got {text!r}")
    if (form.has_zeros and (len(modifiers) > 1 or form.limits)) or (element.kind == "fp4" and form.limits):
        raise ValueError(f"format can have no further modifier if it is asymmetric or fp4, got {text!r}")
    multiple = element.group or element.per_byte
    if columns == 0 or columns % multiple or (form.columns or 0) % multiple:
        raise ValueError(f"format {text!r} needs rows and groups of a positive multiple of {multiple}, got {columns}")
    if static:
        if element.kind == "fp4" or form.layout != "plain":
            raise ValueError(f"scales cannot be given for fp4 or packed formats, got {text!r}")
    elif form.rows is None:
        if form.has_zeros or form.layout != "plain":
            raise ValueError(f"format must be by row or group to find zero points or pack scales, got {text!r}")
    elif form.rows > 1:
        raise ValueError(f"format {text!r} has blocks of several rows, so it needs scales")
    elif min(form.columns or columns, columns) > MAX_WIDTH:
        raise ValueError(f"format must have at most {MAX_WIDTH} elements to a new scale, got {text!r} for {columns}")
    return form


def _fusable(text: str, shape: tuple[int, ...], static: bool) -> Format:
    form = _quantizable(text, shape, static)
    if form.has_zeros:
        raise ValueError(f"format must be symmetric, got {text!r}")
    if form.rows is None and not static:
        raise ValueError(f"format {text!r} needs scales, since one launch cannot find a whole tensor's")
    return form


def _expect_experts(
    form: Format, global_scale: Array | None, offsets: Array | None, scale_offsets: Array | None
) -> int:
    """Check what belongs to fp4, and return how many experts have swizzled scales of their own."""
    experts = 1
    if offsets is not None:
        experts = expect("offsets", offsets, ("experts + 1",), INDICES)[0] - 1
        if form.element.kind != "fp4" or experts < 1:
            raise ValueError("offsets needs an fp4 format and at least one expert")
    if global_scale is not None:
        if form.element.scale_dtype in (None, "uint8"):
            raise ValueError("global_scale needs the format nvfp4")
        expect("global_scale", global_scale, (experts,), ("float32",))
    if (scale_offsets is not None) != (offsets is not None and form.layout == "swizzled"):
        raise ValueError("scale_offsets must be given exactly when there are offsets and the format is swizzled")
    if scale_offsets is None:
        return 0
    expect("scale_offsets", scale_offsets, (experts + 1,), INDICES)
    return experts


def _expect_cap(name: str, cap: Array | None, form: Format, scales: Array | None) -> None:
    if cap is not None:
        expect(name, cap, (1,), ("float32",))
        if scales is not None or form.has_zeros or form.element.kind == "fp4":
            raise ValueError(f"{name} needs new scales of a symmetric format other than fp4")


def _codes_and_scales(
    form: Format,
    shape: tuple[int, ...],
    dtype: str,
    scales: Array | None,
    experts: int,
    out: Array | None,
    out_scales: Array | None,
) -> tuple[Result, Result]:
    *leading, rows, columns = shape
    down, across = form.padded_scales_shape(rows + (SWIZZLE_ROWS - 1) * experts, columns)
    dtype = form.element.scale_dtype or (dtype if form.element.kind == "unsigned" and scales is None else "float32")
    if experts and out_scales is not None:
        down, _ = expect("out_scales", out_scales, ("rows", across), (dtype,))
    stored: tuple[int, ...] = (*leading, down, across)
    if form.layout == "packed":
        stored, dtype = (*leading, down, across // SWIZZLE_GROUPS, SWIZZLE_GROUPS), "uint8"
    codes = output(out, (*leading, *form.codes_shape(rows, columns)), form.element.dtype)
    return codes, _given_or_new("scales", scales, out_scales, stored, dtype)


def _given_or_new(name: str, given: Array | None, buffer: Array | None, shape: tuple[int, ...], dtype: str) -> Result:
    if given is None:
        return output(buffer, shape, dtype, f"out_{name}")
    if buffer is not None:
        raise ValueError(f"out_{name} is for new {name}, so it cannot go with {name}")
    return output(given, shape, dtype, name)


OPS = (quantize, norm_and_quantize, activate_and_quantize)
