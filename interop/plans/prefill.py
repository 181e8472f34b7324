"""How both backends shape attention's prefill kernel for Hopper. `docs/kernels.md` explains its schedule.

Its programs stay on their processors, and draw tickets from a counter. Each ticket stands for a program of the grid in
`attention.py`, and which processor gets it makes no difference to the result.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .. import tuning
from .attention import AttentionPlan

# The rows of a warpgroup's products.
CONSUMER_ROWS = 64
# All but the room for barriers and tickets.
_SHARED_BYTES = 226 * 1024
# Three consumers' tiles are larger, so a partial tile and a partial wave both waste more.
_MIN_ROWS_FOR_THREE, _MIN_WAVES_FOR_THREE = 2048, 6
# The KV heads whose tiles run side by side. With more, too few programs would read each key while it is in L2.
_MAX_SECTION = 8


class PrefillTiling(NamedTuple):
    """Launch settings. Keys and values each have `stages` blocks of shared memory."""

    consumers: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        """Those of a tile."""
        return self.consumers * CONSUMER_ROWS

    def query_slots(self, head_size: int, value_size: int) -> int:
        """Two where they fit, so that a tile's queries arrive while the last tile's are still in use."""
        elements = 2 * self.rows * head_size + self.stages * self.keys * (head_size + value_size)
        return 2 if 2 * elements <= _SHARED_BYTES else 1


def choose_prefill(
    rows_per_sequence: int, heads_in_batch: int, head_size: int, value_size: int, plain: bool, processors: int
) -> PrefillTiling:
    """A third consumer leaves registers only for `plain` scores, whose one mask is at the end of the keys."""
    if max(head_size, value_size) > 128:
        return PrefillTiling(2, keys=128 if head_size <= 192 and value_size <= 128 else 64, stages=2)
    waves = rows_per_sequence * heads_in_batch // (3 * CONSUMER_ROWS * processors)
    is_large = rows_per_sequence >= _MIN_ROWS_FOR_THREE and waves >= _MIN_WAVES_FOR_THREE
    return PrefillTiling(3 if plain and is_large else 2, keys=128, stages=3 if head_size + value_size <= 192 else 2)


def tuned_prefill(card: str, backend: str, tiling: PrefillTiling, problem: Mapping[str, object]) -> PrefillTiling:
    """`tiling`, or what the card's table has instead."""
    return tuning.tuned(card, f"{backend}.attention_prefill", tiling, problem, consumers=(2, 3), stages=(2, 3))


def prefill_registers(consumers: int) -> tuple[int, int]:
    """For each thread of a consumer, and of the producer's warpgroup."""
    return (232, 40) if consumers == 2 else (160, 32)


def heads_in_section(plan: AttentionPlan, kv_heads: int, processors: int) -> int:
    """The KV heads whose tiles all start before any of the next heads'. A short section would end unevenly."""
    heads = max(size for size in range(1, _MAX_SECTION + 1) if kv_heads % size == 0)
    return heads if plan.tiles * heads >= 2 * processors else kv_heads
