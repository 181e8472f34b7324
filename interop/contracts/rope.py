"""Contracts of rotary embedding and its fused forms."""

from .cache import Layout, expect_caches, head_size_of, written_caches
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_count, expect_number, output, updated


def apply_rope(
    q: Array,
    k: Array | None,
    positions: Array,
    table: Array,
    *,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
) -> Results:
    """Rotate pairs of elements in every head by the angles of the token's position.

    Args:
        q: float `[tokens, q_heads, head_size]`. Overwritten.
        k: `[tokens, k_heads, head_size]` in the dtype of `q`, or None. Overwritten.
        positions: int `[tokens]`. A position outside the table takes the table's nearest row.
        table: any float dtype, `[max_positions, rotary_size]`: cosines, then sines. See `gemel.interop.rope_table`.
        interleaved: pair element `2i` with `2i + 1` (GPT-J), not `i` with `i + rotary_size / 2` (NeoX).
        offset: the first rotated element. Those outside `[offset, offset + rotary_size)` keep their bits.
        inverse: rotate the other way.

    Returns:
        `(q, k)`, computed in float32 and rounded once.
    """
    tokens, _, head_size = expect("q", q, ("tokens", "q_heads", "head_size"), FLOATS)
    if k is not None:
        expect("k", k, (tokens, "k_heads", head_size), (dtype_name(q),))
    expect_count("offset", offset)
    expect_angles(positions, table, tokens, head_size, offset)
    return updated("q", q), None if k is None else updated("k", k)


def qk_norm_rope(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    positions: Array,
    table: Array,
    *,
    q_heads: int,
    k_heads: int,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Results:
    """RMS-norm every query and key head of a packed projection, then rotate it.

    Args:
        qkv: float `[tokens, heads, head_size]`: query heads, key heads, then any others. The query and key heads are
            overwritten.
        q_weight: any float dtype, `[head_size]`.
        k_weight: any float dtype, `[head_size]`.
        positions: as in `apply_rope`.
        table: as in `apply_rope`.
        q_heads: the number of query heads.
        k_heads: the number of key heads.
        eps: added to each head's mean square.
        interleaved: as in `apply_rope`.

    Returns:
        `qkv`, computed in float32 and rounded once, after the rotation.
    """
    tokens, heads, head_size = expect("qkv", qkv, ("tokens", "heads", "head_size"), FLOATS)
    expect_count("q_heads", q_heads)
    expect_count("k_heads", k_heads)
    if q_heads + k_heads > heads:
        raise ValueError(f"qkv must have at least q_heads + k_heads = {q_heads + k_heads} heads, got {heads}")
    _expect_norm(q_weight, k_weight, head_size, eps)
    expect_angles(positions, table, tokens, head_size)
    return (updated("qkv", qkv),)


def rope_and_cache(
    qkv: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    slots: Array,
    table: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Results:
    """Do all that lies between the QKV projection and attention in one launch: norm, rotate, encode and store.

    Args:
        qkv: float `[tokens, q_heads + 2 * kv_heads, head_size]`; the caches give `kv_heads`. It is only read.
        k_cache: as in `write_cache`. The addressed rows are overwritten with the rotated keys.
        v_cache: shaped as `k_cache`. The addressed rows are overwritten with the values.
        positions: as in `apply_rope`.
        slots: as in `write_cache`.
        table: as in `apply_rope`.
        q_weight: `[head_size]`, as in `qk_norm_rope`. Without the two weights, heads are rotated but not normed.
        k_weight: `[head_size]`, given together with `q_weight`.
        eps: added to each head's mean square.
        interleaved: as in `apply_rope`.
        k_scale: as in `write_cache`.
        v_scale: as in `write_cache`.
        k_scale_cache: as in `write_cache`.
        v_scale_cache: as in `write_cache`.
        layout: as in `write_cache`.
        swizzled_v_scales: as in `write_cache`.
        four_over_six: as in `write_cache`.
        batch_invariant: a token's results have the same bits however many tokens there are.
        out: overwritten with the queries.

    Returns:
        `(q, k_cache, v_cache)`, followed by the two scale caches if they are given. `q` is
        `[tokens, q_heads, head_size]`. Queries and keys are rounded to the dtype of `qkv` once, after the rotation,
        and the keys are then stored as by `write_cache`.
    """
    tokens, heads, head_size = expect("qkv", qkv, ("tokens", "heads", "head_size"), FLOATS)
    kv_heads = expect_caches(k_cache, v_cache, layout, head_size, dtype_name(qkv)).heads
    if head_size_of(v_cache) != head_size:
        raise ValueError(f"v_cache must have the keys' head size of {head_size}, got {head_size_of(v_cache)}")
    if heads <= 2 * kv_heads:
        raise ValueError(f"qkv must have query heads beside the caches' 2 x {kv_heads} heads, got {heads} in all")
    if q_weight is not None or k_weight is not None:
        _expect_norm(q_weight, k_weight, head_size, eps)
    expect_angles(positions, table, tokens, head_size)
    expect("slots", slots, (tokens,), INDICES)
    q = output(out, (tokens, heads - 2 * kv_heads, head_size), dtype_name(qkv))
    return q, *written_caches(
        k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache, layout, swizzled_v_scales, four_over_six
    )


def _expect_norm(q_weight: Array, k_weight: Array, head_size: int, eps: float) -> None:
    expect("q_weight", q_weight, (head_size,), FLOATS)
    expect("k_weight", k_weight, (head_size,), FLOATS)
    expect_number("eps", eps, minimum=0)


def expect_angles(positions: Array, table: Array, tokens: int, head_size: int, offset: int = 0) -> None:
    """Check positions, and a table whose rotation fits a head."""
    expect("positions", positions, (tokens,), INDICES)
    rows, rotary_size = expect("table", table, ("max_positions", "rotary_size"), FLOATS)
    if rows == 0 or rotary_size % 2 or not 0 < rotary_size <= head_size - offset:
        room = f"{head_size - offset} (head size {head_size}, offset {offset})"
        raise ValueError(f"table must have rows of an even width from 2 to {room}, got shape {[rows, rotary_size]}")


OPS = (apply_rope, qk_norm_rope, rope_and_cache)
