"""Activations, gated or not. Bound by memory."""

import dataclasses
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..interop import polynomials
from ..interop.contracts import activation as contracts
from ..interop.contracts.activation import Formula
from ..interop.plans.activation import rows_factor
from ..interop.replay import replayed
from .runtime import Strided, allocate, device_of, launch, strided, torch_op
from .tiles import as_rows, at, await_inputs, row_counts, unravel_rows, widened

__all__ = ["activate", "gated_activation"]

# Elements that a program reads at a time.
_TILE, _WARPS = 2048, 4
# With `counts`, this many programs for each processor stride over the rows, so that unused capacity costs nothing.
_COUNTED_PROGRAMS = 32

LOG2_E = tl.constexpr(polynomials.LOG2_E)
_LOG2_NORMAL_TAIL = tl.constexpr(polynomials.LOG2_NORMAL_TAIL)
_GELU_TANH_EXPONENT = tl.constexpr(polynomials.GELU_TANH_EXPONENT)
_TANH_REACH = tl.constexpr(polynomials.TANH_REACH)
_tanh_under = triton.constexpr_function(polynomials.tanh_under)

# Triton takes a named tuple apart, as it does `Strided`. It keeps any other object whole.
_Constant = dataclasses.make_dataclass("Formula", Formula._fields, frozen=True)


@replayed
def gated_activation(
    x: Tensor,
    *,
    activation: contracts.Activation = "silu",
    gate: contracts.Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    counts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Map float `[..., 2 * width]` to `activation(gate) * up`, `[..., width]`. Overwrites only `out`."""
    [result] = contracts.gated_activation(
        x, activation=activation, gate=gate, limit=limit, alpha=alpha, beta=beta, counts=counts, out=out
    )
    out = allocate(result, out, x)
    _activation(x, counts, out, activation, gate, limit, alpha, beta)
    return out


@replayed
def activate(
    x: Tensor,
    *,
    activation: contracts.Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    counts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Apply `activation` to each element of float `[..., width]`. Overwrites only `out`."""
    [result] = contracts.activate(x, activation=activation, limit=limit, alpha=alpha, counts=counts, out=out)
    out = allocate(result, out, x)
    _activation(x, counts, out, activation, None, limit, alpha, 0.0)
    return out


def as_constant(formula: Formula) -> Any:
    """What a launch passes for a kernel's `FORMULA`."""
    return _Constant(*formula)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor | None, FORMULA: tl.constexpr) -> tl.tensor:
    """The formula on float32 tiles. `up` is None if it is not gated."""
    ACTIVATION: tl.constexpr = FORMULA.activation
    LIMIT: tl.constexpr = FORMULA.limit
    if ACTIVATION == "situ":
        result = _situ(gate, up, FORMULA.alpha, LIMIT)
    else:
        result = _of_gate(gate, ACTIVATION, LIMIT, FORMULA.alpha)
        if up is not None:
            if LIMIT is not None and ACTIVATION != "fatrelu":
                up = _clipped(up, LIMIT)
            result *= up + FORMULA.beta if FORMULA.beta != 0 else up
    return result


