"""A file of results that grows by a line as each is finished, so that a run can stop anywhere and resume."""

import fcntl
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ..files.paths import expect_writable
from ..files.text_files import MIB
from ..messages import printable
from ..sampling import Completion
from .prompt_file import Line

FORMAT_VERSION = 1
MAX_LINE_BYTES = 1024 * MIB
_OPENING = b'{"version": '


class ResultsFile:
    """The results of `lines` under `settings`. One process at a time holds it.

    Attributes:
        samples: for each line's number, those of its `n` samples that have a result.
        finished: the numbers of the lines that have all of theirs.
    """

    def __init__(self, path: Path, lines: Sequence[Line], settings: Mapping[str, Any]) -> None:
        expect_writable(path)
        self._path, self._is_new = path, not path.exists()
        stamp = json.dumps(settings, sort_keys=True, default=str)
        self._digests = {line.number: _digest(stamp, line.text) for line in lines}
        self.samples = defaultdict[int, set[int]](set)
        self.finished = set[int]()
        self._file = path.open("a+b")
        try:
            self._lock()
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())
            if self._is_new and not any(self.samples.values()):
                self._path.unlink(missing_ok=True)

    def add(self, number: int, sample: int, n: int, completion: Completion, metadata: Mapping[str, Any]) -> None:
        """Append one of a line's `n` results. Once this returns, killing the process does not lose it."""
        row = {"version": FORMAT_VERSION, "line": number, "sample": sample, "n": n, "request": self._digests[number]}
        row["metadata"] = _finite(metadata)
        row |= {name: _finite(value) for name, value in vars(completion).items() if value is not None}
        # Escaped, so that no reader can take a character of the text for the end of a line.
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        self._note(row)

    def _note(self, row: dict[str, Any]) -> None:
        self.samples[row["line"]].add(row["sample"])
        if len(self.samples[row["line"]]) == row["n"]:
            self.finished.add(row["line"])

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"cannot write {self._path}: another run is writing it") from None

    def _resume(self) -> None:
        """Check every result, and only then drop a last one that was cut short."""
        self._file.seek(0)
        end, text = 0, b"\n"
        for place, text in enumerate(iter(lambda: self._file.readline(MAX_LINE_BYTES), b""), 1):
            if len(text) == MAX_LINE_BYTES:
                raise self._foreign(place)
            try:
                # Not UTF-16, which `json` would accept: what is appended would not match it.
                rows = [json.loads(line)] if (line := text.decode("utf-8-sig")).strip() else []
            except (ValueError, RecursionError):
                # With a line ending of any kind, it is more than a result that was cut short.
                if b"\n" in text or b"\r" in text or not _OPENING.startswith(text[: len(_OPENING)]):
                    raise self._foreign(place) from None
                self._file.truncate(end)
                return
            for row in rows:
                self._note(self._checked(place, row))
            end += len(text)
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _checked(self, place: int, row: Any) -> dict[str, Any]:
        if not (isinstance(row, dict) and {"version", "request"} <= row.keys() and type(row.get("line")) is int):
            raise self._foreign(place)
        if row["version"] != FORMAT_VERSION:
            found = printable(repr(row["version"]))
            raise ValueError(f"{self._path} must have format version {FORMAT_VERSION}, got {found}")
        if not type(row.get("sample")) is type(row.get("n")) is int or not 0 <= row["sample"] < row["n"]:
            raise self._foreign(place)
        if row["line"] not in self._digests or row["request"] != self._digests[row["line"]]:
            problem = f"answers line {row['line']} of another input, or with another model or options"
            raise ValueError(printable(f"{self._path} cannot be resumed: it {problem}. Choose another --output"))
        return row

    def _foreign(self, place: int) -> ValueError:
        problem = f"its line {place} is not a result in UTF-8"
        return ValueError(f"{self._path} exists, and {problem}. Choose another --output")


def _finite(value: Any) -> Any:
    """With null for the floats that JSON lacks."""
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _digest(settings: str, text: str) -> str:
    return hashlib.blake2s(f"{settings}\n{text}".encode(errors="surrogatepass"), digest_size=8).hexdigest()
