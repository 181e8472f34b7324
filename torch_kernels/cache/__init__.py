"""The paged KV cache: writes into it in every format, and copies of it."""

from .copies import convert_cache, copy_pages
from .slots import token_major
from .writes import write_cache, write_transposed_cache

__all__ = ["convert_cache", "copy_pages", "token_major", "write_cache", "write_transposed_cache"]
