"""A file of results that grows by a line as each is finished, so that a run can stop anywhere and resume."""

import dataclasses
import fcntl
import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .files import expect_writable
from .prompt_file import Line
from .sampling import Completion

FORMAT_VERSION = 1
_OPENING = b'{"version": '


class ResultsFile:
    """The results of `lines` under `settings`. One process at a time holds it, and `finished` numbers those it has."""

    def __init__(self, path: Path, lines: Sequence[Line], settings: Mapping[str, Any]) -> None:
        expect_writable(path)
        self._path, self._is_new = path, not path.exists()
        stamp = json.dumps(settings, sort_keys=True, default=str)
        self._digests = {line.number: _digest(stamp, line.text) for line in lines}
        self._file = path.open("a+b")
        try:
            self._lock()
            self.finished = self._resume()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())
            if self._is_new and not self.finished:
                self._path.unlink(missing_ok=True)

    def add(self, number: int, completion: Completion, metadata: Mapping[str, Any]) -> None:
        """Append the result of a line. Once this returns, killing the process does not lose it."""
        row = {"version": FORMAT_VERSION, "line": number, "request": self._digests[number], "metadata": metadata}
        row |= dataclasses.asdict(completion)
        row["logprobs"] = [each if math.isfinite(each) else None for each in completion.logprobs]
        # Escaped, so that no reader can take a character of the text for the end of a line.
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self.finished.add(number)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"cannot write {self._path}: another run is writing it") from None

    def _resume(self) -> set[int]:
        """Check every result, and only then drop a last one that was cut short."""
        self._file.seek(0)
        finished, end, text = set[int](), 0, b"\n"
        for place, text in enumerate(self._file, 1):
            try:
                rows = [json.loads(text)] if text.strip() else []
            except ValueError:
                if text.endswith(b"\n") or not _OPENING.startswith(text[: len(_OPENING)]):
                    raise self._foreign(place) from None
                self._file.truncate(end)
                return finished
            finished.update(self._number(place, row) for row in rows)
            end += len(text)
        if not text.endswith(b"\n"):
            self._file.write(b"\n")
        return finished

    def _number(self, place: int, row: Any) -> int:
        if not (isinstance(row, dict) and {"version", "request"} <= row.keys() and type(row.get("line")) is int):
            raise self._foreign(place)
        if row["version"] != FORMAT_VERSION:
            raise ValueError(f"{self._path} must have format version {FORMAT_VERSION}, got {row['version']!r}")
        if row["request"] != self._digests.get(row["line"]):
            problem = f"answers line {row['line']} of another input, or with another model or options"
            raise ValueError(f"{self._path} cannot be resumed: it {problem}. Choose another --output")
        return int(row["line"])

    def _foreign(self, place: int) -> ValueError:
        return ValueError(f"{self._path} exists, and its line {place} is not a result. Choose another --output")


def _digest(settings: str, text: str) -> str:
    return hashlib.blake2s(f"{settings}\n{text}".encode(errors="surrogatepass"), digest_size=8).hexdigest()
