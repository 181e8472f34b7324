"""The quantizing epilogue, and what it asks of a tile.

A tile's values are a list of `ways` arrays, which hold adjacent columns: a lane has one element of each.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...interop.contracts.checks import Results
from ...interop.formats import Format, Rule
from ..targets.base import Program, Ref
from ..targets.exact import Exact
from ..targets.lanes import Reduction
from . import codes


class Operands(NamedTuple):
    """An op's arrays, or in a kernel their refs. `maxima` are those of the parts of a tensor that has one scale."""

    x: Any
    weight: Any = None
    scales: Any = None
    zeros: Any = None
    global_scale: Any = None
    max_amax: Any = None
    max_scale: Any = None
    offsets: Any = None
    scale_offsets: Any = None
    maxima: Any = None


class Outputs(NamedTuple):
    """An op's buffers, or in a kernel the refs of its results."""

    codes: Any
    scales: Any = None
    zeros: Any = None
    residual: Any = None


class Job(NamedTuple):
    """What one launch quantizes: a matrix of `rows` by `width` for each of `experts`.

    Attributes:
        results: the contract's, in the order of `Outputs`, but None for what is given.
        whole_rows: whether a program needs all of a row, whatever the scales cover.
        small_tiles: whether a GPU should spread it over more threads.
    """

    form: Format
    rule: Rule
    experts: int
    rows: int
    width: int
    results: Results
    whole_rows: bool = False
    small_tiles: bool = False
    counts: Any = None
    rows_per_count: int = 1
    unused_scale: float | None = None

    @property
    def group(self) -> int | None:
        """The columns that share a scale, if a program must find it from them."""
        if self.rule.scales == "given" or self.form.rows is None:
            return None
        return min(self.form.columns or self.width, self.width)


class Tile(abc.ABC):
    """Some rows and groups of a matrix, and the refs that they come from and go to."""

    p: Program
    exact: Exact
    job: Job
    operands: Operands
    outputs: Outputs

    @abc.abstractmethod
    def load(self, ref: Ref, start: int = 0, step: int = 1) -> list[Array]:
        """Float32 values from column `start` on, `step` for each column, and 0 outside. One row stands for all."""

    @abc.abstractmethod
    def store(self, ref: Ref, ways: Sequence[Array]) -> None:
        """Round values into a matrix, or store the bytes of its codes."""

    @abc.abstractmethod
    def reduce(self, kind: Reduction, lanes: Array) -> Array:
        """Reduce over each group. This has the shape of new scales."""

    @abc.abstractmethod
    def spread(self, groups: Array) -> Array:
        """Give each lane the value of its group."""

    @abc.abstractmethod
    def load_blocks(self, ref: Ref) -> Array:
        """Each lane's given scale or zero point."""

    @abc.abstractmethod
    def load_number(self, ref: Ref) -> Array:
        """The number that applies to the rows' expert, or to all, in the shape of new scales."""

    @abc.abstractmethod
    def load_maximum(self, ref: Ref) -> Array:
        """The largest of a row, in the shape of new scales."""

    @abc.abstractmethod
    def store_groups(self, ref: Ref, groups: Array) -> None:
        """Store new scales or zero points."""

    def prefetch(self, ref: Ref) -> None:  # noqa: B027
        """Call a later program's row into L2, where that pays."""

    def load_given(self) -> Array | None:
        """The given scales, or what bears on new ones. Read along with `x`, it costs no second trip to memory."""
        operands = self.operands
        if operands.scales is not None:
            return self.load_blocks(operands.scales)
        numbers = [ref for ref in (operands.global_scale, operands.max_amax, operands.max_scale) if ref is not None]
        return self.load_number(*numbers) if numbers else None

    def quantize(self, values: Sequence[Array], given: Array | None) -> None:
        """Store the codes and new scales of `values`."""
        exact, rule, zero = self.exact, self.job.rule, None
        if self.operands.scales is not None and given is not None:
            scale, factor = given, codes.reciprocal(exact, given)
            if self.operands.zeros is not None:
                zero = self.load_blocks(self.operands.zeros)
        else:
            scale, factor, zero = self._new_scale(values, given)
            packed = self.job.form.layout == "packed"
            self.store_groups(self.outputs.scales, codes.bits_of(scale) >> 23 if packed else scale)
            scale, factor = self.spread(scale), self.spread(factor)
            if zero is not None:
                self.store_groups(self.outputs.zeros, zero)
                zero = self.spread(zero)
        scaled = [exact.quotient(way, scale, factor) if rule.scaling == "quotient" else way * factor for way in values]
        self.store(self.outputs.codes, codes.encoded(exact, scaled, zero, rule))

    def _new_scale(self, values: Sequence[Array], given: Array | None) -> tuple[Array, Array, Array | None]:
        """The scale, the elements' factor and any zero point of each group."""
        exact, rule = self.exact, self.job.rule
        dtype = jnp.float32 if self.job.form.layout == "packed" else self.outputs.scales.dtype
        if rule.scales == "range":
            low = self.reduce("min", functools.reduce(jnp.minimum, values))
            high = self.reduce("max", functools.reduce(jnp.maximum, values))
            scale, zero = codes.range_scale(exact, low, high, rule, dtype)
            return scale, codes.reciprocal(exact, scale), zero
        if self.operands.maxima is None:
            amax = self.reduce("max", largest_magnitude(values))
        else:
            amax = self.load_maximum(self.operands.maxima)
        if rule.scales == "nvfp4":
            return *codes.nvfp4_scale(exact, amax, given), None
        if rule.scales == "mxfp4":
            return *codes.mxfp4_scale(amax), None
        if self.operands.max_amax is not None and given is not None:
            amax, given = jnp.minimum(amax, given), None
        return *codes.symmetric_scale(exact, amax, given, rule, dtype), None


type Body = Callable[[Tile], None]


def largest_magnitude(values: Sequence[Array]) -> Array:
    """That of each lane."""
    return functools.reduce(jnp.maximum, map(jnp.abs, values))


def neutral(kind: Reduction) -> float:
    """What does not change an extreme."""
    return codes.LARGEST if kind == "min" else -codes.LARGEST


def swizzled(row: Any, group: Any, groups: int) -> tuple[Array, Array]:
    """Where a scale lies in the swizzled matrix, whose rows nominally have `groups` bytes."""
    place = (group >> 2) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (group & 3)
    return (row & -128) + lax.div(place, groups), lax.rem(place, groups)
