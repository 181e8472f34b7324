"""transformers' attention over padded batches, as `ragged_attention`."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

from ..contracts import Ops
from .masks import Packing, packing_of

# Some models pass these, and each would change the result.
_UNSUPPORTED = ("position_bias", "indices", "block_indices", "head_mask", "cache")


def make_mask(**given: Any) -> Tensor | None:
    """The mask of "sdpa", in which a padding token of self-attention also sees nothing."""
    mask, padding = sdpa_mask(**given), given.get("attention_mask")
    # A bidirectional mask with no window may be cross-attention's, whose padding is only that of the keys.
    if mask is None or padding is None or ("allow_is_bidirectional_skip" in given and not given.get("local_size")):
        return mask
    queries = torch.arange(given["q_length"], device=mask.device) + given.get("q_offset", 0)
    padding = prepare_padding_mask(padding, given["kv_length"], given.get("kv_offset", 0))
    assert padding is not None
    return mask & padding[:, None, queries, None]


def attend(
    backend: Ops,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`. A query that sees nothing gives 0."""
    refused = [name for name in _UNSUPPORTED if others.get(name) is not None]
    if refused := refused + ["dropout"] * (dropout > 0) + ["output_attentions"] * bool(others.get("output_attentions")):
        raise NotImplementedError(f"Gemel's attention does not support {', '.join(refused)}")
    # Under autocast, a rotation leaves queries and keys wider than the values.
    q, k, v = (each.to(value.dtype).transpose(1, 2) for each in (query, key, value))
    (batch, queries), keys = q.shape[:2], k.shape[1]

    def run(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
        sight = {"causal": packing.causal, "window": packing.window, "lookahead": packing.lookahead}
        scoring = {"scale": scaling, "soft_cap": softcap, "sinks": s_aux}
        return backend.ragged_attention(q, k, v, packing.query_starts, packing.key_starts, **sight, **scoring)

    if attention_mask is None:
        causal = queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        # With no mask, a causal query is counted from the first key. Any further keys are an empty static cache.
        keys = queries if causal else keys
        rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        # Dense, because a kernel is compiled for the strides of its keys.
        k, v = (each[:, :keys].contiguous().flatten(0, 1) for each in (k, v))
        out = run(q.flatten(0, 1), k, v, Packing((), (), rows * queries, rows * keys, causal))
        return out.unflatten(0, (batch, queries)), None

    packing = packing_of(attention_mask, batch, queries, keys)
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    out[packing.queries] = run(q[packing.queries], k[packing.keys], v[packing.keys], packing)
    return out, None
