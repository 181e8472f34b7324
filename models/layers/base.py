"""What layers share: the context of a step, norms and projections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..sharding import Cut, Sharding
from ..weights import Matrix, Weight
from .batch import Batch
from .ops import ModelOps


class Context(NamedTuple):
    """What is the same for every layer of a step."""

    ops: ModelOps
    config: ModelConfig
    batch: Batch
    rope_table: Array  # None if nothing rotates
    is_padding: Array | None  # bool [tokens], in a model with experts
    expert_map: Array | None = None  # As in `fused_experts`, if this rank holds only some experts

    def summed(self, x: Array) -> Array:
        """The sum of `x` over the ranks. With one rank, it launches nothing."""
        sharding = self.config.sharding
        return x if sharding.ranks == 1 else self.ops.all_reduce(x, group=sharding.group)


def describe_norm(config: ModelConfig, module: str, size: int | None = None) -> Weight:
    """The weight of an RMS norm, by default of the hidden states. 16 bits could not hold its sum with an offset."""
    shape, offset = (size or config.hidden_size,), config.norm_offset
    return Weight(shape, [{f"{module}.weight": shape}], dtype="float32" if offset else None, offset=offset)


class Linear(NamedTuple):
    """One projection, or several of the same input side by side."""

    weight: Array  # [outputs, inputs]
    bias: Array | None

    @staticmethod
    def describe(module: str, inputs: int, has_bias: bool, **outputs: int) -> "Linear":
        weight = Matrix.joined({f"{module}.{name}.weight": (size, inputs) for name, size in outputs.items()})
        bias = Weight.joined({f"{module}.{name}.bias": (size,) for name, size in outputs.items()})
        return Linear(weight, bias if has_bias else None)

    def by_outputs(self, sharding: Sharding, *cuts: Cut) -> "Linear":
        """Of a described one: each rank computes some of the outputs."""
        return Linear(*(array and replace(array, split=sharding.split(0, *cuts)) for array in self))

    def by_inputs(self, sharding: Sharding, cut: Cut) -> "Linear":
        """Of a described one: each rank takes some of the inputs, and the ranks' results add up to the whole."""
        bias = self.bias and replace(self.bias, split=sharding.split(0, sharding.once(self.bias.size)))
        return Linear(replace(self.weight, split=sharding.split(1, cut)), bias)

    def as_sensitive(self) -> "Linear":
        """Of a described one: it stays in floats, unless it was published otherwise."""
        return self._replace(weight=replace(self.weight, is_sensitive=True))

    def ungrouped(self, groups: int, sizes: Sequence[int], order: Sequence[int] | None = None) -> "Linear":
        """Of a described one, whose first tensor gives a rank `groups` runs of parts of these `sizes`.

        Each part is gathered. They follow one another in `order`, or else as they did in a run.
        """
        parts = np.split(np.arange(groups * sum(sizes)).reshape(groups, -1), np.cumsum(sizes)[:-1], axis=1)
        rows = np.concatenate([parts[i].ravel() for i in order or range(len(parts))])
        return Linear(*(array and replace(array, row_order=rows) for array in self))
