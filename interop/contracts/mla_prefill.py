"""The contract of latent attention's prefill, which expands the latents to keys and values."""

from ..formats import FP8
from .attention import MAX_HEAD_SIZE, MIN_HEAD_SIZE
from .cache import FP8_E5M2
from .checks import FLOATS, Array, Result, Results, dtype_name, expect, expect_count, expect_number, expect_one_number
from .latent_cache import expect_latent_cache

CHUNK_ROWS = 8192


def latent_prefill(
    q: Array,
    latent: Array,
    k_rope: Array,
    key_weight: Array,
    value_weight: Array,
    query_starts: Array,
    *,
    scale: float,
    cache: Array | None = None,
    block_table: Array | None = None,
    context_starts: Array | None = None,
    context_rows: int | None = None,
    chunk_rows: int = CHUNK_ROWS,
    record: str | None = None,
    cache_scale: Array | None = None,
    return_lse: bool = False,
) -> Results:
    """Causal attention of new tokens among themselves and over their cached context, with each head's own keys.

    A head's key is `[key_weight[head] @ latent, k_rope]` and its value is `value_weight[head] @ latent`. The context is
    expanded a chunk at a time, so scratch memory does not grow with it, and the chunking changes only the rounding.
    Below about 170 new tokens to a sequence, `latent_attention` has less to compute.

    Args:
        q: `[tokens, heads, plain_size + rope_size]`, the sequences end to end, in the dtype of `latent` or in
            float8_e4m3fn. Beside fp8 queries, keys and values are saturated to fp8 too, and none has a scale.
        latent: float `[tokens, latent_size]`, of the new tokens.
        k_rope: `[tokens, rope_size]` in the dtype of `latent`, already rotated.
        key_weight: `[heads, plain_size, latent_size]` in the dtype of `latent`.
        value_weight: `[heads, value_size, latent_size]`, likewise.
        query_starts: as in `paged_attention`.
        scale: multiplies the scores.
        cache: as in `write_latent_cache`. It need not hold the new tokens. Without it, there is no context.
        block_table: as in `paged_attention`. It comes with `cache`, as the next two do.
        context_starts: int32 `[sequences + 1]`, the running sum from 0 of each sequence's earlier tokens.
        context_rows: a bound on that sum. The time follows the bound, and tokens past it are not seen.
        chunk_rows: how many of them are expanded at once.
        record: as in `write_latent_cache`.
        cache_scale: as `scale` there.
        return_lse: also return the natural log of each softmax's denominator.

    Returns:
        `[tokens, heads, value_size]` in the dtype of `latent`, or `(that, lse)` with `lse` float32 `[heads, tokens]`.
        Padding rows give 0 and -inf. Keys, values and each chunk's result are rounded to that dtype. Nothing is
        overwritten.
    """
    tokens, latent_size = expect("latent", latent, ("tokens", "latent_size"), FLOATS)
    dtype = dtype_name(latent)
    _, rope_size = expect("k_rope", k_rope, (tokens, "rope_size"), (dtype,))
    heads, plain_size, _ = expect("key_weight", key_weight, ("heads", "plain_size", latent_size), (dtype,))
    _, value_size, _ = expect("value_weight", value_weight, (heads, "value_size", latent_size), (dtype,))
    expect("q", q, (tokens, heads, plain_size + rope_size), (dtype, FP8))
    if 0 in (rope_size, *key_weight.shape):
        raise ValueError(f"k_rope and key_weight must not be empty, got {rope_size} and {list(key_weight.shape)}")
    for name, size in (("q", plain_size + rope_size), ("value_weight", value_size)):
        if not MIN_HEAD_SIZE <= size <= MAX_HEAD_SIZE:
            raise ValueError(f"{name} must have heads of {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE} values, got {size}")
    (bounds,) = expect("query_starts", query_starts, ("sequences + 1",), ("int32",))
    expect_number("scale", scale)

    if any(given is not None for given in (cache, block_table, context_starts, context_rows, record, cache_scale)):
        width = expect_latent_cache(cache, None, record, (dtype, FP8, FP8_E5M2))
        if width != latent_size + rope_size:
            raise ValueError(f"cache must have rows of {latent_size} + {rope_size} values, got {width}")
        if cache_scale is not None:
            if dtype_name(cache) not in (FP8, FP8_E5M2):
                raise ValueError(f"cache_scale scales fp8, so it must be None beside {dtype_name(cache)}")
            expect_one_number("cache_scale", cache_scale)
        expect("block_table", block_table, (bounds - 1, "max_pages"), ("int32",))
        expect("context_starts", context_starts, (bounds,), ("int32",))
        expect_count("context_rows", context_rows)  # type: ignore[arg-type]
    expect_count("chunk_rows", chunk_rows)
    if chunk_rows == 0:
        raise ValueError("chunk_rows must be positive, got 0")
    attended = Result((tokens, heads, value_size), dtype)
    return (attended, Result((heads, tokens), "float32")) if return_lse else (attended,)


OPS = (latent_prefill,)
