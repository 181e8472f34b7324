"""Turns what users pass, as text, token ids or conversations, into checked requests."""

import dataclasses
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..limits import Limits
from ..messages import printable
from ..sampling import MAX_SAMPLES, SamplingParams
from ..text.chat import ChatFormat
from ..text.tokenizer import TOKENIZER_FILE, Tokenizer
from .request import Request

type Prompt = str | Sequence[int]


@dataclasses.dataclass
class Prompter:
    """What one model makes of prompts. `seeds` serves the requests that have none."""

    tokenizer: Tokenizer | None
    chat_format: ChatFormat
    eos_token_ids: frozenset[int]
    vocabulary: int
    limits: Limits
    seeds: random.Random

    def requests(self, name: str, prompt: Any, params: SamplingParams) -> list[Request]:
        """One for each of `params.n`. Raises `ValueError` or `TypeError`, with `name`, if they cannot be run."""
        token_ids = self._token_ids(name, prompt)
        if params.stop and self.tokenizer is None:
            raise ValueError(f"stop strings need a {TOKENIZER_FILE}, which the model lacks; use stop_token_ids")
        if (highest := max(params.stop_token_ids or (), default=0)) >= self.vocabulary:
            raise ValueError(f"stop_token_ids must be token ids from 0 to {self.vocabulary - 1}, got {highest}")
        for field in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, field) or 0) > (most := self.limits.max_logprobs):
                raise ValueError(f"{field} must be at most the LLM's max_logprobs ({most}), got {wanted}")
        seed = self.seeds.getrandbits(64) if params.seed is None else int(params.seed)
        # The first keeps the seed. The others' lie far from it, so that seeds 1 and 2 share no sample.
        seeds = [seed, *((seed * MAX_SAMPLES + sample) << 64 for sample in range(1, params.n))]
        return [
            Request(
                token_ids,
                dataclasses.replace(params, seed=seed),
                max_model_len=self.limits.max_model_len,
                eos_token_ids=self.eos_token_ids,
                tokenizer=self.tokenizer,
            )
            for seed in seeds
        ]

    def encode_chat(
        self,
        name: str,
        conversation: Any,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A conversation's tokens. The options are those of `LLM.chat`."""
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise TypeError(f"chat_template_kwargs must be a dict, got {type(chat_template_kwargs).__name__}")
        tools = None if tools is None else as_list("tools", tools, "JSON schemas")
        turns = as_list(name, conversation, "messages")
        if not turns or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
            raise ValueError(f"{name} must be one or more dicts, each with a role and a content")
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools, **(chat_template_kwargs or {})}
        text = self.chat_format.render([_as_text(turn) for turn in turns], chat_template, variables)
        return self._encode(name, text, add_special_tokens=False)

    def _token_ids(self, name: str, prompt: Any) -> list[int]:
        prompt = self._encode(name, prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
        if not (token_ids := as_list(name, prompt, "token ids (or a string)")):
            raise ValueError(f"{name} is empty")
        if (length := len(token_ids)) >= (limit := self.limits.max_model_len):
            raise ValueError(f"{name} has {length} tokens, but max_model_len is {limit}, reply included")
        for token in token_ids:
            if not (isinstance(token, (int, np.integer)) and 0 <= token < self.vocabulary):
                raise ValueError(f"{name} must hold token ids from 0 to {self.vocabulary - 1}, got {token!r}")
        return list(map(int, token_ids))

    def _encode(self, name: str, text: str, *, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"text prompts need a {TOKENIZER_FILE}, which the model lacks; pass token ids")
        if self.tokenizer.is_far_longer(text, limit := self.limits.max_model_len):
            raise ValueError(f"{name} has {len(text):,} characters, far more than fit in a max_model_len of {limit}")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def tokenizer_eos(tokenizer: Tokenizer | None, chat_format: ChatFormat) -> set[int]:
    """Fine-tuned models often name the token that ends a turn only in the tokenizer's settings."""
    token = chat_format.special_tokens.get("eos_token")
    token_id = tokenizer.token_id(token) if tokenizer and token else None
    return set() if token_id is None else {token_id}


def as_list(name: str, values: Any, items: str) -> list[Any]:
    """A list, a tuple or any framework's array, as a list."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list of {items}, got {type(values).__name__}")
    return list(values)


def _as_text(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Join a content that is a list of text parts, which most templates would print as Python."""
    parts = turn.get("content")
    if isinstance(parts, str) or (parts is None and turn.get("tool_calls")):
        return turn
    if not isinstance(parts, list) or not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        role = printable(str(turn["role"]))
        raise ValueError(f"the content of a {role} message must be a string or a list of text parts")
    return {**turn, "content": "\n".join(part["text"] for part in parts)}
