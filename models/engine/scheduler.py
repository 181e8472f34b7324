"""Which tokens go into each step, and which pages and state slots they use."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..limits import Limits
from .pages import Pages, name_pages
from .request import Request


class Chunk(NamedTuple):
    """The positions from `start` up to `end` of one request, as a row of a step.

    If the request has no token at `start` yet, it is the one that the step before is still drawing on the device. If
    it has, any positions past its tokens are for `drafts`.
    """

    request: Request
    start: int
    end: int
    drafts: Sequence[int] = ()


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and waits to be run again.

    It may plan one step ahead of the tokens that have been read back. A page or a slot can be handed on, and a page
    shared, as soon as a step is planned: steps run in order, and a layer writes all its keys before it reads any.

    Args:
        limits: of a step and of the cache.
        shares_prefixes: start a request from any pages that already hold its first tokens.
        lookahead: the most drafted tokens to leave room for behind each one that is decoded.
    """

    def __init__(self, limits: Limits, *, shares_prefixes: bool = False, lookahead: int = 0) -> None:
        self._limits = limits
        self._shares_prefixes = shares_prefixes
        self._lookahead = lookahead
        self.waiting = deque[Request]()
        self.running: list[Request] = []
        self.pages = Pages(limits.pages)
        self.free_slots = list(range(limits.max_num_seqs))
        self.preemptions = 0

    def next_step(self) -> list[Chunk]:
        """Plan a step within the token budget. It is empty when no request needs another."""
        self._retire()
        chunks: list[Chunk] = []
        budget, preemptions = self._limits.max_num_batched_tokens, self.preemptions
        # One that was just preempted may have a token in flight, so it must not start again in the same step.
        while budget and (len(chunks) < len(self.running) or (self.preemptions == preemptions and self._admit())):
            request = self.running[len(chunks)]
            start, unseen = request.scheduled, len(request.token_ids) - request.scheduled
            # Every running request gets a row.
            spare = budget - (len(self.running) - len(chunks) - 1)
            end = min(start + min(unseen if unseen > 1 else 1 + self._lookahead, spare), _positions_to_run(request))
            if self._make_room(request, end):
                request.scheduled = end
                self._publish(request)
                chunks.append(Chunk(request, start, end))
                budget -= end - start
        return chunks

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting or not self.free_slots:
            return False
        request = self.waiting[0]
        found = self._find_prefix(request)
        missing = self._limits.pages_for(len(request.token_ids)) - len(found)
        # Leave a page for each request that may need one, or this one would be preempted as soon as that grew.
        growing = sum(len(each.pages) * self._limits.block_size < _positions_to_run(each) for each in self.running)
        if missing + sum(page in self.pages.free for page in found) + growing > len(self.pages.free):
            return False
        self.pages.share(found)
        request.pages.extend(found + [self.pages.take() for _ in range(missing)])
        request.published, request.scheduled = len(found), len(found) * self._limits.block_size
        request.state_slot = self.free_slots.pop()
        self.running.append(self.waiting.popleft())
        return True

    def _find_prefix(self, request: Request) -> list[int]:
        if not self._shares_prefixes:
            return []
        name_pages(request.page_names, request.token_ids, self._limits.block_size)
        # The token before a draw or a score must be run, since the cache holds no hidden states.
        skippable = (request.unscored.start if request.unscored else len(request.token_ids)) - 1
        return self.pages.find(request.page_names[: skippable // self._limits.block_size])

    def _make_room(self, request: Request, end: int) -> bool:
        """Give it pages up to `end`, by preempting newer requests if need be. False if it had to go itself."""
        while len(request.pages) * self._limits.block_size < end:
            if self.pages.free:
                request.pages.append(self.pages.take())
                continue
            newest = self.running.pop()
            self._release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is request:
                return False
        return True

    def _publish(self, request: Request) -> None:
        full = min(request.scheduled, len(request.token_ids)) // self._limits.block_size
        if self._shares_prefixes and full > request.published:
            name_pages(request.page_names, request.token_ids, self._limits.block_size)
            for page in range(request.published, full):
                self.pages.publish(request.pages[page], request.page_names[page])
            request.published = full

    def _release(self, request: Request) -> None:
        self._publish(request)
        self.pages.release(request.pages)
        del request.pages[:]
        self.free_slots.append(request.state_slot)

    def _retire(self) -> None:
        running = []
        for request in self.running:
            if request.finish_reason or request.scheduled == _positions_to_run(request):
                self._release(request)
            else:
                running.append(request)
        self.running = running


def _positions_to_run(request: Request) -> int:
    """A request's last token is drawn but never fed to the model."""
    return request.max_length - 1
