"""The contract of the router."""

from typing import Literal

from .checks import FLOATS, INDICES, Array, Results, expect, expect_choice, expect_count, expect_number, output

type Scoring = Literal["softmax", "sigmoid", "softplus_sqrt", "none"]

SCORINGS = ("softmax", "sigmoid", "softplus_sqrt", "none")
MAX_EXPERTS, MAX_TOP_K = 2048, 64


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
) -> Results:
    """Choose each token's `top_k` experts, and weigh them by their scores.

    Experts are listed by falling `score + bias`, and exact ties go to the lowest id. All of it is float32. Whatever the
    logits hold, the ids that are chosen differ and are in range:

    - Without `groups`, a score that is not finite counts as 0. A softmax over a NaN or +inf has only such scores.
    - With `groups`, or with a `scoring` of `none`, an expert whose logit is not finite (for `softmax`, whose score is
      not) comes after all others and weighs 0. A NaN counts as -inf in its group's score. If a kept group scores -inf,
      the token gets experts 0 to `top_k - 1`, each with a weight of `1 / top_k`.

    Args:
        logits: float `[tokens, experts]`, with at most 2048 experts.
        top_k: at most 64.
        scoring: how logits become scores. `softplus_sqrt` is `sqrt(log(1 + exp(x)))`.
        logit_scale: multiplies the logits first.
        bias: float `[experts]`, with no NaN. It steers the choice, and is no part of the weights.
        groups: cuts the experts into this many equal runs. With a `bias`, a group scores the sum of its two best
            experts. Without one, it scores its best.
        kept_groups: experts come only from this many of the best groups. Ties go to the lowest group.
        renormalize: divide a token's weights by their sum plus `eps`, unless that is 0.
        eps: only with `renormalize`.
        scale: multiplies the weights last.
        is_padding: bool `[tokens]`. Those tokens get ids of -1 and weights of 0.
        input_ids: integer `[tokens]`, the tokens themselves, for `expert_table` and `image_bias`.
        expert_table: integer `[vocabulary, top_k]`. A token gets the experts in its row, in that order, so there is no
            `bias`. A token or an entry that is out of range gives an id of -1 and a weight of 0.
        image_bias: float `[experts]`. Image tokens choose with it, in place of `bias` or `expert_table`.
        first_image_id: with `last_image_id`, the range of `input_ids` that are image tokens.
        last_image_id: it is part of the range.
        batch_invariant: a token's results have the same bits however many tokens there are.
        out: overwritten with the weights.
        out_ids: overwritten with the ids.
        out_places: int32 `[tokens, top_k]`, overwritten with each route's place in column-major order,
            `choice * tokens + token`. It is then a third result.

    Returns:
        The weights, float32 `[tokens, top_k]`, and the experts' ids, int32 `[tokens, top_k]`.
    """
    tokens, experts = expect("logits", logits, ("tokens", "experts"), FLOATS)
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits must have 1 to {MAX_EXPERTS} experts, got {experts}")
    expect_choice("scoring", scoring, SCORINGS)
    expect_number("logit_scale", logit_scale)
    expect_number("eps", eps, minimum=0)
    expect_number("scale", scale)
    if eps and not renormalize:
        raise ValueError("eps goes with renormalize")
    for name, each in (("bias", bias), ("image_bias", image_bias)):
        if each is not None:
            expect(name, each, (experts,), FLOATS)
    if is_padding is not None:
        expect("is_padding", is_padding, (tokens,), ("bool",))

    expect_count("top_k", top_k)
    most = min(_candidates(experts, groups, kept_groups, biased=bias is not None), MAX_TOP_K)
    if not 1 <= top_k <= most:
        raise ValueError(f"top_k must be from 1 to {most}, got {top_k}")

    _expect_image_ids(image_bias, first_image_id, last_image_id)
    if (input_ids is None) != (expert_table is None and image_bias is None):
        raise ValueError("input_ids must be given if and only if expert_table or image_bias is")
    if input_ids is not None:
        expect("input_ids", input_ids, (tokens,), INDICES)
        if groups is not None:
            raise ValueError("groups goes with neither expert_table nor image_bias")
    if expert_table is not None:
        if not expect("expert_table", expert_table, ("vocabulary", top_k), INDICES)[0]:
            raise ValueError("expert_table must not be empty")
        if bias is not None:
            raise ValueError("bias does not go with expert_table, which leaves nothing to choose")

    shape = (tokens, top_k)
    results = (output(out, shape, "float32"), output(out_ids, shape, "int32", "out_ids"))
    return results if out_places is None else (*results, output(out_places, shape, "int32", "out_places"))


def _candidates(experts: int, groups: int | None, kept_groups: int | None, *, biased: bool) -> int:
    """How many experts a token chooses among."""
    if groups is None and kept_groups is None:
        return experts
    if groups is None or kept_groups is None:
        raise ValueError("groups and kept_groups go together")
    expect_count("groups", groups)
    expect_count("kept_groups", kept_groups)
    if not groups or experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    if not 1 <= kept_groups <= groups:
        raise ValueError(f"kept_groups must be from 1 to {groups}, got {kept_groups}")
    if biased and groups == experts:
        raise ValueError("with a bias, groups must have at least two experts each")
    return experts // groups * kept_groups


def _expect_image_ids(image_bias: Array | None, first: int | None, last: int | None) -> None:
    if (first is None) != (image_bias is None) or (last is None) != (image_bias is None):
        raise ValueError("image_bias, first_image_id and last_image_id go together")
    if first is not None and last is not None:
        expect_count("first_image_id", first)
        expect_count("last_image_id", last)
        if not first <= last < 2**31 - 1:
            raise ValueError(f"last_image_id must be from {first} to {2**31 - 2}, got {last}")


OPS = (route,)
