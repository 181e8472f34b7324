"""A Mosaic GPU kernel as plain data: its machine code, and how to launch it on any buffers.

Mosaic launches through host code of its own, which encodes TMA's descriptors too. That code is captured on made-up
addresses, to see which words of the parameters follow which buffer.
"""

import ctypes
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....interop import mosaic_compiler
from . import driver

_MAX_BUFFERS, _MAX_WORDS = 64, 512
# No array spans this many bytes, so a word's high bits name its buffer.
_SPACING = 2**40
# Where Mosaic's compiled kernel keeps the address and the length of its cubin, counted in pointers.
_CUBIN_FIELD = 3


class Kernel(NamedTuple):
    """`words` are the parameters end to end, each padded to 8 bytes. A word adds its buffer's address, unless -1."""

    name: str
    dims: Sequence[int]
    shared_bytes: int
    parameter_bytes: Sequence[int]
    words: Sequence[int]
    buffers: Sequence[int]
    cubin: bytes

    def to_bytes(self) -> bytes:
        """What `from_bytes` reads."""
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @staticmethod
    def from_bytes(stored: bytes) -> "Kernel":
        """A line of JSON, and then the cubin."""
        fields, _, cubin = stored.partition(b"\n")
        return Kernel._make((*json.loads(fields), cubin))


def compile_kernel(module: bytes) -> Kernel:
    """Compile a serialized module for the current context's device."""
    compiled = mosaic_compiler.compile_module(module)

    def launch_on(addresses: Sequence[int]) -> driver.Launch:
        return driver.captured(lambda stream: compiled.launch(stream, addresses))

    try:
        address, size = (ctypes.c_size_t * 2).from_address(compiled.owner + 8 * _CUBIN_FIELD)
        if not (cubin := ctypes.string_at(address, size)).startswith(b"\x7fELF"):
            raise RuntimeError("Mosaic GPU's cubin is not where it is expected")
        return relocatable(launch_on, cubin)
    finally:
        compiled.unload()


def relocatable(launch_on: Callable[[Sequence[int]], driver.Launch], cubin: bytes) -> Kernel:
    """Learn from one launch how addresses enter the parameters, and check it on a launch at other addresses."""
    first = _SPACING * np.arange(1, _MAX_BUFFERS + 1, dtype=np.uint64)
    second = first[::-1] + np.uint64(256) * np.arange(1, _MAX_BUFFERS + 1, dtype=np.uint64)
    launch, moved = launch_on(first.tolist()), launch_on(second.tolist())
    words, moved_words = _words(launch), _words(moved)
    if len(words) > _MAX_WORDS:
        raise RuntimeError(f"{launch.name} must have at most {8 * _MAX_WORDS} bytes of parameters")

    buffers = np.where(words == moved_words, -1, np.clip(words // _SPACING, 1, _MAX_BUFFERS).astype(int) - 1)
    offsets = words - np.append(first, np.uint64(0))[buffers]
    if launch[:-1] != moved[:-1] or (offsets + np.append(second, np.uint64(0))[buffers] != moved_words).any():
        raise RuntimeError(f"the launch of {launch.name} depends on its buffers by more than their addresses")
    sizes = list(map(len, launch.parameters))
    return Kernel(launch.name, list(launch.dims), launch.shared_bytes, sizes, offsets.tolist(), buffers.tolist(), cubin)


def _words(launch: driver.Launch) -> np.ndarray:
    return np.frombuffer(b"".join(each + bytes(-len(each) % 8) for each in launch.parameters), np.uint64)
