"""Guessing a request's next tokens, so that one step can check several.

A seed fixes the noise of every draw. So the model draws at each drafted place just what it would have drawn there
anyway, and a draft is kept as far as it agrees. The tokens are those of plain decoding, whatever the drafts were.
"""

import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

from ...interop.contracts.checks import expect_choice
from ..checks import expect_int
from ..loading.source import Source
from .launcher import Launcher
from .scheduler import Chunk


@dataclass(frozen=True)
class Speculation:
    """The `speculative_config` of `LLM`."""

    method: str
    num_speculative_tokens: int = 4
    model: str | os.PathLike[str] | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4

    @staticmethod
    def read(config: Any) -> "Speculation":
        """Check a user's dict."""
        if not isinstance(config, Mapping):
            raise TypeError(f"speculative_config must be a dict, got {type(config).__name__}")
        for key in config:
            expect_choice("each key of speculative_config", key, tuple(field.name for field in fields(Speculation)))
        given: dict[str, Any] = {key: value for key, value in config.items() if value is not None}
        method = given.setdefault("method", "draft_model" if "model" in given else "ngram")
        expect_choice("the method of speculative_config", method, ("ngram", "draft_model"))
        if (method == "draft_model") != ("model" in given):
            raise ValueError('speculative_config must have a "model" if its method is "draft_model", and not otherwise')
        for key in given.keys() & {"num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}:
            given[key] = expect_int(key, given[key], 1)
        usual = Speculation(**given)
        shortest = given.setdefault("prompt_lookup_min", min(usual.prompt_lookup_min, usual.prompt_lookup_max))
        if shortest > (longest := given.setdefault("prompt_lookup_max", max(usual.prompt_lookup_max, shortest))):
            raise ValueError(f"prompt_lookup_min ({shortest}) must be at most prompt_lookup_max ({longest})")
        return Speculation(**given)

    def locate_draft(self, main: Source) -> Source | None:
        """The draft model, if there is one. Raises unless both models can take part."""
        main.expect_only_pages("speculative_config")
        if self.model is None:
            return None
        draft = Source.locate(self.model, self.revision, None, is_dummy=main.is_dummy)
        draft.expect_only_pages("a draft model")
        if (size := draft.config.vocabulary) != (wanted := main.config.vocabulary):
            raise ValueError(f"the draft model must have the main one's vocabulary of {wanted} tokens, got {size}")
        return draft


class Drafter(Protocol):
    """Guesses up to `lookahead` tokens for each request. Its `launchers` are those of any model that it runs."""

    lookahead: int
    launchers: list[Launcher]

    def draft(self, chunks: list[Chunk]) -> list[Chunk]:
        """Fill each chunk's positions past its request's tokens with drafts, or cut them off."""


class NgramDrafter:
    """Guesses that what followed a request's last tokens before will follow them again."""

    def __init__(self, settings: Speculation) -> None:
        self.lookahead = settings.num_speculative_tokens
        self.launchers: list[Launcher] = []
        self._shortest, self._longest = settings.prompt_lookup_min, settings.prompt_lookup_max

    def draft(self, chunks: list[Chunk]) -> list[Chunk]:
        return [_drafted(c, self._continuation(c.request.token_ids, _room(c)) if _room(c) else ()) for c in chunks]

    def _continuation(self, token_ids: array[int], count: int) -> Sequence[int]:
        """What followed the latest of the longest matches. Where that runs into the end, it repeats."""
        text, width = token_ids.tobytes(), token_ids.itemsize
        for length in range(min(self._longest, len(token_ids) - 1), self._shortest - 1, -1):
            ending = text[-length * width :]
            found = text.rfind(ending, 0, len(text) - width)
            while found > 0 and found % width:  # It straddles tokens.
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                after = found // width + length
                return (token_ids[after : after + count] * count)[:count]
        return ()


class ModelDrafter:
    """Asks a smaller model, which draws with the same noise and so tends to the same tokens.

    It runs every position that the main model does, in a cache of its own with the same page numbers. So a page that
    is shared or freed is so for both.
    """

    def __init__(self, settings: Speculation, launcher: Launcher) -> None:
        self.lookahead = settings.num_speculative_tokens
        self.launchers = [launcher]

    def draft(self, chunks: list[Chunk]) -> list[Chunk]:
        [launcher], ends = self.launchers, {chunk.request: chunk.end for chunk in chunks}
        step, launched = [_drafted(chunk, ()) for chunk in chunks], []
        # Each step takes its tokens from the one before, on the device. The last only fills the cache.
        while step:
            launched.append((step, launcher.launch(step)))
            step = [Chunk(request, end, end + 1) for request, _, end, _ in step if end < ends[request]]
        drafts = {request: list[int]() for request in ends}
        for step, read in launched[:-1]:
            for chunk, draw in zip(step, read()[0], strict=True):
                drafts[chunk.request].append(draw.token)
        return [_drafted(chunk, drafts[chunk.request][: _room(chunk)]) for chunk in chunks]


def _room(chunk: Chunk) -> int:
    return max(chunk.end - len(chunk.request.token_ids), 0)


def _drafted(chunk: Chunk, drafts: Sequence[int]) -> Chunk:
    return chunk._replace(end=chunk.end - _room(chunk) + len(drafts), drafts=drafts)
