"""The attention body that runs on every target."""

from collections.abc import Callable

from jax import Array
from jax.experimental import pallas as pl

from ..targets.base import Pages, Program, Ref, Target, next_power_of_2
from ..targets.mosaic import MosaicGpu
from .tiles import Problem, Softmax, Work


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

    def attention_kernel(p: Program, block_table: Ref, query_starts: Ref, kv_lengths: Ref, *refs: Ref) -> None:
        q, k_cache, v_cache, out, lse = refs
        work = Work.of(p, problem, query_starts, kv_lengths)

        @pl.when(work.first_row < work.end_row)
        def _() -> None:
            query = p.load_rows(q.at[:, work.kv_head], work.first_row, work.end_row, problem.plan.rows)

            def attend(block: Array, keys: Array, values: Array, state: Softmax) -> Softmax:
                scores = work.masked(p.dot(query, keys, transpose_b=True), block, problem.plan.group)
                weights, state = state.weigh(scores, problem.scale)
                return state._replace(weighted=state.weighted + p.dot(weights.astype(values.dtype), values))

            first_entry = work.sequence * problem.max_pages
            pages = Pages(k_cache, v_cache, problem.layout, block_table, first_entry, work.kv_head, work.length)
            state = p.fold_pages(pages, work.begin, work.end, problem.keys, attend, Softmax.empty(*query.shape))
            state.store(p, problem, work, query_starts, out, lse)

    return attention_kernel
