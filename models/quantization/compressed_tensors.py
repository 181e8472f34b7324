"""compressed-tensors checkpoints, as llm-compressor writes them: fp8, int8, packed integers and NVFP4."""

import numpy as np

from ..files.entries import Entries
from ..layers.quantized import Formats, Quantized
from ..weights import Stored
from .fp8 import Bytes
from .modelopt import Nvfp4
from .patterns import Patterns
from .scheme import Quantization, Repack, Scheme, Tensors, block_granularity, group_granularity, read_skips, words

_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")


class Packed(Scheme):
    """Unsigned codes in int32 words, whose bytes are already as the products take them."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Stored]:
        bits, scales = self.form.element.bits, self.scales(outputs, inputs)
        tensors = {"weight_packed": Stored((outputs, words(inputs, bits)), ("I32",)), "weight_scale": scales}
        if self.form.has_zeros:
            tensors["weight_zero_point"] = Stored((-(-outputs * bits // 32), scales.shape[1]), ("I32",))
        return tensors

    def convert(self, tensors: Tensors, repack: Repack) -> Quantized:
        codes, zeros = tensors["weight_packed"].view(np.uint8), tensors.get("weight_zero_point")
        if zeros is not None:
            zeros = repack(zeros, layout="compressed_zeros", bits=self.form.element.bits, to="zeros")[: len(codes)]
        return Quantized(self.formats, codes, tensors["weight_scale"], zeros)


def read(entries: Entries) -> Quantization:
    for key in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        entries.refuse(key)
    if not entries.get("config_groups") and not entries.get("kv_cache_scheme"):
        raise ValueError("config_groups is missing")
    groups = entries.section("config_groups")
    targets: dict[str, Scheme | None] = {}
    for group in map(groups.section, groups):
        group["format"] = group.get("format") or entries.get("format")
        targets |= dict.fromkeys(group.names("targets"), _scheme(group) if group.get("weights") else None)
    for target, scheme in targets.items():
        if scheme and not (target in ("Linear", "lm_head") or target.startswith(("re:", "model."))):
            raise ValueError(f"the target {target!r} is not supported; it must be Linear, a module's name or a pattern")
    listed = [target for target in sorted(targets) if target.startswith("re:")]
    patterns = Patterns([target.removeprefix("re:") for target in listed])

    def scheme_of(module: str) -> Scheme | None:
        """A name outranks a pattern, and a pattern a class."""
        if module in targets:
            return targets[module]
        return targets.get("Linear" if (index := patterns.first_match(module)) is None else listed[index])

    return Quantization("compressed-tensors", scheme_of, read_skips(entries, "ignore"))


def _scheme(group: Entries) -> Scheme:
    stored, weights = group.choice("format", *_FORMATS, required=True), group.section("weights")
    group.refuse("output_activations")
    # These reorder the inputs only while calibrating.
    weights.choice("actorder", False, "weight", "static")
    weights.choice("dynamic", False)
    is_symmetric = weights.flag("symmetric", default=True)
    if stored == "nvfp4-pack-quantized":
        weights.choice("group_size", 16)
        return Nvfp4(Formats("nvfp4"), "weight_packed", "weight_global_scale", global_divides=True)

    granularity = _granularity(weights)
    if stored == "pack-quantized":
        weights.choice("type", "int")
        if not is_symmetric:
            weights.choice("strategy", "group", "channel")
        bits = weights.choice("num_bits", 8, 4, 2)
        return Packed(Formats(f"uint{bits}:{granularity}{'' if is_symmetric else ':asymmetric'}"))

    kind = weights.choice("type", "int", "float")
    if kind == "float":
        weights.choice("symmetric", True)
        weights.choice("num_bits", 8)
    elif not is_symmetric:
        return Bytes(Formats(f"uint8:{granularity}:asymmetric"))
    element = "fp8" if kind == "float" else "int8"
    x_granularity = _x_granularity(group.section("input_activations"), kind)
    return Bytes(Formats(f"{element}:{granularity}", x_granularity and f"{element}:{x_granularity}"))


def _granularity(weights: Entries) -> str:
    strategy = weights.choice("strategy", "tensor", "channel", "group", "block", required=True)
    if strategy == "group":
        return group_granularity("group_size", weights.get("group_size"))
    if strategy == "block":
        return block_granularity("block_structure", weights.get("block_structure"))
    return "row" if strategy == "channel" else "tensor"


def _x_granularity(x: Entries, kind: str) -> str | None:
    """None for activations that stay floats, since the tensor cores would gain nothing from their type."""
    if (x.get("type"), x.get("num_bits")) != (kind, 8) or not x.flag("symmetric", default=True):
        return None
    if not x.flag("dynamic"):
        return x.choice("strategy", "tensor")
    if x.choice("strategy", "token", "tensor", "group") == "group":
        return group_granularity("group_size", x.get("group_size"))
    # One scale for a whole batch would make a token's result depend on the others.
    return "row"
