"""The processes of `torch.distributed` as the ranks of one model."""

import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ... import torch_kernels
from ..layers.cache_types import Coding
from ..layers.decoder import Params
from ..limits import Limits
from .base import Device
from .torch_device import TorchDevice
from .torch_runner import EagerRunner

# As long as torch waits for NCCL outside a CUDA graph.
PATIENCE_SECONDS = 600.0
# A wait that is longer than a step gives up its core between looks.
_SPIN_SECONDS, _NAP_SECONDS = 0.5, 0.001
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


class GroupDevice(TorchDevice):
    """This process's device, as one rank of the default process group. See `Device`."""

    def __init__(self, ranks: int) -> None:
        self.group = _default_group(ranks)
        super().__init__()
        # gloo goes through the host, which a CUDA graph cannot record.
        self.captures = "nccl" in dist.get_backend(self.group)

    def each_rank[T](self, make: Callable[[Device, int], T]) -> T:
        return make(self, self.group.rank())

    def least(self, value: int) -> int:
        return int(self._of_all(np.array([value], np.int64)).min())

    def free_bytes(self) -> int | None:
        free = super().free_bytes()
        return None if free is None else self.least(free)

    def peaks(self, pages: torch.Tensor) -> NDArray[np.float32]:
        return self._of_all(super().peaks(pages)).max(0)

    def wait(self, event: torch.cuda.Event) -> None:
        """torch does not watch the collectives of a CUDA graph, which would wait for a dead rank for ever."""
        start = time.monotonic()
        while not event.query():
            if (waited := time.monotonic() - start) > PATIENCE_SECONDS:
                # This stops NCCL's kernels at once, and then blocks until the graphs are freed.
                threading.Thread(target=self.group.abort, daemon=True).start()
                raise RuntimeError(
                    f"a step waited {waited:.0f} s for the other ranks; one has died, or made other calls"
                )
            if waited > _SPIN_SECONDS:
                time.sleep(_NAP_SECONDS)

    def runner(
        self, params: Params, limits: Limits, coding: Coding | None = None, *, batch_invariant: bool = False
    ) -> EagerRunner:
        runner = super().runner(params, limits, coding, batch_invariant=batch_invariant)
        # NCCL cannot shut down while a graph holds its communicator. This also runs at exit.
        weakref.finalize(runner, runner.programs.clear)
        return runner

    def _of_all[T: np.generic](self, array: NDArray[T]) -> NDArray[T]:
        return self.get(torch_kernels.all_gather(self.put(array)[None], group=self.group))


def _default_group(ranks: int) -> dist.ProcessGroup:
    """The caller's, or else one made from the variables that `torchrun` sets."""
    if not dist.is_initialized() and not all(name in os.environ for name in _TORCHRUN_VARIABLES):
        how = f"start it with `torchrun --nproc-per-node {ranks}`, or call init_process_group first"
        raise RuntimeError(f"tensor_parallel_size {ranks} needs a process for each rank on the torch backend; {how}")
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if size != ranks:
        raise ValueError(f"tensor_parallel_size must be 1 or the {size} processes of torch.distributed, got {ranks}")
    if not dist.is_initialized():
        if torch.cuda.is_available():
            if (index := int(os.environ["LOCAL_RANK"])) >= (count := torch.cuda.device_count()):
                raise ValueError(f"each rank needs a GPU of its own, but LOCAL_RANK is {index} on a host with {count}")
            torch.cuda.set_device(index)
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    assert dist.group.WORLD is not None
    return dist.group.WORLD
