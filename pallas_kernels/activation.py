"""Activations, gated or not. Bound by memory."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop import polynomials
from ..interop.bridges.signatures import runs_in_place
from ..interop.contracts import activation as contracts
from ..interop.contracts.activation import Formula
from ..interop.plans.activation import rows_factor
from .targets import dispatch
from .targets.base import Block, Program, Ref, Scalar, Target, divide, iota, output_buffer
from .targets.triton import bounded

__all__ = ["activate", "gated_activation"]

# Elements that a GPU's program reads at a time.
_GPU_TILE = 2048
# With `counts`, this many programs for each processor stride over the rows, so that unused capacity costs nothing.
_COUNTED_PROGRAMS = 32


def gated_activation(
    x: Array,
    *,
    activation: contracts.Activation = "silu",
    gate: contracts.Gate = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Map float `[..., 2 * width]` to `activation(gate) * up`, `[..., width]`. Overwrites only `out`."""
    results = contracts.gated_activation(
        x, activation=activation, gate=gate, limit=limit, alpha=alpha, beta=beta, counts=counts, out=out
    )
    formula = contracts.formula(activation, gate, limit, alpha, beta)
    return dispatch(_activation, results, x, counts, out, formula=formula)


@runs_in_place
def activate(
    x: Array,
    *,
    activation: contracts.Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    counts: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Apply `activation` to each element of float `[..., width]`. Overwrites only `out`."""
    results = contracts.activate(x, activation=activation, limit=limit, alpha=alpha, counts=counts, out=out)
    return dispatch(_activation, results, x, counts, out, formula=contracts.formula(activation, None, limit, alpha, 0))


def activated(formula: Formula, gate: Array, up: Array | None) -> Array:
    """The formula on float32 tiles. `up` is None if it is not gated."""
    if formula.activation == "situ":
        return _situ(gate, up, formula.alpha, formula.limit)
    if up is None:
        return _of_gate(formula, gate)
    if formula.limit is not None and formula.activation != "fatrelu":
        up = _clipped(up, formula.limit)
    return _of_gate(formula, gate) * (up + formula.beta if formula.beta else up)


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """A polynomial of degree 1 or more, highest power first."""
    first, second, *rest = coefficients
    return functools.reduce(lambda total, coefficient: total * x + coefficient, rest, first * x + second)


def _of_gate(formula: Formula, gate: Array) -> Array:
    limit = formula.limit
    match formula.activation:
        case "silu":
            gate = bounded(gate, high=limit)
            return gate / _over_sigmoid(gate, formula.alpha)
        case "gelu":
            tail = jnp.exp2(horner(polynomials.LOG2_NORMAL_TAIL, jnp.abs(gate)))
            return gate * jnp.where(gate < 0, tail, 1 - tail)
        case "gelu_tanh":
            return gate / (1 + jnp.exp2(gate * horner(polynomials.GELU_TANH_EXPONENT, gate * gate)))
        case "relu2":
            return jnp.square(bounded(gate, low=0.0))
        case "fatrelu":
            assert limit is not None
            return jnp.where(gate > limit, gate, 0)
        case _:
            assert formula.activation == "swiglustep" and limit is not None
            return bounded(gate / _over_sigmoid(gate), high=limit)


def _situ(gate: Array, up: Array | None, gate_cap: float, up_cap: float | None) -> Array:
    """Three fractions with one division. With a division each, arithmetic would be the bound."""
    numerator, denominator = soft_capped(gate, gate_cap)
    if up is not None and up_cap is not None:
        up, below_up = soft_capped(up, up_cap)
        denominator *= below_up
    result = numerator / (denominator + denominator * jnp.exp2(gate * -polynomials.LOG2_E))
    return result if up is None else result * up


def _over_sigmoid(x: Array, slope: float = 1.0) -> Array:
    """`1 / sigmoid(slope * x)`."""
    return 1 + jnp.exp2(x * (-slope * polynomials.LOG2_E))


def _clipped(x: Array, limit: float) -> Array:
    return bounded(x, -limit, limit)


def soft_capped(x: Array, cap: float) -> tuple[Array, Array]:
    """The numerator and denominator of `cap * tanh(x / cap)`."""
    x = _clipped(x, polynomials.TANH_REACH * cap)
    factor, numerator, denominator = polynomials.tanh_under(cap)
    square = jnp.square(x * factor)
    return x * horner(numerator, square), horner(denominator, square)


def _activation(target: Target, x: Array, counts: Array | None, out: Array | None, *, formula: Formula) -> Array:
    parts = 1 if formula.gate is None else 2
    rows, width = math.prod(x.shape[:-1]), x.shape[-1] // parts
    tile_width = max(min(width, _GPU_TILE // parts) if target.is_gpu else width, 1)
    across = pl.cdiv(width, tile_width)

    def tile_of(p: Program, x: Ref, part: Scalar) -> Array:
        """The result for some whole rows of `x`, in the `part`th run of `tile_width` columns."""
        if formula.gate == "interleaved":
            tiles = [*p.load_pairs(x.at[:, pl.ds(part * 2 * tile_width, 2 * tile_width)], x.shape[0])]
        else:
            columns = pl.ds(part * tile_width, tile_width)
            tiles = [p.load(x.at[:, pl.ds(half * width, width)].at[:, columns]) for half in range(parts)]
        gate, *up = (tile.astype(jnp.float32) for tile in (tiles[::-1] if formula.gate == "second" else tiles))
        return activated(formula, gate, up[0] if up else None)

    if counts is None:
        tile_rows = target.rows_per_program(rows, tile_width)
        tile_rows *= rows_factor(formula.activation, rows * width) if target.is_gpu else 1

        def activation_kernel(p: Program, x: Ref, out: Ref) -> None:
            p.store(out, tile_of(p, x, lax.rem(p.ids[0], across) if across > 1 else 0))

        [result] = target.launch(
            activation_kernel,
            grid=(pl.cdiv(rows, tile_rows) * across,),
            tile=(tile_rows, tile_width),
            inputs=[
                Block(x.reshape(rows, parts * width), (tile_rows, parts * width), lambda i: (divide(i, across), 0))
            ],
            outputs=[
                Block(
                    output_buffer(out, (rows, width), x.dtype),
                    (tile_rows, tile_width),
                    lambda i: (divide(i, across), lax.rem(i, across)),
                )
            ],
        )
        return result.reshape(*x.shape[:-1], width)

    # A GPU's program sees all of an expert's rows, and takes every `down`th. The others are brought a block of them.
    experts, capacity = len(counts), x.shape[-2]
    if target.is_gpu:
        block_rows, down = (
            capacity,
            min(capacity, pl.cdiv(_COUNTED_PROGRAMS * target.processors, experts * across or 1)),
        )
    else:
        block_rows = target.rows_per_program(capacity, tile_width)
        down = pl.cdiv(capacity, block_rows)

    def counted_activation_kernel(p: Program, counts: Ref, x: Ref, out: Ref) -> None:
        expert, part, turn = p.ids
        count = jnp.clip(counts[expert], 0, capacity)
        if target.is_gpu:

            @pl.loop(0, lax.div(count - turn + (down - 1), down))
            def _(step: Array) -> None:
                row = pl.ds(turn + step * down, 1)
                p.store(out.at[row], tile_of(p, x.at[row], part))
        else:
            counted = turn * block_rows + iota(out.shape, 0) < count
            p.update_where(out, counted, lambda _: tile_of(p, x, part))

    def block(turn: Scalar) -> Scalar:
        return 0 if target.is_gpu else turn

    [result] = target.launch(
        counted_activation_kernel,
        grid=(experts, across, down),
        tile=(1, tile_width),
        scalars=[counts],
        inputs=[
            Block(
                x.reshape(experts, capacity, parts * width),
                (None, block_rows, parts * width),
                lambda expert, part, turn, _: (expert, block(turn), 0),
            )
        ],
        outputs=[
            Block(
                output_buffer(out, (experts, capacity, width), x.dtype),
                (None, block_rows, tile_width),
                lambda expert, part, turn, _: (expert, block(turn), part),
            )
        ],
    )
    return result.reshape(*x.shape[:-1], width)
