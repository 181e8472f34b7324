"""Layers that keep one state for a sequence in place of its keys.

Each has a stepwise op for a step that only decodes, and one for long sequences. The two take turns on one state.
Ranks share out the heads of the delta rule. Each runs all of a Mamba layer, whose channels mix before its end.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...interop.contracts.checks import Array
from ..config import ModelConfig, Recurrence
from ..sharding import Sharding, Split
from ..weights import Parts, Weight
from .base import Context, Linear
from .batch import Batch
from .caches import States


class Convolution(NamedTuple):
    """Mixes each channel with its last few inputs, and applies a silu."""

    weight: Array  # [taps, channels]
    bias: Array | None

    @staticmethod
    def describe(sizes: Recurrence, *spellings: list[str], split: Split | None = None) -> "Convolution":
        """Each spelling lists modules that share the channels evenly."""

        def parts(modules: list[str], field: str, *taps: int) -> Parts:
            return {f"{module}.{field}": (sizes.conv_channels // len(modules), *taps) for module in modules}

        weights, biases = ([parts(each, *field) for each in spellings] for field in (("weight", sizes.taps), ("bias",)))
        weight = Weight((sizes.conv_channels, sizes.taps), weights, split=split, convert=np.transpose)
        return Convolution(weight, Weight((sizes.conv_channels,), biases, split=split) if sizes.conv_bias else None)

    def __call__(self, context: Context, x: Array, history: Array) -> tuple[Array, Array]:
        return context.ops.causal_conv(x, self.weight, history, bias=self.bias, **_sequences(context.batch))


class Mamba(NamedTuple):
    """Mamba-1. Every value of its state has a decay of its own."""

    x_gate: Linear
    conv: Convolution
    dt_b_c: Linear
    dt: Linear
    dt_bias: Array
    a: Array
    skip: Array
    o: Linear

    @staticmethod
    def describe(config: ModelConfig, module: str) -> "Mamba":
        sizes = config.recurrence
        assert sizes and sizes.dt_rank
        hidden, (channels, state_size) = config.hidden_size, sizes.state
        return Mamba(
            x_gate=Linear.describe(module, hidden, config.qkv_bias, in_proj=2 * channels),
            conv=Convolution.describe(sizes, [f"{module}.conv1d"]),
            dt_b_c=Linear.describe(module, channels, False, x_proj=sizes.dt_rank + 2 * state_size).as_sensitive(),
            dt=Linear.describe(module, sizes.dt_rank, False, dt_proj=channels).as_sensitive(),
            dt_bias=_float32(f"{module}.dt_proj.bias", channels),
            a=_decay_rates(module, channels, state_size),
            skip=_float32(f"{module}.D", channels),
            o=Linear.describe(module, channels, config.o_bias, out_proj=hidden),
        )

    def __call__(self, context: Context, x: Array, cache: States) -> tuple[Array, States]:
        ops, batch, (channels, size) = context.ops, context.batch, self.a.shape
        x_gate = ops.linear(x, *self.x_gate)
        x, history = self.conv(context, x_gate[:, :channels], cache.history)
        dt_b_c = ops.linear(x, *self.dt_b_c)
        dt, b, c = ops.linear(dt_b_c[:, : -2 * size], *self.dt), dt_b_c[:, -2 * size : -size], dt_b_c[:, -size:]
        scan = ops.selective_scan if batch.has_prompts else ops.selective_step
        options = {"skip": self.skip, "gate": x_gate[:, channels:], "dt_bias": self.dt_bias, "softplus": True}
        y, state, *_ = scan(x, dt, self.a, b[:, None], c[:, None], cache.state, **options, **_sequences(batch))
        return ops.linear(y, *self.o), States(state, history)


class Mamba2(NamedTuple):
    """Mamba-2. A head has one decay, so prompts can run on the tensor cores."""

    gate_inputs_dt: Linear
    conv: Convolution
    dt_bias: Array
    a: Array
    skip: Array
    norm: Array
    o: Linear

    @staticmethod
    def describe(config: ModelConfig, module: str) -> "Mamba2":
        sizes = config.recurrence
        assert sizes
        hidden, heads, width = config.hidden_size, sizes.state[0], sizes.width
        projected = width + sizes.conv_channels + heads
        return Mamba2(
            gate_inputs_dt=Linear.describe(module, hidden, config.qkv_bias, in_proj=projected),
            conv=Convolution.describe(sizes, [f"{module}.conv1d"]),
            dt_bias=_float32(f"{module}.dt_bias", heads),
            a=_decay_rates(module, heads),
            skip=_float32(f"{module}.D", heads),
            norm=Weight.joined({f"{module}.norm.weight": (width,)}),
            o=Linear.describe(module, width, config.o_bias, out_proj=hidden),
        )

    def __call__(self, context: Context, x: Array, cache: States) -> tuple[Array, States]:
        ops, batch, sizes = context.ops, context.batch, context.config.recurrence
        assert sizes
        projected, width, heads = ops.linear(x, *self.gate_inputs_dt), sizes.width, len(self.a)
        gate, dt = projected[:, :width], projected[:, -heads:]
        x_b_c, history = self.conv(context, projected[:, width:-heads], cache.history)
        scan = ops.chunked_scan if batch.has_prompts else ops.selective_step
        steps = {"dt_bias": self.dt_bias, "softplus": True, "dt_min": sizes.dt_min, "dt_max": sizes.dt_max}
        y, state = scan(x_b_c, dt, self.a, None, None, cache.state, skip=self.skip, **steps, **_sequences(batch))
        norm = {"eps": context.config.eps, "group_size": width // sizes.groups, "gate_first": True}
        y = ops.gated_rms_norm(y.reshape(gate.shape), gate, self.norm, **norm)
        return ops.linear(y, *self.o), States(state, history)


class DeltaInputs(NamedTuple):
    """What the delta rule takes, before any activation."""

    qkv: Array
    gate: Array
    beta: Array
    norm_gate: Array
    norm_activation: str


class HeadGates(NamedTuple):
    """The projections of a gated delta net, in which a head has one decay."""

    qkv_norm_gate: Linear
    beta_gate: Linear

    @staticmethod
    def describe(config: ModelConfig, module: str) -> "HeadGates":
        sizes = config.recurrence
        assert sizes
        (heads, _, key_size), hidden, groups = sizes.state, config.hidden_size, sizes.groups
        large = Linear.describe(module, hidden, False, in_proj_qkvz=sizes.conv_channels + sizes.width)
        small = Linear.describe(module, hidden, False, in_proj_ba=2 * heads).as_sensitive()
        sharding, own_groups = config.sharding, config.own_recurrence.groups

        def by_groups(linear: Linear, parts: list[int]) -> Linear:
            return linear.by_outputs(sharding, sharding.even(groups, sum(parts))).ungrouped(own_groups, parts)

        return HeadGates(
            by_groups(large, [key_size] * 2 + [sizes.width // groups] * 2), by_groups(small, [heads // groups] * 2)
        )

    def __call__(self, context: Context, x: Array, sizes: Recurrence) -> DeltaInputs:
        large, small = (context.ops.linear(x, *projection) for projection in self)
        heads, channels = sizes.state[0], sizes.conv_channels
        norm_gate = large[:, channels:].reshape(len(x), heads, -1)
        return DeltaInputs(large[:, :channels], small[:, heads:], small[:, :heads], norm_gate, "silu")


class ChannelGates(NamedTuple):
    """The projections of Kimi delta attention, in which each channel of a key has a decay. Both gates have low rank."""

    qkv: Linear
    latents_beta: Linear
    gate: Linear
    norm_gate: Linear

    @staticmethod
    def describe(config: ModelConfig, module: str) -> "ChannelGates":
        sizes = config.recurrence
        assert sizes
        (heads, _, size), hidden, width = sizes.state, config.hidden_size, sizes.width
        sharding = config.sharding
        cut, latent = sharding.even(heads, size), sharding.whole(size)
        qkv = Linear.describe(module, hidden, False, q_proj=width, k_proj=width, v_proj=width)
        small = Linear.describe(module, hidden, False, f_a_proj=size, g_a_proj=size, b_proj=heads)
        return ChannelGates(
            qkv.by_outputs(sharding, cut, cut, cut),
            small.by_outputs(sharding, latent, latent, sharding.even(heads)).as_sensitive(),
            Linear.describe(module, size, False, f_b_proj=width).by_outputs(sharding, cut).as_sensitive(),
            Linear.describe(module, size, False, g_b_proj=width).by_outputs(sharding, cut).as_sensitive(),
        )

    def __call__(self, context: Context, x: Array, sizes: Recurrence) -> DeltaInputs:
        linear, (heads, _, size) = context.ops.linear, sizes.state
        small = linear(x, *self.latents_beta)
        gate = linear(small[:, :size], *self.gate).reshape(len(x), heads, size)
        norm_gate = linear(small[:, size:-heads], *self.norm_gate).reshape(gate.shape)
        return DeltaInputs(linear(x, *self.qkv), gate, small[:, -heads:], norm_gate, "sigmoid")


class DeltaRule(NamedTuple):
    """Linear attention whose state forgets by a gate, and is corrected towards each new value."""

    inputs: HeadGates | ChannelGates
    conv: Convolution
    a_log: Array
    gate_bias: Array
    norm: Array
    o: Linear

    @staticmethod
    def describe_by_heads(config: ModelConfig, module: str) -> "DeltaRule":
        """Qwen3-Next's."""
        sizes = config.recurrence
        assert sizes
        (heads, value_size, _), sharding = sizes.state, config.sharding
        by_heads = sharding.split(0, sharding.even(heads))
        o = Linear.describe(module, sizes.width, False, out_proj=config.hidden_size)
        return DeltaRule(
            inputs=HeadGates.describe(config, module),
            conv=Convolution.describe(sizes, [f"{module}.conv1d"], split=_qkv_split(sharding, sizes)),
            a_log=_float32(f"{module}.A_log", heads, split=by_heads),
            gate_bias=_float32(f"{module}.dt_bias", heads, split=by_heads),
            norm=Weight.joined({f"{module}.norm.weight": (value_size,)}),
            o=o.by_inputs(sharding, sharding.even(heads, value_size)),
        )

    @staticmethod
    def describe_by_channels(config: ModelConfig, module: str) -> "DeltaRule":
        """Kimi-Linear's."""
        sizes = config.recurrence
        assert sizes
        (heads, size, _), sharding = sizes.state, config.sharding
        cut, convs = sharding.even(heads, size), ([f"{module}.{x}_conv1d" for x in "qkv"], [f"{module}.conv1d"])
        gate_bias = _float32(f"{module}.dt_bias", sizes.width, split=sharding.split(0, cut))
        return DeltaRule(
            inputs=ChannelGates.describe(config, module),
            conv=Convolution.describe(sizes, *convs, split=_qkv_split(sharding, sizes)),
            a_log=_float32(f"{module}.A_log", heads, split=sharding.split(0, sharding.even(heads))),
            gate_bias=replace(gate_bias, convert=lambda bias: bias.reshape(-1, size)),
            norm=Weight.joined({f"{module}.o_norm.weight": (size,)}),
            o=Linear.describe(module, sizes.width, False, o_proj=config.hidden_size).by_inputs(sharding, cut),
        )

    def __call__(self, context: Context, x: Array, cache: States) -> tuple[Array, States]:
        ops, config = context.ops, context.config
        qkv, gate, beta, norm_gate, activation = self.inputs(context, x, config.own_recurrence)
        options = {"a_log": self.a_log, "gate_bias": self.gate_bias, "normalize": True, **_sequences(context.batch)}
        if context.batch.has_prompts:
            qkv, history = self.conv(context, qkv, cache.history)
            y, state, _ = ops.chunked_delta_rule(qkv, None, None, gate, beta, cache.state, **options)
            y = ops.gated_rms_norm(y, norm_gate, self.norm, eps=config.eps, activation=activation)
        else:
            options |= {"conv_weight": self.conv.weight, "conv_state": cache.history, "norm_gate": norm_gate}
            options |= {"norm_weight": self.norm, "norm_activation": activation, "norm_eps": config.eps}
            y, state, history = ops.delta_step(qkv, None, None, gate, beta, cache.state, **options)
        return context.summed(ops.linear(y.reshape(len(x), -1), *self.o)), States(state, history)


type Recurrent = Mamba | Mamba2 | DeltaRule


def _sequences(batch: Batch) -> dict[str, Any]:
    """A slot still holds the state of the last sequence that had it."""
    return {"slots": batch.state_slots, "query_starts": batch.query_starts, "has_state": batch.context_lengths}


def _qkv_split(sharding: Sharding, sizes: Recurrence) -> Split | None:
    keys = sharding.even(sizes.groups, sizes.state[-1])
    return sharding.split(0, keys, keys, sharding.even(*sizes.state[:2]))


def _float32(name: str, *shape: int, split: Split | None = None) -> Weight:
    """In 16 bits, a decay's error would compound over a sequence."""
    return Weight(shape, [{name: shape}], dtype="float32", split=split)


def _decay_rates(module: str, *shape: int) -> Weight:
    return Weight(shape, [{f"{module}.A_log": shape}], dtype="float32", convert=lambda a_log: -np.exp(a_log))
