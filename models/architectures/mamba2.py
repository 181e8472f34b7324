"""Mamba-2: Mamba with heads, and a gated norm after the recurrence."""

import math

from ..checks import expect_float
from ..config import ModelConfig
from ..files.entries import Entries
from ..layers.decoder import Layer
from ..layers.recurrent import Mamba2
from . import mamba
from .common import MAX_HEADS

DEFAULTS = {**mamba.DEFAULTS, "num_heads": 128, "head_dim": 64, "state_size": 128, "n_groups": 8}
DEFAULTS |= {"tie_word_embeddings": False}
# JSON has no infinity. Python writes one all the same, and transformers an object.
_UNBOUNDED = (math.inf, {"__float__": "Infinity"}, None)


def configure(entries: Entries) -> ModelConfig:
    heads, size, groups = entries.size("num_heads", most=MAX_HEADS), entries.size("head_dim"), entries.size("n_groups")
    if heads * size != (inner := mamba.expanded_size(entries)):
        raise ValueError(f"num_heads ({heads}) times head_dim ({size}) must be expand times hidden_size ({inner})")
    if heads % groups:
        raise ValueError(f"num_heads ({heads}) must be a multiple of n_groups ({groups})")
    if not entries.flag("rms_norm", default=True):
        raise ValueError("rms_norm must be true")
    limits = entries.get("time_step_limit") or [0, None]
    if not isinstance(limits, list) or len(limits) != 2:
        raise ValueError(f"time_step_limit must be a list of two numbers, got {limits!r}")
    least = expect_float("the first of time_step_limit", limits[0], 0)
    most = None if limits[1] in _UNBOUNDED else expect_float("the second of time_step_limit", limits[1], least)
    state = (heads, size, entries.size("state_size"))
    return mamba.recurrent_config(entries, state, groups=groups, dt_min=least or None, dt_max=most)


def describe_layer(config: ModelConfig, index: int) -> Layer:
    return mamba.describe_layer(config, index, Mamba2)
