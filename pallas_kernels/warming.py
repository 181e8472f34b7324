"""Compiling ahead of the first call."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from ..interop.latent_config import Call, LatentConfig, calls_of
from .mla import latent_attention
from .mla_prefill import latent_prefill
from .targets import current_target
from .targets.ahead import lower_only

_OPS: dict[str, Callable[..., object]] = {"latent_prefill": latent_prefill, "latent_attention": latent_attention}
_WARM: set[tuple[str, Call]] = set()


def warmup(config: LatentConfig) -> None:
    """Compile what `config` describes for the default device, with no array. Nothing is compiled twice in a process.

    It serves calls made outside any `jax.jit`, on arrays that are not committed to a device. An op inside a jitted
    function is compiled with that function.
    """
    cold = [call for call in calls_of(config) if (current_target(), call) not in _WARM]
    # Lowering is Python. XLA lets go of the interpreter, so it compiles one program while the next is lowered.
    with ThreadPoolExecutor() as pool:
        compiling = []
        for op, arrays, options in cold:
            with lower_only() as programs:
                _OPS[op](**{name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays}, **dict(options))
            compiling += [pool.submit(program.compile) for program in programs]
    for future in compiling:
        future.result()
    _WARM.update((current_target(), call) for call in cold)
