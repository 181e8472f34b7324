"""Putting a model's parameters on a device, one at a time, so that no second copy of the model exists anywhere."""

import itertools
import logging

import numpy as np

from ..interop.contracts.checks import Array
from . import llama
from .checkpoint import NUMPY_DTYPES, Checkpoint, Weight, list_weights, map_weights
from .config import ModelConfig
from .folder import Folder
from .runner import Device

logger = logging.getLogger(__name__)

DUMMY_BOUND = 0.035  # Gives the standard deviation of 0.02 that these models start training with.


def weight_count(config: ModelConfig) -> int:
    """How many numbers the model's parameters hold."""
    return sum(weight.size for weight in list_weights(llama.describe_params(config, tied=config.tied_embeddings)))


def load_params(folder: Folder, config: ModelConfig, device: Device, dtype: str) -> llama.Params:
    """Check a checkpoint's every header against the config, then read it."""
    checkpoint = Checkpoint(folder)
    described = llama.describe_params(
        config, tied=config.tied_embeddings and not checkpoint.differs(llama.HEAD, llama.EMBEDDING)
    )
    if described.head is None and checkpoint.has(llama.HEAD) and not checkpoint.has(llama.EMBEDDING):
        # safetensors keeps either name of a shared tensor.
        described = described._replace(embedding=Weight({llama.HEAD: described.embedding.shape}))
    weights = list_weights(described)
    checkpoint.check(weights, layers=config.layers, spare=[llama.HEAD])
    numbers = itertools.count(1)

    def load(weight: Weight) -> Array:
        logger.info("Loading weights, %d of %d", next(numbers), len(weights))
        return device.put(checkpoint.read(weight, dtype))

    return map_weights(load, described)


def dummy_params(config: ModelConfig, device: Device, dtype: str) -> llama.Params:
    """Make random matrices on the device, and vectors of ones: enough to time a model that is not on disk."""
    seeds = itertools.count()

    def make(weight: Weight) -> Array:
        if len(weight.shape) == 1:
            return device.put(np.ones(weight.shape, NUMPY_DTYPES[dtype]))
        return device.uniform(weight.shape, dtype, DUMMY_BOUND, next(seeds))

    return map_weights(make, llama.describe_params(config, tied=config.tied_embeddings))
