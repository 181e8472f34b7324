"""Mamba: each layer is one recurrence, with no attention and no MLP."""

import math
from typing import Any

from ..checks import expect_float
from ..config import NO_ROPE, ModelConfig, Recurrence
from ..files.entries import MAX_FACTOR, Entries
from ..layers.base import describe_norm
from ..layers.decoder import Layer
from ..layers.recurrent import Mamba, Mamba2
from .common import MAX_VOCABULARY, SWIGLU, count_layers, read_dtype

DEFAULTS = {
    "state_size": 16,
    "expand": 2,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "layer_norm_epsilon": 1e-5,
    "time_step_rank": "auto",
    "tie_word_embeddings": True,
}


def configure(entries: Entries) -> ModelConfig:
    automatic = entries["time_step_rank"] == "auto"
    rank = math.ceil(entries.size("hidden_size") / 16) if automatic else entries.size("time_step_rank")
    channels = entries.size("intermediate_size", default=expanded_size(entries))
    return recurrent_config(entries, (channels, entries.size("state_size")), dt_rank=rank)


def describe_layer(config: ModelConfig, index: int, mixer: type[Mamba | Mamba2] = Mamba) -> Layer:
    prefix = f"backbone.layers.{index}"
    return Layer(describe_norm(config, f"{prefix}.norm"), mixer.describe(config, f"{prefix}.mixer"), None, None)


def expanded_size(entries: Entries) -> int:
    """The usual width of the recurrence."""
    return int(entries.factor("expand") * entries.size("hidden_size"))


def recurrent_config(entries: Entries, state: tuple[int, ...], **options: Any) -> ModelConfig:
    """Read the keys that both versions share. `options` are the other fields of `Recurrence`."""
    entries.choice("hidden_act", "silu", "swish")
    layers, bias = count_layers(entries), entries.flag("use_bias")
    taps, conv_bias = entries.size("conv_kernel"), entries.flag("use_conv_bias")
    return ModelConfig(
        model_type=entries["model_type"],
        dtype=read_dtype(entries),
        vocabulary=entries.size("vocab_size", most=MAX_VOCABULARY),
        layers=layers,
        hidden_size=entries.size("hidden_size"),
        mlp_size=0,
        q_heads=0,
        kv_heads=0,
        head_size=0,
        eps=expect_float("layer_norm_epsilon", entries["layer_norm_epsilon"], 0, MAX_FACTOR),
        rope=NO_ROPE,
        tied_embeddings=entries.flag("tie_word_embeddings"),
        windows=(None,) * layers,
        activation=SWIGLU,
        qkv_bias=bias,
        o_bias=bias,
        recurrence=Recurrence(frozenset(range(layers)), state, taps, conv_bias=conv_bias, **options),
        embedding_module="backbone.embeddings",
        final_norm_module="backbone.norm_f",
    )
