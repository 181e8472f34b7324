"""All that an architecture or a step calls, whichever framework runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from ...interop.contracts import CONTRACTS, Ops
from ...interop.contracts.activation import Formula
from ...interop.contracts.checks import Array
from .quantized import Quantized, SideBySide, quantized_linear

# On a GPU, `skinny_matmul` takes a product that has at most this many rows, or this many elements in its result.
SKINNY_ROWS = 2
SKINNY_RESULTS = 8192
# The ops whose schedule follows the batch, unless they are told otherwise.
_SCHEDULED = frozenset(name for name, op in CONTRACTS.items() if "batch_invariant" in signature(op).parameters)


@dataclass(frozen=True)
class ModelOps:
    """A backend's kernels, and the little that an architecture takes from the framework itself.

    Attributes:
        on_gpu: whether the kernels run on a GPU.
        matmul: `(x, weight, bias)` gives `x @ weight.T + bias`, where `bias` may be None.
        einsum: as NumPy's, for two operands.
        multiply: `(x, factor)` gives their product, computed in float32 and rounded to the dtype of `x`.
        where: as NumPy's.
        hstack: as NumPy's.
        take_along_rows: `(x, indices)` gives NumPy's `take_along_axis` on axis 1.
        trace_once: marks a function that is called many times with the same shapes, for a compiler's benefit.
        soft_cap: `(x, cap)` gives `cap * tanh(x / cap)`, rounded as by `multiply`.
        sigmoid_gate: `(x, gate)` gives `x * sigmoid(gate)`.
        assign: `(x, index, values)` gives `x` after `x[index] = values`. Use only what comes back.
        in_float32: gives an array's values in float32.
        row_peaks: gives the largest of each row, as `[rows, 1]`.
        tally: `(ids, ends, width)` gives float32 `[rows, width]`: how often each id is in a row of `ids`, before that
            row's entry of `ends`.
        arange: `(count, like)` gives int32 from 0 up to `count`, on the device of `like`.
        batch_invariant: a token's results must have the same bits in any batch. Each kernel that has such an option is
            given it, and no product is left to the framework.
        barrier: gives a tree of arrays back, and keeps a compiler from merging the arithmetic on its two sides. It is
            for interpreted kernels, which are inlined into their neighbours when they have only one program.
    """

    kernels: Ops
    on_gpu: bool
    matmul: Callable[[Array, Array, Array | None], Array]
    einsum: Callable[[str, Array, Array], Array]
    multiply: Callable[[Array, float], Array]
    where: Callable[[Array, Array, Array], Array]
    hstack: Callable[[list[Array]], Array]
    take_along_rows: Callable[[Array, Array], Array]
    trace_once: Callable[[Callable[..., Any]], Callable[..., Any]]
    soft_cap: Callable[[Array, float], Array]
    sigmoid_gate: Callable[[Array, Array], Array]
    assign: Callable[[Array, Any, Array], Array]
    in_float32: Callable[[Array], Array]
    row_peaks: Callable[[Array], Array]
    tally: Callable[[Array, Array, int], Array]
    arange: Callable[[int, Array], Array]
    batch_invariant: bool = False
    barrier: Callable[[Any], Any] | None = None

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """`x @ weight.T + bias`, by whichever is faster of Gemel's kernel and the framework's."""
        if isinstance(weight, Quantized):
            return quantized_linear(self, x, weight, bias)
        if isinstance(weight, SideBySide):
            product = self.hstack([self.linear(x, part) for part in weight.parts])
            return product if bias is None else product + bias[None]
        is_skinny = self.on_gpu and (len(x) <= SKINNY_ROWS or len(x) * len(weight) <= SKINNY_RESULTS)
        return (self.skinny_matmul if is_skinny or self.batch_invariant else self.matmul)(x, weight, bias)

    def gated_linear(self, x: Array, weight: Array, bias: Array | None, activation: Formula) -> Array:
        """`linear` of `gated_activation(x)`. The activation's kernel also quantizes, if the product needs that."""
        if isinstance(weight, Quantized):
            return quantized_linear(self, x, weight, bias, activation)
        return self.linear(self.gated_activation(x, **activation._asdict()), weight, bias)

    def linear_by_heads(self, x: Array, weights: Array, *, is_transposed: bool = False) -> Array:
        """Multiply each head of `x` `[tokens, heads, inputs]` by its own of `weights` `[heads, outputs, inputs]`."""
        if not self.batch_invariant:
            return self.einsum("thi,hio->tho" if is_transposed else "thi,hoi->tho", x, weights)
        tokens, heads, inputs = x.shape
        rows, offsets = x.swapaxes(0, 1).reshape(-1, inputs), self.arange(heads + 1, x) * tokens
        product = self.grouped_matmul(rows, weights.swapaxes(1, 2) if is_transposed else weights, offsets)
        return product.reshape(heads, tokens, -1).swapaxes(0, 1)

    def scaled(self, x: Array, factor: float) -> Array:
        """`x * factor`, which launches nothing if the factor is 1."""
        return x if factor == 1 else self.multiply(x, factor)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = getattr(self.kernels, name)
        if not self.batch_invariant:
            return op
        op, barrier = partial(op, batch_invariant=True) if name in _SCHEDULED else op, self.barrier
        return op if barrier is None else lambda *arrays, **options: barrier(op(*barrier(arrays), **options))
