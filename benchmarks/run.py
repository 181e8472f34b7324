"""What `python -m benchmarks` does with each row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import limits
from .families import BY_NAME
from .goals import STREAMING, Record
from .race import BASELINES, CONTENDERS, prepare, race
from .row import Row
from .targets import SHARES_OF_LIMIT


class Heat(NamedTuple):
    """A row's name, and who races on it."""

    name: str
    contenders: Sequence[str]


def heat_of(row: Row, *, has_peer: bool, baselines: bool) -> Heat:
    """A row with no kernel of vLLM's is measured against the baselines, so it keeps them."""
    is_peerless = not row.peer or "vllm" in row.without
    absent = (() if has_peer else ("vllm",)) + (() if baselines or is_peerless else BASELINES)
    return Heat(row.name, tuple(name for name in CONTENDERS if name not in absent))


def prepare_record(heat: Heat) -> Callable[[], Record]:
    """Compile a heat. Gives the function that races it, for its entry in the results file."""
    row = BY_NAME[heat.name]
    entrants = prepare(row, heat.contenders)

    def measure() -> Record:
        record = {key: getattr(row, key) for key in ("name", "family", "group", "bytes", "flops")}
        record["us"] = race(row, entrants)
        if row.group in SHARES_OF_LIMIT or row.name in STREAMING:
            record["limit_us"] = round(limits.least_us(row), 2)
        return record

    return measure
