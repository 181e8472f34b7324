"""Single files that a user names: finding one to read, and replacing one in a single step."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def find_file(argument: str, path: str | os.PathLike[str]) -> Path:
    """The file that an argument names, which must have something in it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{argument} must be the path of a file, got {path!r}")
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"{argument}: {file} {'is not a regular file' if file.exists() else 'does not exist'}")
    if not file.stat().st_size:
        raise ValueError(f"{argument}: {file} is empty")
    return file


def expect_writable(path: Path) -> None:
    """Fail now if `replace_text` would, leaving nothing behind."""
    with _draft(path):
        pass


def replace_text(path: Path, text: str) -> None:
    """Write a file whole or not at all, even if the process is killed or the power fails."""
    with _draft(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A new file in the folder of the one that `path` leads to, and that one."""
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".gemel-{secrets.token_hex(8)}")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
