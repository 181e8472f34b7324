"""The layout of the paged KV cache, and the contract of its write."""

from typing import Literal, NamedTuple

from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, updated

type Layout = Literal["NHD", "HND"]

LAYOUTS = ("NHD", "HND")


class CacheShape(NamedTuple):
    """The sizes of a key or value cache, whatever the order of its axes."""

    pages: int
    page_size: int
    heads: int
    head_size: int

    @staticmethod
    def of(cache: Array, layout: Layout) -> "CacheShape":
        """Read the sizes off a cache."""
        pages, outer, inner, head_size = cache.shape
        page_size, heads = (outer, inner) if layout == "NHD" else (inner, outer)
        return CacheShape(pages, page_size, heads, head_size)

    def axes(self, layout: Layout) -> tuple[int, ...]:
        """The shape to allocate."""
        return (*in_layout(layout, self.pages, self.page_size, self.heads), self.head_size)


def in_layout[T](layout: Layout, page: T, row: T, head: T) -> tuple[T, T, T]:
    """Put three sizes or indices in the order of a cache's leading axes."""
    return (page, row, head) if layout == "NHD" else (page, head, row)


def expect_caches(k_cache: Array, v_cache: Array, layout: Layout, head_size: int, dtype: str) -> CacheShape:
    """Check a pair of caches against the head size and dtype of the tokens that use them."""
    expect_choice("layout", layout, LAYOUTS)
    shape = expect("k_cache", k_cache, (*in_layout(layout, "pages", "page_size", "heads"), head_size), (dtype,))
    if 0 in shape:
        raise ValueError(f"k_cache must not be empty, got shape {list(shape)}")
    expect("v_cache", v_cache, shape, (dtype,))
    return CacheShape.of(k_cache, layout)


def write_cache(k: Array, v: Array, k_cache: Array, v_cache: Array, slots: Array, *, layout: Layout = "NHD") -> Results:
    """Copy each token's key and value into its slot of the paged cache, bit for bit.

    Args:
        k: float `[tokens, heads, head_size]`.
        v: like `k`.
        k_cache: in the dtype of `k`. The addressed rows are overwritten.
        v_cache: like `k_cache`.
        slots: int `[tokens]`, each `page * page_size + row`. A slot that is negative or past the end writes nothing.
            Two tokens must not share a slot.
        layout: "NHD" for caches of `[pages, page_size, heads, head_size]`, "HND" for
            `[pages, heads, page_size, head_size]`.

    Returns:
        `(k_cache, v_cache)`.
    """
    tokens, heads, head_size = expect("k", k, ("tokens", "heads", "head_size"), FLOATS)
    expect("v", v, (tokens, heads, head_size), (dtype_name(k),))
    cache = expect_caches(k_cache, v_cache, layout, head_size, dtype_name(k))
    if cache.heads != heads:
        raise ValueError(f"k_cache must have the {heads} heads of k, got {cache.heads} in layout {layout}")
    expect("slots", slots, (tokens,), INDICES)
    return updated("k_cache", k_cache), updated("v_cache", v_cache)
