"""XLA's executables on disk, found without tracing.

JAX's own cache is keyed by the lowered program, and lowering Pallas kernels is much of a start's time. This key is
made of what lowering depends on: Gemel's source, JAX and its settings, the devices, and the arguments' types.
"""

import hashlib
import os
import platform
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from ... import interop, pallas_kernels
from ...interop import disk_cache, tuning
from ...interop.contracts.values import checks_are_on
from ...pallas_kernels.targets import chaining
from . import backends

MAX_BYTES = 2**32


class Entry:
    """The place of one executable."""

    def __init__(self, settings: Any, arguments: tuple[Any, ...], results: Any) -> None:
        """`settings` has a `repr` that names all else that shapes the program. Of `results`, only the tree is used."""
        leaves, self._in_tree = jax.tree.flatten((arguments, {}))
        self._out_tree = jax.tree.structure(results)
        sharding = leaves[0].sharding
        self._devices = list(sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set)
        arrays = [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves]
        key = (settings, self._in_tree, arrays, _surroundings(self._devices), _software())
        # Checks of values call back into this process, and a program from the disk would lack them.
        self._file = disk_cache.Entry("xla", key) if _software() and not checks_are_on() else None

    def load(self) -> jax.stages.Compiled | None:
        """The executable, if it is there and whole."""
        where = (self._in_tree, self._out_tree, self._devices[0].client, self._devices)
        if not self._file:
            return None
        return self._file.load(lambda stored: serialize_executable.deserialize_and_load(stored, *where))

    def save(self, compiled: jax.stages.Compiled) -> None:
        """Write it whole or not at all."""
        if self._file:
            self._file.save(lambda: serialize_executable.serialize(compiled)[0], MAX_BYTES)


def _surroundings(devices: Sequence[Any]) -> list[Any]:
    # A CPU's code uses all the instructions of the machine that compiled it.
    host = platform.node() if devices[0].platform == "cpu" else None
    hardware = [(device.id, device.device_kind, device.client.platform_version) for device in devices]
    flags = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_FLAGS", "MOSAIC_", "LIBTPU_")))
    target = pallas_kernels.current_target()
    launches = target == "mosaic_gpu" and (chaining.start(), tuning.table_of(devices[0].device_kind))
    return [host, hardware, flags, sorted(jax.config.values.items()), target, launches]


@cache
def _software() -> list[Any] | None:
    """None if the source has changed since it was imported, as by an upgrade."""
    digest = hashlib.sha256()
    for folder in (Path(__file__).parents[1], Path(interop.__file__).parent, Path(pallas_kernels.__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            digest.update(file.read_bytes())
            if file.stat().st_ctime > backends.IMPORTED_AT:
                return None
    return [digest.hexdigest(), platform.python_version(), disk_cache.compilers()]
