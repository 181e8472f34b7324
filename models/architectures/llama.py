"""Llama: the plain decoder, with optional biases."""

from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.mlp import Mlp
from .common import decoder_config

DEFAULTS = {"max_position_embeddings": 2048}


def configure(entries: Entries) -> ModelConfig:
    bias = entries.flag("attention_bias")
    return decoder_config(entries, qkv_bias=bias, o_bias=bias, mlp_bias=entries.flag("mlp_bias"))


def describe_layer(config: ModelConfig, index: int) -> Layer:
    return Layer.describe(config, index, Mlp.describe(config, f"model.layers.{index}.mlp"))
