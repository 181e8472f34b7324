"""Mistral: Llama without biases, and with a sliding window unless that is null."""

from ..config import ALL_LAYERS, ModelConfig, decoder_config, layers_of_type
from ..files.entries import Entries
from . import llama

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, sliding=layers_of_type(entries, "sliding_attention", ALL_LAYERS))


describe_layer = llama.describe_layer
