"""The latent cache's writes and its gather, and the work on heads that goes with them."""

from .gather import gather_latent_cache
from .writes import join_heads, latent_rope_and_cache, write_latent_cache

__all__ = ["gather_latent_cache", "join_heads", "latent_rope_and_cache", "write_latent_cache"]
