"""Launch settings that were measured on a card. `docs/performance.md` has the format.

A kernel offers its heuristic's answer and the values worth trying. A table changes that answer only for the card and
the problem that it was measured on.
"""

import contextlib
import contextvars
import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "GEMEL_TUNING_DIR"
VERSION = 1
_SHIPPED = Path(__file__).with_name("tuned")
_MAX_BYTES = 2**24

type Settings = dict[str, int]
# By kernel, then by problem.
type Table = dict[str, dict[str, Settings]]


class Offer(NamedTuple):
    """What the heuristic chose for one problem, and the values that each setting may take."""

    heuristic: Settings
    choices: Mapping[str, Sequence[int]]


class _Trial(NamedTuple):
    settings: Mapping[tuple[str, str], Settings]
    offers: dict[tuple[str, str], Offer]


_TRIAL = contextvars.ContextVar[_Trial | None]("trial", default=None)


def tuned[S](card: str, kernel: str, heuristic: S, problem: Mapping[str, object], **choices: Sequence[int]) -> S:
    """`heuristic`, a named tuple or a dataclass, with the fields that the card's table has for this problem.

    `problem` must tell apart any two calls of which only one could run with some of the `choices`.
    """
    key = " ".join(f"{name}={value}" for name, value in problem.items())
    if trial := _TRIAL.get():
        trial.offers[kernel, key] = Offer({name: getattr(heuristic, name) for name in choices}, choices)
        return _replaced(heuristic, trial.settings.get((kernel, key), {}))
    settings = table_of(card).get(kernel, {}).get(key, {})
    allowed = {name: (*values, getattr(heuristic, name)) for name, values in choices.items()}
    if any(value not in allowed.get(name, ()) for name, value in settings.items()):
        _warn_once(f"{kernel} does not take the tuned {settings} for {key}, and uses its heuristic")
        return heuristic
    return _replaced(heuristic, settings)


def bucket(size: int) -> int:
    """The power of two that stands for a size that changes from call to call."""
    return 1 << max(size - 1, 0).bit_length()


@contextlib.contextmanager
def trial(settings: Mapping[tuple[str, str], Settings]) -> Iterator[dict[tuple[str, str], Offer]]:
    """Use these settings, by kernel and problem, and the heuristics otherwise. Yields the offers, keyed likewise.

    Compiled JAX functions and torch's replays keep the settings that they were made with.
    """
    token = _TRIAL.set(current := _Trial(settings, {}))
    try:
        yield current.offers
    finally:
        _TRIAL.reset(token)


def path_of(card: str) -> Path | None:
    """Where a card's table is kept. None if tables are switched off, or there is no card."""
    if not card or (folder := os.environ.get(FOLDER_VARIABLE)) == "":
        return None
    return Path(folder or _SHIPPED).expanduser() / f"{file_stem(card)}.json"


def file_stem(card: str) -> str:
    """A card's name, fit for a file's."""
    return re.sub(r"[^a-z0-9]+", "-", card.lower()).strip("-")


@functools.cache
def table_of(card: str) -> Table:
    """Read once, so that a process never mixes two tables."""
    path = path_of(card)
    if path and not path.parent.is_dir() and FOLDER_VARIABLE in os.environ:
        raise ValueError(f"{FOLDER_VARIABLE} must name a folder of tuning tables, got {path.parent}")
    return read(path) if path and path.exists() else {}


def read(path: Path) -> Table:
    """The table in a file, in any Unicode encoding."""
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise ValueError(f"{path} must be a tuning table of at most {_MAX_BYTES >> 20} MiB, got {size:,} bytes")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or not JSON: {error}") from None
    if (version := content.get("version") if isinstance(content, dict) else None) != VERSION:
        raise ValueError(f"{path} must be a tuning table with a version of {VERSION}, got {version!r:.40}")
    if not _is_nested(content.get("kernels"), depth=3):
        raise ValueError(f'{path} must have "kernels", which maps kernels to problems, and those to integer settings')
    return dict(content["kernels"])


def write(path: Path, card: str, table: Table) -> None:
    """Replace the file whole, or not at all."""
    draft = path.with_suffix(f".{os.getpid()}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    ordered = {kernel: dict(sorted(problems.items())) for kernel, problems in sorted(table.items()) if problems}
    try:
        draft.write_text(json.dumps({"version": VERSION, "card": card, "kernels": ordered}, indent=1) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _is_nested(value: object, depth: int) -> bool:
    if not depth:
        return isinstance(value, int)
    return isinstance(value, dict) and all(_is_nested(each, depth - 1) for each in value.values())


def _replaced(heuristic: Any, settings: Settings) -> Any:
    if hasattr(heuristic, "_replace"):
        return heuristic._replace(**settings)
    return dataclasses.replace(heuristic, **settings)
