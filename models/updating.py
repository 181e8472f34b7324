"""Overwriting a loaded model's weights."""

from collections.abc import Iterable, Mapping

from ..interop.contracts.checks import Array
from .runner import Device, Runner
from .source import Source

type Weights = Mapping[str, Array] | Iterable[tuple[str, Array]]


def update_weights(runner: Runner, source: Source, device: Device, dtype: str, weights: Weights) -> None:
    """Check `weights`, then write them into `runner.params`."""
    raise NotImplementedError
