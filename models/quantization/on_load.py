"""Quantizing a float checkpoint while it loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...interop.contracts.checks import Array
from ..layers.quantized import Formats, Quantized
from ..runners.base import Device
from .fusing import concatenate

SCHEMES = ("fp8", "int8", "int4")
# With so few tokens, reading the weights is the whole cost, and quantizing the activations only adds a launch.
FLOAT_ROWS = 2
INT4_GROUPS = (128, 64, 32, 16)
# The most float weights that are on the device at once.
CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class OnLoad:
    """Rounding to the nearest code, with no calibration."""

    formats: Formats

    @staticmethod
    def choose(name: str, widths: Sequence[int]) -> "OnLoad":
        """One of `SCHEMES`, for matrices with these numbers of inputs."""
        if name == "fp8":
            return OnLoad(Formats("fp8:row", "fp8:row", FLOAT_ROWS))
        if name == "int8":
            # Without calibration, a token's few huge activations would leave int8 no levels for the others.
            return OnLoad(Formats("int8:row"))
        for group in INT4_GROUPS:
            if not any(width % group for width in widths):
                return OnLoad(Formats(f"uint4:{group}:asymmetric"))
        raise ValueError(
            f"quantization 'int4' needs widths that are multiples of {INT4_GROUPS[-1]}, got {list(widths)}"
        )

    def quantize(self, rows: Callable[[int, int], Array], shape: tuple[int, int], device: Device) -> Quantized:
        """Quantize a matrix into host memory. `rows(start, stop)` brings some of it to the device."""
        outputs, inputs = shape
        step, chunks = 2 ** (max(CHUNK_ELEMENTS // inputs, 1).bit_length() - 1), []
        for start in range(0, outputs, step):
            arrays = device.kernels.quantize(rows(start, min(start + step, outputs)), format=self.formats.weight)
            chunks.append(Quantized(self.formats, *arrays).map(device.get))
        return concatenate(chunks)
