"""vLLM's ops that look at token ids."""

from torch import Tensor, uint8

from ..contracts.checks import expect
from .family import Family

REPLACES = {
    "embed": ("vocab_parallel_embedding",),
    "hash_ngrams": ("ngram_compute_n_gram_ids",),
    "penalize_repeats": ("apply_repetition_penalties_",),
}


class TokenOps(Family):
    def vocab_parallel_embedding(
        self,
        out: Tensor,
        input_ids: Tensor,
        weight: Tensor,
        org_vocab_start_index: int,
        org_vocab_end_index: int,
        num_org_vocab_padding: int,
        added_vocab_start_index: int,
        added_vocab_end_index: int,
    ) -> None:
        """Write into `out` `[tokens, width]` each id's row of this shard, or zeros."""
        self.backend.embed(
            input_ids,
            weight,
            start=org_vocab_start_index,
            end=org_vocab_end_index,
            added_start=added_vocab_start_index,
            added_end=added_vocab_end_index,
            padding=num_org_vocab_padding,
            out=out,
        )

    def ngram_compute_n_gram_ids(
        self,
        ne_n: int,
        ne_k: int,
        ne_weights: Tensor,
        ne_mods: Tensor,
        exclusive_ne_embedder_size_sums: Tensor,
        exclusive_req_len_sums: Tensor,
        ne_token_table: Tensor,
        row_indices: Tensor,
        column_starts: Tensor,
        n_gram_ids: Tensor,
    ) -> None:
        """Write the hashes of each token's n-grams into `n_gram_ids`, `[tokens, (ne_n - 1) * ne_k]`."""
        expect("ne_weights", ne_weights, (ne_n - 1, ne_k, ne_n), ("int32",))
        expect("exclusive_ne_embedder_size_sums", exclusive_ne_embedder_size_sums, ((ne_n - 1) * ne_k + 1,), ("int32",))
        offsets = exclusive_ne_embedder_size_sums[:-1].unflatten(0, (ne_n - 1, ne_k))
        self.backend.hash_ngrams(
            ne_token_table, row_indices, column_starts, exclusive_req_len_sums, ne_weights, ne_mods, offsets, n_gram_ids
        )

    def apply_repetition_penalties_(
        self, logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
    ) -> None:
        """Penalize, in place, the `logits` `[rows, vocabulary]` of the tokens in either mask."""
        shape = tuple(logits.shape)
        expect("prompt_mask", prompt_mask, shape, ("bool",))
        expect("output_mask", output_mask, shape, ("bool",))
        # As bytes, which JAX need not convert.
        self.backend.penalize_repeats(logits, repetition_penalties, prompt_mask.view(uint8), output_mask.view(uint8))
