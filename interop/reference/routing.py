"""The router, in NumPy."""

import numpy as np

from ..contracts import routing as contract
from ..contracts.routing import Scoring
from .activation import sigmoid
from .precision import Array, rounded, widened

__all__ = ["route"]


@np.errstate(all="ignore")
def route(
    logits: Array,
    *,
    top_k: int,
    scoring: Scoring = "softmax",
    logit_scale: float = 1.0,
    bias: Array | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    renormalize: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
    is_padding: Array | None = None,
    input_ids: Array | None = None,
    expert_table: Array | None = None,
    image_bias: Array | None = None,
    first_image_id: int | None = None,
    last_image_id: int | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    out_ids: Array | None = None,
    out_places: Array | None = None,
) -> tuple[Array, ...]:
    """See `contracts.routing.route`."""
    contract.route(**locals())
    tokens, experts = logits.shape
    x = widened(logits) * logit_scale
    # Experts tie where their float32 scores do, as saturated sigmoids all do.
    scores = rounded(_scores(x, scoring), np.float32)
    if groups is None and scoring != "none":
        scores = np.where(np.isfinite(scores), scores, np.float32(0))
        usable = np.ones(scores.shape, bool)
    else:
        usable = np.isfinite(scores if scoring == "softmax" else x)

    merits = scores if bias is None else scores + bias.astype(np.float32)
    is_image = np.zeros((tokens, 1), bool)
    if input_ids is not None and image_bias is not None:
        is_image = ((input_ids >= first_image_id) & (input_ids <= last_image_id))[:, None]
        merits = np.where(is_image, scores + image_bias.astype(np.float32), merits)
    kept, falls_back = np.ones(scores.shape, bool), np.zeros(tokens, bool)
    if groups is not None and kept_groups is not None:
        kept, falls_back = _best_groups(merits, groups, kept_groups, summed=1 if bias is None else 2)
    # A stable sort, by its last key first.
    ids = np.lexsort((np.where(usable, -merits, 0), ~usable, ~kept))[:, :top_k]
    if input_ids is not None and expert_table is not None:
        ids = np.where(is_image, ids, _looked_up(expert_table, input_ids, experts))

    weights = np.where(ids < 0, 0, np.take_along_axis(widened(np.where(usable, scores, 0)), ids, 1))
    if renormalize:
        total = weights.sum(1, keepdims=True) + eps
        weights /= np.where(total == 0, 1, total)
    weights *= scale
    weights[falls_back], ids[falls_back] = 1 / top_k, np.arange(top_k)
    if is_padding is not None:
        weights[is_padding], ids[is_padding] = 0, -1
    results = rounded(weights, np.float32), ids.astype(np.int32)
    places = np.arange(tokens * top_k, dtype=np.int32).reshape(top_k, tokens).T.copy()
    return results if out_places is None else (*results, places)


def _scores(x: Array, scoring: Scoring) -> Array:
    match scoring:
        case "softmax":
            powers = np.exp(x - x.max(1, keepdims=True))
            return powers / powers.sum(1, keepdims=True)
        case "sigmoid":
            return sigmoid(x)
        case "softplus_sqrt":
            return np.sqrt(np.logaddexp(0, x))
        case "none":
            return x


def _best_groups(merits: Array, groups: int, kept_groups: int, summed: int) -> tuple[Array, Array]:
    """Which experts are in a kept group, and which tokens keep one that scores -inf."""
    tokens, experts = merits.shape
    members = np.sort(np.fmax(merits, -np.inf).reshape(tokens, groups, experts // groups))
    group_scores = np.fmax(members[:, :, -summed:].sum(2), -np.inf)
    kept = np.argsort(np.argsort(-group_scores, stable=True)) < kept_groups
    return kept.repeat(experts // groups, 1), (kept & (group_scores == -np.inf)).any(1)


def _looked_up(table: Array, input_ids: Array, experts: int) -> Array:
    known = (input_ids >= 0) & (input_ids < len(table))
    ids = table[np.where(known, input_ids, 0)]
    return np.where(known[:, None] & (ids >= 0) & (ids < experts), ids, -1)
