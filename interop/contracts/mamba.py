"""The contracts of Mamba's recurrence.

Each of Mamba's channels has a state `h` of `state_size` values, and for each token:

    step = dt + dt_bias, then its softplus if asked, then held within dt_min and dt_max
    h    = exp(step * a) * h + step * x * b
    out  = (h . c + skip * x) * silu(gate)

`a` is already negative, not a logarithm. The state is carried in float32, and storing it rounds a copy. The three ops
share these arguments, and find their sequences as `contracts.sequences` says:

- `state`, float `[slots, channels, state_size]`, or `[slots, heads, head_size, state_size]`. Below, `*channels` stands
  for its middle axes.
- `x`, float `[tokens, *channels]`. `gate` and `out` have that shape too, and `out` must not overlap an input.
- `b` and `c`, float `[tokens, groups, state_size]`. Equal runs of channels, or of heads, share a group. If both are
  None, `x` is the packed `[tokens, all of x, b and c]`.
- `dt`, float `[tokens, *channels]` or `[tokens, heads]`, and `dt_bias` like one token of it.
- `a`, float `[*channels, state_size]` or `[heads]`, and `skip`, float `[*channels]` or `[heads]`.
- `destinations`, int32 like `slots`, takes their place for writing. An entry outside the state writes nothing. No
  sequence may write a slot that another reads.
- `checkpoint_ends` and `checkpoint_slots`, int32 `[checkpoints]`, keep states for a prefix cache. The ends are row
  numbers that never fall. The state after the row before each end also goes to its slot, if that is inside the state.

Stochastic rounding adds 13 random bits to a float32's bits, and clears those 13. A magnitude below 2**-14, where
float16's gap stops shrinking, is first raised by 2**-14 and afterwards lowered. One of 65504 or more rounds to nearest.
With the `mix` and `GOLDEN` of `contracts.sampling`, element `i` of a slot takes the low bits of
`mix(mix(mix(key + GOLDEN) + slot) + i)`.
"""

import math
from typing import NamedTuple

from .checks import FLOATS, Array, Results, dtype_name, expect, expect_number, output, updated
from .sequences import expect_sequences

# What a processor's registers and shared memory hold of a chunk.
MAX_CHUNKED_STATE_SIZE = 256


class Sizes(NamedTuple):
    """Those of a call. Where the state has no heads, each group of channels counts as one."""

    tokens: int
    heads: int
    head_size: int
    groups: int
    state_size: int

    @staticmethod
    def of(x: Array, b: Array | None, state: Array) -> "Sizes":
        """Read them off checked arguments."""
        channels, state_size = math.prod(state.shape[1:-1]), state.shape[-1]
        groups = (x.shape[1] - channels) // (2 * state_size) if b is None else b.shape[1]
        heads = state.shape[1] if len(state.shape) == 4 else groups
        return Sizes(x.shape[0], heads, channels // heads, groups, state_size)

    @property
    def channels(self) -> int:
        """Those of all heads."""
        return self.heads * self.head_size


def selective_scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array | None,
    c: Array | None,
    state: Array,
    slots: Array,
    *,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    destinations: Array | None = None,
    checkpoint_ends: Array | None = None,
    checkpoint_slots: Array | None = None,
    skip: Array | None = None,
    gate: Array | None = None,
    dt_bias: Array | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    out: Array | None = None,
    out_ungated: Array | None = None,
) -> Results:
    """Run Mamba's recurrence over long sequences, token by token, as Mamba-1's decay for each value requires.

    Args:
        x: float `[tokens, *channels]`, or packed with `b` and `c`. `contracts.mamba` has the recurrence and the rules.
        dt: float `[tokens, *channels]` or `[tokens, heads]`.
        a: float `[*channels, state_size]` or `[heads]`.
        b: float `[tokens, groups, state_size]`, or None if packed.
        c: like `b`.
        state: float `[slots, *channels, state_size]`, where `*channels` is one axis or `heads, head_size`. Overwritten.
        slots: int32 `[sequences]`.
        query_starts: int32 `[sequences + 1]`.
        has_state: bool or int32 `[sequences]`.
        destinations: int32 `[sequences]`, where the last states go if not to `slots`.
        checkpoint_ends: int32 `[checkpoints]`, the rows before which a state is kept.
        checkpoint_slots: int32 `[checkpoints]`, where those states go.
        skip: float `[*channels]` or `[heads]`, Mamba's D.
        gate: float `[tokens, *channels]`, Mamba's z.
        dt_bias: float, like one token of `dt`.
        softplus: whether the step passes through a softplus.
        dt_min: the least step.
        dt_max: the greatest step.
        out: any float dtype, `[tokens, *channels]`. Overwritten with the result, which otherwise has the dtype of `x`.
        out_ungated: any float dtype, `[tokens, *channels]`. Overwritten with the result before its gate.

    Returns:
        `(out, state, out_ungated)`, the last None unless given. They are computed in float32 and rounded once.
    """
    shape = _expect_operands(x, dt, a, b, c, state, skip, gate, dt_bias, dt_min, dt_max)
    _expect_places(shape[0], slots, query_starts, has_state, None, destinations)
    _expect_checkpoints(checkpoint_ends, checkpoint_slots)
    if out_ungated is None:
        return *_results(x, state, out, shape), None
    expect("out_ungated", out_ungated, shape, FLOATS)
    return *_results(x, state, out, shape), updated("out_ungated", out_ungated)


