"""Spreads rows over processes. They all compile at once, and then each in turn has the card to itself."""

import functools
import multiprocessing
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

from . import limits, peer
from .families import ROWS
from .goals import STREAMING, Record
from .race import Entrant, prepare, race
from .row import Row
from .targets import SHARES_OF_LIMIT

_BY_NAME = {row.name: row for row in ROWS}


def race_rows(
    rows: Sequence[Row], contenders: tuple[str, ...], peer_folder: Path | None, jobs: int
) -> Iterator[tuple[Row, Record | None]]:
    """Each row with its record. One that fails has None, and its error is printed."""
    new_worker = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), _start, (peer_folder,))
    shares = {new_worker(): rows[first::jobs] for first in range(len(rows))[:jobs]}
    # An error here comes back when the row is measured, unless it came of sharing the card's memory.
    wait([worker.submit(_compile, row.name, contenders) for worker, share in shares.items() for row in share])
    for worker, share in shares.items():
        for row in share:
            try:
                yield row, worker.submit(_measure, row.name, contenders).result()
            except Exception:
                traceback.print_exc()
                # An error on the device would fail every later row of the same process.
                worker.shutdown()
                worker = new_worker()
                yield row, None
        worker.shutdown()


def _start(peer_folder: Path | None) -> None:
    if peer_folder:
        peer.load(peer_folder)


@functools.cache
def _entrants(name: str, contenders: tuple[str, ...]) -> dict[str, Entrant]:
    return prepare(_BY_NAME[name], contenders)


def _compile(name: str, contenders: tuple[str, ...]) -> None:
    _entrants(name, contenders)


def _measure(name: str, contenders: tuple[str, ...]) -> Record:
    row = _BY_NAME[name]
    record = {key: getattr(row, key) for key in ("name", "family", "group", "bytes", "flops")}
    record["us"] = race(row, _entrants(name, contenders))
    if row.group in SHARES_OF_LIMIT or name in STREAMING:
        record["limit_us"] = round(limits.least_us(row), 2)
    return record
