"""`fp8` checkpoints, as DeepSeek and Qwen publish them: a scale for each block, or one for the whole matrix."""

from dataclasses import dataclass

import numpy as np

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import FLOAT_DTYPES, Stored
from .scheme import SCALAR, Quantization, Repack, Scheme, Tensors, block_granularity, read_skips


@dataclass(frozen=True)
class Bytes(Scheme):
    """A byte for each weight, and scales as the products take them. Other families store fp8 and int8 so too."""

    scale_name: str = "weight_scale"

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        codes = Stored((outputs, inputs), ("F8_E4M3" if self.form.element.kind == "fp8" else "I8",))
        tensors = {"weight": codes, self.scale_name: self.scales(outputs, inputs, (*FLOAT_DTYPES, "F8_E8M0"))}
        if self.form.has_zeros:
            tensors["weight_zero_point"] = self.scales(outputs, inputs, ("I8",))
        if self.formats.x and self.formats.x.endswith(":tensor"):
            tensors["input_scale"] = SCALAR
        return tensors

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        codes, zeros = tensors["weight"], None
        if self.form.has_zeros:
            # Only unsigned codes have zero points. Flipping the top bit adds 128 to both.
            codes, zeros = (tensors[name].view(np.uint8) ^ 128 for name in ("weight", "weight_zero_point"))
        return Quantized(self.formats, codes, tensors[self.scale_name], zeros, x_scale=tensors.get("input_scale"))


def read(entries: Entries) -> Quantization:
    entries.choice("fmt", "e4m3")
    entries.choice("scale_fmt", "float", "ue8m0")
    if (block := entries.get("weight_block_size")) is None:
        is_static = entries.choice("activation_scheme", "dynamic", "static") == "static"
        scheme = Bytes(Formats("fp8:tensor", "fp8:tensor" if is_static else "fp8:row"))
    else:
        entries.choice("activation_scheme", "dynamic")
        # Despite their name, these scales multiply.
        scheme = Bytes(
            Formats(f"fp8:{block_granularity('weight_block_size', block)}", f"fp8:{block[1]}"), "weight_scale_inv"
        )
    return Quantization("fp8", lambda module: scheme, read_skips(entries, "modules_to_not_convert", "ignored_layers"))
