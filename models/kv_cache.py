"""The types of KV cache: the arrays that each keeps, and the scales that it takes."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow floats.)
import numpy as np
from numpy.typing import NDArray

from ..interop.contracts.cache import FP8_E5M2, LARGEST_CODE, NVFP4_GROUP
from ..interop.contracts.checks import expect_choice
from ..interop.formats import FP8

# [layers, 2, kv_heads or 1]: a number for each layer's keys, and one for its values.
type PerHead = NDArray[np.float64]

E4M3_MAX, E2M1_MAX = LARGEST_CODE[FP8], 6


class CacheType(NamedTuple):
    """How keys and values are stored. `interop.contracts.cache` says what the codes mean.

    Attributes:
        dtype: of the pages.
        scale_dtype: of the scale caches, if it has them.
        reach: the magnitude that a static scale of 1 is taken to cover, or None if it takes no static scales.
    """

    dtype: str
    scale_dtype: str | None = None
    reach: float | None = None

    def rows(self, head_size: int) -> list[tuple[int, str]]:
        """The last axis and the dtype of each array of pages, in the order of `Cache`."""
        width, groups = head_size, 1
        if self.dtype == "uint8":
            if head_size % NVFP4_GROUP:
                raise ValueError(f"an nvfp4 cache needs a head size that {NVFP4_GROUP} divides, got {head_size}")
            width, groups = head_size // 2, head_size // NVFP4_GROUP
        return 2 * [(width, self.dtype)] + (2 * [(groups, self.scale_dtype)] if self.scale_dtype else [])

    def head_bytes(self, head_size: int) -> int:
        """What one head of a token takes, key and value together."""
        return sum(width * np.dtype(dtype).itemsize for width, dtype in self.rows(head_size))

    def coding(self, ranges: PerHead | None) -> "Coding":
        """With the scales that cover magnitudes up to `ranges`, or with none."""
        if ranges is None or self.reach is None:
            return Coding(self)
        return Coding(self, (ranges / self.reach).astype(np.float32))


class Coding(NamedTuple):
    """A cache's type, and its static scales `[layers, 2, kv_heads or 1]` unless they are all 1."""

    type: CacheType
    scales: NDArray[np.float32] | None = None


CACHE_TYPES = {
    "fp8": CacheType(FP8, reach=E4M3_MAX),
    "fp8_e4m3": CacheType(FP8, reach=E4M3_MAX),
    # Its normal numbers span 23 binades below 448, so those above serve better as headroom.
    "fp8_e5m2": CacheType(FP8_E5M2, reach=E4M3_MAX),
    "int8_per_token_head": CacheType("int8", "float32"),
    "fp8_per_token_head": CacheType(FP8, "float32"),
    "nvfp4": CacheType("uint8", FP8, reach=E2M1_MAX * E4M3_MAX),
}


def choose_cache_type(name: str, *, has_file: bool, calculates: bool) -> CacheType | None:
    """Check `kv_cache_dtype` against the source of scales that is asked for. None is the model's own dtype."""
    expect_choice("kv_cache_dtype", name, ("auto", *CACHE_TYPES))
    if calculates not in (True, False):
        raise ValueError(f"calculate_kv_scales must be True or False, got {calculates!r}")
    if has_file and calculates:
        raise ValueError("give kv_scales or calculate_kv_scales, not both")
    scaled = [known for known, cache_type in CACHE_TYPES.items() if cache_type.reach]
    if (has_file or calculates) and name not in scaled:
        source = "kv_scales" if has_file else "calculate_kv_scales"
        raise ValueError(f"{source} needs a kv_cache_dtype with static scales ({', '.join(scaled)}), got {name!r}")
    return CACHE_TYPES.get(name)
