"""Granite MoE: Llama with experts in every layer, and four constant multipliers."""

from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import ExpertNames, Experts
from .common import decoder_config, read_mixture

DEFAULTS = {"max_position_embeddings": 2048, "num_experts_per_tok": 2}
SPELLINGS = [
    ExpertNames("block_sparse_moe", "router.layer.weight", ("input_linear.weight",), "output_linear.weight"),
    ExpertNames.stacked("block_sparse_moe", "router.weight"),
    # Unstacked, they take Mixtral's names.
    ExpertNames.single("block_sparse_moe", "gate.weight", gate="w1", up="w3", down="w2"),
]


def configure(entries: Entries) -> ModelConfig:
    bias = entries.flag("attention_bias")
    return decoder_config(
        entries,
        qkv_bias=bias,
        o_bias=bias,
        # Its softmax over the chosen logits equals a renormalized softmax over all.
        mixture=read_mixture(entries, default_experts=8, size_key="intermediate_size", renormalize=True),
        embedding_scale=entries.factor("embedding_multiplier"),
        attention_scale=entries.factor("attention_multiplier"),
        branch_scale=entries.factor("residual_multiplier"),
        logit_scale=1 / entries.factor("logits_scaling"),
    )


def describe_layer(config: ModelConfig, index: int) -> Layer:
    return Layer.describe(config, index, Experts.describe(config, f"model.layers.{index}", SPELLINGS))
