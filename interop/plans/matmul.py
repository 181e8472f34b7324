"""How both backends schedule a product on a GPU. `docs/kernels.md` has the reasons.

The vector kernel needs no tensor cores and no sorting, but reads a weight again for each route, or each few rows.

The block kernel never splits a sum, so a batch-invariant product always takes it. Tensor cores add a fixed run of
inputs to an element at a time, whatever the tile's shape. XLA on a CPU promises no such thing, so it gets one shape.
"""

from typing import Any

from ..contracts.checks import dtype_name
from ..tuning import bucket

VECTOR_ROWS = 4
# Neighbouring programs go down this many blocks before they move across, so that both operands are found in L2.
BLOCKS_TOGETHER = 8


def experts_by_vectors(tokens: int, top_k: int, experts: int) -> bool:
    """Whether routes are so few that they seldom share an expert."""
    return top_k <= 16 and (tokens == 1 or 4 * tokens * top_k <= min(experts, 256))


def dense_by_vectors(rows: int, outputs: int, float32: bool) -> bool:
    """Whether rereading the weight from L2 is cheaper than leaving most processors, or the tensor cores, idle."""
    return rows <= VECTOR_ROWS or (rows <= 64 if float32 else rows * outputs <= 8192)


def tiles_per_item(column_tiles: int, most: int, blocks: int, processors: int) -> int:
    """How many of a block's tiles share one look-up of its routes: up to `most`, while processors get several items."""
    most = min(most, blocks * column_tiles // (8 * processors))
    return max((tiles for tiles in range(2, most + 1) if column_tiles % tiles == 0), default=1)


def problem_of(job: Any, **sizes: int) -> dict[str, object]:
    """What the tuned settings of either backend's `Projection` go by, with any further `sizes` of its kernel's."""
    quantization, (experts, outputs, _) = job.quantization, job.weights.shape
    forms = (quantization.x_form, quantization.form) if quantization else ()
    problem = {
        "routes": bucket(job.out.shape[0]),
        "weights": f"{experts}x{outputs}x{job.inputs}",
        "dtypes": ",".join(dtype_name(array) for array in (job.x, job.weights, job.out)),
        "codes": ",".join(
            f"{form.element.kind}{form.element.bits}:{form.rows}x{form.columns}" for form in forms if form
        ),
        "zeros": any(form.has_zeros for form in forms if form),
        "parts": job.parts,
        "addend": job.addend is not None,
    }
    return problem | sizes
