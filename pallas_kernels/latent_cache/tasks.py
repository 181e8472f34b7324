"""A launch that is made of tasks, each of which moves rows of its own kind: a cache's, or some heads.

Bound by memory, or for a few tokens by latency. Every array is `[tokens or pages, rows, columns]`, in main memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ..cache.codes import as_stored, held_dtype
from ..targets.base import Block, Buffer, Program, Ref, Target, next_power_of_2
from ..targets.located import Located, Locator, Piece, Shape, Slot, Span, quotient_and_rest

# The elements of a GPU program's tile: few while latency counts, and more once the card is full.
_SHORT_TILE, _LONG_TILE = 1024, 8192
_SHORT_TILES_PER_PROCESSOR = 8
# A warpgroup has this many elements in each access. A row stays within a warp, which then reduces it alone.
_UNIT, _LEAST_ROWS, _LEAST_COLUMNS = 1024, 4, 64
# More would only lengthen the code.
_MOST_ROWS = 32
_WARP = 32

type Refs = Mapping[str, Ref]


class Task(NamedTuple):
    """`body(rows, refs)` for the `heads` rows of each of `tokens`, which are about `width` columns wide.

    They are `adjacent` if a token's rows lie together in every array. If most of their tiles are narrow, a GPU lays
    its threads out for the `narrowest`.
    """

    body: Callable[[Located, Refs], None]
    tokens: int
    heads: int
    width: int
    adjacent: bool = True
    narrowest: int | None = None


def run_tasks(
    target: Target,
    name: str,
    tasks: Sequence[Task],
    *,
    scalars: Mapping[str, Array | None],
    inputs: Mapping[str, Array | None],
    outputs: Mapping[str, Buffer | None],
    batch_invariant: bool = False,
) -> dict[str, Array]:
    """Launch `tasks` as one kernel, whose bodies find their refs by name. An operand that is empty has none."""
    tasks = [task for task in tasks if task.tokens * task.heads * task.width]
    # The tile decides the order of a norm's sum, so a batch-invariant call always has that of a small one.
    elements = 0 if batch_invariant else sum(task.tokens * task.heads * task.width for task in tasks)
    tiles = [_tile(target, task, elements) for task in tasks]
    counts = [pl.cdiv(task.tokens * task.heads, rows) for task, (rows, _) in zip(tasks, tiles, strict=True)]

    def kernel(p: Program, *refs: Ref) -> None:
        named = dict(zip((*scalars, *inputs, *outputs), refs, strict=True))
        for task, tile, count, end in zip(tasks, tiles, counts, itertools.accumulate(counts), strict=True):
            part = jnp.int32(p.ids[0]) - (end - count)

            def run(task: Task = task, tile: tuple[int, int] = tile, part: Array = part) -> None:
                task.body(Located.of(p, part * tile[0], tile), named)

            pl.when(len(tasks) == 1 or (part >= 0) & (part < count))(run)

    def block(array: Buffer | None) -> Block | None:
        if array is None or array.size == 0:
            return None
        held = held_dtype(target, array.dtype)
        return Block(array.view(held) if isinstance(array, Array) else jax.ShapeDtypeStruct(array.shape, held))

    kernel.__name__ = name
    results = target.launch(
        kernel,
        grid=(sum(counts),),
        tile=(8, 256),
        scalars=[None if vector is None else vector.reshape(-1) for vector in scalars.values()],
        inputs=[*map(block, inputs.values())],
        outputs=[*map(block, outputs.values())],
    )
    return {
        name: jnp.zeros(wanted.shape, wanted.dtype) if result is None else result.view(wanted.dtype)
        for (name, wanted), result in zip(outputs.items(), results, strict=True)
        if wanted is not None
    }


@dataclasses.dataclass(frozen=True)
class Numbering:
    """Finds the rows of a task over `heads` of each of `tokens`."""

    rows: Located
    tokens: int
    heads: int = 1
    # Mosaic GPU unrolls every operation on a tile, so one that is repeated costs time to compile.
    _found: dict[Shape, Slot] = dataclasses.field(default_factory=dict)

    def own(self, shape: Shape) -> Slot:
        """Each row's token and head."""
        if shape not in self._found:
            number = self.rows.numbers(shape)
            self._found[shape] = Slot(*quotient_and_rest(number, self.heads), number < self.tokens * self.heads)
        return self._found[shape]

    def shared(self, shape: Shape) -> Slot:
        """The one row that its token's heads share."""
        return self.own(shape)._replace(row=0)

    def first_row(self, shape: Shape) -> Slot:
        """The one row of a weight."""
        return Slot(0, 0, self.own(shape).valid)

    def in_table(self, refs: Refs, columns: int) -> Locator:
        """Start looking up each token's row of angles, so that the look-up is in flight with the loads that follow."""
        token, _, valid = self.own(self.rows.shape(columns))
        position = self.rows.look_up(refs["positions"], jnp.int32(token), valid)
        return lambda _: Slot(jnp.minimum(jnp.maximum(position, 0), refs["table"].shape[0] - 1), 0, valid)

    def number(self, ref: Ref, columns: int, page: Callable[[Any], Any] = lambda _: 0) -> Array:
        """A tile of one element of a `[pages, 1, 1]`, that of the `page` of each row's token."""

        def locate(shape: Shape) -> Slot:
            token, _, valid = self.own(shape)
            return Slot(page(token), 0, valid)

        span = Span(0, columns, step=next_power_of_2(columns))
        return self.rows.load(ref, locate, span).tiles[0]


def each_tile(function: Callable[[Array], Array], pieces: Sequence[Piece]) -> list[Piece]:
    """Apply `function` to every tile."""
    return [Piece(span, [*map(function, tiles)]) for span, tiles in pieces]


def store(rows: Located, ref: Ref, locate: Locator, pieces: Sequence[Piece]) -> None:
    """Round floats into `ref`, or store codes."""
    is_floats = ref.dtype.itemsize > 1
    rows.store(ref, locate, each_tile(lambda x: x.astype(ref.dtype) if is_floats else as_stored(x, ref.dtype), pieces))


def _tile(target: Target, task: Task, elements: int) -> tuple[int, int]:
    if not target.is_gpu:
        return task.heads if task.adjacent else 1, task.width
    is_short = elements <= _SHORT_TILE * _SHORT_TILES_PER_PROCESSOR * target.processors
    rows = (_SHORT_TILE if is_short else _LONG_TILE) // next_power_of_2(max(task.width, 2 * _LEAST_COLUMNS))
    rows = min(max(rows, _LEAST_ROWS), _MOST_ROWS)
    columns = max(_UNIT // rows, _LEAST_COLUMNS)
    return rows, min(columns, next_power_of_2(max(task.narrowest or columns, _WARP)))
