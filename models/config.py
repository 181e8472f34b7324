"""A model's sizes and options, in Gemel's own terms. Its architecture reads them from `config.json`."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interop.contracts.activation import Formula
from ..interop.contracts.convolution import MAX_TAPS
from ..interop.contracts.routing import Scoring
from ..interop.rope_table import rope_context, rope_kind, rope_table
from .sharding import Sharding

MAX_POSITIONS = 2**31 - 1
MAX_HEADS_IN_ALL = 2**16  # Far past any real model
MAX_STATE_SIZE = 256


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

    @property
    def has_states(self) -> bool:
        """Whether any layer is recurrent."""
        return self.paged_layers < self.layers