def selective_step(
    x: Array,
    dt: Array,
    a: Array,
    b: Array | None,
    c: Array | None,
    state: Array,
    slots: Array,
    *,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    destinations: Array | None = None,
    skip: Array | None = None,
    gate: Array | None = None,
    dt_bias: Array | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    rounding_key: Array | None = None,
    out: Array | None = None,
) -> Results:
    """Advance Mamba-1's or Mamba-2's states by a token each, or by a few.

    Args:
        x: float `[tokens, *channels]`, or packed with `b` and `c`. `contracts.mamba` has the recurrence and the rules.
        dt: float `[tokens, *channels]` or `[tokens, heads]`.
        a: float `[*channels, state_size]` or `[heads]`.
        b: float `[tokens, groups, state_size]`, or None if packed.
        c: like `b`.
        state: float `[slots, *channels, state_size]`, where `*channels` is one axis or `heads, head_size`. Overwritten.
        slots: int32 `[sequences]`, or `[sequences, columns]` with `accepted`.
        query_starts: int32 `[sequences + 1]`.
        has_state: bool or int32 `[sequences]`.
        accepted: int32 `[sequences]`, for speculation.
        destinations: int32 like `slots`, where the states go if not to those.
        skip: float `[*channels]` or `[heads]`, Mamba's D.
        gate: float `[tokens, *channels]`, Mamba's z.
        dt_bias: float, like one token of `dt`.
        softplus: whether the step passes through a softplus.
        dt_min: the least step.
        dt_max: the greatest step.
        rounding_key: int32 `[1]`. With it, a float16 state is rounded up or down at random, so that small updates are
            not lost on average. Give each call a new key.
        out: any float dtype, `[tokens, *channels]`. Overwritten with the result, which otherwise has the dtype of `x`.

    Returns:
        `(out, state)`. They are computed in float32 and rounded once.
    """
    shape = _expect_operands(x, dt, a, b, c, state, skip, gate, dt_bias, dt_min, dt_max)
    _expect_places(shape[0], slots, query_starts, has_state, accepted, destinations)
    if rounding_key is not None:
        expect("rounding_key", rounding_key, (1,), ("int32",))
        if dtype_name(state) != "float16":
            raise TypeError(f"state must be float16 to be rounded at random, got {dtype_name(state)}")
    return _results(x, state, out, shape)


def chunked_scan(
    x: Array,
    dt: Array,
    a: Array,
    b: Array | None,
    c: Array | None,
    state: Array,
    slots: Array,
    *,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    destinations: Array | None = None,
    checkpoint_ends: Array | None = None,
    checkpoint_slots: Array | None = None,
    skip: Array | None = None,
    gate: Array | None = None,
    dt_bias: Array | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    out: Array | None = None,
) -> Results:
    """Run Mamba-2's recurrence over long sequences, a chunk of tokens at a time, on the tensor cores.

    Args:
        x: float `[tokens, heads, head_size]`, or packed with `b` and `c`. `contracts.mamba` has the recurrence and the
            rules.
        dt: float `[tokens, heads]`.
        a: float `[heads]`.
        b: `[tokens, groups, state_size]` in the dtype of `x`, or None if packed.
        c: like `b`.
        state: float `[slots, heads, head_size, state_size]`, with a `state_size` of at most 256. Overwritten.
        slots: int32 `[sequences]`.
        query_starts: int32 `[sequences + 1]`.
        has_state: bool or int32 `[sequences]`.
        destinations: int32 `[sequences]`, where the last states go if not to `slots`.
        checkpoint_ends: int32 `[checkpoints]`, the rows before which a state is kept. They may lie anywhere.
        checkpoint_slots: int32 `[checkpoints]`, where those states go.
        skip: float `[heads, head_size]` or `[heads]`, Mamba's D.
        gate: float `[tokens, heads, head_size]`, Mamba's z.
        dt_bias: float `[heads]`.
        softplus: whether the step passes through a softplus.
        dt_min: the least step.
        dt_max: the greatest step.
        out: any float dtype, `[tokens, heads, head_size]`. Overwritten with the result, which otherwise has the dtype
            of `x`.

    Returns:
        `(out, state)`. The operands of each product are rounded to the dtype of `x`. The sums are float32, and so is
        the state between chunks.
    """
    _, heads, _, state_size = expect("state", state, ("slots", "heads", "head_size", "state_size"), FLOATS)
    if state_size > MAX_CHUNKED_STATE_SIZE:
        raise ValueError(f"state must have a state_size of at most {MAX_CHUNKED_STATE_SIZE}, got {state_size}")
    shape = _expect_operands(x, dt, a, b, c, state, skip, gate, dt_bias, dt_min, dt_max)
    expect("dt", dt, (shape[0], heads), FLOATS)
    expect("a", a, (heads,), FLOATS)
    if b is not None:
        expect("b", b, None, (dtype_name(x),))
        expect("c", c, None, (dtype_name(x),))
    _expect_places(shape[0], slots, query_starts, has_state, None, destinations)
    _expect_checkpoints(checkpoint_ends, checkpoint_slots)
    return _results(x, state, out, shape)


