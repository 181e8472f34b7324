"""What the product kernels share: their operands, and what follows the sum."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts.activation import Formula
from ...interop.plans.decoding import Plan, Quantization
from ...interop.plans.matmul import BLOCKS_TOGETHER
from ..activation import activated, as_constant
from ..runtime import Strided, fixed_strides, strided
from ..tiles import at
from .decoding import loadable, scaling_argument

_TOGETHER = tl.constexpr(BLOCKS_TOGETHER)


class Blocks(NamedTuple):
    """Routes in blocks that each have one expert, as `align_routes` gives them."""

    routes: Tensor
    experts: Tensor
    used: Tensor


class Projection(NamedTuple):
    """`out[r] = formula((x[r // divisor] @ weights[e].T + bias[e]) * factors[r] * scale) + addend[r]`.

    `r` is a route and `e` its expert. With a gate, `weights` and `bias` have two outputs for each column of `out`.
    """

    x: Tensor
    weights: Tensor  # [experts, outputs, inputs]
    out: Tensor
    bias: Tensor | None = None
    factors: Tensor | None = None  # [tokens, top_k]
    addend: Tensor | None = None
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
    def inputs(self) -> int:
        """The length of each sum."""
        x_form = self.quantization and self.quantization.x_form
        return self.x.shape[1] * (x_form.element.per_byte if x_form else 1)

    @property
    def width(self) -> int:
        """The columns of `out`."""
        return self.out.shape[1]

    @property
    def top_k(self) -> int:
        """The routes in a row of `factors`."""
        return 1 if self.factors is None else self.factors.shape[1]

    def in_parts(self, array: Tensor) -> Tensor:
        """View `[experts, outputs, ...]` as `[experts, parts, width, ...]`."""
        if self.formula and self.formula.gate == "interleaved":
            return array.unflatten(1, (self.width, 2)).transpose(1, 2)
        return array.unflatten(1, (self.parts, self.width))

    def arguments(self, plan: Plan | None) -> dict[str, Any]:
        """What both kernels take. A quantized product has a `plan`."""
        return {
            "x": strided(loadable(self.x)),
            "weights": fixed_strides(self.in_parts(loadable(self.weights))),
            "bias": None if self.bias is None else strided(self.in_parts(self.bias)),
            "factors": strided(self.factors),
            "addend": strided(self.addend),
            "out": strided(self.out),
            "x_scaling": self.quantization and scaling_argument(self.quantization.x_scaling),
            "scaling": self.quantization and scaling_argument(self.quantization.scaling),
            "rows": len(self.out),
            "FORMULA": self.formula and as_constant(self.formula),
            "X_HOW": plan and plan.x,
            "HOW": plan and plan.weights,
            "SCALE": self.scale,
            "DIVISOR": self.divisor,
            "PARTS": self.parts,
            "INPUTS": self.inputs,
            "WIDTH": self.width,
        }


def is_aligned(array: Tensor) -> bool:
    """Whether the copy engine can read it: dense rows that start on 16 bytes."""
    *outer, inner = array.stride()
    offsets = [array.data_ptr(), *(stride * array.itemsize for stride in outer)]
    return inner == 1 and all(offset and offset % 16 == 0 for offset in offsets)


@triton.jit
def locate(across: int) -> tl.tuple:
    """This program's block, and its place among that block's `across` programs."""
    first = tl.program_id(0) // (_TOGETHER * across) * _TOGETHER
    height, rest = tl.minimum(tl.num_programs(0) // across - first, _TOGETHER), tl.program_id(0) - first * across
    return first + rest % height, rest // height


@triton.jit
def weight_rows(column_tile: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The part and the column of each row of weights in a tile, which has one part's columns and then the other's."""
    row = tl.arange(0, PARTS * COLUMNS)
    return row // COLUMNS, column_tile * COLUMNS + row % COLUMNS


@triton.jit
def output_of(part: tl.tensor, column: tl.tensor, FORMULA: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The row of the whole weight that gives this part of this column."""
    return 2 * column + part if FORMULA is not None and FORMULA.gate == "interleaved" else part * WIDTH + column


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor | None,
    factor: tl.tensor | None,
    FORMULA: tl.constexpr,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """From sums `[routes, weight rows]` to the result `[routes, columns]`, less the addend."""
    if bias is not None:
        sums += bias.to(tl.float32)
    if factor is not None:
        sums *= factor * SCALE
    elif SCALE != 1:
        sums *= SCALE
    if PARTS == 2:
        first, second = tl.split(tl.permute(tl.reshape(sums, sums.shape[0], 2, sums.shape[1] // 2), 0, 2, 1))
        sums = activated(second, first, FORMULA) if FORMULA.gate == "second" else activated(first, second, FORMULA)
    elif FORMULA is not None:
        sums = activated(sums, None, FORMULA)
    return sums


@triton.jit
def load_routed(array: Strided | None, route: tl.tensor, present: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor | None:
    """Each route's entry of `[tokens, top_k]`, if there is such an array."""
    entries = None
    if array is not None:
        entries = tl.load(at(array, (route // TOP_K, route % TOP_K)), present, -1)
    return entries
