"""Mamba's recurrence, in NumPy: one loop over tokens serves all three ops."""

from types import SimpleNamespace

import numpy as np

from ..contracts import mamba as contract
from ..contracts.sampling import GOLDEN
from .precision import Array, rounded, widened
from .sampling import mix, words
from .sequences import sequences_of

__all__ = ["chunked_scan", "selective_scan", "selective_step"]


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
) -> tuple[Array, Array, Array | None]:
    """See `contracts.mamba.selective_scan`."""
    contract.selective_scan(**locals())
    out, state, ungated = _recur(SimpleNamespace(**locals(), accepted=None, rounding_key=None))
    return out, state, None if out_ungated is None else rounded(ungated, out_ungated.dtype)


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
) -> tuple[Array, Array]:
    """See `contracts.mamba.selective_step`."""
    contract.selective_step(**locals())
    return _recur(SimpleNamespace(**locals(), checkpoint_ends=None))[:2]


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
) -> tuple[Array, Array]:
    """See `contracts.mamba.chunked_scan`."""
    contract.chunked_scan(**locals())
    return _recur(SimpleNamespace(**locals(), accepted=None, rounding_key=None))[:2]


def _recur(call: SimpleNamespace) -> tuple[Array, Array, Array]:
    """The result, the new state, and the unrounded result before its gate."""
    x, b, c = _unpacked(call)
    step, a = _padded(_steps(call), x.ndim), _padded(widened(call.a), x.ndim)

    def of_channels(groups: Array) -> Array:
        repeated = np.repeat(groups, x.shape[1] // len(groups), 0)
        return repeated if x.ndim == 2 else repeated[:, None]

    y, out, state = np.zeros(x.shape), np.zeros(x.shape), call.state.copy()
    skip = 0 if call.skip is None else _padded(widened(call.skip), x.ndim - 1)
    for number, rows, h, targets in sequences_of(
        len(x), call.state, call.slots, call.query_starts, call.has_state, call.accepted
    ):
        kept = list(targets.items())
        if call.destinations is not None:
            written = rows[-1:] if call.accepted is None else rows
            kept = list(zip(written, np.atleast_1d(call.destinations[number]), strict=False))
        if call.checkpoint_ends is not None:
            kept += zip(call.checkpoint_ends - 1, call.checkpoint_slots, strict=True)
        for row in rows:
            h = np.exp(step[row][..., None] * a) * h + (step[row] * x[row])[..., None] * of_channels(b[row])
            y[row] = (h * of_channels(c[row])).sum(-1) + skip * x[row]
            for slot in (slot for after, slot in kept if after == row and 0 <= slot < len(state)):
                is_plain = call.rounding_key is None
                state[slot] = rounded(h if is_plain else _at_random(h, call.rounding_key, slot), state.dtype)
        if call.gate is not None:
            gate = widened(call.gate[rows])
            out[rows] = y[rows] * gate * np.exp(-np.logaddexp(0, -gate))
    return rounded(y if call.gate is None else out, (call.x if call.out is None else call.out).dtype), state, y


def _unpacked(call: SimpleNamespace) -> list[Array]:
    """`x`, `b` and `c`."""
    if call.b is not None:
        return [widened(call.x), widened(call.b), widened(call.c)]
    tokens, _, _, groups, state_size = sizes = contract.Sizes.of(call.x, None, call.state)
    x, b, c = np.split(widened(call.x), [sizes.channels, sizes.channels + groups * state_size], 1)
    return [x.reshape(tokens, *call.state.shape[1:-1]), *(each.reshape(tokens, groups, state_size) for each in (b, c))]


def _steps(call: SimpleNamespace) -> Array:
    step = widened(call.dt) + (0 if call.dt_bias is None else widened(call.dt_bias))
    with np.errstate(invalid="ignore"):  # Padding may hold NaN.
        return np.clip(np.logaddexp(0, step) if call.softplus else step, call.dt_min, call.dt_max)


def _padded(array: Array, axes: int) -> Array:
    """With axes of size 1 at its end, so that a head's value broadcasts."""
    return array.reshape(array.shape + (1,) * (axes - array.ndim))


def _at_random(h: Array, key: Array, slot: int) -> Array:
    """Whole numbers of float16's gaps. A magnitude goes up if its fraction of a gap and the noise reach 1."""
    seed = mix(mix(words(key) + GOLDEN) + words(slot))
    noise = (mix(seed + words(np.arange(h.size))) % 2**13).reshape(h.shape) / 2**13
    gap = 2.0 ** (np.frexp(np.maximum(np.abs(h), 2.0**-14))[1] - 11)
    return np.where(np.abs(h) < 65504, np.copysign(np.floor(np.abs(h) / gap + noise) * gap, h), h)
