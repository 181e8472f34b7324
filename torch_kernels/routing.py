"""The router. Bound by its instructions: `interop/plans/routing.py` has the schedule.

A tile is flat, with an element for each thread: given two axes, Triton would spread a token's lanes over several warps.
A tuple of tiles holds something of every expert: each lane's own, in the order of their ids.
"""

# Triton grows tuples from empty ones, and takes an annotation to mean a constant.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl
from torch import Tensor

from ..interop import polynomials
from ..interop.contracts import routing as contracts
from ..interop.contracts.routing import Scoring
from ..interop.plans import routing as routing_plan
from ..interop.plans.routing import Rule, plan_routing
from ..interop.replay import replayed
from .activation import LOG2_E, horner
from .runtime import Strided, allocate, device_of, fixed_strides, launch, strided, torch_op
from .tiles import at, await_inputs

__all__ = ["route"]

_NO_EXPERT = tl.constexpr(routing_plan.NO_EXPERT)
_UNUSABLE = tl.constexpr(routing_plan.UNUSABLE)
_MINUS_INFINITY = tl.constexpr(routing_plan.MINUS_INFINITY)
_LOG1P_RATIO = tl.constexpr(polynomials.LOG1P_RATIO)
_INF = tl.constexpr(math.inf)
# More groups than this are ranked in a loop.
_UNROLLED_GROUPS = tl.constexpr(32)


