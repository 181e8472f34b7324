"""Finds the sequences in a dense mask, so that padding, packing, windows and chunks need no code each."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Packing(NamedTuple):
    """The batch rows and places of the queries and keys that take part, and `ragged_attention`'s view of them."""

    queries: tuple[Tensor, ...]
    keys: tuple[Tensor, ...]
    query_starts: Tensor
    key_starts: Tensor
    causal: bool
    window: int | None = None
    lookahead: int | None = None


# A model gives all its layers the same mask or two, so each is read once.
_known = WeakIdKeyDictionary()


@torch.compiler.disable
def packing_of(mask: Tensor, batch: int, queries: int, keys: int) -> Packing:
    """Describe a `[batch, 1, queries, keys]` mask exactly, or raise. Reading a new one waits for the GPU."""
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(f"attention_mask must have shape [batch, 1, queries, keys], got {list(mask.shape)}")
    seen = mask[:, 0, :, :keys]
    known, sizes, packing = _known.get(mask, (None, None, None))
    # A tensor of inference mode does not count its writes, so a copy has to show that it is unchanged.
    if sizes == (batch, queries, keys) and (
        torch.equal(known, seen) if mask.is_inference() else known == mask._version
    ):
        return packing
    packing = _describe(_as_bool(seen).expand(batch, queries, keys))
    _known[mask] = seen.clone() if mask.is_inference() else mask._version, (batch, queries, keys), packing
    return packing


def _as_bool(mask: Tensor) -> Tensor:
    if not mask.is_floating_point():
        return mask.bool()
    if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        raise NotImplementedError("Gemel's attention does not support an attention_mask that adds a bias")
    return mask == 0


def _describe(seen: Tensor) -> Packing:
    is_read, counts = seen.any(1), seen.sum(2)
    queries, keys = counts.nonzero(as_tuple=True), is_read.nonzero(as_tuple=True)
    # Each query's first key and the one after its last, among the keys that are read, laid end to end.
    ranks, marks = is_read.flatten().cumsum(0).view_as(is_read), seen.view(torch.uint8)
    low = ranks.gather(1, marks.argmax(2))[queries] - 1
    high = ranks.gather(1, seen.shape[2] - 1 - marks.flip(2).argmax(2))[queries]

    # A sequence begins where a query shares no key with the one before.
    begins = low >= torch.cat([high.new_zeros(1), high])[:-1]
    firsts, owner = begins.nonzero()[:, 0], begins.cumsum(0) - 1
    query_starts = torch.cat([firsts, firsts.new_tensor([len(low)])])
    key_starts = torch.cat([low[firsts], low.new_tensor([len(keys[0])])])
    start, end = key_starts[owner], key_starts[owner + 1]
    position = end - query_starts[owner + 1] + torch.arange(len(low), device=low.device)

    # A limit that hides nothing is left out, since each value of it compiles a kernel.
    window = None if torch.equal(low, start) else int((position + 1 - low).max())
    ahead = int((high - 1 - position).max()) if len(low) else 0
    lookahead = None if ahead == 0 or torch.equal(high, end) else ahead
    first = start if window is None else torch.maximum(start, position + 1 - window)
    last = torch.minimum(end, position + 1 + ahead)
    if not (torch.equal(low, first) and torch.equal(high, last) and torch.equal(high - low, counts[queries])):
        raise NotImplementedError(
            "Gemel's attention needs an attention_mask made of sequences that are all causal or all bidirectional, "
            "with at most one window"
        )
    return Packing(queries, keys, query_starts.int(), key_starts.int(), ahead == 0, window, lookahead)
