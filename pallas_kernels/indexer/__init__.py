"""The ops by which sparse attention chooses its keys."""

from .selection import select_top_k
from .slots import positions_to_slots

__all__ = ["positions_to_slots", "select_top_k"]
