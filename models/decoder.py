"""The stack that architectures fill: an embedding, layers around a residual stream, and a head."""

from typing import Any, NamedTuple

from ..interop.contracts.checks import Array, dtype_name
from .batch import Batch
from .checkpoint import NUMPY_DTYPES, Matrix, Weight
from .config import ModelConfig
from .latent_layers import LatentAttention
from .layer_cache import AnyCache
from .layers import Attention, Context, Experts, Mlp, describe_norm
from .recurrent_layers import Recurrent
from .runner import ModelOps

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
            x = normed(self.mlp(context, x), self.mlp_output_norm)
        x, residual = ops.add_rms_norm(x, residual, next_norm, eps=eps)
        return x, residual, cache


class Params(NamedTuple):
    """A whole model."""

    config: ModelConfig
    rope_table: Array | None
    embedding: Array
    head: Array | None  # None where the embedding serves as the head
    layers: list[Layer]
    final_norm: Array

    @staticmethod
    def describe(config: ModelConfig, layers: list[Layer], *, tied: bool) -> "Params":
        shape, embedding = (config.vocabulary, config.hidden_size), f"{config.embedding_module}.weight"
        return Params(
            config=config,
            rope_table=None,
            # safetensors keeps either name of a shared tensor.
            embedding=Weight(shape, [{name: shape} for name in ((embedding, HEAD) if tied else (embedding,))]),
            head=None if tied else Matrix(shape, [{HEAD: shape}], is_sensitive=True),
            layers=layers,
            final_norm=describe_norm(config, config.final_norm_module),
        )


def forward(ops: ModelOps, params: Params, caches: list[AnyCache], batch: Batch) -> tuple[Array, list[AnyCache]]:
    """Run a ragged batch through the model. Returns the normed hidden states `[tokens, hidden_size]` and the caches."""
    config = params.config
    context = Context(ops, config, batch, params.rope_table, is_padding=batch.slots < 0 if config.mixture else None)
    norms = [layer.input_norm for layer in params.layers] + [params.final_norm]

    scale = config.embedding_scale
    if config.rounds_embedding_scale:
        scale = float(NUMPY_DTYPES[dtype_name(params.embedding)](scale))
    residual = ops.scaled(params.embedding[batch.token_ids], scale)
    x = ops.rms_norm(residual, norms[0], eps=config.eps)
    updated = []
    for layer, next_norm, cache in zip(params.layers, norms[1:], caches, strict=True):
        x, residual, cache = ops.trace_once(type(layer).__call__)(layer, context, x, residual, cache, next_norm)
        updated.append(cache)
    return x, updated


def logits(ops: ModelOps, params: Params, hidden: Array) -> Array:
    """Score every token of the vocabulary for each row of `hidden`."""
    # Scaling the hidden states costs a small fraction of a pass over the logits.
    hidden = ops.scaled(hidden, params.config.logit_scale)
    scores = ops.linear(hidden, params.embedding if params.head is None else params.head)
    return scores if params.config.logit_cap is None else ops.soft_cap(scores, params.config.logit_cap)