def _expect_operands(
    x: Array,
    dt: Array,
    a: Array,
    b: Array | None,
    c: Array | None,
    state: Array,
    skip: Array | None,
    gate: Array | None,
    dt_bias: Array | None,
    dt_min: float | None,
    dt_max: float | None,
) -> tuple[int, ...]:
    """Check the terms of the recurrence, and return the shape of its result."""
    found = expect("state", state, None, FLOATS)
    if len(found) not in (3, 4) or 0 in found[1:]:
        wanted = "[slots, channels, state_size] or [slots, heads, head_size, state_size], no state being empty"
        raise ValueError(f"state must have shape {wanted}, got {list(found)}")
    channels, state_size = found[1:-1], found[-1]
    if (b is None) != (c is None):
        raise ValueError("b and c must both be given, or both be None")
    if b is None:
        tokens, width = expect("x", x, ("tokens", "x, b and c"), FLOATS)
        own = math.prod(channels)
        groups = (width - own) // (2 * state_size)
        if groups < 1 or (width - own) % (2 * state_size):
            raise ValueError(f"x must have {own} columns, and {2 * state_size} more for each group, got {width}")
    else:
        tokens, *_ = expect("x", x, ("tokens", *channels), FLOATS)
        _, groups, _ = expect("b", b, (tokens, "groups", state_size), FLOATS)
        expect("c", c, (tokens, groups, state_size), FLOATS)
    if groups == 0 or channels[0] % groups:
        shared = "heads" if len(channels) == 2 else "channels"
        raise ValueError(f"the groups of b and c must divide the {channels[0]} {shared}, got {groups}")

    _expect_either("dt", dt, (tokens, *channels), (tokens, channels[0]))
    _expect_either("a", a, (*channels, state_size), channels[:1] if len(channels) == 2 else None)
    if skip is not None:
        _expect_either("skip", skip, channels, channels[:1])
    if gate is not None:
        expect("gate", gate, (tokens, *channels), FLOATS)
    if dt_bias is not None:
        expect("dt_bias", dt_bias, tuple(dt.shape[1:]), FLOATS)
    if dt_min is not None:
        expect_number("dt_min", dt_min)
    if dt_max is not None:
        expect_number("dt_max", dt_max, -math.inf if dt_min is None else dt_min)
    return tokens, *channels


def _expect_either(name: str, array: Array, by_channel: tuple[int, ...], by_head: tuple[int, ...] | None) -> None:
    axes = len(expect(name, array, None, FLOATS))
    expect(name, array, by_head if by_head is not None and axes == len(by_head) else by_channel, FLOATS)


def _expect_places(
    tokens: int,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    accepted: Array | None,
    destinations: Array | None,
) -> None:
    expect_sequences(tokens, slots, query_starts, has_state, accepted)
    if destinations is not None:
        expect("destinations", destinations, tuple(slots.shape), ("int32",))


def _expect_checkpoints(ends: Array | None, slots: Array | None) -> None:
    if (ends is None) != (slots is None):
        raise ValueError("checkpoint_ends and checkpoint_slots must be given together")
    if ends is not None:
        expect("checkpoint_slots", slots, expect("checkpoint_ends", ends, ("checkpoints",), ("int32",)), ("int32",))


def _results(x: Array, state: Array, out: Array | None, shape: tuple[int, ...]) -> Results:
    if out is not None:
        expect("out", out, shape, FLOATS)
    return output(out, shape, dtype_name(x if out is None else out)), updated("state", state)


OPS = (selective_scan, selective_step, chunked_scan)
