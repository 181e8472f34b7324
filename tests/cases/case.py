"""What the tables are made of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gemel.interop.contracts import CONTRACTS

from .data import poison


@dataclass(frozen=True)
class Case:
    """One call of an op, which every backend must answer as the reference does."""

    op: str
    name: str
    # From a seed to the arguments by name, arrays as NumPy's. The seed changes the data, never a shape or an option.
    build: Callable
    # One function of (got, want) for each result.
    compare: tuple
    # Also run in the costly modes: simulators, bridges, compilers, CUDA graphs.
    thorough: bool = False
    # Too large for an interpreter.
    gpu: bool = False

    def __str__(self):
        return f"{self.op}-{self.name}"


@dataclass(frozen=True)
class BadCall:
    """A good case, spoiled so that every backend must refuse it."""

    case: Case
    changes: dict
    error: type
    message: str

    def __str__(self):
        return f"{self.case.op}-{self.message}"


@dataclass(frozen=True)
class Huge:
    """A small case moved to the far end of huge arrays, where it must give the same results."""

    name: str
    case: Case
    # How many rows of filler go in front of each argument. They are made on the device.
    filler: dict
    # The filler's value, where it is not 0.
    fill: dict = field(default_factory=dict)
    # Added to the indices in an argument, so that they follow the rows they point at.
    shift: dict = field(default_factory=dict)
    # The axis that the filler lengthens, where it is not the first.
    axis: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.case.op}-{self.name}"


@dataclass(frozen=True)
class Sweep:
    """One op at any batch size, and the most Triton kernels that sizes from 1 to 300 may compile between them."""

    case_of_size: Callable
    kernels: int

    def __str__(self):
        return str(self.case_of_size(1))


def thorough(case):
    return replace(case, thorough=True)


def on_gpu(case):
    return replace(case, gpu=True)


def edited(name, case, edit):
    """The case with other arguments: `edit` is given them, and may overwrite or replace any."""

    def build(seed):
        arguments = case.build(seed)
        edit(arguments)
        return arguments

    return replace(case, name=f"{case.name}-{name}", build=build)


def batch_invariant(case):
    return edited("batch_invariant", case, lambda arguments: arguments.update(batch_invariant=True))


def with_out(case):
    """The case with its first result going to a poisoned buffer."""

    def add_out(arguments):
        result = CONTRACTS[case.op](**arguments)[0]
        arguments["out"] = poison(result.shape, result.dtype)

    return edited("out", case, add_out)


def label(*parts, **options):
    """A case's name, from its sizes and from those options that are set."""
    words = ["x".join(map(str, part)) if isinstance(part, tuple) else str(part) for part in parts]
    words += [name if value is True else f"{name}={value}" for name, value in options.items() if value]
    return "-".join(words)


def zeros(*shape, dtype="float32"):
    """An argument for a bad call, of which only the shape and dtype matter."""
    return np.zeros(shape, dtype)
