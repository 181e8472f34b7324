"""Qwen2: Llama with biases on the queries, keys and values, for which the config has no key."""

from collections.abc import Collection

from ..checks import expect_int
from ..config import ModelConfig
from ..files.entries import Entries
from . import llama
from .common import MAX_LAYERS, decoder_config, layers_of_type

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def configure(entries: Entries) -> ModelConfig:
    return decoder_config(entries, sliding=windowed_layers(entries), qkv_bias=True)


def windowed_layers(entries: Entries) -> Collection[int]:
    """The window must be switched on, and then spares the first layers."""
    if not entries.flag("use_sliding_window"):
        return ()
    first = expect_int("max_window_layers", entries["max_window_layers"])
    return layers_of_type(entries, "sliding_attention", range(first, MAX_LAYERS))


describe_layer = llama.describe_layer
