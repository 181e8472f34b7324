"""Reading weights, or one rank's share of them, from safetensors files, one tensor at a time."""

import functools
import itertools
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..checks import first_line
from ..messages import blame, printable
from ..sharding import Span, Split
from .folder import Folder
from .text_files import MIB, refuse_lfs_pointer

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# A trillion quantized parameters come in some 200 files, with 30 MB of headers.
MAX_SHARDS = 4096
MAX_HEADER_BYTES = 96 * MIB
MAX_NAME = 512

NUMPY_DTYPES: dict[str, Any] = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
FLOAT_DTYPES = ("F64", "F32", "BF16", "F16")
STORED_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


type Parts = dict[str, tuple[int, ...]]  # Checkpoint tensors, by name and shape.


class Stored(NamedTuple):
    """What is expected of a tensor. Axes of size 1 may be left out or added."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    is_optional: bool = False


@dataclass(frozen=True, eq=False)
class Weight:
    """One array of a model, and each way in which checkpoints store it.

    A spelling's tensors, end to end, fill the array. If their names have a `*`, they are those of one entry of the
    array's first axis, whose index it stands for.

    Attributes:
        dtype: that on the device, if not the model's.
        offset: added to what is stored.
        is_transposed: its floats are stored with their last two axes swapped, unlike the shapes of `spellings`.
        split: how the ranks share it out, if they do not each hold all of it.
        row_order: for each of the first rows of a rank's share, the row of its first tensor's share that goes there.
        convert: makes of a rank's share the array that the model holds, or a named tuple of them. Those are floats,
            however it was stored.
    """

    shape: tuple[int, ...]
    spellings: Sequence[Parts]
    _: KW_ONLY
    dtype: str | None = None
    offset: float = 0.0
    is_transposed: bool = False
    split: Split | None = None
    row_order: NDArray[np.intp] | None = None
    convert: Callable[[NDArray[Any]], Any] | None = None

    @classmethod
    def joined(cls, parts: Parts, split: Split | None = None) -> Self:
        """An array with one spelling: the rows of `parts`."""
        shapes = list(parts.values())
        return cls((sum(shape[0] for shape in shapes), *shapes[0][1:]), [parts], split=split)

    @property
    def size(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)

    @property
    def own_shape(self) -> tuple[int, ...]:
        """That of a rank's share."""
        if self.split is None:
            return self.shape
        return _resized(self.shape, self.split.axis, sum(cut.share for cut in self.split.cuts))

    def shares(self, parts: Parts, rank: int) -> Iterator[tuple[str, int, list[Span]]]:
        """The tensors of an expanded spelling that a rank needs, each with an axis and what the rank holds along it."""
        offset = 0
        for name, shape in parts.items():
            axis, spans = 0, [Span(0, shape[0])]
            if self.split:
                start = int(np.unravel_index(offset, self.shape)[self.split.axis])
                if (own_axis := self.split.axis - len(self.shape) + len(shape)) >= 0:
                    axis, spans = own_axis, list(self.split.spans(rank, start, shape[own_axis]))
                elif not any(self.split.spans(rank, start, 1)):  # It is one expert's, and that is held elsewhere.
                    spans = []
            if spans:
                yield name, axis, spans
            offset += math.prod(shape)

    def stored(self, shape: tuple[int, ...]) -> Stored:
        """What is expected of a float tensor that holds a part of this shape."""
        return Stored((*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape)

    def expand(self, spelling: Parts) -> Parts:
        """A spelling with every name written out."""
        indices = range(self.shape[0] if "*" in next(iter(spelling)) else 1)
        return {name.replace("*", str(index)): shape for index in indices for name, shape in spelling.items()}


@dataclass(frozen=True, eq=False)
class Matrix(Weight):
    """A weight that activations are multiplied by, and that may therefore be quantized.

    Attributes:
        is_sensitive: it is quantized only if it was published so, as one that decides between tokens or experts is.
        experts: names the layer, in both of its stacks of experts.
    """

    is_sensitive: bool = False
    experts: str | None = None

    @property
    def is_split_by_outputs(self) -> bool:
        """Whether each rank holds some whole rows of it, or of each expert."""
        return self.split is not None and self.split.axis == len(self.shape) - 2


def map_weights(function: Callable[[Weight], Any], tree: Any) -> Any:
    """Copy a tree of named tuples and lists, with `function` applied to each `Weight` in it."""
    if isinstance(tree, Weight):
        return function(tree)
    if isinstance(tree, list):
        return [map_weights(function, branch) for branch in tree]
    if isinstance(tree, tuple):
        return type(tree)(*(map_weights(function, branch) for branch in tree))
    return tree


def also_spelled[T](tree: T, names: Mapping[str, str]) -> T:
    """Copy a tree, giving each weight more spellings: those in which each key of `names` is replaced by its value."""

    def renamed(name: str) -> str:
        return functools.reduce(lambda name, pair: name.replace(*pair), names.items(), name)

    def widened(weight: Weight) -> Weight:
        others = [{renamed(name): shape for name, shape in parts.items()} for parts in weight.spellings]
        return replace(weight, spellings=[*weight.spellings, *others])

    return map_weights(widened, tree)


def list_weights(tree: Any) -> list[Weight]:
    """Every `Weight` in a tree, in order."""
    weights: list[Weight] = []
    map_weights(weights.append, tree)
    return weights


class Store(ABC):
    """Named tensors from which weights are read, wherever they lie.

    Args:
        place: where they lie, for messages.
    """

    def __init__(self, names: Iterable[str], place: str) -> None:
        self._names, self.place = dict.fromkeys(names), place
        self._modules = {name.rpartition(".")[0] for name in self._names}

    @abstractmethod
    def header(self, name: str) -> tuple[Sequence[int], str]:
        """A tensor's shape, and its dtype as a key of `STORED_DTYPES`."""

    @abstractmethod
    def take(self, name: str, shape: Sequence[int] = (-1,), index: tuple[int | slice, ...] = ()) -> NDArray[Any]:
        """`tensor.reshape(shape)[index]` in host memory, perhaps read-only. Every value is read through this."""

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def holds_floats(self, name: str) -> bool:
        """Whether a tensor is stored, and in 16 bits or more."""
        return name in self and self.header(name)[1] in FLOAT_DTYPES

    def holds_codes(self, name: str) -> bool:
        """Whether a module's `weight` is stored quantized, under that name or as other tensors."""
        return self._has_module(name) and not self.holds_floats(name)

    def differs(self, name: str, other: str) -> bool:
        """Whether both tensors are stored, and `name` is not just a copy of `other`."""
        if not (self.holds_floats(name) and self.holds_floats(other)):
            return False
        return self.header(name)[0] != self.header(other)[0] or not np.array_equal(self.take(name), self.take(other))

    def check(self, tensors: Mapping[str, Stored], *, layers: int, spare: Collection[str]) -> None:
        """Refuse a tensor that is missing, misshapen or unaccounted for. Those named in `spare` may go unused."""
        if missing := [name for name, stored in tensors.items() if not (name in self or stored.is_optional)]:
            raise ValueError(f"the weights in {self.place} lack {_some_of(missing)}")
        for name in filter(self.__contains__, tensors):
            (found_shape, found_dtype), (shape, dtypes, _) = self.header(name), tensors[name]
            if found_dtype not in dtypes:
                found = f"{name} is {found_dtype}"
                raise ValueError(f"{self._place_of(name)}: {found}, but config.json implies {' or '.join(dtypes)}")
            if _squeezed(found_shape) != _squeezed(shape):
                found = printable(f"{name} has shape {list(found_shape)}")
                raise ValueError(f"{self._place_of(name)}: {found}, but config.json implies {list(shape)}")
        if unused := [name for name in self if not (name in tensors or name in spare or _is_extra(name, layers))]:
            raise ValueError(f"the weights in {self.place} hold {_some_of(unused)}, unexplained by config.json")

    def read(self, weight: Weight, dtype: str, rank: int = 0) -> NDArray[Any]:
        """Join a rank's share of a weight's parts in host memory, rounded to its own dtype or else to `dtype`."""
        parts, rounded = self.parts(weight), NUMPY_DTYPES[weight.dtype or dtype]
        joined = np.zeros(weight.own_shape, rounded)
        rest = joined.reshape(-1)
        for name, axis, spans in weight.shares(parts, rank):
            shape = _resized(parts[name], axis, sum(span.length for span in spans))
            share, rest = rest[: math.prod(shape)].reshape(shape), rest[math.prod(shape) :]
            for span, end in zip(spans, itertools.accumulate(span.length for span in spans), strict=True):
                index = [slice(span.start, span.stop) if i == axis else slice(None) for i in range(len(shape))]
                if weight.is_transposed:
                    index[-2:] = index[-1], index[-2]
                part = self.take(name, weight.stored(parts[name]).shape, tuple(index))
                place = (*axis * [slice(None)], slice(end - span.length, end - span.padding))
                share[place] = part.mT if weight.is_transposed else part
        joined, order = joined + rounded(weight.offset) if weight.offset else joined, weight.row_order
        return joined if order is None else np.concatenate([joined[order], joined[len(order) :]])

    def parts(self, weight: Weight) -> Parts:
        """The spelling of which most is stored, so that what it lacks can be named. Of equals, the first."""
        return max(map(weight.expand, weight.spellings), key=lambda parts: sum(map(self._has_module, parts)))

    def _has_module(self, name: str) -> bool:
        return name in self or (name.endswith(".weight") and name.removesuffix(".weight") in self._modules)

    def _place_of(self, name: str) -> str:
        return self.place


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


def _is_extra(name: str, layers: int) -> bool:
    """Whether a tensor is a saved RoPE buffer, part of a draft layer or a scale for fp8 attention: all unused."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    is_unused = re.search(r"(^|\.)(rotary_emb|mtp)\.|\.(q|k|v|kv|prob)_(scale|zero_point)$", name)
    return bool(is_unused or (layer and int(layer[1]) >= layers))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
