"""The ops by which sparse attention chooses its keys."""

from .keys import gather_index_keys, write_index_keys
from .logits import index_logits, paged_index_logits
from .selection import select_top_k
from .slots import positions_to_slots

__all__ = [
    "gather_index_keys",
    "index_logits",
    "paged_index_logits",
    "positions_to_slots",
    "select_top_k",
    "write_index_keys",
]
