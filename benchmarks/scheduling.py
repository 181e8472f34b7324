"""The host's time for a step, as the queue grows: `python -m benchmarks.scheduling`. It needs no device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemel.models import SamplingParams
from gemel.models.engine.loop import Engine
from gemel.models.engine.request import Request
from gemel.models.limits import Limits, Program
from gemel.models.runners.packing import Packed

LIMITS = Limits(max_model_len=2000, max_num_seqs=256, max_num_batched_tokens=2048, block_size=16, pages=2**14)
QUEUES, STEPS, ROUNDS = (1000, 10000), 1000, 3


class IdleRunner:
    """Runs nothing, so all the time that is left is the engine's. Every draw is token 0."""

    def __init__(self) -> None:
        self.programs: dict[Program, Any] = {}

    def compile(self, programs: Sequence[Program]) -> None:
        self.programs |= dict.fromkeys(programs)

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        return lambda: np.zeros((LIMITS.max_num_seqs + 1, 2), np.int32)


def queued(requests: int) -> Engine:
    """An engine with so many requests of 100 to 1,000 tokens in and out. A longer queue begins with a shorter one."""
    draw, engine = np.random.default_rng(0).integers, Engine(IdleRunner(), LIMITS, shares_prefixes=True)
    for _ in range(requests):
        prompt, params = draw(50000, size=draw(100, 1001)).tolist(), SamplingParams(max_tokens=draw(100, 1001))
        engine.add([Request(prompt, params, max_model_len=LIMITS.max_model_len)])
    return engine


def step_us(requests: int) -> float:
    """Processor time to plan, pack and read a step, while requests are still waiting."""
    engine, began = queued(requests), time.process_time()
    for _ in range(STEPS):
        engine.advance()
    if not engine.scheduler.waiting:
        raise AssertionError("the queue ran dry")
    return (time.process_time() - began) / STEPS * 1e6


if __name__ == "__main__":
    # In turns and by the best round, since the work is the same each time and only the machine's load differs.
    rounds = [[step_us(size) for size in QUEUES] for _ in range(ROUNDS)]
    for size, us in zip(QUEUES, np.min(rounds, axis=0), strict=True):
        print(f"{size} requests: {us:.0f} µs a step")
