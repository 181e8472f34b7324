"""Keys and values on their way through rings of shared memory, by Hopper's copy engine."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets.base import Ref, Scalar
from ..targets.mosaic import swizzled
from ..targets.pages import Paged

type Runs = list[tuple[Any, ...]]


class Stream(NamedTuple):
    """The keys or the values of a program, whose blocks take a ring's slots in turn, from block `origin` on."""

    cache: Paged
    scales: Paged | None
    origin: Array
    ring: Ref
    arrived: Ref
    released: Ref

    @staticmethod
    def buffers(shape: tuple[int, int, int], dtype: str, copies: int, consumers: int) -> tuple[Any, ...]:
        """What to allocate for the last three fields."""
        stages = shape[0]
        return (
            swizzled(shape, dtype),
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    def slot(self, block: Array) -> Array:
        """Where a block lies in the ring."""
        return lax.rem(block - self.origin, self.ring.shape[0])

    def fetch(self, block: Array, runs: Runs, first_row: Scalar = 0) -> None:
        """Start copying a block's `runs` of rows, from its `first_row` on."""
        slot, (cache, size, width, first, _) = self.slot(block), self.cache
        columns = (pl.ds(pl.multiple_of(jnp.int32(first), width), width),) if width < size else ()
        [run] = (index.size for index in runs[0] if isinstance(index, pl.Slice))
        for i, rows in enumerate(runs):
            destination = self.ring.at[slot, pl.ds(first_row + i * run, run)]
            plgpu.copy_gmem_to_smem(cache.ref.at[*rows, *columns], destination, self.arrived.at[slot])

    def wait(self, block: Array) -> Ref:
        """A block, once it has arrived."""
        plgpu.barrier_wait(self.arrived.at[self.slot(block)])
        return self.ring.at[self.slot(block)]

    def await_release(self, block: Array) -> None:
        """Wait until the consumers are done with whatever a block's slot held."""
        reused = block - self.origin >= self.ring.shape[0]
        pl.when(reused)(lambda: plgpu.barrier_wait(self.released.at[self.slot(block)]))

    def release(self, block: Array) -> None:
        """Tell the producer that this consumer is done with a block."""
        plgpu.barrier_arrive(self.released.at[self.slot(block)])
