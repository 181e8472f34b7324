"""Choosing a framework, and importing only the one that is chosen."""

import sys
import time
from importlib.util import find_spec

from ...interop.contracts.checks import expect_choice
from ...interop.preallocation import share_gpu_memory, share_if_mixed
from .base import Device

# A source file that is newer than this may not be the one that runs.
IMPORTED_AT = time.time()
# What each backend imports, in order of preference: on a CPU, Pallas is compiled and Triton is interpreted.
BACKENDS = {"jax": ("jax",), "torch": ("torch", "triton")}
# The backend that each set of kernels is written for.
KERNELS = {"pallas": "jax", "triton": "torch"}


def is_installed(backend: str) -> bool:
    """Whether a backend's packages are there. Nothing is imported."""
    return all(find_spec(package) is not None for package in BACKENDS[backend])


def default_backend() -> str:
    """The installed backend. Of two, the first that sees an accelerator, trying one that is already imported first."""
    installed = [backend for backend in BACKENDS if is_installed(backend)]
    if not installed:
        raise ImportError("neither JAX nor PyTorch is installed; install gemel[jax] or gemel[torch]")
    if len(installed) > 1:
        for backend in sorted(installed, key=lambda backend: backend not in sys.modules):
            if not open_device(backend).is_cpu:
                return backend
    return installed[0]


def open_device(backend: str, kernels: str | None = None, ranks: int = 1) -> Device:
    """Import a backend and start its default device, or as many as `ranks`. Without `kernels`, it runs its own."""
    expect_choice("backend", backend, tuple(BACKENDS))
    _expect_installed(f"the {backend} backend", backend)
    bridged = False
    if kernels is not None:
        expect_choice("kernels", kernels, tuple(KERNELS))
        _expect_installed(f"kernels={kernels!r}", KERNELS[kernels])
        if bridged := KERNELS[kernels] != backend:
            if ranks > 1:
                raise ValueError(f"tensor_parallel_size {ranks} needs the backend's own kernels, got {kernels!r}")
            share_gpu_memory()
    if backend == "torch":
        from .torch_device import TorchDevice
        from .torch_group import GroupDevice

        return TorchDevice(bridged) if ranks == 1 else GroupDevice(ranks)

    from .jax_device import JaxDevice
    from .jax_mesh import MeshDevice

    share_if_mixed()
    return JaxDevice(bridged) if ranks == 1 else MeshDevice(ranks)


def _expect_installed(subject: str, backend: str) -> None:
    if not is_installed(backend):
        raise ImportError(f"{subject} needs {' and '.join(BACKENDS[backend])}; install gemel[{backend}]")
