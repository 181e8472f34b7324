"""The keys of `config.json` that model types share, in every spelling that publishers use."""

from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np

from ...interop.contracts.activation import Formula
from ...interop.contracts.attention import MAX_HEAD_SIZE, MIN_HEAD_SIZE
from ...interop.contracts.routing import MAX_TOP_K
from ...interop.contracts.sorting import MAX_EXPERTS
from ...interop.rope_table import rope_kind
from ..checks import expect_float
from ..config import MAX_POSITIONS, Mixture, ModelConfig, Rope
from ..files.entries import MAX_FACTOR, Entries

# Far past any real model. A damaged config is refused before its tensors are listed.
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_VOCABULARY = 2**22
MAX_EXPERTS_IN_ALL = 2**17
ALL_LAYERS, EVEN_LAYERS = range(MAX_LAYERS), range(0, MAX_LAYERS, 2)
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
SWIGLU = Formula("silu", "first", limit=None, alpha=1.0, beta=0.0)


def decoder_config(
    entries: Entries, *, sliding: Container[int] = (), activation: Formula | None = None, **options: Any
) -> ModelConfig:
    """Read the keys that model types share. `options` are the other fields.

    The `sliding` layers heed `sliding_window`. A model type with an `activation` of its own ignores `hidden_act`.
    """
    if activation is None and entries.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {entries['hidden_act']!r} is not supported; it must be silu")
    for option in ("rope_interleaved", "dual_chunk_attention_config"):
        entries.refuse(option)
    layers, hidden_size = count_layers(entries), entries.size("hidden_size")
    q_heads = entries.size("num_attention_heads", most=MAX_HEADS)
    kv_heads = entries.size("num_key_value_heads", default=q_heads)
    head_size = entries.size("head_dim", default=hidden_size // q_heads)
    if q_heads % kv_heads:
        raise ValueError(f"num_attention_heads ({q_heads}) must be a multiple of num_key_value_heads ({kv_heads})")
    if not MIN_HEAD_SIZE <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"head_dim must be from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}, got {head_size}")
    has_window = entries.get("sliding_window") is not None and any(i in sliding for i in range(layers))
    window = entries.size("sliding_window", most=MAX_POSITIONS) if has_window else None
    return ModelConfig(
        model_type=entries["model_type"],
        dtype=read_dtype(entries),
        vocabulary=entries.size("vocab_size", most=MAX_VOCABULARY),
        layers=layers,
        hidden_size=hidden_size,
        mlp_size=entries.size("intermediate_size"),
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=expect_float("rms_norm_eps", entries.get("rms_norm_eps", 1e-6), 0, MAX_FACTOR),
        rope=_rope(entries, head_size),
        tied_embeddings=entries.flag("tie_word_embeddings"),
        windows=tuple(window if i in sliding else None for i in range(layers)),
        activation=activation or SWIGLU,
        **options,
    )


def count_layers(entries: Entries) -> int:
    """Read `num_hidden_layers`."""
    return entries.size("num_hidden_layers", most=MAX_LAYERS)


def read_dtype(entries: Entries) -> str:
    """The checkpoint's own dtype."""
    return str(entries.get("dtype") or entries.get("torch_dtype") or "float32")


def layers_of_type(entries: Entries, wanted: str, usual: Collection[int]) -> Collection[int]:
    """The layers that `layer_types` marks as `wanted`, or without that key the `usual` ones. The rest are full."""
    if entries.get("layer_types") is None:
        return usual
    kinds, layers = entries.names("layer_types"), count_layers(entries)
    if unknown := [kind for kind in kinds if kind not in ("full_attention", wanted)]:
        raise ValueError(f"{unknown[0]!r} in layer_types is not supported; each must be full_attention or {wanted}")
    if len(kinds) != layers:
        raise ValueError(f"layer_types must list all {layers} layers of num_hidden_layers, got {len(kinds)}")
    return {index for index, kind in enumerate(kinds) if kind == wanted}


def read_mixture(
    entries: Entries, *, default_experts: int, size_key: str, renormalize: bool, dense_layers: Iterable[int] = ()
) -> Mixture:
    """Read the experts' keys. Their number has several names, and transformers may save it under another."""
    counts = {key: entries.size(key, most=MAX_EXPERTS) for key in EXPERT_COUNTS if entries.get(key) is not None}
    if len(set(counts.values())) > 1:
        raise ValueError(" and ".join(f"{key} ({count})" for key, count in counts.items()) + " must agree")
    key, experts = next(iter(counts.items()), ("num_local_experts", default_experts))
    if (total := experts * count_layers(entries)) > MAX_EXPERTS_IN_ALL:
        raise ValueError(f"{key} times num_hidden_layers must be at most {MAX_EXPERTS_IN_ALL}, got {total}")
    if (top_k := entries.size("num_experts_per_tok")) > min(experts, MAX_TOP_K):
        raise ValueError(f"num_experts_per_tok must be at most {key} ({experts}) and {MAX_TOP_K}, got {top_k}")
    return Mixture(experts, top_k, entries.size(size_key), renormalize, frozenset(dense_layers))


def _rope(entries: Entries, head_size: int) -> Rope:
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
        max_positions=entries.size("max_position_embeddings", most=MAX_POSITIONS),
        base=expect_float("rope_theta", scaling.get("rope_theta", 10000), 1),
        scaling=scaling,
    )
    _expect_usable(rope)
    return rope


def _expect_usable(rope: Rope) -> None:
    """Report a bad option now, before any weight is fetched."""
    try:
        with np.errstate(all="ignore"):
            is_finite = bool(np.isfinite(rope.table(rows=2)).all())
        context = min(rope.context, rope.usual_context)
    except (ArithmeticError, TypeError):
        is_finite = False
    if not is_finite:
        raise ValueError(f"the RoPE settings give no finite angles: rope_theta {rope.base} with {rope.scaling}")
    if context < 2:
        raise ValueError(f"max_position_embeddings and its RoPE scaling must give 2 positions or more, got {context}")
