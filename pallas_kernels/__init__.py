"""Gemel's ops for JAX, in Pallas. `gemel.interop.contracts` documents each in full.

The ops are pure. An argument that an op "overwrites" is aliased to its result, so under a `jax.jit` that donates it,
the update is in place. The target follows the device: Mosaic GPU, Pallas-Triton, TPU, or the interpreter on a CPU.
"""

from typing import TYPE_CHECKING

from ..interop.contracts import COLLECTIVES, CONTRACTS, values
from ..interop.preallocation import share_if_mixed
from .activation import *
from .attention import *
from .cache.copies import *
from .cache.writes import *
from .collectives import *
from .dual_norm import *
from .hadamard import *
from .indexed_rope import *
from .indexer.keys import *
from .indexer.logits import *
from .indexer.selection import *
from .indexer.slots import *
from .latent_cache.gather import *
from .latent_cache.writes import *
from .matmul import *
from .matmul.quantized import *
from .merging import *
from .mla import *
from .mla_prefill import *
from .moe import *
from .norm import *
from .quantization import *
from .recurrent.convolution import *
from .recurrent.delta_chunks import *
from .recurrent.delta_steps import *
from .recurrent.gated_norm import *
from .recurrent.gating import *
from .recurrent.mamba import *
from .repacking import *
from .residency.resolver import *
from .residency.rows import *
from .residuals import *
from .rope import *
from .routing import *
from .rows import *
from .sampling import *
from .sharded_norm import *
from .sorting.groups import *
from .sorting.routes import *
from .targets import current_target as current_target
from .tokens import *
from .warming import warmup as warmup

if not TYPE_CHECKING:  # Type checkers follow the imports.
    __all__ = [*CONTRACTS, *COLLECTIVES, "current_target", "warmup"]

share_if_mixed()
if values.checks_are_on():
    from .debugging import checked

    globals().update({name: checked(globals()[name]) for name in values.RULES})
