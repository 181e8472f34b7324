"""What `config.json` and `generation_config.json` say about a model, in every spelling that publishers use."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.contracts.attention import MAX_HEAD_SIZE, MIN_HEAD_SIZE
from ..interop.rope_table import rope_context, rope_kind, rope_table
from .checks import expect_float, expect_int
from .folder import Folder
from .sampling import SamplingParams

# The supported model types, each with what an absent key means for it.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
MODEL_TYPES: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}


@dataclass(frozen=True)
class Rope:
    """A model's rotary embedding, in the terms of `rope_table`."""

    size: int
    max_positions: int
    base: float
    scaling: dict[str, Any]

    @property
    def context(self) -> int:
        """The longest sequence that it covers."""
        return rope_context(self.max_positions, self.scaling)

    @property
    def usual_context(self) -> int:
        """The longest that costs shorter ones nothing: past it, LongRoPE changes the angles of every position."""
        if rope_kind(self.scaling) == "longrope":
            return int(self.scaling.get("original_max_position_embeddings") or self.context)
        return self.context

    def table(self, rows: int) -> NDArray[np.float32]:
        """The cosines and sines of the first `rows` positions."""
        return rope_table(self.size, self.max_positions, base=self.base, scaling=self.scaling, rows=rows)


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """The sizes and options of a decoder. `window` is None unless some layer's attention slides."""

    model_type: str
    dtype: str
    vocabulary: int
    layers: int
    hidden_size: int
    mlp_size: int
    q_heads: int
    kv_heads: int
    head_size: int
    eps: float
    rope: Rope
    window: int | None
    qk_norm: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    tied_embeddings: bool


@dataclass(frozen=True)
class GenerationConfig:
    """The tokens that end a model's answers, and the sampling that its publisher suggests."""

    eos_token_ids: frozenset[int]
    sampling: SamplingParams


def read_model_config(folder: Folder) -> ModelConfig:
    """Read `config.json`, refusing by name whatever Gemel would get wrong."""
    entries = folder.read_json("config.json")
    with folder.blame("config.json"):
        _refuse_unsupported(entries)
        return _model_config({**MODEL_TYPES[entries["model_type"]], **entries})


def read_generation_config(folder: Folder) -> GenerationConfig:
    """Read the optional `generation_config.json`. A model that suggests no sampling is decoded greedily."""
    eos_token_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        entries = folder.read_json(name, optional=True)
        listed = entries.get("eos_token_id")
        with folder.blame(name):
            tokens = listed if isinstance(listed, list) else [listed]
            eos_token_ids.update(expect_int("eos_token_id", token) for token in tokens if token is not None)

    suggested = {key: entries[key] for key in ("temperature", "top_k", "top_p") if entries.get(key) is not None}
    with folder.blame("generation_config.json"):
        if not _flag(entries, "do_sample", default=bool(suggested)):
            suggested["temperature"] = 0.0
        return GenerationConfig(frozenset(eos_token_ids), SamplingParams(**suggested))


def _refuse_unsupported(entries: dict[str, Any]) -> None:
    model_type = entries.get("model_type")
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        raise ValueError(f"model_type {model_type!r} is not supported; Gemel runs {', '.join(MODEL_TYPES)}")
    # A checkpoint with code of its own may borrow a known model_type.
    known, listed = [f"{name}forcausallm" for name in MODEL_TYPES], entries.get("architectures")
    if listed and not (isinstance(listed, list) and any(str(name).lower() in known for name in listed)):
        raise ValueError(f"architectures {listed!r} is not supported; Gemel runs causal {', '.join(MODEL_TYPES)}")
    if entries.get("quantization_config"):
        raise ValueError("quantization_config is not supported; use the model's unquantized checkpoint")
    if entries.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {entries['hidden_act']!r} is not supported; it must be silu")
    for option in ("rope_interleaved", "dual_chunk_attention_config"):
        if entries.get(option):
            raise ValueError(f"{option} is not supported")


def _model_config(entries: dict[str, Any]) -> ModelConfig:
    model_type = entries["model_type"]
    layers, hidden_size = _size(entries, "num_hidden_layers"), _size(entries, "hidden_size")
    q_heads = _size(entries, "num_attention_heads")
    kv_heads = _size(entries, "num_key_value_heads", default=q_heads)
    head_size = _size(entries, "head_dim", default=hidden_size // q_heads)
    if q_heads % kv_heads:
        raise ValueError(f"num_attention_heads ({q_heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"head_dim must be from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}, got {head_size}")
    attention_bias = model_type in ("llama", "qwen3") and _flag(entries, "attention_bias")
    return ModelConfig(
        model_type=model_type,
        dtype=str(entries.get("dtype") or entries.get("torch_dtype") or "float32"),
        vocabulary=_size(entries, "vocab_size"),
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=_size(entries, "intermediate_size"),
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=expect_float("rms_norm_eps", entries.get("rms_norm_eps", 1e-6), 0),
        rope=_rope(entries, head_size),
        window=_size(entries, "sliding_window") if _some_layer_slides(entries, layers) else None,
        qk_norm=model_type == "qwen3",
        qkv_bias=attention_bias or model_type == "qwen2",
        o_bias=attention_bias,
        mlp_bias=model_type == "llama" and _flag(entries, "mlp_bias"),
        tied_embeddings=_flag(entries, "tie_word_embeddings"),
    )


def _rope(entries: dict[str, Any], head_size: int) -> Rope:
    """Older configs keep the base at the top level and the rest in `rope_scaling`; newer ones use `rope_parameters`."""
    old, new = entries.get("rope_scaling") or {}, entries.get("rope_parameters") or {}
    if not all(isinstance(part, dict) and not any(isinstance(v, dict) for v in part.values()) for part in (old, new)):
        raise ValueError("rope_scaling and rope_parameters must each be one flat object, shared by all layers")
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    scaling = {key: value for part in (entries, new) for key in shared if (value := part.get(key)) is not None}
    # Model cards tell users to add `rope_scaling` by hand, so its kind wins where a file has both.
    scaling |= {key: value for key, value in (old or new).items() if value is not None}
    # As in transformers, the top level has the last word on this one.
    if (original := entries.get("original_max_position_embeddings")) is not None:
        scaling["original_max_position_embeddings"] = original
    if "factor" in scaling:
        expect_float("the RoPE factor", scaling["factor"], 0)

    share = expect_float("partial_rotary_factor", scaling.get("partial_rotary_factor", 1), 0, 1)
    rope = Rope(
        size=head_size if rope_kind(scaling) == "proportional" else int(head_size * share),
        max_positions=_size(entries, "max_position_embeddings"),
        base=expect_float("rope_theta", scaling.get("rope_theta", 10000), 1),
        scaling=scaling,
    )
    rope.table(rows=1)  # A bad option is reported now, before any weight is fetched.
    return rope


def _some_layer_slides(entries: dict[str, Any], layers: int) -> bool:
    if entries["model_type"] == "llama" or entries["sliding_window"] is None:
        return False
    if entries["model_type"] == "mistral":
        return True
    if not _flag(entries, "use_sliding_window"):
        return False
    if isinstance(entries.get("layer_types"), list):
        return "sliding_attention" in entries["layer_types"]
    return expect_int("max_window_layers", entries["max_window_layers"]) < layers


def _size(entries: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if entries.get(key) is None else entries[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    return expect_int(key, value, 1)


def _flag(entries: dict[str, Any], key: str, default: bool = False) -> bool:
    value = default if entries.get(key) is None else entries[key]
    if value not in (True, False):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return bool(value)
