"""What the product kernels share: their operands, and what follows the sum."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts.activation import Formula
from ...interop.plans.decoding import Quantization
from ...interop.plans.matmul import BLOCKS_TOGETHER
from ..activation import activated
from ..targets.base import Buffer, Program, Ref, Scalar, divide
from .decoding import IndexedRows


class Projection(NamedTuple):
    """`out[r] = formula((x[r // divisor] @ weights[e].T + bias[e]) * factors[r] * scale) + addend[r]`.

    `r` is a route and `e` its expert. With a gate, `weights` and `bias` have two outputs for each column of `out`.
    """

    x: Buffer
    weights: Array  # [experts, outputs, inputs]
    out: Buffer
    bias: Array | None = None
    factors: Array | None = None
    addend: Array | None = None
    formula: Formula | None = None
    divisor: int = 1
    scale: float = 1.0
    quantization: Quantization | None = None  # With it, `weights` and perhaps `x` are codes.
    batch_invariant: bool = False

    @property
    def parts(self) -> int:
        """2 with a gate, else 1."""
        return 2 if self.formula and self.formula.gate else 1

    @property
    def interleaved(self) -> bool:
        """Whether the gate's outputs alternate with the others."""
        return self.formula is not None and self.formula.gate == "interleaved"

    @property
    def inputs(self) -> int:
        """The length of each sum."""
        x_form = self.quantization and self.quantization.x_form
        return self.x.shape[1] * (x_form.element.per_byte if x_form else 1)

    @property
    def width(self) -> int:
        """The columns of `out`."""
        return self.out.shape[1]

    def in_parts(self, array: Array) -> Array:
        """View `[experts, outputs, depth]` so that the rows of both parts go by the columns of `out`."""
        if self.interleaved:
            return array.reshape(len(array), 1, self.width, -1)
        return array.reshape(len(array), self.parts, self.width, -1)

    def part(self, expert: Ref, part: int) -> Ref:
        """One part, `[columns, depth]`, of one expert of what `in_parts` gave."""
        depth = expert.shape[2] // 2
        return expert.at[0, :, pl.ds(part * depth, depth)] if self.interleaved else expert.at[part]

    def scalings(self) -> list[Array | None]:
        """The arrays that `decoding.operands` takes as refs. There are none without quantization."""
        return [*self.quantization.scaling, *(self.quantization.x_scaling or ())] if self.quantization else []

    def outputs(self, p: Program, expert: Scalar, part: int, column: Scalar, tile: int) -> IndexedRows:
        """On a GPU, the rows of weights that give one part of these columns, which lie in a tile of width `tile`."""
        column = jnp.minimum(column, self.width - 1) if self.width % tile else column
        return IndexedRows(
            p, self.inputs, 2 * column + part if self.interleaved else part * self.width + column, expert
        )

    def bias_rows(self) -> Array | None:
        """The bias as `load_bias` takes it, once an expert is chosen."""
        if self.bias is None:
            return None
        return self.bias.reshape(len(self.bias), 1 if self.interleaved else self.parts, 1, -1)

    def load_bias(self, p: Program, bias: Ref, column_tile: Scalar, shape: tuple[int, int]) -> Sequence[Array]:
        """A tile of each part's bias."""
        rows, columns = shape
        if self.interleaved:
            return p.load_pairs(bias.at[0, :, pl.ds(column_tile * 2 * columns, 2 * columns)], rows)
        return [p.load(bias.at[part, :, pl.ds(column_tile * columns, columns)], shape) for part in range(self.parts)]

    def finish(self, sums: Sequence[Array], bias: Sequence[Array] | None, factor: Array | None) -> Array:
        """From each part's sums to the result, less the addend."""
        if bias is not None:
            sums = [total + offset.astype(jnp.float32) for total, offset in zip(sums, bias, strict=True)]
        if factor is not None or self.scale != 1:
            sums = [total * (self.scale if factor is None else factor * self.scale) for total in sums]
        if self.formula is None:
            return sums[0]
        gate, up, *_ = (*(sums[::-1] if self.formula.gate == "second" else sums), None)
        assert gate is not None
        return activated(self.formula, gate, up)


class Blocks(NamedTuple):
    """Routes in blocks of `size` that each have one expert, as `align_routes` gives them.

    Without the arrays, the routes are the rows in order, and there is one expert.
    """

    size: int
    routes: Array | None = None
    experts: Array | None = None
    used: Array | None = None

    def most(self, job: Projection) -> int:
        """How many blocks there is room for."""
        return pl.cdiv(job.out.shape[0], self.size) if self.experts is None else len(self.experts)


def locate(item: Scalar, blocks: Scalar, across: int) -> tuple[Array, Array]:
    """An item of work's block, and its place among that block's `across` items."""
    first = divide(item, BLOCKS_TOGETHER * across) * BLOCKS_TOGETHER
    height, rest = jnp.minimum(blocks - first, BLOCKS_TOGETHER), item - first * across
    return first + lax.rem(rest, height), divide(rest, height)


def for_each_row(array: Array, down: int, rows: int) -> Array:
    """Repeat the rows of `[..., blocks, n]`, which each stand for `down` or for all, to `[..., rows, n]`."""
    *leading, blocks, width = array.shape
    if blocks in (1, rows):
        return jnp.broadcast_to(array, (*leading, rows, width))
    return jnp.repeat(array, down, axis=-2)[..., :rows, :]
