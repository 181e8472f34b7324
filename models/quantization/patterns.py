"""The regular expressions with which a config picks modules. A short one can take years to fail on a short name."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import regex

from ..messages import printable

MAX_PATTERNS, MAX_CHARACTERS = 2**14, 2**18
# A real match takes microseconds.
MATCH_SECONDS, TOTAL_SECONDS = 1.0, 30.0


class Patterns:
    """Some patterns, in order."""

    def __init__(self, texts: Sequence[str]) -> None:
        if len(texts) > MAX_PATTERNS:
            raise ValueError(f"a list must have at most {MAX_PATTERNS:,} patterns, got {len(texts):,}")
        if sum(map(_written_out, texts)) > MAX_CHARACTERS:
            raise ValueError(f"patterns must have at most {MAX_CHARACTERS:,} characters, with repeats written out")
        self._patterns = list(map(_compile, texts))
        self._seconds = 0.0
        self._found: dict[str, int | None] = {}

    def first_match(self, name: str) -> int | None:
        """The index of the first that matches the start of a module's name."""
        if self._patterns and name not in self._found:
            self._found[name] = next((i for i, each in enumerate(self._patterns) if self._matches(each, name)), None)
        return self._found.get(name)

    def _matches(self, pattern: regex.Pattern[str], name: str) -> bool:
        start = time.monotonic()
        with suppress(TimeoutError, MemoryError):
            match = pattern.match(name, timeout=MATCH_SECONDS)
            self._seconds += min(time.monotonic() - start, MATCH_SECONDS)  # The process may have been paused.
            if self._seconds < TOTAL_SECONDS:
                return match is not None
        raise ValueError(printable(f"the quantization pattern {pattern.pattern!r} takes too long on {name}"))


def _written_out(text: str) -> float:
    """At least a pattern's length once compiled, which copies whatever must repeat. Nested repeats multiply."""
    if regex.search(r"\(\?[\w-]*x", text):  # Its spaces and comments could hide a count.
        raise ValueError(f"the verbose flag in the pattern {text!r} is not supported")
    counts = [float(count) + 1 for count in regex.findall(r"\{([0-9]+)", text)] + [2.0] * text.count(")+")
    return len(text) * math.prod(counts)


def _compile(text: str) -> regex.Pattern[str]:
    try:
        return regex.compile(text, cache_pattern=False)
    except Exception as error:  # Its parser lets through other errors than its own.
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
