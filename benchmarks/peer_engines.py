"""The peers of a whole workload: Gemel's engine on vLLM's kernels, and transformers' continuous batching."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gemel import torch_kernels
from gemel.models.runners.torch_device import TorchDevice

from .families import norm, rope

# What vLLM allows a decode step that it captures.
_GRAPH_SPLITS = 32
_CAUSAL = (True, -1, -1)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Tensor:
    """Causal FlashAttention-3, whose operator takes no keywords."""
    names = "new_k new_v q_v out query_starts key_starts new_starts q_lengths kv_lengths longest_q longest_k table"
    leading = [named.get(name) for name in names.split()]
    trailing = named.get("schedule"), named.get("splits", 0), None, 0, None, 1, 0, None
    return torch.ops._vllm_fa3_C.fwd(
        q, k, v, *leading, *[None] * 8, q.shape[-1] ** -0.5, *_CAUSAL, 0.0, True, *trailing
    )[0]


class VllmKernels:
    """The ops of a dense Qwen3 step. Products are cuBLAS's. The draw stays Gemel's, which is one launch."""

    sample = staticmethod(torch_kernels.sample)
    select_top_k = staticmethod(torch_kernels.select_top_k)
    skinny_matmul = staticmethod(torch.nn.functional.linear)

    def __init__(self) -> None:
        # As in vLLM, these are made once for all layers of a step. Each step's inputs are new views, and so new keys.
        self._long = functools.lru_cache(2)(Tensor.long)
        self._schedule = functools.lru_cache(1)(torch.ops._vllm_fa3_C.get_scheduler_metadata)
        self._table = functools.cache(Tensor.bfloat16)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.vllm_rms_norm(x, weight)()

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return norm.vllm_add_rms_norm(x, residual, weight)()

    def gated_activation(self, x: Tensor, **_: Any) -> Tensor:
        out = x.new_empty(len(x), x.shape[1] // 2)
        torch.ops._C.silu_and_mul(out, x)
        return out

    def rope_and_cache(
        self, qkv: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor, table: Tensor, **options: Any
    ) -> tuple[Tensor, ...]:
        heads = keys.shape[2]
        q, k, v = qkv.split([qkv.shape[1] - 2 * heads, heads, heads], dim=1)
        norms, table = (options["q_weight"], options["k_weight"]), self._table(table)
        rope.vllm_qk_norm_rope(qkv, *norms, self._long(positions), table, q.shape[1], heads)()
        unit = _unit(qkv.device)
        torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, keys, values, self._long(slots), "auto", unit, unit)
        return q, keys, values

    def paged_attention(
        self, q: Tensor, keys: Tensor, values: Tensor, table: Tensor, starts: Tensor, lengths: Tensor, **_: Any
    ) -> Tensor:
        (tokens, q_heads, size), (_, page_size, kv_heads, _) = q.shape, keys.shape
        longest_k = table.shape[1] * page_size
        longest_q, splits = (1, _GRAPH_SPLITS) if tokens == len(lengths) else (min(tokens, longest_k), 0)
        schedule = self._schedule(
            len(lengths), longest_q, longest_k, q_heads, kv_heads, size, size, q.dtype, lengths, starts,
            None, None, None, None, page_size, 0, *_CAUSAL, False, splits, None, 0,
        )  # fmt: skip
        ragged = {"query_starts": starts, "kv_lengths": lengths, "longest_q": longest_q, "longest_k": longest_k}
        return flash_attention(q, keys, values, table=table, schedule=schedule, splits=splits, **ragged)


def on_vllm_kernels() -> contextlib.AbstractContextManager[Any]:
    """An `LLM` of the torch backend that is made within this runs on them."""
    return mock.patch("gemel.models.llm.open_device", return_value=_device_with(VllmKernels()))


@contextlib.contextmanager
def transformers_on_flash_attention(model: Any) -> Iterator[None]:
    """Give transformers the wheel's FlashAttention-3, as if it were installed. Its engine is far slower without."""
    from transformers import modeling_flash_attention_utils as flash

    def ragged(q: Tensor, k: Tensor, v: Tensor, *sizes: Any, **_: Any) -> Tensor:
        names = ("query_starts", "key_starts", "longest_q", "longest_k")
        return flash_attention(q, k, v, **dict(zip(names, sizes, strict=True)))

    def decode(q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, **new: Any) -> Tensor:
        """Padding has no pages, and a length of -1."""
        lengths, page_size, unit = new["cache_seqlens"], k_cache.shape[1], _unit(q.device)
        pages = page_table.gather(1, (lengths.long().clamp(min=0) // page_size)[:, None])[:, 0]
        slots = (pages * page_size + lengths % page_size).long()
        k, v = new["k"][:, 0], new["v"][:, 0]
        torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", unit, unit)
        return flash_attention(q, k_cache, v_cache, kv_lengths=lengths + 1, table=page_table.clamp(min=0))

    usual = model.config._attn_implementation
    _unit(model.device)
    with mock.patch.object(flash, "lazy_import_flash_attention", lambda *_, **__: ((None, ragged, decode, 0, 0), None)):
        try:
            model.config._attn_implementation = "paged|flash_attention_3"
            yield
        finally:
            model.config._attn_implementation = usual


def _device_with(kernels: Any) -> TorchDevice:
    device = TorchDevice()
    device.kernels = kernels
    return device


@functools.cache
def _unit(device: torch.device) -> Tensor:
    return torch.ones(1, device=device)
