"""Text to tokens, and tokens back to text as they arrive."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from ..files.folder import Folder
from ..messages import first_line

TOKENIZER_FILE = "tokenizer.json"
INCOMPLETE = "\ufffd"  # What the first bytes of a character decode to.
LONGEST_CONTEXT = 8
MAX_PROMPT_CHARACTERS = 2**24
# Tokenizing takes hundreds of bytes a character, so a long text is first counted in pieces.
_PIECE = 2**16
_TOKENS_OF_A_CUT = 64  # More than cutting a word in two adds.


class Tokenizer:
    """A checkpoint's `tokenizer.json`, taken as it is."""

    def __init__(self, folder: Folder) -> None:
        source, self._path = folder.read_text(TOKENIZER_FILE), folder.path / TOKENIZER_FILE
        self._tokenizer = self._call("is truncated or not a tokenizer", tokenizers.Tokenizer.from_str, source)
        # A file saved during training may still ask for these, which would silently change prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize. A rendered chat already has its special tokens; a raw prompt needs them added."""
        _expect_prompt(text)
        encode = self._tokenizer.encode
        return self._call("cannot encode this text", encode, text, add_special_tokens=add_special_tokens).ids

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Whether a text has well over that many tokens. It reads no more of it than it must."""
        _expect_prompt(text)
        if len(text) <= _PIECE:
            return False
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = (len(self.encode(piece, add_special_tokens=False)) - _TOKENS_OF_A_CUT for piece in pieces)
        return any(total > 2 * tokens for total in itertools.accumulate(counts))

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of some tokens, leaving out the special ones."""
        return self._call("cannot decode these tokens", self._tokenizer.decode, token_ids, skip_special_tokens=True)

    def token_id(self, token: str) -> int | None:
        """The id of a token of the vocabulary."""
        try:
            return self._tokenizer.token_to_id(token)
        except UnicodeEncodeError:  # JSON can spell half a character, which no token has.
            return None

    def _call[T](self, failure: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        try:
            return function(*arguments, **options)
        except BaseException as error:
            # The library raises plain `Exception`, and for a panic in Rust a class that cannot be imported.
            if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
                raise
            raise ValueError(f"{self._path} {failure}: {first_line(error)}") from None


def _expect_prompt(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"a prompt must have at most {MAX_PROMPT_CHARACTERS:,} characters, got {len(text):,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"a prompt is not valid Unicode at character {error.start}") from None


class TextStream:
    """The text of one completion. It hands out only what is settled: whole characters that begin no stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stop = stop
        self._held = ""
        self._undecoded: list[int] = []
        # Decoders drop the space before a first word, so new tokens are always decoded behind some earlier ones.
        self._context, self._context_text = self._readable_end(prompt)

    def extend(self, token_ids: Sequence[int], *, last: bool = False) -> str:
        """Add tokens and return the text that they settle. After the `last`, nothing is held back."""
        self._undecoded += token_ids
        fresh = self._tokenizer.decode(self._context + self._undecoded)[len(self._context_text) :]
        if last or (fresh and not fresh.endswith(INCOMPLETE)):
            self._context, self._context_text = self._undecoded, self._tokenizer.decode(self._undecoded)
            self._undecoded = []
            self._held += fresh
            fresh = ""

        # A token may complete a stop string and also begin another character.
        candidate = self._held + fresh.rstrip(INCOMPLETE)
        if stops := [(index, stop) for stop in self._stop if (index := candidate.find(stop)) >= 0]:
            end, self.stopped_by = min(stops)
            settled = candidate[:end]
        else:
            settled = self._held if last else self._held[: self._possible_stop()]
        self._held = self._held[len(settled) :]
        self.text += settled
        return settled

    def _possible_stop(self) -> int | None:
        """Where the held text begins to read like the start of a stop string."""
        starts = range(len(self._held)) if self._stop else ()
        return next((i for i in starts if any(stop.startswith(self._held[i:]) for stop in self._stop)), None)

    def _readable_end(self, prompt: Sequence[int]) -> tuple[list[int], str]:
        for length in range(1, LONGEST_CONTEXT + 1):
            text = self._tokenizer.decode(prompt[-length:])
            if text and INCOMPLETE not in text:
                return list(prompt[-length:]), text
        return [], ""
