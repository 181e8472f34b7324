"""How vLLM's arguments describe a latent cache and its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_choice
from ..records import RECORDS
from .cache import BYTES, FP8_DTYPES, PLAIN_DTYPES

RECORD_DTYPES = {"fp8_ds_mla": "fp8_g128", "nvfp4_ds_mla": "fp4_g16"}


def as_bytes(name: str, tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """View a tensor that vLLM holds as any bytes."""
    expect(name, tensor, None, BYTES)
    return tensor.view(dtype)


def as_e4m3(name: str, tensor: Tensor) -> Tensor:
    """View such a tensor as codes."""
    return as_bytes(name, tensor, torch.float8_e4m3fn)


def typed_cache(name: str, cache: Tensor, kv_cache_dtype: str, scale: Tensor | None) -> dict[str, Any]:
    """The arguments for a cache of floats or of plain fp8."""
    expect_choice("kv_cache_dtype", kv_cache_dtype, (*PLAIN_DTYPES, *FP8_DTYPES))
    if kv_cache_dtype in PLAIN_DTYPES:
        expect(name, cache, None, FLOATS)
        return {"cache": cache}
    return {"cache": as_bytes(name, cache, FP8_DTYPES[kv_cache_dtype]), "scale": scale}


def record_cache(name: str, cache: Tensor, record: str, latent: Tensor) -> dict[str, Any]:
    """The arguments for a cache of records. vLLM's 656 bytes keep the rope key in the dtype that it came in."""
    if record == "fp8_g128" and cache.shape[-1] == RECORDS["fp8_g128_no_rope"].size:
        record = "fp8_g128_no_rope"
    elif record == "fp8_g128" and latent.dtype == torch.float16:
        record = "fp8_g128_float16"
    return {"cache": as_bytes(name, cache), "record": record}


def expect_pages(name: str, cache: Tensor, page_size: int) -> None:
    """Check a cache against the page size that is passed beside it."""
    expect(name, cache, ("pages", page_size, "width"), (dtype_name(cache),))


def expect_row(cache: dict[str, Any], latent: Tensor, k_pe: Tensor) -> None:
    """Check that two arrays fill a row exactly: the ops would take the last columns of a wider `k_pe`."""
    width = RECORDS[cache["record"]].width if "record" in cache else cache["cache"].shape[-1]
    size = expect("the latent", latent, None, FLOATS)[-1]
    expect("k_pe", k_pe, (*latent.shape[:-1], width - size), FLOATS)


def with_slots(slot_mapping: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Tensors without the padding that has no slot."""
    (slots,) = expect("slot_mapping", slot_mapping, ("tokens",), INDICES)
    for name, tensor in tensors.items():
        if len(tensor) < slots:
            raise ValueError(f"slot_mapping must have at most the {len(tensor)} tokens of {name}, got {slots}")
    return [tensor[:slots] for tensor in tensors.values()]


def tensor_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """A tensor over memory that it does not own, which kernels on the device of `like` can reach."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, span * dtype.itemsize)
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)