@replayed
def route(
    logits: Tensor,
    *,
    top_k: int,
    scoring: Scoring = "softmax",
    logit_scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    renormalize: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
    input_ids: Tensor | None = None,
    expert_table: Tensor | None = None,
    image_bias: Tensor | None = None,
    first_image_id: int | None = None,
    last_image_id: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_ids: Tensor | None = None,
    out_places: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Map float `[tokens, experts]` to float32 weights and int32 ids, `[tokens, top_k]`. Overwrites only the `out`s."""
    weights, ids, *_ = contracts.route(
        logits,
        top_k=top_k,
        scoring=scoring,
        logit_scale=logit_scale,
        bias=bias,
        groups=groups,
        kept_groups=kept_groups,
        renormalize=renormalize,
        eps=eps,
        scale=scale,
        is_padding=is_padding,
        input_ids=input_ids,
        expert_table=expert_table,
        image_bias=image_bias,
        first_image_id=first_image_id,
        last_image_id=last_image_id,
        out=out,
        out_ids=out_ids,
        out_places=out_places,
    )
    out, out_ids = allocate(weights, out, logits), allocate(ids, out_ids, logits)
    arrays = (logits, bias, is_padding, input_ids, expert_table, image_bias, out, out_ids, out_places)
    options = (scoring, logit_scale, groups, kept_groups, renormalize, eps, scale, first_image_id, last_image_id)
    _route(*arrays, *options, bool(batch_invariant))
    return (out, out_ids) if out_places is None else (out, out_ids, out_places)


@torch_op("out", "out_ids", "out_places")
def _route(
    logits: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    input_ids: Tensor | None,
    expert_table: Tensor | None,
    image_bias: Tensor | None,
    out: Tensor,
    out_ids: Tensor,
    out_places: Tensor | None,
    scoring: str,
    logit_scale: float,
    groups: int | None,
    kept_groups: int | None,
    renormalize: bool,
    eps: float,
    scale: float,
    first_image_id: int | None,
    last_image_id: int | None,
    batch_invariant: bool,
) -> None:
    (tokens, experts), top_k = logits.shape, out.shape[1]
    rule = Rule(
        top_k, scoring, logit_scale, groups, kept_groups, renormalize, eps, scale, first_image_id, last_image_id
    )
    plan = plan_routing(tokens, experts, rule, device_of(logits).processors, batch_invariant)
    launch(
        _route_kernel,
        (triton.cdiv(tokens, plan.rows),),
        warps=plan.warps,
        # Loads are wide only if Triton can see that the rows are aligned.
        logits=fixed_strides(logits) if logits.stride(1) == 1 else strided(logits),
        bias=strided(bias),
        image_bias=strided(image_bias),
        is_padding=strided(is_padding),
        input_ids=strided(input_ids),
        expert_table=strided(expert_table),
        out=strided(out),
        out_ids=strided(out_ids),
        out_places=strided(out_places),
        tokens=tokens,
        VOCABULARY=0 if expert_table is None else len(expert_table),
        PLAN=plan,
        RULE=rule,
    )


@triton.jit(do_not_specialize=["tokens"])
def _route_kernel(
    logits: Strided,
    bias: Strided | None,
    image_bias: Strided | None,
    is_padding: Strided | None,
    input_ids: Strided | None,
    expert_table: Strided | None,
    out: Strided,
    out_ids: Strided,
    out_places: Strided | None,
    tokens: int,
    VOCABULARY: tl.constexpr,
    PLAN: tl.constexpr,
    RULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BIASED: tl.constexpr = bias is not None or image_bias is not None
    thread = tl.arange(0, PLAN.rows * PLAN.lanes)
    row, lane = tl.program_id(0) * PLAN.rows + thread // PLAN.lanes, thread % PLAN.lanes
    # Reads are clamped, where a mask would cost an instruction for each element.
    token = tl.minimum(row, tokens - 1)
    await_inputs(PDL)

    x = _load(logits, token, lane, PLAN, RULE.logit_scale)
    biases = (0.0,) * len(x) if bias is None else _load(bias, None, lane, PLAN, 1.0)
    if is_padding is not None:
        padding = tl.load(at(is_padding, (token,)))
        # An early use. The compiler would otherwise put the load last, and wait for memory twice.
        x = (tl.where(padding, 0.0, x[0]),) + x[1:]
    if input_ids is not None:
        input_id = tl.load(at(input_ids, (token,)))
    if image_bias is not None:
        is_image = (input_id >= RULE.first_image_id) & (input_id <= RULE.last_image_id)
        image_biases, mixed = _load(image_bias, None, lane, PLAN, 1.0), ()
        for i in tl.static_range(len(x)):
            mixed += (tl.where(is_image, image_biases[i], biases[i]),)
        biases = mixed

    top = _maximum(_existing(x, -_INF, lane, PLAN), PLAN.lanes) if RULE.scoring == "softmax" else 0.0
    scores = [_score(logit, top, RULE) for logit in x]
    # Softmax's division keeps the order, so only a bias needs it before the choice.
    share = 1.0
    if RULE.scoring == "softmax" and (BIASED or not RULE.cancels_total):
        total = _total(_existing(scores, 0.0, lane, PLAN), PLAN.lanes)
        share = 1 / tl.where(total > 0, total, 1.0)

    if expert_table is None or image_bias is not None:
        keys, merits = _keys(x, scores, share, biases, BIASED, RULE)
        is_kept = True
        if RULE.groups is not None:
            is_kept, falls_back = _best_groups(_existing(merits, _NO_EXPERT, lane, PLAN), lane, BIASED, PLAN, RULE)
        keys = _existing(keys, _NO_EXPERT, lane, PLAN)
        if PLAN.sorts:
            best, ids = _choose_sorted(keys, is_kept, lane, PLAN, RULE.top_k)
        else:
            best, ids = _choose_scanning(keys, is_kept, lane, PLAN, RULE.top_k)
    if expert_table is not None:
        known = (input_id >= 0) & (input_id < VOCABULARY) & (lane < RULE.top_k)
        listed = tl.load(at(expert_table, (input_id, lane)), known, other=-1)
        listed = tl.where((listed >= 0) & (listed < PLAN.experts), listed, -1).to(tl.int32)
        ids = listed if image_bias is None else tl.where(is_image, ids, listed)

    if expert_table is None and not BIASED and not RULE.demotes:
        weights = best.to(tl.float32, bitcast=True)
    else:
        # Scoring the chosen logits again is cheaper than carrying every score through the sort.
        chosen = tl.load(at(logits, (token, tl.maximum(ids, 0)))).to(tl.float32) * RULE.logit_scale
        weights = _score(chosen, top, RULE)
        weights = tl.where(_is_usable(chosen, weights, RULE) & (lane < RULE.top_k) & (ids >= 0), weights, 0.0)
    weights *= share
    if RULE.renormalize:
        total = _reduce_lanes("sum", weights, PLAN.choice_lanes) + RULE.eps
        weights /= tl.where(total == 0, 1.0, total)
    weights *= RULE.scale

    if RULE.groups is not None:
        weights, ids = tl.where(falls_back, 1 / RULE.top_k, weights), tl.where(falls_back, lane, ids)
    if is_padding is not None:
        weights, ids = tl.where(padding, 0.0, weights), tl.where(padding, -1, ids)
    inside = (row < tokens) & (lane < RULE.top_k)
    tl.store(at(out, (row, lane)), weights, inside)
    tl.store(at(out_ids, (row, lane)), ids, inside)
    if out_places is not None:
        tl.store(at(out_places, (row, lane)), lane * tokens + row, inside)


@triton.jit
def _first_id(lane: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.is_full:
        first = lane * PLAN.depth
    else:
        first = lane // PLAN.group_lanes * PLAN.group_size + lane % PLAN.group_lanes * PLAN.depth
    return first


@triton.jit
def _load(
    array: Strided, token: tl.tensor | None, lane: tl.tensor, PLAN: tl.constexpr, SCALE: tl.constexpr
) -> tl.tuple:
    """Each lane's elements of its token's row, or of a vector, in float32."""
    DEPTH: tl.constexpr = PLAN.depth
    RUN: tl.constexpr = PLAN.run
    way, tiles = tl.arange(0, RUN)[None, :], ()
    for start in tl.static_range(0, DEPTH, RUN):
        first = _first_id(lane, PLAN) + start
        if not PLAN.is_full:
            first = tl.minimum(first, PLAN.experts - RUN)
        column = first[:, None] + way
        run = tl.load(at(array, (column,) if token is None else (token[:, None], column))).to(tl.float32) * SCALE
        for i in tl.static_range(RUN):
            # A run is in one thread's registers, so this compiles to nothing.
            tiles += (tl.sum(tl.where(way == i, run.to(tl.int32, bitcast=True), 0), 1).to(tl.float32, bitcast=True),)
    return tiles


@triton.jit
def _existing(tiles: tl.tuple, OTHERWISE: tl.constexpr, lane: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Put `OTHERWISE` in the places that have no expert."""
    if not PLAN.is_full:
        in_group = lane // PLAN.group_lanes < PLAN.experts // PLAN.group_size
        owned, masked = tl.where(in_group, PLAN.group_size - lane % PLAN.group_lanes * PLAN.depth, 0), ()
        for i in tl.static_range(len(tiles)):
            masked += (tl.where(i < owned, tiles[i], OTHERWISE),)
        tiles = masked
    return tiles


@triton.jit
def _reduce_lanes(KIND: tl.constexpr, tile: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Give each lane the reduction of its aligned run of `SPAN` lanes."""
    runs = tile.reshape(tile.shape[0] // SPAN, SPAN)
    if KIND == "sum":
        reduced = tl.sum(runs, 1, keep_dims=True)
    elif KIND == "max":
        reduced = tl.max(runs, 1, keep_dims=True)
    else:
        reduced = tl.min(runs, 1, keep_dims=True)
    return reduced.broadcast_to(runs.shape).reshape(tile.shape)


@triton.jit
def _total(tiles: tl.tuple, LANES: tl.constexpr) -> tl.tensor:
    total = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i]
    return _reduce_lanes("sum", total, LANES)


@triton.jit
def _maximum(x: tl.tuple, LANES: tl.constexpr) -> tl.tensor:
    """Each token's largest logit, or NaN if its softmax is not defined."""
    top = x[0]
    for i in tl.static_range(1, len(x)):
        top = tl.maximum(top, x[i], tl.PropagateNan.ALL)
    top = _float_of(_reduce_lanes("max", _key_of(tl.where(top < _INF, top, _INF)), LANES))
    return tl.where(top < _INF, top, float("nan"))


@triton.jit
def _keys(
    x: tl.tuple, scores: tl.tuple, share: tl.tensor, biases: tl.tuple, BIASED: tl.constexpr, RULE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The keys by which experts are chosen, and those that count toward their groups' scores."""
    keys, merits = (), ()
    for i in tl.static_range(len(x)):
        usable = _is_usable(x[i], scores[i], RULE)
        merit = scores[i] if RULE.demotes else tl.where(usable, scores[i], 0.0)
        if BIASED:
            merit = merit * share + biases[i]
        if RULE.demotes:
            merits += (_key_of(_nan_lowest(merit)),)
            keys += (tl.where(usable, merits[i], _UNUSABLE),)
        else:
            keys += (_key_of(merit) if BIASED else merit.to(tl.int32, bitcast=True),)
    return keys, merits


@triton.jit
def _best_groups(
    merits: tl.tuple, lane: tl.tensor, SUMMED: tl.constexpr, PLAN: tl.constexpr, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each lane's group is kept, and whether its token keeps one that scores -inf."""
    SPAN: tl.constexpr = PLAN.group_lanes
    first, second = merits[0], tl.full(lane.shape, _NO_EXPERT, tl.int32)
    for i in tl.static_range(1, len(merits)):
        first, second = tl.maximum(first, merits[i]), tl.maximum(second, tl.minimum(first, merits[i]))
    score = _reduce_lanes("max", first, SPAN)
    if SUMMED:
        repeated = _reduce_lanes("sum", (first == score).to(tl.int32), SPAN) > 1
        second = tl.where(repeated, score, _reduce_lanes("max", tl.where(first == score, second, first), SPAN))
        score = _key_of(_nan_lowest(_float_of(score) + _float_of(second)))

    group = lane // SPAN
    is_kept = group < RULE.groups
    if RULE.kept_groups != RULE.groups:
        # Unlike a choice for each kept group, these reductions do not wait for each other.
        ahead = tl.zeros_like(lane)
        for other in tl.range(RULE.groups, loop_unroll_factor=RULE.groups if RULE.groups <= _UNROLLED_GROUPS else 1):
            theirs = _reduce_lanes("max", tl.where(group == other, score, _NO_EXPERT), PLAN.lanes)
            ahead += (theirs + (other < group).to(tl.int32) > score).to(tl.int32)
        is_kept &= ahead < RULE.kept_groups
    lost = (is_kept & (score == _MINUS_INFINITY)).to(tl.int32)
    return is_kept, (lost if RULE.groups == 1 else _reduce_lanes("max", lost, PLAN.lanes)) > 0


@triton.jit
def _sorted(keys: tl.tuple, first_id: tl.tensor, TOP_K: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Each lane's best keys and their ids. An insertion sort keeps equal keys in the order of their ids."""
    queue, ids = (), ()
    for i in tl.static_range(len(keys)):
        key, id_, behind, behind_ids = keys[i], first_id + i, (), ()
        for j in tl.static_range(len(queue) - 1, -1, -1):
            passes = key > queue[j]
            if j + 1 < TOP_K:
                behind = (tl.minimum(key, queue[j]),) + behind
                behind_ids = (tl.where(passes, ids[j], id_),) + behind_ids
            key, id_ = tl.maximum(key, queue[j]), tl.where(passes, id_, ids[j])
        queue, ids = (key,) + behind, (id_,) + behind_ids
    return queue, ids


@triton.jit
def _choose_sorted(
    keys: tl.tuple, is_kept: tl.tensor, lane: tl.tensor, PLAN: tl.constexpr, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The best keys and their ids, one in each of the first lanes. The other lanes hold 0."""
    queue, ids = _sorted(keys, _first_id(lane, PLAN), TOP_K)
    queue = (tl.where(is_kept, queue[0], _NO_EXPERT),) + queue[1:]
    bests, winners = tl.zeros_like(lane), tl.zeros_like(lane)
    for choice in tl.static_range(TOP_K):
        best = _reduce_lanes("max", queue[0], PLAN.lanes)
        winner = _reduce_lanes("min", tl.where(queue[0] == best, ids[0], PLAN.experts), PLAN.lanes)
        bests, winners = tl.where(lane == choice, best, bests), tl.where(lane == choice, winner, winners)
        won, moved, moved_ids = ids[0] == winner, (), ()
        for i in tl.static_range(min(len(queue), TOP_K - choice - 1)):
            moved += (tl.where(won, queue[i + 1] if i + 1 < len(queue) else _NO_EXPERT, queue[i]),)
            moved_ids += (tl.where(won, ids[i + 1], ids[i]) if i + 1 < len(queue) else ids[i],)
        queue, ids = moved, moved_ids
    return bests, winners


@triton.jit
def _choose_scanning(
    keys: tl.tuple, is_kept: tl.tensor, lane: tl.tensor, PLAN: tl.constexpr, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `_choose_sorted`, in a loop."""
    first_id, keys = _first_id(lane, PLAN), [tl.where(is_kept, key, _NO_EXPERT) for key in keys]
    bests, winners = tl.zeros_like(lane), tl.zeros_like(lane)
    for choice in range(TOP_K):
        best, place, left = keys[0], PLAN.experts, ()
        for i in tl.static_range(1, len(keys)):
            best = tl.maximum(best, keys[i])
        best = _reduce_lanes("max", best, PLAN.lanes)
        for i in tl.static_range(len(keys) - 1, -1, -1):
            place = tl.where(keys[i] == best, i, place)
        winner = _reduce_lanes("min", first_id + place, PLAN.lanes)
        for i in tl.static_range(len(keys)):
            left += (tl.where(winner - first_id == i, _NO_EXPERT, keys[i]),)
        keys, bests, winners = left, tl.where(lane == choice, best, bests), tl.where(lane == choice, winner, winners)
    return bests, winners


@triton.jit
def _score(x: tl.tensor, top: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    """For softmax, not yet divided by the total."""
    if RULE.scoring == "softmax":
        x = tl.exp2((x - top) * LOG2_E)
    elif RULE.scoring == "sigmoid":
        x = 1 / (1 + tl.exp2(x * -LOG2_E))
    elif RULE.scoring == "softplus_sqrt":
        small = tl.exp2(tl.abs(x) * -LOG2_E)
        x = tl.sqrt(tl.maximum(x, 0.0, tl.PropagateNan.ALL) + small * horner(_LOG1P_RATIO, small))
    return x


@triton.jit
def _is_usable(x: tl.tensor, score: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    return (tl.abs(x) if RULE.demotes and RULE.scoring != "softmax" else score) < _INF


@triton.jit
def _nan_lowest(x: tl.tensor) -> tl.tensor:
    return tl.where(x > -_INF, x, -_INF)


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    return _mirrored(x.to(tl.int32, bitcast=True))


@triton.jit
def _float_of(key: tl.tensor) -> tl.tensor:
    return _mirrored(key).to(tl.float32, bitcast=True)


@triton.jit
def _mirrored(bits: tl.tensor) -> tl.tensor:
    """Between sign and magnitude and two's complement, either way. Both zeros become 0."""
    return tl.where(bits < 0, _NO_EXPERT - bits, bits)
