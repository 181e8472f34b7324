"""One prompt on its way to a completion."""

import hashlib
import secrets
from collections.abc import Set

import numpy as np
from numpy.typing import NDArray

from .sampling import Completion, FinishReason, SamplingParams
from .tokenizer import TextStream, Tokenizer

INT32_MAX = 2**31 - 1


class Request:
    """A prompt, the tokens read back for it so far, and its place in the cache."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_model_len: int,
        eos_token_ids: Set[int] = frozenset(),
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.token_ids = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = min(len(prompt) + int(params.max_tokens or max_model_len), max_model_len)
        self.sampling = (params.temperature, min(params.top_k, INT32_MAX), params.top_p, _fold_seed(params.seed))
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None

        # The scheduler's.
        self.pages: NDArray[np.int32] = np.empty(0, np.int32)
        self.state_slot = -1
        self.scheduled = 0

        self._stop_token_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else eos_token_ids)}
        self._text = TextStream(tokenizer, prompt, params.stop or ()) if tokenizer else None

    def append(self, token: int, logprob: float) -> str:
        """Take a generated token, decide whether it is the last, and return the text that it settles."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        is_stop_token = token in self._stop_token_ids
        if is_stop_token:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.max_length:
            self.finish_reason = "length"

        if self._text is None:
            return ""
        settled = self._text.extend([] if is_stop_token else [token], last=self.finish_reason is not None)
        if self._text.stopped:
            self.finish_reason = "stop"
        return settled

    def completion(self) -> Completion:
        """The result of a finished request."""
        assert self.finish_reason is not None
        text = self._text.text if self._text else ""
        return Completion(text, self.token_ids[self.prompt_length :], self.logprobs, self.finish_reason)


def _fold_seed(seed: int | None) -> int:
    """The int32 that the sampler takes. Larger seeds are hashed, so that no simple pattern of them collides."""
    if seed is None:
        return int.from_bytes(secrets.token_bytes(4), signed=True)
    if abs(int(seed)) <= INT32_MAX:
        return int(seed)
    return int.from_bytes(hashlib.blake2s(hex(seed).encode(), digest_size=4).digest(), signed=True)
