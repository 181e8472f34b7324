"""What a caller asks of a generation, and what comes back."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from .checks import expect_flag, expect_float, expect_int

type FinishReason = Literal["stop", "length", "cancelled"]
type TopLogprobs = dict[int, float]

# Far past any real use. A slip of the finger is refused before its requests fill the memory.
MAX_SAMPLES = 2**16


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to draw one prompt's tokens, and when to end.

    The penalties apply first, then the temperature, `min_p`, `top_k` and `top_p`.

    Attributes:
        n: how many completions to draw. They share the prompt's pages.
        temperature: divides the logits. 0 always takes the likeliest token.
        top_k: draw only from this many of the likeliest tokens. 0 or -1 keeps all.
        top_p: draw only from the likeliest tokens that together reach this probability.
        min_p: draw only from tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: divides the positive logits of tokens in the prompt or the completion, and multiplies the
            negative ones.
        frequency_penalty: taken from a token's logit for each time that it is in the completion.
        presence_penalty: taken from a token's logit if it is in the completion.
        seed: any int. It fixes the random noise, on both backends and in any batch. None takes a fresh one.
        max_tokens: the most tokens to generate. None goes on until the context is full.
        stop: strings that end the completion. They are left out of its text.
        stop_token_ids: tokens that end the completion, besides the model's own.
        ignore_eos: go on past the model's own end tokens.
        logprobs: report this many of the likeliest tokens at each place of the completion.
        prompt_logprobs: report the logprobs of the prompt's tokens, and this many of the likeliest at each place.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 256
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        expect_int("n", self.n, 1, MAX_SAMPLES)
        expect_float("temperature", self.temperature, 0)
        expect_int("top_k", self.top_k, -1)
        expect_float("top_p", self.top_p, 0, 1)
        expect_float("min_p", self.min_p, 0, 1)
        expect_float("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        expect_float("frequency_penalty", self.frequency_penalty, -2, 2)
        expect_float("presence_penalty", self.presence_penalty, -2, 2)
        for name, minimum in {"seed": -math.inf, "max_tokens": 1, "logprobs": 0, "prompt_logprobs": 0}.items():
            if (value := getattr(self, name)) is not None:
                expect_int(name, value, minimum)
        expect_flag("ignore_eos", self.ignore_eos)

        stop = (self.stop,) if isinstance(self.stop, str) else _as_tuple("stop", self.stop)
        if not all(isinstance(string, str) and string for string in stop):
            raise ValueError(f"stop must hold strings that are not empty, got {self.stop!r}")
        stop_ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", tuple(expect_int("each of stop_token_ids", i, 0) for i in stop_ids))


@dataclass(frozen=True)
class Completion:
    """What was generated for one prompt.

    Attributes:
        text: the tokens as text, without special tokens or what stopped them. Empty if there is no tokenizer.
        token_ids: the generated tokens, ending with the stop token if one was drawn.
        logprobs: each token's log probability under the model, before the penalties, temperature and filters.
        finish_reason: "stop" for a stop token or string, "length" for `max_tokens` or a full context, or
            "cancelled".
        stop_reason: the string or the token that stopped it, if any did.
        prompt_token_ids: the prompt as the model read it, with any template and special tokens.
        top_logprobs: for each token, the likeliest ids with their logprobs, from the best. None unless asked for.
        prompt_logprobs: one for each token of the prompt, of which the first has None. None unless asked for, and
            shorter if it was cancelled within the prompt.
        prompt_top_logprobs: as `top_logprobs`, for the prompt. Its first is empty.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason
    stop_reason: str | int | None
    prompt_token_ids: list[int]
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None


def _as_tuple[T](name: str, values: Iterable[T] | None) -> tuple[T, ...]:
    if values is not None and not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, got {values!r}")
    return () if values is None else tuple(values)
