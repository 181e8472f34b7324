"""The layers that architectures share.

Each is a named tuple of arrays, and so a tree to JAX. `describe` makes one with a `Weight` in place of each array, and
calling a loaded one runs it. A `Matrix` may load as a `Quantized` one.

Among several ranks, a layer's first product is split by outputs and its last by inputs, and the results are summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..files.checkpoint import Matrix, Parts, Weight
from ..sharding import Cut, Sharding, Split
from .batch import Batch
from .caches import Cache
from .ops import ModelOps
from .quantized import Quantized, SideBySide, quantized_experts


class Context(NamedTuple):
    """What is the same for every layer of a step."""

    ops: ModelOps
    config: ModelConfig
    batch: Batch
    rope_table: Array  # None if nothing rotates
    is_padding: Array | None  # bool [tokens], in a model with experts
    expert_map: Array | None = None  # As in `fused_experts`, if this rank holds only some experts

    def summed(self, x: Array) -> Array:
        """The sum of `x` over the ranks. With one rank, it launches nothing."""
        sharding = self.config.sharding
        return x if sharding.ranks == 1 else self.ops.all_reduce(x, group=sharding.group)


@dataclass(frozen=True)
class Window:
    """How many keys a query sees, its own included. JAX takes it as a constant, where it would trace a bare number."""

    keys: int


def describe_norm(config: ModelConfig, module: str, size: int | None = None) -> Weight:
    """The weight of an RMS norm, by default of the hidden states. 16 bits could not hold its sum with an offset."""
    shape, offset = (size or config.hidden_size,), config.norm_offset
    return Weight(shape, [{f"{module}.weight": shape}], dtype="float32" if offset else None, offset=offset)


class Linear(NamedTuple):
    """One projection, or several of the same input side by side."""

    weight: Array  # [outputs, inputs]
    bias: Array | None

    @staticmethod
    def describe(module: str, inputs: int, has_bias: bool, **outputs: int) -> "Linear":
        weight = Matrix.joined({f"{module}.{name}.weight": (size, inputs) for name, size in outputs.items()})
        bias = Weight.joined({f"{module}.{name}.bias": (size,) for name, size in outputs.items()})
        return Linear(weight, bias if has_bias else None)

    def by_outputs(self, sharding: Sharding, *cuts: Cut) -> "Linear":
        """Of a described one: each rank computes some of the outputs."""
        return Linear(*(array and replace(array, split=sharding.split(0, *cuts)) for array in self))

    def by_inputs(self, sharding: Sharding, cut: Cut) -> "Linear":
        """Of a described one: each rank takes some of the inputs, and the ranks' results add up to the whole."""
        bias = self.bias and replace(self.bias, split=sharding.split(0, sharding.once(self.bias.size)))
        return Linear(replace(self.weight, split=sharding.split(1, cut)), bias)

    def as_sensitive(self) -> "Linear":
        """Of a described one: it stays in floats, unless it was published otherwise."""
        return self._replace(weight=replace(self.weight, is_sensitive=True))

    def ungrouped(self, groups: int, sizes: Sequence[int], order: Sequence[int] | None = None) -> "Linear":
        """Of a described one, whose first tensor gives a rank `groups` runs of parts of these `sizes`.

        Each part is gathered. They follow one another in `order`, or else as they did in a run.
        """
        parts = np.split(np.arange(groups * sum(sizes)).reshape(groups, -1), np.cumsum(sizes)[:-1], axis=1)
        rows = np.concatenate([parts[i].ravel() for i in order or range(len(parts))])
        return Linear(*(array and replace(array, row_order=rows) for array in self))


