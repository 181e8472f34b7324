"""vLLM's latent attention: FlashMLA's entry points, and the decode that it has for Blackwell."""

import math

import torch
from torch import Tensor

from .family import Family, refuse

REPLACES = {
    "latent_attention": (
        "flash_mla_with_kvcache",
        "get_mla_metadata",
        "sm100_cutlass_mla_decode",
        "sm100_cutlass_mla_get_workspace_size",
    ),
    "sparse_latent_attention": ("flash_mla_with_kvcache", "flash_mla_sparse_fwd"),
}

# FlashMLA tells a record by the queries' width and a token's bytes.
_RECORDS = {(576, 656): "fp8_g128", (576, 352): "fp4_g16", (512, 584): "fp8_g64", (512, 528): "fp8_g32"}
_QUERY_STARTS: dict[tuple[int, int, torch.device], Tensor] = {}


class MlaOps(Family):
    def get_mla_metadata(self, *_: object, **__: object) -> tuple[None, None]:
        """The two scheduling arguments of `flash_mla_with_kvcache`, which needs none."""
        return None, None

    def flash_mla_with_kvcache(
        self,
        q: Tensor,
        k_cache: Tensor,
        block_table: Tensor | None,
        cache_seqlens: Tensor | None,
        head_dim_v: int,
        tile_scheduler_metadata: object,
        num_splits: object = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        is_fp8_kvcache: bool = False,
        indices: Tensor | None = None,
        attn_sink: Tensor | None = None,
        extra_k_cache: Tensor | None = None,
        extra_indices_in_kvcache: Tensor | None = None,
        topk_length: Tensor | None = None,
        extra_topk_length: Tensor | None = None,
        out: Tensor | None = None,
        enable_batch_invariant: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Attend from `q`, `[requests, queries, heads, width]`, to `k_cache`, `[pages, page_size, 1, width or bytes]`.

        Returns the result, and a view of the log-sum-exp as float32 `[requests, heads, queries]`. Only `out` is
        overwritten. With `indices` it is sparse, and a row that sees no key has a log-sum-exp of +inf; without, of
        -inf. The scheduling arguments have no effect. Tokens whose strides differ from their requests' are copied.
        """
        refuse("flash_mla_with_kvcache", {"enable_batch_invariant": enable_batch_invariant})
        if q.ndim != 4:
            raise ValueError(f"q must have shape [requests, queries, heads, width], got {list(q.shape)}")
        requests, queries, heads, width = q.shape
        if out is not None and (out.shape != (*q.shape[:3], head_dim_v) or not out.is_contiguous()):
            raise ValueError(f"out must be contiguous with shape {[*q.shape[:3], head_dim_v]}, got {list(out.shape)}")
        cache, record = _pages("k_cache", k_cache, width, is_fp8_kvcache)
        common = {
            "scale": width**-0.5 if softmax_scale is None else softmax_scale,
            "value_size": head_dim_v,
            "record": record,
            "return_lse": True,
            "out": _by_token(out),
        }
        if indices is None:
            sparse_only = (attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
            if any(argument is not None for argument in sparse_only):
                raise ValueError("attn_sink, the extra cache and the top-k lengths need indices")
            batch = (block_table, _query_starts(requests, queries, q.device), cache_seqlens)
            attended, lse = self.backend.latent_attention(_by_token(q), cache, *batch, causal=causal, **common)
        else:
            if causal:
                raise ValueError("causal must be False beside indices, which say what each query sees")
            if extra_k_cache is not None:
                extra_k_cache, _ = _pages("extra_k_cache", extra_k_cache, width, is_fp8_kvcache)
            attended, lse = self.backend.sparse_latent_attention(
                _by_token(q),
                cache,
                _by_token(indices),
                counts=_for_each_query(topk_length, queries),
                extra_cache=extra_k_cache,
                extra_slots=_by_token(extra_indices_in_kvcache),
                extra_counts=_for_each_query(extra_topk_length, queries),
                sinks=attn_sink,
                empty_lse=math.inf,
                **common,
            )
        attended = attended.view(requests, queries, heads, head_dim_v) if out is None else out
        return attended, lse.view(heads, requests, queries).transpose(0, 1)

    def flash_mla_sparse_fwd(
        self,
        q: Tensor,
        kv: Tensor,
        indices: Tensor,
        sm_scale: float,
        d_v: int = 512,
        attn_sink: Tensor | None = None,
        topk_length: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Attend from `q`, `[tokens, heads, width]`, to the rows of `kv`, `[rows, 1, width]`, that `indices` names.

        Returns the result, and views of the largest scores and the log-sum-exp as float32 `[tokens, heads]`. Only
        `out` is overwritten.
        """
        for name, tensor in (("kv", kv), ("indices", indices)):
            if tensor.ndim != 3 or tensor.shape[1] != 1:
                raise ValueError(f"{name} must have three axes, the second of size 1, got shape {list(tensor.shape)}")
        attended, lse, max_scores = self.backend.sparse_latent_attention(
            q,
            kv,
            indices[:, 0],
            scale=sm_scale,
            value_size=d_v,
            counts=topk_length,
            sinks=attn_sink,
            return_lse=True,
            empty_lse=math.inf,
            return_max_scores=True,
            out=out,
        )
        return attended, max_scores.T, lse.T

    def sm100_cutlass_mla_decode(
        self,
        out: Tensor,
        lse: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        seq_lens: Tensor,
        page_table: Tensor,
        workspace: Tensor,
        scale: float,
        num_kv_splits: int,
    ) -> None:
        """Overwrite `out`, and `lse` unless it is empty, for one query of each request, on any GPU.

        They may have more heads than the queries, as vLLM pads them to 128. Those are not written. `workspace` and
        `num_kv_splits` have no effect.
        """
        requests, heads, value_size = q_nope.shape
        self.backend.latent_attention(
            q_nope,
            kv_c_and_k_pe_cache,
            page_table,
            _query_starts(requests, 1, q_nope.device),
            seq_lens,
            scale=scale,
            value_size=value_size,
            q_rope=q_pe,
            out=out[:, :heads],
            out_lse=lse[:, :heads].T if lse.numel() else None,
        )

    def sm100_cutlass_mla_get_workspace_size(
        self, max_seq_len: int, num_batches: int, sm_count: int, num_kv_splits: int
    ) -> int:
        """The bytes of workspace that `sm100_cutlass_mla_decode` needs: none."""
        return 0


def _pages(name: str, cache: Tensor, width: int, has_records: bool) -> tuple[Tensor, str | None]:
    """A cache without its axis of one head, and the name of its record."""
    if cache.ndim != 4 or cache.shape[2] != 1:
        raise ValueError(f"{name} must have shape [pages, page_size, 1, size], got {list(cache.shape)}")
    if not has_records:
        return cache[:, :, 0], None
    if (width, cache.shape[-1]) not in _RECORDS or cache.itemsize != 1:
        sizes = " or ".join(str(size) for own, size in _RECORDS if own == width) or "no"
        raise ValueError(f"{name} must have records of {sizes} bytes for a width of {width}, got {cache.shape[-1]}")
    return cache[:, :, 0].view(torch.uint8), _RECORDS[width, cache.shape[-1]]


def _by_token(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, 1)


def _for_each_query(counts: Tensor | None, queries: int) -> Tensor | None:
    """A view for one query a request, and a copy for more."""
    return None if counts is None else counts[:, None].expand(-1, queries).flatten()


def _query_starts(requests: int, queries: int, device: torch.device) -> Tensor:
    """Kept from call to call, which saves a launch. What a graph records or a compiler traces cannot be kept."""
    if (key := (requests, queries, device)) in _QUERY_STARTS:
        return _QUERY_STARTS[key]
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return torch.arange(requests + 1, dtype=torch.int32, device=device) * queries
    # A copy from the host is complete when it returns, so any stream may use it.
    starts = torch.tensor([request * queries for request in range(requests + 1)], dtype=torch.int32, device=device)
    return _QUERY_STARTS.setdefault(key, starts)
