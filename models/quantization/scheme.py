"""What each family of quantized checkpoints must say: which scheme a module has, and how a scheme's tensors read."""

import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...interop.formats import Format, parse
from ..checks import expect_int
from ..files.entries import MAX_WIDTH, Entries
from ..layers.quantized import Formats, Quantized
from ..weights import FLOAT_DTYPES, Stored
from .patterns import Patterns

type Tensors = Mapping[str, NDArray[Any]]  # A module's, by the last part of their names.
type Repack = Callable[..., NDArray[Any]]  # The op `repack`, from and to host memory.

# The products decode this many codes under one scale.
GROUP_MULTIPLE = 16
SCALAR = Stored((1, 1))


@dataclass(frozen=True)
class Scheme(ABC):
    """One way to store a quantized matrix."""

    formats: Formats

    @cached_property
    def form(self) -> Format:
        """The format of the weights."""
        return parse(self.formats.weight)

    def scales(self, outputs: int, inputs: int, dtypes: tuple[str, ...] = FLOAT_DTYPES) -> Stored:
        """The scales, for a family that stores them as the products take them."""
        return Stored(self.form.scales_shape(outputs, inputs), dtypes)

    @abstractmethod
    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        """The tensors that replace a module's `weight`."""

    @abstractmethod
    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        """The matrix that they hold, in host memory."""


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint is quantized.

    Attributes:
        method: its `quant_method`.
        scheme_of: a module's scheme, if its name gives it one.
        skips: whether a module is listed as left in floats.
    """

    method: str
    scheme_of: Callable[[str], Scheme | None]
    skips: Callable[[str], bool]


def read_skips(entries: Entries, *keys: str) -> Callable[[str], bool]:
    """Read lists of modules. An entry is `re:` and a regular expression, or whole parts of a name, with wildcards."""
    listed = [name for key in keys for name in entries.names(key)]
    patterns = Patterns([name.removeprefix("re:") for name in listed if name.startswith("re:")])
    # A model with many experts may list thousands of modules in full.
    plain = {name.strip(".") for name in listed}
    wild = [fnmatch.translate(f"*.{name}.*") for name in plain if "*" in name and not name.startswith("re:")]
    globs = Patterns(["|".join(wild)] if wild else [])

    def skips(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return (
            not plain.isdisjoint(runs)
            or globs.first_match(f".{module}.") is not None
            or patterns.first_match(module) is not None
        )

    return skips


def group_granularity(key: str, size: Any) -> str:
    """The granularity of a format with groups of `size`, where -1 is a whole row."""
    if expect_int(key, size, maximum=MAX_WIDTH) == -1:
        return "row"
    if size <= 0 or size % GROUP_MULTIPLE:
        raise ValueError(f"{key} {size} is not supported; it must be -1 or a multiple of {GROUP_MULTIPLE}")
    return str(size)


def block_granularity(key: str, sizes: Any) -> str:
    """The granularity of a format with blocks of `sizes`."""
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise ValueError(f"{key} must be a list of two integers, got {sizes!r}")
    rows, columns = (expect_int(f"each of {key}", size, 1, MAX_WIDTH) for size in sizes)
    return f"{rows}x{group_granularity(key, columns)}"


def words(codes: int, bits: int) -> int:
    """The int32 words that a run of codes fills. Published kernels need it to fill them exactly."""
    if codes * bits % 32:
        raise ValueError(f"{codes} codes of {bits} bits do not fill whole 32-bit words")
    return codes * bits // 32


def for_each_row(factor: NDArray[Any], rows: int) -> NDArray[np.float32]:
    """A matrix's one factor as `output_scales`, so that matrices with different factors can be joined."""
    return np.full(rows, factor.item(), np.float32)
