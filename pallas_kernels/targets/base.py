"""What a kernel body may ask of a target. Bodies use nothing else, which is why one body serves them all."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.tokens import Span

# A Pallas ref, or a GPU target's stand-in for one. Bodies use only `.at[...]`, `.shape` and `.dtype`.
type Ref = Any
type Scalar = Array | int
type Buffer = Array | jax.ShapeDtypeStruct

# The `tile` of a launch that works on lists, and the shape of the shortest list.
LIST = (1, 128)


class Block(NamedTuple):
    """An operand and the part of it that one program sees.

    `place` maps the program's ids, then the launch's scalar refs, to a position counted in blocks. A size of None
    drops that axis. Without a `shape`, the program sees the whole array, left in main memory. As an output, an actual
    array is updated in place and keeps what is not stored; a `ShapeDtypeStruct` is allocated.
    """

    array: Buffer
    shape: tuple[int | None, ...] | None = None
    place: Callable[..., tuple[Scalar, ...]] | None = None


class Listed(NamedTuple):
    """`count` rows, named by a scalar ref's entries from `first` on. Entry `e` names row `e // divisor`.

    An entry outside `[0, limit)` names nothing. Nor does one past the ref's end, which needs `overhangs`.
    Without a ref, each entry is its own place. With `spans`, only the entries that one of them holds name a row.
    """

    table: Ref
    first: Scalar
    count: int  # type: ignore[assignment]
    limit: Scalar
    divisor: int = 1
    overhangs: bool = False
    spans: tuple[Span, ...] = ()

    @property
    def length(self) -> Scalar:
        """How many of the entries exist."""
        return jnp.minimum(self.count, self.table.shape[0] - self.first) if self.overhangs else self.count

    def entry(self, place: Scalar) -> Array:
        """One entry, counted from `first`."""
        return jnp.int32(self.first + place) if self.table is None else self.table[self.first + place]

    def row(self, entry: Array) -> tuple[Array, Array]:
        """The row that an entry names, and whether it names one."""
        if self.spans:
            given, entry = entry, jnp.full_like(entry, -1)
            for start, end, first_row in self.spans:
                entry = jnp.where((given >= start) & (given < end), given + (first_row - start), entry)
        row = entry if self.divisor == 1 else lax.div(entry, jnp.full_like(entry, self.divisor))
        return row, (entry >= 0) & (entry < self.limit)


class Program(abc.ABC):
    """One program of a launch.

    A tile is a two-dimensional value. A target may pad tiles: loads fill the padding with zeros and stores drop it.
    Where a block overhangs its array, what is loaded is unspecified. A list is an int32 tile of one row, with a length
    from `list_length`. Only a launch whose tile is `LIST` may count, sum or look up in lists.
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

        Rows from `end` on are not read, and hold zeros.
        """

    @abc.abstractmethod
    def store_rows(self, ref: Ref, first: Scalar, end: Scalar, tile: Array) -> None:
        """Write the rows that `load_rows` would read."""

    @abc.abstractmethod
    def load_listed(self, ref: Ref, rows: Listed, width: int | None = None) -> Array:
        """Read rows of a two-dimensional ref in main memory, broadcasting a single column to `width`.

        Where an entry names nothing, nothing is read and the tile holds zeros.
        """

    @abc.abstractmethod
    def store_listed(self, ref: Ref, rows: Listed, tile: Array) -> None:
        """Write the rows that `load_listed` would read."""

    @abc.abstractmethod
    def load_at(self, vector: Ref, index: Array, valid: Array) -> Array:
        """Read a list of an int32 scalar ref's elements. Where not `valid`, nothing is read and the list holds 0."""

    @abc.abstractmethod
    def store_at(self, vector: Ref, index: Array, values: Scalar, valid: Array) -> None:
        """Write the elements that `load_at` would read. Those that are `valid` must differ. Pass a constant bare."""

    def update_where(self, ref: Ref, chosen: Array, change: Callable[[Array], Array]) -> None:
        """Replace the `chosen` elements of a float ref by `change` of them in float32. The others keep their bits."""
        tile = self.load(ref)
        # Blended as integers, since a select of 16-bit floats may change a NaN's bits.
        tiles = change(tile.astype(jnp.float32)).astype(ref.dtype), tile
        new, old = (lax.bitcast_convert_type(each, f"uint{8 * ref.dtype.itemsize}") for each in tiles)
        self.store(ref, lax.bitcast_convert_type(jnp.where(chosen, new, old), ref.dtype))

    def fetch(self, ref: Ref, shape: tuple[int, int]) -> Array:
        """`load` a ref that is in main memory."""
        return self.load(ref, shape)

    def fill(self, ref: Ref, write: Callable[[Ref], None]) -> None:
        """Have `write` store every element of a ref that is in main memory."""
        write(ref)

    def reduce(self, kind: Literal["sum", "max", "min"], tile: Array) -> Array:
        """Reduce a whole tile to a scalar."""
        return getattr(jnp, kind)(tile)

    def histogram(self, keys: Array, bins: int) -> Array:
        """How often a list holds each of 0 to `bins - 1`. Other keys are not counted."""
        return self._sum_pairs(lambda key, _, bin_: key == bin_, keys, iota((1, bins), 1))

    def prefix_sum(self, values: Array) -> Array:
        """The sum of a list up to and including each entry."""
        return self._sum_pairs(lambda value, i, end: jnp.where(i <= end, value, 0), values, iota(values.shape, 1))

    def take(self, table: Array, index: Array) -> Array:
        """Look a list of indices up in another list. An index outside it gives anything."""
        return self._sum_pairs(lambda value, i, wanted: jnp.where(i == wanted, value, 0), table, index)

    def rank(self, keys: Array, bins: int) -> Array:
        """How many earlier entries of a shortest list have the same key. One outside `[0, bins)` gives anything."""
        return self._sum_pairs(lambda key, i, own: (key == own) & (i < iota(own.shape, 1)), keys, keys)

    def _sum_pairs(self, term: Callable[[Array, Array, Array], Array], summed: Array, kept: Array) -> Array:
        """For each entry of `kept`, the sum of `term(summed[i], i, entry)` over `i`."""
        shape = (summed.shape[1], kept.shape[1])
        column = jnp.broadcast_to(summed, shape[::-1]).T
        return jnp.sum(term(column, iota(shape, 0), jnp.broadcast_to(kept, shape)), 0, jnp.int32, keepdims=True)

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
    scalar_outputs: Sequence[Buffer]

    @property
    def results(self) -> list[Any]:
        """The buffers of the outputs, then of the scalar outputs."""
        return [*(block.array for block in self.outputs), *self.scalar_outputs]

    @property
    def updated(self) -> list[int]:
        """Which results are existing arrays."""
        return [i for i, result in enumerate(self.results) if not isinstance(result, jax.ShapeDtypeStruct)]

    @property
    def operands(self) -> list[Any]:
        """The arrays that are only read."""
        return [*self.scalars, *(block.array for block in self.inputs)]

    def buffers(self, fresh: Callable[..., Any]) -> list[Any]:
        """Each result's existing array, or else `fresh(shape, dtype)`."""
        return [each if i in self.updated else fresh(each.shape, each.dtype) for i, each in enumerate(self.results)]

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
    # Names the table of tuned settings. Only Mosaic GPU on a real device has one.
    card: str = dataclasses.field(default="", kw_only=True)

    # A GPU wants many small programs; the others want few, with whole rows.
    is_gpu: ClassVar[bool]

    def launch(
        self,
        body: Callable[..., None],
        *,
        grid: tuple[int, ...],
        tile: tuple[int, int] | None,
        scalars: Sequence[Array | None] = (),
        inputs: Sequence[Block | None] = (),
        outputs: Sequence[Block | None] = (),
        scalar_outputs: Sequence[Buffer | None] = (),
    ) -> list[Any]:
        """Run `body(program, *scalars, *inputs, *outputs, *scalar_outputs)` over `grid` and return the outputs.

        `scalars` and `scalar_outputs` are vectors that the body indexes one element or one list at a time. `tile` is
        the body's narrowest tile, from which a GPU decides how threads share elements; None lays tiles out for `dot`.
        An operand that is None stays None, in the body and in the result.
        """

        def dense_body(program: Program, *refs: Ref) -> None:
            program.ids = [0 if size == 1 else index for size, index in zip(grid, program.ids, strict=True)]
            body(program, *_with_gaps(refs, [*scalars, *inputs, *outputs, *scalar_outputs]))

        dense_body.__name__ = body.__name__
        launch = Launch(
            dense_body,
            grid,
            tile,
            _never_empty(scalars),
            [block for block in inputs if block],
            [block for block in outputs if block],
            _never_empty(scalar_outputs),
        )
        computed = launch.buffers(fresh=jnp.zeros) if 0 in grid else self._run(launch)
        results = _with_gaps(computed, [*outputs, *scalar_outputs])
        for i, vector in enumerate(scalar_outputs, len(outputs)):
            if vector is not None and not vector.size:
                results[i] = results[i][:0]
        return results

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


def _never_empty(vectors: Sequence[Buffer | None]) -> list[Any]:
    """The vectors that are not None. A kernel cannot take an empty one, so one element stands in."""
    return [vector if vector.size else jnp.zeros(1, vector.dtype) for vector in vectors if vector is not None]


def _with_gaps(values: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """`values`, with None wherever `like` has it."""
    remaining = iter(values)
    return [None if each is None else next(remaining) for each in like]


def list_length(entries: int) -> int:
    """The length of the shortest list that holds `entries`."""
    return max(next_power_of_2(entries), LIST[1])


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
