"""The goals for a whole run. A group's own target, in `targets.py`, is only the least that it should reach."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .decode_step import GROUPS as STEP_GROUPS
from .families import ROWS, held_out

type Record = dict[str, Any]

_WITH_PEER = [row.name for row in ROWS if row.peer and "vllm" not in row.without]
_WITH_PEER += [name for name, group in STEP_GROUPS.items() if not group.startswith(("fp8", "int4"))]
# With fewer bytes than these, a launch's fixed cost is over a tenth of the time.
STREAMING = [
    row.name
    for row in ROWS
    if re.search(r", 8192 (x|tokens)", row.name) and row.bytes >= 2**25 and not row.is_compute_bound
]


class Goal(NamedTuple):
    """The least that some rows' ratios should come to. With `of_limit`, they are shares of the measured bandwidth."""

    label: str
    names: Sequence[str]
    target: float
    combine: Callable[[Iterable[float]], float] = statistics.geometric_mean
    of_limit: bool = False

    def ratios(self, rows: Iterable[Record], backend: str) -> dict[str, float]:
        """By the names of its rows that have been measured, and are not outdated."""
        own = (row for row in rows if row["name"] in self.names and not row.get("outdated"))
        marks = ((row, row.get("limit_us") if self.of_limit else row["us"].get("vllm")) for row in own)
        return {row["name"]: mark / row["us"][backend] for row, mark in marks if mark}


def _of(*groups: str) -> list[str]:
    return [row.name for row in ROWS if row.group in groups]


WORST = Goal("The worst of those", _WITH_PEER, 0.8, min)
BANDWIDTH = Goal("Memory-bound ops at 8192 tokens, as a share of bandwidth", STREAMING, 0.88, of_limit=True)
GOALS = [
    Goal("All rows that have a vLLM peer", _WITH_PEER, 1.35),
    WORST,
    Goal("Routing", _of("route", "route, in groups"), 1.8),
    Goal("Fused quantization", _of("norm_and_quantize", "activate_and_quantize"), 2.0),
    Goal("Paged decode", _of("paged decode"), 1.05),
    Goal("Paged prefill", _of("paged prefill"), 0.95),
    Goal("Latent decode, 128 heads", _of("latent decode, 128 heads"), 0.9),
    Goal("Sparse latent attention", _of("sparse latent prefill", "sparse latent decode"), 0.85),
    *(Goal(f"Products in {kind}", _of(f"{kind} product"), 1.0) for kind in ("fp8", "int8", "block fp8")),
    Goal("Products in int4", _of("int4 product"), 0.95),
    BANDWIDTH,
    Goal("Decode step, Qwen3-8B, batch 1", ["decode step, Qwen3-8B, 1 x 1024"], 1.12),
    Goal("Decode step, Qwen3-8B, batch 64", ["decode step, Qwen3-8B, 64 x 1024"], 1.05),
    Goal("Decode step, Qwen3-30B-A3B, batch 1", ["decode step, Qwen3-30B-A3B, 1 x 1024"], 1.25),
    Goal("Ten shapes that were not tuned on", _of(held_out.GROUP), 0),
]
