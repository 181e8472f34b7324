"""The slow, obvious NumPy backend that judges the other two.

It computes in float64 and rounds once. It never writes to an argument: where a contract says that a buffer is
overwritten, the reference returns a new array with what the buffer would then hold.
"""

from typing import TYPE_CHECKING

from ..contracts import COLLECTIVES, CONTRACTS
from .activation import *
from .attention import *
from .cache import *
from .collectives import *
from .convolution import *
from .copies import *
from .delta_chunks import *
from .delta_rule import *
from .dual_norm import *
from .gated_norm import *
from .hadamard import *
from .index_keys import *
from .indexed_rope import *
from .indexer import *
from .latent_cache import *
from .latent_gather import *
from .mamba import *
from .matmul import *
from .merging import *
from .mla import *
from .mla_prefill import *
from .moe import *
from .norm import *
from .quantization import *
from .quantized_products import *
from .repacking import *
from .residency import *
from .residuals import *
from .rope import *
from .routing import *
from .rows import *
from .sampling import *
from .sorting import *
from .tokens import *

if not TYPE_CHECKING:  # Type checkers follow the imports.
    __all__ = [*CONTRACTS, *COLLECTIVES]
