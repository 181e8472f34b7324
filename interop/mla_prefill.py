"""How both backends make `latent_prefill` of their gather, join, attention and merge, and their framework's product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .contracts.checks import Array, dtype_name
from .formats import FP8

type Attended = tuple[Array, Array]


class Pieces(NamedTuple):
    """A backend's ops. `linear(x, weight)` is `x @ weight.T`, and `repeat` is as `jax.lax.fori_loop` from 0."""

    gather_latent_cache: Callable[..., Array]
    join_heads: Callable[..., Array]
    ragged_attention: Callable[..., Any]
    merge_attention: Callable[..., Any]
    linear: Callable[[Array, Array], Array]
    repeat: Callable[[int, Callable[[Array, Attended], Attended], Attended], Attended]


def prefill(
    ops: Pieces,
    q: Array,
    latent: Array,
    k_rope: Array,
    key_weight: Array,
    value_weight: Array,
    query_starts: Array,
    *,
    scale: float,
    cache: Array | None,
    block_table: Array | None,
    context_starts: Array | None,
    context_rows: int | None,
    chunk_rows: int,
    record: str | None,
    cache_scale: Array | None,
    return_lse: bool,
) -> Array | Attended:
    """The arguments have been checked."""
    dtype, latent_size, rope_size = dtype_name(latent), latent.shape[1], k_rope.shape[1]

    def attend(latent: Array, rope: Array, key_starts: Array, causal: bool) -> Attended:
        k, v = (
            ops.linear(latent, weight.reshape(-1, latent_size)).reshape(len(latent), *weight.shape[:2])
            for weight in (key_weight, value_weight)
        )
        if dtype_name(q) == FP8:
            k, v = ops.join_heads(k, rope, v, rope_size=rope_size, fp8=True)
        else:
            k = ops.join_heads(k, rope, rope_size=rope_size)
        options = {"scale": scale, "causal": causal, "return_lse": True, "out_dtype": dtype}
        return ops.ragged_attention(q, k, v, query_starts, key_starts, **options)

    attended = attend(latent, k_rope, query_starts, causal=True)
    if context_rows and context_starts is not None and 0 not in block_table.shape:  # type: ignore[union-attr]
        # The contexts lie end to end, and are cut into equal chunks wherever that falls. 16 rows are a whole page.
        chunks = -(-context_rows // chunk_rows)
        rows = min(-(-context_rows // (16 * chunks)) * 16, chunk_rows)

        def add_chunk(chunk: Array, attended: Attended) -> Attended:
            ahead = context_starts.clip(max=context_rows) - chunk * rows
            starts, firsts = ahead.clip(0, rows), (-ahead[:-1]).clip(0)
            options = {"rows": rows, "dtype": dtype, "scale": cache_scale, "record": record}
            cached = ops.gather_latent_cache(cache, block_table, starts, firsts, **options)
            seen = attend(cached[:, :latent_size], cached, starts, causal=False)
            return ops.merge_attention(*seen, *attended, return_lse=True)

        attended = ops.repeat(chunks, add_chunk, attended)
    return attended if return_lse else attended[0]
