"""The supported model types.

Each is a module, named after its `model_type`, with the members of `Architecture`. `common` has what they share.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from ..config import ModelConfig
from ..files.entries import Entries
from ..files.folder import Folder
from ..layers.decoder import Layer, Params
from ..messages import blame
from . import (
    deepseek_v3,
    deepseek_v32,
    gemma2,
    gpt_oss,
    granitemoe,
    kimi_linear,
    llama,
    mamba,
    mamba2,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_next,
)


class Architecture(Protocol):
    """What sets one model type apart."""

    @property
    def DEFAULTS(self) -> Mapping[str, Any]:
        """What an absent key of `config.json` means."""

    def configure(self, entries: Entries) -> ModelConfig:
        """Read `config.json`, whose defaults are filled in."""

    def describe_layer(self, config: ModelConfig, index: int) -> Layer:
        """A layer, with a `Weight` in place of each array."""


MODEL_TYPES: dict[str, Architecture] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma2": gemma2,
    "granitemoe": granitemoe,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "gpt_oss": gpt_oss,
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "mamba": mamba,
    "mamba2": mamba2,
    "qwen3_next": qwen3_next,
    "kimi_linear": kimi_linear,
}


def read_model_config(folder: Folder) -> ModelConfig:
    """Read `config.json`, refusing by name whatever Gemel would get wrong."""
    entries = folder.read_json("config.json")
    with blame(folder.path, "config.json"):
        architecture = _identify(entries)
        return architecture.configure(Entries({**architecture.DEFAULTS, **entries}))


def describe_params(config: ModelConfig, *, tied: bool) -> Params:
    """The parameters, with a `Weight` in place of each array that a checkpoint supplies, and no RoPE table yet."""
    architecture = MODEL_TYPES[config.model_type]
    layers = [architecture.describe_layer(config, index) for index in range(config.layers)]
    return Params.describe(config, layers, tied=tied)


def _identify(entries: dict[str, Any]) -> Architecture:
    model_type = entries.get("model_type")
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        raise ValueError(f"model_type {model_type!r} is not supported; Gemel runs {', '.join(MODEL_TYPES)}")
    # A checkpoint with code of its own may borrow a known model_type.
    known, listed = [f"{name.replace('_', '')}forcausallm" for name in MODEL_TYPES], entries.get("architectures")
    if listed and not (isinstance(listed, list) and any(str(name).lower() in known for name in listed)):
        raise ValueError(f"architectures {listed!r} is not supported; Gemel runs causal {', '.join(MODEL_TYPES)}")
    return MODEL_TYPES[model_type]
