"""The stack that architectures fill: an embedding, layers around a residual stream, and a head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts.checks import Array, dtype_name
from ..config import ModelConfig
from ..weights import NUMPY_DTYPES, Matrix, Weight
from .attention import Attention
from .base import Context, describe_norm
from .batch import Batch
from .caches import AnyCache
from .latent import LatentAttention
from .mlp import Experts, Mlp
from .ops import ModelOps
from .recurrent import Recurrent

HEAD = "lm_head.weight"


class Layer(NamedTuple):
    """Attention or a recurrence, then any MLP or experts.

    Each reads the normed residual stream and adds its result, normed or not.
    """

    input_norm: Array
    attention: Attention | LatentAttention | Recurrent
    mlp_norm: Array | None
    mlp: Mlp | Experts | None
    attention_output_norm: Array | None = None
    mlp_output_norm: Array | None = None

    @staticmethod
    def describe(config: ModelConfig, index: int, mlp: Mlp | Experts) -> "Layer":
        prefix, attention = f"model.layers.{index}", LatentAttention if config.latents else Attention
        return Layer(
            input_norm=describe_norm(config, f"{prefix}.input_layernorm"),
            attention=attention.describe(config, f"{prefix}.self_attn", config.windows[index]),
            mlp_norm=describe_norm(config, f"{prefix}.post_attention_layernorm"),
            mlp=mlp,
        )

    def __call__(
        self, context: Context, x: Array, residual: Array, cache: Any, next_norm: Array
    ) -> tuple[Array, Array, AnyCache]:
        """`x` comes normed and leaves normed for the next layer, so that the first and last are like all the others."""
        ops, eps = context.ops, context.config.eps

        def normed(x: Array, weight: Array | None) -> Array:
            return x if weight is None else ops.rms_norm(x, weight, eps=eps)

        x, cache = self.attention(context, x, cache)
        x = normed(x, self.attention_output_norm)
        if self.mlp:
            x, residual = ops.add_rms_norm(x, residual, self.mlp_norm, eps=eps)
            x = normed(context.summed(self.mlp(context, x)), self.mlp_output_norm)
        x, residual = ops.add_rms_norm(x, residual, next_norm, eps=eps)
        return x, residual, cache


class Place(NamedTuple):
    """Which share of a model a rank holds. These are arrays, since all ranks run one program."""

    first_token: Array  # int32 [1]
    expert_map: Array | None  # As in `fused_experts`

    @staticmethod
    def of(config: ModelConfig, rank: int, put: Callable[[NDArray[Any]], Array]) -> "Place | None":
        """None for a rank that holds all. `put` moves an array to the device."""
        sharding, expert_map = config.sharding, None
        if sharding.ranks == 1:
            return None
        if config.mixture and sharding.by_experts:
            cut = sharding.even(config.mixture.experts)
            places = np.arange(cut.size, dtype=np.int32) - cut.start(rank)
            expert_map = put(np.where((places >= 0) & (places < cut.share), places, -1))
        return Place(put(np.array([sharding.padded(config.vocabulary).start(rank)], np.int32)), expert_map)


class Params(NamedTuple):
    """A whole model, or one rank's share of it."""

    config: ModelConfig
    rope_table: Array | None
    embedding: Array
    head: Array | None  # None where the embedding serves as the head
    layers: list[Layer]
    final_norm: Array
    place: Place | None = None

    @staticmethod
    def describe(config: ModelConfig, layers: list[Layer], *, tied: bool) -> "Params":
        shape, embedding = (config.vocabulary, config.hidden_size), f"{config.embedding_module}.weight"
        split = config.sharding.split(0, config.sharding.padded(config.vocabulary))
        return Params(
            config=config,
            rope_table=None,
            # safetensors keeps either name of a shared tensor.
            embedding=Weight(
                shape, [{name: shape} for name in ((embedding, HEAD) if tied else (embedding,))], split=split
            ),
            head=None if tied else Matrix(shape, [{HEAD: shape}], is_sensitive=True, split=split),
            layers=layers,
            final_norm=describe_norm(config, config.final_norm_module),
        )


def forward(ops: ModelOps, params: Params, caches: list[AnyCache], batch: Batch) -> tuple[Array, list[AnyCache]]:
    """Run a ragged batch through the model. Returns the normed hidden states `[tokens, hidden_size]` and the caches."""
    config, place = params.config, params.place
    is_padding = batch.slots < 0 if config.mixture else None
    context = Context(ops, config, batch, params.rope_table, is_padding, place.expert_map if place else None)
    norms = [layer.input_norm for layer in params.layers] + [params.final_norm]

    scale = config.embedding_scale
    if config.rounds_embedding_scale:
        scale = float(NUMPY_DTYPES[dtype_name(params.embedding)](scale))
    if place is None:
        embedded = params.embedding[batch.token_ids]
    else:
        embedded = context.summed(ops.embed(batch.token_ids - place.first_token, params.embedding))
    residual = ops.scaled(embedded, scale)
    x = ops.rms_norm(residual, norms[0], eps=config.eps)
    updated = []
    for layer, next_norm, cache in zip(params.layers, norms[1:], caches, strict=True):
        x, residual, cache = ops.trace_once(type(layer).__call__)(layer, context, x, residual, cache, next_norm)
        updated.append(cache)
    return x, updated


def logits(ops: ModelOps, params: Params, hidden: Array) -> Array:
    """Score every token of the vocabulary for each row of `hidden`."""
    config = params.config
    # Scaling the hidden states costs a small fraction of a pass over the logits.
    hidden = ops.scaled(hidden, config.logit_scale)
    scores = ops.linear(hidden, params.embedding if params.head is None else params.head)
    scores = scores if config.logit_cap is None else ops.soft_cap(scores, config.logit_cap)
    if params.place is None:
        return scores
    shares, width = ops.all_gather(scores[None], group=config.sharding.group), scores.shape[1]
    starts = range(0, config.vocabulary, width)
    return ops.hstack([shares[rank, :, : config.vocabulary - start] for rank, start in enumerate(starts)])