class Attention(NamedTuple):
    """Grouped-query attention with RoPE. It may norm its queries and keys, gate its result, have sinks, and slide."""

    qkv: Linear  # After any gates
    q_norm: Array | None
    k_norm: Array | None
    o: Linear
    sinks: Array | None  # float32 [q_heads]
    window: Window | None

    @staticmethod
    def describe(config: ModelConfig, module: str, window: int | None) -> "Attention":
        sharding, hidden, heads, size = config.sharding, config.hidden_size, config.q_heads, config.head_size
        q = sharding.even(heads, 2 * size if config.gates_attention else size)
        kv, attended = sharding.even(config.kv_heads, size), sharding.even(heads, size)
        qkv = Linear.describe(module, hidden, config.qkv_bias, q_proj=q.size, k_proj=kv.size, v_proj=kv.size)
        qkv = qkv.by_outputs(sharding, q, kv, kv)
        sinks = Weight.joined({f"{module}.sinks": (heads,)}, sharding.split(0, sharding.even(heads)))
        return Attention(
            qkv=qkv.ungrouped(config.own_q_heads, [size] * 2, order=(1, 0)) if config.gates_attention else qkv,
            q_norm=describe_norm(config, f"{module}.q_norm", config.head_size) if config.qk_norm else None,
            k_norm=describe_norm(config, f"{module}.k_norm", config.head_size) if config.qk_norm else None,
            o=Linear.describe(module, attended.size, config.o_bias, o_proj=hidden).by_inputs(sharding, attended),
            sinks=replace(sinks, dtype="float32") if config.has_sinks else None,
            window=None if window is None else Window(window),
        )

    def __call__(self, context: Context, x: Array, cache: Cache) -> tuple[Array, Cache]:
        ops, config, batch, heads = context.ops, context.config, context.batch, context.config.own_q_heads
        qkv = ops.linear(x, *self.qkv).reshape(len(x), -1, config.head_size)
        gates, qkv = (qkv[:, :heads], qkv[:, heads:]) if config.gates_attention else (None, qkv)
        q, cache = cache.write(
            ops, qkv, batch, context.rope_table, q_weight=self.q_norm, k_weight=self.k_norm, eps=config.eps
        )
        # The table has a row for each position, so a window at least as long hides nothing.
        window = self.window.keys if self.window and self.window.keys < len(context.rope_table) else None
        attended = cache.attend(
            ops, q, batch, scale=config.attention_scale, window=window, soft_cap=config.attention_cap, sinks=self.sinks
        )
        attended = attended if gates is None else ops.sigmoid_gate(attended, gates)
        projected = ops.linear(attended.reshape(len(x), -1), *self.o)
        return ops.scaled(context.summed(projected), config.branch_scale), cache


class Mlp(NamedTuple):
    """A gated MLP. Its result has yet to be summed over the ranks, as has that of `Experts`."""

    gate_up: Linear
    down: Linear

    @staticmethod
    def describe(config: ModelConfig, module: str, size: int | None = None) -> "Mlp":
        sharding, hidden, size = config.sharding, config.hidden_size, size or config.mlp_size
        gate_up = Linear.describe(module, hidden, config.mlp_bias, gate_proj=size, up_proj=size)
        down, cut = Linear.describe(module, size, config.mlp_bias, down_proj=hidden), sharding.padded(size)
        return Mlp(gate_up.by_outputs(sharding, cut, cut), down.by_inputs(sharding, cut))

    def __call__(self, context: Context, x: Array) -> Array:
        ops, config = context.ops, context.config
        gate_up = ops.linear(x, *self.gate_up)
        return ops.scaled(ops.gated_linear(gate_up, *self.down, config.activation), config.branch_scale)


class ExpertNames(NamedTuple):
    """One way to store a layer's router and experts, under `module`. A `*` stands for each expert's number."""

    module: str
    router: str
    gate_up: tuple[str, ...]  # One tensor, or the gate's and the up projection's.
    down: str

    @staticmethod
    def single(module: str, router: str, gate: str, up: str, down: str) -> "ExpertNames":
        """Three matrices for each expert."""
        gate, up, down = (f"experts.*.{name}.weight" for name in (gate, up, down))
        return ExpertNames(module, router, (gate, up), down)

    @staticmethod
    def stacked(module: str, router: str) -> "ExpertNames":
        """As transformers holds them in memory, and as trainers therefore save them."""
        return ExpertNames(module, router, ("experts.gate_up_proj",), "experts.down_proj")


