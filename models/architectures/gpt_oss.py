"""gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped activation."""

from ...interop.contracts.activation import Formula
from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import ExpertNames, Experts
from .common import EVEN_LAYERS, decoder_config, layers_of_type, read_mixture

DEFAULTS = {
    "torch_dtype": "bfloat16",  # The published configs name none.
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
ACTIVATION = Formula("silu", "interleaved", limit=7.0, alpha=1.702, beta=1.0)
SPELLINGS = [ExpertNames.stacked("mlp", "router.weight")]


def configure(entries: Entries) -> ModelConfig:
    # transformers heeds another limit only in some of its code, so it is unclear what one would mean.
    if entries.bound("swiglu_limit") not in (None, ACTIVATION.limit):
        raise ValueError(f"swiglu_limit {entries['swiglu_limit']!r} is not supported; it must be {ACTIVATION.limit}")
    if entries.get("rope_parameters") is None and not entries.get("rope_scaling"):
        entries = Entries(entries, rope_parameters=YARN)
    bias = entries.flag("attention_bias")
    return decoder_config(
        entries,
        sliding=layers_of_type(entries, "sliding_attention", EVEN_LAYERS),
        activation=ACTIVATION,
        qkv_bias=bias,
        o_bias=bias,
        mlp_bias=True,
        has_sinks=True,
        # Its softmax over the chosen logits equals a renormalized softmax over all.
        mixture=read_mixture(entries, default_experts=128, size_key="intermediate_size", renormalize=True),
    )


def describe_layer(config: ModelConfig, index: int) -> Layer:
    experts = Experts.describe(config, f"model.layers.{index}", SPELLINGS, is_transposed=True)
    return Layer.describe(config, index, experts)
