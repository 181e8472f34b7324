"""`mxfp4` checkpoints, as gpt-oss is published: stacked experts in 4-bit floats, and everything else in 16 bits."""

from dataclasses import dataclass

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import Stored
from .scheme import Quantization, Repack, Scheme, Tensors, read_skips

METHOD = "mxfp4"
_GROUP = 32
_NAN_SCALE = 255
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """Two codes a byte, and a power of two for every 32. A row is an output, though the float form is transposed."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        if inputs % _GROUP:
            raise ValueError(f"mxfp4 needs a multiple of {_GROUP} inputs")
        blocks = Stored((outputs, inputs // _GROUP, _GROUP // 2), ("U8",))
        return {"weight_blocks": blocks, "weight_scales": self.scales(outputs, inputs, ("U8",))}

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        blocks, scales = tensors["weight_blocks"], tensors["weight_scales"]
        if scales.max() == _NAN_SCALE:
            raise ValueError(f"its scales must be finite, but {_NAN_SCALE} stands for NaN")
        return Quantized(self.formats, blocks.reshape(len(blocks), -1), scales)


def read(entries: Entries) -> Quantization:
    scheme, skips = Mxfp4(Formats("mxfp4")), read_skips(entries, "modules_to_not_convert")
    return Quantization(METHOD, lambda module: scheme if module.endswith(_STACKS) else None, skips)
