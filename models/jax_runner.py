"""Steps on JAX: one XLA executable per bucket, with the cache donated."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from .. import pallas_kernels
from ..interop.contracts import Ops
from .batch import Packed, packed_size, padding, unpack
from .config import ModelConfig
from .decoder import Params
from .kv_cache import CacheType, Coding
from .layer_cache import AnyCache, States, allocate_caches
from .layers import Window
from .limits import Bucket, Limits
from .quantized import Formats
from .runner import ModelOps, Sampled
from .step import step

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


_trace_once = cache(jax.jit)


def model_ops(kernels: Ops = pallas_kernels, *, on_gpu: bool) -> ModelOps:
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
    )


class JaxDevice:
    """JAX's default device. If `bridged`, it runs the Triton kernels. See `Device`."""

    kernels: Ops = pallas_kernels

    def __init__(self, bridged: bool = False) -> None:
        try:
            [self.handle] = jax.device_put(0).devices()
        except (RuntimeError, AssertionError) as error:  # JAX only asserts when no platform that it was told of exists
            raise RuntimeError(f"JAX could not start a device; check JAX_PLATFORMS and the driver. {error}") from error
        self.is_cpu = self.handle.platform == "cpu"
        self.name = "CPU" if self.is_cpu else self.handle.device_kind
        self.target = pallas_kernels.current_target()
        self.holds_fp8_as_bytes = not bridged and self.target in BYTE_TARGETS
        if bridged:
            from .. import torch_kernels
            from ..interop import for_jax

            self.kernels, self.target = for_jax(torch_kernels), torch_kernels.current_target()

    def free_bytes(self) -> int | None:
        stats = self.handle.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None

    def put(self, array: NDArray[Any]) -> jax.Array:
        return jax.device_put(array, self.handle).block_until_ready()

    def get(self, array: jax.Array) -> NDArray[Any]:
        return np.array(array)

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> jax.Array:
        return _uniform(self.put(np.array(seed, np.int32)), shape, dtype, bound)

    def peaks(self, pages: jax.Array) -> NDArray[np.float32]:
        return self.get(_peaks(pages))

    def runner(self, params: Params, limits: Limits, coding: Coding | None = None) -> "JaxRunner":
        return JaxRunner(self, params, limits, coding or Coding(CacheType(params.embedding.dtype.name)))


class Drawn(NamedTuple):
    """A step's results. They have one length in all buckets, so that any bucket can follow any other."""

    tokens: jax.Array
    logprobs: jax.Array


