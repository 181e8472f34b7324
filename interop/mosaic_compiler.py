"""Mosaic GPU's compiler, called without XLA."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

# The targets of the custom calls that launch a kernel: JAX's own, and that of `pallas_kernels.targets.chaining`.
PLAIN_CALL, CHAINED_CALL = "mosaic_gpu_v2", "gemel_chained_launch"

# Takes the loaded kernel, a stream and the buffers' addresses. It only queues, so it keeps the interpreter.
_HostFunction = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class Compiled:
    """A kernel that is loaded in one context. `owner` is the address of Mosaic's own record of it."""

    def __init__(self, handles: Any) -> None:
        self._handles, self._kernel, self._host_function = handles, handles[0], _HostFunction(handles[1])
        self.owner: int = handles[2]

    def launch(self, stream: int | ctypes.c_void_p, addresses: Sequence[int]) -> None:
        """Queue it on its operands and then its results. Its context must be current."""
        self._host_function(self._kernel, stream, (ctypes.c_void_p * len(addresses))(*addresses))

    def unload(self) -> None:
        """Free its host code."""
        _plugin().MosaicGpuUnload(self._handles)


def compile_module(module: bytes) -> Compiled:
    """Compile a serialized module for the current context's device."""
    if not (handles := _plugin().MosaicGpuCompile(module, len(module))):
        raise RuntimeError("Mosaic GPU could not compile a kernel, and has logged why")
    return Compiled(handles)


@functools.cache
def _plugin() -> ctypes.CDLL:
    """`plgpu.as_torch_kernel` uses the same entry points, but only ever with the default stream."""
    name = next(filter(importlib.util.find_spec, ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")))
    plugin = ctypes.CDLL(importlib.import_module(name)._get_library_path())
    plugin.MosaicGpuCompile.argtypes = ctypes.c_char_p, ctypes.c_int
    plugin.MosaicGpuCompile.restype, plugin.MosaicGpuUnload.restype = ctypes.POINTER(ctypes.c_void_p), None
    return plugin
