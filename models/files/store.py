"""Named tensors, checked against a model's description and joined into a rank's share of each weight."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..messages import printable
from ..weights import FLOAT_DTYPES, NUMPY_DTYPES, Parts, Stored, Weight, resized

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
# What a checkpoint may hold that no model uses: a saved RoPE buffer, and a module that drafts tokens.
UNUSED_TENSOR = re.compile(r"(^|\.)(rotary_emb|mtp)\.")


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
            if squeezed(found_shape) != squeezed(shape):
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
            shape = resized(parts[name], axis, sum(span.length for span in spans))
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


def _is_extra(name: str, layers: int) -> bool:
    """Whether a tensor is a saved RoPE buffer, part of a draft layer or a scale for fp8 attention: all unused."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    is_unused = UNUSED_TENSOR.search(name) or re.search(r"\.(q|k|v|kv|prob)_(scale|zero_point)$", name)
    return bool(is_unused or (layer and int(layer[1]) >= layers))


def squeezed(shape: Sequence[int]) -> list[int]:
    """Without the axes of size 1, which publishers add and leave out freely."""
    return [size for size in shape if size != 1]


def _some_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
