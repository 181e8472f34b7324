"""A program as many threads that share some int32 words. Every tile is one row, with an element for each thread.

On Hopper the words are in shared memory, if they fit. Pallas-Triton cannot address that, so there they are in main
memory. A TPU's threads are its lanes, and its words are in scalar memory.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as pltriton

from ...interop import thread_code
from . import mosaic_threads
from .base import LIST, Block, Program, Ref, Scalar, Target, iota
from .gpu import Access, GpuProgram
from .mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram
from .mosaic_threads import Place, instruction

_HOPPER_WORDS = 226 * 256


class Threads(abc.ABC):
    """All `size` of a program's threads. `index` numbers them."""

    p: Program
    size: int
    index: Array

    @abc.abstractmethod
    def load(self, index: Array, count: int) -> list[Array]:
        """1, 2 or 4 aligned words for each thread."""

    @abc.abstractmethod
    def store(self, index: Scalar, words: Sequence[Scalar], wanted: Array) -> None:
        """Write what `load` reads."""

    @abc.abstractmethod
    def word(self, index: int) -> Array:
        """One word, as a scalar."""

    @abc.abstractmethod
    def add_wide(self, vector: Ref, index: int, amount: Array) -> None:
        """Add a count to two elements of a scalar output, a low and a high word. Other programs may do so too."""

    @abc.abstractmethod
    def barrier(self) -> None:
        """Let each thread load what the others have stored."""

    def lower(self, index: Array, value: Array, wanted: Array) -> None:
        """Bring words down to the least of the values that they are offered."""

        def offer(_: Array) -> Array:
            # Of several offers to one word, any is kept. Those that are still lower go again.
            is_lower = wanted & (value < self.load(index, 1)[0])
            self.store(index, [value], is_lower)
            self.barrier()
            return jnp.sum(is_lower.astype(jnp.int32))

        lax.while_loop(lambda offers: offers > 0, offer, jnp.int32(1))

    def sum_of_earlier(self, first: Scalar, values: Array) -> tuple[Array, Array]:
        """Each thread's sum of the values before its own, and of all. It is a barrier.

        It uses 32 words from `first`, which must then be left alone until the next barrier.
        """
        self.barrier()
        return self.p.prefix_sum(values) - values, jnp.full_like(values, jnp.sum(values))

    def agreed(self, index: int, values: Array) -> Array:
        """The value that all threads have, as a scalar. It is a barrier, and uses a word as `sum_of_earlier` does."""
        self.store(index, [values], self.index == 0)
        self.barrier()
        return self.word(index)

    def total(self, first: int, values: Array, index: int) -> Array:
        """The sum of all threads' values, as a scalar."""
        return self.agreed(index, self.sum_of_earlier(first, values)[1])

    def zeros(self) -> Array:
        """0 for each thread."""
        return jnp.zeros_like(self.index)

    def read(self, vector: Ref, index: Array, wanted: Array) -> Array:
        """Elements of a scalar ref as int32, or 0 where they are not `wanted`."""
        return self.p.load_at(vector, index, wanted).astype(jnp.int32)

    def write(self, vector: Ref | None, index: Array, values: Scalar, wanted: Array) -> None:
        """Store elements of a scalar output, unless that is None."""
        if vector is not None:
            self.p.store_at(vector, index, values, wanted)


class GpuThreads(Threads):
    """What only a GPU's threads can do."""

    p: GpuProgram

    @abc.abstractmethod
    def count(self, index: Array, bins: int) -> None:
        """Add 1 to a bin, if it is below the launch's `bins`. The bins may be the first words."""

    @abc.abstractmethod
    def empty_bins(self, index: Array, count: int) -> list[Array]:
        """Set 1, 2 or 4 aligned bins to 0, and return what they held."""

    def append(self, index: Array, entries: Sequence[Sequence[Array]], wanted: Sequence[Array]) -> None:
        """From `index`, write those entries that are `wanted`, one after another."""
        for words, own in zip(entries, wanted, strict=True):
            self.store(index, words, own)
            index += len(words) * own.astype(jnp.int32)

    def count_true(self, flags: Sequence[Array]) -> Array:
        """How many of each thread's flags are set."""
        return functools.reduce(jnp.add, [flag.astype(jnp.int32) for flag in flags])

    def prefetch(self, ref: Ref, index: tuple[Scalar, ...]) -> None:
        """Call elements of an array into L2, where the target can."""

    def write(self, vector: Ref | None, index: Array, values: Scalar, wanted: Array) -> None:
        if vector is not None:
            self.p.scatter(Access(vector, (1, index.size), (index,), wanted, 1, 1), [jnp.asarray(values, vector.dtype)])


