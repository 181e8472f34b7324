"""Gemma 2: norms by `1 + weight` on both sides of each branch, capped scores and logits, and alternating windows."""

from ...interop.contracts.activation import Formula
from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.base import describe_norm
from ..layers.decoder import Layer
from . import llama
from .common import EVEN_LAYERS, decoder_config, layers_of_type

DEFAULTS = {
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def configure(entries: Entries) -> ModelConfig:
    entries.choice("hidden_activation", "gelu_pytorch_tanh")
    entries.refuse("use_bidirectional_attention")
    bias = entries.flag("attention_bias")
    return decoder_config(
        entries,
        sliding=layers_of_type(entries, "sliding_attention", EVEN_LAYERS),
        activation=Formula("gelu_tanh", "first", limit=None, alpha=1.0, beta=0.0),
        qkv_bias=bias,
        o_bias=bias,
        norm_offset=1.0,
        embedding_scale=entries.size("hidden_size") ** 0.5,
        rounds_embedding_scale=True,
        attention_scale=entries.factor("query_pre_attn_scalar") ** -0.5,
        attention_cap=entries.bound("attn_logit_softcapping"),
        logit_cap=entries.bound("final_logit_softcapping"),
    )


def describe_layer(config: ModelConfig, index: int) -> Layer:
    prefix = f"model.layers.{index}"
    return llama.describe_layer(config, index)._replace(
        attention_output_norm=describe_norm(config, f"{prefix}.post_attention_layernorm"),
        mlp_norm=describe_norm(config, f"{prefix}.pre_feedforward_layernorm"),
        mlp_output_norm=describe_norm(config, f"{prefix}.post_feedforward_layernorm"),
    )
