"""Spreads jobs over processes. They all compile at once, and then each in turn has the card to itself."""

import contextlib
import functools
import gc
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, Self

import torch

from . import peer

# Compiles a job, and gives the function that measures it. That function holds no device memory until it is called.
type Prepare[J, R] = Callable[[J], Callable[[], R]]

_PREPARED: dict[Hashable, Callable[[], Any]] = {}


class Workers:
    """Processes that have loaded the peer, if there is one. One is ended if a job takes it `patience` seconds."""

    def __init__(self, count: int, peer_folder: Path | None = None, patience: int = 600) -> None:
        self._patience, context = patience, multiprocessing.get_context("spawn")
        self._new = functools.partial(ProcessPoolExecutor, 1, context, _start, (peer_folder,))
        self._pools = [self._new() for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def run[J: Hashable, R](self, prepare: Prepare[J, R], jobs: Sequence[J]) -> Iterator[tuple[J, R | None]]:
        """Each job with its result. One that fails has None, and its error is printed."""
        for place, share in enumerate(self._compile(prepare, jobs)):
            self._replace_unless(place, _device_works)
            for job in share:
                try:
                    yield job, self._pools[place].submit(_within, self._patience, _measure, prepare, job).result()
                except Exception:
                    traceback.print_exc()
                    self._replace_unless(place, _device_works)
                    yield job, None
            self._replace_unless(place, _leaves_room)

    def _compile[J: Hashable](self, prepare: Prepare[J, Any], jobs: Sequence[J]) -> list[list[J]]:
        """The jobs that each process took. An error comes back when its job is measured, unless memory was short."""
        shares: list[list[J]] = [[] for _ in self._pools]
        idle, busy = list(range(len(self._pools))), {}
        for job in jobs:
            if not idle:
                idle = [busy.pop(future) for future in wait(busy, return_when=FIRST_COMPLETED).done]
            shares[place := idle.pop()].append(job)
            try:
                busy[self._pools[place].submit(_within, self._patience, _compile, prepare, job)] = place
            except RuntimeError:  # The process has died.
                self._pools[place] = self._new()
                idle.append(place)
        wait(busy)
        return shares

    def _replace_unless(self, place: int, is_fit: Callable[[], bool]) -> None:
        with contextlib.suppress(RuntimeError):  # The process has died, or its device has.
            if self._pools[place].submit(is_fit).result():
                return
        self._pools[place].shutdown()
        self._pools[place] = self._new()


def _start(peer_folder: Path | None) -> None:
    if peer_folder:
        peer.load(peer_folder)


def _within[R](seconds: int, function: Callable[..., R], *arguments: Any) -> R:
    """Nothing else interrupts the wait for a kernel that hangs."""
    signal.alarm(seconds)
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


def _compile[J: Hashable](prepare: Prepare[J, Any], job: J) -> None:
    _PREPARED[job] = prepare(job)
    # Every capture of a graph collects garbage first, and would look through all that has been compiled.
    gc.collect()
    gc.freeze()


def _measure[J: Hashable, R](prepare: Prepare[J, R], job: J) -> R:
    return (_PREPARED.pop(job, None) or prepare(job))()


def _device_works() -> bool:
    """An error on the device would fail every later job of the same process."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return True


def _leaves_room() -> bool:
    """JAX gives memory back only when its process ends."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_initialized() else (1, 1)
    return free > 0.8 * total
