"""The types of KV cache: the arrays that each keeps, and the scales that it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow floats.)
import numpy as np
from numpy.typing import NDArray

from ...interop.contracts.cache import FP8_E5M2, LARGEST_CODE, NVFP4_GROUP
from ...interop.contracts.checks import FLOATS, Array, dtype_name, expect_choice
from ...interop.formats import FP8
from ...interop.records import RECORDS, indexer_record
from ..config import ModelConfig

# [layers, 2, kv_heads or 1]: a number for each layer's keys, and one for its values.
type PerHead = NDArray[np.float64]

E4M3_MAX, E2M1_MAX = LARGEST_CODE[FP8], 6


class CacheType(NamedTuple):
    """How keys and values are stored. `interop.contracts.cache` says what the codes mean.

    Attributes:
        dtype: of the pages.
        scale_dtype: of the scale caches, if it has them.
        reach: the magnitude that a static scale of 1 is taken to cover, or None if it takes no static scales.
        record: the layout of latent rows that carry their own scales.
    """

    dtype: str
    scale_dtype: str | None = None
    reach: float | None = None
    record: str | None = None

    def token_arrays(self, config: ModelConfig) -> Sequence[tuple[tuple[int, ...], str]]:
        """The shape and dtype of a token in each of a layer's arrays of pages, in the order of its cache."""
        if config.latents:
            return self._latent_arrays(config)
        if self.record:
            raise ValueError(f"that kv_cache_dtype is for latent attention, which {config.model_type} does not have")
        width, groups = config.head_size, 1
        if self.dtype == "uint8":
            if width % NVFP4_GROUP:
                raise ValueError(f"an nvfp4 cache needs a head size that {NVFP4_GROUP} divides, got {width}")
            width, groups = width // 2, width // NVFP4_GROUP
        scales = [((config.own_kv_heads, groups), self.scale_dtype)] if self.scale_dtype else []
        return 2 * [((config.own_kv_heads, width), self.dtype)] + 2 * scales

    def token_bytes(self, config: ModelConfig) -> int:
        """What a token takes in all layers, on each rank."""
        arrays = self.token_arrays(config)
        return config.paged_layers * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)

    def _latent_arrays(self, config: ModelConfig) -> Sequence[tuple[tuple[int, ...], str]]:
        """An indexer's keys are quantized if the rows are."""
        assert config.latents
        if self.scale_dtype or self.dtype == FP8_E5M2:
            raise ValueError(f"kv_cache_dtype must be auto, fp8, {' or '.join(RECORD_TYPES)} for {config.model_type}")
        width, sizes = config.head_size, (config.latents.kv_size, config.latents.rope_size)
        if self.record:
            record = RECORDS[self.record]
            if sizes != (wanted := (record.coded, record.width - record.coded)):
                raise ValueError(
                    f"that kv_cache_dtype needs kv_lora_rank and qk_rope_head_dim of {wanted}, got {sizes}"
                )
            width = record.size
        arrays = [((width,), self.dtype)]
        if config.index:
            size = config.index.head_size
            arrays += [((size,), self.dtype) if self.dtype in FLOATS else ((indexer_record(size, size).size,), "uint8")]
        return arrays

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
# For latent attention alone, by vLLM's names.
RECORD_TYPES = {
    "fp8_ds_mla": CacheType("uint8", record="fp8_g128"),
    "nvfp4_ds_mla": CacheType("uint8", record="fp4_g16"),
}


def record_of(rows: Array) -> str | None:
    """The record that a cache of latent rows holds, if any. Their sizes tell them apart."""
    names = (cache_type.record for cache_type in RECORD_TYPES.values() if dtype_name(rows) == cache_type.dtype)
    return next((name for name in names if name and RECORDS[name].size == rows.shape[-1]), None)


def choose_cache_type(name: str, *, has_file: bool, calculates: bool) -> CacheType | None:
    """Check `kv_cache_dtype` against the source of scales that is asked for. None is the model's own dtype."""
    expect_choice("kv_cache_dtype", name, ("auto", *CACHE_TYPES, *RECORD_TYPES))
    if calculates not in (True, False):
        raise ValueError(f"calculate_kv_scales must be True or False, got {calculates!r}")
    if has_file and calculates:
        raise ValueError("give kv_scales or calculate_kv_scales, not both")
    scaled = [known for known, cache_type in CACHE_TYPES.items() if cache_type.reach]
    if (has_file or calculates) and name not in scaled:
        source = "kv_scales" if has_file else "calculate_kv_scales"
        raise ValueError(f"{source} needs a kv_cache_dtype with static scales ({', '.join(scaled)}), got {name!r}")
    return (CACHE_TYPES | RECORD_TYPES).get(name)


def expect_pages(config: ModelConfig, what: str) -> None:
    """Refuse something that is about keys and values, for a model that keeps none."""
    if not config.paged_layers:
        raise ValueError(f"{what} is for a cache of keys and values, but this {config.model_type} has only states")
