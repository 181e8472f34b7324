"""What a caller asks of a generation, and what comes back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from .checks import expect_float, expect_int

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to draw one prompt's tokens, and when to end.

    Attributes:
        temperature: divides the logits. 0 always takes the likeliest token.
        top_k: draw only from this many of the likeliest tokens. 0 or -1 keeps all.
        top_p: draw only from the likeliest tokens that together reach this probability.
        seed: any int. It fixes the random noise, on both backends and in any batch. None takes a fresh one.
        max_tokens: the most tokens to generate. None goes on until the context is full.
        stop: strings that end the completion. They are left out of its text.
        stop_token_ids: tokens that end the completion, besides the model's own.
        ignore_eos: go on past the model's own end tokens.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 256
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        expect_float("temperature", self.temperature, 0)
        expect_int("top_k", self.top_k, -1)
        expect_float("top_p", self.top_p, 0, 1)
        if self.seed is not None:
            expect_int("seed", self.seed)
        if self.max_tokens is not None:
            expect_int("max_tokens", self.max_tokens, 1)
        if not isinstance(self.ignore_eos, bool):
            raise ValueError(f"ignore_eos must be True or False, got {self.ignore_eos!r}")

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
        logprobs: each token's log probability under the model, before the temperature and the filters.
        finish_reason: "stop" for a stop token or string, "length" for `max_tokens` or a full context.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason


def _as_tuple[T](name: str, values: Iterable[T] | None) -> tuple[T, ...]:
    if values is not None and not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, got {values!r}")
    return () if values is None else tuple(values)
