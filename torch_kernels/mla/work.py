"""Finding a program's keys. A page table and a list of slots differ only in how an entry names a row."""

import triton
import triton.language as tl

from ..attention.work import Share
from ..runtime import Strided
from ..tiles import at, clipped
from .problem import Source


@triton.jit
def share_of_token(PROBLEM: tl.constexpr) -> Share:
    """In sparse attention, each token is a sequence."""
    TILES: tl.constexpr = (PROBLEM.group + PROBLEM.rows - 1) // PROBLEM.rows
    token, first_row = tl.program_id(0) // TILES, tl.program_id(0) % TILES * PROBLEM.rows
    zero = token * 0
    return Share(token, zero == 0, token, zero + 1, zero, zero, zero, first_row, tl.program_id(1), tl.num_programs(1))


@triton.jit
def count_of(share: Share, counts: Strided | None, capacity: int, PROBLEM: tl.constexpr) -> tl.tensor:
    """How many of a source's keys some row of the program may see."""
    count = capacity
    if not PROBLEM.sparse:
        count = last_seen(share, share.first_row + PROBLEM.rows - 1, PROBLEM) + 1
    elif counts is not None:
        count = tl.minimum(tl.load(at(counts, (share.sequence,))), capacity)
    return tl.maximum(count, 0)


@triton.jit
def find_stretches(share: Share, counts: tl.tuple, KEYS: tl.constexpr) -> tl.tuple:
    """`(begin, end, count)` for each source: the program's blocks of its keys. Those of all are split evenly."""
    blocks = 0
    for i in tl.static_range(len(counts)):
        blocks += tl.cdiv(counts[i], KEYS)
    each = tl.cdiv(blocks, share.splits)
    begin = share.split * each
    stretches: tl.tuple = ()
    for i in tl.static_range(len(counts)):
        blocks = tl.cdiv(counts[i], KEYS)
        stretches += ((clipped(begin, blocks), clipped(begin + each, blocks), counts[i]),)
        begin -= blocks
    return stretches


@triton.jit
def last_seen(share: Share, row: tl.tensor, PROBLEM: tl.constexpr) -> tl.tensor:
    """The last key of its sequence that a packed row sees."""
    later = tl.maximum(share.queries - 1 - row // PROBLEM.group, 0) if PROBLEM.causal else row * 0
    return share.length - 1 - later


@triton.jit
def look_up(source: Source, share: Share, count: tl.tensor, key: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """Each key's entry. It is unsigned, so that one comparison with the source's limit tells whether it is used."""
    column = key if SPARSE else key.to(tl.uint32) // source.page_size
    return tl.load(at(source.table, (share.sequence, column)), key < count, -1).to(tl.uint32)


@triton.jit
def place_of(source: Source, entry: tl.tensor, key: tl.tensor, SPARSE: tl.constexpr) -> tl.tuple:
    """Each key's page and row, and whether it has any."""
    page = entry // source.page_size if SPARSE else entry
    row = (entry if SPARSE else key.to(tl.uint32)) % source.page_size
    return page, row.to(tl.int32), entry < tl.cast(source.limit, tl.uint32)