class Experts(NamedTuple):
    """Gated MLPs, of which a router picks a few for each token. A shared one may take every token."""

    router: Array  # [experts, hidden_size]
    gate_up: Array  # [experts, 2 * size, hidden_size]
    down: Array  # [experts, hidden_size, size]
    router_bias: Array | None
    gate_up_bias: Array | None
    down_bias: Array | None
    choice_bias: Array | None = None  # float32 [experts], the `bias` of `route`
    shared: Mlp | None = None
    shared_gate: Array | None = None  # [1, hidden_size]. The sigmoid of its product weighs the shared expert.

    @staticmethod
    def describe(
        config: ModelConfig, prefix: str, spellings: Sequence[ExpertNames], *, is_transposed: bool = False
    ) -> "Experts":
        """The first of `spellings` is the publisher's. `is_transposed` is that of the two stacks, as in `Weight`."""
        assert config.mixture
        count, size, hidden = config.mixture.experts, config.mixture.size, config.hidden_size

        def parts(module: str, names: Sequence[str], rows: int, columns: int) -> Parts:
            matrix = (rows // len(names), columns)
            return {f"{prefix}.{module}.{name}": matrix if "*" in name else (count, *matrix) for name in names}

        def bias(matrices: Sequence[Parts], *shape: int, split: Split | None = None) -> Weight | None:
            biases = [{_bias_name(name): stored[:-1] for name, stored in each.items()} for each in matrices]
            return Weight(shape, biases, split=split) if config.mlp_bias else None

        routers: list[Parts] = [{f"{prefix}.{s.module}.{s.router}": (count, hidden)} for s in spellings]
        gate_ups = [parts(s.module, s.gate_up, 2 * size, hidden) for s in spellings]
        downs = [parts(s.module, [s.down], hidden, size) for s in spellings]
        by_rows, by_columns, once = _expert_splits(config)
        stack = partial(Matrix, experts=prefix, is_transposed=is_transposed)
        return Experts(
            router=Matrix((count, hidden), routers, is_sensitive=True),
            gate_up=stack((count, 2 * size, hidden), gate_ups, split=by_rows),
            down=stack((count, hidden, size), downs, split=by_columns),
            router_bias=bias(routers, count),
            gate_up_bias=bias(gate_ups, count, 2 * size, split=by_rows),
            down_bias=bias(downs, count, hidden, split=once),
        )

    def __call__(self, context: Context, x: Array) -> Array:
        ops, config, mixture = context.ops, context.config, context.config.mixture
        assert mixture
        if self.choice_bias is None:
            logits = ops.linear(x, self.router, self.router_bias)
        else:
            # The bias tells apart experts whose logits would be equal in 16 bits.
            logits = ops.skinny_matmul(x, self.router, self.router_bias, out_dtype="float32")
        # Padding goes to no expert, or a half-empty bucket would read weights that no token needs.
        weights, ids = ops.route(
            logits,
            top_k=mixture.top_k,
            scoring=mixture.scoring,
            bias=self.choice_bias,
            groups=mixture.groups,
            kept_groups=mixture.kept_groups,
            renormalize=mixture.renormalize,
            scale=mixture.scale,
            is_padding=context.is_padding,
        )
        layer = partial(quantized_experts, ops) if isinstance(self.down, Quantized) else ops.fused_experts
        options = {"w1_bias": self.gate_up_bias, "w2_bias": self.down_bias, **config.activation._asdict()}
        options |= {"scale": config.branch_scale, "expert_map": context.expert_map}
        routed = partial(layer, x, self.gate_up, self.down, weights, ids, **options)
        if self.shared is None:
            return routed()
        if self.shared_gate is not None:
            return routed() + ops.sigmoid_gate(self.shared(context, x), ops.linear(x, self.shared_gate))
        shared_w1, shared_w2 = (linear.weight for linear in self.shared)
        if isinstance(shared_w1, Quantized | SideBySide) or isinstance(shared_w2, Quantized):
            return routed() + self.shared(context, x)
        return routed(shared_w1=shared_w1, shared_w2=shared_w2)


def _expert_splits(config: ModelConfig) -> list[Split | None]:
    """Those of the first stack and its bias, of the second stack, and of the second's bias."""
    sharding, mixture = config.sharding, config.mixture
    assert mixture
    if sharding.by_experts:
        return 3 * [sharding.split(0, sharding.even(mixture.experts))]
    cut = sharding.even(mixture.size)
    rows = [sharding.even(mixture.size, 2)] if config.activation.gate == "interleaved" else [cut, cut]
    return [sharding.split(1, *rows), sharding.split(2, cut), sharding.split(1, sharding.once(config.hidden_size))]


def _bias_name(matrix: str) -> str:
    """A module has a `bias` beside its `weight`. A bare stack of experts has one named after it."""
    return matrix.removesuffix("weight") + "bias" if matrix.endswith(".weight") else f"{matrix}_bias"
