"""AWQ checkpoints: four bits with zero points, packed along the outputs."""

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import Stored
from .scheme import Quantization, Repack, Scheme, Tensors, group_granularity, read_skips, words

BITS = 4


class Awq(Scheme):
    """The packing that AutoAWQ calls "gemm"."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        _, groups = self.form.scales_shape(outputs, inputs)
        return {
            "qweight": Stored((inputs, words(outputs, BITS)), ("I32",)),
            "qzeros": Stored((groups, words(outputs, BITS)), ("I32",)),
            "scales": Stored((groups, outputs)),
        }

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        codes = repack(tensors["qweight"], layout="awq", bits=BITS)
        zeros = repack(tensors["qzeros"], layout="awq", bits=BITS, to="zeros")
        return Quantized(self.formats, codes, tensors["scales"].T, zeros)


def read(entries: Entries) -> Quantization:
    entries.choice("w_bit" if "w_bit" in entries else "bits", BITS, required=True)
    entries.choice("zero_point", True)
    for key in ("version", "format", "checkpoint_format"):
        entries.choice(key, "gemm")
    if entries.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported; its packing is not AutoAWQ's")
    key = "q_group_size" if "q_group_size" in entries else "group_size"
    scheme = Awq(Formats(f"uint4:{group_granularity(key, entries.get(key))}:asymmetric"))
    return Quantization("awq", lambda module: scheme, read_skips(entries, "modules_to_not_convert"))
