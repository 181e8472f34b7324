"""The latent attention body that runs on every device."""

import triton
import triton.language as tl

from ..attention.scores import HIDDEN, NO_SCORE, filled
from ..attention.softmax import weigh
from ..attention.work import Share
from ..runtime import Strided
from ..tiles import at, padded_range
from .operands import E2M1, RUN, decoded, fetch, load_queries, score_factors
from .problem import Call, Source
from .results import finish, store_columns
from .work import last_seen, look_up, place_of


@triton.jit
def portable_body(call: Call, share: Share, stretches: tl.tuple, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr) -> None:
    """Fold a program's keys into its rows' softmax, and store the result. Queries and sums are held piece by piece."""
    ROWS: tl.constexpr = PROBLEM.rows
    row = share.first_row + tl.arange(0, ROWS)
    queries: tl.tuple = ()
    sums: tl.tuple = ()
    for i in tl.static_range(len(PROBLEM.pieces)):
        column = padded_range(PROBLEM.pieces[i].width)
        queries += (
            load_queries(call, share, row, column, PROBLEM.pieces[i].first, PROBLEM.pieces[i].width, PROBLEM, OPERANDS),
        )
        if PROBLEM.pieces[i].first < PROBLEM.value_size:
            sums += (tl.zeros([ROWS, column.shape[0]], tl.float32),)

    state, factors = (filled(row, NO_SCORE), filled(row, 0.0), sums), score_factors(call, row)
    for i in tl.static_range(len(stretches)):
        state = _attend(call.sources[i], share, stretches[i], row, queries, factors, state, PROBLEM, OPERANDS)

    peak, total, sums = state
    factors = finish(call, share, row, peak, total, PROBLEM)
    if PROBLEM.leading and share.splits == 1:
        _store(call.whole.out, share, row, sums, factors, PROBLEM)
    else:
        _store(call.results.out, share, row, sums, factors, PROBLEM)


@triton.jit
def _store(
    out: Strided, share: Share, row: tl.tensor, sums: tl.tuple, factors: tl.tensor, PROBLEM: tl.constexpr
) -> None:
    for i in tl.static_range(len(sums)):
        column, attended = padded_range(PROBLEM.pieces[i].width), sums[i] * factors[:, None]
        store_columns(out, share, row, column, attended, PROBLEM.pieces[i].first, PROBLEM.pieces[i].width, PROBLEM)


@triton.jit
def _attend(
    source: Source, share: Share, stretch: tl.tuple, row: tl.tensor, queries: tl.tuple, factors: tl.tensor,
    state: tl.tuple, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    KEYS: tl.constexpr = PROBLEM.keys
    begin, end, count = stretch
    peak, total, sums = state
    # Entries are looked up a block ahead. Seeing one load depend on another, Triton would halve the pipeline's depth.
    following = look_up(source, share, count, begin * KEYS + tl.arange(0, KEYS), PROBLEM.sparse)
    for block in range(begin, end):
        key, entry = block * KEYS + tl.arange(0, KEYS), following
        following = look_up(source, share, count, key + KEYS, PROBLEM.sparse)
        place = place_of(source, entry, key, PROBLEM.sparse)
        products = tl.zeros([row.shape[0], KEYS], tl.float32)
        tiles: tl.tuple = ()
        for i in tl.static_range(len(queries)):
            tiles += (_load_piece(source, place, i, PROBLEM, OPERANDS),)
            products = tl.dot(queries[i], tl.trans(tiles[i]), products, input_precision="ieee")
        seen = place[2][None, :] if PROBLEM.sparse else key[None, :] <= last_seen(share, row, PROBLEM)[:, None]
        peak, total, weights, decay = weigh(peak, total, tl.where(seen, products, HIDDEN), factors)
        added: tl.tuple = ()
        for i in tl.static_range(len(sums)):
            added += (tl.dot(weights.to(OPERANDS), tiles[i], sums[i] * decay[:, None], input_precision="ieee"),)
        sums = added
    return peak, total, sums


@triton.jit
def _load_piece(
    source: Source, place: tl.tuple, INDEX: tl.constexpr, PROBLEM: tl.constexpr, OPERANDS: tl.constexpr
) -> tl.tensor:
    PIECE: tl.constexpr = PROBLEM.pieces[INDEX]
    page, row, used = place
    if source.cache.base.dtype.element_ty == OPERANDS:  # With two axes, Triton copies it straight to shared memory.
        column = padded_range(PIECE.width)[None, :]
        pointers = at(source.cache, (page[:, None], row[:, None], PIECE.start + column))
        tile = tl.load(pointers, used[:, None] & (column < PIECE.width), 0.0)
    else:
        run, lane = padded_range(PIECE.width // RUN), tl.arange(0, RUN // 2 if PIECE.stored == E2M1 else RUN)
        place = page[:, None, None], row[:, None, None], used[:, None, None]
        stored, scales = fetch(source, place, run[None, :, None], lane[None, None, :], INDEX, PROBLEM)
        tile = decoded(stored, scales, INDEX, PROBLEM, OPERANDS)
    return tile
