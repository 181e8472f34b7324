"""Qwen2: Llama with biases on the queries, keys and values, for which the config has no key."""

from ..checks import expect_int
from ..config import ModelConfig, decoder_config
from ..entries import Entries
from . import llama

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, slides=some_layer_slides(entries), qkv_bias=True)


def some_layer_slides(entries: Entries) -> bool:
    """The window must be switched on, and then spares the first layers."""
    if not entries.flag("use_sliding_window"):
        return False
    if isinstance(entries.get("layer_types"), list):
        return "sliding_attention" in entries["layer_types"]
    return expect_int("max_window_layers", entries["max_window_layers"]) < entries.size("num_hidden_layers")


describe_layer = llama.describe_layer
