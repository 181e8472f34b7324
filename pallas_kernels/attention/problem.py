"""What an attention kernel is told: when it is compiled, and when it runs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...interop.contracts.attention import Options, Tables
from ...interop.plans.attention import AttentionPlan
from ..targets.base import Ref, Scalar, Target


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known of a call when it is compiled."""

    target: Target
    plan: AttentionPlan
    options: Options
    table_shapes: Tables
    keys: int  # in a block
    tokens: int
    sequences: int
    kv_heads: int
    head_size: int
    value_size: int
    value_width: int  # a program's share of that
    max_pages: int | None  # None for keys that lie end to end
    max_keys: int
    page_size: int
    stored: str  # the caches' dtype
    operands: str  # the products'
    scale: float
    negated: bool
    zero_padding: bool

    def start_of(self, query_starts: Ref, sequence: Scalar) -> Array:
        """A sequence's first token, kept inside the tokens so that its packed row cannot wrap."""
        return jnp.clip(query_starts[sequence], 0, self.tokens)


class Refs(NamedTuple):
    """A kernel's arguments. `kv_bounds` are lengths beside a `block_table`, and else starts."""

    block_table: Ref | None
    query_starts: Ref
    kv_bounds: Ref
    schedule: Ref | None
    tables: Tables
    q: Ref  # [tokens, kv_heads, group, head_size]
    k_cache: Ref
    v_cache: Ref
    out: Ref  # [tokens, kv_heads, group, splits, value_size]
    lse: Ref | None  # likewise, with a last axis of 1

    @staticmethod
    def of(block_table: Ref, query_starts: Ref, kv_bounds: Ref, schedule: Ref, *refs: Ref) -> "Refs":
        """Name them. The tables come in their own order, which has the scalar ones first."""
        count = len(Tables._fields)
        return Refs(block_table, query_starts, kv_bounds, schedule, Tables(*refs[:count]), *refs[count:])


def entry_of(table: Ref, shape: tuple[int, ...], *index: Scalar) -> Array:
    """An element of a flattened array, which broadcasts from `shape` as in NumPy."""
    flat: Scalar = 0
    for size, place in zip(shape, index[len(index) - len(shape) :], strict=True):
        flat = flat * size + place if size > 1 else flat
    return table[flat]
