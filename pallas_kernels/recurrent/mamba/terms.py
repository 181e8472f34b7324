"""The terms of the recurrence as both kernels see them, and what they do alike before and after it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ....interop.contracts.mamba import Sizes
from ...targets.base import Listed, Program, Ref, Scalar, divide, iota
from ...targets.gpu import GpuProgram
from ..gates import silu, softplus

_CLEARED_TOKENS = 16


class Share(NamedTuple):
    """A program's part of the channels: one `block` of a head's rows. On a GPU, the last may overhang."""

    sizes: Sizes
    head: Scalar
    block: Scalar
    rows: int

    @property
    def first_channel(self) -> Scalar:
        """Counted over all heads."""
        return self.head * self.sizes.head_size + self.block * self.rows

    def of(self, ref: Ref, axis: int) -> Ref:
        """Narrow an axis of channels."""
        for index, size in ((self.head, self.sizes.head_size), (self.block, self.rows)):
            ref = ref.at[*[slice(None)] * axis, pl.ds(index * size, size)]
        return ref


class Steps(NamedTuple):
    """The options that make steps of `dt`."""

    softplus: bool
    least: float | None
    greatest: float | None


class Terms(NamedTuple):
    """A program's columns of each term, in main memory. One that a head's rows share has a single column.

    The rows are tokens, except those of the last three, which are parameters.
    """

    steps: Steps
    x: Ref
    dt: Ref
    b: Ref
    c: Ref
    gate: Ref | None
    out: Ref
    out_ungated: Ref | None
    a: Ref
    skip: Ref | None
    dt_bias: Ref | None

    @staticmethod
    def of(share: Share, steps: Steps, *refs: Ref) -> "Terms":
        """Narrow a launch's operands."""
        x, dt, b, c, gate, a, skip, dt_bias, out, out_ungated = refs
        _, heads, _, groups, state_size = share.sizes
        if b is None:
            channels, width = share.sizes.channels, groups * state_size
            x, b, c = x.at[:, :channels], x.at[:, pl.ds(channels, width)], x.at[:, pl.ds(channels + width, width)]

        def own(ref: Ref | None) -> Any:
            if ref is None:
                return None
            return ref.at[:, pl.ds(share.head, 1)] if ref.shape[1] == heads else share.of(ref, 1)

        group = pl.ds(divide(share.head, heads // groups) * state_size, state_size)
        a = own(a) if a.shape == (1, heads) else share.of(a, 0)
        by_token = own(x), own(dt), b.at[:, group], c.at[:, group], own(gate), own(out), own(out_ungated)
        return Terms(steps, *by_token, a, own(skip), own(dt_bias))

    def step_of(self, dt: Array, bias: Array | None) -> Array:
        """In float32."""
        step = dt.astype(jnp.float32) if bias is None else dt.astype(jnp.float32) + bias.astype(jnp.float32)
        step = softplus(step) if self.steps.softplus else step
        step = step if self.steps.least is None else jnp.maximum(step, self.steps.least)
        return step if self.steps.greatest is None else jnp.minimum(step, self.steps.greatest)

    def store_results(self, store: Callable[[Ref, Array], None], y: Array, gate: Array | None) -> None:
        """Write `y` before and after its gate."""
        if self.out_ungated is not None:
            store(self.out_ungated, y)
        store(self.out, y if gate is None else y * silu(gate.astype(jnp.float32)))

    def clear_results(self, p: Program, first: Array, end: Array) -> None:
        """Give 0 to the tokens of a sequence that has no slot."""
        shape = (_CLEARED_TOKENS, self.out.shape[1])
        shape = p.padded(shape) if isinstance(p, GpuProgram) else shape

        @pl.loop(0, divide(end - first + shape[0] - 1, shape[0]))
        def _(i: Array) -> None:
            tokens = Listed(None, first + i * shape[0], shape[0], end)
            # Mosaic GPU fails on a tile that it knows to be constant.
            zeros = jnp.minimum(iota(shape, 1), 0).astype(jnp.float32)
            self.store_results(lambda ref, tile: p.store_listed(ref, tokens, tile), zeros, None)
