"""What the engine needs from a framework."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts import Ops
from ...interop.contracts.checks import Array
from ..layers.cache_types import Coding
from ..layers.caches import AnyCache
from ..layers.ops import ModelOps
from ..limits import Limits, Program
from .packing import Packed


class Runner(Protocol):
    """Holds a model on its device, and runs the programs of `step.py` on it, in order."""

    ops: ModelOps
    params: Any

    @property
    def caches(self) -> list[AnyCache]:
        """One for each layer."""

    @property
    def programs(self) -> Mapping[Program, Any]:
        """What has been compiled so far: XLA executables, or CUDA graphs."""

    def compile(self, programs: Sequence[Program]) -> None:
        """Add to `programs`. It may run them on padding."""

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        """Queue a program, and return a function that waits for its results."""

    def release(self) -> None:
        """Free all but the weights, with any programs that depend on its addresses."""

    def allocate(self) -> None:
        """Undo `release`, with empty caches."""

    def cache_addresses(self) -> list[int]:
        """Where each cache array lives. They stay the same from step to step, since the cache is never copied."""


class Device(Protocol):
    """A framework's default device, or the devices that share a model. Those are its ranks.

    Where ranks are in several processes, all must make the same calls.

    Attributes:
        group: the ranks, as the collectives take them.
    """

    name: str
    target: str
    is_cpu: bool
    kernels: Ops
    group: Any = None

    def each_rank[T](self, make: Callable[["Device", int], T]) -> T:
        """Call `make(device, rank)` for each rank of this process, and join the trees of arrays that it returns."""
        return make(self, 0)

    def least(self, value: int) -> int:
        """The least that any rank's process passes."""
        return value

    def free_bytes(self) -> int | None:
        """The memory that every rank can still allocate, or None if the device does not say."""

    def put(self, array: NDArray[Any]) -> Array:
        """Move a host array to the device, and wait until it is there."""

    def get(self, array: Array) -> NDArray[Any]:
        """Copy an array to the host."""

    def overwrite(self, old: Array, new: Array) -> Array:
        """Copy `new` into the memory of `old`, which has its shape and dtype. Use only what comes back."""

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> Array:
        """Draw values between `-bound` and `bound` on the device."""

    def peaks(self, pages: Array) -> NDArray[np.float32]:
        """The largest magnitude in each head of a cache of floats, on any rank, or NaN where it holds one."""

    def runner(
        self, params: Any, limits: Limits, coding: Coding | None = None, *, batch_invariant: bool = False
    ) -> Runner:
        """Make a runner, with a cache for each layer: in the model's dtype, unless `coding` says."""
