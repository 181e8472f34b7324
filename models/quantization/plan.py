"""Which of a model's matrices are quantized, what they need of the checkpoint, and building them in host memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...interop.formats import parse
from ..files.store import Store
from ..layers.quantized import Formats, Quantized, SideBySide
from ..sharding import Span
from ..weights import Matrix, Stored, Weight
from . import mxfp4
from .fusing import by_rows, fuse, reordered, stack_experts
from .gptq import Gptq
from .on_load import OnLoad
from .scheme import Quantization, Scheme

# Tensors that a quantized module may have and Gemel does without: they serve activations that it leaves in floats.
_SPARE = ("weight_shape", "input_scale", "input_zero_point", "input_global_scale")


class Piece(NamedTuple):
    """One projection, or one expert's.

    Attributes:
        name: that of the float tensor, whether or not the checkpoint has it.
        stack: the leading axes of the stored tensors, if they hold all the experts.
        place: where it is along those.
        scheme: None if it stays in floats.
        is_transposed: as in `Weight`.
        span: what a rank holds of it along `axis`, if the ranks share it out.
    """

    name: str
    shape: tuple[int, int]
    stack: tuple[int, ...]
    place: tuple[int, ...]
    scheme: Scheme | OnLoad | None
    is_transposed: bool
    axis: int = 0
    span: Span | None = None

    @property
    def own_shape(self) -> tuple[int, int]:
        """That of what a rank holds."""
        if self.span is None:
            return self.shape
        return (self.shape[0], self.span.length) if self.axis else (self.span.length, self.shape[1])

    @property
    def granule(self) -> int:
        """Its inputs can be cut only at multiples of this."""
        formats = (self.scheme.formats.weight, self.scheme.formats.x) if self.scheme else ()
        return math.lcm(*(parse(name).columns or parse(name).element.per_byte for name in formats if name))

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def tensor_name(self, field: str) -> str:
        """Experts that are stacked in a bare parameter use its name in place of "weight"."""
        return self.name + field.removeprefix("weight") if field.startswith("weight") else f"{self.module}.{field}"

    def tensors(self) -> dict[str, Stored]:
        """What the checkpoint must hold, by field."""
        floats = {"weight": Stored(self.shape[::-1] if self.is_transposed else self.shape)}
        try:
            fields = self.scheme.tensors(*self.shape) if isinstance(self.scheme, Scheme) else floats
        except ValueError as error:
            raise ValueError(f"{self.module} cannot be {self.shape[0]} by {self.shape[1]}: {error}") from None
        return {field: stored._replace(shape=(*self.stack, *stored.shape)) for field, stored in fields.items()}

    def nbytes(self, itemsize: int) -> int:
        """About how much of the device it takes."""
        if self.scheme is None:
            return math.prod(self.own_shape) * itemsize
        form, shape = parse(self.scheme.formats.weight), self.own_shape
        block_bytes = (1 if form.element.scale_dtype else itemsize) + form.has_zeros
        return math.prod(form.codes_shape(*shape)) + math.prod(form.scales_shape(*shape)) * block_bytes


@dataclass(frozen=True, eq=False)
class Unit:
    """What one kernel multiplies by: a projection's matrix, or a layer's two stacks of experts."""

    pieces: dict[Matrix, list[Piece]]

    def __iter__(self) -> Iterator[Piece]:
        return (piece for pieces in self.pieces.values() for piece in pieces)

    def tensors(self) -> dict[str, Stored]:
        """What the checkpoint must hold, by name."""
        return {piece.tensor_name(field): stored for piece in self for field, stored in piece.tensors().items()}

    def spare(self) -> set[str]:
        """What it may hold besides."""
        return {piece.tensor_name(field) for piece in self if isinstance(piece.scheme, Scheme) for field in _SPARE}

    def kinds(self) -> list[Piece]:
        """The first piece with each scheme."""
        return list({piece.scheme: piece for piece in reversed(list(self))}.values())

    def share(self, rank: int) -> "Unit":
        """What a rank holds of it."""
        return Unit({m: list(_share(m, pieces, rank)) if m.split else pieces for m, pieces in self.pieces.items()})

    def build(self, read: Callable[[Piece], Any]) -> dict[Weight, Quantized | SideBySide]:
        """Join the pieces, each of which `read` gives as a `Quantized` or a float array in host memory."""
        read_pieces = [list(map(read, pieces)) for pieces in self.pieces.values()]
        if len(read_pieces) == 1:
            [matrix], [[first, *rest]] = self.pieces, read_pieces
            return {matrix: fuse([first if matrix.row_order is None else reordered(first, matrix.row_order), *rest])}
        ups, downs = read_pieces
        each = len(ups) // len(downs)
        try:
            stacks = stack_experts([ups[start : start + each] for start in range(0, len(ups), each)], downs)
        except ValueError as error:
            raise ValueError(f"{next(iter(self.pieces)).experts}: {error}") from None
        return dict(zip(self.pieces, stacks, strict=True))


def plan(weights: Sequence[Weight], quantization: Quantization | str | None, checkpoint: Store | None) -> list[Unit]:
    """The units that have something quantized in them.

    Publishers' skip lists follow no one rule, so with a `checkpoint`, whatever it stores in floats stays in floats.
    """
    if quantization is None:
        return []
    groups: dict[object, list[Matrix]] = {}
    for weight in weights:
        if isinstance(weight, Matrix):
            groups.setdefault(weight.experts or weight, []).append(weight)
    units = [_unit(matrices, quantization, checkpoint) for matrices in groups.values()]
    return [unit for unit in units if any(piece.scheme for piece in unit)]


def expect_whole_groups(units: Sequence[Unit]) -> None:
    """Refuse to share out a matrix in a way that would part the inputs that have one scale."""
    for matrix, pieces in (each for unit in units for each in unit.pieces.items()):
        if matrix.split is None or matrix.is_split_by_outputs:
            continue
        for piece in Unit({matrix: pieces}).kinds():
            if isinstance(piece.scheme, Gptq) and piece.scheme.is_reordered:
                raise ValueError(f"desc_act scatters the groups of {piece.module}, so ranks cannot share it")
            if matrix.split.axis and matrix.own_shape[-1] % piece.granule:
                share = f"{matrix.own_shape[-1]} of the {matrix.shape[-1]} inputs of {piece.module}"
                raise ValueError(f"a rank would hold {share}, which is quantized in groups of {piece.granule}")


def _unit(matrices: Sequence[Matrix], quantization: Quantization | str, checkpoint: Store | None) -> Unit:
    widths, is_sensitive = [matrix.shape[-1] for matrix in matrices], matrices[0].is_sensitive

    def scheme_of(name: str) -> Scheme | OnLoad | None:
        if isinstance(quantization, str):
            return None if is_sensitive else OnLoad.choose(quantization, widths)
        if matrices[0].is_transposed and quantization.method != mxfp4.METHOD:
            # The other families have no agreed way round for the codes of such a matrix.
            if checkpoint and not checkpoint.holds_floats(name):
                raise ValueError(f"{name} must be stored in floats or mxfp4; {quantization.method} is not supported")
            return None
        module = name.removesuffix(".weight")
        stays = checkpoint.holds_floats(name) if checkpoint else is_sensitive or quantization.skips(module)
        scheme = None if stays else quantization.scheme_of(module)
        return scheme and _fitted(scheme, math.gcd(*widths))

    def pieces(matrix: Matrix) -> list[Piece]:
        parts = checkpoint.parts(matrix) if checkpoint else matrix.expand(matrix.spellings[0])
        return [
            Piece(name, (outputs, inputs), tuple(stack), place, scheme_of(name), matrix.is_transposed)
            for name, (*stack, outputs, inputs) in parts.items()
            for place in np.ndindex(*stack)
        ]

    unit = Unit({matrix: pieces(matrix) for matrix in matrices})
    if matrices[0].experts:
        kinds = {piece.scheme and by_rows(piece.scheme.formats): piece.module for piece in unit}
        if len(kinds) > 1:
            found = " and ".join(f"{module} is {kind.weight if kind else 'float'}" for kind, module in kinds.items())
            raise ValueError(f"a layer's experts must all be quantized alike, but {found}")
    return unit


def _share(matrix: Matrix, pieces: Sequence[Piece], rank: int) -> Iterator[Piece]:
    parts = {piece.name: (*piece.stack, *piece.shape) for piece in pieces}
    shares = {name: (axis, spans) for name, axis, spans in matrix.shares(parts, rank)}
    for piece in pieces:
        axis, spans = shares.get(piece.name, (0, []))
        for span in spans:
            if axis < len(piece.stack):
                yield from [piece] * (span.start <= piece.place[axis] < span.stop)
            else:
                yield piece._replace(axis=axis - len(piece.stack), span=span)


@functools.cache
def _fitted(scheme: Scheme, width: int) -> Scheme:
    """Activations stay floats where their groups do not divide the width."""
    group = scheme.formats.x and parse(scheme.formats.x).columns
    return dataclasses.replace(scheme, formats=Formats(scheme.formats.weight)) if group and width % group else scheme
