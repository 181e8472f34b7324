"""vLLM's names for the stepwise delta rule and its gates. In all of them, slot 0 is null."""

from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect
from .family import Family, numbers_below
from .operands import shaped

REPLACES = {
    "delta_gates": ("fused_gdn_gating",),
    "delta_step": (
        "fused_recurrent_gated_delta_rule",
        "fused_sigmoid_gating_delta_rule_update",
        "fused_recurrent_gated_delta_rule_packed_decode",
        "fused_gdn_decode_post_conv_mtp",
        "fused_kda_decode",
    ),
}


class DeltaStepOps(Family):
    def fused_gdn_gating(
        self, A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, beta: float = 1.0, threshold: float = 20.0
    ) -> tuple[Tensor, Tensor]:
        """Return the decay's logarithm in float32 and the sigmoid of `b`, both `[1, tokens, value_heads]`."""
        decay, activated = self.backend.delta_gates(
            a, b, A_log, gate_bias=dt_bias, sharpness=beta, threshold=threshold, out_beta=b.new_empty(b.shape)
        )
        return decay[None], activated[None]

    def fused_recurrent_gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor | None = None,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        inplace_final_state: bool = True,
        cu_seqlens: Tensor | None = None,
        ssm_state_indices: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the results, and `initial_state` updated or else a new state for each token."""
        batch, tokens, heads, _ = expect("v", v, ("batch", "tokens", "value_heads", "value_size"), FLOATS)
        beta = v.new_ones(1).expand(batch, tokens, heads) if beta is None else beta
        options = {"gate": g.flatten(0, 1), "beta": beta.flatten(0, 1), "normalize": use_qk_l2norm_in_kernel}
        sequences = (cu_seqlens, ssm_state_indices, num_accepted_tokens)
        return self._recur(q, k, v, scale, initial_state, inplace_final_state, *sequences, options)

    def fused_sigmoid_gating_delta_rule_update(
        self,
        A_log: Tensor,
        a: Tensor,
        b: Tensor,
        dt_bias: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: float = 1.0,
        threshold: float = 20.0,
        scale: float | None = None,
        initial_state: Tensor | None = None,
        inplace_final_state: bool = True,
        cu_seqlens: Tensor | None = None,
        ssm_state_indices: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = False,
        is_kda: bool = False,
        beta_scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """As `fused_recurrent_gated_delta_rule`, from raw gates. An unusual softplus takes a launch of its own."""
        batch, tokens, heads, _ = expect("v", v, ("batch", "tokens", "value_heads", "value_size"), FLOATS)
        shape = (heads, k.shape[-1]) if is_kda else (heads,)
        options: dict[str, Any] = {
            "gate": shaped("a", a, (batch * tokens, *shape), FLOATS),
            "beta": shaped("b", b, (batch * tokens, heads), FLOATS),
            "a_log": shaped("A_log", A_log, (heads,), FLOATS),
            "gate_bias": shaped("dt_bias", dt_bias, shape, FLOATS),
        }
        if beta != 1 or threshold < 20:
            gates = self.backend.delta_gates(**options, sharpness=beta, threshold=threshold)
            options = dict(zip(("gate", "beta"), gates, strict=True))
        options |= {"beta_scale": beta_scale, "normalize": use_qk_l2norm_in_kernel}
        sequences = (cu_seqlens, ssm_state_indices, num_accepted_tokens)
        return self._recur(q, k, v, scale, initial_state, inplace_final_state, *sequences, options)

    def fused_recurrent_gated_delta_rule_packed_decode(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        initial_state: Tensor,
        out: Tensor,
        ssm_state_indices: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """One token of each sequence, into `out`. Returns that and the state."""
        expect("out", out, (len(mixed_qkv), 1, "value_heads", "value_size"), FLOATS)
        expect("ssm_state_indices", ssm_state_indices, (len(mixed_qkv),), ("int32",))
        self.backend.delta_step(
            *(mixed_qkv, None, None, a, b, initial_state, ssm_state_indices),
            a_log=A_log,
            gate_bias=dt_bias,
            normalize=use_qk_l2norm_in_kernel,
            scale=scale,
            first_slot=1,
            out=out[:, 0],
        )
        return out, initial_state

    def fused_gdn_decode_post_conv_mtp(
        self,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        num_accepted_tokens: Tensor,
        state: Tensor,
        output_gate: Tensor,
        norm_weight: Tensor,
        out: Tensor,
        scale: float,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "silu",
    ) -> None:
        """Speculative steps of the gated delta rule and then its gated norm, into `out`."""
        self.backend.delta_step(
            *(mixed_qkv, None, None, a, b, state, state_indices),
            a_log=A_log,
            gate_bias=dt_bias,
            normalize=True,
            scale=scale,
            query_starts=cu_seqlens,
            accepted=num_accepted_tokens,
            first_slot=1,
            norm_gate=output_gate,
            norm_weight=norm_weight,
            norm_activation=output_gate_activation,
            norm_eps=norm_eps,
            out=out,
        )

    def fused_kda_decode(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv_state: Tensor,
        raw_g: Tensor,
        raw_beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_indices: Tensor,
        state: Tensor,
        out: Tensor,
        lower_bound: float | None = None,
        output_gate: Tensor | None = None,
        norm_weight: Tensor | None = None,
        norm_eps: float = 1e-5,
    ) -> None:
        """One token of each sequence through the convolution, Kimi delta attention and its gated norm, into `out`."""
        _, tokens, heads, size = expect("raw_g", raw_g, (1, len(x), "heads", "size"), FLOATS)
        expect("raw_beta", raw_beta, (1, tokens, heads), FLOATS)
        expect("weight", weight, (3, "taps", heads * size), FLOATS)
        expect("conv_state", conv_state, ("slots", 3 * heads * size, "columns"), FLOATS)
        expect("state_indices", state_indices, (tokens,), ("int32",))
        expect("out", out, raw_g.shape, (dtype_name(x),))
        gate_bias = shaped("dt_bias", dt_bias, (heads, size), FLOATS)
        norm_gate = None if output_gate is None else shaped("output_gate", output_gate, (tokens, heads, size), FLOATS)
        self.backend.delta_step(
            *(x, None, None, raw_g[0], raw_beta[0], state, state_indices),
            a_log=A_log,
            gate_bias=gate_bias,
            lower_bound=lower_bound,
            normalize=True,
            first_slot=1,
            conv_weight=weight.transpose(0, 1),
            conv_bias=bias,
            conv_state=conv_state.mT,
            norm_gate=norm_gate,
            norm_weight=norm_weight,
            norm_activation="sigmoid",
            norm_eps=norm_eps,
            out=out[0],
        )

    def _recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        state: Tensor | None,
        in_place: bool,
        starts: Tensor | None,
        indices: Tensor | None,
        accepted: Tensor | None,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        """The forms whose tensors start with `[batch, tokens]`."""
        if scale is not None and scale <= 0:
            raise ValueError(f"scale must be positive, got {scale}")
        if starts is not None and len(v) != 1:
            raise ValueError(f"with cu_seqlens, the batch must be 1, got {len(v)}")
        if state is None or (in_place and indices is None):
            raise ValueError("initial_state must be given, and ssm_state_indices too if it is updated in place")
        sequences, tokens = len(v) if starts is None else len(starts) - 1, len(v) * v.shape[1]
        if indices is not None:
            expect("ssm_state_indices", indices, (sequences, "columns")[: max(indices.ndim, 1)], ("int32",))
            if accepted is not None and indices.ndim == 1:
                indices = indices[:, None]
            elif accepted is None and indices.ndim == 2:
                accepted = indices.new_ones(sequences)
        if not in_place:
            state, indices, accepted = _a_slot_for_each_token(v, state, starts, indices, accepted)
        inputs = (each.flatten(0, 1) for each in (q, k, v))
        sequencing = {"slots": indices, "query_starts": starts, "accepted": accepted, "first_slot": int(in_place)}
        out, _, _ = self.backend.delta_step(*inputs, state=state, scale=scale, **sequencing, **options)
        return out.view(v.shape), state if in_place else state[:tokens]


def _a_slot_for_each_token(
    v: Tensor, state: Tensor, starts: Tensor | None, indices: Tensor | None, accepted: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A new state, slots and counts, with which speculation leaves token `t`'s state in slot `t`.

    The sequences' first states are copied after those, and are named by a column that no token reaches.
    """
    batch, length = v.shape[:2]
    numbers = numbers_below(batch if starts is None else len(starts) - 1, v)
    sources, is_live = numbers, numbers < len(state)
    if indices is not None:
        sources = indices
        if accepted is not None:
            column = (accepted - 1).clamp(0, indices.shape[1] - 1)
            sources = torch.where(column == accepted - 1, indices[numbers, column], 0)
        is_live = (sources > 0) & (sources < len(state))
    states = torch.cat([state.new_zeros(batch * length, *state.shape[1:]), state[sources * is_live]])
    firsts = numbers * length if starts is None else starts[:-1]
    targets = firsts[:, None] + numbers_below(length, v)
    slots = torch.cat([targets, torch.where(is_live, batch * length + numbers, -1)[:, None]], 1)
    return states, slots, torch.full_like(numbers, length + 1)
