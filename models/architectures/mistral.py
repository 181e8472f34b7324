"""Mistral: Llama without biases, and with a sliding window unless that is null."""

from ..config import ModelConfig, decoder_config
from ..entries import Entries
from . import llama

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, slides=True)


describe_layer = llama.describe_layer
