"""A model's arrays before they are loaded: their shapes, their names in checkpoints, and each rank's share."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .sharding import Span, Split

NUMPY_DTYPES: dict[str, Any] = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
FLOAT_DTYPES = ("F64", "F32", "BF16", "F16")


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
        return resized(self.shape, self.split.axis, sum(cut.share for cut in self.split.cuts))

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


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    """A shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])
