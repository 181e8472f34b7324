"""How long a cold `warmup` of latent attention takes, in a process that has compiled nothing."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.interop import LatentConfig, disk_cache
from gemel.interop.latent_config import calls_of

from .decode_step import forbid_compiling, in_new_process

GROUP = "warm-up"
NAME = f"{GROUP}, an eighth of DeepSeek-V3"
CONFIG = LatentConfig(
    heads=16,
    scale=0.135234,
    pages=4096,
    page_size=64,
    max_pages=256,
    prefill_batches=[(2048, 4)],
    decode_batches=[(64, 64)],
    context_rows=16384,
)


def race_warmups(chosen: Callable[[str], object]) -> Iterator[dict[str, Any]]:
    """The one row, if it is chosen."""
    if chosen(f"mla: {NAME}"):
        us = {backend: round(in_new_process(measure, backend) * 1e6) for backend in ("pallas", "triton")}
        yield {"name": NAME, "family": "mla", "group": GROUP, "bytes": 0, "flops": 0, "us": us}


def measure(backend: str) -> float:
    """Seconds, once the device has started. Raises if a second warm-up or a first call compiles anything."""
    kernels: Any = pallas_kernels if backend == "pallas" else torch_kernels

    def zeros(shape: tuple[int, ...], dtype: str) -> Any:
        if backend == "pallas":
            return jnp.zeros(shape, dtype)
        return torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda")

    calls = [
        (op, {n: zeros(a.shape, a.dtype) for n, a in arrays} | dict(rest)) for op, arrays, rest in calls_of(CONFIG)
    ]
    os.environ[disk_cache.FOLDER_VARIABLE] = ""
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        kernels.warmup(CONFIG)
        warm = time.perf_counter()
        with forbid_compiling():
            kernels.warmup(CONFIG)
            for op, arguments in calls:
                getattr(kernels, op)(**arguments)
    return warm - start
