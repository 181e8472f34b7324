"""Quoting files and other libraries in messages, which end up on a terminal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_MESSAGE = 1000


def printable(text: str) -> str:
    """One line of bounded length, with all that a terminal would obey or hide written as Python's escapes."""
    if len(text) > MAX_MESSAGE:  # The end often says what was expected.
        text = f"{text[: MAX_MESSAGE // 2]} ... {text[-MAX_MESSAGE // 4 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextmanager
def blame(*path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the path of a file, or of a tensor, in front of any complaint about its values."""
    try:
        yield
    except ValueError as error:
        raise ValueError(printable(f"{Path(*path)}: {error}")) from None


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    return printable(str(error).strip().partition("\n")[0].strip() or type(error).__name__)
