"""The ops by which sparse attention chooses its keys."""

from .selection import select_top_k

__all__ = ["select_top_k"]
