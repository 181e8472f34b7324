"""The Llama decoder, which Mistral, Qwen2 and Qwen3 share."""

from typing import NamedTuple

from ..interop.contracts.checks import Array
from .batch import Batch
from .checkpoint import Weight
from .config import ModelConfig
from .runner import Cache, ModelOps

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Linear(NamedTuple):
    weight: Array  # [outputs, inputs]
    bias: Array | None


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Linear
    q_norm: Array | None
    k_norm: Array | None
    o: Linear
    mlp_norm: Array
    gate_up: Linear
    down: Linear


class Params(NamedTuple):
    config: ModelConfig
    rope_table: Array
    embedding: Array
    head: Array | None  # None where the embedding serves as the head
    layers: list[Layer]
    final_norm: Array


def forward(ops: ModelOps, params: Params, caches: list[Cache], batch: Batch) -> tuple[Array, list[Cache]]:
    """Run a ragged batch through the model. Returns the normed hidden states `[tokens, hidden_size]` and the caches."""
    norms = [layer.attention_norm for layer in params.layers] + [params.final_norm]
    run_layer = ops.trace_once(_layer)

    residual = params.embedding[batch.token_ids]
    x = ops.rms_norm(residual, norms[0], eps=params.config.eps)
    updated = []
    for layer, next_norm, cache in zip(params.layers, norms[1:], caches, strict=True):
        x, residual, cache = run_layer(
            ops, params.config, layer, next_norm, params.rope_table, cache, batch, x, residual
        )
        updated.append(cache)
    return x, updated


def logits(ops: ModelOps, params: Params, hidden: Array) -> Array:
    """Score every token of the vocabulary for each row of `hidden`."""
    return ops.linear(hidden, params.embedding if params.head is None else params.head, None)


def _layer(
    ops: ModelOps,
    config: ModelConfig,
    layer: Layer,
    next_norm: Array,
    rope_table: Array,
    cache: Cache,
    batch: Batch,
    x: Array,
    residual: Array,
) -> tuple[Array, Array, Cache]:
    """One layer. It ends with the next one's norm, so that the first and the last are like all the others."""
    tokens = x.shape[0]
    qkv = ops.linear(x, *layer.qkv).reshape(tokens, -1, config.head_size)
    q, keys, values = ops.rope_and_cache(
        qkv,
        *cache,
        batch.positions,
        batch.slots,
        rope_table,
        q_weight=layer.q_norm,
        k_weight=layer.k_norm,
        eps=config.eps,
    )
    attended = ops.paged_attention(q, keys, values, batch.block_table, batch.query_starts, batch.kv_lengths)
    x = ops.linear(attended.reshape(tokens, -1), *layer.o)
    x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, eps=config.eps)

    x = ops.linear(ops.gated_activation(ops.linear(x, *layer.gate_up)), *layer.down)
    x, residual = ops.add_rms_norm(x, residual, next_norm, eps=config.eps)
    return x, residual, Cache(keys, values)


def describe_params(config: ModelConfig, *, tied: bool) -> Params:
    """The parameters, with a `Weight` in place of each array that a checkpoint supplies, and no RoPE table yet."""
    embedding_shape = (config.vocabulary, config.hidden_size)
    return Params(
        config=config,
        rope_table=None,
        embedding=Weight({EMBEDDING: embedding_shape}),
        head=None if tied else Weight({HEAD: embedding_shape}),
        layers=[_describe_layer(config, f"model.layers.{index}") for index in range(config.layers)],
        final_norm=Weight({"model.norm.weight": (config.hidden_size,)}),
    )


def _describe_layer(config: ModelConfig, prefix: str) -> Layer:
    def norm(name: str, size: int) -> Weight:
        return Weight({f"{prefix}.{name}.weight": (size,)})

    def linear(module: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        weight = Weight({f"{prefix}.{module}.{name}.weight": (size, inputs) for name, size in outputs.items()})
        bias = Weight({f"{prefix}.{module}.{name}.bias": (size,) for name, size in outputs.items()})
        return Linear(weight, bias if has_bias else None)

    hidden, mlp = config.hidden_size, config.mlp_size
    q_size, kv_size = config.q_heads * config.head_size, config.kv_heads * config.head_size
    return Layer(
        attention_norm=norm("input_layernorm", hidden),
        qkv=linear("self_attn", hidden, config.qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size),
        q_norm=norm("self_attn.q_norm", config.head_size) if config.qk_norm else None,
        k_norm=norm("self_attn.k_norm", config.head_size) if config.qk_norm else None,
        o=linear("self_attn", q_size, config.o_bias, o_proj=hidden),
        mlp_norm=norm("post_attention_layernorm", hidden),
        gate_up=linear("mlp", hidden, config.mlp_bias, gate_proj=mlp, up_proj=mlp),
        down=linear("mlp", mlp, config.mlp_bias, down_proj=hidden),
    )
