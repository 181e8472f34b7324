"""Matrix products: for a few rows, and for groups of rows that each have their own weight."""

import torch
from torch import Tensor

from ...interop.contracts import matmul as contracts
from ...interop.plans.matmul import dense_by_vectors
from ...interop.plans.word import Product, by_words
from ...interop.replay import replayed
from ..runtime import allocate, torch_op
from ..sorting.groups import block_groups
from . import blocks, vectors, words
from .decoding import plan_for_tensor_cores
from .projection import Blocks, Projection

__all__ = ["grouped_matmul", "skinny_matmul"]


@replayed
def skinny_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Map a few float rows `[rows, inputs]` to `x @ weight.T + bias`, `[rows, outputs]`. Overwrites only `out`."""
    [product] = contracts.skinny_matmul(x, weight, bias, out_dtype=out_dtype, out=out)
    out = allocate(product, out, x)
    _skinny_matmul(x, weight, bias, out, bool(batch_invariant))
    return out


@replayed
def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply float `[rows, inputs]`, cut at `offsets`, by `[groups, outputs, inputs]`. Overwrites only `out`."""
    [product] = contracts.grouped_matmul(x, weight, offsets, bias, out=out)
    out = allocate(product, out, x).zero_() if out is None else out
    _grouped_matmul(x, weight, offsets, bias, out, bool(batch_invariant))
    return out


def project_dense(job: Projection) -> None:
    """Run a `job` that has one expert on every row."""
    rows, plan = len(job.x), job.quantization and plan_for_tensor_cores(job.quantization)
    product, in_float32 = Product.of(job.x, job.weights, plan), torch.float32 in (job.x.dtype, job.weights.dtype)
    # The vector kernel does not decode in pairs.
    by_vectors = not (plan and plan.weights.pairs) and dense_by_vectors(rows, job.weights.shape[1], in_float32)
    if not job.batch_invariant and by_words(product) and words.supports(job):
        words.project(job, product)
    elif not job.batch_invariant and by_vectors:
        vectors.project(job, None)
    else:
        blocks.project(job, blocks.block_size(job, rows), None)


@torch_op("out")
def _skinny_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, batch_invariant: bool) -> None:
    job = Projection(x, weight[None], out, batch_invariant=batch_invariant)
    if bias is not None:
        job = job._replace(addend=bias) if bias.ndim == 2 else job._replace(bias=bias[None])
    project_dense(job)


@torch_op("out")
def _grouped_matmul(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, out: Tensor, batch_invariant: bool
) -> None:
    job = Projection(x, weight, out, bias, batch_invariant=batch_invariant)
    if len(x):
        size = blocks.sorted_block_size(job)
        blocks.project(job, size, Blocks(*block_groups(offsets, rows=len(x), block_size=size)))
