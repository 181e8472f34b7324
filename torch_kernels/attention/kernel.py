"""The attention kernel: a tile of queries finds its keys, and folds them into a running softmax."""

import triton
import triton.language as tl

from ...interop.contracts.attention import Tables
from ..runtime import Strided
from ..tiles import await_inputs
from .portable import portable_body
from .problem import Call
from .work import find_share, own_place

_SIZES = ["tokens", "sequences", "pages", "max_keys", "ranges", "nodes"]


@triton.jit(do_not_specialize=_SIZES)
def attention_kernel(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    block_table: Strided | None,
    query_starts: Strided,
    kv_bounds: Strided,
    schedule: tl.tensor | None,
    tables: Tables,
    out: Strided,
    lse: Strided | None,
    tokens: int,
    sequences: int,
    pages: int,
    max_keys: int,
    scale: float,
    ranges: int | None,
    nodes: int | None,
    OPTIONS: tl.constexpr,
    PROBLEM: tl.constexpr,
    OPERANDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One tile of rows, one KV head and one split of the keys."""
    await_inputs(PDL)
    share, idle = find_share(query_starts, kv_bounds, schedule, tokens, sequences, max_keys, own_place(), PROBLEM)
    if idle:
        return
    # Assigned to a name, the strides that are compiled in would become values.
    portable_body(
        Call(q, k_cache, v_cache, block_table, tables, out, lse, pages, scale, ranges),
        share,
        nodes,
        OPTIONS,
        PROBLEM,
        OPERANDS,
    )
