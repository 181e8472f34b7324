"""Checkpoints from NVIDIA's ModelOpt: NVFP4, and fp8 with a scale for each matrix."""

from dataclasses import dataclass

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import Stored
from .fp8 import Bytes
from .scheme import SCALAR, Quantization, Repack, Scheme, Tensors, for_each_row, read_skips


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """Two codes a byte, an fp8 scale for every 16, and one more scale for the whole matrix."""

    codes_name: str = "weight"
    global_name: str = "weight_scale_2"
    global_divides: bool = False

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        return {
            self.codes_name: Stored(self.form.codes_shape(outputs, inputs), ("U8",)),
            "weight_scale": self.scales(outputs, inputs, ("F8_E4M3",)),
            self.global_name: SCALAR,
        }

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        codes, factor = tensors[self.codes_name], tensors[self.global_name].astype(float)
        if self.global_divides and not factor:
            raise ValueError(f"{self.global_name} divides, so it must not be 0")
        output_scales = for_each_row(1 / factor if self.global_divides else factor, len(codes))
        return Quantized(self.formats, codes, tensors["weight_scale"], output_scales=output_scales)


def read(entries: Entries) -> Quantization:
    entries = Entries(entries.section("quantization") | entries)
    scheme: Scheme | None
    if not entries.get("quant_algo") and (entries.get("kv_cache_quant_algo") or entries.get("kv_cache_scheme")):
        scheme = None  # Only the cache was calibrated.
    elif entries.choice("quant_algo", "NVFP4", "FP8", required=True) == "FP8":
        scheme = Bytes(Formats("fp8:tensor", "fp8:tensor"))
    else:
        entries.choice("group_size", 16)
        scheme = Nvfp4(Formats("nvfp4"))
    return Quantization("modelopt", lambda module: scheme, read_skips(entries, "ignore", "exclude_modules"))
