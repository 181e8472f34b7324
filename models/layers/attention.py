"""Attention over a paged cache of keys and values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..weights import Weight
from .base import Context, Linear, describe_norm
from .caches import Cache


@dataclass(frozen=True)
class Window:
    """How many keys a query sees, its own included. JAX takes it as a constant, where it would trace a bare number."""

    keys: int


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
