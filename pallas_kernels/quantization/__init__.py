"""The quantizers, alone or after a norm or an activation. Bound by memory: `x` is read once, into registers."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts import quantization as contracts
from ...interop.contracts.activation import Activation, Formula, Gate, formula
from ...interop.contracts.checks import Results
from ...interop.formats import parse
from ...interop.plans.quantization import in_small_tiles
from ..activation import activated
from ..targets import dispatch
from ..targets.base import Target, spread
from . import blocked, gpu
from .epilogue import Body, Job, Operands, Outputs, Tile

__all__ = ["activate_and_quantize", "norm_and_quantize", "quantize"]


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
) -> tuple[Array, Array, Array | None]:
    """Return the codes, scales and any zero points of float `[rows, columns]`. Overwrites only the `out` buffers."""
    results = contracts.quantize(**locals())
    operands = Operands(x, None, scales, zeros, global_scale, max_amax, None, offsets, scale_offsets)
    codes, scales, zeros, _ = _dispatch(
        _quantize, (*results, None), format, operands, Outputs(out, out_scales, out_zeros)
    )
    return codes, scales, zeros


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
) -> tuple[Array, Array, Array | None]:
    """Quantize the RMS norm of float `[rows, columns]`. Overwrites `residual` with the sum, and the `out` buffers."""
    *results, total = contracts.norm_and_quantize(**locals())
    codes, scales, _, residual = _dispatch(
        _norm_and_quantize,
        (*results, None, total),
        format,
        Operands(x, weight, scales, global_scale=global_scale, max_amax=max_amax),
        Outputs(out, out_scales, residual=residual),
        eps=float(eps),
        zero_centered=zero_centered,
        round_twice=round_twice,
    )
    return codes, scales, residual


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
) -> tuple[Array, Array]:
    """Quantize `activation(gate) * up` of float `[rows, 2 * columns]`. Overwrites only the `out` buffers."""
    results = contracts.activate_and_quantize(**locals())
    codes, scales, _, _ = _dispatch(
        _activate_and_quantize,
        (*results, None, None),
        format,
        Operands(x, None, scales, None, global_scale, None, max_scale, offsets, scale_offsets),
        Outputs(out, out_scales),
        counts,
        formula=formula(activation, gate, limit, alpha, beta),
        rounded=rounded,
        rows_per_count=int(rows_per_count),
        unused_scale=None if unused_scale is None else float(unused_scale),
    )
    return codes, scales


def _dispatch(
    kernel: Any, results: Results, format: str, operands: Operands, *arrays: Any, **options: Any
) -> tuple[Any, ...]:
    """Run one of the three below. Given scales go around it, where XLA need not copy them."""
    codes, _, _, residual = results
    assert codes
    form, static = parse(format), operands.scales is not None
    *experts, rows, width = codes.shape
    results = (codes, None, None, residual) if static else results
    job = Job(form, form.rule(static), math.prod(experts), rows, width * form.element.per_byte, results)
    returned: tuple[Any, ...] = dispatch(kernel, results, operands, *arrays, job=job, **options)
    return (returned[0], operands.scales, operands.zeros, returned[3]) if static else returned


def _quantize(target: Target, operands: Operands, buffers: Outputs, *, job: Job) -> list[Array]:
    def quantize_kernel(tile: Tile) -> None:
        tile.quantize(tile.load(tile.operands.x), tile.load_given())

    if job.form.rows is None and operands.scales is None:
        if not job.rows:
            return [jnp.zeros(result.shape, result.dtype) for result in job.results if result]
        operands = operands._replace(maxima=(gpu if target.is_gpu else blocked).maxima(target, job, operands.x)[None])
    return _run(target, job, quantize_kernel, operands, buffers)


def _norm_and_quantize(
    target: Target,
    operands: Operands,
    buffers: Outputs,
    *,
    job: Job,
    eps: float,
    zero_centered: bool,
    round_twice: bool,
) -> list[Array]:
    def norm_and_quantize_kernel(tile: Tile) -> None:
        def rounded(ways: list[Array]) -> list[Array]:
            return [tile.exact.rounded(way, operands.x.dtype) for way in ways]

        weight, residual = tile.operands.weight, tile.outputs.residual
        values, given = tile.load(tile.operands.x), tile.load_given()
        if residual is None:
            tile.prefetch(tile.operands.x)
        gains = None if weight is None else [gain + 1 if zero_centered else gain for gain in tile.load(weight)]
        if residual is not None:
            values = [*map(operator.add, values, tile.load(residual))]
            tile.store(residual, values)
            values = values if round_twice else rounded(values)
        squares = functools.reduce(operator.add, (way * way for way in values))
        # With an `eps` of 0, the rows past the end would be NaN.
        mean_square = jnp.maximum(jnp.sum(squares, 1) * (1 / job.width) + eps, 2.0**-126)
        inverse = spread(lax.rsqrt(mean_square), squares)
        values = [way * inverse for way in values]
        if gains:
            values = [*map(operator.mul, rounded(values) if round_twice else values, gains)]
        tile.quantize(rounded(values), given)

    if operands.weight is not None:
        operands = operands._replace(weight=operands.weight[None])
    return _run(target, job._replace(whole_rows=True), norm_and_quantize_kernel, operands, buffers)


def _activate_and_quantize(
    target: Target,
    operands: Operands,
    buffers: Outputs,
    counts: Array | None,
    *,
    job: Job,
    formula: Formula,
    rounded: bool,
    rows_per_count: int,
    unused_scale: float | None,
) -> list[Array]:
    def activate_and_quantize_kernel(tile: Tile) -> None:
        if formula.gate == "interleaved":
            both = tile.load(tile.operands.x, step=2)
            gates, ups = both[::2], both[1::2]
        else:
            start = 0 if formula.gate == "first" else job.width
            gates, ups = tile.load(tile.operands.x, start), tile.load(tile.operands.x, job.width - start)
        given = tile.load_given()
        values = [activated(formula, gate, up) for gate, up in zip(gates, ups, strict=True)]
        tile.quantize([tile.exact.rounded(way, operands.x.dtype) for way in values] if rounded else values, given)

    small = counts is None and in_small_tiles(job.form, operands.scales is not None, job.rows * job.width)
    job = job._replace(small_tiles=small, counts=counts, rows_per_count=rows_per_count, unused_scale=unused_scale)
    return _run(target, job, activate_and_quantize_kernel, operands, buffers)


def _run(target: Target, job: Job, body: Body, operands: Operands, buffers: Outputs) -> list[Array]:
    matrices = (gpu if target.is_gpu else blocked).run(target, job, body, operands, buffers)
    return [
        lax.bitcast_convert_type(matrix, result.dtype).reshape(result.shape)
        for matrix, result in zip(matrices, job.results, strict=True)
        if result and matrix is not None
    ]
