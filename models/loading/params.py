"""Putting a model's parameters on a device, one at a time, so that no second copy of the model exists anywhere.

Where several ranks share a model, each has its own call, which reads and builds only that rank's share.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...interop.contracts.checks import Array
from ..architectures import describe_params
from ..config import ModelConfig
from ..files.checkpoint import Checkpoint
from ..files.folder import Folder
from ..files.store import Store
from ..layers.decoder import HEAD, Params, Place
from ..layers.quantized import Quantized, SideBySide
from ..quantization.plan import Unit, expect_whole_groups, plan
from ..quantization.scheme import Quantization
from ..quantization.sources import decoded, dummy_piece, largest_x_scale, read_piece
from ..runners.base import Device
from ..weights import NUMPY_DTYPES, Weight, list_weights, map_weights

logger = logging.getLogger(__name__)

# More than any model draws.
_SEEDS_OF_A_RANK = 2**20


def weight_bytes(config: ModelConfig, quantization: Quantization | str | None, itemsize: int) -> int:
    """How much of each device the model's parameters take, by its config alone."""
    weights = list_weights(describe_params(config, tied=config.tied_embeddings))
    units = plan(weights, quantization, None)
    floats = sum(math.prod(weight.own_shape) for weight in _floats(weights, units))
    return floats * itemsize + sum(piece.nbytes(itemsize) for unit in units for piece in unit.share(0))


def load_params(
    folder: Folder,
    config: ModelConfig,
    quantization: Quantization | str | None,
    device: Device,
    dtype: str,
    rank: int = 0,
) -> Params:
    """Check a checkpoint's every header against the config, then read a rank's share of it."""
    checkpoint, embedding = Checkpoint(folder), f"{config.embedding_module}.weight"
    tied = config.tied_embeddings and not (checkpoint.holds_codes(HEAD) or checkpoint.differs(HEAD, embedding))
    described = describe_params(config, tied=tied)
    units = checked_units(checkpoint, described, quantization)
    return _filled(described, weight_reader(checkpoint, units, device, dtype, rank), device, rank)


def checked_units(checkpoint: Store, described: Params, quantization: Quantization | str | None) -> list[Unit]:
    """What is quantized, once every header has been checked against the description."""
    weights = list_weights(described)
    units = plan(weights, quantization, checkpoint)
    if isinstance(quantization, Quantization) and not units and plan(weights, quantization, None):
        raise ValueError(f"the config of {checkpoint.place} says {quantization.method}, but no weight is quantized")
    expect_whole_groups(units)

    tensors = {
        name: weight.stored(shape)
        for weight in _floats(weights, units)
        for name, shape in checkpoint.parts(weight).items()
    }
    spare = {HEAD}
    for unit in units:
        tensors |= unit.tensors()
        spare |= unit.spare()
        # AutoGPTQ gave every projection a bias, of zeros if it had none.
        biases = (piece.tensor_name("bias") for piece in unit)
        spare |= {name for name in biases if checkpoint.holds_floats(name) and not checkpoint.take(name).any()}
    checkpoint.check(tensors, layers=described.config.layers, spare=spare)
    return units


def weight_reader(
    checkpoint: Store, units: list[Unit], device: Device, dtype: str, rank: int = 0
) -> Callable[[Weight], Any]:
    """A function that puts a rank's share of a weight on its device, as the model holds it."""

    def build(unit: Unit) -> dict[Weight, Any]:
        built = unit.share(rank).build(lambda piece: read_piece(piece, checkpoint, device, dtype))
        for matrix, pieces in unit.pieces.items():
            if matrix.split and isinstance(held := built[matrix], Quantized):
                if held.order is not None and not matrix.is_split_by_outputs:
                    raise ValueError(f"{pieces[0].module} has its inputs reordered by g_idx, so ranks cannot share it")
                if matrix.experts and held.x_scale is not None:
                    built[matrix] = held._replace(x_scale=largest_x_scale(pieces, checkpoint))
        return built

    return _maker(units, device, dtype, lambda weight: device.put(checkpoint.read(weight, dtype, rank)), build)


def dummy_params(
    config: ModelConfig, quantization: Quantization | str | None, device: Device, dtype: str, rank: int = 0
) -> Params:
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
    common_seeds, own_seeds = itertools.count(), itertools.count((rank + 1) * _SEEDS_OF_A_RANK)

    def seeds(weight: Weight) -> Iterator[int]:
        return own_seeds if weight.split else common_seeds

    def make(weight: Weight) -> Array:
        if len(weight.shape) == 1 and weight not in deviations:
            return device.put(np.ones(weight.own_shape, NUMPY_DTYPES[weight.dtype or dtype]))
        deviation = deviations.get(weight, weight.shape[-1] ** -0.5)
        return device.uniform(weight.own_shape, weight.dtype or dtype, math.sqrt(3) * deviation, next(seeds(weight)))

    def build(unit: Unit) -> dict[Weight, Any]:
        return unit.share(rank).build(lambda piece: dummy_piece(piece, seeds(next(iter(unit.pieces))), device, dtype))

    units = plan(list_weights(described), quantization, None)
    return _filled(described, _maker(units, device, dtype, make, build), device, rank)


def _floats(weights: list[Weight], units: list[Unit]) -> list[Weight]:
    quantized = {matrix for unit in units for matrix in unit.pieces}
    return [weight for weight in weights if weight not in quantized]


def _filled(described: Params, make: Callable[[Weight], Any], device: Device, rank: int) -> Params:
    numbers, count = itertools.count(1), len(list_weights(described))

    def load(weight: Weight) -> Any:
        logger.info("Loading weights, %d of %d", next(numbers), count)
        return make(weight)

    return map_weights(load, described)._replace(place=Place.of(described.config, rank, device.put))


def _maker(
    units: list[Unit],
    device: Device,
    dtype: str,
    floats: Callable[[Weight], Array],
    build: Callable[[Unit], dict[Weight, Any]],
) -> Callable[[Weight], Any]:
    """Quantized matrices are put together on the host, so that the device never holds one twice."""
    unit_of: dict[Weight, Unit] = {matrix: unit for unit in units for matrix in unit.pieces}
    built: dict[Weight, Quantized | SideBySide] = {}

    def put(matrix: Any) -> Any:
        if isinstance(matrix, SideBySide):
            return SideBySide(list(map(put, matrix.parts)))
        if isinstance(matrix, Quantized):
            return matrix.map(device.put)
        if isinstance(matrix, tuple):
            return type(matrix)(*map(put, matrix))
        return device.put(np.ascontiguousarray(matrix))

    def make(weight: Weight) -> Any:
        if weight in unit_of and weight not in built:
            built.update(build(unit_of[weight]))
        if weight.convert:
            whole = decoded(built.pop(weight), dtype) if weight in built else device.get(floats(weight))
            return put(weight.convert(whole))
        return put(built.pop(weight)) if weight in built else floats(weight)

    return make
