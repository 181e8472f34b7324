"""Mixtral: Mistral with experts in every layer."""

from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import ExpertNames, Experts
from .common import ALL_LAYERS, decoder_config, read_mixture

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
# Published as block_sparse_moe, which transformers renames in memory.
SPELLINGS = [
    names
    for module in ("block_sparse_moe", "mlp")
    for names in (
        ExpertNames.single(module, "gate.weight", gate="w1", up="w3", down="w2"),
        ExpertNames.stacked(module, "gate.weight"),
    )
]


def configure(entries: Entries) -> ModelConfig:
    mixture = read_mixture(entries, default_experts=8, size_key="intermediate_size", renormalize=True)
    return decoder_config(entries, sliding=ALL_LAYERS, mixture=mixture)


def describe_layer(config: ModelConfig, index: int) -> Layer:
    return Layer.describe(config, index, Experts.describe(config, f"model.layers.{index}", SPELLINGS))