class JaxRunner:
    """See `Runner`. Buckets are compiled ahead of time, so no difference in an input can quietly compile again.

    XLA patches a step's CUDA graph whenever a buffer moves, and for a small batch that takes the host longer than the
    step takes the GPU. So a step's input and results are donated too, and two tiny programs copy them in and out.
    """

    _held: list[AnyCache]  # The caches, with fp8 as bytes on the `BYTE_TARGETS`.
    _drawn: Drawn
    _fences: list[jax.Array]

    def __init__(self, device: JaxDevice, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = model_ops(device.kernels, on_gpu=device.handle.platform == "gpu")
        self.params = params
        self.programs: dict[Bucket, jax.stages.Compiled] = {}
        self._device = device
        self._limits = limits
        self._coding = coding
        self._dtypes = tuple(dtype for _, dtype in coding.type.token_arrays(params.config))
        self._most_sequences = max(bucket.sequences for bucket in limits.buckets)
        self._copy_in: dict[Bucket, jax.stages.Compiled] = {}
        self._inputs: dict[Bucket, jax.Array] = {}
        self._allocate()
        self._copy_out = jax.jit(partial(jax.tree.map, jnp.copy)).lower(self._drawn).compile()

    @property
    def caches(self) -> list[AnyCache]:
        """Arrays that are held as bytes come as copies."""
        return _viewed(self._held, self._dtypes)

    def compile(self, buckets: Sequence[Bucket]) -> None:
        # Lowering is Python, and reads this thread's settings. XLA lets go of the interpreter, so it gets the others.
        options = COMPILER_OPTIONS.get(self._device.handle.platform)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, COMPILER_THREADS))
        try:
            compiling = {bucket: pool.submit(self._lower(bucket).compile, options) for bucket in buckets}
            programs = {bucket: future.result() for bucket, future in compiling.items()}
        finally:
            pool.shutdown(cancel_futures=True)
        for bucket, program in programs.items():
            self._copy_in[bucket] = _overwrite.lower(self._input(bucket), padding(bucket)).compile()
            if not self._device.is_cpu:
                # The first run loads the kernels, and the second records XLA's command buffers.
                for _ in range(2):
                    jax.block_until_ready(self._run(program, bucket, padding(bucket), self._copy_out(self._drawn)))
            self.programs[bucket] = program
        self._leave_gaps()

    def launch(self, bucket: Bucket, packed: Packed) -> Callable[[], Sampled]:
        self._recover()
        self._drawn = self._run(self.programs[bucket], bucket, packed, self._drawn)
        tokens, logprobs = self._copy_out(self._drawn)
        tokens.copy_to_host_async()
        logprobs.copy_to_host_async()
        return lambda: (tokens.tolist(), logprobs.tolist())

    def cache_addresses(self) -> list[int]:
        return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(jax.block_until_ready(self._held))]

    def _run(self, program: jax.stages.Compiled, bucket: Bucket, packed: Packed, drawn: Drawn) -> Drawn:
        staged = self._copy_in[bucket](self._input(bucket), packed)
        self._held, self._inputs[bucket], drawn = program(self.params, self._held, staged, drawn)
        return drawn

    def _leave_gaps(self) -> None:
        """Free some blocks the size of each copy that comes and goes, between others that stay.

        XLA's allocator takes the tightest gap. Without these, the copies would push the step's scratch memory about.
        """
        self._fences = []
        sizes = {self._most_sequences, *map(packed_size, self.programs)}
        blocks = [self._device.put(np.zeros(size, np.int32)) for size in sizes for _ in range(2 * _GAPS)]
        self._fences = blocks[1::2]

    def _lower(self, bucket: Bucket) -> jax.stages.Lowered:
        self._recover()
        with jax.default_device(self._device.handle):
            return _packed_step.lower(
                self.ops, bucket, self._dtypes, self.params, self._held, self._input(bucket), self._drawn
            )

    def _input(self, bucket: Bucket) -> jax.Array:
        if bucket not in self._inputs or self._inputs[bucket].is_deleted():
            self._inputs[bucket] = self._device.put(padding(bucket))
        return self._inputs[bucket]

    def _allocate(self) -> None:
        zeros = partial(jnp.zeros, device=self._device.handle)

        def pages(shape: tuple[int, ...], dtype: str) -> jax.Array:
            return zeros(shape, "uint8" if "float8" in dtype and self._device.holds_fp8_as_bytes else dtype)

        def copy(scales: NDArray[Any]) -> jax.Array:
            # On a CPU `put` may borrow the host's memory, which cannot be donated.
            return jnp.copy(self._device.put(scales))

        dtype = self.params.embedding.dtype.name
        self._held = allocate_caches(self.params.config, dtype, self._limits, self._coding, pages, copy)
        self._drawn = Drawn(zeros(self._most_sequences, jnp.int32), zeros(self._most_sequences, jnp.float32))

    def _recover(self) -> None:
        # Ctrl-C can land after a step has consumed its buffers and before its results are stored.
        if not self._held or self._held[0][0].is_deleted() or self._drawn.tokens.is_deleted():
            self._held = []  # There may be no room for a second set.
            self._allocate()


def _viewed(caches: list[AnyCache], dtypes: Sequence[str]) -> list[AnyCache]:
    """With the bits of their arrays of pages read as `dtypes`."""

    def view(array: Any, dtype: str) -> jax.Array:
        return array if array.dtype == dtype else array.view(dtype)

    return [
        cache if isinstance(cache, States) else type(cache)(*map(view, cache, dtypes), *cache[len(dtypes) :])
        for cache in caches
    ]


@partial(
    jax.jit, static_argnames=("ops", "bucket", "dtypes"), donate_argnames=("held", "packed", "drawn"), keep_unused=True
)
def _packed_step(
    ops: ModelOps,
    bucket: Bucket,
    dtypes: tuple[str, ...],
    params: Params,
    held: list[AnyCache],
    packed: jax.Array,
    drawn: Drawn,
) -> tuple[list[AnyCache], jax.Array, Drawn]:
    batch = unpack(bucket, packed, packed.view(jnp.float32))
    tokens, logprobs, caches = step(ops, params, _viewed(held, dtypes), batch, drawn.tokens)
    held = jax.tree.map(lambda new, old: new if new.dtype == old.dtype else new.view(old.dtype), caches, held)
    unused = (0, len(drawn.tokens) - len(tokens))
    return held, packed, Drawn(jnp.pad(tokens, unused), jnp.pad(logprobs, unused))


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(buffer: jax.Array, values: Packed) -> jax.Array:
    return buffer.at[:].set(values)


@jax.jit
def _peaks(pages: jax.Array) -> jax.Array:
    return jnp.abs(pages).max(axis=(0, 1, 3)).astype(jnp.float32)


@partial(jax.jit, static_argnames=("shape", "dtype", "bound"))
def _uniform(seed: jax.Array, shape: tuple[int, ...], dtype: str, bound: float) -> jax.Array:
    # Drawn in bfloat16, they would take only 128 values, with a mean below zero.
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound).astype(dtype)
