"""Gated MLPs: a single one, or a mixture of experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..sharding import Split
from ..weights import Matrix, Parts, Weight
from .base import Context, Linear
from .quantized import Quantized, SideBySide, quantized_experts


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
