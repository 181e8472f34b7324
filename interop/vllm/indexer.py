"""vLLM's names for the ops by which sparse attention chooses its keys."""

from torch import Tensor

from ..contracts.checks import expect
from .family import Family

REPLACES = {
    "select_top_k": ("top_k_per_row_prefill", "top_k_per_row_decode", "persistent_topk", "cooperative_topk"),
    "positions_to_slots": ("triton_convert_req_index_to_global_index",),
}


class IndexerOps(Family):
    def top_k_per_row_prefill(
        self,
        logits: Tensor,
        rowStarts: Tensor,
        rowEnds: Tensor,
        indices: Tensor,
        numRows: int,
        stride0: int,
        stride1: int,
        topK: int,
    ) -> None:
        """Overwrite the first `numRows` of `indices` with the best positions in each row's window."""
        _expect_layout(logits, numRows, stride0, stride1)
        rows = slice(numRows)
        self.backend.select_top_k(logits[rows], rowEnds[rows], k=topK, starts=rowStarts[rows], out=indices[rows])

    def top_k_per_row_decode(
        self,
        logits: Tensor,
        next_n: int,
        seq_lens: Tensor,
        indices: Tensor,
        numRows: int,
        stride0: int,
        stride1: int,
        topK: int,
    ) -> None:
        """Likewise from column 0. `seq_lens` is `[sequences]`, with the new tokens, or `[sequences, next_n]`."""
        _expect_layout(logits, numRows, stride0, stride1)
        if next_n < 1:
            raise ValueError(f"next_n must be positive, got {next_n}")
        queries = next_n if seq_lens.ndim == 1 else 1
        ends = seq_lens.flatten()[: numRows // queries]
        self.backend.select_top_k(logits[:numRows], ends, k=topK, queries=queries, out=indices[:numRows])

    def persistent_topk(
        self, logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor, k: int, max_seq_len: int
    ) -> None:
        """Overwrite `output` with the best positions below each row's length. The last arguments but `k` are unused."""
        self.backend.select_top_k(logits, lengths.flatten(), k=k, out=output)

    cooperative_topk = persistent_topk

    def triton_convert_req_index_to_global_index(
        self,
        req_id: Tensor,
        block_table: Tensor,
        token_indices: Tensor,
        BLOCK_SIZE: int = 64,
        NUM_TOPK_TOKENS: int = 2048,
        BLOCK_N: int = 128,
        HAS_PREFILL_WORKSPACE: bool = False,
        prefill_workspace_request_ids: Tensor | None = None,
        prefill_workspace_starts: Tensor | None = None,
        return_valid_counts: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The slots of `token_indices`, or their rows in the prefill workspace, and perhaps how many are valid."""
        expect("token_indices", token_indices, ("tokens", NUM_TOPK_TOKENS), ("int32",))
        if HAS_PREFILL_WORKSPACE and prefill_workspace_request_ids is None:
            raise ValueError("HAS_PREFILL_WORKSPACE needs prefill_workspace_request_ids")
        return self.backend.positions_to_slots(
            token_indices,
            block_table,
            req_id,
            page_size=BLOCK_SIZE,
            gathered=prefill_workspace_request_ids if HAS_PREFILL_WORKSPACE else None,
            gathered_starts=prefill_workspace_starts if HAS_PREFILL_WORKSPACE else None,
            return_counts=return_valid_counts,
        )


def _expect_layout(logits: Tensor, rows: int, *strides: int) -> None:
    if logits.ndim != 2 or not 0 <= rows <= len(logits):
        raise ValueError(f"logits must be a matrix of at least numRows, {rows}, rows, got shape {list(logits.shape)}")
    # The stride of an axis of one element means nothing.
    if any(size > 1 and a != b for size, a, b in zip((rows, logits.shape[1]), strides, logits.stride(), strict=True)):
        raise ValueError(f"stride0 and stride1 must be those of logits, {list(logits.stride())}, got {list(strides)}")
