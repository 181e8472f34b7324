"""Qwen3: Llama with a norm on each head of the queries and keys."""

from ..config import ModelConfig
from ..files.entries import Entries
from . import llama, qwen2
from .common import decoder_config

DEFAULTS = {**qwen2.DEFAULTS, "head_dim": 128}


def configure(entries: Entries) -> ModelConfig:
    bias = entries.flag("attention_bias")
    return decoder_config(entries, sliding=qwen2.windowed_layers(entries), qk_norm=True, qkv_bias=bias, o_bias=bias)


describe_layer = llama.describe_layer
