"""Mistral: Llama without biases, and with a sliding window unless that is null."""

from ..config import ALL_LAYERS, ModelConfig, decoder_config, sliding_layers
from ..entries import Entries
from . import llama

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, sliding=sliding_layers(entries, ALL_LAYERS))


describe_layer = llama.describe_layer
