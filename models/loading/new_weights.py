"""Matching the tensors of an update to a model's weights, or refusing them, before anything is written."""

import difflib
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...interop.contracts.checks import Array, dtype_name
from ..architectures import describe_params
from ..config import ModelConfig
from ..files.store import UNUSED_TENSOR, Store, squeezed
from ..layers.decoder import Params
from ..weights import Parts, Weight, list_weights
from . import arrays

type Weights = Mapping[str, Array] | Iterable[tuple[str, Array]]


class Part(NamedTuple):
    """A tensor's place: it is one of the `spelling` of `weight`, and fills that from element `start` on."""

    name: str
    weight: Weight
    spelling: Parts
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spelling[self.name]


class NewWeights(Store):
    """The caller's arrays, which are read only when they are written."""

    def __init__(self, weights: Weights) -> None:
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        if isinstance(pairs, str) or not isinstance(pairs, Iterable):
            raise TypeError(f"weights must be a mapping or (name, array) pairs, got {type(weights).__name__}")
        self._arrays: dict[str, Array] = {}
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise TypeError(f"weights must give each array a name, but one entry is a {type(pair).__name__}")
            name, array = pair
            if name in self._arrays:
                raise ValueError(f"{name} is given twice")
            self._arrays[name] = array
        super().__init__(self._arrays, "the update")

    def header(self, name: str) -> tuple[Sequence[int], str]:
        return self._arrays[name].shape, arrays.FLOAT_NAMES[dtype_name(self._arrays[name])]

    def take(self, name: str, shape: Sequence[int] = (-1,), index: tuple[int | slice, ...] = ()) -> NDArray[Any]:
        return arrays.on_host(arrays.plain(self._arrays[name])).reshape(shape)[index]

    def values(self, part: Part) -> Array:
        """A tensor in the shape of its part, on whichever device it lies."""
        stored = arrays.plain(self._arrays[part.name]).reshape(part.weight.stored(part.shape).shape)
        return stored.mT if part.weight.is_transposed else stored

    def by_weight(self, places: Mapping[str, Part]) -> dict[Weight, list[Part]]:
        """Check each tensor's name, dtype and shape, and list the parts of each weight that is touched, in order."""
        touched: dict[Weight, list[Part]] = {}
        for name, array in self._arrays.items():
            if name not in places:
                if UNUSED_TENSOR.search(name):
                    continue
                close = "".join(f"; the nearest is {each}" for each in difflib.get_close_matches(name, places, 1))
                raise ValueError(f"{name} is not a weight of this model{close}")
            arrays.expect_readable(name, array)
            part = places[name]
            wanted = part.weight.stored(part.shape).shape
            if squeezed(array.shape) != squeezed(wanted):
                raise ValueError(f"{name} must have shape {list(wanted)}, got {list(array.shape)}")
            touched.setdefault(part.weight, []).append(part)
        return {weight: sorted(parts, key=lambda part: part.start) for weight, parts in touched.items()}


@functools.lru_cache(maxsize=4)  # A trainer may send one tensor at a time.
def describe_places(config: ModelConfig, *, tied: bool) -> tuple[Params, dict[str, Part]]:
    """A model's description, and the place of every name by which some of it goes."""
    described, places = describe_params(config, tied=tied), dict[str, Part]()
    for weight in list_weights(described):
        for spelling in map(weight.expand, weight.spellings):
            starts = itertools.accumulate(map(math.prod, spelling.values()), initial=0)
            for name, start in zip(spelling, starts, strict=False):
                places.setdefault(name, Part(name, weight, spelling, start))
    return described, places


def expect_no_overlap(parts: Sequence[Part]) -> None:
    """Refuse two spellings of the same values, such as a stack of experts and one of its experts."""
    for first, second in itertools.pairwise(parts):
        if first.start + math.prod(first.shape) > second.start:
            raise ValueError(f"{first.name} and {second.name} name the same weights; give only one")
