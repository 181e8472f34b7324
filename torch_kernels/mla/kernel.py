"""The latent attention kernel, dense or sparse: a tile of heads finds its keys, and folds them into a softmax."""

import triton
import triton.language as tl
from triton.experimental import gluon

from ..attention.work import Share, find_share, own_place
from ..runtime import Strided
from ..tiles import await_inputs
from .hopper import hopper_body
from .portable import portable_body
from .problem import Call, Results, Source
from .work import count_of, find_stretches, share_of_token

_SIZES = ["tokens", "sequences", "limit", "capacity", "extra_limit", "extra_capacity"]


@triton.jit(do_not_specialize=_SIZES)
def latent_attention_kernel(
    q: Strided,
    q_rope: Strided | None,
    cache: Strided,
    table: Strided,
    counts: Strided | None,
    extra_cache: Strided | None,
    extra_table: Strided | None,
    extra_counts: Strided | None,
    query_starts: Strided | None,
    schedule: tl.tensor | None,
    q_scale: tl.tensor | None,
    cache_scale: tl.tensor | None,
    sinks: Strided | None,
    results: Results,
    whole: Results,
    tokens: int,
    sequences: int,
    limit: int,
    capacity: int,
    extra_limit: int,
    extra_capacity: int,
    scale: float,
    empty_lse: float,
    PROBLEM: tl.constexpr,
    OPERANDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile of rows and one split of the keys. A row of `table` has room for `capacity` keys."""
    await_inputs(PDL)
    if PROBLEM.sparse:
        share = share_of_token(PROBLEM)
    else:
        share, idle = find_share(query_starts, counts, schedule, tokens, sequences, capacity, own_place(), PROBLEM)
        if idle:
            return
    keys: tl.tuple = (count_of(share, counts, capacity, PROBLEM),)
    if PROBLEM.extra_page_size:
        keys += (count_of(share, extra_counts, extra_capacity, PROBLEM),)
    # Assigned to a name, the strides that are compiled in would become values.
    _attend(
        Call(
            q,
            q_rope,
            (
                Source(cache, table, limit, PROBLEM.page_size),
                Source(extra_cache, extra_table, extra_limit, PROBLEM.extra_page_size),
            ),
            q_scale,
            cache_scale,
            sinks,
            results,
            whole,
            scale,
            empty_lse,
        ),
        share,
        find_stretches(share, keys, PROBLEM.keys),
        PROBLEM,
        OPERANDS,
    )


@triton.jit
def _attend(call: Call, share: Share, stretches: tl.tuple, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr) -> None:
    if PROBLEM.specialized:
        hopper_body(call, share, stretches, PROBLEM, OPERANDS)
    else:
        portable_body(call, share, stretches, PROBLEM, OPERANDS)


# The same source, compiled as Gluon.
specialized_kernel = gluon.jit(latent_attention_kernel.fn, do_not_specialize=_SIZES)
