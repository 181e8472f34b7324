"""Compiling ahead of the first call."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from ..interop.contracts.checks import Result
from ..interop.latent_config import Call, LatentConfig, calls_of
from .mla import latent_attention
from .mla_prefill import latent_prefill

_OPS: dict[str, Callable[..., object]] = {"latent_prefill": latent_prefill, "latent_attention": latent_attention}
_WARM: set[tuple[torch.device, Call]] = set()


def warmup(config: LatentConfig) -> None:
    """Compile and load what `config` describes on the current GPU. Nothing is compiled twice in a process.

    It runs empty batches on scratch tensors, with a cache of a few pages. Triton also compiles for how tensors are
    aligned, so it serves contiguous ones. Without a GPU there is nothing to compile.
    """
    calls = calls_of(config)
    if not torch.cuda.is_available():
        return
    device = torch.device("cuda", torch.cuda.current_device())

    def scratch(name: str, array: Result) -> torch.Tensor:
        rows, *others = array.shape
        # Of a count, Triton only notes whether it is 1 or a multiple of 16.
        rows = min(rows, 16 + rows % 16) if name == "cache" else rows
        return torch.zeros(rows, *others, dtype=getattr(torch, array.dtype), device=device)

    def run(call: Call) -> None:
        _OPS[call.op](**{name: scratch(name, array) for name, array in call.arrays}, **dict(call.options))
        _WARM.add((device, call))

    # Triton's compiler lets go of the interpreter.
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [call for call in calls if (device, call) not in _WARM]))
