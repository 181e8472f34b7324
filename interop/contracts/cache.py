"""The layout of the paged KV cache, and the contract of its write.

A cache holds floats, or codes. A code stands for itself, times its entry in the scale cache, times its head's scale.

| A cache's dtype | Its last axis | Its scale cache |
| --- | --- | --- |
| float | The head's size | None, and no scale either |
| float8_e4m3fn, float8_e5m2 | The head's size | None |
| float8_e4m3fn, int8 | The head's size | float32 with a last axis of 1: a scale for each token and head |
| uint8, for NVFP4 | Half that, the first code lowest | float8_e4m3fn, with a scale for each 16 codes |

A scale cache has its cache's three leading axes. Scales are positive, and must not change while a cache holds data.
"""

from typing import Any, Literal, NamedTuple

from ..formats import FP8
from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_choice, updated

type Layout = Literal["NHD", "HND"]

LAYOUTS = ("NHD", "HND")
FP8_E5M2 = "float8_e5m2"
# uint8 holds NVFP4, two codes a byte.
CODE_DTYPES = (FP8, FP8_E5M2, "int8", "uint8")
NVFP4_GROUP = 16
# Swizzled scales lie in tiles of this many rows.
SWIZZLE_ROWS = 4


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


def swizzled_place[T](row: T, group: T, groups: int) -> tuple[T, T]:
    """Where a swizzled page keeps the scale of `row` and `group`, for indices of any framework."""
    place: Any = SWIZZLE_ROWS * group + row % SWIZZLE_ROWS  # type: ignore[operator]
    return row - row % SWIZZLE_ROWS + place // groups, place % groups  # type: ignore[operator]


def head_size_of(cache: Array) -> int:
    """The values in a row of a cache."""
    return cache.shape[-1] * (2 if dtype_name(cache) == "uint8" else 1)


def expect_caches(k_cache: Array, v_cache: Array, layout: Layout, head_size: int, dtype: str) -> CacheShape:
    """Check a pair of caches against the size and dtype of the keys that use them. Values may have another size."""
    expect_choice("layout", layout, LAYOUTS)
    expect("k_cache", k_cache, None, (dtype, *CODE_DTYPES) if dtype in FLOATS else CODE_DTYPES)
    is_nvfp4 = dtype_name(k_cache) == "uint8"
    axes = (*in_layout(layout, "pages", "page_size", "heads"), head_size // 2 if is_nvfp4 else head_size)
    shape = expect("k_cache", k_cache, axes, (dtype_name(k_cache),))
    expect("v_cache", v_cache, (*shape[:3], "value_size"), (dtype_name(k_cache),))
    for name, cache, size in (("k_cache", k_cache, head_size), ("v_cache", v_cache, head_size_of(v_cache))):
        if 0 in cache.shape:
            raise ValueError(f"{name} must not be empty, got shape {list(cache.shape)}")
        if is_nvfp4 and size % NVFP4_GROUP:
            raise ValueError(f"{name} holds NVFP4, so its heads must be a multiple of {NVFP4_GROUP} wide, got {size}")
    return CacheShape.of(k_cache, layout)


def expect_scale(name: str, scale: Array | None, of: Array, shape: tuple[int, ...]) -> None:
    """Check the scale of the codes `of`, which broadcasts to `shape`."""
    if scale is None:
        return
    if dtype_name(of) in FLOATS:
        raise ValueError(f"{name} scales codes, so it must be None beside {dtype_name(of)}")
    found = expect(name, scale, None, ("float32",))
    if len(found) > len(shape) or any(
        size not in (1, full) for size, full in zip(found[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must broadcast to {list(shape)}, got shape {list(found)}")


def expect_scale_caches(
    k_cache: Array,
    v_cache: Array,
    k_scale_cache: Array | None,
    v_scale_cache: Array | None,
    layout: Layout,
    swizzled: bool,
) -> None:
    """Check that caches have the scale caches that their dtype calls for."""
    dtype, given = dtype_name(k_cache), k_scale_cache is not None or v_scale_cache is not None
    if given and dtype not in (FP8, "int8", "uint8"):
        raise ValueError(f"k_scale_cache and v_scale_cache must be None beside a cache of {dtype}")
    if given or dtype in ("int8", "uint8"):
        for name, scales, cache in (
            ("k_scale_cache", k_scale_cache, k_cache),
            ("v_scale_cache", v_scale_cache, v_cache),
        ):
            groups, scale_dtype = (head_size_of(cache) // NVFP4_GROUP, FP8) if dtype == "uint8" else (1, "float32")
            expect(name, scales, (*cache.shape[:3], groups), (scale_dtype,))
    if swizzled and (dtype != "uint8" or CacheShape.of(k_cache, layout).page_size % SWIZZLE_ROWS):
        raise ValueError(f"swizzled_v_scales needs NVFP4 caches with pages of a multiple of {SWIZZLE_ROWS} tokens")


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
