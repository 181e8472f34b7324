"""vLLM's routers."""

from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import expect, expect_writable
from .family import Family

REPLACES = {"route": ("grouped_topk", "topk_softmax", "topk_sigmoid", "topk_softplus_sqrt", "muse_spark_routing")}

_SCORING_FUNCS = {0: "none", 1: "sigmoid"}
_IMAGE_SENTINELS = 5


class RoutingOps(Family):
    """Padding tokens get ids of -1 and weights of 0. Ids of int64 cost a second launch."""

    def grouped_topk(
        self,
        scores: Tensor,
        n_group: int,
        topk_group: int,
        topk: int,
        renormalize: bool,
        routed_scaling_factor: float,
        bias: Tensor | None,
        scoring_func: int,
        is_padding: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The weights and ids of the `topk` best experts in the `topk_group` best groups.

        `scoring_func` is 0 to take `scores` as they are, or 1 for their sigmoid. Without a `bias`, a group scores its
        best expert, as in vLLM's unfused form. All of it is float32, whatever the dtypes.
        """
        if scoring_func not in _SCORING_FUNCS:
            raise ValueError(f"scoring_func must be 0 or 1, got {scoring_func!r}")
        return self.backend.route(
            scores,
            top_k=topk,
            scoring=_SCORING_FUNCS[scoring_func],
            bias=bias,
            groups=n_group,
            kept_groups=topk_group,
            renormalize=renormalize,
            eps=1e-20 if renormalize and bias is not None else 0.0,
            scale=routed_scaling_factor,
            is_padding=is_padding,
        )

    def topk_softmax(
        self,
        topk_weights: Tensor,
        topk_indices: Tensor,
        token_expert_indices: Tensor,
        gating_output: Tensor,
        renormalize: bool,
        bias: Tensor | None,
        is_padding: Tensor | None = None,
    ) -> None:
        """Overwrite the first three, `[tokens, top_k]`, with the best experts by `softmax(gating_output) + bias`."""
        self._route_into(
            topk_weights,
            topk_indices,
            gating_output,
            out_places=token_expert_indices,
            scoring="softmax",
            renormalize=renormalize,
            bias=bias,
            is_padding=is_padding,
        )

    def topk_sigmoid(
        self,
        topk_weights: Tensor,
        topk_indices: Tensor,
        token_expert_indices: Tensor,
        gating_output: Tensor,
        renormalize: bool,
        bias: Tensor | None,
        routed_scaling_factor: float = 1.0,
        is_padding: Tensor | None = None,
    ) -> None:
        """As `topk_softmax`, by `sigmoid(gating_output) + bias`."""
        self._route_into(
            topk_weights,
            topk_indices,
            gating_output,
            out_places=token_expert_indices,
            scoring="sigmoid",
            renormalize=renormalize,
            bias=bias,
            scale=routed_scaling_factor,
            is_padding=is_padding,
        )

    def topk_softplus_sqrt(
        self,
        topk_weights: Tensor,
        topk_indices: Tensor,
        token_expert_indices: Tensor,
        gating_output: Tensor,
        renormalize: bool,
        routed_scaling_factor: float,
        bias: Tensor | None,
        input_ids: Tensor | None,
        tid2eid: Tensor | None,
        is_padding: Tensor | None,
        bias_vl: Tensor | None = None,
        image_sentinel_lo: int = 0,
    ) -> None:
        """As `topk_softmax`, by `sqrt(softplus(gating_output)) + bias`, or with the experts `tid2eid[input_ids]`.

        If `image_sentinel_lo` is positive, the five token ids from it on choose with `bias_vl` in either mode.
        """
        images: dict[str, Any] = {}
        if bias_vl is not None and image_sentinel_lo > 0:
            last = image_sentinel_lo + _IMAGE_SENTINELS - 1
            images = {"image_bias": bias_vl, "first_image_id": image_sentinel_lo, "last_image_id": last}
        self._route_into(
            topk_weights,
            topk_indices,
            gating_output,
            out_places=token_expert_indices,
            scoring="softplus_sqrt",
            renormalize=renormalize,
            bias=bias if tid2eid is None else None,
            scale=routed_scaling_factor,
            is_padding=is_padding,
            input_ids=_signed(input_ids) if images or tid2eid is not None else None,
            expert_table=_signed(tid2eid),
            **images,
        )

    def muse_spark_routing(
        self,
        topk_weights: Tensor,
        topk_ids: Tensor,
        logits: Tensor,
        bias: Tensor,
        multiplier: float,
        route_scale: float,
        division_eps: float,
        is_padding: Tensor | None,
    ) -> None:
        """Overwrite the first two with the best experts by `sigmoid(multiplier * logits) + bias`, renormalized."""
        self._route_into(
            topk_weights,
            topk_ids,
            logits,
            scoring="sigmoid",
            logit_scale=multiplier,
            renormalize=True,
            eps=division_eps,
            bias=bias,
            scale=route_scale,
            is_padding=is_padding,
        )

    def _route_into(self, weights: Tensor, ids: Tensor, logits: Tensor, *, bias: Tensor | None, **options: Any) -> None:
        shape = expect("topk_weights", weights, ("tokens", "top_k"), ("float32",))
        expect("topk_indices", ids, shape, ("int32", "uint32", "int64"))
        expect_writable("topk_indices", ids)
        if bias is not None:
            # A bias that was rounded to 16 bits sends most tokens to other experts.
            expect("bias", bias, None, ("float32",))
        narrow = None if ids.dtype == torch.int64 else ids.view(torch.int32)
        chosen = self.backend.route(logits, top_k=shape[1], bias=bias, out=weights, out_ids=narrow, **options)[1]
        if narrow is None:
            ids.copy_(chosen)


def _signed(ids: Tensor | None) -> Tensor | None:
    return ids.view(torch.int32) if ids is not None and ids.dtype == torch.uint32 else ids
