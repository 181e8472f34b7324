"""Which arguments say where a kernel reads and writes, and the same calls with those out of range."""

import numpy as np

from gemel.interop.contracts import CONTRACTS

from . import CASES
from .data import INT32_MAX

# Every other array of 32- or 64-bit integers counts as an index, so that a new op's cannot be left out.
DATA = {"x", "packed", "weight", "codes", "zeros", "x_zeros", "weight_zeros", "weight_sums", "weights", "totals"}
DATA |= {"seeds", "steps", "rounding_key", "has_state", "mask", "enabled"}
DATA |= {"miss_rows", "miss_slots", "miss_counts", "strided_slots"}


def indices_in(arguments):
    return [
        name
        for name, value in arguments.items()
        if getattr(value, "dtype", None) in ("int32", "int64") and value.size
        if name not in DATA and not name.startswith("out")
    ]


def with_every_index(op):
    """A few of an op's cases, each with the indices that no earlier one has. The thorough ones are compiled anyway."""
    built = [(case, case.build(0)) for case in CASES if case.op == op and not case.gpu]
    sizes = {case: [np.size(value) for value in arguments.values()] for case, arguments in built}
    seen = set()
    for case, arguments in sorted(built, key=lambda pair: (not pair[0].thorough, sum(sizes[pair[0]]))):
        if all(sizes[case]) and (new := [name for name in indices_in(arguments) if name not in seen]):
            seen.update(new)
            yield case, new


INDEXED = {case: names for op in CONTRACTS for case, names in with_every_index(op)}
# Attention's schedule reads the starts too, and need not agree with the kernel about those that do not rise.
INDEXED[next(case for case in CASES if str(case).startswith("latent_attention-balanced"))] = ["query_starts"]


def far(array, rng):
    """About half of the entries, the last among them, are where sums and products wrap."""
    chosen = rng.random(array.shape) < 0.5
    chosen.flat[-1] = True
    return np.where(
        chosen, rng.choice([-(2**31), -(2**30) - 1, -1, 2**30, INT32_MAX - 8, INT32_MAX], array.shape), array
    )


def rising(array, rng):
    """In order, as starts and offsets are, but through all of int32."""
    return np.linspace(-(2**31), INT32_MAX, array.size).reshape(array.shape)


def near(array, rng):
    """In no order, and on both sides of both ends."""
    reach = int(array[array < 10**5].max(initial=0)) + 20
    return rng.integers(-reach, 2 * reach, array.shape)


def zeroed(array, rng):
    return np.zeros_like(array)


def spoiled(case, names, count):
    """That many calls for each of these indices, in which the others keep their values."""
    for name in names:
        for number in range(count):
            arguments, spoil = case.build(0), (far, rising, near, zeroed)[number % 4]
            arguments[name] = spoil(arguments[name], np.random.default_rng(number)).astype(arguments[name].dtype)
            yield arguments
