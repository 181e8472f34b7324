"""Keys and values on their way through rings of shared memory, by Hopper's copy engine."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets.base import Ref
from ..targets.mosaic import swizzled
from ..targets.pages import Paged
from .problem import Problem
from .work import Work

type Runs = list[tuple[Any, ...]]


class Stream(NamedTuple):
    """The keys or the values of a program, whose blocks take a ring's slots in turn."""

    cache: Paged
    scales: Paged | None
    work: Work
    ring: Ref
    arrived: Ref
    released: Ref

    @staticmethod
    def buffers(problem: Problem, width: int, stages: int, consumers: int) -> tuple[Any, ...]:
        """What to allocate for the last three fields."""
        copies = problem.keys // math.gcd(problem.keys, problem.page_size)
        return (
            swizzled((stages, problem.keys, width), problem.stored),
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    def slot(self, block: Array) -> Array:
        """Where a block lies in the ring."""
        return lax.rem(block - self.work.begin, self.ring.shape[0])

    def fetch(self, block: Array, runs: Runs) -> None:
        """Start copying a block's `runs` of rows, once all of this warpgroup has come here."""
        slot, (cache, size, width, first, _) = self.slot(block), self.cache
        columns = (pl.ds(pl.multiple_of(jnp.int32(first), width), width),) if width < size else ()
        run = self.ring.shape[1] // len(runs)
        for i, rows in enumerate(runs):
            destination = self.ring.at[slot, pl.ds(i * run, run)]
            plgpu.copy_gmem_to_smem(cache.ref.at[*rows, *columns], destination, self.arrived.at[slot])

    def wait(self, block: Array) -> Ref:
        """A block, once it has arrived."""
        plgpu.barrier_wait(self.arrived.at[self.slot(block)])
        return self.ring.at[self.slot(block)]

    def await_release(self, block: Array) -> None:
        """Wait until the consumers are done with whatever a block's slot held."""
        reused = block - self.work.begin >= self.ring.shape[0]
        pl.when(reused)(lambda: plgpu.barrier_wait(self.released.at[self.slot(block)]))

    def release(self, block: Array, alone: Array) -> None:
        """Tell the producer that this consumer is done with a block. If it is `alone`, it speaks for both."""
        barrier = self.released.at[self.slot(block)]
        plgpu.barrier_arrive(barrier)
        pl.when(alone)(lambda: plgpu.barrier_arrive(barrier))
