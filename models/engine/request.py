"""One prompt on its way to a completion."""

import hashlib
import secrets
from array import array
from collections.abc import Set
from typing import NamedTuple

from ..sampling import Completion, FinishReason, SamplingParams, TopLogprobs
from ..text.tokenizer import TextStream, Tokenizer

INT32_MAX = 2**31 - 1
# As in `sample`, any more makes no difference. It keeps float32 from overflowing.
MAX_TEMPERATURE = 1e30


class Score(NamedTuple):
    """A token, its logprob, and the likeliest tokens in its place if those were looked for."""

    token: int
    logprob: float
    top: TopLogprobs | None = None


class Request:
    """A prompt, the tokens read back for it so far, and its place in the cache. It heeds all of `params` but `n`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_model_len: int,
        eos_token_ids: Set[int] = frozenset(),
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.params = params
        self.token_ids = array("i", prompt)
        self.prompt_length = len(prompt)
        self.max_length = min(len(prompt) + int(params.max_tokens or max_model_len), max_model_len)
        temperature = min(params.temperature, MAX_TEMPERATURE)
        self.sampling = (temperature, min(params.top_k, INT32_MAX), params.top_p, _fold_seed(params.seed))
        penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty
        self.needs_scoring = any((*penalties, params.min_p, params.logprobs))
        self.prompt_scores: list[Score] = []
        self.finish_reason: FinishReason | None = None

        # The scheduler's.
        self.pages = array("i")
        self.page_names: list[bytes] = []  # Of its full pages of tokens.
        self.published = 0  # How many of its pages others can find.
        self.state_slot = -1
        self.scheduled = 0  # How many positions have been launched.
        self.unscored = range(0) if params.prompt_logprobs is None else range(1, len(prompt))

        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] | None = None if params.logprobs is None else []
        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._text = TextStream(tokenizer, prompt, params.stop or ()) if tokenizer else None

    def append(self, token: int, logprob: float, top: TopLogprobs | None = None) -> str:
        """Take a generated token, decide whether it is the last, and return the text that it settles."""
        self.token_ids.append(token)
        self._logprobs.append(logprob)
        if self._top_logprobs is not None:
            self._top_logprobs.append(top or {})
        is_stop_token = token in self._stop_token_ids
        if is_stop_token:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.max_length:
            self.finish_reason = "length"

        if self._text is None:
            return ""
        settled = self._text.extend([] if is_stop_token else [token], last=self.finish_reason is not None)
        if self._text.stopped_by:
            self.finish_reason = "stop"
        return settled

    def cancel(self) -> str:
        """End it with the tokens that it has, and return any text that was held back. Its pages go at the next step."""
        if self.finish_reason:
            return ""
        self.finish_reason = "cancelled"
        return self._text.extend([], last=True) if self._text else ""

    def completion(self) -> Completion:
        """The result of a finished request."""
        assert self.finish_reason is not None
        is_scored = self.params.prompt_logprobs is not None
        stopped_by = self._text.stopped_by if self._text else None
        return Completion(
            text=self._text.text if self._text else "",
            token_ids=self.token_ids[self.prompt_length :].tolist(),
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
            stop_reason=(stopped_by or self.token_ids[-1]) if self.finish_reason == "stop" else None,
            prompt_token_ids=self.token_ids[: self.prompt_length].tolist(),
            top_logprobs=self._top_logprobs,
            prompt_logprobs=[None, *(score.logprob for score in self.prompt_scores)] if is_scored else None,
            prompt_top_logprobs=[{}, *(score.top or {} for score in self.prompt_scores)] if is_scored else None,
        )


def _fold_seed(seed: int | None) -> int:
    """The int32 that the sampler takes. Larger seeds are hashed, so that no simple pattern of them collides."""
    if seed is None:
        return int.from_bytes(secrets.token_bytes(4), signed=True)
    if abs(int(seed)) <= INT32_MAX:
        return int(seed)
    return int.from_bytes(hashlib.blake2s(hex(seed).encode(), digest_size=4).digest(), signed=True)
