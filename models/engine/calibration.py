"""Measuring how large keys and values get, by running a model on a cache of floats and looking at its pages."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..files.paths import find_file
from ..files.text_files import MIB, read_text
from ..layers.cache_types import E4M3_MAX, PerHead, expect_pages
from ..layers.caches import AnyCache, States
from ..layers.decoder import Params
from ..limits import Limits
from ..runners.base import Device
from ..sampling import SamplingParams
from ..text.tokenizer import MAX_PROMPT_CHARACTERS, Tokenizer
from .loop import Engine
from .request import Request

logger = logging.getLogger(__name__)

# A head that stays at zero still needs a scale, and a file has a line for a recurrent layer too.
MIN_PEAK = 1e-6
MAX_SAMPLE_BYTES = 1024 * MIB
WARM_UP_TOKENS = 256
# The codes at which the peaks of random tokens are put, for keys and for values, as in vLLM. Real text goes higher.
WARM_UP_CODES = np.array([[200], [100]])
# Far above any tokenizer's average. It spares tokenizing all of a huge file.
_CHARACTERS_PER_TOKEN = 32


def measure_peaks(engine: Engine, device: Device, prompts: Sequence[list[int]], *, per_head: bool) -> PerHead:
    """The largest magnitudes that `prompts` put in an engine's cache, which holds floats and has not been used."""
    config, seen = engine.runner.params.config, []
    expect_pages(config, "calibration")

    def peaks_of(cache: AnyCache) -> Sequence[NDArray[np.float32]]:
        if isinstance(cache, States):
            return [np.zeros(config.own_kv_heads, np.float32)] * 2
        return list(map(device.peaks, cache.sides()))

    for number, prompt in enumerate(prompts, 1):
        logger.info("Measuring keys and values, %d of %d", number, len(prompts))
        request = Request(prompt, SamplingParams(max_tokens=1), max_model_len=engine.limits.max_model_len)
        engine.run(request)
        seen.append(list(map(peaks_of, engine.runner.caches)))
        if len(faults := np.argwhere(~np.isfinite(seen[-1]))):
            layer, side, _ = faults[0]
            raise ValueError(
                f"the {('keys', 'values')[side]} of layer {layer} hold NaN or infinity, so they have no scale; "
                "the weights are damaged, or need a wider dtype"
            )
    peaks = np.max(seen, axis=0).astype(np.float64)
    return np.maximum(peaks if per_head else peaks.max(axis=2, keepdims=True), MIN_PEAK)


def warm_up_prompt(vocabulary: int, max_model_len: int) -> list[int]:
    """Random tokens, the same every time."""
    return np.random.RandomState(0).randint(vocabulary, size=min(WARM_UP_TOKENS, max_model_len) - 1).tolist()


def warm_up_ranges(params: Params, device: Device, limits: Limits) -> PerHead:
    """The magnitudes that a cache should cover, by one step of random tokens on a small cache that is then dropped."""
    prompt = warm_up_prompt(params.config.vocabulary, limits.max_model_len)
    length = len(prompt) + 1
    small = Limits(length, 1, length, limits.block_size, limits.pages_for(length), shapes=((length, 1),))
    engine = Engine(device.runner(params, small), small)
    return measure_peaks(engine, device, [prompt], per_head=False) * E4M3_MAX / WARM_UP_CODES


def read_sample(path: Path) -> str:
    """The text to calibrate on."""
    text = read_text(find_file("TEXT_FILE", path), MAX_SAMPLE_BYTES).strip()
    if not text:
        raise ValueError(f"{path} holds no text")
    return text


def split_sample(text: str, tokenizer: Tokenizer, *, max_tokens: int, max_model_len: int) -> list[list[int]]:
    """The first `max_tokens` of a text as prompts, each opened as the tokenizer opens any prompt."""
    opening = tokenizer.encode("", add_special_tokens=True)
    head = text[: min(max_tokens * _CHARACTERS_PER_TOKEN, MAX_PROMPT_CHARACTERS)]
    tokens = tokenizer.encode(head, add_special_tokens=False)[:max_tokens]
    if not tokens:
        raise ValueError("the model's tokenizer finds no tokens in the text")
    if (room := max_model_len - 1 - len(opening)) < 1:
        raise ValueError(f"max_model_len must be at least {len(opening) + 2} to calibrate, got {max_model_len}")
    return [opening + tokens[start : start + room] for start in range(0, len(tokens), room)]
