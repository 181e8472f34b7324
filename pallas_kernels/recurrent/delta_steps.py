"""The delta rule, token by token. Bound by memory: a program keeps one head's state in registers from load to store."""

import functools
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import delta_rule as contracts
from ...interop.contracts.delta_rule import Heads
from ...interop.contracts.gated_norm import GateActivation
from ...interop.plans import recurrent as recurrent_plan
from ..targets import dispatch
from ..targets.base import LIST, Block, Program, Ref, Target, divide, output_buffer
from .delta_walk import Head, Operands, Options, walk
from .gated_norm import launch_norm
from .sequences import Sequences, as_scalars
from .window import clear_rows

__all__ = ["delta_step"]

# With fewer heads than this for each of a GPU's processors, a program takes only a few rows of a state.
_FEW_HEADS, _FEW_ROWS = 1, 32


def delta_step(
    q: Array,
    k: Array | None,
    v: Array | None,
    gate: Array,
    beta: Array,
    state: Array,
    slots: Array,
    *,
    a_log: Array | None = None,
    gate_bias: Array | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    first_slot: int = 0,
    conv_weight: Array | None = None,
    conv_bias: Array | None = None,
    conv_state: Array | None = None,
    norm_gate: Array | None = None,
    norm_weight: Array | None = None,
    norm_activation: GateActivation = "silu",
    norm_eps: float = 1e-6,
    out: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """Give float `[tokens, value_heads, value_size]`. Overwrites the slots of `state` and `conv_state`, and `out`."""
    results = contracts.delta_step(**locals())
    operands = Operands(q, k, v, gate, beta, norm_gate, a_log, gate_bias, norm_weight, conv_weight, conv_bias)
    scale, bound = state.shape[3] ** -0.5 if scale is None else scale, lower_bound and float(lower_bound)
    options = Options(bound, float(beta_scale), normalize, float(scale), first_slot, norm_activation, float(norm_eps))
    arrays = (operands, state, conv_state, slots, query_starts, has_state, accepted, out)
    return dispatch(_delta_step, results, *arrays, options=options)


def _delta_step(
    target: Target,
    operands: Operands,
    state: Array,
    conv_state: Array | None,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    accepted: Array | None,
    out: Array | None,
    *,
    options: Options,
) -> list[Any]:
    heads, tokens, columns = Heads.of(operands.q, state), len(operands.q), 1 if accepted is None else slots.shape[1]
    plan = recurrent_plan.shares(
        heads,
        tokens,
        len(slots) + (query_starts is not None),
        _FEW_HEADS * target.processors if target.is_gpu else 0,
        _FEW_ROWS,
        convolves=conv_state is not None,
        norms=operands.norm_gate is not None,
    )
    if operands.norm_gate is not None and plan.parts > 1:
        bare = operands._replace(norm_gate=None, norm_weight=None)
        batch = (slots, query_starts, has_state, accepted)
        unnormed, *updated = _delta_step(target, bare, state, conv_state, *batch, None, options=options)
        norm: dict[str, Any] = {
            "eps": options.norm_eps,
            "size": heads.value_size,
            "activation": options.norm_activation,
        }
        gate, weight = operands.norm_gate, operands.norm_weight
        return [launch_norm(target, unnormed, gate, weight, None, out, keeps_zeros=True, **norm), *updated]

    def delta_step_kernel(p: Program, *refs: Ref) -> None:
        batch = Sequences(*refs[:4], len(slots), tokens, len(state), columns, options.first_slot)  # type: ignore[call-arg]
        first_head = divide(p.ids[0], plan.parts) * plan.heads
        sequence, part = divide(first_head, heads.value_heads), p.ids[0] % plan.parts if plan.parts > 1 else 0
        (first, end), source = batch.rows_of(sequence), batch.source_of(sequence)
        runs = (source >= 0) & (first < end)
        if conv_state is not None:
            runs &= batch.slot_of(sequence) >= 0

        def run(head: Array) -> None:
            own = Head(heads, head, pl.ds(part * plan.rows, plan.rows))
            out, states, histories = refs[-3:]
            advance = functools.partial(walk, p, batch, sequence, own, Operands(*refs[4:-3]), options)
            lax.cond(runs, lambda: advance(out, states, histories), lambda: clear_rows(p, own.values(out), first, end))

        first_head -= sequence * heads.value_heads
        pl.loop(first_head, first_head + plan.heads)(run) if plan.heads > 1 else run(first_head)

    rows = [tokens] * 6 + [1] * 3 + [0 if conv_state is None else len(operands.conv_weight), 1]
    result, *updated = target.launch(
        delta_step_kernel,
        grid=(plan.programs,),
        tile=LIST,
        scalars=as_scalars(query_starts, slots, has_state, accepted),
        inputs=[
            None if array is None else Block(array.reshape(count, array.size // max(count, 1)))
            for array, count in zip(operands, rows, strict=True)
        ],
        outputs=[
            Block(output_buffer(out, (tokens, heads.widths[2]), operands.q.dtype)),
            Block(state),
            None if conv_state is None else Block(conv_state),
        ],
    )
    return [result.reshape(tokens, heads.value_heads, heads.value_size), *updated]
