"""Steps on PyTorch: one CUDA graph per bucket, or plain calls where there is no GPU."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import torch_kernels
from ..interop.contracts import Ops
from ..interop.contracts.checks import dtype_name
from .batch import Packed, packed_size, padding, unpack
from .decoder import Params
from .kv_cache import CacheType, Coding
from .layer_cache import allocate_caches
from .limits import Bucket, Limits
from .runner import ModelOps, Sampled
from .step import step


def model_ops(kernels: Ops = torch_kernels, *, on_gpu: bool) -> ModelOps:
    """What an architecture calls in this framework."""
    return ModelOps(
        kernels,
        on_gpu,
        matmul=torch.nn.functional.linear,
        einsum=torch.einsum,
        multiply=torch.mul,
        where=torch.where,
        hstack=torch.hstack,
        take_along_rows=lambda x, indices: x.gather(1, indices.long()),
        trace_once=lambda layer: layer,
        soft_cap=lambda x, cap: (x.float() / cap).tanh_().mul_(cap).to(x.dtype),
        sigmoid_gate=lambda x, gate: x * gate.sigmoid(),
    )


class TorchDevice:
    """The current CUDA device, or else the CPU. If `bridged`, it runs the Pallas kernels. See `Device`."""

    kernels: Ops = torch_kernels

    def __init__(self, bridged: bool = False) -> None:
        self.is_cpu = not torch.cuda.is_available()
        self.handle = torch.device("cpu") if self.is_cpu else torch.device("cuda", torch.cuda.current_device())
        self.name = "CPU" if self.is_cpu else torch.cuda.get_device_name(self.handle)
        self.target = torch_kernels.current_target()
        if bridged:
            from .. import pallas_kernels
            from ..interop import for_torch

            self.kernels, self.target = for_torch(pallas_kernels), pallas_kernels.current_target()

    def free_bytes(self) -> int | None:
        if self.is_cpu:
            return None
        cached = torch.cuda.memory_reserved(self.handle) - torch.cuda.memory_allocated(self.handle)
        return torch.cuda.mem_get_info(self.handle)[0] + cached

    def put(self, array: NDArray[Any]) -> torch.Tensor:
        # As bytes, because torch does not know NumPy's bfloat16.
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(self.handle)

    def get(self, array: torch.Tensor) -> NDArray[Any]:
        return array.flatten().view(torch.uint8).cpu().numpy().view(dtype_name(array)).reshape(array.shape)

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=getattr(torch, dtype), device=self.handle)
        return values.uniform_(-bound, bound, generator=torch.Generator(self.handle).manual_seed(seed))

    def peaks(self, pages: torch.Tensor) -> NDArray[np.float32]:
        return self.get(pages.abs().amax((0, 1, 3)).float())

    def runner(self, params: Params, limits: Limits, coding: Coding | None = None) -> "EagerRunner":
        coding = coding or Coding(CacheType(dtype_name(params.embedding)))
        # Buffers made in a caller's inference mode could not be written outside it.
        with torch.inference_mode(False):
            captures = not self.is_cpu and self.kernels is torch_kernels
            return (GraphRunner if captures else EagerRunner)(self.kernels, params, limits, coding)


class EagerRunner:
    """Runs each step at once, from one input buffer into one result buffer. See `Runner`."""

    def __init__(self, kernels: Ops, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = model_ops(kernels, on_gpu=params.embedding.is_cuda)
        self.params = params
        self.programs: dict[Bucket, Any] = {}
        zeros = partial(torch.zeros, device=params.embedding.device)
        copy = partial(torch.tensor, device=params.embedding.device)

        def pages(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
            return zeros(shape, dtype=getattr(torch, dtype))

        self.caches = allocate_caches(params.config, dtype_name(params.embedding), limits, coding, pages, copy)
        self._packed = zeros(max(map(packed_size, limits.buckets)), dtype=torch.int32)
        # The tokens, then the bits of their logprobs.
        self._sampled = zeros((2, max(bucket.sequences for bucket in limits.buckets)), dtype=torch.int32)

    def compile(self, buckets: Sequence[Bucket]) -> None:
        self.programs |= dict.fromkeys(buckets)

    def launch(self, bucket: Bucket, packed: Packed) -> Callable[[], Sampled]:
        self._packed[: len(packed)].copy_(torch.from_numpy(packed))
        self._store(*self._step(bucket))
        return partial(_read, self._sampled.clone())

    def cache_addresses(self) -> list[int]:
        return [array.data_ptr() for cache in self.caches for array in cache if array is not None]

    def _step(self, bucket: Bucket) -> tuple[torch.Tensor, torch.Tensor]:
        batch = unpack(bucket, self._packed, self._packed.view(torch.float32))
        with torch.no_grad(), torch.autocast(self._packed.device.type, enabled=False), _without_tf32():
            tokens, logprobs, self.caches = step(self.ops, self.params, self.caches, batch, self._sampled[0])
        return tokens, logprobs

    def _store(self, tokens: torch.Tensor, logprobs: torch.Tensor) -> None:
        self._sampled[0, : len(tokens)].copy_(tokens)
        self._sampled[1, : len(tokens)].copy_(logprobs.view(torch.int32))


class GraphRunner(EagerRunner):
    """Records the eager step once per bucket, then replays it between two copies that the host does not wait for."""

    def __init__(self, kernels: Ops, params: Params, limits: Limits, coding: Coding) -> None:
        super().__init__(kernels, params, limits, coding)
        self._device = self._packed.device
        # Steps stay in order on a stream of their own, whichever stream the caller is on from call to call.
        self._stream = torch.cuda.Stream(self._device)
        self._stagings = [_Staging(self._packed, self._sampled) for _ in range(2)]
        torch.cuda.synchronize(self._device)

    def __del__(self) -> None:
        # A step launched past the last stop may still be using memory that the allocator is about to hand on.
        if hasattr(self, "_stream"):
            self._stream.synchronize()

    def compile(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self._capture(bucket)

    def _capture(self, bucket: Bucket) -> None:
        graph = torch.cuda.CUDAGraph()
        # Graphs never run together and leave their results outside the pool, so they all share one.
        pool = next((earlier.pool() for earlier in self.programs.values()), None)
        with torch.inference_mode(False), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Triton and cuBLAS do their one-off work in a first run, which must not be recorded.
            self._packed[: packed_size(bucket)].copy_(torch.from_numpy(padding(bucket)))
            self._step(bucket)
            with _without_gc(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                self._store(*self._step(bucket))
        self.programs[bucket] = graph

    def launch(self, bucket: Bucket, packed: Packed) -> Callable[[], Sampled]:
        self._stagings.reverse()
        staging = self._stagings[0]
        staging.done.synchronize()
        staging.packed.numpy()[: len(packed)] = packed
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._packed[: len(packed)].copy_(staging.packed[: len(packed)], non_blocking=True)
            self.programs[bucket].replay()
            staging.sampled.copy_(self._sampled, non_blocking=True)
            staging.done.record(self._stream)
        return staging.read


class _Staging:
    """Pinned host memory for one step's inputs and results. Two take turns: one is filled while the other is in use."""

    def __init__(self, packed: torch.Tensor, sampled: torch.Tensor) -> None:
        self.packed = torch.zeros(packed.shape, dtype=packed.dtype, device="cpu", pin_memory=True)
        self.sampled = torch.zeros(sampled.shape, dtype=sampled.dtype, device="cpu", pin_memory=True)
        self.done = torch.cuda.Event()

    def read(self) -> Sampled:
        self.done.synchronize()
        return _read(self.sampled)


def _read(sampled: torch.Tensor) -> Sampled:
    return sampled[0].tolist(), sampled[1].view(torch.float32).tolist()


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep float32 products exact even if the caller has allowed TF32 for its own."""
    matmul = torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32"
    try:
        if allowed:
            matmul.fp32_precision = "ieee"
        yield
    finally:
        if allowed:
            matmul.fp32_precision = "tf32"


@contextmanager
def _without_gc() -> Iterator[None]:
    """Collecting an old graph in the middle of a capture would spoil the capture."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
