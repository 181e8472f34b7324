"""Qwen3-MoE: Qwen3 with experts in some or all layers. Its window, if switched on, spares no layer."""

from ..config import Mixture, ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import ExpertNames, Experts
from . import llama
from .common import ALL_LAYERS, count_layers, decoder_config, read_mixture

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
}
SPELLINGS = [
    ExpertNames.single("mlp", "gate.weight", gate="gate_proj", up="up_proj", down="down_proj"),
    ExpertNames.stacked("mlp", "gate.weight"),
]


def configure(entries: Entries) -> ModelConfig:
    bias, sliding = entries.flag("attention_bias"), ALL_LAYERS if entries.flag("use_sliding_window") else ()
    mixture = read_experts(entries, default_experts=128)
    return decoder_config(entries, sliding=sliding, qk_norm=True, qkv_bias=bias, o_bias=bias, mixture=mixture)


def read_experts(entries: Entries, *, default_experts: int) -> Mixture | None:
    """None if the config says that there are none."""
    if entries.get("num_local_experts", entries.get("num_experts")) == 0:
        return None
    step, listed = entries.size("decoder_sparse_step", default=1), entries.indices("mlp_only_layers")
    return read_mixture(
        entries,
        default_experts=default_experts,
        size_key="moe_intermediate_size",
        renormalize=entries.flag("norm_topk_prob"),
        dense_layers=[*listed, *(index for index in range(count_layers(entries)) if (index + 1) % step)],
    )


def describe_layer(config: ModelConfig, index: int) -> Layer:
    if config.mixture is None or index in config.mixture.dense_layers:
        return llama.describe_layer(config, index)
    return Layer.describe(config, index, Experts.describe(config, f"model.layers.{index}", SPELLINGS))
