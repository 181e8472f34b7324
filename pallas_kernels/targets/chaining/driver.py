"""The few calls of CUDA's driver that chaining needs."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

_MAX_SHARED_BYTES, _CLUSTER_SHAPE, _NON_BLOCKING, _RELAXED_CAPTURE = 8, 4, 1, 2


class Launch(NamedTuple):
    """`dims` are the grid's, the block's and the cluster's, which are zeros if there is none."""

    name: str
    dims: tuple[int, ...]
    shared_bytes: int
    parameters: tuple[bytes, ...]


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("dims", c_uint * 6),
        ("shared_bytes", c_uint),
        ("parameters", POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Its calls keep the interpreter, so that no other thread of Python draws out a capture."""
    return ctypes.PyDLL("libcuda.so.1")


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make current the context that XLA uses there. Its compiling threads have none."""
    device = _device(ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)


def captured(queue: Callable[[c_void_p], object]) -> Launch:
    """The one launch that `queue` puts on a stream. It does not run."""
    stream, graph = c_void_p(), c_void_p()
    with contextlib.ExitStack() as after:
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        after.callback(_call, "cuStreamDestroy_v2", stream)
        _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            queue(stream)
        finally:
            _call("cuStreamEndCapture", stream, byref(graph))
        after.callback(_call, "cuGraphDestroy", graph)
        _call("cuGraphGetNodes", graph, nodes := (c_void_p * 2)(), byref(count := c_size_t(2)))
        if count.value != 1:
            raise RuntimeError(f"expected Mosaic GPU to queue one kernel, got {count.value} nodes")
        return _launch_of(c_void_p(nodes[0]))


def load(cubin: bytes, name: str, shared_bytes: int, ordinals: list[int]) -> c_void_p:
    """A kernel that can be launched on any of these devices. `cubin` must stay alive."""
    _call("cuLibraryLoadData", byref(loaded := c_void_p()), cubin, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", byref(kernel := c_void_p()), loaded, name.encode())
    for ordinal in ordinals:
        _call("cuKernelSetAttribute", _MAX_SHARED_BYTES, shared_bytes, kernel, _device(ordinal))
    return kernel


def _launch_of(node: c_void_p) -> Launch:
    _call("cuGraphKernelNodeGetParams_v2", node, byref(given := _KernelNode()))
    _call("cuGraphKernelNodeGetAttribute", node, _CLUSTER_SHAPE, cluster := (c_uint * 16)())
    function, size = c_void_p(given.function), c_size_t()
    _call("cuFuncGetName", byref(name := c_char_p()), function)

    def exists(index: int) -> bool:
        return not library().cuFuncGetParamInfo(function, c_size_t(index), byref(c_size_t()), byref(size))

    indices = itertools.takewhile(exists, itertools.count())
    parameters = tuple(ctypes.string_at(given.parameters[index], size.value) for index in indices)
    clustered = cluster[:3] if max(cluster[:3]) > 1 else (0, 0, 0)
    return Launch((name.value or b"").decode(), (*given.dims, *clustered), given.shared_bytes, parameters)


def _device(ordinal: int) -> c_int:
    _call("cuDeviceGet", byref(device := c_int()), ordinal)
    return device


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        library().cuGetErrorName(status, byref(error := c_char_p()))
        raise RuntimeError(f"{name} failed with {(error.value or b'error %d' % status).decode()}")
