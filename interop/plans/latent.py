"""How both backends cut a latent row into pieces, and divide attention over such rows among programs."""

import dataclasses
import functools
from typing import NamedTuple

from ..contracts.mla import MAX_VALUE_SIZE
from ..formats import FP8
from ..records import Record
from ..tuning import bucket
from .attention import AttentionPlan, plan_attention

E2M1 = "e2m1"
# The adjacent columns that a thread decodes at once. They share a scale in every record.
RUN = 16
# Hopper's bodies: a program's rows, a block's keys, the columns that a warpgroup sums, and those of the rope.
HOPPER_ROWS, HOPPER_KEYS, HOPPER_COLUMNS, HOPPER_ROPE = 64, 64, 256, 64
# This many rows of parts keep a whole device busy.
_PARTS_IN_FLIGHT = 8192
# A schedule gives every token room for the most splits. This many rows are 256 MiB.
_MAX_PARTS = 2**17


class Tiling(NamedTuple):
    """Launch settings. Planning for more programs than a processor holds splits the keys more finely."""

    rows: int
    keys: int
    programs_per_processor: int
    stages: int = 1
    evens_waves: int = 1


HOPPER_TILING = Tiling(HOPPER_ROWS, HOPPER_KEYS, programs_per_processor=1)


@dataclasses.dataclass(frozen=True)
class Piece:
    """Adjacent columns of a row that are stored alike, and are all in its value or all outside.

    Attributes:
        stored: their dtype, or `E2M1`.
        start: where they begin, in elements of the cache. A page has them again every `stride`.
        scaled: whether they are a record's codes.
    """

    first: int
    width: int
    stored: str
    start: int
    stride: int
    scaled: bool


def cut_row(record: Record | None, stored: str, width: int, value_size: int, widest: int) -> tuple[Piece, ...]:
    """The pieces of a row, of at most `widest` columns. Without a `record`, the cache's dtype is `stored`."""
    # Each is a piece to be cut, and the elements of the cache in a run of its columns.
    fields = [(Piece(0, width, stored, 0, width, scaled=False), RUN)]
    if record:
        kind, codes, tail = E2M1 if record.is_fp4 else FP8, record.codes, record.tail
        fields = [(Piece(0, record.coded, kind, codes.start, codes.stride, True), RUN * codes.size // record.coded)]
        if tail:
            fields += [
                (Piece(record.coded, tail.count, tail.dtype, tail.start, tail.stride, False), RUN * tail.itemsize)
            ]
    pieces = []
    for whole, elements in fields:
        first, end = whole.first, whole.first + whole.width
        while first < end:
            stop = min(first + widest, end, value_size if first < value_size else end)
            start = whole.start + (first - whole.first) // RUN * elements
            pieces.append(dataclasses.replace(whole, first=first, width=stop - first, start=start))
            first = stop
    return tuple(pieces)


def hopper_pieces(
    record: Record | None, operands: str, stored: str, width: int, value_size: int
) -> tuple[Piece, ...] | None:
    """How Hopper's bodies cut these rows, or None if they cannot take them. They decode only to bfloat16."""
    pieces = cut_row(record, stored, width, value_size, HOPPER_COLUMNS if stored == operands else HOPPER_ROPE)
    readable = {"bfloat16": ("bfloat16", FP8, E2M1), "float16": ("float16",)}.get(operands, ())
    fits = value_size == MAX_VALUE_SIZE and width - value_size in (0, HOPPER_ROPE)
    return pieces if fits and all(piece.stored in readable for piece in pieces) else None


def hopper_registers(decodes: bool) -> tuple[int, int, int]:
    """For each thread of the leader, the follower and the producer. They share 504."""
    return (208, 160, 136) if decodes else (240, 184, 80)


def hopper_choices(sparse: bool) -> dict[str, tuple[int, ...]]:
    """The settings worth measuring. Registers and shared memory leave Hopper's bodies a choice only of splits."""
    return {"programs_per_processor": (1, 2, 3)} | ({} if sparse else {"evens_waves": (0, 1)})


def tuning_problem(
    dtypes: tuple[str, str], heads: int, width: int, tokens: int, sequences: int | None, capacity: int
) -> dict[str, object]:
    """What tuned settings are kept by. `dtypes` are the queries', and the cache's or its record."""
    batch = {"tokens": bucket(tokens), "sequences": sequences and bucket(sequences), "keys": bucket(capacity)}
    return {"dtypes": ",".join(dtypes), "sizes": f"{heads}x{width}", **batch}


def plan_tiles(
    *, tokens: int, sequences: int | None, heads: int, max_keys: int, tiling: Tiling, processors: int
) -> AttentionPlan:
    """Attention's plan for one KV head. With no `sequences` it is for lists, and each token has tiles of its own."""
    rows, resident = tiling.rows, processors * tiling.programs_per_processor
    planned = functools.partial(plan_attention, kv_heads=1, max_keys=max_keys, rows=rows, resident_programs=resident)
    if sequences is None:
        return planned(tokens=tokens * -(-heads // rows), sequences=1, group=rows)._replace(group=heads)
    plan = planned(tokens=tokens, sequences=sequences, group=heads, evens_waves=bool(tiling.evens_waves))
    return plan._replace(splits=min(plan.splits, max(_MAX_PARTS // (tokens * heads), 2))) if plan.leading else plan


def plan_merge(tokens: int, heads: int, splits: int, most_at_once: int) -> tuple[int, int]:
    """A merging program's heads, and the parts of each that it loads at once. A small batch is bound by latency."""
    at_once = 2
    while at_once < min(splits, most_at_once) and tokens * heads * at_once < _PARTS_IN_FLIGHT:
        at_once *= 2
    return max(8 // at_once, 1), at_once


def widen_e4m3(low: str, high: str, codes: str) -> str:
    """PTX that makes two pairs of bfloat16 of a register of four e4m3. NaN's code becomes 480.

    A code's bits, put under bfloat16's sign and lowest exponents, are its value over 2^120. Hopper's own conversion
    would go by way of float16 and float32, at a quarter of the rate.
    """
    # A selector's top bit fills a byte with the code's sign.
    steps = (
        f"prmt.b32 bits, {codes}, 0, {selector}; shl.b32 bits, bits, 4; and.b32 bits, bits, 0x87F087F0;"
        f"mul.rn.bf16x2 {pair}, bits, bias;"
        for pair, selector in ((low, "0x9180"), (high, "0xB3A2"))
    )
    return f"{{ .reg .b32 bits, bias; mov.b32 bias, 0x7B807B80; {' '.join(steps)} }}"
