"""Mistral: Llama without biases, and with a sliding window unless that is null."""

from ..config import ModelConfig
from ..files.entries import Entries
from . import llama
from .common import ALL_LAYERS, decoder_config, layers_of_type

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, sliding=layers_of_type(entries, "sliding_attention", ALL_LAYERS))


describe_layer = llama.describe_layer
