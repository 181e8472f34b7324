"""How much of a device's memory the cache may take, and what to say when it runs out."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .checks import expect_float, expect_int
from .limits import Limits

# A default cache takes this share of what the weights leave free, or these bytes where that is not known.
CACHE_SHARE = 0.25
CACHE_BYTES = 2**29
SMALLER_CACHE = "the cache's size (gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override)"
# As XLA, torch's two allocators, CUDA and cuBLAS put it. Only some have an exception of their own.
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.of.memory|can't allocate memory|ALLOC_FAILED", re.IGNORECASE)


def host_bytes() -> int:
    """All that a CPU could hold. It does not say what is free, and Linux grants more, then kills the process."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def advising(doing: str, advice: str) -> Iterator[None]:
    """Turn a framework's failure to allocate into a `MemoryError` that says what to do."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # Eager JAX raises a ValueError. So does Gemel, with the user's own words further in.
        if not (_OUT_OF_MEMORY.match if isinstance(error, ValueError) else _OUT_OF_MEMORY.search)(str(error)):
            raise
        raise MemoryError(f"the device ran out of memory while {doing}; {advice}") from error


@dataclass(frozen=True)
class Footprint:
    """The bytes that models take: their weights, each token in the cache, and each sequence's states."""

    weights: int
    token: int
    slot: int

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.weights + other.weights, self.token + other.token, self.slot + other.slot)

    def cache(self, limits: Limits) -> int:
        """The bytes of all pages and states."""
        return limits.pages * limits.block_size * self.token + limits.max_num_seqs * self.slot


@dataclass(frozen=True)
class Budget:
    """The arguments of `LLM` that size the cache. At most one is given."""

    gpu_memory_utilization: float | None
    kv_cache_memory_bytes: int | None
    num_gpu_blocks_override: int | None

    def __post_init__(self) -> None:
        if len(given := [name for name, value in vars(self).items() if value is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} each size the cache; give only one")
        if self.gpu_memory_utilization is not None:
            expect_float("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        if self.kv_cache_memory_bytes is not None:
            expect_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)

    def affordable_tokens(self, footprint: Footprint, free: int | None, max_num_seqs: int) -> int:
        """How many tokens the pages may hold, on a device with `free` bytes."""
        if (room := self._room(footprint, free)) is None:
            room = CACHE_BYTES if free is None else int(CACHE_SHARE * (free - footprint.weights))
        else:
            room -= expect_int("max_num_seqs", max_num_seqs, 1) * footprint.slot
        return room // max(footprint.token, 1)

    def expect_fit(self, footprint: Footprint, free: int | None, limits: Limits, *, kind: str, device: str) -> None:
        """Refuse a cache that overflows the device or the budget. `kind` describes the weights."""
        cache, room = footprint.cache(limits), self._room(footprint, free)
        if free is not None and footprint.weights + cache > free:
            needed = f"{footprint.weights / 2**30:.1f} GiB of {kind} weights and {cache / 2**30:.1f} GiB of cache"
            raise MemoryError(f"{needed} do not fit in the {free / 2**30:.1f} GiB free on {device}")
        if room is not None and cache > room:
            name = "kv_cache_memory_bytes" if self.kv_cache_memory_bytes else "gpu_memory_utilization"
            lower = "max_model_len or max_num_seqs" if footprint.slot else "max_model_len"
            problem = f"leaves {max(room, 0):,} bytes for the cache, which needs at least {cache:,}"
            raise MemoryError(f"{name} {problem}; raise it, or lower {lower}")

    def expect_host_fit(self, footprint: Footprint, limits: Limits) -> None:
        """Refuse a cache that a CPU has no room for beside weights that fit."""
        if 0 < (room := host_bytes() - footprint.weights) < (cache := footprint.cache(limits)):
            problem = f"{cache / 2**30:,.1f} GiB of cache do not fit in the {room / 2**30:.1f} GiB left"
            raise MemoryError(f"{problem} of this machine's memory; lower {SMALLER_CACHE}, or max_model_len")

    def _room(self, footprint: Footprint, free: int | None) -> int | None:
        """The bytes that the caller allows. A share means nothing on a device that does not say what is free."""
        if self.gpu_memory_utilization is None or free is None:
            return self.kv_cache_memory_bytes
        return int(self.gpu_memory_utilization * free) - footprint.weights
