"""Launch a compiled Mosaic GPU kernel on torch's current stream, without XLA."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence

import torch

from .replay import STREAM, note_launch

# Takes the loaded kernel, a stream, and the addresses of the operands and then of the results.
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def launch(module: bytes, buffers: Sequence[torch.Tensor]) -> None:
    """Queue the kernel of a serialized module on its dense operands and results."""
    device = buffers[0].device
    with torch.cuda.device(device):
        start = _load(module, device.index)
        start(torch.cuda.current_stream().cuda_stream, *(buffer.data_ptr() for buffer in buffers))
    note_launch(start, STREAM, *buffers)


@functools.cache
def _load(module: bytes, device: int) -> Callable[..., None]:
    """`plgpu.as_torch_kernel` uses the same entry point, but only ever with the default stream."""
    _bind_context()
    compiled = _compiler()(module, len(module))
    if not compiled:
        raise RuntimeError(f"Mosaic GPU could not compile a kernel for cuda:{device}")
    kernel, host_function = compiled[0], _HostFunction(compiled[1])

    def start(stream: int, *addresses: int) -> None:
        _bind_context()
        host_function(kernel, stream, (ctypes.c_void_p * len(addresses))(*addresses))

    return start


def _bind_context() -> None:
    """Mosaic calls the driver, which needs a context. A new thread has none until it calls CUDA's runtime."""
    torch.cuda.is_current_stream_capturing()


@functools.cache
def _compiler() -> Callable[[bytes, int], Sequence[int]]:
    plugin = next(filter(importlib.util.find_spec, ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")))
    compile_module = ctypes.CDLL(importlib.import_module(plugin)._get_library_path()).MosaicGpuCompile
    compile_module.argtypes, compile_module.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.POINTER(ctypes.c_void_p)
    return compile_module
