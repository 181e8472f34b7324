"""Latent attention, and the indexer that makes it sparse."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..weights import Matrix, Weight
from .base import Context, Linear, describe_norm
from .cache_types import record_of
from .caches import LatentCache

# transformers, like DeepSeek's own code, does not give these norms the model's eps.
INNER_EPS = 1e-6


class Indexer(NamedTuple):
    """Scores every earlier token with a few small heads, and picks the best. Every rank runs all of it."""

    q: Linear
    k: Linear
    k_norm: Array
    k_norm_bias: Array
    head_weights: Array  # [heads, hidden_size]

    @staticmethod
    def describe(config: ModelConfig, module: str) -> "Indexer":
        assert config.index and config.latents and config.latents.q_size
        heads, size, hidden = config.index.heads, config.index.head_size, config.hidden_size
        return Indexer(
            q=Linear.describe(module, config.latents.q_size, False, wq_b=heads * size),
            k=Linear.describe(module, hidden, False, wk=size),
            k_norm=describe_norm(config, f"{module}.k_norm", size),
            k_norm_bias=Weight.joined({f"{module}.k_norm.bias": (size,)}),
            head_weights=Matrix(
                (heads, hidden), [{f"{module}.weights_proj.weight": (heads, hidden)}], is_sensitive=True
            ),
        )

    def __call__(self, context: Context, x: Array, q_latent: Array, keys: Array) -> tuple[Array, Array]:
        """The cache slots to which each token attends, and `keys` with the batch's own."""
        ops, batch, index, table = context.ops, context.batch, context.config.index, context.rope_table
        assert index
        norm = {"weight": self.k_norm, "bias": self.k_norm_bias, "eps": INNER_EPS}
        keys = ops.write_index_keys(
            ops.linear(x, *self.k), keys, batch.slots, positions=batch.positions, table=table, **norm
        )
        q, _ = ops.apply_rope(
            ops.linear(q_latent, *self.q).reshape(len(x), index.heads, -1), None, batch.positions, table
        )
        # A positive factor changes no ranking, so the logits go without theirs.
        logits = ops.paged_index_logits(q, keys, ops.linear(x, self.head_weights), *batch.ragged, fill=False)
        chosen = ops.select_top_k(logits, batch.ends, k=min(index.top_k, logits.shape[1]))
        return ops.positions_to_slots(chosen, batch.block_table, batch.sequences, page_size=keys.shape[1]), keys


class Expansion(NamedTuple):
    """What makes each head's key and value of a latent: `[heads, plain_size or value_size, kv_size]`."""

    keys: Array
    values: Array


