"""Steps on JAX: one XLA executable per program, with the cache donated."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ... import pallas_kernels
from ..layers.cache_types import Coding
from ..layers.caches import AnyCache, States, allocate_caches
from ..layers.decoder import Params
from ..layers.ops import ModelOps
from ..limits import Limits, Program
from . import compile_cache
from .jax_copies import HostCopies
from .packing import Packed
from .step import Held, layout_of, run

if TYPE_CHECKING:
    from .jax_device import JaxDevice

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # Leave the products to cuBLAS. Tuning them costs compile time, and scratch copies of the weights.
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0},
    # The coarser analysis copies every cache between its write and attention's loop over it.
    "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
}
# What a batch-invariant program adds. XLA would drop a rounding wherever it happened to fuse two operations, and on a
# CPU it would hand the larger sums of a norm to a library that orders them otherwise.
INVARIANT_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {"xla_allow_excess_precision": False},
    "cpu": {
        "xla_allow_excess_precision": False,
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    },
}
COMPILER_THREADS = 8
_GAPS = 8  # Two steps are in flight, and their inputs and results are freed a little late.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatParams:
    """`Params` as a list, so that JAX does not walk through every layer's tree at each step."""

    arrays: list[Any]
    tree: Any = field(metadata={"static": True})


class JaxRunner:
    """Compiles each program ahead of time, so that no difference in an input quietly compiles again. See `Runner`.

    For a small batch the host is the bound, so a step is a single call. XLA patches each node of its CUDA graph whose
    buffers have moved. So all that lasts is donated, and only one copy reads the input.
    """

    _held: Held  # With fp8 caches as bytes, if the device `holds_fp8_as_bytes`.
    _fences: list[jax.Array]

    def __init__(self, device: "JaxDevice", ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = ops
        self.params = params
        self.programs: dict[Program, jax.stages.Compiled] = {}
        self._device = device
        self._limits = limits
        self._coding = coding
        self._copies = HostCopies()
        self._dtypes = tuple(dtype for _, dtype in coding.type.token_arrays(params.config))
        self._held, self._has_failed = self._new_held(), False

    @property
    def params(self) -> Params:
        return self._params.tree.unflatten(self._params.arrays)

    @params.setter
    def params(self, params: Params) -> None:
        self._params = FlatParams(*jax.tree.flatten(params))

    @property
    def caches(self) -> list[AnyCache]:
        """Arrays that are held as bytes come as copies."""
        return _viewed(self._held.caches, self._dtypes)

    def compile(self, programs: Sequence[Program]) -> None:
        self._recover()
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, COMPILER_THREADS))
        try:
            executables = self._executables(programs, pool)
        finally:
            pool.shutdown(cancel_futures=True)
        for program, executable in executables.items():
            if not self._device.is_cpu:
                # The first run loads the kernels, and the second records XLA's command buffers.
                for _ in range(2):
                    with self._noting_failure():
                        self._run(executable, layout_of(program).padding()).block_until_ready()
            self.programs[program] = executable
        self._leave_gaps()

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        self._recover()
        with self._noting_failure():
            copied = self._copies.start(self._run(self.programs[program], packed))

        def read() -> Packed:
            with self._noting_failure():
                return copied()

        return read

    def release(self) -> None:
        for array in jax.tree.leaves(self._held):
            if not array.is_deleted():
                with suppress(jax.errors.JaxRuntimeError):
                    array.block_until_ready()
                array.delete()

    def allocate(self) -> None:
        self.release()  # There may be no room for a second set.
        self._held, self._has_failed = self._new_held(), False

    def cache_addresses(self) -> list[int]:
        arrays = jax.tree.leaves(jax.block_until_ready(self._held.caches))
        return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]

    def _run(self, executable: jax.stages.Compiled, packed: Packed) -> jax.Array:
        self._held, results = executable(self._params, self._held, packed)
        return results

    def _executables(self, programs: Sequence[Program], pool: ThreadPoolExecutor) -> dict[Program, jax.stages.Compiled]:
        """From the disk, or else compiled and put there. A bridge's kernels exist only in the process that traced.

        Nor is a program of several processes kept.
        """
        platform = self._device.handle.platform
        pinned = INVARIANT_OPTIONS.get(platform, {}) if self.ops.batch_invariant else {}
        options = COMPILER_OPTIONS.get(platform, {}) | pinned
        arguments = {program: (self._params, self._held, self._input(program)) for program in programs}
        settings = {program: (program, self._limits.block_size, self._dtypes) for program in programs}
        results = self._held, self._held.drawn
        entries = {
            program: compile_cache.Entry((settings[program], self.ops.batch_invariant), each, results)
            for program, each in arguments.items()
            if self.ops.kernels is pallas_kernels and self._held.drawn.is_fully_addressable
        }
        found = dict(zip(entries, pool.map(compile_cache.Entry.load, entries.values()), strict=True))
        # Lowering is Python, and reads this thread's settings. XLA lets go of the interpreter, so it gets the others.
        with jax.default_device(self._device.handle):
            compiling = {
                program: pool.submit(
                    _packed_run.lower(self._device.spread, self.ops, *settings[program], *each).compile, options
                )
                for program, each in arguments.items()
                if not found.get(program)
            }
        for program in compiling.keys() & entries.keys():
            entries[program].save(compiling[program].result())
        return {program: found.get(program) or compiling[program].result() for program in programs}

    def _leave_gaps(self) -> None:
        """Free some blocks the size of each input and result, between others that stay.

        XLA's allocator takes the tightest gap. Without these, they would push the step's scratch memory about.
        """
        self._fences = []
        sizes = {self._held.drawn.size, self._held.scores.size, *(layout_of(each).size for each in self.programs)}
        blocks = [self._device.put(np.zeros(size, np.int32)) for size in sizes for _ in range(2 * _GAPS)]
        self._fences = blocks[1::2]

    def _input(self, program: Program) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layout_of(program).size,), jnp.int32, sharding=self._held.drawn.sharding)

    def _new_held(self) -> Held:
        def caches(device: Any, rank: int) -> list[AnyCache]:
            def pages(shape: tuple[int, ...], dtype: str) -> jax.Array:
                held = "uint8" if "float8" in dtype and device.holds_fp8_as_bytes else dtype
                return jnp.zeros(shape, held, device=device.handle)

            def copy(scales: NDArray[Any]) -> jax.Array:
                # On a CPU `put` may borrow the host's memory, which cannot be donated.
                return jnp.copy(device.put(scales))

            dtype = self.params.embedding.dtype.name
            with jax.default_device(device.handle):
                return allocate_caches(self.params.config, dtype, self._limits, self._coding, pages, copy, rank)

        zeros = partial(jnp.zeros, device=self._device.placement)
        return Held.around(self._device.each_rank(caches), self.params, self._limits, zeros)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A program that fails on the device leaves its error in all its results, and in all that is made of them."""
        try:
            yield
        except Exception:
            self._has_failed = True
            raise

    def _recover(self) -> None:
        # Ctrl-C can land after a step has consumed its buffers and before its results are stored.
        if self._has_failed or self._held.drawn.is_deleted():
            self.allocate()


def _viewed(caches: list[AnyCache], dtypes: Sequence[str]) -> list[AnyCache]:
    """With the bits of their arrays of pages read as `dtypes`."""

    def view(array: Any, dtype: str) -> jax.Array:
        return array if array.dtype == dtype else array.view(dtype)

    return [
        cache if isinstance(cache, States) else type(cache)(*map(view, cache, dtypes), *cache[len(dtypes) :])
        for cache in caches
    ]


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4), donate_argnames="held", keep_unused=True)
def _packed_run(
    spread: Callable[[Callable[..., Any]], Callable[..., Any]],
    ops: ModelOps,
    program: Program,
    block_size: int,
    dtypes: tuple[str, ...],
    params: FlatParams,
    held: Held,
    packed: jax.Array,
) -> tuple[Held, jax.Array]:
    def on_rank(params: Params, held: Held, packed: jax.Array) -> tuple[Held, jax.Array]:
        # XLA would drop a plain copy, and have every kernel read the input where it lies.
        packed = jax.lax.optimization_barrier(jnp.append(packed, np.int32(0)))[:-1]
        viewed = held._replace(caches=_viewed(held.caches, dtypes))
        after = run(ops, program, block_size, params, viewed, packed, packed.view(jnp.float32))
        after = jax.tree.map(lambda new, old: new if new.dtype == old.dtype else new.view(old.dtype), after, held)
        return after, after.results_of(program)

    return spread(on_rank)(params.tree.unflatten(params.arrays), held, packed)
