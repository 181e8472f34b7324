"""A checkpoint's safetensors files, read one tensor at a time."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..messages import blame, first_line
from .folder import Folder
from .store import STORED_DTYPES, Store
from .text_files import MIB, refuse_lfs_pointer

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# A trillion quantized parameters come in some 200 files, with 30 MB of headers.
MAX_SHARDS = 4096
MAX_HEADER_BYTES = 96 * MIB
MAX_NAME = 512


class Checkpoint(Store):
    """The tensors of a folder. Opening it maps the files and reads only their headers."""

    def __init__(self, folder: Folder) -> None:
        if folder.has(INDEX_FILE):
            self._file_of = _read_index(folder)
            self._files = _open_all(folder, sorted(set(self._file_of.values())))
        elif folder.repository or folder.has(SINGLE_FILE):
            self._files = _open_all(folder, [SINGLE_FILE])
            self._file_of = dict.fromkeys(self._files[SINGLE_FILE].keys(), SINGLE_FILE)
            with blame(folder.path, SINGLE_FILE):
                _expect_plain_names(self._file_of)
        else:
            raise FileNotFoundError(f"{folder.path} has neither {SINGLE_FILE} nor {INDEX_FILE}, the only forms read")

        stored = {(tensor, name) for name, file in self._files.items() for tensor in file.keys()}  # noqa: SIM118
        for tensor, name in self._file_of.items():
            if (tensor, name) not in stored:
                raise ValueError(f"{folder.path / name} lacks {tensor}, which {INDEX_FILE} says it holds")
        super().__init__(self._file_of, str(folder.path))
        self._maps: dict[str, tuple[dict[str, Any], NDArray[np.uint8]]] = {}

    def header(self, name: str) -> tuple[Sequence[int], str]:
        header = self._files[self._file_of[name]].get_slice(name)
        return header.get_shape(), header.get_dtype()

    def take(self, name: str, shape: Sequence[int] = (-1,), index: tuple[int | slice, ...] = ()) -> NDArray[Any]:
        """A view of the file, so only what is used gets read. safetensors cannot hand out fp8 without a framework."""
        if (file := self._file_of[name]) not in self._maps:
            data = np.asarray(np.memmap(self._place_of(name), np.uint8, "r"))
            end = 8 + int.from_bytes(data[:8].tobytes(), "little")
            self._maps[file] = json.loads(data[8:end].tobytes()), data[end:]
        headers, data = self._maps[file]
        if (header := headers[name])["dtype"] not in STORED_DTYPES:
            raise ValueError(f"{self._place_of(name)}: {name} is {header['dtype']}, which Gemel does not read")
        return data[slice(*header["data_offsets"])].view(STORED_DTYPES[header["dtype"]]).reshape(shape)[index]

    def _place_of(self, name: str) -> str:
        return str(Path(self.place, self._file_of[name]))


def _read_index(folder: Folder) -> dict[str, str]:
    file_of = folder.read_json(INDEX_FILE).get("weight_map")
    with blame(folder.path, INDEX_FILE):
        if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
            raise ValueError("weight_map must give each tensor's file name")
        if len(files := dict.fromkeys(file_of.values())) > MAX_SHARDS:
            raise ValueError(f"weight_map must name at most {MAX_SHARDS} files, got {len(files)}")
        _expect_plain_names([*file_of, *files])
        for name in files:
            # Before any is downloaded. Windows paths know both separators, and drives.
            path = PureWindowsPath(name)
            if path.anchor or ".." in path.parts or path.suffix != ".safetensors":
                raise ValueError(f"{name!r} is not a .safetensors file inside the model's folder")
    return file_of


def _expect_plain_names(names: Iterable[str]) -> None:
    """So that messages and progress bars can show them as they are."""
    for name in names:
        if len(name) > MAX_NAME or not name.isprintable():
            raise ValueError(f"a name must be at most {MAX_NAME} printable characters, got {name!r}")


def _open_all(folder: Folder, names: Iterable[str]) -> dict[str, Any]:
    files, total = {}, 0
    for name in names:
        with (path := folder.file(name)).open("rb") as file:
            refuse_lfs_pointer(path, start := file.read(64))
        # safetensors refuses a header that is longer than its file, without reading it.
        if (length := int.from_bytes(start[:8], "little")) < path.stat().st_size:
            total += length
        if total > MAX_HEADER_BYTES:
            raise ValueError(f"{path}: a checkpoint's headers must be at most {MAX_HEADER_BYTES // MIB} MiB in all")
        try:
            files[name] = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or not a safetensors file ({first_line(error)})") from None
    return files
