"""XLA's executables on disk, found without tracing.

JAX's own cache is keyed by the lowered program, and lowering Pallas kernels is much of a start's time. This key is
made of what lowering depends on: Gemel's source, JAX and its settings, the devices, and the arguments' types.
"""

import hashlib
import logging
import os
import platform
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from .. import interop, pallas_kernels
from ..interop.contracts.values import checks_are_on
from . import backends
from .checks import first_line

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "GEMEL_CACHE_DIR"
MAX_BYTES = 2**32  # Past this, the files that were used longest ago are removed.
_SUFFIX = ".executable"


class Entry:
    """The place of one executable. Trouble with the disk is logged, and costs only the time to compile."""

    def __init__(self, settings: Any, arguments: tuple[Any, ...], results: Any) -> None:
        """`settings` has a `repr` that names all else that shapes the program. Of `results`, only the tree is used."""
        leaves, self._in_tree = jax.tree.flatten((arguments, {}))
        self._out_tree = jax.tree.structure(results)
        sharding = leaves[0].sharding
        self._devices = list(sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set)
        arrays = [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves]
        key = repr((settings, self._in_tree, arrays, _surroundings(self._devices), _software()))
        folder = _software() and _folder()
        self._path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}{_SUFFIX}" if folder else None

    def load(self) -> jax.stages.Compiled | None:
        """The executable, if it is there and whole."""
        if not (self._path and self._path.is_file()):
            return None
        try:
            stored = self._path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() != stored[:32]:
                raise ValueError("it is damaged")
            self._path.touch()
            trees, client = (self._in_tree, self._out_tree), self._devices[0].client
            return serialize_executable.deserialize_and_load(stored[32:], *trees, client, self._devices)
        except (OSError, ValueError, RuntimeError) as error:
            logger.warning("Compiling again, since %s cannot be used: %s", self._path, first_line(error))
            return None

    def save(self, compiled: jax.stages.Compiled) -> None:
        """Write it whole or not at all."""
        if not self._path:
            return
        draft = self._path.with_stem(secrets.token_hex(8))
        try:
            payload, _, _ = serialize_executable.serialize(compiled)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(self._path)
            _prune(self._path.parent)
        except (OSError, ValueError, RuntimeError) as error:
            logger.warning("Compiled code cannot be kept in %s: %s", self._path.parent, first_line(error))


def _folder() -> Path | None:
    """None if the cache is switched off, or has no folder that is the user's alone.

    Checks of values call back into this process, and a program from the disk would lack them.
    """
    if (named := os.environ.get(FOLDER_VARIABLE)) == "" or checks_are_on():
        return None
    try:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gemel")
        folder = Path(named or usual).expanduser() / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid != os.getuid() or status.st_mode & 0o022:
            raise OSError(f"others can write to {folder}, and so could run code in this process")
    except (OSError, RuntimeError) as error:
        _warn_once(f"Compiled code is not kept on disk: {first_line(error)}. Set {FOLDER_VARIABLE} to another folder")
        return None
    return folder


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _prune(folder: Path) -> None:
    with suppress(FileNotFoundError):  # Another process is pruning.
        total = 0
        for file in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
            if (total := total + file.stat().st_size) > MAX_BYTES:
                file.unlink()


def _surroundings(devices: Sequence[Any]) -> list[Any]:
    # A CPU's code uses all the instructions of the machine that compiled it.
    host = platform.node() if devices[0].platform == "cpu" else None
    hardware = [(device.id, device.device_kind, device.client.platform_version) for device in devices]
    flags = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_FLAGS", "MOSAIC_", "LIBTPU_")))
    return [host, hardware, flags, sorted(jax.config.values.items()), pallas_kernels.current_target()]


@cache
def _software() -> list[Any] | None:
    """None if the source has changed since it was imported, as by an upgrade."""
    digest = hashlib.sha256()
    for package in (__file__, interop.__file__, pallas_kernels.__file__):
        for file in sorted(Path(package).parent.rglob("*.py")):
            digest.update(file.read_bytes())
            if file.stat().st_ctime > backends.IMPORTED_AT:
                return None
    names = ((each.name, each.version) for each in distributions() if (each.name or "").startswith(("jax", "nvidia")))
    return [digest.hexdigest(), platform.python_version(), sorted(names)]
