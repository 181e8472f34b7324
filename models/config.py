"""What `config.json` and `generation_config.json` say about a model, in every spelling that publishers use."""

import math
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.contracts.activation import Formula
from ..interop.contracts.attention import MAX_HEAD_SIZE, MIN_HEAD_SIZE
from ..interop.contracts.convolution import MAX_TAPS
from ..interop.contracts.routing import MAX_TOP_K, Scoring
from ..interop.contracts.sorting import MAX_EXPERTS
from ..interop.rope_table import rope_context, rope_kind, rope_table
from .checks import expect_float, expect_int
from .files.entries import MAX_FACTOR, Entries
from .files.folder import Folder
from .messages import blame
from .sampling import SamplingParams
from .sharding import Sharding

# Far past any real model. A damaged config is refused before its tensors are listed.
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_VOCABULARY = 2**22
MAX_POSITIONS = 2**31 - 1
MAX_HEADS_IN_ALL = 2**16
MAX_EXPERTS_IN_ALL = 2**17
ALL_LAYERS, EVEN_LAYERS = range(MAX_LAYERS), range(0, MAX_LAYERS, 2)
MAX_STATE_SIZE = 256
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
SWIGLU = Formula("silu", "first", limit=None, alpha=1.0, beta=0.0)


@dataclass(frozen=True)
class Rope:
    """A model's context and its rotary embedding, in the terms of `rope_table`. With a `size` of 0, nothing rotates."""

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


NO_ROPE = Rope(size=0, max_positions=MAX_POSITIONS, base=1.0, scaling={})


@dataclass(frozen=True)
class Mixture:
    """A model's experts: how many a layer has, how many a token takes, and the width of each.

    The fields from `scoring` to `scale` are as in `route`.
    """

    experts: int
    top_k: int
    size: int
    renormalize: bool
    dense_layers: frozenset[int]
    scoring: Scoring = "softmax"
    groups: int | None = None
    kept_groups: int | None = None
    scale: float = 1.0
    shared_size: int = 0  # The width of an expert that takes every token


@dataclass(frozen=True)
class Latents:
    """Latent attention: the widths of the two latents, and of a head's unrotated part, rotated part and value."""

    q_size: int | None  # None if the queries have no latent
    kv_size: int
    plain_size: int
    rope_size: int
    value_size: int
    interleaved: bool


@dataclass(frozen=True)
class Index:
    """The scorer that picks the `top_k` keys to which each token attends."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True)
class Recurrence:
    """The layers that keep a state in place of keys and values.

    Attributes:
        state: the shape of a sequence's state: `(heads, head_size, state_size)`, or Mamba-1's `(channels, state_size)`.
        taps: of the convolution before the recurrence.
        groups: how many sets of heads share their keys and queries, which Mamba calls b and c.
        dt_rank: of Mamba-1's projection to its steps. It makes b and c after the convolution.
        is_split: ranks share out its groups. Otherwise each runs all of it.
    """

    layers: frozenset[int]
    state: tuple[int, ...]
    taps: int
    groups: int = 1
    conv_bias: bool = False
    dt_rank: int | None = None
    dt_min: float | None = None
    dt_max: float | None = None
    is_split: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.taps <= MAX_TAPS:
            raise ValueError(f"the convolution's kernel must have a size from 2 to {MAX_TAPS}, got {self.taps}")
        if max(self.state[1:]) > MAX_STATE_SIZE:
            raise ValueError(f"a recurrent head's sizes must be at most {MAX_STATE_SIZE}, got {list(self.state[1:])}")

    @property
    def width(self) -> int:
        """Of a token's result."""
        return math.prod(self.state[:-1])

    @property
    def conv_channels(self) -> int:
        """The width of what is convolved."""
        return self.width if self.dt_rank else self.width + 2 * self.groups * self.state[-1]


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """The sizes and options of a decoder. With `latents`, the cache has one head: a latent and a rotated key.

    Sizes are those of the whole model, however many ranks share it.
    """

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
    tied_embeddings: bool
    windows: tuple[int | None, ...]  # How many keys a query sees in each layer, its own included. None is all.
    activation: Formula
    qk_norm: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False  # In experts and their router too
    has_sinks: bool = False
    gates_attention: bool = False  # By the sigmoid of a projection that lies beside each head's query
    norm_offset: float = 0.0  # Added to the weights of every norm
    mixture: Mixture | None = None
    latents: Latents | None = None
    index: Index | None = None
    recurrence: Recurrence | None = None
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # To the model's dtype, before it multiplies
    attention_scale: float | None = None  # In place of head_size ** -0.5
    attention_cap: float | None = None  # Scores become cap * tanh(score / cap)
    branch_scale: float = 1.0  # On all that is added to the residual stream
    logit_scale: float = 1.0
    logit_cap: float | None = None
    embedding_module: str = "model.embed_tokens"
    final_norm_module: str = "model.norm"
    sharding: Sharding = field(default_factory=Sharding)

    def __post_init__(self) -> None:
        state = self.recurrence.state if self.recurrence else ()
        if (total := self.layers * max(self.q_heads, math.prod(state[:-2]))) > MAX_HEADS_IN_ALL:
            raise ValueError(f"a layer's heads times num_hidden_layers must be at most {MAX_HEADS_IN_ALL}, got {total}")

    @property
    def own_q_heads(self) -> int:
        """How many query heads a rank has."""
        return self.sharding.even(self.q_heads).share

    @property
    def own_kv_heads(self) -> int:
        """How many heads a rank caches."""
        return self.sharding.even(self.kv_heads).share

    @property
    def own_recurrence(self) -> Recurrence:
        """The sizes of what a rank runs of the recurrent layers."""
        sizes, ranks = self.recurrence, self.sharding.ranks
        assert sizes
        if not sizes.is_split:
            return sizes
        return replace(sizes, state=(sizes.state[0] // ranks, *sizes.state[1:]), groups=sizes.groups // ranks)

    def is_recurrent(self, layer: int) -> bool:
        """Whether a layer keeps a state, and no pages."""
        return self.recurrence is not None and layer in self.recurrence.layers

    @property
    def paged_layers(self) -> int:
        """How many layers keep pages."""
        return sum(not self.is_recurrent(layer) for layer in range(self.layers))


@dataclass(frozen=True)
class GenerationConfig:
    """The tokens that end a model's answers, and the sampling that its publisher suggests."""

    eos_token_ids: frozenset[int]
    sampling: SamplingParams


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


def read_generation_config(folder: Folder) -> GenerationConfig:
    """Read the optional `generation_config.json`. A model that suggests no sampling is decoded greedily."""
    eos_token_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        entries = Entries(folder.read_json(name, optional=True))
        listed = entries.get("eos_token_id")
        with blame(folder.path, name):
            tokens = listed if isinstance(listed, list) else [listed]
            eos_token_ids.update(expect_int("eos_token_id", token) for token in tokens if token is not None)

    keys = ("temperature", "top_k", "top_p", "min_p")
    suggested = {key: entries[key] for key in keys if entries.get(key) is not None}
    with blame(folder.path, "generation_config.json"):
        if not entries.flag("do_sample", default=bool(suggested)):
            suggested["temperature"] = 0.0
        if entries.get("repetition_penalty") is not None:  # It applies to greedy decoding too.
            suggested["repetition_penalty"] = entries["repetition_penalty"]
        return GenerationConfig(frozenset(eos_token_ids), SamplingParams(**suggested))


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
