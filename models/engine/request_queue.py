"""Requests that come and go while others run."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..checks import expect_int
from ..sampling import Completion, SamplingParams
from ..text.chat import Conversation
from .loop import Engine
from .prompts import Prompt, Prompter
from .request import Request

type OnText = Callable[[int, str], None]


class Queue:
    """What `LLM.queue` opens. Completions are numbered from 0 as they are added, and each is handed out once.

    Iterating runs steps until none is left, and yields each number with its completion as that finishes. `len` counts
    those that are still to be handed out. Nothing runs between calls but the one step that is launched ahead.
    """

    def __init__(self, engine: Engine, prompter: Prompter, defaults: SamplingParams, on_text: OnText | None) -> None:
        self._engine: Engine | None = engine
        self._prompter = prompter
        self._defaults = defaults
        self._on_text = on_text
        self._added = 0
        self._requests: dict[int, Request] = {}
        self._numbers: dict[Request, int] = {}
        self._finished = deque[tuple[int, Completion]]()

    def add(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **chat_options: Any
    ) -> range:
        """Queue a string, a list of token ids or a conversation. Returns the numbers of its `n` completions.

        A conversation may have the `chat_template`, `add_generation_prompt`, `tools` and `chat_template_kwargs` of
        `LLM.chat`.
        """
        params = self._defaults if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be a SamplingParams, got {type(params).__name__}")
        if chat_options or (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
            prompt = self._prompter.encode_chat("prompt", prompt, **chat_options)
        return self._add(self._prompter.requests("prompt", prompt, params))

    def cancel(self, number: int) -> None:
        """End a completion with the tokens that it has. It is still handed out. A finished one is left as it is."""
        if expect_int("number", number, 0) >= self._added:
            raise ValueError(f"number must be one that add returned, below {self._added}, got {number}")
        if request := self._requests.get(number):
            text = request.cancel()
            self._finish(request)
            if text and self._on_text:
                self._on_text(number, text)

    def step(self) -> list[tuple[int, Completion]]:
        """Run one step, and hand out the completions that have finished, with their numbers."""
        self._advance()
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def __iter__(self) -> Iterator[tuple[int, Completion]]:
        while self:
            if self._finished:
                yield self._finished.popleft()
            else:
                self._advance()

    def __len__(self) -> int:
        return len(self._requests) + len(self._finished)

    def _add(self, requests: Sequence[Request]) -> range:
        self._open_engine().add(requests)
        numbers = range(self._added, self._added + len(requests))
        self._added = numbers.stop
        self._requests |= zip(numbers, requests, strict=True)
        self._numbers |= zip(requests, numbers, strict=True)
        return numbers

    def _advance(self) -> None:
        try:
            progress = [(self._numbers[request], request, text) for request, text in self._open_engine().advance()]
            for _, request, _ in progress:
                if request.finish_reason:
                    self._finish(request)
        except BaseException:
            self._cancel_all()  # The engine has forgotten them.
            raise
        for number, _, text in progress:
            if text and self._on_text:
                self._on_text(number, text)

    def _finish(self, request: Request) -> None:
        number = self._numbers.pop(request)
        self._finished.append((number, self._requests.pop(number).completion()))

    def _cancel_all(self) -> None:
        for request in list(self._numbers):
            request.cancel()
            self._finish(request)

    def _close(self) -> None:
        self._engine = None
        self._cancel_all()

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("this queue is closed; use it inside its `with` block")
        return self._engine
