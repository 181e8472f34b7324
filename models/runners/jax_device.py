"""One device in JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ... import pallas_kernels
from ...interop.contracts import Ops
from ...interop.contracts.checks import dtype_name
from ..layers.cache_types import CacheType, Coding
from ..layers.decoder import Params
from ..limits import Limits
from .base import Device
from .jax_ops import model_ops
from .jax_runner import JaxRunner

# Their kernels take fp8 as bytes. Were the cache held as fp8, XLA would copy it to bytes and back in every step.
BYTE_TARGETS = ("interpret", "triton")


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
    ) -> JaxRunner:
        ops = model_ops(self.kernels, on_gpu=self.handle.platform == "gpu", batch_invariant=batch_invariant)
        coding = coding or Coding(CacheType(dtype_name(params.embedding)))
        return JaxRunner(self, ops, params, limits, coding)


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _overwrite(buffer: jax.Array, values: jax.Array) -> jax.Array:
    return buffer.at[...].set(values)


@jax.jit
def _peaks(pages: jax.Array) -> jax.Array:
    return jnp.abs(pages).max(axis=(0, 1, 3)).astype(jnp.float32)


@partial(jax.jit, static_argnames=("shape", "dtype", "bound"))
def _uniform(seed: jax.Array, shape: tuple[int, ...], dtype: str, bound: float) -> jax.Array:
    # Drawn in bfloat16, they would take only 128 values, with a mean below zero.
    return jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -bound, bound).astype(dtype)
