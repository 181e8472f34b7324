"""Builds `handler.c`, registers it with XLA, and gives it the kernels that it asks for."""

import collections
import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path

import jax

from ....interop import disk_cache
from . import driver
from .kernel import Kernel, compile_kernel

_DIGEST_BYTES = 32
_MAX_STORED_BYTES = 2**28
_DRIVER_CALLS = (
    "cuLaunchKernelEx",
    "cuGraphKernelNodeGetParams_v2",
    "cuGraphKernelNodeSetParams_v2",
    "cuFuncSetCacheConfig",
)


class _Loaded(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        ("digest", c_uint8 * _DIGEST_BYTES),
        ("name", c_char_p),
        ("cubin", c_char_p),
        ("cubin_bytes", c_int64),
        ("function", c_void_p),
        ("dims", c_int32 * 9),
        ("shared_bytes", c_uint32),
        ("parameters", c_int32),
        ("parameter_bytes", POINTER(c_int32)),
        ("words", POINTER(c_uint64)),
        ("buffers", POINTER(c_int32)),
    )


# XLA's graphs point into these, so they stay for the life of the process.
_LOADED: dict[bytes, _Loaded] = {}
_LOADING = collections.defaultdict[bytes, threading.Lock](threading.Lock)
_BUILDING = threading.Lock()


def register(target: str, platform: str = "CUDA") -> None:
    """Make the handler that of the custom call `target`. The platform's backend must have started."""
    with _BUILDING:
        built = library()
    jax.ffi.register_ffi_target(f"{target}_introduction", jax.ffi.pycapsule(built.handle), platform=platform)
    built.register_every_stage.restype = ctypes.c_bool
    if not built.register_every_stage(target.encode(), platform.encode()):
        raise OSError("XLA refused their handler")


@functools.cache
def library() -> ctypes.CDLL:
    """The handler, compiled against this JAX's headers. Its calls keep the interpreter, so they come one at a time."""
    compiler, source = shlex.split(os.environ.get("CC") or "cc"), Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/handler.so"
        command = [*compiler, "-O1", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", str(source), "-o", built]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
            raise OSError(f"that needs a C compiler, and {compiler[0]} failed ({reason})") from None
        loaded = ctypes.PyDLL(built)
    c_void_p.in_dll(loaded, "load_kernel").value = ctypes.cast(_CALLBACK, c_void_p).value
    return loaded


def _load_kernel(digest_at: int, module_at: int, module_bytes: int, problem_at: int, problem_bytes: int) -> None:
    digest = ctypes.string_at(digest_at, _DIGEST_BYTES)
    try:
        with _LOADING[digest]:
            if digest not in _LOADED:
                _LOADED[digest] = _as_struct(
                    digest, *_on_the_devices(digest, ctypes.string_at(module_at, module_bytes))
                )
                library().publish(ctypes.byref(_LOADED[digest]))
    except Exception as error:  # XLA raises it again, in the thread that compiles or runs the program.
        message = f"Gemel could not load a kernel: {error}".encode()[: problem_bytes - 1] + b"\0"
        ctypes.memmove(problem_at, message, len(message))


_CALLBACK = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)(_load_kernel)


def _on_the_devices(digest: bytes, module: bytes) -> tuple[Kernel, c_void_p]:
    """The kernel, from the disk or else compiled and put there, and the driver's handle of it."""
    gpus = jax.local_devices(backend="gpu")
    settings = sorted(item for item in os.environ.items() if item[0].startswith("MOSAIC_"))
    key = (digest, gpus[0].compute_capability, gpus[0].client.platform_version, settings, _source())
    entry = disk_cache.Entry("kernels", (key, disk_cache.compilers()))
    ordinals = [gpu.local_hardware_id for gpu in gpus]
    calls = (ctypes.cast(getattr(driver.library(), name), c_void_p) for name in _DRIVER_CALLS)
    (c_void_p * len(_DRIVER_CALLS)).in_dll(library(), "driver")[:] = [call.value for call in calls]
    with driver.on_device(ordinals[0]):
        if not (kernel := entry.load(Kernel.from_bytes)):
            kernel = compile_kernel(module)
            entry.save(kernel.to_bytes, _MAX_STORED_BYTES)
        return kernel, driver.load(kernel.cubin, kernel.name, kernel.shared_bytes, ordinals)


@functools.cache
def _source() -> bytes:
    """It defines what is stored."""
    return Path(__file__).with_name("kernel.py").read_bytes()


def _as_struct(digest: bytes, kernel: Kernel, function: c_void_p) -> _Loaded:
    return _Loaded(
        digest=tuple(digest),
        name=kernel.name.encode(),
        cubin=kernel.cubin,
        cubin_bytes=len(kernel.cubin),
        function=function,
        dims=tuple(kernel.dims),
        shared_bytes=kernel.shared_bytes,
        parameters=len(kernel.parameter_bytes),
        parameter_bytes=(c_int32 * len(kernel.parameter_bytes))(*kernel.parameter_bytes),
        words=(c_uint64 * len(kernel.words))(*kernel.words),
        buffers=(c_int32 * len(kernel.buffers))(*kernel.buffers),
    )
