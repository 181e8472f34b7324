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
LARGEST_CODE = {FP8: 448.0, FP8_E5M2: 57344.0, "int8": 127.0}
FP8_NAN = 0x7F
LEAST_TOKEN_SCALE = 1e-6
# NVFP4's errors are measured on magnitudes of at most this, which is past the largest that it holds.
NVFP4_REACH = 4096.0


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


def write_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    k_scale_cache: Array | None = None,
    v_scale_cache: Array | None = None,
    layout: Layout = "NHD",
    swizzled_v_scales: bool = False,
    four_over_six: bool = False,
) -> Results:
    """Store each token's key and value in its slot of the paged cache: floats bit for bit, or else their codes.

    With `s` for the head's scale, and `amax` for the largest magnitude that shares an entry of a scale cache, each
    step is rounded to float32 and each code saturates:

    - fp8 with no scale cache holds the nearest code to `x / s`.
    - fp8 and int8 with one take `y = x / s` and `f = max(amax(y) / top, 1e-6)`, where `top` is 448 or 127. They hold
      `f`, and the nearest code to `y * (1 / f)`. An int8 tie goes away from zero.
    - NVFP4 holds `f`, the nearest fp8 to `amax(x) / (6 * s)`, and the nearest code to `x / (f * s)`, or 0 if `f` is.

    NaN does not count toward `amax`. It is stored as 0x7F in fp8, and as 0 in int8 and NVFP4.

    Args:
        k: float `[tokens, heads, head_size]`.
        v: `[tokens, heads, value_size]`, in the dtype of `k`.
        k_cache: in the dtype of `k`, float8_e4m3fn, float8_e5m2, int8, or uint8 for NVFP4, which halves its last axis.
            The addressed rows are overwritten.
        v_cache: like `k_cache`, for `value_size`.
        slots: int `[tokens]`, each `page * page_size + row`. A slot that is negative or past the end writes nothing.
            Two tokens must not share a slot.
        k_scale: positive float32 that broadcasts to `[heads]`, by which a reader multiplies the codes. None is 1.
        v_scale: like `k_scale`.
        k_scale_cache: has the three leading axes of `k_cache`, and then one float32, or for NVFP4 a float8_e4m3fn for
            each 16 codes. int8 and NVFP4 need it, and float8_e4m3fn may have it. The addressed rows are overwritten.
        v_scale_cache: like `k_scale_cache`, and given together with it.
        layout: "NHD" for caches of `[pages, page_size, heads, head_size]`, "HND" for
            `[pages, heads, page_size, head_size]`.
        swizzled_v_scales: order each four rows of a head's NVFP4 value scales by group and then by row, as vLLM does.
        four_over_six: also try 4 in place of NVFP4's 6, and keep it for each group whose squared error it lessens.

    Returns:
        `(k_cache, v_cache)`, followed by `k_scale_cache` and `v_scale_cache` if they are given.
    """
    tokens, heads, head_size = expect("k", k, ("tokens", "heads", "head_size"), FLOATS)
    cache = expect_caches(k_cache, v_cache, layout, head_size, dtype_name(k))
    if cache.heads != heads:
        raise ValueError(f"k_cache must have the {heads} heads of k, got {cache.heads} in layout {layout}")
    expect("v", v, (tokens, heads, head_size_of(v_cache)), (dtype_name(k),))
    expect("slots", slots, (tokens,), INDICES)
    return written_caches(
        k_cache, v_cache, k_scale, v_scale, k_scale_cache, v_scale_cache, layout, swizzled_v_scales, four_over_six
    )


def written_caches(
    k_cache: Array,
    v_cache: Array,
    k_scale: Array | None,
    v_scale: Array | None,
    k_scale_cache: Array | None,
    v_scale_cache: Array | None,
    layout: Layout,
    swizzled: bool,
    four_over_six: bool,
) -> Results:
    """Check how a pair of caches is to be encoded, and list the arrays that a write updates."""
    heads = CacheShape.of(k_cache, layout).heads
    expect_scale("k_scale", k_scale, k_cache, (heads,))
    expect_scale("v_scale", v_scale, v_cache, (heads,))
    expect_scale_caches(k_cache, v_cache, k_scale_cache, v_scale_cache, layout, swizzled)
    if four_over_six and dtype_name(k_cache) != "uint8":
        raise ValueError(f"four_over_six needs NVFP4 caches, which are uint8, got {dtype_name(k_cache)}")
    caches = updated("k_cache", k_cache), updated("v_cache", v_cache)
    if k_scale_cache is None:
        return caches
    return *caches, updated("k_scale_cache", k_scale_cache), updated("v_scale_cache", v_scale_cache)


def write_transposed_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> Results:
    """`write_cache` for the layout of vLLM's first attention kernel, in which a page's tokens lie side by side.

    Args:
        k: float `[tokens, heads, head_size]`.
        v: `[tokens, heads, value_size]`, in the dtype of `k`.
        k_cache: `[pages, heads, head_size / run, page_size, run]`, in the dtype of `k`, float8_e4m3fn or float8_e5m2.
            It keeps `run` elements of a key together. The addressed elements are overwritten.
        v_cache: `[pages, heads, page_size / rows, value_size, rows]`, in the dtype of `k_cache`. It keeps an element of
            `rows` tokens together, which may be all of a page. The addressed elements are overwritten.
        slots: as in `write_cache`.
        k_scale: as in `write_cache`.
        v_scale: as in `write_cache`.

    Returns:
        `(k_cache, v_cache)`.
    """
    tokens, heads, head_size = expect("k", k, ("tokens", "heads", "head_size"), FLOATS)
    _, _, value_size = expect("v", v, (tokens, heads, "value_size"), (dtype_name(k),))
    k_axes = ("pages", heads, "head_size / run", "page_size", "run")
    pages, _, runs, page_size, run = expect("k_cache", k_cache, k_axes, (dtype_name(k), FP8, FP8_E5M2))
    v_axes = (pages, heads, "page_size / rows", value_size, "rows")
    _, _, parts, _, rows = expect("v_cache", v_cache, v_axes, (dtype_name(k_cache),))
    if 0 in (*k_cache.shape, value_size):
        raise ValueError(f"the caches must not be empty, got shapes {list(k_cache.shape)} and {list(v_cache.shape)}")
    if runs * run != head_size:
        raise ValueError(f"k_cache must hold the {head_size} elements of a key, got {runs} runs of {run}")
    if parts * rows != page_size:
        raise ValueError(f"v_cache must have the {page_size} rows of a page of k_cache, got {parts} times {rows}")
    expect("slots", slots, (tokens,), INDICES)
    expect_scale("k_scale", k_scale, k_cache, (heads,))
    expect_scale("v_scale", v_scale, v_cache, (heads,))
    return updated("k_cache", k_cache), updated("v_cache", v_cache)


OPS = (write_cache, write_transposed_cache)
