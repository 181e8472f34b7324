"""Putting a model's parameters on a device, one at a time, so that no second copy of the model exists anywhere."""

import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..interop.contracts.checks import Array
from .architectures import describe_params
from .checkpoint import NUMPY_DTYPES, Checkpoint, Weight, list_weights, map_weights
from .config import ModelConfig
from .decoder import HEAD, Params
from .folder import Folder
from .quantization.plan import Piece, Unit, plan
from .quantization.scheme import Quantization
from .quantization.sources import decoded, dummy_piece, read_piece
from .quantized import Quantized, SideBySide
from .runner import Device

logger = logging.getLogger(__name__)


def weight_bytes(config: ModelConfig, quantization: Quantization | str | None, itemsize: int) -> int:
    """How much of the device the model's parameters take, by its config alone."""
    weights = list_weights(describe_params(config, tied=config.tied_embeddings))
    units = plan(weights, quantization, None)
    floats = sum(weight.size for weight in _floats(weights, units))
    return floats * itemsize + sum(piece.nbytes(itemsize) for unit in units for piece in unit)


def load_params(
    folder: Folder, config: ModelConfig, quantization: Quantization | str | None, device: Device, dtype: str
) -> Params:
    """Check a checkpoint's every header against the config, then read it."""
    checkpoint = Checkpoint(folder)
    has_head = checkpoint.holds_codes(HEAD) or checkpoint.differs(HEAD, f"{config.embedding_module}.weight")
    described = describe_params(config, tied=config.tied_embeddings and not has_head)
    weights = list_weights(described)
    units = plan(weights, quantization, checkpoint)
    if isinstance(quantization, Quantization) and not units and plan(weights, quantization, None):
        raise ValueError(f"the config of {folder.path} says {quantization.method}, but no weight is quantized")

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
        spare |= {name for name in biases if checkpoint.holds_floats(name) and not checkpoint.mapped(name).any()}
    checkpoint.check(tensors, layers=config.layers, spare=spare)
    return _fill(
        described,
        units,
        device,
        dtype,
        floats=lambda weight: device.put(checkpoint.read(weight, dtype)),
        pieces=lambda piece: read_piece(piece, checkpoint, device, dtype),
    )


def dummy_params(config: ModelConfig, quantization: Quantization | str | None, device: Device, dtype: str) -> Params:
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
            return device.put(np.ones(weight.shape, NUMPY_DTYPES[weight.dtype or dtype]))
        deviation = deviations.get(weight, weight.shape[-1] ** -0.5)
        return device.uniform(weight.shape, weight.dtype or dtype, math.sqrt(3) * deviation, next(seeds))

    units = plan(list_weights(described), quantization, None)
    return _fill(
        described, units, device, dtype, floats=make, pieces=lambda piece: dummy_piece(piece, seeds, device, dtype)
    )


def _floats(weights: list[Weight], units: list[Unit]) -> list[Weight]:
    quantized = {matrix for unit in units for matrix in unit.pieces}
    return [weight for weight in weights if weight not in quantized]


def _fill(
    described: Params,
    units: list[Unit],
    device: Device,
    dtype: str,
    *,
    floats: Callable[[Weight], Array],
    pieces: Callable[[Piece], Any],
) -> Params:
    """Quantized matrices are put together on the host, so that the device never holds one twice."""
    unit_of: dict[Weight, Unit] = {matrix: unit for unit in units for matrix in unit.pieces}
    built: dict[Weight, Quantized | SideBySide] = {}
    numbers, count = itertools.count(1), len(list_weights(described))

    def put(matrix: Any) -> Any:
        if isinstance(matrix, SideBySide):
            return SideBySide(list(map(put, matrix.parts)))
        if isinstance(matrix, Quantized):
            return matrix.map(device.put)
        if isinstance(matrix, tuple):
            return type(matrix)(*map(put, matrix))
        return device.put(np.ascontiguousarray(matrix))

    def load(weight: Weight) -> Any:
        logger.info("Loading weights, %d of %d", next(numbers), count)
        if weight in unit_of and weight not in built:
            built.update(unit_of[weight].build(pieces))
        if weight.convert:
            whole = decoded(built.pop(weight), dtype) if weight in built else device.get(floats(weight))
            return put(weight.convert(whole))
        return put(built.pop(weight)) if weight in built else floats(weight)

    return map_weights(load, described)
