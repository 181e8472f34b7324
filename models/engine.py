"""The generation loop. It keeps the device one step ahead of the host, so that the host's time is hidden."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from .batch import pack
from .limits import Bucket, Limits
from .request import Request
from .runner import Runner, Sampled
from .scheduler import Chunk, Scheduler

logger = logging.getLogger(__name__)

type OnText = Callable[[Request, str], None]
type OnFinish = Callable[[Request], None]


class Engine:
    """Runs requests to their end on a runner. Nothing carries over from one run to the next, even from a failed one."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self.limits = limits
        self.compile_seconds = 0.0
        self._lock = threading.RLock()
        self._running = False

    def warmup(self) -> None:
        """Compile every bucket."""
        with self._lock:
            # The largest goes first, so that the others fit in the memory that it leaves.
            self._ensure_compiled(sorted(self.limits.buckets, reverse=True))

    def run(self, requests: Sequence[Request], on_text: OnText, on_finish: OnFinish = lambda _: None) -> None:
        """Generate until every request has finished. Other threads wait their turn."""
        with self._lock:
            if self._running:
                raise RuntimeError("an LLM cannot generate from inside its own on_text callback")
            try:
                self._running = True
                self._run(Scheduler(self.limits, requests), on_text, on_finish)
            finally:
                self._running = False

    def _run(self, scheduler: Scheduler, on_text: OnText, on_finish: OnFinish) -> None:
        in_flight = self._launch(scheduler.next_step())
        while in_flight:
            chunks, read = in_flight
            in_flight = self._launch(scheduler.next_step())
            tokens, logprobs = read()
            for row, (request, _, end, _) in enumerate(chunks):
                # A draw from the middle of a prompt means nothing, nor does one launched before a stop was seen.
                if end < request.prompt_length or request.finish_reason:
                    continue
                if text := request.append(tokens[row], logprobs[row]):
                    on_text(request, text)
                if request.finish_reason:
                    on_finish(request)

    def _launch(self, chunks: list[Chunk]) -> tuple[list[Chunk], Callable[[], Sampled]] | None:
        if not chunks:
            return None
        bucket = self.limits.bucket_for(sum(chunk.end - chunk.start for chunk in chunks), len(chunks))
        self._ensure_compiled([bucket])
        return chunks, self.runner.launch(bucket, pack(bucket, chunks, self.limits.block_size))

    def _ensure_compiled(self, buckets: Sequence[Bucket]) -> None:
        missing = [bucket for bucket in buckets if bucket not in self.runner.programs]
        if not missing:
            return
        if len(missing) > 1:
            logger.info("Compiling %d sizes of step", len(missing))
        else:
            tokens, sequences, _ = missing[0]
            logger.info("Compiling the %d-token %s step", tokens, "decode" if tokens == sequences else "prefill")
        start = time.perf_counter()
        self.runner.compile(missing)
        self.compile_seconds += time.perf_counter() - start
