"""Text and JSON that someone else wrote, read within limits on size and depth."""

import json
from pathlib import Path
from typing import Any

MIB = 2**20
# Python's objects take some thirty times the bytes of the densest JSON, so its size alone does not bound them.
MAX_JSON_VALUES = 2**22
MAX_JSON_DEPTH = 100


def read_text(path: Path, most_bytes: int) -> str:
    """Read a text file in whichever Unicode encoding and line ending an editor left it."""
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(f"{path} must be at most {most_bytes // MIB} MiB, got {size:,} bytes")
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"is not {error.encoding.upper()} text: {error.reason} at byte {error.start}"
        raise ValueError(f"{path} {problem}. Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, most_bytes: int) -> dict[str, Any]:
    """Read a file that holds a JSON object."""
    text = read_text(path, most_bytes)
    try:
        content = parse_json(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is truncated or not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def parse_json(text: str, **options: Any) -> Any:
    """`json.loads`, for which any failure is a `ValueError`, and whose result is shallow enough to recurse into."""
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise ValueError(f"it must hold at most {MAX_JSON_VALUES:,} values")
    too_deep = ValueError(f"it is nested too deeply, past {MAX_JSON_DEPTH} levels")
    try:
        level = [content := json.loads(text, parse_int=_parse_int, **options)]
    except RecursionError:
        raise too_deep from None
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (containers := [each for each in level if isinstance(each, list | dict)]):
            return content
        level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone made without Git LFS has a short note in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _parse_int(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise ValueError(f"it holds an integer of {len(digits):,} digits") from None
