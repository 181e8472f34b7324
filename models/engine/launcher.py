"""Fits work to a runner's programs, and compiles each when it is first needed."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import numpy as np

from ..limits import Bucket, Limits, Program
from ..runners.base import Runner
from .batching import pack
from .places import Place, pack_places, read_scores
from .request import Score
from .scheduler import Chunk

logger = logging.getLogger(__name__)

# Waits for a step. Gives the draw of each chunk, and the score of each place.
type Read = Callable[[], tuple[list[Score], list[Score]]]


class Launcher:
    """One model's steps."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self.limits = limits
        self.compile_seconds = 0.0
        self._compiled_before_release: list[Program] = []

    def launch(self, chunks: Sequence[Chunk], places: Sequence[Place] = ()) -> Read:
        """Queue a step, and then as many scorings as `places` take."""
        limits = self.limits
        bucket = limits.bucket_for(sum(chunk.end - chunk.start for chunk in chunks), len(chunks))
        groups = list(batched(places, limits.scorings[-1].rows))
        scorings = [next(each for each in limits.scorings if each.rows >= len(group)) for group in groups]
        # All first, since compiling may run a step, which would overwrite the hidden states.
        self.compile([bucket, *scorings])
        read_draws = self.runner.launch(bucket, pack(bucket, chunks, limits.block_size))
        reads = [
            (group, self.runner.launch(scoring, pack_places(scoring, group)))
            for scoring, group in zip(scorings, groups, strict=True)
        ]
        slots = [chunk.request.state_slot for chunk in chunks]

        def read() -> tuple[list[Score], list[Score]]:
            tokens, bits = read_draws()[slots].T
            draws = list(map(Score, tokens.tolist(), bits.view(np.float32).tolist()))
            return draws, [score for group, read_group in reads for score in read_scores(group, read_group())]

        return read

    def compile(self, programs: Iterable[Program]) -> None:
        """Compile those that the runner lacks."""
        missing = [program for program in dict.fromkeys(programs) if program not in self.runner.programs]
        if not missing:
            return
        logger.info("Compiling %s", _describe(missing[0]) if len(missing) == 1 else f"{len(missing)} sizes of step")
        start = time.perf_counter()
        self.runner.compile(missing)
        self.compile_seconds += time.perf_counter() - start

    def release(self) -> None:
        """Free the cache."""
        self._compiled_before_release += [p for p in self.runner.programs if p not in self._compiled_before_release]
        self.runner.release()

    def restore(self) -> None:
        """Take it back, with any programs that went with it."""
        self.runner.allocate()
        self.compile(self._compiled_before_release)


def _describe(program: Program) -> str:
    if not isinstance(program, Bucket):
        return f"the {program.rows}-row scoring"
    return f"the {program.tokens}-token {'decode' if program.tokens == program.sequences else 'prefill'} step"
