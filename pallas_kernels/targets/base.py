"""What a kernel body may ask of a target. Bodies use nothing else, which is why one body serves them all."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.cache import CacheShape, Layout, in_layout

# A Pallas ref, or a GPU target's stand-in for one. Bodies use only `.at[...]`, `.shape` and `.dtype`.
type Ref = Any
type Scalar = Array | int
type Buffer = Array | jax.ShapeDtypeStruct


class Block(NamedTuple):
    """An operand and the part of it that one program sees.

    `place` maps the program's ids, then the launch's scalar refs, to a position counted in blocks. A size of None
    drops that axis. Without a `shape`, the program sees the whole array, left in main memory. As an output, an actual
    array is updated in place and keeps what is not stored; a `ShapeDtypeStruct` is allocated.
    """

    array: Buffer
    shape: tuple[int | None, ...] | None = None
    place: Callable[..., tuple[Scalar, ...]] | None = None


class Pages(NamedTuple):
    """One KV head of one sequence, scattered over a paged cache. Its pages are `table[first_entry:]`."""

    k_cache: Ref
    v_cache: Ref
    layout: Layout
    table: Ref
    first_entry: Scalar
    head: Scalar
    length: Scalar

    @property
    def shape(self) -> CacheShape:
        """The cache's sizes."""
        return CacheShape.of(self.k_cache, self.layout)

    def entry(self, key: Scalar) -> Array:
        """Where the table names the page of `key`."""
        return self.first_entry + divide(key, self.shape.page_size)

    def rows(self, page: Array, row: Any) -> tuple[Any, ...]:
        """The cache index of `row` in `page`. A bad page id reads some other page, never other memory."""
        return in_layout(self.layout, jnp.clip(page, 0, self.shape.pages - 1), row, self.head)

    def run(self, key: Scalar, size: int) -> tuple[Array, Array]:
        """The page and row where `size` aligned keys from `key` lie. Past the end, the last run stands in."""
        key = jnp.minimum(key, divide(self.length - 1, size) * size)
        return self.table[self.entry(key)], lax.rem(divide(key, size), self.shape.page_size // size) * size


class Listed(NamedTuple):
    """`count` rows, named by a scalar ref's entries from `first` on. Entry `e` names row `e // divisor`.

    An entry outside `[0, limit)` names nothing.
    """

    table: Ref
    first: Scalar
    count: int
    limit: int
    divisor: int = 1

    def row(self, entry: Array) -> tuple[Array, Array]:
        """The row that an entry names, and whether it names one."""
        row = entry if self.divisor == 1 else lax.div(entry, jnp.full_like(entry, self.divisor))
        return row, (entry >= 0) & (entry < self.limit)


class Program(abc.ABC):
    """One program of a launch.

    A tile is a two-dimensional value. A target may pad tiles: loads fill the padding with zeros and stores drop it.
    Where a block overhangs its array, what is loaded is unspecified.
    """

    ids: Sequence[Scalar]

    @abc.abstractmethod
    def load(self, ref: Ref, shape: tuple[int, int] | None = None) -> Array:
        """Read a two-dimensional ref, broadcasting its axes of size 1 to `shape`."""

    @abc.abstractmethod
    def store(self, ref: Ref, tile: Array) -> None:
        """Round the top left of `tile` into a two-dimensional ref."""

    @abc.abstractmethod
    def load_pairs(self, ref: Ref, rows: int) -> tuple[Array, Array]:
        """Read the even and the odd columns, broadcasting to `rows`."""

    @abc.abstractmethod
    def store_pairs(self, ref: Ref, even: Array, odd: Array) -> None:
        """Write the even and the odd columns."""

    @abc.abstractmethod
    def load_rows(self, ref: Ref, first: Scalar, end: Scalar, rows: int) -> Array:
        """Read `rows` rows from `first`, of a ref in main memory whose two leading axes count as one.

        Rows from `end` on are not read, and hold anything.
        """

    @abc.abstractmethod
    def store_rows(self, ref: Ref, first: Scalar, end: Scalar, tile: Array) -> None:
        """Write the rows that `load_rows` would read."""

    @abc.abstractmethod
    def load_listed(self, ref: Ref, rows: Listed, width: int | None = None) -> Array:
        """Read rows of a two-dimensional ref in main memory, broadcasting a single column to `width`.

        Where an entry names nothing, nothing is read and the tile holds anything.
        """

    @abc.abstractmethod
    def store_listed(self, ref: Ref, rows: Listed, tile: Array) -> None:
        """Write the rows that `load_listed` would read."""

    @abc.abstractmethod
    def fold_pages[C](
        self, pages: Pages, begin: Array, end: Array, keys: int, step: Callable[[Array, Array, Array, C], C], carry: C
    ) -> C:
        """Run `step(block, key_tile, value_tile, carry)` over blocks of `keys` keys. Values past the end are 0."""

    def fill(self, ref: Ref, write: Callable[[Ref], None]) -> None:
        """Have `write` store every element of a ref that is in main memory."""
        write(ref)

    def reduce(self, kind: Literal["sum", "max", "min"], tile: Array) -> Array:
        """Reduce a whole tile to a scalar."""
        return getattr(jnp, kind)(tile)

    def dot(self, a: Array, b: Array, *, transpose_b: bool = False) -> Array:
        """The float32 product of two tiles of one dtype, with all of that dtype's precision."""
        precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
        contracted = (((1,), (int(transpose_b),)), ((), ()))
        return lax.dot_general(a, b, contracted, precision, preferred_element_type=jnp.float32)


class Launch(NamedTuple):
    """The arguments of `Target.launch`, without the operands that are None."""

    body: Callable[..., None]
    grid: tuple[int, ...]
    tile: tuple[int, int] | None
    scalars: Sequence[Array]
    inputs: Sequence[Block]
    outputs: Sequence[Block]
    scalar_outputs: Sequence[jax.ShapeDtypeStruct]

    @property
    def updated(self) -> list[int]:
        """Which outputs are existing arrays."""
        return [i for i, block in enumerate(self.outputs) if not isinstance(block.array, jax.ShapeDtypeStruct)]

    @property
    def operands(self) -> list[Any]:
        """The arrays that are only read."""
        return [*self.scalars, *(block.array for block in self.inputs)]

    def buffers(self, fresh: Callable[..., Any]) -> list[Any]:
        """Each result's existing array, or else `fresh(shape, dtype)`."""
        results = [*(block.array for block in self.outputs), *self.scalar_outputs]
        return [result if i in self.updated else fresh(result.shape, result.dtype) for i, result in enumerate(results)]

    def pallas_call(self, kernel: Callable[[list[Ref], list[Ref], list[Ref]], None], **options: Any) -> Sequence[Any]:
        """Run `kernel(operand refs, refs to the old contents of the updated outputs, result refs)`."""
        first, updated = len(self.operands), self.updated
        buffers = self.buffers(fresh=jax.ShapeDtypeStruct)
        return pl.pallas_call(
            lambda *refs: kernel([*refs[:first]], [*refs[first:][: len(updated)]], [*refs[first + len(updated) :]]),
            out_shape=[jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in buffers],
            input_output_aliases={first + place: i for place, i in enumerate(updated)},
            name=self.body.__name__,
            **options,
        )(*self.operands, *(buffers[i] for i in updated))


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    """A way to run Pallas kernels. `processors` is how many programs the device runs side by side."""

    processors: int

    # A GPU wants many small programs; the others want few, with whole rows.
    is_gpu: ClassVar[bool]

    def launch(
        self,
        body: Callable[..., None],
        *,
        grid: tuple[int, ...],
        tile: tuple[int, int] | None,
        scalars: Sequence[Array] = (),
        inputs: Sequence[Block | None] = (),
        outputs: Sequence[Block | None] = (),
        scalar_outputs: Sequence[jax.ShapeDtypeStruct] = (),
    ) -> list[Any]:
        """Run `body(program, *scalars, *inputs, *outputs, *scalar_outputs)` over `grid` and return the outputs.

        `scalars` and `scalar_outputs` are vectors that the body indexes one element at a time. `tile` is the body's
        narrowest tile, from which a GPU decides how threads share elements; None lays tiles out for `dot`. An operand
        that is None stays None, in the body and in the result.
        """
        operands = [*inputs, *outputs]

        def dense_body(program: Program, *refs: Ref) -> None:
            program.ids = [0 if size == 1 else index for size, index in zip(grid, program.ids, strict=True)]
            blocks = iter(refs[len(scalars) :])
            body(program, *refs[: len(scalars)], *(block and next(blocks) for block in operands), *blocks)

        dense_body.__name__ = body.__name__
        launch = Launch(
            dense_body,
            grid,
            tile,
            [vector if vector.size else jnp.zeros(1, vector.dtype) for vector in scalars],
            [block for block in inputs if block],
            [block for block in outputs if block],
            scalar_outputs,
        )
        results = iter(launch.buffers(fresh=jnp.zeros) if 0 in grid else self._run(launch))
        return [*(block and next(results) for block in outputs), *results]

    @abc.abstractmethod
    def _run(self, launch: Launch) -> Sequence[Any]: ...

    def admit(self, argument: Array) -> Array:
        """Make one of an op's arguments fit to be an operand."""
        return argument

    def rows_per_program(self, rows: int, width: int) -> int:
        """How many rows of `width` elements one program of a memory-bound kernel should take."""
        if self.is_gpu:
            return max(1024 // next_power_of_2(width), 1)
        # A multiple of a TPU's 16 sublanes that leaves room in its vector memory for several buffers.
        return min(rows, 16 * max(8192 // width, 1)) or 1


def next_power_of_2(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def divide(count: Scalar, size: Scalar) -> Array:
    """Divide counts. `//` would spend instructions on negative ones."""
    return lax.div(jnp.int32(count), jnp.int32(size))


def iota(shape: Sequence[int], axis: int) -> Array:
    """Each element's index along `axis`."""
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def spread(vector: Array, like: Array, axis: int = 1) -> Array:
    """Broadcast the result of reducing over `axis` back to the shape of `like`."""
    return lax.broadcast_in_dim(vector, like.shape, (1 - axis,))


def output_buffer(out: Array | None, shape: tuple[int, ...], dtype: Any) -> Buffer:
    """The caller's `out` seen as `shape`, or a request for a new array."""
    return jax.ShapeDtypeStruct(shape, dtype) if out is None else out.reshape(shape)