class LatentAttention(NamedTuple):
    """Attention that caches one short row for each token, which all heads share.

    Cached rows are never expanded. The queries absorb the keys' projection, and the results then take the values'.
    """

    down: Linear  # To the queries' latent or the queries, then to the keys' latent and their rotated part
    q_norm: Array | None
    kv_norm: Array
    q: Linear | None
    expansion: Expansion
    o: Linear
    indexer: Indexer | None

    @staticmethod
    def describe(config: ModelConfig, module: str, window: int | None) -> "LatentAttention":
        assert config.latents and window is None
        sizes, sharding, hidden = config.latents, config.sharding, config.hidden_size
        queries, expanded, attended = (
            sharding.even(config.q_heads, size)
            for size in (sizes.plain_size + sizes.rope_size, sizes.plain_size + sizes.value_size, sizes.value_size)
        )

        def by_heads(weight: NDArray[Any]) -> Expansion:
            heads = weight.reshape(config.own_q_heads, -1, sizes.kv_size)
            return Expansion(*np.split(heads, [sizes.plain_size], axis=1))

        name, first = ("q_a_proj", sharding.whole(sizes.q_size)) if sizes.q_size else ("q_proj", queries)
        down = Linear.describe(
            module, hidden, config.qkv_bias, **{name: first.size}, kv_a_proj_with_mqa=config.head_size
        )
        q = Linear.describe(module, sizes.q_size, False, q_b_proj=queries.size) if sizes.q_size else None
        kv_b = Matrix.joined(
            {f"{module}.kv_b_proj.weight": (expanded.size, sizes.kv_size)}, sharding.split(0, expanded)
        )
        return LatentAttention(
            down=down.by_outputs(sharding, first, sharding.whole(config.head_size)),
            q_norm=describe_norm(config, f"{module}.q_a_layernorm", sizes.q_size) if sizes.q_size else None,
            kv_norm=describe_norm(config, f"{module}.kv_a_layernorm", sizes.kv_size),
            q=q and q.by_outputs(sharding, queries),
            expansion=replace(kv_b, is_sensitive=True, convert=by_heads),  # type: ignore[arg-type]
            o=Linear.describe(module, attended.size, config.o_bias, o_proj=hidden).by_inputs(sharding, attended),
            indexer=Indexer.describe(config, f"{module}.indexer") if config.index else None,
        )

    def __call__(self, context: Context, x: Array, cache: LatentCache) -> tuple[Array, LatentCache]:
        ops, config, batch = context.ops, context.config, context.batch
        assert config.latents
        down, slots = ops.linear(x, *self.down), None
        if self.q is None:
            q, latent = down[:, : -config.head_size], down[:, -config.head_size : -config.latents.rope_size]
            latent = ops.rms_norm(latent, self.kv_norm, eps=INNER_EPS)
        else:
            q_latent, latent = ops.dual_rms_norm(down, self.q_norm, self.kv_norm, eps=INNER_EPS)
            q = ops.linear(q_latent, *self.q)
            if self.indexer:
                slots, index_keys = self.indexer(context, x, q_latent, cache.index_keys)
                cache = cache._replace(index_keys=index_keys)
        q = q.reshape(len(x), config.own_q_heads, -1)

        if slots is None and batch.has_prompts and not ops.batch_invariant:
            attended, rows = self._with_prompts(context, q, latent, down, cache)
        else:
            q, rows = _store(context, self._absorbed(context, q), q, latent, down, cache)
            options = _reading(config, cache)
            if slots is None:
                attended = ops.latent_attention(q, rows, *batch.ragged, **options)
            else:
                attended = ops.sparse_latent_attention(q, rows, slots, **options)
            attended = self._values(context, attended)
        return context.summed(ops.linear(attended.reshape(len(x), -1), *self.o)), cache._replace(rows=rows)

    def _with_prompts(
        self, context: Context, q: Array, latent: Array, down: Array, cache: LatentCache
    ) -> tuple[Array, Array]:
        """Among themselves, the new tokens attend with expanded keys, which takes under a third of the arithmetic."""
        ops, config, batch, sizes = context.ops, context.config, context.batch, context.config.latents
        assert sizes
        k_rope = down[:, -sizes.rope_size :]
        if context.rope_table is None:
            rows = ops.write_latent_cache(latent, k_rope, cache.rows, batch.slots, **_writing(cache))
        else:
            q, rows, k_rope = _store(context, q, None, latent, k_rope, cache, update_k_rope=True)
        new = ops.latent_prefill(
            q, latent, k_rope, *self.expansion, batch.query_starts, scale=config.attention_scale, return_lse=True
        )
        earlier, lse = ops.latent_attention(
            self._absorbed(context, q),
            rows,
            batch.block_table,
            batch.query_starts,
            batch.context_lengths,
            q_rope=q[:, :, sizes.plain_size :],
            causal=False,
            return_lse=True,
            **_reading(config, cache),
        )
        return ops.merge_attention(self._values(context, earlier), lse, *new), rows

    def _absorbed(self, context: Context, q: Array) -> Array:
        keys = self.expansion.keys
        return context.ops.linear_by_heads(q[:, :, : keys.shape[1]], keys, is_transposed=True)

    def _values(self, context: Context, attended: Array) -> Array:
        return context.ops.linear_by_heads(attended, self.expansion.values)


def _store(
    context: Context, q: Array, q_rope: Array | None, latent: Array, k_rope: Array, cache: LatentCache, **options: Any
) -> tuple[Array, ...]:
    batch, sizes = context.batch, context.config.latents
    assert sizes
    if context.rope_table is not None:
        options |= {"positions": batch.positions, "table": context.rope_table, "interleaved": sizes.interleaved}
    options |= _writing(cache)
    return context.ops.latent_rope_and_cache(q, q_rope, latent, k_rope, cache.rows, batch.slots, **options)


def _writing(cache: LatentCache) -> dict[str, Any]:
    return {"scale": cache.scale, "record": record_of(cache.rows)}


def _reading(config: ModelConfig, cache: LatentCache) -> dict[str, Any]:
    assert config.latents
    options = {"scale": config.attention_scale, "value_size": config.latents.kv_size}
    return options | {"cache_scale": cache.scale, "record": record_of(cache.rows)}
