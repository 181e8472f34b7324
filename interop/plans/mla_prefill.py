"""How both backends make `latent_prefill` of their gather, join, attention and merge, and their framework's product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..contracts.attention import PAGE_MULTIPLE
from ..contracts.checks import Array, dtype_name
from ..formats import FP8

type Attended = tuple[Array, Array]


class Pieces(NamedTuple):
    """A backend's ops. `linear(x, weight)` is `x @ weight.T`, and `repeat` is as `jax.lax.fori_loop` from 0."""

    gather_latent_cache: Callable[..., Array]
    join_heads: Callable[..., Array]
    ragged_attention: Callable[..., Any]
    merge_attention: Callable[..., Any]
    linear: Callable[[Array, Array], Array]
    repeat: Callable[[int, Callable[[Array, Attended], Attended], Attended], Attended]


class Heads(NamedTuple):
    """The arguments of `latent_prefill` that every set of keys meets."""

    q: Array
    key_weight: Array
    value_weight: Array
    query_starts: Array


class Context(NamedTuple):
    """Those that say where the earlier tokens are."""

    cache: Array
    block_table: Array
    starts: Array
    scale: Array | None


def attend(
    ops: Pieces, heads: Heads, latent: Array, rope: Array, key_starts: Array, *, scale: float, causal: bool
) -> Attended:
    """Expand some tokens' keys and values, and attend to them. Their rotated keys are the last columns of `rope`."""
    k, v = (
        ops.linear(latent, weight.reshape(-1, latent.shape[1])).reshape(len(latent), *weight.shape[:2])
        for weight in (heads.key_weight, heads.value_weight)
    )
    rope_size = heads.q.shape[2] - k.shape[2]
    if dtype_name(heads.q) == FP8:
        k, v = ops.join_heads(k, rope, v, rope_size=rope_size, fp8=True)
    else:
        k = ops.join_heads(k, rope, rope_size=rope_size)
    options = {"scale": scale, "causal": causal, "return_lse": True, "out_dtype": dtype_name(latent)}
    return ops.ragged_attention(heads.q, k, v, heads.query_starts, key_starts, **options)


def add_context(
    ops: Pieces,
    heads: Heads,
    attended: Attended,
    context: Context,
    *,
    scale: float,
    rows: int,
    chunk_rows: int,
    record: str | None,
) -> Attended:
    """The contexts lie end to end in up to `rows` rows, and are cut into equal chunks wherever that falls."""
    chunks = -(-rows // chunk_rows)
    # Unpaged attention copies its keys unless they come in whole pages.
    size = min(-(-rows // (PAGE_MULTIPLE * chunks)) * PAGE_MULTIPLE, chunk_rows)
    options = {"rows": size, "out_dtype": dtype_name(heads.key_weight), "scale": context.scale, "record": record}

    def add_chunk(chunk: Array, attended: Attended) -> Attended:
        ahead = context.starts.clip(max=rows) - chunk * size
        starts, firsts = ahead.clip(0, size), (-ahead[:-1]).clip(0)
        cached = ops.gather_latent_cache(context.cache, context.block_table, starts, firsts, **options)
        seen = attend(ops, heads, cached[:, : heads.key_weight.shape[2]], cached, starts, scale=scale, causal=False)
        return ops.merge_attention(*seen, *attended, return_lse=True)

    return ops.repeat(chunks, add_chunk, attended)
