"""The table of cosines and sines that the rotary ops read, for each way of stretching a context."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]


def rope_table(
    rotary_size: int,
    max_positions: int,
    *,
    base: float | None = None,
    scaling: Mapping[str, Any] | None = None,
    rows: int | None = None,
) -> Floats:
    """Build the `table` argument of `apply_rope`, `qk_norm_rope` and `rope_and_cache`.

    Args:
        rotary_size: how many elements of a head are rotated. The kind "proportional" takes the whole head size.
        max_positions: the model's `max_position_embeddings`.
        base: the model's `rope_theta`. None is the one in `scaling`, or else 10000.
        scaling: the model's `rope_scaling` or `rope_parameters`. Its `rope_type` (or `type`) is "default", "linear",
            "dynamic", "llama3", "yarn", "longrope" or "proportional". A list of linear factors stacks their tables.
        rows: how many positions to tabulate. None means all that the scaling covers. A table never changes with a
            sequence's length, so "longrope" takes its long factors if `rows` exceeds the original context.

    Returns:
        float32 `[rows, rotary_size]`: each position's cosines, then its sines.
    """
    for name, size in (("rotary_size", rotary_size), ("max_positions", max_positions), ("rows", rows)):
        if size is not None and not (isinstance(size, numbers.Integral) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    if rotary_size % 2:
        raise ValueError(f"rotary_size must be even, got {rotary_size}")
    options = scaling or {}
    base = cast(float, options.get("rope_theta", 10000.0)) if base is None else base
    if not (isinstance(base, numbers.Real) and 1 < base < math.inf):
        raise ValueError(f"the RoPE base must be a number above 1, got {base!r}")

    kind = rope_kind(options)
    if kind == "linear" and isinstance(factors := options.get("factor"), list | tuple):
        parts = ({**options, "factor": factor} for factor in factors)
        return np.concatenate([rope_table(rotary_size, max_positions, base=base, scaling=p, rows=rows) for p in parts])

    rows = rows or rope_context(max_positions, options)
    frequencies, magnitude = _KINDS[kind](_Rope(_Scaling(options, max_positions), rotary_size, base, rows))
    # Models were trained on float32 angles, whose rounding shows at long contexts.
    angles = np.outer(np.arange(rows, dtype=np.float32), frequencies.astype(np.float32))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(magnitude)


def rope_kind(scaling: Mapping[str, Any]) -> str:
    """The kind that a config's RoPE entry names, in either spelling. An unknown one is refused."""
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"the RoPE kind must be one of {', '.join(_KINDS)}, got {kind!r}")
    return kind


def rope_context(max_positions: int, scaling: Mapping[str, Any]) -> int:
    """How many positions a model covers once its scaling is applied."""
    options = _Scaling(scaling, max_positions)
    match rope_kind(scaling):
        case "linear":
            return int(max_positions * options.number("factor"))
        case "yarn":
            return int(options.original_positions * options.stretch)
        case _:
            return max_positions


@dataclass(frozen=True)
class _Scaling:
    """A config's RoPE entry, read with checks."""

    options: Mapping[str, Any]
    max_positions: int

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.options.get(name) is None else self.options[name]
        if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise ValueError(f"RoPE of kind {rope_kind(self.options)} needs a positive {name}, got {value!r}")
        return float(value)

    @property
    def original_positions(self) -> float:
        return self.number("original_max_position_embeddings", self.max_positions)

    @property
    def stretch(self) -> float:
        return self.number("factor", self.max_positions / self.original_positions)


@dataclass(frozen=True)
class _Rope:
    scaling: _Scaling
    size: int
    base: float
    rows: int

    def frequencies(self, base_multiplier: float = 1.0) -> Floats:
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        return np.reciprocal(np.power(self.base * base_multiplier, exponents, dtype=np.float32))

    def blend(self, slowed_share: NDArray[Any], factor: float) -> Floats:
        """Move each frequency that share of the way to being `factor` times slower."""
        share = np.clip(slowed_share, 0, 1)
        return (self.frequencies() * (1 - share + share / factor)).astype(np.float32)


def _default(rope: _Rope) -> tuple[Floats, float]:
    return rope.frequencies(), 1.0


def _linear(rope: _Rope) -> tuple[Floats, float]:
    return rope.frequencies() / np.float32(rope.scaling.number("factor")), 1.0


def _dynamic(rope: _Rope) -> tuple[Floats, float]:
    scaling = rope.scaling
    if scaling.options.get("alpha") is not None:
        growth = scaling.number("alpha")
    else:
        overshoot = scaling.max_positions / scaling.number("max_trained_positions", scaling.max_positions)
        growth = 1 + scaling.number("factor") * max(overshoot - 1, 0)
    # A table of one pair has the frequency 1 whatever its base.
    return rope.frequencies(growth ** (rope.size / max(rope.size - 2, 1))), 1.0


def _llama3(rope: _Rope) -> tuple[Floats, float]:
    scaling = rope.scaling
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    turns = scaling.original_positions * rope.frequencies() / (2 * math.pi)
    slowed_share = turns <= high if low == high else (high - turns) / (high - low)
    return rope.blend(slowed_share.astype(np.float32), scaling.number("factor")), 1.0


def _yarn(rope: _Rope) -> tuple[Floats, float]:
    scaling, factor = rope.scaling, rope.scaling.stretch

    def pair_that_turns(times: float) -> float:
        return rope.size * math.log(scaling.original_positions / (2 * math.pi * times)) / (2 * math.log(rope.base))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(scaling.number("beta_fast", 32)), pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.size - 1)
    ramp = (np.arange(rope.size // 2) - first) / (last - first or 0.001)

    magnitude = gain(1)
    if scaling.options.get("mscale") and scaling.options.get("mscale_all_dim"):
        magnitude = gain(scaling.number("mscale")) / gain(scaling.number("mscale_all_dim"))
    return rope.blend(ramp, factor), scaling.number("attention_factor", magnitude)


def _longrope(rope: _Rope) -> tuple[Floats, float]:
    scaling = rope.scaling
    name = "long_factor" if rope.rows > scaling.original_positions else "short_factor"
    factors = scaling.options.get(name)
    if not (
        isinstance(factors, list | tuple)
        and len(factors) == rope.size // 2
        and all(isinstance(factor, int | float) and factor > 0 for factor in factors)
    ):
        raise ValueError(f"RoPE of kind longrope needs a {name} of {rope.size // 2} positive numbers, got {factors!r}")
    magnitude = math.sqrt(1 + math.log(max(scaling.stretch, 1)) / math.log(max(scaling.original_positions, 2)))
    return np.divide(rope.frequencies(), factors, dtype=np.float32), scaling.number("attention_factor", magnitude)


def _proportional(rope: _Rope) -> tuple[Floats, float]:
    frequencies = rope.frequencies() / np.float32(rope.scaling.number("factor", 1))
    frequencies[int(rope.scaling.number("partial_rotary_factor", 1) * rope.size // 2) :] = 0
    return frequencies, 1.0


# Each gives the pairs' frequencies, and the factor on their cosines and sines.
_KINDS: dict[str, Callable[[_Rope], tuple[Floats, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
