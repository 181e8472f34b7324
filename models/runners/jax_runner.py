"""Steps on JAX: one XLA executable per program, with the cache donated."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ... import pallas_kernels
from ...interop.contracts import Ops
from ..config import ModelConfig
from ..layers.base import Window
from ..layers.cache_types import CacheType, Coding
from ..layers.caches import AnyCache, States, allocate_caches
from ..layers.decoder import Params
from ..layers.ops import ModelOps
from ..layers.quantized import Formats
from ..limits import Limits, Program
from . import compile_cache
from .base import Device
from .packing import Packed
from .step import Held, layout_of, run

jax.tree_util.register_static(ModelConfig)
jax.tree_util.register_static(ModelOps)
jax.tree_util.register_static(Formats)
jax.tree_util.register_static(Window)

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
# Their kernels take fp8 as bytes. Were the cache held as fp8, XLA would copy it to bytes and back in every step.
BYTE_TARGETS = ("interpret", "triton")
_GAPS = 8  # Two steps are in flight, and their copies are freed a little late.


def _einsum(axes: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    # Left to itself, a GPU rounds float32 operands to TF32.
    return jnp.einsum(axes, x, weight, precision="highest" if x.dtype == jnp.float32 else "default")


def _matmul(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    product = _einsum("ri,oi->ro", x, weight)
    return product if bias is None else product + bias[None]


def _multiply(x: jax.Array, factor: float) -> jax.Array:
    # Otherwise the factor itself would be rounded to 16 bits.
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def _soft_cap(x: jax.Array, cap: float) -> jax.Array:
    return (cap * jnp.tanh(x.astype(jnp.float32) / cap)).astype(x.dtype)


def _sigmoid_gate(x: jax.Array, gate: jax.Array) -> jax.Array:
    return (x * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(x.dtype)


def _take_along_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, indices, axis=1)


def _assign(x: jax.Array, index: Any, values: jax.Array) -> jax.Array:
    return x.at[index].set(values)


def _tally(ids: jax.Array, ends: jax.Array, width: int) -> jax.Array:
    kept = jnp.where(jnp.arange(ids.shape[1])[None] < ends[:, None], ids, width)
    return jnp.zeros((len(ids), width), jnp.float32).at[jnp.arange(len(ids))[:, None], kept].add(1.0, mode="drop")


def _arange(count: int, like: jax.Array) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)


def _row_peaks(x: jax.Array) -> jax.Array:
    return x.max(1, keepdims=True)


def _in_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


_trace_once = cache(jax.jit)


def model_ops(kernels: Ops = pallas_kernels, *, on_gpu: bool, batch_invariant: bool = False) -> ModelOps:
    """What an architecture calls in this framework."""
    return ModelOps(
        kernels,
        on_gpu,
        _matmul,
        _einsum,
        _multiply,
        where=jnp.where,
        hstack=jnp.hstack,
        take_along_rows=_take_along_rows,
        trace_once=_trace_once,
        soft_cap=_soft_cap,
        sigmoid_gate=_sigmoid_gate,
        assign=_assign,
        in_float32=_in_float32,
        row_peaks=_row_peaks,
        tally=_tally,
        arange=_arange,
        batch_invariant=batch_invariant,
        barrier=None if on_gpu else jax.lax.optimization_barrier,
    )


class JaxDevice(Device):
    """JAX's default device, or that of `handle`. If `bridged`, it runs the Triton kernels. See `Device`."""

    kernels: Ops = pallas_kernels

    def __init__(self, bridged: bool = False, handle: Any = None) -> None:
        try:
            [self.handle] = jax.device_put(0, handle).devices()
        except (RuntimeError, AssertionError) as error:  # JAX only asserts when no platform that it was told of exists
            raise RuntimeError(f"JAX could not start a device; check JAX_PLATFORMS and the driver. {error}") from error
        self.placement: Any = self.handle
        self.is_cpu = self.handle.platform == "cpu"
        self.name = "CPU" if self.is_cpu else self.handle.device_kind
        self.target = pallas_kernels.current_target()
        self.holds_fp8_as_bytes = not bridged and self.target in BYTE_TARGETS
        if bridged:
            from ... import torch_kernels
            from ...interop import for_jax

            self.kernels, self.target = for_jax(torch_kernels), torch_kernels.current_target()

    def free_bytes(self) -> int | None:
        stats = self.handle.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None

    def put(self, array: NDArray[Any]) -> jax.Array:
        return jax.device_put(array, self.handle).block_until_ready()

    def get(self, array: jax.Array) -> NDArray[Any]:
        return np.array(array)

    def overwrite(self, old: jax.Array, new: jax.Array) -> jax.Array:
        return _overwrite(old, new).block_until_ready()

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> jax.Array:
        return _uniform(self.put(np.array(seed, np.int32)), shape, dtype, bound)

    def peaks(self, pages: jax.Array) -> NDArray[np.float32]:
        return self.get(_peaks(pages))

    def spread(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A rank's program, as one of all the ranks."""
        return run

    def runner(
        self, params: Params, limits: Limits, coding: Coding | None = None, *, batch_invariant: bool = False
    ) -> "JaxRunner":
        ops = model_ops(self.kernels, on_gpu=self.handle.platform == "gpu", batch_invariant=batch_invariant)
        return JaxRunner(self, ops, params, limits, coding or Coding(CacheType(params.embedding.dtype.name)))


class JaxRunner:
    """See `Runner`. Programs are compiled ahead of time, so no difference in an input can quietly compile again.

    XLA patches a step's CUDA graph whenever a buffer moves, and for a small batch that takes the host longer than the
    step takes the GPU. So a step's input and results are donated too, and two tiny programs copy them in and out.
    """

    _held: Held  # With fp8 caches as bytes on the `BYTE_TARGETS`.
    _fences: list[jax.Array]

    def __init__(self, device: JaxDevice, ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = ops
        self.params = params
        self.programs: dict[Program, jax.stages.Compiled] = {}
        self._device = device
        self._limits = limits
        self._coding = coding
        self._dtypes = tuple(dtype for _, dtype in coding.type.token_arrays(params.config))
        self._copy_in: dict[Program, jax.stages.Compiled] = {}
        self._inputs: dict[Program, jax.Array] = {}
        self._held, self._has_failed = self._new_held(), False
        results = self._held.drawn, self._held.scores
        self._copy_out = {each.shape: _copy.lower(each).compile() for each in results}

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
            padding = layout_of(program).padding()
            self._copy_in[program] = _overwrite.lower(self._input(program), padding).compile()
            if not self._device.is_cpu:
                # The first run loads the kernels, and the second records XLA's command buffers.
                for _ in range(2):
                    with self._noting_failure():
                        self._run(executable, program, padding).block_until_ready()
            self.programs[program] = executable
        self._leave_gaps()

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        self._recover()
        with self._noting_failure():
            results = self._run(self.programs[program], program, packed)
            results.copy_to_host_async()

        def read() -> Packed:
            with self._noting_failure():
                return np.asarray(results)

        return read

    def release(self) -> None:
        for array in jax.tree.leaves(self._held):
            if not array.is_deleted():
                with suppress(jax.errors.JaxRuntimeError):
                    array.block_until_ready()
                array.delete()

    def allocate(self) -> None:
        self.release()  # There may be no room for a second set.
        if self._has_failed:
            self._inputs.clear()
        self._held, self._has_failed = self._new_held(), False

    def cache_addresses(self) -> list[int]:
        arrays = jax.tree.leaves(jax.block_until_ready(self._held.caches))
        return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]

    def _run(self, executable: jax.stages.Compiled, program: Program, packed: Packed) -> jax.Array:
        staged = self._copy_in[program](self._input(program), packed)
        self._held, self._inputs[program] = executable(self.params, self._held, staged)
        results = self._held.results_of(program)
        return self._copy_out[results.shape](results)

    def _executables(self, programs: Sequence[Program], pool: ThreadPoolExecutor) -> dict[Program, jax.stages.Compiled]:
        """From the disk, or else compiled and put there. A bridge's kernels exist only in the process that traced.

        Nor is a program of several processes kept.
        """
        platform = self._device.handle.platform
        pinned = INVARIANT_OPTIONS.get(platform, {}) if self.ops.batch_invariant else {}
        options = COMPILER_OPTIONS.get(platform, {}) | pinned
        arguments = {program: (self.params, self._held, self._input(program)) for program in programs}
        settings = {program: (program, self._limits.block_size, self._dtypes) for program in programs}
        entries = {
            program: compile_cache.Entry((settings[program], self.ops.batch_invariant), each, each[1:])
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
        """Free some blocks the size of each copy that comes and goes, between others that stay.

        XLA's allocator takes the tightest gap. Without these, the copies would push the step's scratch memory about.
        """
        self._fences = []
        sizes = {self._held.drawn.size, self._held.scores.size, *(layout_of(each).size for each in self.programs)}
        blocks = [self._device.put(np.zeros(size, np.int32)) for size in sizes for _ in range(2 * _GAPS)]
        self._fences = blocks[1::2]

    def _input(self, program: Program) -> jax.Array:
        if program not in self._inputs or self._inputs[program].is_deleted():
            self._inputs[program] = self._device.put(layout_of(program).padding())
        return self._inputs[program]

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


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4), donate_argnames=("held", "packed"), keep_unused=True)
def _packed_run(
    spread: Callable[[Callable[..., Any]], Callable[..., Any]],
    ops: ModelOps,
    program: Program,
    block_size: int,
    dtypes: tuple[str, ...],
    params: Params,
    held: Held,
    packed: jax.Array,
) -> tuple[Held, jax.Array]:
    def on_rank(params: Params, held: Held, packed: jax.Array) -> tuple[Held, jax.Array]:
        viewed = held._replace(caches=_viewed(held.caches, dtypes))
        after = run(ops, program, block_size, params, viewed, packed, packed.view(jnp.float32))
        return jax.tree.map(
            lambda new, old: new if new.dtype == old.dtype else new.view(old.dtype), after, held
        ), packed

    return spread(on_rank)(params, held, packed)


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(buffer: jax.Array, values: Any) -> jax.Array:
    return buffer.at[...].set(values)


_copy = jax.jit(jnp.copy)


@jax.jit
def _peaks(pages: jax.Array) -> jax.Array:
    return jnp.abs(pages).max(axis=(0, 1, 3)).astype(jnp.float32)


@partial(jax.jit, static_argnames=("shape", "dtype", "bound"))
def _uniform(seed: jax.Array, shape: tuple[int, ...], dtype: str, bound: float) -> jax.Array:
    # Drawn in bfloat16, they would take only 128 values, with a mean below zero.
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound).astype(dtype)
