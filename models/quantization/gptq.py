"""GPTQ checkpoints: 2, 3, 4 or 8 bits with zero points, packed along the inputs, which may be in any order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import Stored
from .patterns import Patterns
from .scheme import Quantization, Repack, Scheme, Tensors, group_granularity, words

_SETTINGS = ["bits", "group_size", "desc_act", "format", "checkpoint_format"]
_SETTINGS += ["is_marlin_format", "pack_dtype", "adapter", "rotation"]


@dataclass(frozen=True)
class Gptq(Scheme):
    """Version 1 stores its zero points 1 too low. With `is_reordered`, `g_idx` is needed to find an input's group."""

    bits: int
    is_v2: bool
    is_reordered: bool

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        _, groups = self.form.scales_shape(outputs, inputs)
        return {
            "qweight": Stored((words(inputs, self.bits), outputs), ("I32",)),
            "qzeros": Stored((groups, words(outputs, self.bits)), ("I32",)),
            "scales": Stored((groups, outputs)),
            "g_idx": Stored((inputs,), ("I32", "I64"), is_optional=not self.is_reordered),
        }

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        order = self._order(tensors["g_idx"]) if "g_idx" in tensors else None
        codes = repack(tensors["qweight"], order, layout="gptq", bits=self.bits)
        zeros = repack(
            tensors["qzeros"], layout="gptq_zeros" if self.is_v2 else "gptq_v1_zeros", bits=self.bits, to="zeros"
        )
        return Quantized(self.formats, codes, tensors["scales"].T, zeros, order=order)

    def _order(self, groups: NDArray[Any]) -> NDArray[np.int32] | None:
        """The inputs sorted by group, unless they already are."""
        size = self.form.columns or len(groups)
        usual, order = np.arange(len(groups)) // size, np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], usual):
            raise ValueError(f"g_idx must put {size} inputs in each group")
        return None if np.array_equal(groups, usual) else order


def read(entries: Entries) -> Quantization:
    common = Entries({key: entries.get(key) for key in _SETTINGS})  # Copied for each pattern, so no more than is read.
    usual = _scheme(common)
    # The first pattern that matches a module skips it ("-:") or changes its settings.
    dynamic = entries.section("dynamic")
    patterns = Patterns([key[2:] if key.startswith(("-:", "+:")) else key for key in dynamic])
    schemes = [None if key.startswith("-:") else _scheme(Entries(common | dynamic.section(key))) for key in dynamic]

    def scheme_of(module: str) -> Gptq | None:
        return usual if (index := patterns.first_match(module)) is None else schemes[index]

    return Quantization("gptq", scheme_of, skips=lambda module: False)


def _scheme(entries: Entries) -> Gptq:
    entries.choice("is_marlin_format", False)
    entries.choice("pack_dtype", "int32")
    for key in ("adapter", "rotation"):
        entries.refuse(key)
    version = entries.choice("checkpoint_format" if entries.get("checkpoint_format") else "format", "gptq", "gptq_v2")
    bits = entries.choice("bits", 2, 3, 4, 8, required=True)
    granularity = group_granularity("group_size", entries.get("group_size"))
    # Three-bit codes would straddle bytes, so they are widened.
    formats = Formats(f"uint{4 if bits == 3 else bits}:{granularity}:asymmetric")
    return Gptq(formats, bits, version == "gptq_v2", entries.flag("desc_act") and granularity != "row")
