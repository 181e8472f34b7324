"""DeepSeek-V3.2: V3, in which each token attends only to the keys that a small scorer picks."""

import dataclasses

from ...interop.contracts.index_keys import MAX_HEADS, MAX_SIZE, SIZE_MULTIPLE
from ...interop.contracts.indexer import MAX_K
from ..config import Index, ModelConfig
from ..files.entries import Entries
from . import deepseek_v3

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}


def configure(entries: Entries) -> ModelConfig:
    entries.size("q_lora_rank")  # The scorer reads that latent.
    config = deepseek_v3.configure(Entries(entries, rope_interleave=True))
    index = Index(entries.size("index_n_heads"), entries.size("index_head_dim"), entries.size("index_topk"))
    if index.head_size % SIZE_MULTIPLE or not config.rope.size <= index.head_size <= MAX_SIZE:
        wanted = f"a multiple of {SIZE_MULTIPLE} from qk_rope_head_dim to {MAX_SIZE}"
        raise ValueError(f"index_head_dim must be {wanted}, got {index.head_size}")
    for key, value, most in (("index_n_heads", index.heads, MAX_HEADS), ("index_topk", index.top_k, MAX_K)):
        if value > most:
            raise ValueError(f"{key} must be at most {most}, got {value}")
    return dataclasses.replace(config, index=index)


describe_layer = deepseek_v3.describe_layer
