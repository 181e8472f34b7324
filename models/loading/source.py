"""A model before it is loaded: its files, and what they say of it."""

import os
from dataclasses import dataclass, replace

import numpy as np

from ..architectures import read_model_config
from ..config import ModelConfig
from ..files.folder import Folder
from ..layers.cache_types import CacheType
from ..layers.caches import States
from ..layers.decoder import Params
from ..memory import Footprint, host_bytes
from ..quantization import read_quantization
from ..quantization.scheme import Quantization
from ..runners.base import Device
from ..weights import NUMPY_DTYPES
from .parallel import shard_config
from .params import dummy_params, load_params, weight_bytes


@dataclass(frozen=True)
class Source:
    """Where a model's weights come from, and how they are to be quantized."""

    folder: Folder
    config: ModelConfig
    scheme: Quantization | str | None
    is_dummy: bool

    @staticmethod
    def locate(
        model: str | os.PathLike[str], revision: str | None, quantization: str | None, *, is_dummy: bool
    ) -> "Source":
        """Read a model's settings, and none of its weights."""
        folder = Folder.locate(model, revision)
        return Source(folder, read_model_config(folder), read_quantization(folder, quantization), is_dummy)

    def sharded(self, ranks: int, by_experts: bool) -> "Source":
        """As that many ranks share it. Otherwise each holds all of it."""
        return replace(self, config=shard_config(self.config, self.scheme, ranks, by_experts))

    def expect_only_pages(self, what: str) -> None:
        """Refuse something that goes back to an earlier token, for a model that has forgotten it."""
        if self.config.has_states:
            reason = f"the recurrent layers of this {self.config.model_type} keep only their latest state"
            raise ValueError(f"{what} needs a cache of every token, but {reason}")

    def expect_invariant(self) -> None:
        """Refuse a model that cannot give the same bits in any batch. No scheme or type of cache stands in the way."""
        refusal = f"batch_invariant is not supported for {self.config.model_type}"
        if self.config.has_states:
            raise ValueError(f"{refusal}: its recurrent layers round a prompt's chunks and single tokens differently")
        if self.config.index:
            raise ValueError(f"{refusal}: its sparse attention is scheduled by the batch")

    def footprint(self, dtype: str, cache_type: CacheType | None) -> Footprint:
        """What it will take of each rank's device."""
        return Footprint(
            weight_bytes(self.config, self.scheme, np.dtype(NUMPY_DTYPES[dtype]).itemsize),
            (cache_type or CacheType(dtype)).token_bytes(self.config),
            States.slot_bytes(self.config, dtype),
        )

    def load(self, device: Device, dtype: str, max_model_len: int) -> Params:
        """Put its parameters on the device, or each rank's share on its own."""
        if device.is_cpu:
            self._expect_host_memory(dtype)
        config = replace(self.config, sharding=replace(self.config.sharding, group=device.group))

        def share(device: Device, rank: int) -> Params:
            if self.is_dummy:
                params = dummy_params(config, self.scheme, device, dtype, rank)
            else:
                params = load_params(self.folder, config, self.scheme, device, dtype, rank)
            rope = config.rope
            return params._replace(rope_table=device.put(rope.table(max_model_len))) if rope.size else params

        return device.each_rank(share)

    def _expect_host_memory(self, dtype: str) -> None:
        weights, memory = self.footprint(dtype, None).weights, host_bytes()
        if weights > memory:
            problem = f"implies {weights / 2**30:,.1f} GiB of weights, but this machine has {memory / 2**30:.1f} GiB"
            raise MemoryError(f"{self.folder.path / 'config.json'} {problem}")
