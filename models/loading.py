"""Putting a model's parameters on a device, one at a time, so that no second copy of the model exists anywhere."""

import itertools
import logging
import math

import numpy as np

from ..interop.contracts.checks import Array
from .architectures import describe_params
from .checkpoint import NUMPY_DTYPES, Checkpoint, Weight, list_weights, map_weights
from .config import ModelConfig
from .decoder import EMBEDDING, HEAD, Params
from .folder import Folder
from .runner import Device

logger = logging.getLogger(__name__)


def weight_count(config: ModelConfig) -> int:
    """How many numbers the model's parameters hold."""
    return sum(weight.size for weight in list_weights(describe_params(config, tied=config.tied_embeddings)))


def load_params(folder: Folder, config: ModelConfig, device: Device, dtype: str) -> Params:
    """Check a checkpoint's every header against the config, then read it."""
    checkpoint = Checkpoint(folder)
    described = describe_params(config, tied=config.tied_embeddings and not checkpoint.differs(HEAD, EMBEDDING))
    weights = list_weights(described)
    checkpoint.check(weights, layers=config.layers, spare=[HEAD])
    numbers = itertools.count(1)

    def load(weight: Weight) -> Array:
        logger.info("Loading weights, %d of %d", next(numbers), len(weights))
        return device.put(checkpoint.read(weight, dtype))

    return map_weights(load, described)


def dummy_params(config: ModelConfig, device: Device, dtype: str) -> Params:
    """Make random matrices on the device, and vectors of ones: enough to time a model that is not on disk.

    Each matrix keeps the size of its input. Random attention averages a sequence's tokens, so with a small embedding
    they would soon be alike, and all take the same experts. This one is about as large as all that the layers add.
    """
    described = describe_params(config, tied=config.tied_embeddings)
    embedding = math.sqrt(config.layers / 3)
    deviations = {
        described.embedding: embedding,
        described.head: embedding,
        # Gives logits a deviation of 1. Its random signs keep a tied head from repeating the last token.
        described.final_norm: 1 / (embedding * math.sqrt(config.hidden_size)),
    }
    seeds = itertools.count()

    def make(weight: Weight) -> Array:
        if len(weight.shape) == 1 and weight not in deviations:
            return device.put(np.ones(weight.shape, NUMPY_DTYPES[dtype]))
        deviation = deviations.get(weight, weight.shape[-1] ** -0.5)
        return device.uniform(weight.shape, dtype, math.sqrt(3) * deviation, next(seeds))

    return map_weights(make, described)
