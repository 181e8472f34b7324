"""The router. Bound by its instructions: `interop/plans/routing.py` has the schedule."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..interop import polynomials
from ..interop.contracts import routing as contracts
from ..interop.contracts.routing import Scoring
from ..interop.plans.routing import MINUS_INFINITY, NO_EXPERT, UNUSABLE, RoutingPlan, Rule, plan_routing
from .activation import horner
from .targets import dispatch
from .targets.base import Block, Listed, Program, Ref, Scalar, Target, iota, output_buffer
from .targets.lanes import load_columns, reduce_lanes, take_columns, take_rows

__all__ = ["route"]

# More groups than this are ranked in a loop.
_UNROLLED_GROUPS = 32
_INVARIANT_ROWS = 16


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
    """Map float `[tokens, experts]` to float32 weights and int32 ids, `[tokens, top_k]`. Overwrites only the `out`s."""
    results = contracts.route(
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
    rule = Rule(
        top_k, scoring, logit_scale, groups, kept_groups, renormalize, eps, scale, first_image_id, last_image_id
    )
    arrays = (logits, bias, is_padding, input_ids, expert_table, image_bias, out, out_ids, out_places)
    return dispatch(_route, results, *arrays, rule=rule, batch_invariant=batch_invariant)


def _route(
    target: Target,
    logits: Array,
    bias: Array | None,
    is_padding: Array | None,
    input_ids: Array | None,
    table: Array | None,
    image_bias: Array | None,
    out: Array | None,
    out_ids: Array | None,
    out_places: Array | None,
    *,
    rule: Rule,
    batch_invariant: bool,
) -> list[Array | None]:
    tokens, experts = logits.shape
    listed_ids = None
    if target.is_gpu:
        plan = plan_routing(tokens, experts, rule, target.processors, batch_invariant)
    else:
        # XLA picks the order of a sum by the tile's size.
        rows = _INVARIANT_ROWS if batch_invariant else target.rows_per_program(tokens, max(experts, 128))
        group_size = experts // (rule.groups or 1)
        plan = RoutingPlan(
            experts, group_size, rows, lanes=experts, group_lanes=group_size, choice_lanes=experts, sorts=False
        )
        if input_ids is not None and table is not None:
            listed_ids = jnp.pad(input_ids, (0, -tokens % rows))

    def by_token(array: Array | None) -> Block | None:
        return None if array is None else Block(array[:, None], (plan.rows, 1), lambda i, *_: (i, 0))

    def by_expert(array: Array | None) -> Block | None:
        return None if array is None else Block(array[None], (1, experts), lambda *_: (0, 0))

    def by_route(array: Array | None, dtype: type) -> Block:
        return Block(output_buffer(array, (tokens, rule.top_k), dtype), (plan.rows, rule.top_k), lambda i, *_: (i, 0))

    def route_kernel(p: Program, *refs: Ref) -> None:
        _Router(p, plan, rule).run(tokens, *refs)

    return target.launch(
        route_kernel,
        grid=(pl.cdiv(tokens, plan.rows),),
        tile=(plan.rows, min(plan.lanes, 128)),
        scalars=[listed_ids],
        inputs=[
            Block(logits, (plan.rows, experts), lambda i, *_: (i, 0)),
            by_expert(bias),
            by_expert(image_bias),
            by_token(is_padding),
            by_token(input_ids),
            None if table is None else Block(table),
        ],
        outputs=[
            by_route(out, jnp.float32),
            by_route(out_ids, jnp.int32),
            None if out_places is None else by_route(out_places, jnp.int32),
        ],
    )


class _Router:
    """One program. A list of tiles holds something of every expert: each lane's own, in the order of their ids."""

    def __init__(self, p: Program, plan: RoutingPlan, rule: Rule) -> None:
        self.p, self.plan, self.rule = p, plan, rule
        self.shape = (plan.rows, plan.lanes)
        self.lane = iota(self.shape, 1)
        self.group = lax.div(self.lane, plan.group_lanes)
        self.member = lax.rem(self.lane, plan.group_lanes) * plan.depth
        self.first_id = self.lane * plan.depth if plan.is_full else self.group * plan.group_size + self.member

    def run(
        self,
        tokens: int,
        listed_ids: Ref,
        logits: Ref,
        bias: Ref,
        image_bias: Ref,
        is_padding: Ref,
        input_ids: Ref,
        table: Ref,
        out: Ref,
        out_ids: Ref,
        out_places: Ref,
    ) -> None:
        p, plan, rule, lane = self.p, self.plan, self.rule, self.lane
        x = [self.scaled(tile) for tile in self.load(logits)]
        biases = None if bias is None else self.load(bias)
        input_id = None if input_ids is None else p.load(input_ids, self.shape)
        padding = None
        if is_padding is not None:
            # Pallas-Triton's interpreter loads bools as integers.
            padding = p.load(is_padding, self.shape).astype(jnp.int32) != 0
            # An early use. The compiler would otherwise put the load last, and wait for memory twice.
            x[0] = jnp.where(padding, 0, x[0])
        is_image = None
        if input_id is not None and image_bias is not None:
            assert rule.first_image_id is not None and rule.last_image_id is not None
            is_image = (input_id >= rule.first_image_id) & (input_id <= rule.last_image_id)
            others: Sequence[Array | int] = biases or [0] * plan.depth
            biases = [jnp.where(is_image, *pair) for pair in zip(self.load(image_bias), others, strict=True)]

        top = self.maximum(x) if rule.scoring == "softmax" else None
        scores = [_score(rule, tile, top) for tile in x]
        # Softmax's division keeps the order, so only a bias needs it before the choice.
        share = None
        if top is not None and (biases or not rule.cancels_total):
            total = reduce_lanes(p, "sum", functools.reduce(jnp.add, self.existing(scores, 0)))
            share = 1 / jnp.where(total > 0, total, 1)

        falls_back = None
        if table is None or is_image is not None:
            keys, merits = self.keys(x, scores, share, biases)
            kept, falls_back = self.best_groups(merits, summed=bool(biases)) if rule.groups else (None, None)
            best, ids = (self.choose_sorted if plan.sorts else self.choose_scanning)(keys, kept)
        if table is not None:
            assert input_id is not None
            listed = take_rows(p, table, input_id, Listed(listed_ids, p.ids[0] * plan.rows, plan.rows, table.shape[0]))
            known = (input_id >= 0) & (input_id < table.shape[0]) & (listed >= 0) & (listed < plan.experts)
            listed = jnp.where(known, listed, -1)
            ids = listed if is_image is None else jnp.where(is_image, ids, listed)

        if table is None and not biases and not rule.demotes:
            weights = lax.bitcast_convert_type(best, jnp.float32)
        else:
            # Scoring the chosen logits again is cheaper than carrying every score through the sort.
            chosen = self.scaled(take_columns(p, logits, jnp.maximum(ids, 0), rule.top_k))
            weights = _score(rule, chosen, top)
            weights = jnp.where(_is_usable(rule, chosen, weights) & (lane < rule.top_k) & (ids >= 0), weights, 0)
        weights = weights if share is None else weights * share
        if rule.renormalize:
            total = reduce_lanes(p, "sum", weights, plan.choice_lanes) + rule.eps
            weights /= jnp.where(total == 0, 1, total)
        weights *= rule.scale

        if falls_back is not None:
            weights, ids = jnp.where(falls_back, 1 / rule.top_k, weights), jnp.where(falls_back, lane, ids)
        if padding is not None:
            weights, ids = jnp.where(padding, 0, weights), jnp.where(padding, -1, ids)
        p.store(out, weights)
        p.store(out_ids, ids)
        if out_places is not None:
            p.store(out_places, lane * tokens + p.ids[0] * plan.rows + iota(self.shape, 0))

    def load(self, ref: Ref) -> list[Array]:
        run = self.plan.run
        runs = (load_columns(self.p, ref, self.first_id + i, run) for i in range(0, self.plan.depth, run))
        return [tile.astype(jnp.float32) for tiles in runs for tile in tiles]

    def scaled(self, logits: Array) -> Array:
        return logits if self.rule.logit_scale == 1 else logits * self.rule.logit_scale

    def existing(self, tiles: list[Array], otherwise: float) -> list[Array]:
        """Put `otherwise` in the places that have no expert."""
        plan = self.plan
        if plan.is_full:
            return tiles
        owned = jnp.where(self.group < (self.rule.groups or 1), plan.group_size - self.member, 0)
        return [jnp.where(i < owned, tile, otherwise) for i, tile in enumerate(tiles)]

    def maximum(self, x: list[Array]) -> Array:
        """Each token's largest logit, or NaN if its softmax is not defined."""
        top = functools.reduce(jnp.maximum, self.existing(x, -jnp.inf))
        top = _float_of(reduce_lanes(self.p, "max", _key_of(jnp.where(top < jnp.inf, top, jnp.inf))))
        return jnp.where(top < jnp.inf, top, jnp.nan)

    def keys(
        self, x: list[Array], scores: list[Array], share: Array | None, biases: list[Array] | None
    ) -> tuple[list[Array], list[Array]]:
        """The keys by which experts are chosen, and those that count toward their groups' scores."""
        keys, merits = [], []
        for i, (logit, score) in enumerate(zip(x, scores, strict=True)):
            usable = _is_usable(self.rule, logit, score)
            merit = score if self.rule.demotes else jnp.where(usable, score, 0)
            if biases:
                merit = (merit if share is None else merit * share) + biases[i]
            if self.rule.demotes:
                merits.append(_key_of(_nan_lowest(merit)))
                keys.append(jnp.where(usable, merits[-1], UNUSABLE))
            else:
                keys.append(_key_of(merit) if biases else lax.bitcast_convert_type(merit, jnp.int32))
        return self.existing(keys, NO_EXPERT), self.existing(merits, NO_EXPERT)

    def best_groups(self, merits: list[Array], *, summed: bool) -> tuple[Array, Array]:
        """Whether each lane's group is kept, and whether its token keeps one that scores -inf."""
        p, span, group = self.p, self.plan.group_lanes, self.group
        groups, kept_groups = self.rule.groups or 1, self.rule.kept_groups or 1
        first, second = merits[0], jnp.full(self.shape, NO_EXPERT)
        for merit in merits[1:]:
            first, second = jnp.maximum(first, merit), jnp.maximum(second, jnp.minimum(first, merit))
        score = reduce_lanes(p, "max", first, span)
        if summed:
            repeated = reduce_lanes(p, "sum", (first == score).astype(jnp.int32), span) > 1
            second = jnp.where(repeated, score, reduce_lanes(p, "max", jnp.where(first == score, second, first), span))
            score = _key_of(_nan_lowest(_float_of(score) + _float_of(second)))

        def count_if_ahead(other: Scalar, ahead: Array) -> Array:
            theirs = reduce_lanes(p, "max", jnp.where(group == other, score, NO_EXPERT))
            return ahead + (theirs + (group > other).astype(jnp.int32) > score).astype(jnp.int32)

        # Unlike a choice for each kept group, these reductions do not wait for each other.
        is_kept = group < groups
        if kept_groups < groups:
            if groups <= _UNROLLED_GROUPS:
                ahead = functools.reduce(lambda ahead, other: count_if_ahead(other, ahead), range(groups), group * 0)
            else:
                ahead = lax.fori_loop(0, groups, count_if_ahead, group * 0)
            is_kept &= ahead < kept_groups
        lost = (is_kept & (score == MINUS_INFINITY)).astype(jnp.int32)
        return is_kept, (lost if groups == 1 else reduce_lanes(p, "max", lost)) > 0

    def choose_sorted(self, keys: list[Array], kept: Array | None) -> tuple[Array, Array]:
        """The best keys and their ids, one in each of the first lanes. The other lanes hold 0."""
        top_k = self.rule.top_k
        # An insertion sort, which keeps equal keys in the order of their ids.
        queue: list[tuple[Array, Array]] = []
        for i, key in enumerate(keys):
            queue.append((key, self.first_id + i))
            for at in reversed(range(1, len(queue))):
                (key_a, id_a), (key_b, id_b) = queue[at - 1 : at + 1]
                passes = key_b > key_a
                queue[at - 1] = jnp.maximum(key_a, key_b), jnp.where(passes, id_b, id_a)
                queue[at] = jnp.minimum(key_a, key_b), jnp.where(passes, id_a, id_b)
            del queue[top_k:]
        if kept is not None:
            queue[0] = jnp.where(kept, queue[0][0], NO_EXPERT), queue[0][1]

        bests = ids = self.lane * 0
        for choice in range(top_k):
            head, head_id = queue[0]
            best = reduce_lanes(self.p, "max", head)
            winner = reduce_lanes(self.p, "min", jnp.where(head == best, head_id, self.plan.experts))
            bests, ids = jnp.where(self.lane == choice, best, bests), jnp.where(self.lane == choice, winner, ids)
            won, behind = head_id == winner, [*queue[1:], (jnp.full(self.shape, NO_EXPERT), queue[-1][1])]
            queue = [
                (jnp.where(won, next_key, key), jnp.where(won, next_id, id_))
                for (key, id_), (next_key, next_id) in zip(queue[: top_k - choice - 1], behind, strict=False)
            ]
        return bests, ids

    def choose_scanning(self, keys: list[Array], kept: Array | None) -> tuple[Array, Array]:
        """As `choose_sorted`, in a loop."""

        def choose(choice: Array, state: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
            keys, bests, ids = state
            best = reduce_lanes(self.p, "max", functools.reduce(jnp.maximum, keys))
            place = jnp.full(self.shape, self.plan.experts)
            for i in reversed(range(len(keys))):
                place = jnp.where(keys[i] == best, i, place)
            winner = reduce_lanes(self.p, "min", self.first_id + place)
            place, own = winner - self.first_id, self.lane == choice
            keys = [jnp.where(place == i, NO_EXPERT, key) for i, key in enumerate(keys)]
            return keys, jnp.where(own, best, bests), jnp.where(own, winner, ids)

        keys = keys if kept is None else [jnp.where(kept, key, NO_EXPERT) for key in keys]
        return lax.fori_loop(0, self.rule.top_k, choose, (keys, self.lane * 0, self.lane * 0))[1:]


def _score(rule: Rule, x: Array, top: Array | None) -> Array:
    """For softmax, not yet divided by the total."""
    if top is not None:
        return jnp.exp2((x - top) * polynomials.LOG2_E)
    if rule.scoring == "sigmoid":
        return 1 / (1 + jnp.exp2(x * -polynomials.LOG2_E))
    if rule.scoring == "softplus_sqrt":
        small = jnp.exp2(jnp.abs(x) * -polynomials.LOG2_E)
        return jnp.sqrt(jnp.maximum(x, 0) + small * horner(polynomials.LOG1P_RATIO, small))
    return x


def _is_usable(rule: Rule, x: Array, score: Array) -> Array:
    return (jnp.abs(x) if rule.demotes and rule.scoring != "softmax" else score) < jnp.inf


def _nan_lowest(x: Array) -> Array:
    return jnp.where(x > -jnp.inf, x, -jnp.inf)


def _key_of(x: Array) -> Array:
    return _mirrored(lax.bitcast_convert_type(x, jnp.int32))


def _float_of(key: Array) -> Array:
    return lax.bitcast_convert_type(_mirrored(key), jnp.float32)


def _mirrored(bits: Array) -> Array:
    """Between sign and magnitude and two's complement, either way. Both zeros become 0."""
    return jnp.where(bits < 0, NO_EXPERT - bits, bits)
