"""The paged KV cache: writes into it in every format, and copies of it."""

from .copies import convert_cache, copy_pages
from .writes import write_cache, write_transposed_cache

__all__ = ["convert_cache", "copy_pages", "write_cache", "write_transposed_cache"]
