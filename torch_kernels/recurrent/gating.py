"""The delta rule's gates, on their own. Bound by memory."""

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import delta_rule as contracts
from ...interop.replay import replayed
from ..runtime import Strided, allocate, launch, strided, torch_op
from ..tiles import at, await_inputs, columns
from .gates import exp, log_decay, sigmoid

__all__ = ["delta_gates"]

_TILE, _WARPS = 1024, 4


@replayed
def delta_gates(
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    *,
    gate_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    sharpness: float = 1.0,
    threshold: float = 20.0,
    out: Tensor | None = None,
    out_beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Activate float `gate` `[tokens, value_heads, ...]` and `beta`, into float32. Overwrites `out` and `out_beta`."""
    decay, activated = contracts.delta_gates(
        gate, beta, a_log, gate_bias=gate_bias, lower_bound=lower_bound, beta_scale=beta_scale, sharpness=sharpness,
        threshold=threshold, out=out, out_beta=out_beta,
    )  # fmt: skip
    out, out_beta = allocate(decay, out, gate), allocate(activated, out_beta, gate)
    _delta_gates(gate, beta, a_log, gate_bias, out, out_beta, lower_bound, beta_scale, sharpness, threshold)
    return out, out_beta


@torch_op("out", "out_beta")
def _delta_gates(
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    gate_bias: Tensor | None,
    out: Tensor,
    out_beta: Tensor,
    lower_bound: float | None,
    beta_scale: float,
    sharpness: float,
    threshold: float,
) -> None:
    if gate.ndim == 2:
        gate, gate_bias, out = gate[..., None], None if gate_bias is None else gate_bias[..., None], out[..., None]
    tile_rows = max(_TILE // triton.next_power_of_2(gate.shape[2]), 1)
    launch(
        _delta_gates_kernel,
        (triton.cdiv(beta.numel(), tile_rows),),
        warps=_WARPS,
        gate=strided(gate),
        beta=strided(beta),
        a_log=strided(a_log),
        gate_bias=strided(gate_bias),
        out=strided(out),
        out_beta=strided(out_beta),
        tokens=len(gate),
        beta_scale=beta_scale,
        sharpness=sharpness,
        threshold=threshold,
        LOWER_BOUND=lower_bound,
        HEADS=gate.shape[1],
        KEYS=gate.shape[2],
        TILE_ROWS=tile_rows,
    )


@triton.jit(do_not_specialize=["tokens"])
def _delta_gates_kernel(
    gate: Strided,
    beta: Strided,
    a_log: Strided,
    gate_bias: Strided | None,
    out: Strided,
    out_beta: Strided,
    tokens: int,
    beta_scale: float,
    sharpness: float,
    threshold: float,
    LOWER_BOUND: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, key = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], columns(KEYS)
    token, head = row // HEADS, row % HEADS
    inside = (token < tokens) & (key < KEYS)
    await_inputs(PDL)
    x, rate = tl.load(at(gate, (token, head, key)), inside).to(tl.float32), tl.load(at(a_log, (head,))).to(tl.float32)
    raw_beta = tl.load(at(beta, (token, head)), token < tokens).to(tl.float32)
    if gate_bias is not None:
        x += tl.load(at(gate_bias, (head, key)), inside).to(tl.float32)
    if LOWER_BOUND is None:
        decay = log_decay(x * sharpness, rate, None) * (1 / sharpness)
        decay = tl.where(x * sharpness > threshold, -exp(rate) * x, decay)
    else:
        decay = log_decay(x, rate, LOWER_BOUND)
    tl.store(at(out, (token, head, key)), decay, inside)
    tl.store(at(out_beta, (token, head)), beta_scale * sigmoid(raw_beta), token < tokens)
