"""Which tokens go into each step, and which pages and state slots they use."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .limits import Limits
from .request import Request


class Chunk(NamedTuple):
    """The positions from `start` up to `end` of one request, as a row of a step.

    With a `previous_row`, it is the one token that this row of the previous step is still drawing on the device.
    """

    request: Request
    start: int
    end: int
    previous_row: int | None


class Scheduler:
    """First come, first served. A request starts once there are pages for its longest outcome, so none is evicted.

    It may plan one step ahead of the tokens that have been read back. A page or a slot can be handed on while a step
    that uses it is still running, because the device runs steps in order.
    """

    def __init__(self, limits: Limits, requests: Iterable[Request]) -> None:
        self._limits = limits
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._previous_rows: dict[Request, int] = {}
        self.free_pages = list(range(limits.pages))
        self.free_slots = list(range(limits.max_num_seqs))

    def next_step(self) -> list[Chunk]:
        """Plan a step within the token budget. It is empty when no request needs another."""
        self._retire()
        chunks: list[Chunk] = []
        budget = self._limits.max_num_batched_tokens
        # Only the newest running request can be part-way through its prompt, so each gets a row in every step.
        while budget and (len(chunks) < len(self._running) or self._admit()):
            request = self._running[len(chunks)]
            start, unseen = request.scheduled, len(request.token_ids) - request.scheduled
            request.scheduled += min(unseen, budget) or 1
            chunks.append(Chunk(request, start, request.scheduled, None if unseen else self._previous_rows[request]))
            budget -= request.scheduled - start
        self._previous_rows = {chunk.request: row for row, chunk in enumerate(chunks)}
        return chunks

    def _admit(self) -> bool:
        if not self._waiting or not self.free_slots:
            return False
        needed = self._limits.pages_for(_positions_to_run(self._waiting[0]))
        if needed > len(self.free_pages):
            return False
        request = self._waiting.popleft()
        request.pages = np.array([self.free_pages.pop() for _ in range(needed)], np.int32)
        request.state_slot = self.free_slots.pop()
        self._running.append(request)
        return True

    def _retire(self) -> None:
        running = []
        for request in self._running:
            if request.finish_reason or request.scheduled == _positions_to_run(request):
                self.free_pages += request.pages.tolist()
                self.free_slots.append(request.state_slot)
            else:
                running.append(request)
        self._running = running


def _positions_to_run(request: Request) -> int:
    """A request's last token is drawn but never fed to the model."""
    return request.max_length - 1
