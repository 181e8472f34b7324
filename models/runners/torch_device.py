"""One device in PyTorch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ... import torch_kernels
from ...interop.contracts import Ops
from ...interop.contracts.checks import dtype_name
from ...interop.contracts.values import checks_are_on
from ..layers.cache_types import CacheType, Coding
from ..layers.decoder import Params
from ..limits import Limits
from .base import Device
from .torch_ops import model_ops
from .torch_runner import ALONE, EagerRunner, GraphRunner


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
        with ALONE, torch.inference_mode():
            self._synchronize()
            old.copy_(new)
            self._synchronize()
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
    ) -> EagerRunner:
        ops = model_ops(self.kernels, on_gpu=not self.is_cpu, batch_invariant=batch_invariant)
        coding = coding or Coding(CacheType(dtype_name(params.embedding)))
        captures = not self.is_cpu and self.captures and not checks_are_on()
        return (GraphRunner if captures else EagerRunner)(self, ops, params, limits, coding)

    def _synchronize(self) -> None:
        if not self.is_cpu:
            torch.cuda.synchronize(self.handle)
