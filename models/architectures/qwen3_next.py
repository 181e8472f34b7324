"""Qwen3-Next: gated delta nets, with gated attention in every few layers, and experts beside a gated shared one."""

import dataclasses
from typing import Any

from ..config import ModelConfig, Recurrence
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import Experts, Mlp
from ..layers.recurrent import DeltaRule
from ..weights import Matrix
from . import qwen3_moe
from .common import MAX_HEADS, count_layers, decoder_config, layers_of_type

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def configure(entries: Entries) -> ModelConfig:
    bias, mixture = entries.flag("attention_bias"), qwen3_moe.read_experts(entries, default_experts=512)
    if mixture:
        shared_size = entries.size("shared_expert_intermediate_size")
        mixture = dataclasses.replace(mixture, shared_size=shared_size)
    attention: dict[str, Any] = {"qk_norm": True, "qkv_bias": bias, "o_bias": bias, "gates_attention": True}
    return decoder_config(entries, norm_offset=1.0, mixture=mixture, recurrence=_read_recurrence(entries), **attention)


def describe_layer(config: ModelConfig, index: int) -> Layer:
    layer, prefix = qwen3_moe.describe_layer(config, index), f"model.layers.{index}"
    if config.mixture and isinstance(layer.mlp, Experts):
        module, row = f"{prefix}.mlp.shared_expert", (1, config.hidden_size)
        shared = Mlp.describe(config, module, config.mixture.shared_size)
        gate = Matrix(row, [{f"{module}_gate.weight": row}], is_sensitive=True)
        layer = layer._replace(mlp=layer.mlp._replace(shared=shared, shared_gate=gate))
    if config.is_recurrent(index):
        layer = layer._replace(attention=DeltaRule.describe_by_heads(config, f"{prefix}.linear_attn"))
    return layer


def _read_recurrence(entries: Entries) -> Recurrence:
    heads, key_heads = entries.size("linear_num_value_heads", most=MAX_HEADS), entries.size("linear_num_key_heads")
    if heads % key_heads:
        raise ValueError(f"linear_num_value_heads ({heads}) must be a multiple of linear_num_key_heads ({key_heads})")
    interval = entries.size("full_attention_interval")
    usual = [index for index in range(count_layers(entries)) if (index + 1) % interval]
    return Recurrence(
        layers=frozenset(layers_of_type(entries, "linear_attention", usual)),
        state=(heads, entries.size("linear_value_head_dim"), entries.size("linear_key_head_dim")),
        taps=entries.size("linear_conv_kernel_dim"),
        groups=key_heads,
        is_split=True,
    )
