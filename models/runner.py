"""What the engine and the architectures need from a framework. Only the two runner modules import one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..interop.contracts import Ops
from ..interop.contracts.activation import Formula
from ..interop.contracts.checks import Array
from .batch import Packed
from .kv_cache import Coding
from .layer_cache import AnyCache
from .limits import Bucket, Limits
from .quantized import Quantized, SideBySide, quantized_linear

type Sampled = tuple[list[int], list[float]]  # Each row's token and its logprob.

# On a GPU, `skinny_matmul` takes a product that has at most this many rows, or this many elements in its result.
SKINNY_ROWS = 2
SKINNY_RESULTS = 8192


@dataclass(frozen=True)
class ModelOps:
    """A backend's kernels, and the little that an architecture takes from the framework itself.

    Attributes:
        on_gpu: whether the kernels run on a GPU.
        matmul: `(x, weight, bias)` gives `x @ weight.T + bias`, where `bias` may be None.
        einsum: as NumPy's, for two operands.
        multiply: `(x, factor)` gives their product, computed in float32 and rounded to the dtype of `x`.
        where: as NumPy's.
        hstack: as NumPy's.
        take_along_rows: `(x, indices)` gives NumPy's `take_along_axis` on axis 1.
        trace_once: marks a function that is called many times with the same shapes, for a compiler's benefit.
        soft_cap: `(x, cap)` gives `cap * tanh(x / cap)`, rounded as by `multiply`.
        sigmoid_gate: `(x, gate)` gives `x * sigmoid(gate)`.
    """

    kernels: Ops
    on_gpu: bool
    matmul: Callable[[Array, Array, Array | None], Array]
    einsum: Callable[[str, Array, Array], Array]
    multiply: Callable[[Array, float], Array]
    where: Callable[[Array, Array, Array], Array]
    hstack: Callable[[list[Array]], Array]
    take_along_rows: Callable[[Array, Array], Array]
    trace_once: Callable[[Callable[..., Any]], Callable[..., Any]]
    soft_cap: Callable[[Array, float], Array]
    sigmoid_gate: Callable[[Array, Array], Array]

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """`x @ weight.T + bias`, by whichever is faster of Gemel's kernel and the framework's."""
        if isinstance(weight, Quantized):
            return quantized_linear(self.kernels, x, weight, bias)
        if isinstance(weight, SideBySide):
            product = self.hstack([self.linear(x, part) for part in weight.parts])
            return product if bias is None else product + bias[None]
        if self.on_gpu and (len(x) <= SKINNY_ROWS or len(x) * len(weight) <= SKINNY_RESULTS):
            return self.kernels.skinny_matmul(x, weight, bias)
        return self.matmul(x, weight, bias)

    def gated_linear(self, x: Array, weight: Array, bias: Array | None, activation: Formula) -> Array:
        """`linear` of `gated_activation(x)`. The activation's kernel also quantizes, if the product needs that."""
        if isinstance(weight, Quantized):
            return quantized_linear(self.kernels, x, weight, bias, activation)
        return self.linear(self.kernels.gated_activation(x, **activation._asdict()), weight, bias)

    def scaled(self, x: Array, factor: float) -> Array:
        """`x * factor`, which launches nothing if the factor is 1."""
        return x if factor == 1 else self.multiply(x, factor)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return getattr(self.kernels, name)


class Runner(Protocol):
    """Holds a model on its device, and runs `step` on it."""

    ops: ModelOps
    params: Any

    @property
    def caches(self) -> list[AnyCache]:
        """One for each layer."""

    @property
    def programs(self) -> Mapping[Bucket, Any]:
        """What has been compiled so far: XLA executables, or CUDA graphs."""

    def compile(self, buckets: Sequence[Bucket]) -> None:
        """Add buckets to `programs`, disturbing neither the cache nor the last step's tokens."""

    def launch(self, bucket: Bucket, packed: Packed) -> Callable[[], Sampled]:
        """Queue a step, and return a function that waits for its result. Call that before the launch after next."""

    def cache_addresses(self) -> list[int]:
        """Where each cache array lives. They stay the same from step to step, since the cache is never copied."""


class Device(Protocol):
    """A framework's default device."""

    name: str
    target: str
    is_cpu: bool
    kernels: Ops

    def free_bytes(self) -> int | None:
        """The memory that can still be allocated, or None if the device does not say."""

    def put(self, array: NDArray[Any]) -> Array:
        """Move a host array to the device, and wait until it is there."""

    def get(self, array: Array) -> NDArray[Any]:
        """Copy an array to the host."""

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> Array:
        """Draw values between `-bound` and `bound` on the device."""

    def peaks(self, pages: Array) -> NDArray[np.float32]:
        """The largest magnitude in each head of a cache of floats, or NaN where it holds one."""

    def runner(self, params: Any, limits: Limits, coding: Coding | None = None) -> Runner:
        """Make a runner, with a cache for each layer: in the model's dtype, unless `coding` says."""
