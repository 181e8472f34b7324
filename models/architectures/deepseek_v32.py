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
    index = Index(
        heads=entries.size("index_n_heads", most=MAX_HEADS),
        head_size=entries.size("index_head_dim"),
        top_k=entries.size("index_topk", most=MAX_K),
    )
    if index.head_size % SIZE_MULTIPLE or not config.rope.size <= index.head_size <= MAX_SIZE:
        wanted = f"a multiple of {SIZE_MULTIPLE} from qk_rope_head_dim to {MAX_SIZE}"
        raise ValueError(f"index_head_dim must be {wanted}, got {index.head_size}")
    return dataclasses.replace(config, index=index)


describe_layer = deepseek_v3.describe_layer
