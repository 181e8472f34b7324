"""Steps on PyTorch: one CUDA graph per program, or plain calls where there is no GPU."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ...interop.contracts.checks import dtype_name
from ..layers.cache_types import Coding
from ..layers.caches import AnyCache, allocate_caches
from ..layers.decoder import Params
from ..layers.ops import ModelOps
from ..limits import Limits, Program
from .packing import Packed
from .step import Held, layout_of, run

if TYPE_CHECKING:
    from .torch_device import TorchDevice

# Between the models of several threads. Waiting for the whole device spoils another's capture, and TF32 is global.
ALONE = threading.RLock()


class EagerRunner:
    """Runs each program at once, from one input buffer. See `Runner`."""

    _held: Held

    def __init__(self, device: "TorchDevice", ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self.ops = ops
        self.params = params
        self.programs: dict[Program, Any] = {}
        self._device = device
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
        with ALONE:
            torch.cuda.empty_cache()

    def allocate(self) -> None:
        if not hasattr(self, "_held"):
            self._held = self._new_held()

    def cache_addresses(self) -> list[int]:
        return [array.data_ptr() for cache in self.caches for array in cache if array is not None]

    def _run(self, program: Program) -> None:
        inputs = self._packed, self._packed.view(torch.float32)
        with ALONE, torch.no_grad(), torch.autocast(self._device.handle.type, enabled=False), _without_tf32():
            self._held = run(self.ops, program, self._limits.block_size, self.params, self._held, *inputs)

    def _new_held(self) -> Held:
        def caches(device: Any, rank: int) -> list[AnyCache]:
            dtype, copy = dtype_name(self.params.embedding), partial(torch.tensor, device=device.handle)
            return allocate_caches(self.params.config, dtype, self._limits, self._coding, self._zeros, copy, rank)

        return Held.around(self._device.each_rank(caches), self.params, self._limits, self._zeros)

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        # Buffers made in a caller's inference mode could not be written outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device.handle)


class GraphRunner(EagerRunner):
    """Records each eager program once, then replays it between two copies that the host does not wait for."""

    def __init__(self, device: "TorchDevice", ops: ModelOps, params: Params, limits: Limits, coding: Coding) -> None:
        self._wait = device.wait
        # Steps stay in order on a stream of their own, whichever stream the caller is on from call to call.
        self._stream = torch.cuda.Stream(device.handle)
        super().__init__(device, ops, params, limits, coding)

    def __del__(self) -> None:
        # A step launched past the last stop may still be using memory that the allocator is about to hand on.
        if hasattr(self, "_stream"):
            self._wait(self._stream.record_event())

    def compile(self, programs: Sequence[Program]) -> None:
        for program in programs:
            self._capture(program)

    def launch(self, program: Program, packed: Packed) -> Callable[[], Packed]:
        with torch.cuda.device(self._device.handle), torch.cuda.stream(self._stream):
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
        with ALONE:
            torch.cuda.synchronize(self._device.handle)

    def _capture(self, program: Program) -> None:
        graph, padding = torch.cuda.CUDAGraph(), torch.from_numpy(layout_of(program).padding())
        # Graphs never run together and leave their results outside the pool, so they all share one.
        pool = next((earlier.pool() for earlier in self.programs.values()), None)
        handle = self._device.handle
        with ALONE, torch.inference_mode(False), torch.cuda.device(handle), torch.cuda.stream(self._stream):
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
