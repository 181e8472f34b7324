"""The attention body that runs on every target."""

from collections.abc import Callable

from jax import Array
from jax.experimental import pallas as pl

from ..targets.base import Program, Ref, Target, next_power_of_2
from ..targets.gpu import GpuProgram
from ..targets.mosaic import MosaicGpu
from ..targets.pages import fold_pages
from .operands import decoded, load_queries
from .problem import Problem, Refs
from .scores import Scoring
from .softmax import Softmax
from .work import Work


def choose_tile(target: Target, rows_per_sequence: int, group: int, row_bytes: int) -> tuple[int, int]:
    """A program's rows, and the keys in a block."""
    if isinstance(target, MosaicGpu):
        return 64, 64
    if target.is_gpu:
        keys = min(max(16384 // next_power_of_2(row_bytes), 16), 64)
        return 16 if rows_per_sequence <= 16 else keys, keys
    # These targets move a token's heads together.
    return group * max(min(rows_per_sequence, 128) // group, 1), 128


def body(problem: Problem) -> Callable[..., None]:
    """The kernel for `problem`."""

    def attention_kernel(p: Program, *arguments: Ref) -> None:
        refs = Refs.of(*arguments)
        work = Work.of(p, problem, refs)

        @pl.when(work.first_row < work.end_row)
        def _() -> None:
            rows, width = problem.plan.rows, problem.value_width
            query, scale = load_queries(p, problem, refs, work, rows)
            scoring = Scoring(p, problem, refs, work, rows, scale)

            def attend(first_key: Array, tiles: list[Array], state: Softmax) -> Softmax:
                keys, values = (decoded(problem, *tiles[side::2]) for side in range(2))
                weights, state = state.weigh(*scoring(p.dot(query, keys, transpose_b=True), first_key))
                return state._replace(weighted=state.weighted + p.dot(weights.astype(values.dtype), values))

            width = p.padded((rows, width))[1] if isinstance(p, GpuProgram) else width
            state = Softmax.start(rows, width, work, scoring.by_head("sinks"))
            state = fold_pages(p, work.pages(problem, refs), work.begin, work.end, problem.keys, attend, state)
            state.store(p, problem, refs, work)

    return attention_kernel