def launch_threads(
    target: Target,
    body: Callable[..., None],
    *,
    programs: int,
    threads: int,
    words: int,
    bins: int = 0,
    scalars: Sequence[Array | None],
    inputs: Sequence[Block | None] = (),
    outputs: Sequence[Block] = (),
    scalar_outputs: Sequence[Any] = (),
) -> list[Any]:
    """As `Target.launch`, but `body` is given `Threads`. Off a GPU, those are as many as a list's entries."""
    on_hopper, place = isinstance(target, MosaicGpu), len(scalars) + len(inputs)
    in_main_memory = target.is_gpu and not (on_hopper and words <= _HOPPER_WORDS)

    def kernel(p: Any, *refs: Ref) -> None:
        def run(shared: Ref) -> None:
            own: Threads
            if on_hopper:
                own = _OnHopper(p, shared, threads)
            else:
                own = (
                    _Portable(p, shared, refs[place + 1], threads, getattr(target, "interpret", False))
                    if target.is_gpu
                    else _Lanes(p, shared)
                )
            body(own, *refs[:place], *refs[place + 2 :])

        if in_main_memory:
            run(refs[place].ref)
        elif on_hopper:
            pl.run_scoped(run, plgpu.SMEM((words,), jnp.int32), collective_axes=WARPGROUP_AXIS)
        else:
            pl.run_scoped(run, pltpu.SMEM((words,), jnp.int32))

    kernel.__name__ = body.__name__
    if isinstance(target, MosaicGpu):
        target = dataclasses.replace(target, warpgroups=threads // LIST[1])
    rows = Block(jax.ShapeDtypeStruct((programs, words), jnp.int32)) if in_main_memory else None
    # Pallas-Triton adds a tile of integers atomically as if they were floats, so its bins are floats.
    tallies = Block(jax.ShapeDtypeStruct((programs, bins), jnp.float32)) if bins and in_main_memory else None
    return target.launch(
        kernel,
        grid=(programs,),
        # Pallas-Triton gives a thread 16 of a tile's elements.
        tile=(16, threads) if target.is_gpu and not on_hopper else LIST,
        scalars=scalars,
        inputs=inputs,
        outputs=[rows, tallies, *outputs],
        scalar_outputs=scalar_outputs,
    )[2:]


class _OnHopper(GpuThreads):
    """`words` is a vector in shared memory, or else has a row for each program. `count` and `append` need the first."""

    p: MosaicProgram

    def __init__(self, p: MosaicProgram, words: Ref, size: int) -> None:
        self.p, self.size, self.index = p, size, LIST[1] * lax.axis_index(WARPGROUP_AXIS) + iota(LIST, 1)
        self._words, self._row = words, p.ids[: len(words.shape) - 1]
        self._space = "global" if self._row else "shared"

    def load(self, index: Array, count: int) -> list[Array]:
        return instruction(self.p, thread_code.load(count, self._space), [self._at(index)], [jnp.int32] * count)

    def store(self, index: Scalar, words: Sequence[Scalar], wanted: Array) -> None:
        instruction(self.p, thread_code.store(len(words), 0, self._space), [wanted, self._at(index), *words])

    def word(self, index: int) -> Array:
        return self._words[*self._row, index]

    def lower(self, index: Array, value: Array, wanted: Array) -> None:
        instruction(self.p, thread_code.lower(0, self._space), [wanted, self._at(index), value])

    def add_wide(self, vector: Ref, index: int, amount: Array) -> None:
        code = "{ .reg .u64 wide; cvt.u64.u32 wide, $2; @$0 red.global.add.u64 [$1], wide; }"
        instruction(self.p, code, [self.index == 0, Place(vector, (index,)), self.index + amount])

    def count(self, index: Array, bins: int) -> None:
        instruction(self.p, thread_code.count(bins, 0), [index, self._at(index)])

    def empty_bins(self, index: Array, count: int) -> list[Array]:
        held = self.load(index, count)
        self.store(index, [0] * count, index >= 0)
        return held

    def append(self, index: Array, entries: Sequence[Sequence[Array]], wanted: Sequence[Array]) -> None:
        code = thread_code.append(len(entries), len(entries[0]), 0)
        instruction(self.p, code, [self._at(index), *wanted, *itertools.chain(*entries)])

    def count_true(self, flags: Sequence[Array]) -> Array:
        return instruction(self.p, thread_code.count_true(len(flags)), flags, [jnp.int32])[0]

    def barrier(self) -> None:
        mosaic_threads.barrier(self.p)

    def sum_of_earlier(self, first: Scalar, values: Array) -> tuple[Array, Array]:
        def across_lanes(code: str, values: Array) -> Array:
            return instruction(self.p, code, [values], [jnp.int32], in_order=True)[0]

        lane, warp = self.index & 31, self.index >> 5
        within = across_lanes(thread_code.SUM_OF_EARLIER_LANES, values)
        self.store(first + warp, [within], lane == 31)
        self.barrier()
        of_warp = jnp.where(lane < self.size // 32, self.load(first + lane, 1)[0], 0)
        before = across_lanes(thread_code.SUM_OF_WARP, jnp.where(lane < warp, of_warp, 0))
        return before + within - values, across_lanes(thread_code.SUM_OF_WARP, of_warp)

    def prefetch(self, ref: Ref, index: tuple[Scalar, ...]) -> None:
        instruction(self.p, "prefetch.global.L2 [$0];", [Place(ref, index)])

    def _at(self, index: Scalar) -> Place:
        return Place(self._words, (*self._row, index), is_shared=not self._row)


class _Portable(GpuThreads):
    def __init__(self, p: GpuProgram, rows: Ref, bins: Ref, size: int, interpreted: bool) -> None:
        self.p, self.size, self.index = p, size, iota((1, size), 1)
        self._rows, self._bins, self._interpreted = rows, bins, interpreted

    def load(self, index: Array, count: int) -> list[Array]:
        return list(self.p.gather(self._at(index, None, count)))

    def store(self, index: Scalar, words: Sequence[Scalar], wanted: Array) -> None:
        self.p.scatter(self._at(index, wanted, len(words)), [jnp.int32(word) for word in words])

    def word(self, index: int) -> Array:
        return self._rows[self.p.ids[0], index]

    def count(self, index: Array, bins: int) -> None:
        tallies, row, inside = self._bins.ref, self.p.ids[0], (index >= 0) & (index < bins)
        if self._interpreted:  # The interpreter's atomics count a repeated index once.
            tallies[row] = tallies[row].at[jnp.where(inside, index, bins)].add(1, mode="drop")
        else:
            pltriton.atomic_add(tallies, (jnp.full_like(index, row), index), jnp.ones(index.shape), mask=inside)

    def empty_bins(self, index: Array, count: int) -> list[Array]:
        access = self._at(index, None, count)._replace(ref=self._bins.ref)
        held = self.p.gather(access)
        self.barrier()  # Triton may give an element's load and its store to different threads.
        self.p.scatter(access, [jnp.float32(0)] * count)
        return [each.astype(jnp.int32) for each in held]

    def add_wide(self, vector: Ref, index: int, amount: Array) -> None:
        low = jnp.minimum(self.p.ids[0], 0) + index  # The interpreter fails on a constant index.
        pltriton.atomic_add(vector, low + 1, _carry(pltriton.atomic_add(vector, low, amount), amount))

    def barrier(self) -> None:
        self.p.synchronize()

    def _at(self, index: Scalar, wanted: Array | None, count: int) -> Access:
        return Access(self._rows, (1, self.size), (self.p.ids[0], index), wanted, count, count)


class _Lanes(Threads):
    """Programs that have scalar outputs run one after another, so nothing here needs to be atomic."""

    def __init__(self, p: Program, words: Ref) -> None:
        self.p, self.size, self.index, self._words = p, LIST[1], iota(LIST, 1), words

    def load(self, index: Array, count: int) -> list[Array]:
        return [self.p.load_at(self._words, index + i, self.index >= 0) for i in range(count)]

    def store(self, index: Scalar, words: Sequence[Scalar], wanted: Array) -> None:
        for i, word in enumerate(words):
            self.p.store_at(self._words, self.zeros() + index + i, word, wanted)

    def word(self, index: int) -> Array:
        return self._words[index]

    def add_wide(self, vector: Ref, index: int, amount: Array) -> None:
        vector[index + 1] += _carry(vector[index], amount)
        vector[index] += amount

    def barrier(self) -> None:
        pass


def _carry(low: Array, amount: Array) -> Array:
    """Whether adding a count to an unsigned word wraps it."""
    return ((low < 0) & (low + amount >= 0)).astype(jnp.int32)
