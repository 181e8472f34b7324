"""Two RMS norms in one launch. Bound by latency, or else by memory. A program takes some rows of both."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop.contracts import dual_norm as contracts
from ..interop.contracts.checks import Results
from ..interop.formats import FP8, parse
from .cache.codes import as_stored, fp8, held_dtype
from .quantization.codes import symmetric_scale
from .targets import dispatch
from .targets.base import Block, Buffer, Program, Ref, Target, spread
from .targets.exact import Exact
from .targets.runs import reduce_runs, store_runs

__all__ = ["dual_rms_norm"]

# A warp then has 128 adjacent columns, and finds a group's largest magnitude alone.
_GPU_TILE = (1, 512)


def dual_rms_norm(
    x: Array,
    first_weight: Array,
    second_weight: Array,
    *,
    second: Array | None = None,
    eps: float = 1e-6,
    second_eps: float | None = None,
    format: str | None = None,
) -> tuple[Array, ...]:
    """Normalize two runs of the columns of float `x` `[rows, columns]`, each as wide as its weight, into new arrays."""
    results = contracts.dual_rms_norm(**locals())
    epsilons = float(eps), float(eps if second_eps is None else second_eps)
    arrays = x, second, first_weight, second_weight
    return dispatch(_dual_rms_norm, results, *arrays, described=results, epsilons=epsilons, format=format)


def _dual_rms_norm(
    target: Target,
    x: Array,
    second: Array | None,
    first_weight: Array,
    second_weight: Array,
    *,
    described: Results,
    epsilons: tuple[float, float],
    format: str | None,
) -> list[Array]:
    widths = len(first_weight), len(second_weight)
    tile = _GPU_TILE if target.is_gpu else (target.rows_per_program(*x.shape), x.shape[1])

    def dual_rms_norm_kernel(p: Program, x: Ref, second: Ref | None, *refs: Ref) -> None:
        weights, (first_out, *scales, second_out) = refs[:2], refs[2:]
        runs = x.at[:, : widths[0]], x.at[:, pl.ds(*widths)] if second is None else second
        loaded = [(p.load(run), p.load(weight, run.shape)) for run, weight in zip(runs, weights, strict=True)]
        first, other = map(_normed, loaded, widths, epsilons)
        p.store(second_out, other)
        if format:
            exact = Exact(target, p)
            first = as_stored(_quantized(p, exact, exact.rounded(first, x.dtype), format, *scales), first_out.dtype)
        p.store(first_out, first)

    def rows(array: Buffer) -> Block:
        return Block(array, (tile[0], array.shape[1]), lambda i: (i, 0))

    results = [result for result in described if result]
    outputs = target.launch(
        dual_rms_norm_kernel,
        grid=(pl.cdiv(len(x), tile[0]),),
        tile=tile,
        inputs=[
            rows(x),
            None if second is None else rows(second),
            *(Block(weight[None], (1, len(weight)), lambda _: (0, 0)) for weight in (first_weight, second_weight)),
        ],
        outputs=[rows(jax.ShapeDtypeStruct(result.shape, held_dtype(target, result.dtype))) for result in results],
    )
    return [output.view(result.dtype) for output, result in zip(outputs, results, strict=True)]


def _normed(loaded: tuple[Array, Array], width: int, eps: float) -> Array:
    values, gain = (tile.astype(jnp.float32) for tile in loaded)
    return values * spread(lax.rsqrt(jnp.sum(values * values, 1) * (1 / width) + eps), values) * gain


def _quantized(p: Program, exact: Exact, values: Array, format: str, scales: Ref) -> Array:
    """Store the scales of `values`, and return their codes."""
    group, rule, magnitudes = parse(format).columns, parse(format).rule(static=False), jnp.abs(values)
    amax = reduce_runs(p, exact, "max", magnitudes, group) if group else spread(jnp.max(magnitudes, 1), values)
    scale, factor = symmetric_scale(exact, amax, None, rule, jnp.float32)
    if group:
        store_runs(p, scales, scale, group)
    else:
        p.store(scales, scale)
    scaled = exact.quotient(values, scale, factor) if rule.scaling == "quotient" else values * factor
    return fp8(exact, scaled, None, FP8)
