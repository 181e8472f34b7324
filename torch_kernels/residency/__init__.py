"""A cache's rows on the host, and a hot cache of some of them on the device."""

from .resolver import resolve_residency
from .rows import fetch_rows, forget_rows

__all__ = ["fetch_rows", "forget_rows", "resolve_residency"]
