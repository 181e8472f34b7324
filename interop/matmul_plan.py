"""Which of the two product kernels a call gets on a GPU, the same in both backends. `docs/kernels.md` has the reasons.

The vector kernel needs no tensor cores and no sorting, but reads a weight again for each route, or each few rows.
"""

VECTOR_ROWS = 4


def experts_by_vectors(tokens: int, top_k: int, experts: int) -> bool:
    """Whether routes are so few that they seldom share an expert."""
    return top_k <= 16 and (tokens == 1 or 4 * tokens * top_k <= min(experts, 256))


def dense_by_vectors(rows: int, outputs: int, float32: bool) -> bool:
    """Whether rereading the weight from L2 is cheaper than leaving most processors, or the tensor cores, idle."""
    return rows <= VECTOR_ROWS or (rows <= 64 if float32 else rows * outputs <= 4096)
