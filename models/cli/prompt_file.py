"""A file of prompts: JSON Lines, or plain text with a prompt on each line."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..engine.request import Request
from ..files.paths import find_file
from ..files.text_files import MIB, parse_json, read_text
from ..llm import LLM
from ..sampling import SamplingParams

MAX_BYTES = 1024 * MIB
MAX_LINES = 2**22
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAMPLING_KEYS = frozenset(field.name for field in dataclasses.fields(SamplingParams))


class Line(NamedTuple):
    """A line that is not blank, numbered from 1 as an editor would."""

    number: int
    text: str
    is_json: bool

    def requests(self, llm: LLM, defaults: SamplingParams, *, raw: bool) -> tuple[list[Request], dict[str, Any]]:
        """Its `n` requests, and the keys that mean nothing to Gemel. A bad one raises `ValueError` or `TypeError`."""
        entry = self._entry()
        prompt, messages = entry.pop("prompt", None), entry.pop("messages", None)
        if (prompt is None) == (messages is None):
            raise ValueError('it must have either "prompt" or "messages"')
        sampling = {key: entry.pop(key) for key in _SAMPLING_KEYS & entry.keys()}
        # A table that is saved as JSON has null for the cells that were left empty.
        params = dataclasses.replace(defaults, **{key: value for key, value in sampling.items() if value is not None})
        if prompt == "":
            raise ValueError("prompt is empty")
        if isinstance(prompt, str) and not raw and llm.chat_format.templates:
            messages = [{"role": "user", "content": prompt}]
        if messages is not None:
            options = {key: entry.pop(key, None) for key in ("tools", "chat_template_kwargs")}
            prompt = llm.prompter.encode_chat("messages", messages, **options)
        return llm.prompter.requests("prompt", prompt, params), entry

    def _entry(self) -> dict[str, Any]:
        if not self.is_json:
            return {"prompt": self.text}
        try:
            entry = parse_json(self.text, parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not one JSON value: {error.msg} at column {error.colno}") from None
        if not isinstance(entry, dict | str):
            raise ValueError(f"it must be a JSON object or string, got {type(entry).__name__}")
        return entry if isinstance(entry, dict) else {"prompt": entry}


def read_lines(path: Path) -> list[Line]:
    """The file's prompts. Its suffix says whether they are JSON."""
    text, is_json = read_text(find_file("--input", path), MAX_BYTES), path.suffix.lower() in _JSON_SUFFIXES
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"{path} must have at most {MAX_LINES:,} lines")
    # Files that were joined end to end keep their byte-order marks.
    text = text.replace("\n\ufeff", "\n")
    if is_json and text.lstrip().startswith("["):
        raise ValueError(f"{path} starts a JSON array, but must have one JSON object or string on each line")
    # Not `splitlines`, which also breaks at characters that a prompt may hold.
    lines = [Line(number, line, is_json) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError(f"{path} holds no prompts")
    return lines


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}, which is not JSON: write null")
