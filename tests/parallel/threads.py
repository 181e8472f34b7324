"""Ranks that are threads, each with an `LLM` of its own on the NumPy device."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
from tiny_models import ReferenceDevice

from gemel.interop import reference
from gemel.models import LLM

_COLLECTIVES = {
    "all_reduce": lambda x, *, group: reference.all_reduce(group.exchange(x))[group.rank],
    "all_gather": lambda x, *, group: reference.all_gather(group.exchange(x))[group.rank],
}
_KERNELS = SimpleNamespace(**vars(reference) | _COLLECTIVES)


class ThreadDevice(ReferenceDevice):
    def __init__(self, rank, barrier, posts):
        self.rank, self.group, self._barrier, self._posts = rank, self, barrier, posts

    def exchange(self, value):
        self._posts[self.rank] = value
        self._barrier.wait()
        values = list(self._posts)
        self._barrier.wait()
        return values

    def each_rank(self, make):
        return make(self, self.rank)

    def least(self, value):
        return min(self.exchange(value))

    def peaks(self, pages):
        return np.max(self.exchange(super().peaks(pages)), axis=0)

    def runner(self, *arguments, **options):
        runner = super().runner(*arguments, **options)
        runner.ops = dataclasses.replace(runner.ops, kernels=_KERNELS)
        return runner


def on_ranks(ranks, use, folder, **options):
    """What `use(llm)` gives on each rank."""
    barrier, posts, own = threading.Barrier(ranks, timeout=300), [None] * ranks, threading.local()

    def run(rank):
        own.device = ThreadDevice(rank, barrier, posts)
        try:
            return use(LLM(folder, backend="reference", tensor_parallel_size=ranks, **options))
        except BaseException:
            barrier.abort()
            raise

    with mock.patch("gemel.models.llm.open_device", lambda *_: own.device), ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    # The cause of a broken barrier says more than the barrier does.
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]
