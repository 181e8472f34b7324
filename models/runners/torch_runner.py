"""Steps on PyTorch: one CUDA graph per program, or plain calls where there is no GPU."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import torch_kernels
from ...interop.contracts import Ops
from ...interop.contracts.checks import dtype_name
from ...interop.contracts.values import checks_are_on
from ..layers.cache_types import CacheType, Coding
from ..layers.caches import AnyCache, allocate_caches
from ..layers.decoder import Params
from ..layers.ops import ModelOps
from ..limits import Limits, Program
from .base import Device
from .packing import Packed
from .step import Held, layout_of, run

# Between the models of several threads. Waiting for the whole device spoils another's capture, and TF32 is global.
_ALONE = threading.RLock()


def _assign(x: torch.Tensor, index: Any, values: torch.Tensor) -> torch.Tensor:
    x[index] = values
    return x


def _tally(ids: torch.Tensor, ends: torch.Tensor, width: int) -> torch.Tensor:
    columns = torch.arange(ids.shape[1], device=ids.device)
    counted = columns < ends[:, None]
    # The others add zeros, spread out so that they do not queue at one address.
    spread = torch.where(counted, ids, columns % width)
    return ids.new_zeros(len(ids), width, dtype=torch.float32).scatter_add_(1, spread, counted.float())


def model_ops(kernels: Ops = torch_kernels, *, on_gpu: bool, batch_invariant: bool = False) -> ModelOps:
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
        assign=_assign,
        in_float32=torch.Tensor.float,
        row_peaks=lambda x: x.amax(1, keepdim=True),
        tally=_tally,
        arange=lambda count, like: torch.arange(count, dtype=torch.int32, device=like.device),
        batch_invariant=batch_invariant,
    )


class TorchDevice(Device):
    """The current CUDA device, or else the CPU. If `bridged`, it runs the Pallas kernels. See `Device`."""

    kernels: Ops = torch_kernels

    def __init__(self, bridged: bool = False) -> None:
        self.is_cpu = not torch.cuda.is_available()
        self.handle = torch.device("cpu") if self.is_cpu else torch.device("cuda", torch.cuda.current_device())
        self.name = "CPU" if self.is_cpu else torch.cuda.get_device_name(self.handle)
        self.target = torch_kernels.current_target()
        self.captures = not bridged
        if bridged:
            from ... import pallas_kernels
            from ...interop import for_torch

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

    def overwrite(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        # Steps run on a stream of their own.
        wait = tuple if self.is_cpu else partial(torch.cuda.synchronize, self.handle)
        with _ALONE, torch.inference_mode():
            wait()
            old.copy_(new)
            wait()
        return old

    def uniform(self, shape: tuple[int, ...], dtype: str, bound: float, seed: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=getattr(torch, dtype), device=self.handle)
        return values.uniform_(-bound, bound, generator=torch.Generator(self.handle).manual_seed(seed))

    def peaks(self, pages: torch.Tensor) -> NDArray[np.float32]:
        return self.get(pages.abs().amax((0, 1, 3)).float())

    def wait(self, event: torch.cuda.Event) -> None:
        """Return once the GPU has reached an event."""
        event.synchronize()

    def runner(
        self, params: Params, limits: Limits, coding: Coding | None = None, *, batch_invariant: bool = False
    ) -> "EagerRunner":
        ops = model_ops(self.kernels, on_gpu=not self.is_cpu, batch_invariant=batch_invariant)
        coding = coding or Coding(CacheType(dtype_name(params.embedding)))
        captures = not self.is_cpu and self.captures and not checks_are_on()
        return (GraphRunner if captures else EagerRunner)(self, ops, params, limits, coding)


class EagerRunner:
    """Runs each program at once, from one input buffer. See `Runner`."""

    _held: Held

    def __init__(self, device: TorchDevice, ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = ops
        self.params = params
        self.programs: dict[Program, Any] = {}
        self._device = params.embedding.device
        self._each_rank = device.each_rank
        self._limits = limits
        self._coding = coding
        programs: list[Program] = [*limits.buckets, *limits.scorings]
        self._packed = self._zeros((max(layout_of(program).size for program in programs),), "int32")
        self.allocate()

    @property
    def caches(self) -> list[AnyCache]:
        return self._held.caches

    def compile(self, programs: Sequence[Program]) -> None:
        self.programs |= dict.fromkeys(programs)

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        self._packed[: len(packed)].copy_(torch.from_numpy(packed))
        self._run(program)
        results = self._held.results_of(program).clone()
        return lambda: results.cpu().numpy()

    def release(self) -> None:
        vars(self).pop("_held", None)
        with _ALONE:
            torch.cuda.empty_cache()

    def allocate(self) -> None:
        if not hasattr(self, "_held"):
            dtype, copy = dtype_name(self.params.embedding), partial(torch.tensor, device=self._device)
            allocate = partial(
                allocate_caches, self.params.config, dtype, self._limits, self._coding, self._zeros, copy
            )
            caches = self._each_rank(lambda _, rank: allocate(rank))
            self._held = Held.around(caches, self.params, self._limits, self._zeros)

    def cache_addresses(self) -> list[int]:
        return [array.data_ptr() for cache in self.caches for array in cache if array is not None]

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        # Buffers made in a caller's inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)

    def _run(self, program: Program) -> None:
        inputs = self._packed, self._packed.view(torch.float32)
        with _ALONE, torch.no_grad(), torch.autocast(self._device.type, enabled=False), _without_tf32():
            self._held = run(self.ops, program, self._limits.block_size, self.params, self._held, *inputs)


class GraphRunner(EagerRunner):
    """Records each eager program once, then replays it between two copies that the host does not wait for."""

    def __init__(self, device: TorchDevice, ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self._wait = device.wait
        # Steps stay in order on a stream of their own, whichever stream the caller is on from call to call.
        self._stream = torch.cuda.Stream(params.embedding.device)
        super().__init__(device, ops, params, limits, coding)

    def __del__(self) -> None:
        # A step launched past the last stop may still be using memory that the allocator is about to hand on.
        if hasattr(self, "_stream"):
            self._wait(self._stream.record_event())

    def compile(self, programs: Sequence[Program]) -> None:
        for program in programs:
            self._capture(program)

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Pinned blocks come from a pool, which hands none on before its copy has run.
            staged = torch.empty(len(packed), dtype=torch.int32, device="cpu", pin_memory=True)
            staged.numpy()[:] = packed
            self._packed[: len(packed)].copy_(staged, non_blocking=True)
            self.programs[program].replay()
            results = self._held.results_of(program).to("cpu", non_blocking=True)
            done = self._stream.record_event()

        def read() -> Packed:
            self._wait(done)
            return results.numpy()

        return read

    def release(self) -> None:
        self._wait(self._stream.record_event())
        self.programs.clear()
        super().release()

    def allocate(self) -> None:
        super().allocate()
        with _ALONE:
            torch.cuda.synchronize(self._device)

    def _capture(self, program: Program) -> None:
        graph, padding = torch.cuda.CUDAGraph(), torch.from_numpy(layout_of(program).padding())
        # Graphs never run together and leave their results outside the pool, so they all share one.
        pool = next((earlier.pool() for earlier in self.programs.values()), None)
        with _ALONE, torch.inference_mode(False), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # Triton and cuBLAS do their one-off work in a first run, which must not be recorded.
            self._packed[: len(padding)].copy_(padding)
            self._run(program)
            with _without_gc(), torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                self._run(program)
        self.programs[program] = graph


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
