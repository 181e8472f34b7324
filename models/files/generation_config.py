"""What `generation_config.json` says about how a model answers."""

from dataclasses import dataclass

from ..checks import expect_int
from ..messages import blame
from ..sampling import SamplingParams
from .entries import Entries
from .folder import Folder


@dataclass(frozen=True)
class GenerationConfig:
    """The tokens that end a model's answers, and the sampling that its publisher suggests."""

    eos_token_ids: frozenset[int]
    sampling: SamplingParams


def read_generation_config(folder: Folder) -> GenerationConfig:
    """Read the optional `generation_config.json`. A model that suggests no sampling is decoded greedily."""
    eos_token_ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        entries = Entries(folder.read_json(name, optional=True))
        listed = entries.get("eos_token_id")
        with blame(folder.path, name):
            tokens = listed if isinstance(listed, list) else [listed]
            eos_token_ids.update(expect_int("eos_token_id", token) for token in tokens if token is not None)

    keys = ("temperature", "top_k", "top_p", "min_p")
    suggested = {key: entries[key] for key in keys if entries.get(key) is not None}
    with blame(folder.path, "generation_config.json"):
        if not entries.flag("do_sample", default=bool(suggested)):
            suggested["temperature"] = 0.0
        if entries.get("repetition_penalty") is not None:  # It applies to greedy decoding too.
            suggested["repetition_penalty"] = entries["repetition_penalty"]
        return GenerationConfig(frozenset(eos_token_ids), SamplingParams(**suggested))
