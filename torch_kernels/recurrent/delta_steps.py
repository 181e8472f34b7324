"""The delta rule, token by token. Bound by memory: a program keeps one head's state in registers from load to store."""

from typing import Any

import triton
from torch import Tensor

from ...interop.contracts import delta_rule as contracts
from ...interop.contracts.delta_rule import Heads
from ...interop.contracts.gated_norm import GateActivation
from ...interop.plans import recurrent as recurrent_plan
from ...interop.replay import replayed
from ..runtime import allocate, device_of, fixed_strides, launch, strided, torch_op, warps_for
from .delta_walk import Stream, delta_step_kernel
from .gated_norm import launch_norm

__all__ = ["delta_step"]

# With fewer heads than this for each processor, a program takes only a few rows of a state.
_FEW_HEADS, _FEW_ROWS = 1, 16
# With more threads than a vector has elements, Triton would compute that vector again for each row of the state.
_PER_THREAD, _MIN_WARPS = 128, 4
_LINE_BYTES = 128


@replayed
def delta_step(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    *,
    a_log: Tensor | None = None,
    gate_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    normalize: bool = False,
    scale: float | None = None,
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    first_slot: int = 0,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_state: Tensor | None = None,
    norm_gate: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_activation: GateActivation = "silu",
    norm_eps: float = 1e-6,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give float `[tokens, value_heads, value_size]`. Overwrites the slots of `state` and `conv_state`, and `out`."""
    result, _, _ = contracts.delta_step(
        q, k, v, gate, beta, state, slots, a_log=a_log, gate_bias=gate_bias, lower_bound=lower_bound,
        beta_scale=beta_scale, normalize=normalize, scale=scale, query_starts=query_starts, has_state=has_state,
        accepted=accepted, first_slot=first_slot, conv_weight=conv_weight, conv_bias=conv_bias, conv_state=conv_state,
        norm_gate=norm_gate, norm_weight=norm_weight, norm_activation=norm_activation, norm_eps=norm_eps, out=out,
    )  # fmt: skip
    out, scale = allocate(result, out, q), state.shape[3] ** -0.5 if scale is None else scale
    _delta_step(
        q, k, v, gate, beta, state, slots, a_log, gate_bias, query_starts, has_state, accepted, conv_weight, conv_bias,
        conv_state, norm_gate, norm_weight, out, lower_bound, beta_scale, normalize, scale, first_slot, norm_activation,
        norm_eps,
    )  # fmt: skip
    return out, state, conv_state


@torch_op("state", "conv_state", "out")
def _delta_step(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    gate: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor,
    a_log: Tensor | None,
    gate_bias: Tensor | None,
    query_starts: Tensor | None,
    has_state: Tensor | None,
    accepted: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    conv_state: Tensor | None,
    norm_gate: Tensor | None,
    norm_weight: Tensor | None,
    out: Tensor,
    lower_bound: float | None,
    beta_scale: float,
    normalize: bool,
    scale: float,
    first_slot: int,
    norm_activation: str,
    norm_eps: float,
) -> None:
    heads = Heads.of(q, state)
    plan = recurrent_plan.shares(
        heads,
        len(q),
        len(slots) + (query_starts is not None),
        _FEW_HEADS * device_of(q).processors,
        _FEW_ROWS,
        convolves=conv_state is not None,
        norms=norm_gate is not None,
    )
    norms_apart = norm_gate is not None and plan.parts > 1
    stepped = out.new_empty(out.shape) if norms_apart else out

    def unpacked(packed: Tensor | None, is_split: bool = False) -> list[Any]:
        if packed is None:
            return [None] * 3
        parts = packed.unbind(1) if is_split else packed.split(heads.widths, -1)
        sizes = (heads.key_size, heads.key_size, heads.value_size)
        return [
            strided(part.unflatten(-1, (part.shape[-1] // size, size))) for part, size in zip(parts, sizes, strict=True)
        ]

    inputs: list[Any] = unpacked(q) if k is None else [strided(q), strided(k), strided(v)]
    weights = unpacked(conv_weight, conv_weight is not None and conv_weight.ndim == 3)
    rows = triton.next_power_of_2(plan.rows)
    launch(
        delta_step_kernel,
        (plan.programs,),
        warps=max(warps_for(rows * triton.next_power_of_2(heads.key_size), _PER_THREAD), _MIN_WARPS),
        streams=tuple(map(Stream, inputs, weights, unpacked(conv_bias), unpacked(conv_state))),
        gate=strided(gate),
        beta=strided(beta),
        state=fixed_strides(state),
        slots=strided(slots),
        a_log=strided(a_log),
        gate_bias=strided(gate_bias),
        query_starts=strided(query_starts),
        has_state=strided(has_state),
        accepted=strided(accepted),
        norm_gate=None if norms_apart else strided(norm_gate),
        norm_weight=None if norms_apart else strided(norm_weight),
        out=strided(stepped),
        tokens=len(q),
        sequences=len(slots),
        capacity=len(state),
        columns=1 if accepted is None else slots.shape[1],
        first_slot=first_slot,
        beta_scale=beta_scale,
        scale=scale,
        norm_eps=norm_eps,
        LOWER_BOUND=lower_bound,
        NORMALIZE=normalize,
        NORM_ACTIVATION=norm_activation,
        HISTORY=0 if conv_weight is None else len(conv_weight) - 1,
        CONV_COLUMNS=0 if conv_state is None else conv_state.shape[1],
        VALUE_HEADS=heads.value_heads,
        GROUP=heads.group,
        KEY_SIZE=heads.key_size,
        VALUE_SIZE=heads.value_size,
        ROWS=rows,
        TOGETHER=plan.heads,
        LINE=min(_LINE_BYTES // state.itemsize, triton.next_power_of_2(heads.key_size)),
    )
    if norms_apart and norm_weight is not None:
        size = heads.value_size
        launch_norm(stepped, norm_gate, norm_weight, None, out, norm_eps, size, norm_activation, keeps_zeros=True)
