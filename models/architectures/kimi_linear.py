"""Kimi-Linear: Kimi delta attention, with latent attention in every few layers. Nothing is rotated."""

import dataclasses

from ..config import NO_ROPE, ModelConfig, Recurrence
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.recurrent import DeltaRule
from ..weights import also_spelled
from . import deepseek_v3, mixtral
from .common import MAX_HEADS, count_layers, layers_of_type

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "linear_head_dim": 128,
    "linear_num_heads": 32,
    "linear_conv_kernel_dim": 4,
}
# The publisher's keys, and transformers' names for them.
_KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "moe_router_activation_func": "scoring_func",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
# Likewise for parts of tensors' names.
_NAMES = {"block_sparse_moe.": "mlp."} | {f"attn.{n}": f"attn.forget_gate.{n}" for n in ("f_", "A_log", "dt_bias")}


def configure(entries: Entries) -> ModelConfig:
    entries.choice("mla_use_nope", True)
    linear = entries.section("linear_attn_config")
    for source, keys in ((entries, _KEYS), (linear, _LINEAR_KEYS)):
        entries = Entries(entries | {new: source[old] for old, new in keys.items() if source.get(old) is not None})
    config = deepseek_v3.configure(
        Entries(entries, rope_scaling=None, rope_parameters=None, partial_rotary_factor=None)
    )
    heads, size = entries.size("linear_num_heads", most=MAX_HEADS), entries.size("linear_head_dim")
    layers = frozenset(layers_of_type(entries, "linear_attention", _listed_layers(linear, count_layers(entries))))
    taps = entries.size("linear_conv_kernel_dim")
    return dataclasses.replace(
        config,
        rope=dataclasses.replace(NO_ROPE, max_positions=config.rope.max_positions),
        recurrence=Recurrence(layers, (heads, size, size), taps, groups=heads, is_split=True),
    )


def describe_layer(config: ModelConfig, index: int) -> Layer:
    prefix = f"model.layers.{index}"
    layer = Layer.describe(config, index, deepseek_v3.describe_mlp(config, index, mixtral.SPELLINGS))
    if config.is_recurrent(index):
        layer = layer._replace(attention=DeltaRule.describe_by_channels(config, f"{prefix}.self_attn"))
    return also_spelled(layer, _NAMES)


def _listed_layers(linear: Entries, layers: int) -> list[int]:
    """The publisher's two lists count from 1."""
    if linear.get("kda_layers") is None or linear.get("full_attn_layers") is None:
        return [index for index in range(layers) if index == 0 or index % 4]
    listed, others = linear.indices("kda_layers"), linear.indices("full_attn_layers")
    if sorted(listed + others) != list(range(1, layers + 1)):
        raise ValueError(f"kda_layers and full_attn_layers must together list each layer from 1 to {layers} once")
    return [number - 1 for number in listed]
