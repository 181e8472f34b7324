"""Mamba's three ops. `tokens` has the kernel that goes token by token, and `chunks` the one for the tensor cores."""

from torch import Tensor

from ....interop.contracts import mamba as contracts
from ....interop.replay import replayed
from ...runtime import allocate, strided, torch_op
from . import chunks, tokens
from .pieces import Places
from .terms import Terms

__all__ = ["chunked_scan", "selective_scan", "selective_step"]


@replayed
def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    state: Tensor,
    slots: Tensor,
    *,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    destinations: Tensor | None = None,
    checkpoint_ends: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    out: Tensor | None = None,
    out_ungated: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Run Mamba's recurrence over float `x` `[tokens, *channels]`, token by token. Overwrites `state` and the outs."""
    result, _, _ = contracts.selective_scan(
        x, dt, a, b, c, state, slots, query_starts=query_starts, has_state=has_state, destinations=destinations,
        checkpoint_ends=checkpoint_ends, checkpoint_slots=checkpoint_slots, skip=skip, gate=gate, dt_bias=dt_bias,
        softplus=softplus, dt_min=dt_min, dt_max=dt_max, out=out, out_ungated=out_ungated,
    )  # fmt: skip
    out = allocate(result, out, x)
    _mamba(
        "scan", x, dt, a, b, c, skip, gate, dt_bias, softplus, dt_min, dt_max, out, out_ungated,
        state, slots, query_starts, has_state, None, destinations, checkpoint_ends, checkpoint_slots, None,
    )  # fmt: skip
    return out, state, out_ungated


@replayed
def selective_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    state: Tensor,
    slots: Tensor,
    *,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    destinations: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    rounding_key: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Advance float `state` `[slots, *channels, state_size]` by a few tokens of `x`. Overwrites it and `out`."""
    result, _ = contracts.selective_step(
        x, dt, a, b, c, state, slots, query_starts=query_starts, has_state=has_state, accepted=accepted,
        destinations=destinations, skip=skip, gate=gate, dt_bias=dt_bias, softplus=softplus, dt_min=dt_min,
        dt_max=dt_max, rounding_key=rounding_key, out=out,
    )  # fmt: skip
    out = allocate(result, out, x)
    _mamba(
        "step", x, dt, a, b, c, skip, gate, dt_bias, softplus, dt_min, dt_max, out, None,
        state, slots, query_starts, has_state, accepted, destinations, None, None, rounding_key,
    )  # fmt: skip
    return out, state


@replayed
def chunked_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    state: Tensor,
    slots: Tensor,
    *,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    destinations: Tensor | None = None,
    checkpoint_ends: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run Mamba-2 over float `x` `[tokens, heads, head_size]` on the tensor cores. Overwrites `state` and `out`."""
    result, _ = contracts.chunked_scan(
        x, dt, a, b, c, state, slots, query_starts=query_starts, has_state=has_state, destinations=destinations,
        checkpoint_ends=checkpoint_ends, checkpoint_slots=checkpoint_slots, skip=skip, gate=gate, dt_bias=dt_bias,
        softplus=softplus, dt_min=dt_min, dt_max=dt_max, out=out,
    )  # fmt: skip
    out = allocate(result, out, x)
    _mamba(
        "chunks", x, dt, a, b, c, skip, gate, dt_bias, softplus, dt_min, dt_max, out, None,
        state, slots, query_starts, has_state, None, destinations, checkpoint_ends, checkpoint_slots, None,
    )  # fmt: skip
    return out, state


@torch_op("out", "out_ungated", "state")
def _mamba(
    form: str,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    dt_bias: Tensor | None,
    softplus: bool,
    dt_min: float | None,
    dt_max: float | None,
    out: Tensor,
    out_ungated: Tensor | None,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor | None,
    has_state: Tensor | None,
    accepted: Tensor | None,
    destinations: Tensor | None,
    checkpoint_ends: Tensor | None,
    checkpoint_slots: Tensor | None,
    rounding_key: Tensor | None,
) -> None:
    sizes = contracts.Sizes.of(x, b, state)
    if not sizes.tokens:
        return
    terms = Terms.of(sizes, x, dt, a, b, c, skip, gate, dt_bias, softplus, dt_min, dt_max, out, out_ungated)
    state = state if state.ndim == 4 else state.unflatten(1, (sizes.heads, sizes.head_size))
    lists = (slots, query_starts, has_state, accepted, destinations, checkpoint_ends, checkpoint_slots, rounding_key)
    places = Places._make(map(strided, (state, *lists)))
    {"scan": tokens.scan, "step": tokens.step, "chunks": chunks.scan}[form](sizes, terms, places)
