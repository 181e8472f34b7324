"""Which models can give the same bits in any batch."""

from .config import ModelConfig
from .kv_cache import CacheType
from .quantization.scheme import Quantization


def expect_invariant(config: ModelConfig, scheme: Quantization | str | None, cache_type: CacheType | None) -> None:
    """Refuse a model that cannot."""
    raise NotImplementedError
