"""vLLM's gathers from the latent cache."""

import torch
from torch import Tensor

from ..contracts.checks import FLOATS, INDICES, dtype_name, expect, expect_count
from ..pinned import device_view
from .cache_arguments import as_bytes, typed_cache
from .family import Family

REPLACES = {
    "gather_latent_cache": (
        "gather_and_maybe_dequant_cache",
        "cp_gather_cache",
        "cp_gather_and_upconvert_fp8_kv_cache",
        "cp_gather_and_upconvert_nvfp4_kv_cache",
    ),
}

# A dtype of each size that the gather copies.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class LatentGatherOps(Family):
    def gather_and_maybe_dequant_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        token_to_seq: Tensor,
        num_tokens: int,
        kv_cache_dtype: str,
        scale: Tensor,
        seq_starts: Tensor | None,
    ) -> None:
        """Copy or decode each sequence's rows into the first `num_tokens` of `dst`. `token_to_seq` is redundant."""
        expect_count("num_tokens", num_tokens)
        if num_tokens > expect("dst", dst, ("rows", "width"), FLOATS)[0]:
            raise ValueError(f"num_tokens must be at most the {len(dst)} rows of dst, got {num_tokens}")
        cache = typed_cache("src_cache", src_cache, kv_cache_dtype, scale)
        sequences = expect("cu_seq_lens", cu_seq_lens, ("sequences + 1",), INDICES)[0] - 1
        self._gather(dst[:num_tokens], block_table, cu_seq_lens, sequences, seq_starts, **cache)

    def cp_gather_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        cu_seq_lens: Tensor,
        batch_size: int,
        seq_starts: Tensor | None,
    ) -> None:
        """Copy each sequence's entries of `src_cache`, `[pages, page_size, ...]`, into `dst`, bit for bit."""
        expect("cu_seq_lens", cu_seq_lens, (batch_size + 1,), INDICES)
        expect("dst", dst, ("rows", *src_cache.shape[2:]), (dtype_name(src_cache),))
        if dst.itemsize not in _CARRIERS:
            raise TypeError(f"src_cache must have elements of 1, 2 or 4 bytes, got {dtype_name(src_cache)}")
        carrier, width = _CARRIERS[dst.itemsize], src_cache.shape[2:].numel()
        cache, out = src_cache.view(carrier).view(*src_cache.shape[:2], width), dst.view(carrier).view(len(dst), width)
        self._gather(out, block_table, cu_seq_lens, batch_size, seq_starts, cache=cache)

    def cp_gather_and_upconvert_fp8_kv_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        workspace_starts: Tensor,
        batch_size: int,
        seq_starts: Tensor | None,
        host_cache: Tensor | None = None,
        host_row_ids: Tensor | None = None,
        device_row_ids: Tensor | None = None,
    ) -> None:
        """Decode records of 656 bytes into `dst`, to whose end the last sequence runs.

        With the last three arguments, rows that have no device row come from `host_cache`, which must be pinned.
        """
        expect("dst", dst, None, ("bfloat16",))
        expect("workspace_starts", workspace_starts, (batch_size,), INDICES)
        if host_cache is not None:
            host_cache = device_view(as_bytes("host_cache", host_cache))
        cache = {"cache": as_bytes("src_cache", src_cache), "record": "fp8_g128"}
        host = {"host_cache": host_cache, "host_rows": host_row_ids, "resident_slots": device_row_ids}
        self._gather(dst, block_table, workspace_starts, batch_size, seq_starts, **cache, **host)

    def cp_gather_and_upconvert_nvfp4_kv_cache(
        self,
        src_cache: Tensor,
        dst: Tensor,
        block_table: Tensor,
        workspace_starts: Tensor,
        batch_size: int,
        seq_starts: Tensor | None = None,
    ) -> None:
        """Decode records of 352 bytes into `dst`, to whose end the last sequence runs."""
        expect("dst", dst, None, ("bfloat16",))
        expect("workspace_starts", workspace_starts, (batch_size,), INDICES)
        self._gather(dst, block_table, workspace_starts, batch_size, seq_starts, cache=src_cache, record="fp4_g16")

    def _gather(
        self, out: Tensor, table: Tensor, starts: Tensor, sequences: int, firsts: Tensor | None, **cache: object
    ) -> None:
        """The table and the first positions may have been allocated for more than `sequences`."""
        if len(table) < sequences:
            raise ValueError(f"block_table must have a row for each of {sequences} sequences, got {len(table)}")
        if sequences:
            table, firsts = table[:sequences], None if firsts is None else firsts[:sequences]
            self.backend.gather_latent_cache(block_table=table, starts=starts, first_positions=firsts, out=out, **cache)
