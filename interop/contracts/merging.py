"""The contract of joining two results of attention."""

from ..formats import FP8
from .checks import FLOATS, Array, Results, dtype_name, expect, expect_count, expect_one_number, output


def merge_attention(
    prefix: Array,
    prefix_lse: Array,
    suffix: Array,
    suffix_lse: Array,
    *,
    prefix_tokens: int | None = None,
    out_scale: Array | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_lse: Array | None = None,
) -> Results:
    """Join attention over two disjoint sets of keys into attention over both.

    Each side is weighted by its share of the whole softmax. A side whose log-sum-exp is infinite, of either sign, saw
    no key, and its row may hold anything. Two such sides give 0 and -inf.

    Args:
        prefix: float `[tokens, heads, head_size]`, attention over the first set.
        prefix_lse: float32 `[heads, tokens]`, the natural log of its softmax's denominator.
        suffix: like `prefix`, over the second set.
        suffix_lse: like `prefix_lse`.
        prefix_tokens: only this many leading tokens have a prefix. The others get `suffix` and `suffix_lse` as they
            are. JAX compiles for each value; an infinite `prefix_lse` says the same with data.
        out_scale: one float32. The result is then multiplied by its reciprocal and saturated to fp8 (e4m3).
        return_lse: also return the log-sum-exp over both sets.
        out: a buffer for the result. It may be `prefix` or `suffix`.
        out_lse: a buffer for the log-sum-exp, which implies `return_lse`. It must not be an input.

    Returns:
        An array like `prefix`, or in fp8; or `(that, lse)` with `lse` like `prefix_lse`. Arithmetic is float32.
    """
    tokens, heads, head_size = shape = expect("prefix", prefix, ("tokens", "heads", "head_size"), FLOATS)
    if head_size == 0:
        raise ValueError("prefix must have a head size of at least 1, got 0")
    expect("suffix", suffix, shape, (dtype_name(prefix),))
    expect("prefix_lse", prefix_lse, (heads, tokens), ("float32",))
    expect("suffix_lse", suffix_lse, (heads, tokens), ("float32",))
    if prefix_tokens is not None:
        expect_count("prefix_tokens", prefix_tokens)
        if prefix_tokens > tokens:
            raise ValueError(f"prefix_tokens must be at most the {tokens} tokens, got {prefix_tokens}")
    if out_scale is not None:
        expect_one_number("out_scale", out_scale)
    merged = output(out, shape, dtype_name(prefix) if out_scale is None else FP8)
    lse = output(out_lse, (heads, tokens), "float32", "out_lse")
    return (merged, lse) if return_lse or out_lse is not None else (merged,)


OPS = (merge_attention,)
