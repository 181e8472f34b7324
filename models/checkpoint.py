"""Reading weights from safetensors files, one tensor at a time."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .checks import first_line
from .folder import Folder

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Importing ml_dtypes is also what lets safetensors hand out bfloat16 without a framework.
NUMPY_DTYPES: dict[str, Any] = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
STORED_DTYPES = ("F64", "F32", "BF16", "F16")


type Parts = dict[str, tuple[int, ...]]  # Checkpoint tensors, by name and shape.


@dataclass(frozen=True, eq=False)
class Weight:
    """One array of a model, and each way in which checkpoints store it.

    A spelling's tensors, end to end, fill the array. If their names have a `*`, they are those of one entry of the
    array's first axis, whose index it stands for.
    """

    shape: tuple[int, ...]
    spellings: Sequence[Parts]

    @staticmethod
    def joined(parts: Parts) -> "Weight":
        """An array with one spelling: the rows of `parts`."""
        shapes = list(parts.values())
        return Weight((sum(shape[0] for shape in shapes), *shapes[0][1:]), [parts])

    @property
    def size(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)

    def expand(self, spelling: Parts) -> Parts:
        """A spelling with every name written out."""
        indices = range(self.shape[0] if "*" in next(iter(spelling)) else 1)
        return {name.replace("*", str(index)): shape for index in indices for name, shape in spelling.items()}


def map_weights(function: Callable[[Weight], Any], tree: Any) -> Any:
    """Copy a tree of named tuples and lists, with `function` applied to each `Weight` in it."""
    if isinstance(tree, Weight):
        return function(tree)
    if isinstance(tree, list):
        return [map_weights(function, branch) for branch in tree]
    if isinstance(tree, tuple):
        return type(tree)(*(map_weights(function, branch) for branch in tree))
    return tree


def list_weights(tree: Any) -> list[Weight]:
    """Every `Weight` in a tree, in order."""
    weights: list[Weight] = []
    map_weights(weights.append, tree)
    return weights


class Checkpoint:
    """The tensors of a folder. Opening it maps the files and reads only their headers."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        if folder.has(INDEX_FILE):
            self._file_of = _read_index(folder)
            self._files = {name: _open(folder.file(name)) for name in sorted(set(self._file_of.values()))}
        elif folder.repository or folder.has(SINGLE_FILE):
            self._files = {SINGLE_FILE: _open(folder.file(SINGLE_FILE))}
            self._file_of = dict.fromkeys(self._files[SINGLE_FILE].keys(), SINGLE_FILE)
        else:
            raise FileNotFoundError(f"{folder.path} has neither {SINGLE_FILE} nor {INDEX_FILE}, the only forms read")

        stored = {(tensor, name) for name, file in self._files.items() for tensor in file.keys()}  # noqa: SIM118
        for tensor, name in self._file_of.items():
            if (tensor, name) not in stored:
                raise ValueError(f"{folder.path / name} lacks {tensor}, which {INDEX_FILE} says it holds")

    def differs(self, name: str, other: str) -> bool:
        """Whether both tensors are stored, and `name` is not just a copy of `other`."""
        if name not in self._file_of or other not in self._file_of:
            return False
        return not np.array_equal(self._tensor(name), self._tensor(other))

    def check(self, weights: Sequence[Weight], *, layers: int, spare: Collection[str]) -> None:
        """Refuse a tensor that is missing, misshapen or unaccounted for. Those named in `spare` may go unused."""
        shapes = {name: shape for weight in weights for name, shape in self._parts(weight).items()}
        if missing := [name for name in shapes if name not in self._file_of]:
            raise ValueError(f"the weights in {self._folder.path} lack {_some_of(missing)}")
        for name, shape in shapes.items():
            header = self._header(name)
            if tuple(header.get_shape()) != shape:
                found = f"{name} has shape {header.get_shape()}"
                raise ValueError(f"{self._path(name)}: {found}, but config.json implies {list(shape)}")
        unused = [name for name in self._file_of if not (name in shapes or name in spare or _is_extra(name, layers))]
        if unused:
            raise ValueError(f"the weights in {self._folder.path} hold {_some_of(unused)}, unexplained by config.json")

    def read(self, weight: Weight, dtype: str) -> NDArray[Any]:
        """Join a weight's parts in host memory, rounded to `dtype`."""
        names = list(self._parts(weight))
        if len(names) == 1:
            return self._tensor(names[0]).astype(NUMPY_DTYPES[dtype], copy=False).reshape(weight.shape)
        joined, start = np.empty(weight.size, NUMPY_DTYPES[dtype]), 0
        for part in map(self._tensor, names):
            joined[start : start + part.size] = part.ravel()
            start += part.size
        return joined.reshape(weight.shape)

    def _parts(self, weight: Weight) -> Parts:
        """The spelling of which most is stored, so that what it lacks can be named. Of equals, the first."""
        return max(map(weight.expand, weight.spellings), key=lambda parts: sum(map(self._file_of.__contains__, parts)))

    def _path(self, name: str) -> Path:
        return self._folder.path / self._file_of[name]

    def _header(self, name: str) -> Any:
        header = self._files[self._file_of[name]].get_slice(name)
        if header.get_dtype() not in STORED_DTYPES:
            raise ValueError(f"{self._path(name)}: {name} is {header.get_dtype()}; quantized weights are not supported")
        return header

    def _tensor(self, name: str) -> NDArray[Any]:
        self._header(name)
        return self._files[self._file_of[name]].get_tensor(name)


def _read_index(folder: Folder) -> dict[str, str]:
    file_of = folder.read_json(INDEX_FILE).get("weight_map")
    with folder.blame(INDEX_FILE):
        if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
            raise ValueError("weight_map must give each tensor's file name")
        for name in file_of.values():
            # Judged by name, as the Hub's cache is made of links. Windows paths know both separators, and drives.
            path = PureWindowsPath(name)
            if path.anchor or ".." in path.parts or path.suffix != ".safetensors":
                raise ValueError(f"{name!r} is not a .safetensors file inside the model's folder")
    return file_of


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file ({first_line(error)})") from None


def _is_extra(name: str, layers: int) -> bool:
    """Whether a tensor is a saved RoPE buffer or part of a draft layer, which generation does not use."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return bool(re.search(r"(^|\.)(rotary_emb|mtp)\.", name) or (layer and int(layer[1]) >= layers))


def _some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
