"""Mamba's three ops. `tokens` has the kernel that goes token by token, and `chunks` the one for the tensor cores."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ....interop.contracts import mamba as contracts
from ....interop.contracts.checks import Results
from ...targets import dispatch
from ...targets.base import Block, Program, Ref, Target, output_buffer
from ...targets.located import quotient_and_rest
from ..sequences import Sequences, as_scalars
from . import chunks, tokens
from .pieces import Pieces, Places, Planner
from .terms import Share, Steps, Terms

__all__ = ["chunked_scan", "selective_scan", "selective_step"]

_OPTIONS = ("softplus", "dt_min", "dt_max")
_LISTS = ("destinations", "checkpoint_ends", "checkpoint_slots", "rounding_key")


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
    """Run Mamba's recurrence over float `x` `[tokens, *channels]`, token by token. Overwrites `state` and the outs."""
    return _dispatch(tokens.scan, contracts.selective_scan(**locals()), locals())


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
    """Advance float `state` `[slots, *channels, state_size]` by a few tokens of `x`. Overwrites it and `out`."""
    return _dispatch(tokens.step, contracts.selective_step(**locals()), locals())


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
    """Run Mamba-2 over float `x` `[tokens, heads, head_size]` on the tensor cores. Overwrites `state` and `out`."""
    return _dispatch(chunks.scan, contracts.chunked_scan(**locals()), locals())


def _dispatch(planner: Planner, results: Results, arguments: dict[str, Any]) -> Any:
    arrays = {name: array for name, array in arguments.items() if name not in _OPTIONS}
    limits = (None if arguments[name] is None else float(arguments[name]) for name in _OPTIONS[1:])
    return dispatch(_mamba, results, arrays, planner=planner, steps=Steps(bool(arguments["softplus"]), *limits))


def _mamba(target: Target, arrays: dict[str, Any], *, planner: Planner, steps: Steps) -> list[Array | None]:
    x, state, slots, query_starts = (arrays[name] for name in ("x", "state", "slots", "query_starts"))
    sizes = contracts.Sizes.of(x, arrays["b"], state)
    body, rows, tile = planner(target, sizes, x.dtype)
    blocks, lists = pl.cdiv(sizes.head_size, rows), [arrays.get(name) for name in _LISTS]
    counts = (len(slots), sizes.tokens, len(state), math.prod(slots.shape[1:]))
    checkpoints = 0 if arrays.get("checkpoint_ends") is None else len(arrays["checkpoint_ends"])

    def mamba_kernel(p: Program, *refs: Ref) -> None:
        run, block = quotient_and_rest(jnp.int32(p.ids[0]), blocks)
        sequence, head = quotient_and_rest(run, sizes.heads)
        share, sequences = Share(sizes, head, block, rows), Sequences._make((*refs[:4], *counts, 0))
        places = Places._make((share, sequence, sequences, *refs[4:8], checkpoints, refs[-1]))
        terms = Terms.of(share, steps, *refs[8:-1])
        first, end = sequences.rows_of(sequence)
        slot = sequences.slot_of(sequence, sequences.source_column(sequence))
        pl.when((slot >= 0) & (first < end))(lambda: body(p, terms, Pieces(places, first, end, slot)))
        pl.when(slot < 0)(lambda: terms.clear_results(p, first, end))

    def matrix(array: Array | None, rows: int) -> Block | None:
        return None if array is None else Block(array.reshape(rows, -1) if rows else array)

    by_token = [matrix(arrays[name], sizes.tokens) for name in ("x", "dt", "b", "c", "gate")]
    a = matrix(arrays["a"], 1 if arrays["a"].ndim == 1 else sizes.channels)
    out, ungated, updated = target.launch(
        mamba_kernel,
        grid=((len(slots) + (query_starts is not None)) * sizes.heads * blocks if sizes.tokens else 0,),
        tile=tile,
        scalars=[
            *as_scalars(query_starts, slots, arrays["has_state"], arrays.get("accepted")),
            *(None if each is None else each.reshape(-1) for each in lists),
        ],
        inputs=[*by_token, a, matrix(arrays["skip"], 1), matrix(arrays["dt_bias"], 1)],
        outputs=[
            Block(output_buffer(arrays["out"], (sizes.tokens, sizes.channels), x.dtype)),
            matrix(arrays.get("out_ungated"), sizes.tokens),
            Block(state.reshape(len(state), sizes.channels, sizes.state_size)),
        ],
    )
    shape = (sizes.tokens, *state.shape[1:-1])
    return [out.reshape(shape), updated.reshape(state.shape), None if ungated is None else ungated.reshape(shape)]
