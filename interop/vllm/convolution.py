"""vLLM's names for the causal convolution. They put channels before taps and columns, and name a null slot."""

from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, dtype_name, expect
from .family import Family, numbers_below

REPLACES = {"causal_conv": ("causal_conv1d_fn", "causal_conv1d_update")}


class ConvolutionOps(Family):
    def causal_conv1d_fn(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        conv_states: Tensor,
        query_start_loc: Tensor,
        cache_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        activation: str | None = "silu",
        pad_slot_id: int = -1,
        null_block_id: int = 0,
        metadata: Any = None,
        validate_data: bool = False,
    ) -> Tensor:
        """Return the convolution of `x` `[channels, tokens]`, and update `conv_states`. Null sequences give 0."""
        expect("x", x, ("channels", "tokens"), FLOATS)
        slots = _slots(cache_indices, len(query_start_loc) - 1, null_block_id, x)
        out: Tensor
        out, _ = self.backend.causal_conv(
            x.T,
            **_operands(weight, bias, conv_states, activation),
            slots=slots,
            query_starts=query_start_loc,
            has_state=torch.zeros_like(slots) if has_initial_state is None else has_initial_state,
        )
        return out.T

    def causal_conv1d_update(
        self,
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: bool | str | None = None,
        conv_state_indices: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        query_start_loc: Tensor | None = None,
        max_query_len: int = -1,
        null_block_id: int = 0,
        validate_data: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Convolve the next tokens into `out`, or into `x` if it has the state's dtype. Null rows keep their values."""
        is_batched = x.ndim == 3 and query_start_loc is None
        shape = expect("x", x, ("sequences", "channels", "tokens") if is_batched else ("tokens", "channels"), FLOATS)
        if out is None:
            out = x if x.dtype == conv_state.dtype else x.clone()
        expect("out", out, shape, (dtype_name(x),))
        sequences = len(x) if query_start_loc is None else len(query_start_loc) - 1
        slots = _slots(conv_state_indices, sequences, null_block_id, x)
        result, _ = self.backend.causal_conv(
            x.mT.flatten(0, 1) if is_batched else x,
            **_operands(weight, bias, conv_state, activation),
            slots=slots,
            query_starts=query_start_loc,
            accepted=num_accepted_tokens,
        )
        is_live = slots >= 0
        if query_start_loc is not None:
            owners = torch.bucketize(
                torch.arange(len(x), device=x.device), query_start_loc[1:].contiguous(), right=True
            )
            is_live = torch.cat([is_live, is_live.new_zeros(1)])[owners]
        if is_batched:
            result, is_live = result.view(shape[0], shape[2], shape[1]).mT, is_live[:, None]
        return torch.where(is_live[:, None], result, out, out=out)


def _slots(indices: Tensor | None, sequences: int, null: int, like: Tensor) -> Tensor:
    """Without indices, each sequence has the slot of its own number, and none is null."""
    if indices is None:
        return numbers_below(sequences, like)
    return indices.masked_fill(indices == null, -1)


def _operands(weight: Tensor, bias: Tensor | None, state: Tensor, activation: bool | str | None) -> dict[str, Any]:
    channels, _ = expect("weight", weight, ("channels", "taps"), FLOATS)
    expect("the convolution's state", state, ("slots", channels, "columns"), FLOATS)
    chosen = "silu" if activation in (True, "swish") else activation or None
    return {"weight": weight.T, "bias": bias, "state": state.mT, "activation": chosen}
