"""The generation loop. It keeps the device one step ahead of the host, so that the host's time is hidden."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..limits import Limits
from ..memory import SMALLER_CACHE, advising
from ..runners.base import Runner
from .launcher import Launcher, Read
from .places import Place, places_to_score
from .request import Request, Score
from .scheduler import Chunk, Scheduler
from .speculation import Drafter

type Progress = list[tuple[Request, str]]  # The requests that got tokens, and the text that those settled.


class _Launched(NamedTuple):
    chunks: list[Chunk]
    places: list[Place]
    read: Read


class Engine:
    """Runs requests on a runner. Only the pages of finished requests carry over from one `turn` to the next."""

    def __init__(
        self, runner: Runner, limits: Limits, *, shares_prefixes: bool = False, drafter: Drafter | None = None
    ) -> None:
        self.runner = runner
        self.limits = limits
        self.launcher = Launcher(runner, limits)
        self._launchers = [self.launcher, *(drafter.launchers if drafter else ())]
        self._shares_prefixes = shares_prefixes
        self._drafter = drafter
        self._lock = threading.RLock()
        self._is_taken = self._is_released = False
        self._in_flight: _Launched | None = None
        self.forget()

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling or capturing so far."""
        return sum(launcher.compile_seconds for launcher in self._launchers)

    @contextmanager
    def turn(self, *, needs_cache: bool = True) -> Iterator[None]:
        """Have the engine alone. Other threads wait, and requests that are unfinished at the end are cancelled."""
        with self._lock:
            if self._is_taken:
                raise RuntimeError("an LLM cannot be used from inside its own on_text callback or queue")
            if needs_cache and self._is_released:
                raise RuntimeError("the LLM's cache has been released; call restore_cache() first")
            try:
                self._is_taken = True
                yield
            finally:
                self._is_taken = False
                self._cancel_all()

    def add(self, requests: Iterable[Request]) -> None:
        """Queue requests, at any time in a turn."""
        self.scheduler.waiting.extend(requests)

    def advance(self) -> Progress:
        """Launch a step, and read the one before. A drafter needs the latest tokens, so with one it reads the same."""
        with self._forgetting_on_error():
            launched = self._launch()
            if not self._drafter:
                launched, self._in_flight = self._in_flight, launched
            return self._collect(launched) if launched else []

    def run(self, request: Request) -> None:
        """Take a turn to finish one request."""
        with self.turn():
            self.add([request])
            while not request.finish_reason:
                self.advance()

    def warmup(self) -> None:
        """Compile every program."""
        with self.turn(), self._forgetting_on_error():
            for launcher in self._launchers:
                # The largest goes first, so that the others fit in the memory that it leaves.
                launcher.compile(sorted(launcher.limits.buckets, reverse=True))
            self.launcher.compile(reversed(self.limits.scorings))

    def release(self) -> None:
        """Free the cache until `restore`."""
        with self.turn(needs_cache=False):
            self._is_released = True
            self.forget()
            for launcher in self._launchers:
                launcher.release()

    def restore(self) -> None:
        """Undo `release`."""
        advice = "free what has taken its place, and call restore_cache() again"
        with self.turn(needs_cache=False), advising("restoring the cache", advice):
            for launcher in self._launchers if self._is_released else ():
                launcher.restore()
            self._is_released = False

    def forget(self) -> None:
        """Drop every request, and all knowledge of what the pages hold."""
        lookahead = self._drafter.lookahead if self._drafter else 0
        self.scheduler = Scheduler(self.limits, shares_prefixes=self._shares_prefixes, lookahead=lookahead)
        self._in_flight = None

    def _launch(self) -> _Launched | None:
        if not (chunks := self.scheduler.next_step()):
            return None
        if self._drafter:
            chunks = self._drafter.draft(chunks)
        places = list(places_to_score(chunks, every_draw=self._drafter is not None))
        return _Launched(chunks, places, self.launcher.launch(chunks, places))

    def _collect(self, launched: _Launched) -> Progress:
        draws, scores = launched.read()
        redrawn = defaultdict[Request, list[Score]](list)
        for place, score in zip(launched.places, scores, strict=True):
            (place.request.prompt_scores if place.is_in_prompt else redrawn[place.request]).append(score)

        progress = []
        for (request, _, end, drafts), draw in zip(launched.chunks, draws, strict=True):
            # A draw from the middle of a prompt means nothing, nor does one launched before a stop was seen.
            if end < len(request.token_ids) or request.finish_reason:
                continue
            text = ""
            for score, draft in zip(redrawn.get(request, [draw]), (*drafts, None), strict=True):
                text += request.append(*score)
                if request.finish_reason or score.token != draft:
                    break
            if self._drafter:  # The positions of rejected drafts are run again.
                request.scheduled = len(request.token_ids) - 1
            progress.append((request, text))
        return progress

    def _cancel_all(self) -> None:
        with self._forgetting_on_error():
            for request in (*self.scheduler.running, *self.scheduler.waiting):
                request.cancel()
            self.scheduler.next_step()
            self._in_flight = None

    @contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """An error or Ctrl-C may leave pages that were planned but never written."""
        try:
            with advising("running a step", f"lower max_num_batched_tokens, max_num_seqs or {SMALLER_CACHE}"):
                yield
        except BaseException:
            self.forget()
            raise