@triton.jit
def horner(COEFFICIENTS: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """A polynomial of degree 1 or more, highest power first."""
    total = x * COEFFICIENTS[0] + COEFFICIENTS[1]
    for power in tl.static_range(2, _length(COEFFICIENTS)):
        total = total * x + COEFFICIENTS[power]
    return total


@triton.constexpr_function
def _length(values: tuple[float, ...]) -> int:
    return len(values)


@triton.jit
def _of_gate(gate: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        if LIMIT is not None:
            gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        result = gate / _over_sigmoid(gate, ALPHA)
    elif ACTIVATION == "gelu":
        tail = tl.exp2(horner(_LOG2_NORMAL_TAIL, tl.abs(gate)))
        result = gate * tl.where(gate < 0, tail, 1 - tail)
    elif ACTIVATION == "gelu_tanh":
        result = gate / (1 + tl.exp2(gate * horner(_GELU_TANH_EXPONENT, gate * gate)))
    elif ACTIVATION == "relu2":
        gate = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
        result = gate * gate
    elif ACTIVATION == "fatrelu":
        result = tl.where(gate > LIMIT, gate, 0.0)
    else:
        tl.static_assert(ACTIVATION == "swiglustep")
        result = tl.minimum(gate / _over_sigmoid(gate, 1.0), LIMIT, tl.PropagateNan.ALL)
    return result


@triton.jit
def _situ(gate: tl.tensor, up: tl.tensor | None, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr) -> tl.tensor:
    """Three fractions with one division. With a division each, arithmetic would be the bound."""
    numerator, denominator = soft_capped(gate, GATE_CAP)
    if UP_CAP is not None:
        up, below_up = soft_capped(up, UP_CAP)
        denominator *= below_up
    # Triton's division would spend four instructions on divisors that are subnormal or huge.
    root = tl.rsqrt(denominator + denominator * tl.exp2(gate * -LOG2_E))
    result = numerator * root * root
    if up is not None:
        result *= up
    return result


@triton.jit
def _over_sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """`1 / sigmoid(SLOPE * x)`."""
    return 1 + tl.exp2(x * (-SLOPE * LOG2_E))


@triton.jit
def _clipped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -LIMIT, LIMIT, tl.PropagateNan.ALL)


@triton.jit
def soft_capped(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The numerator and denominator of `CAP * tanh(x / CAP)`."""
    x = _clipped(x, _TANH_REACH * CAP)
    FIT: tl.constexpr = _tanh_under(CAP)
    ratio = x * FIT[0]
    return x * horner(tl.constexpr(FIT[1]), ratio * ratio), horner(tl.constexpr(FIT[2]), ratio * ratio)


@torch_op("out")
def _activation(
    x: Tensor,
    counts: Tensor | None,
    out: Tensor,
    activation: str,
    gate: str | None,
    limit: float | None,
    alpha: float,
    beta: float,
) -> None:
    if counts is not None and x.ndim == 2:
        x, out = x[None], out[None]
    rows, inner_sizes = row_counts(x)
    width, outputs = out.shape[-1], _TILE if gate is None else _TILE // 2
    tile_width = min(triton.next_power_of_2(max(width, 1)), outputs)
    factor = rows_factor(activation, out.numel()) if counts is None else 1
    tile_rows, across = factor * outputs // tile_width, triton.cdiv(width, tile_width)
    if counts is None:
        grid = (triton.cdiv(rows, tile_rows) * across, 1)
    else:
        programs, most = len(counts) * across, _COUNTED_PROGRAMS * device_of(x).processors
        grid = (programs, min(triton.cdiv(x.shape[1], tile_rows), triton.cdiv(most, programs or 1)))
    launch(
        _activation_kernel,
        grid,
        warps=_WARPS,
        x=as_rows(x),
        counts=strided(counts),
        out=as_rows(out),
        rows=rows,
        inner_sizes=inner_sizes,
        FORMULA=as_constant(Formula(activation, gate, limit, alpha, beta)),  # type: ignore[arg-type]
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_WIDTH=tile_width,
    )


@triton.jit(do_not_specialize=["rows"])
def _activation_kernel(
    x: Strided,
    counts: Strided | None,
    out: Strided,
    rows: int,
    inner_sizes: tl.tuple,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles_across = tl.cdiv(WIDTH, TILE_WIDTH)
    down, start = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across * TILE_WIDTH
    row = tl.arange(0, TILE_ROWS)[:, None]
    if counts is None:
        row += down * TILE_ROWS
        leading = unravel_rows(row, inner_sizes)
        await_inputs(PDL)
        _activate_tile(x, out, leading, row < rows, start, FORMULA, WIDTH, TILE_WIDTH, PDL)
    else:
        await_inputs(PDL)
        count = tl.minimum(tl.maximum(tl.load(at(counts, (down,))), 0), inner_sizes[0]).to(tl.int32)
        for first in range(tl.program_id(1) * TILE_ROWS, count, tl.num_programs(1) * TILE_ROWS):
            _activate_tile(x, out, (down, first + row, 0), first + row < count, start, FORMULA, WIDTH, TILE_WIDTH, PDL)


@triton.jit
def _activate_tile(
    x: Strided,
    out: Strided,
    leading: tl.tuple,
    wanted: tl.tensor,
    start: tl.tensor,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:
    """The columns from `start` on, of those rows at `leading` that are `wanted`."""
    column = start + tl.arange(0, TILE_WIDTH)[None, :]
    inside = wanted & (column < WIDTH)
    if FORMULA.gate is None:
        gate = widened(tl.load(at(x, leading + (column,)), inside), HAS_PTX)
        up: tl.constexpr = None
    elif FORMULA.gate == "interleaved":
        both = 2 * start + tl.arange(0, 2 * TILE_WIDTH)[None, :]
        pairs = tl.load(at(x, leading + (both,)), wanted & (both < 2 * WIDTH)).to(tl.float32)
        gate, up = pairs.reshape(wanted.shape[0], TILE_WIDTH, 2).split()
    else:
        GATE_START: tl.constexpr = 0 if FORMULA.gate == "first" else WIDTH
        gate = widened(tl.load(at(x, leading + (column + GATE_START,)), inside), HAS_PTX)
        up = widened(tl.load(at(x, leading + (column + (WIDTH - GATE_START),)), inside), HAS_PTX)
    tl.store(at(out, leading + (column,)), activated(gate, up, FORMULA), inside)
