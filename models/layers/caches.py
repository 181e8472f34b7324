"""What one layer keeps of the tokens that it has seen."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...interop.contracts import Ops
from ...interop.contracts.checks import Array
from ..config import ModelConfig
from ..limits import Limits
from .batch import Batch
from .cache_types import Coding


class Cache(NamedTuple):
    """One layer's pages, each array `[pages, block_size, kv_heads, ...]`, and the scales that a quantized one has."""

    keys: Array
    values: Array
    k_scale_cache: Array | None = None
    v_scale_cache: Array | None = None
    # float32 [kv_heads]. They never change.
    k_scale: Array | None = None
    v_scale: Array | None = None

    def write(self, ops: Ops, qkv: Array, batch: Batch, rope_table: Array, **options: Any) -> tuple[Array, "Cache"]:
        """Store a batch's keys and values by `rope_and_cache`, with its `options`. Returns the queries too."""
        q, *written = ops.rope_and_cache(
            qkv, self.keys, self.values, batch.positions, batch.slots, rope_table, **self._scales(), **options
        )
        return q, Cache(*written, *self[len(written) :])

    def attend(self, ops: Ops, q: Array, batch: Batch, **options: Any) -> Array:
        """`paged_attention` over these pages, with its `options`."""
        return ops.paged_attention(q, self.keys, self.values, *batch.ragged, **self._scales(), **options)

    def sides(self) -> tuple[Array, Array]:
        """The keys and the values, each `[pages, block_size, kv_heads, ...]`."""
        return self.keys, self.values

    def _scales(self) -> dict[str, Array]:
        return {name: scale for name, scale in zip(self._fields[2:], self[2:], strict=True) if scale is not None}


class LatentCache(NamedTuple):
    """One layer's pages of latent rows and of its indexer's keys, each `[pages, block_size, ...]`."""

    rows: Array
    index_keys: Array | None = None
    scale: Array | None = None  # float32 [1], of fp8 rows. It never changes.

    def sides(self) -> tuple[Array, Array]:
        """As `Cache.sides`. A row serves as both."""
        return self.rows[:, :, None], self.rows[:, :, None]


class States(NamedTuple):
    """What a recurrent layer keeps in each running sequence's slot: its state, and the convolution's last inputs."""

    state: Array
    history: Array

    @staticmethod
    def slot_arrays(config: ModelConfig, dtype: str) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of a slot in each array. Rounding the state at every step would lose small updates."""
        sizes = config.recurrence and config.own_recurrence
        return [(sizes.state, "float32"), ((sizes.taps - 1, sizes.conv_channels), dtype)] if sizes else []

    @staticmethod
    def slot_bytes(config: ModelConfig, dtype: str) -> int:
        """What a sequence takes in all layers, on each rank."""
        each = sum(math.prod(shape) * np.dtype(held).itemsize for shape, held in States.slot_arrays(config, dtype))
        return each * (config.layers - config.paged_layers)


type AnyCache = Cache | LatentCache | States


def allocate_caches(
    config: ModelConfig,
    dtype: str,
    limits: Limits,
    coding: Coding,
    zeros: Callable[[tuple[int, ...], str], Array],
    copy: Callable[[NDArray[Any]], Array],
    rank: int = 0,
) -> list[AnyCache]:
    """Each layer's empty cache on a rank, for a model in `dtype`. `zeros` and `copy` each make a new array there."""
    heads = config.sharding.even(config.kv_heads).start(rank) + np.arange(config.own_kv_heads)

    def allocate(layer: int) -> AnyCache:
        if config.is_recurrent(layer):
            arrays = States.slot_arrays(config, dtype)
            return States(*(zeros((limits.max_num_seqs, *shape), held) for shape, held in arrays))
        pages = (
            zeros((limits.pages, limits.block_size, *shape), held) for shape, held in coding.type.token_arrays(config)
        )
        sides = () if coding.scales is None else coding.scales[layer]
        scales = [copy(np.full(config.kv_heads, side)[heads]) for side in sides[: 1 if config.latents else 2]]
        if config.latents:
            return LatentCache(*pages)._replace(**dict(zip(["scale"], scales, strict=False)))
        return Cache(*pages)._replace(**dict(zip(["k_scale", "v_scale"], scales, strict=False)))

    return [allocate(layer) for layer in range(config.layers)]
