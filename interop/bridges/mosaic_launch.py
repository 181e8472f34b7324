"""Launch a compiled Mosaic GPU kernel on torch's current stream, without XLA."""

import functools
from collections.abc import Callable, Sequence

import torch

from ..mosaic_compiler import compile_module
from ..replay import STREAM, note_launch


def launch(module: bytes, buffers: Sequence[torch.Tensor]) -> None:
    """Queue the kernel of a serialized module on its dense operands and results."""
    device = buffers[0].device
    with torch.cuda.device(device):
        start = _load(module, device.index)
        start(torch.cuda.current_stream().cuda_stream, *(buffer.data_ptr() for buffer in buffers))
    note_launch(start, STREAM, *buffers)


@functools.cache
def _load(module: bytes, device: int) -> Callable[..., None]:
    _bind_context()
    compiled = compile_module(module)

    def start(stream: int, *addresses: int) -> None:
        _bind_context()
        compiled.launch(stream, addresses)

    return start


def _bind_context() -> None:
    """Mosaic calls the driver, which needs a context. A new thread has none until it calls CUDA's runtime."""
    torch.cuda.is_current_stream_capturing()
