"""Matrix products: for a few rows, and for groups of rows that each have their own weight."""

import jax.numpy as jnp
from jax import Array

from ...interop.contracts import matmul as contracts
from ...interop.plans.matmul import dense_by_vectors
from ...interop.plans.word import Product, by_words
from ..sorting.groups import block_groups
from ..targets import dispatch
from ..targets.base import Target, output_buffer
from ..targets.mosaic import MosaicGpu
from . import hopper, hopper_schedule, portable, vectors, words
from .projection import Blocks, Projection

__all__ = ["grouped_matmul", "skinny_matmul"]


def skinny_matmul(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Map a few float rows `[rows, inputs]` to `x @ weight.T + bias`, `[rows, outputs]`. Overwrites only `out`."""
    results = contracts.skinny_matmul(x, weight, bias, out_dtype=out_dtype, out=out)
    return dispatch(_skinny_matmul, results, x, weight, bias, out, out_dtype=out_dtype, batch_invariant=batch_invariant)


def grouped_matmul(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """Multiply float `[rows, inputs]`, cut at `offsets`, by `[groups, outputs, inputs]`. Overwrites only `out`."""
    results = contracts.grouped_matmul(x, weight, offsets, bias, out=out)
    return dispatch(_grouped_matmul, results, x, weight, offsets, bias, out, batch_invariant=batch_invariant)


def block_size(target: Target, routes: int, *jobs: Projection) -> int:
    """The size of block that suits all of `jobs`, which have the same experts."""
    routes_per_expert = routes / len(jobs[0].weights)
    if all(_on_hopper(target, job) for job in jobs):
        return hopper_schedule.block_size(routes_per_expert)
    return portable.block_size(target, routes_per_expert, jobs[0].batch_invariant)


def project_blocks(target: Target, job: Projection, blocks: Blocks) -> Array:
    """Run `job` on sorted routes. The rows of other routes are not written."""
    if isinstance(target, MosaicGpu) and _on_hopper(target, job):
        return hopper.project(target, job, blocks)
    return portable.project(target, job, blocks)


def project_dense(target: Target, job: Projection) -> Array:
    """Run a `job` that has one expert on every row."""
    rows, plan = job.x.shape[0], job.quantization and job.quantization.plan("8-bit")
    if target.is_gpu and not job.batch_invariant:
        product = Product.of(job.x, job.weights, plan)
        if isinstance(target, MosaicGpu) and by_words(product) and words.suits(target, job, product):
            return words.project(target, job, product)
        if dense_by_vectors(rows, job.weights.shape[1], jnp.float32 in (job.x.dtype, job.weights.dtype)):
            return vectors.project(target, job, None)
    return project_blocks(target, job, Blocks(block_size(target, rows, job)))


def _on_hopper(target: Target, job: Projection) -> bool:
    return isinstance(target, MosaicGpu) and hopper_schedule.supports(job)


def _skinny_matmul(
    target: Target,
    x: Array,
    weight: Array,
    bias: Array | None,
    out: Array | None,
    *,
    out_dtype: str | None,
    batch_invariant: bool,
) -> Array:
    buffer = output_buffer(out, (len(x), len(weight)), out_dtype or weight.dtype)
    job = Projection(x, weight[None], buffer, batch_invariant=batch_invariant)
    if bias is not None:
        job = job._replace(addend=bias) if bias.ndim == 2 else job._replace(bias=bias[None])
    return project_dense(target, job)


def _grouped_matmul(
    target: Target,
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None,
    out: Array | None,
    *,
    batch_invariant: bool,
) -> Array:
    out = jnp.zeros((len(x), weight.shape[1]), x.dtype) if out is None else out
    if len(x) == 0:
        return out
    job = Projection(x, weight, out, bias, batch_invariant=batch_invariant)
    size = block_size(target, len(x), job)
    return project_blocks(target, job, Blocks(size, *block_groups(target, offsets, rows=len(x), block_size=size)))
