"""Choosing the keys of sparse attention, at DeepSeek-V3.2's sizes."""

import functools

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import Row
from ..timing import time_torch

K, PAGE_SIZE = 2048, 64
_MAX_COOPERATIVE_ROWS = 64


def plain_select_top_k(f: Framework, logits: Array, ends: Array, k: int) -> Array:
    # A stable sort, since a framework's own top-k may break a tie either way.
    return f.cast(f.xp.argsort(logits, descending=True, stable=True)[:, :k], f.xp.int32)


def _top_k_calls(logits: Tensor, ends: Tensor, out: Tensor) -> list[Call]:
    (rows, columns), k, ops = logits.shape, out.shape[1], torch.ops._C
    starts, workspace = torch.zeros_like(ends), ends.new_zeros(2**20, dtype=torch.uint8)
    calls: list[Call] = [
        lambda: ops.top_k_per_row_prefill(logits, starts, ends, out, rows, *logits.stride(), k),
        lambda: ops.top_k_per_row_decode(logits, 1, ends, out, rows, *logits.stride(), k),
        lambda: ops.persistent_topk(logits, ends, out, workspace, k, columns),
        lambda: ops.cooperative_topk(logits, ends, out, workspace, k, columns),
    ]
    return calls if rows <= _MAX_COOPERATIVE_ROWS else calls[:-1]


@functools.cache
def _fastest_top_k(rows: int, columns: int, k: int) -> int:
    with torch.device("cuda"):
        calls = _top_k_calls(**_rows_of_logits(rows, columns), out=torch.empty(rows, k, dtype=torch.int32))
    for call in calls:
        call()
    return min(range(len(calls)), key=lambda i: time_torch([calls[i]] * 6))


def vllm_select_top_k(logits: Tensor, ends: Tensor, k: int) -> Call:
    """Whichever of vLLM's four is the fastest at this shape."""
    out = ends.new_empty(len(ends), k)
    call = _top_k_calls(logits, ends, out)[_fastest_top_k(*logits.shape, k)]
    return lambda: call() or out


def _rows_of_logits(rows: int, columns: int) -> dict[str, Tensor]:
    """Normal, but with no two alike in a row, since vLLM's choice among ties is not specified."""
    values = torch.special.ndtri((torch.arange(columns, dtype=torch.float64) + 0.5) / columns).float()
    return {"logits": values[torch.rand(rows, columns).argsort()], "ends": torch.full((rows,), columns).int()}


def selection(rows: int, columns: int) -> Row:
    return Row(
        "indexer",
        "select_top_k",
        f"DeepSeek-V3.2, {rows} x {columns}",
        functools.partial(_rows_of_logits, rows, columns),
        4 * rows * (columns + K),
        plain_select_top_k,
        vllm_select_top_k,
        options={"k": K},
        max_calls=12,
        settled=lambda results: [results[0].sort().values],
    )


def plain_positions_to_slots(
    f: Framework, positions: Array, block_table: Array, sequences: Array, page_size: int
) -> Array:
    return block_table[sequences[:, None], positions // page_size] * page_size + positions % page_size


def _table(sequences: int, length: int) -> Tensor:
    return torch.randperm(sequences * length // PAGE_SIZE).int().view(sequences, -1)


def conversion(tokens: int, sequences: int, length: int = 32768) -> Row:
    def build() -> dict[str, Tensor]:
        return {
            "positions": torch.randint(length, (tokens, K)).sort().values.int(),
            "block_table": _table(sequences, length),
            "sequences": (torch.arange(tokens) * sequences // tokens).int(),
        }

    shape, options = f"DeepSeek-V3.2, {tokens} x {K}", {"page_size": PAGE_SIZE}
    return Row("indexer", "positions_to_slots", shape, build, 8 * tokens * K, plain_positions_to_slots, options=options)


ROWS = [
    *(selection(rows, columns) for rows in (1, 64) for columns in (8192, 163840)),
    selection(2048, 32768),
    conversion(64, 64),
    conversion(8192, 1),
]
