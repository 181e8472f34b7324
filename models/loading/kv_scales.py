"""Static KV scales on disk: the file that `gemel calibrate` writes, and a checkpoint's own."""

import hashlib
import json
import logging
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import expect_float, expect_int
from ..config import ModelConfig
from ..files.checkpoint import Checkpoint
from ..files.entries import Entries
from ..files.folder import Folder
from ..files.paths import find_file
from ..files.text_files import MIB, read_json
from ..layers.cache_types import E4M3_MAX, PerHead
from ..messages import blame, printable

logger = logging.getLogger(__name__)

FORMAT, VERSION = "gemel-kv-scales", 1
MAX_BYTES = 16 * MIB
SIDES = ("k_max", "v_max")
# Other text will pass the peaks that were seen. A float loses no precision to a spare binade.
HEADROOM = 2
# Between these, a scale and its reciprocal are normal float32 numbers in every type of cache.
SMALLEST, LARGEST = 1e-30, 1e30

# Version 1 fixes these, and all else that `fingerprint` does.
_RUNS, _RUN_LENGTH = 8, 64
_FEEDS_THE_CACHE = ("model.embed_tokens.", "model.layers.")

_STORED_SCALE = re.compile(r"model\.layers\.(\d+)\.self_attn\.(?:\w+\.)?(k|v|kv)_scale")
_OTHER_SOURCES = "give kv_scales or calculate_kv_scales"


@dataclass(frozen=True)
class ScalesFile:
    """The largest magnitudes that a model cached on some text. Each type of cache makes its own scales of them.

    Attributes:
        model: the model's name, for people and for messages.
        fingerprint: of its weights.
        tokens: how many were seen.
    """

    model: str
    fingerprint: str
    tokens: int
    peaks: PerHead

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "ScalesFile":
        """Read a file, and check all that can be checked without the model."""
        file = find_file("kv_scales", path)
        entries = Entries(read_json(file, MAX_BYTES))
        with blame(file):
            if entries.get("format") != FORMAT:
                raise ValueError(f'it lacks "format": "{FORMAT}", so `gemel calibrate` did not write it')
            if (version := entries.size("version")) > VERSION:
                raise ValueError(f"version {version} needs a newer Gemel; this one reads up to version {VERSION}")
            for key in ("model", "fingerprint"):
                if not isinstance(entries.get(key), str):
                    raise ValueError(f"{key} must be a string, got {entries.get(key)!r}")
            tokens = expect_int("tokens", entries.get("tokens"), 1)
            return ScalesFile(entries["model"], entries["fingerprint"], tokens, _read_peaks(entries.get("layers")))

    def text(self) -> str:
        """The file's content, with a line for each layer."""
        head = {"format": FORMAT, "version": VERSION, "model": self.model, "fingerprint": self.fingerprint}
        lines = [
            f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in (head | {"tokens": self.tokens}).items()
        ]
        layers = ",\n".join(f"    {json.dumps(dict(zip(SIDES, layer, strict=True)))}" for layer in self.peaks.tolist())
        return "\n".join(["{", *lines, '  "layers": [', layers, "  ]", "}", ""])

    def ranges_for(self, folder: Folder, config: ModelConfig) -> PerHead:
        """The magnitudes that a cache should cover. Refuses any model but the one that was calibrated."""
        layers, _, heads = self.peaks.shape
        if layers != config.layers:
            reason = f"it has {layers} layers, and {folder.path} has {config.layers}"
        elif heads not in (1, config.kv_heads):
            reason = f"it has {heads} KV heads, and {folder.path} has {config.kv_heads}"
        elif self.fingerprint != fingerprint(Checkpoint(folder)):
            reason = f"the weights in {folder.path} differ"
        else:
            return HEADROOM * self.peaks
        name = printable(repr(self.model))
        raise ValueError(f"kv_scales was made for another model, {name}: {reason}; run `gemel calibrate` again")


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of a few runs of values from every tensor. It takes no time to speak of, and any training changes it."""
    digest = hashlib.sha256()
    for name in sorted(name for name in checkpoint if name.startswith(_FEEDS_THE_CACHE)):
        values = checkpoint.take(name)
        digest.update(f"{name} {values.size}\n".encode())
        for run in range(_RUNS):
            start = run * values.size // _RUNS
            digest.update(values[start : start + _RUN_LENGTH].astype("<f8").tobytes())
    return digest.hexdigest()


def stored_ranges(folder: Folder, config: ModelConfig) -> PerHead | None:
    """The magnitudes that a checkpoint's own scales cover, or None if it has none. An absent scale is 1."""
    checkpoint = Checkpoint(folder)
    found = [match for match in map(_STORED_SCALE.fullmatch, checkpoint) if match and int(match[1]) < config.layers]
    if not found:
        return None
    _expect_fp8_scheme(folder)
    scales = np.ones((config.layers, 2, config.kv_heads))
    # A scale for one side outranks a scale for both.
    for match in sorted(found, key=lambda match: match[2] != "kv"):
        values = checkpoint.take(match[0]).astype(np.float64)
        with blame(checkpoint.place, match[0]):
            if len(values) not in (1, config.kv_heads):
                raise ValueError(f"it must hold 1 scale or {config.kv_heads}, one for each head, got {len(values)}")
            for value in values.tolist():
                expect_float("a scale", value, SMALLEST, LARGEST)
        scales[int(match[1]), ["kv".index(side) for side in match[2]]] = values
    logger.info("Using the checkpoint's KV scales")
    return scales * E4M3_MAX


def _expect_fp8_scheme(folder: Folder) -> None:
    """Scales that were made for another type would clip, or waste most of the codes."""
    for name in ("config.json", "hf_quant_config.json"):
        entries = Entries(folder.read_json(name, optional=True))
        with blame(folder.path, name):
            settings = entries.section("quantization_config") or entries.section("compression_config") or entries
            settings = Entries(settings.section("quantization") | settings)
            for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
                if (scheme := settings.get(key)) and not _is_fp8(scheme):
                    raise ValueError(f"{key} is {scheme!r}, but only symmetric fp8's scales are read; {_OTHER_SOURCES}")


def _is_fp8(scheme: Any) -> bool:
    if not isinstance(scheme, dict):
        return str(scheme).upper() == "FP8"
    return (scheme.get("type"), scheme.get("num_bits", 8), scheme.get("symmetric", True)) == ("float", 8, True)


def _read_peaks(layers: Any) -> PerHead:
    if not (isinstance(layers, list) and layers and all(isinstance(layer, dict) for layer in layers)):
        raise ValueError("layers must be a list with an object for each layer")
    peaks: list[list[float]] = []
    for index, layer in enumerate(layers):
        for side in SIDES:
            name, values = f"{side} of layer {index}", layer.get(side)
            if not (isinstance(values, list) and values):
                raise ValueError(f"{name} must be a list of numbers, got {values!r}")
            if peaks and len(values) != len(peaks[0]):
                raise ValueError(f"{name} has {len(values)} numbers, but {SIDES[0]} of layer 0 has {len(peaks[0])}")
            peaks.append([expect_float(f"each {name}", value, SMALLEST, LARGEST) for value in values])
    return np.reshape(peaks, (len(layers), len(SIDES), -1))
