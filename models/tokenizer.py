"""Text to tokens, and tokens back to text as they arrive."""

from collections.abc import Sequence

import tokenizers

from .checks import first_line
from .folder import Folder

TOKENIZER_FILE = "tokenizer.json"
INCOMPLETE = "\ufffd"  # What the first bytes of a character decode to.
LONGEST_CONTEXT = 8


class Tokenizer:
    """A checkpoint's `tokenizer.json`, taken as it is."""

    def __init__(self, folder: Folder) -> None:
        source = folder.read_text(TOKENIZER_FILE)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library has no narrower type.
            path = folder.file(TOKENIZER_FILE)
            raise ValueError(f"{path} is truncated or not a tokenizer: {first_line(error)}") from None
        # A file saved during training may still ask for these, which would silently change prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize. A rendered chat already has its special tokens; a raw prompt needs them added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a prompt is not valid Unicode at character {error.start}") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of some tokens, leaving out the special ones."""
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    def token_id(self, token: str) -> int | None:
        """The id of a token of the vocabulary."""
        return self._tokenizer.token_to_id(token)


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
