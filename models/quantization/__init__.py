"""Quantized weights. Each family of checkpoints is a module whose `read` turns its settings into a `Quantization`."""

from ..files.entries import Entries
from ..files.folder import Folder
from ..messages import blame
from . import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, on_load
from .scheme import Quantization

METHODS = {
    "fp8": fp8.read,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "awq": awq.read,
    "gptq": gptq.read,
    mxfp4.METHOD: mxfp4.read,
}
# Older exports keep their settings beside config.json, and leave the method to the file's name.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_quantization(folder: Folder, requested: str | None) -> Quantization | str | None:
    """How the checkpoint is quantized, or else the scheme to apply while loading. Refuses any other by name."""
    stored = _read_settings(folder)
    if stored is None and requested not in (None, *on_load.SCHEMES):
        raise ValueError(
            f"quantization must be one of {', '.join(on_load.SCHEMES)} for a float checkpoint, got {requested!r}"
        )
    if stored and requested not in (None, stored.method):
        raise ValueError(f"quantization {requested!r} needs a float checkpoint, but {folder.path} is {stored.method}")
    return stored or requested


def _read_settings(folder: Folder) -> Quantization | None:
    config = Entries(folder.read_json("config.json"))
    with blame(folder.path, "config.json"):
        entries = config.section("quantization_config") or config.section("compression_config")
    sources = ["config.json"] if entries else []
    for name, method in SIDE_FILES.items():
        if folder.has(name):
            side = {"quant_method": method} | folder.read_json(name)
            # config.json's copy can lack a key that matters, such as GPTQ's version.
            if entries.get("quant_method") in (None, side["quant_method"]):
                entries, sources = (
                    Entries(side | {key: value for key, value in entries.items() if value is not None}),
                    [*sources, name],
                )
    if not sources:
        return None
    with blame(folder.path, " or ".join(sources)):
        return METHODS[entries.choice("quant_method", *METHODS, required=True)](entries)
