"""Compiled code on disk. Trouble with the disk is logged, and costs only the time to compile."""

import hashlib
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "GEMEL_CACHE_DIR"
_SUFFIX = ".compiled"


class Entry:
    """The place of one file, which the `repr` of `key` names."""

    def __init__(self, kind: str, key: object) -> None:
        folder = _folder(kind)
        self._path = folder and folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}{_SUFFIX}"

    def load[T](self, decode: Callable[[bytes], T]) -> T | None:
        """What the file holds, if it is there and whole."""
        if not (self._path and self._path.is_file()):
            return None
        try:
            stored = self._path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() != stored[:32]:
                raise ValueError("it is damaged")
            self._path.touch()
            return decode(stored[32:])
        except (OSError, ValueError, RuntimeError) as error:
            logger.warning("Compiling again, since %s cannot be used: %s", self._path, _first_line(error))
            return None

    def save(self, encode: Callable[[], bytes], most_bytes: float) -> None:
        """Write it whole or not at all. Past `most_bytes`, the files of its kind that were used longest ago go."""
        if not self._path:
            return
        draft = self._path.with_stem(secrets.token_hex(8))
        try:
            payload = encode()
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(self._path)
            _prune(self._path.parent, most_bytes)
        except (OSError, ValueError, RuntimeError) as error:
            logger.warning("Compiled code cannot be kept in %s: %s", self._path.parent, _first_line(error))


@cache
def compilers() -> list[tuple[str, str]]:
    """The installed packages of JAX and NVIDIA, with their versions."""
    installed = ((each.name or "", each.version) for each in distributions())
    return sorted((name, version) for name, version in installed if name.startswith(("jax", "nvidia")))


def _folder(kind: str) -> Path | None:
    """None if the cache is switched off, or has no folder that is the user's alone."""
    if (named := os.environ.get(FOLDER_VARIABLE)) == "":
        return None
    try:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gemel")
        folder = Path(named or usual).expanduser() / kind
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
            raise OSError(f"others can write to {folder}, and so could run code in this process")
    except (OSError, RuntimeError) as error:
        _warn_once(f"Compiled code is not kept on disk: {_first_line(error)}. Set {FOLDER_VARIABLE} to another folder")
        return None
    return folder


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _prune(folder: Path, most_bytes: float) -> None:
    with suppress(FileNotFoundError):  # Another process is pruning.
        total = 0
        for file in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
            if (total := total + file.stat().st_size) > most_bytes:
                file.unlink()
