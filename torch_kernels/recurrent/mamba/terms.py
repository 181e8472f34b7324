"""The terms of the recurrence as both kernels see them, and what they do alike before and after it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....interop.contracts.mamba import Sizes
from ...runtime import Strided, strided
from ...tiles import at
from ..gates import silu, softplus


class Terms(NamedTuple):
    """Channels have two axes, head and row. A term that a head's rows share lacks the second."""

    b: Strided
    c: Strided
    x: Strided
    dt: Strided
    gate: Strided | None
    out: Strided
    out_ungated: Strided | None
    a: Strided
    skip: Strided | None
    dt_bias: Strided | None
    has_softplus: tl.constexpr
    dt_min: float | None
    dt_max: float | None

    @staticmethod
    def of(
        sizes: Sizes,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor | None,
        c: Tensor | None,
        skip: Tensor | None,
        gate: Tensor | None,
        dt_bias: Tensor | None,
        has_softplus: bool,
        dt_min: float | None,
        dt_max: float | None,
        out: Tensor,
        out_ungated: Tensor | None,
    ) -> "Terms":
        """Views of an op's arguments."""
        heads, groups = (sizes.heads, sizes.head_size), (sizes.groups, sizes.state_size)
        if b is None:
            x, rest = x[:, : sizes.channels].unflatten(1, out.shape[1:]), x[:, sizes.channels :]
            b, c = rest.unflatten(1, (2, *groups)).unbind(1)

        def by_head(tensor: Tensor | None, axis: int) -> Tensor | None:
            return tensor if tensor is None or out.ndim == 3 else tensor.unflatten(axis, heads)

        arrays = [_by_token(b), _by_token(c), *(_by_token(by_head(t, 1)) for t in (x, dt, gate, out, out_ungated))]
        arrays += [strided(by_head(each, 0)) for each in (a, skip, dt_bias)]
        return Terms._make([*arrays, tl.constexpr(has_softplus), dt_min, dt_max])


def _by_token(tensor: Tensor | None) -> Strided | None:
    """A token's stride is the same in every batch. Compiled in, it makes later tokens' addresses cost nothing."""
    return None if tensor is None else Strided(tensor, (tl.constexpr(tensor.stride(0)), *tensor.stride()[1:]))


@triton.jit
def load_parameter(array: Strided | None, index: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """Float32 values at `index`, whose first entry is a head. One that the head shares is a scalar, and None is 0."""
    if array is None:
        values = 0.0
    elif len(array.strides) == 1:
        values = tl.load(at(array, index[:1])).to(tl.float32)
    else:
        values = tl.load(at(array, index), inside, 0.0).to(tl.float32)
    return values


@triton.jit
def step_of(terms: Terms, dt: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """In float32."""
    step = dt.to(tl.float32) + bias
    if terms.has_softplus:
        step = softplus(step)
    if terms.dt_min is not None:
        step = tl.where(step < terms.dt_min, terms.dt_min, step)
    if terms.dt_max is not None:
        step = tl.where(step > terms.dt_max, terms.dt_max, step)
    return step


@triton.jit
def load_gate(terms: Terms, index: tl.tuple, inside: tl.tensor) -> tl.tensor:
    """For `store_result`, which ignores the 0 that stands for no gate."""
    return 0.0 if terms.gate is None else tl.load(at(terms.gate, index), inside, 0.0)


@triton.jit
def store_result(terms: Terms, index: tl.tuple, inside: tl.tensor, y: tl.tensor, gate: tl.tensor) -> None:
    """Write `y` before and after its gate."""
    if terms.out_ungated is not None:
        tl.store(at(terms.out_ungated, index), y, inside)
    if terms.gate is not None:
        y *= silu(gate.to(tl.float32))
    tl.store(at(terms.out, index), y, inside)


@triton.jit
def clear_results(
    terms: Terms, first: tl.tensor, end: tl.tensor, head: tl.tensor, rows: tl.tensor, inside: tl.tensor
) -> None:
    """Give 0 to the tokens of a sequence that has no slot. `rows` and `inside` are one row of a tile."""
    for start in range(first, end, 16):
        token = start + tl.arange(0, 16)[:, None]
        zeros = tl.zeros((16, rows.shape[1]), tl.float32)
        store_result(terms, (token, head, rows), (token < end) & inside, zeros, zeros)
