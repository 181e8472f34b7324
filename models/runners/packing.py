"""A program's inputs as one int32 buffer, so that they reach the device in one transfer."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts.checks import Array

type Packed = NDArray[np.int32]

FIELD_ALIGNMENT = 16  # In elements. Kernels are specialized on whether a pointer is aligned.


class Field(NamedTuple):
    """An array's shape, and what its padding holds. It is float32 if that is a float, and else int32."""

    shape: tuple[int, ...]
    fill: int | float = 0


class Layout:
    """Where each field lies in the buffer."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._places, self.size = [], 0
        for name, field in fields.items():
            size = math.prod(field.shape)
            self._places.append((name, slice(self.size, self.size + size), field))
            self.size += size + -size % FIELD_ALIGNMENT
        self._padding = np.zeros(self.size, np.int32)
        for name, array in self.cut(self._padding, self._padding.view(np.float32)).items():
            array[...] = fields[name].fill

    def cut(self, ints: Array, floats: Array) -> dict[str, Array]:
        """The fields of a buffer, in any framework. `floats` is the same buffer with its bits read as float32."""
        return {
            name: (floats if isinstance(fill, float) else ints)[span].reshape(shape)
            for name, span, (shape, fill) in self._places
        }

    def padding(self) -> Packed:
        """A new buffer that is all padding. A program leaves the cache and the drawn tokens as they were on it."""
        return self._padding.copy()
