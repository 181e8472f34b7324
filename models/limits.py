"""How much an engine holds at once, and the few padded sizes in which its steps run."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..interop.contracts.attention import PAGE_MULTIPLE
from ..interop.contracts.indexer import MAX_K
from .checks import expect_int
from .config import ModelConfig

DEFAULT_MAX_MODEL_LEN = 8192
SMALLEST_PREFILL = 64
# Attention sizes its tiles by tokens per sequence, so a lone prompt must not be padded to a full batch.
FEW_SEQUENCES = 4
# A scoring holds several float32 copies of its rows' logits, so more rows than the last take turns.
SCORED_ROWS = (8, 128)
MAX_LOGPROBS = 20


class Bucket(NamedTuple):
    """The padded shape of a step. Each is compiled once."""

    tokens: int
    sequences: int
    table_width: int


@dataclass(frozen=True)
class Scoring:
    """The padded shape of a second look at some of a step's rows. It finds the `top` likeliest tokens of each."""

    rows: int
    table_width: int
    top: int


type Program = Bucket | Scoring


@dataclass(frozen=True)
class Limits:
    """The arguments of `LLM` that bound a step and the cache, with their defaults filled in."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    pages: int
    # The tokens and sequences of each bucket, for a known workload that needs fewer than the usual ones.
    shapes: tuple[tuple[int, int], ...] = ()
    max_logprobs: int = MAX_LOGPROBS

    def pages_for(self, tokens: int) -> int:
        """How many pages a sequence of that length fills."""
        return math.ceil(tokens / self.block_size)

    @cached_property
    def buckets(self) -> list[Bucket]:
        """Every shape that a step can take: those for decoding alone, then those with prompt tokens."""
        most, budget = self.max_num_seqs, self.max_num_batched_tokens
        shapes = [(size, size) for size in _doublings(1, most)]
        shapes += [
            (tokens, sequences)
            for tokens in _doublings(SMALLEST_PREFILL, budget)
            for sequences in (min(FEW_SEQUENCES, most), most)
            if sequences < tokens
        ]
        return [Bucket(*shape, self.pages_for(self.max_model_len)) for shape in dict.fromkeys(self.shapes or shapes)]

    @cached_property
    def scorings(self) -> list[Scoring]:
        """Every shape that a scoring can take, from the smallest."""
        sizes = {min(rows, self.max_num_batched_tokens) for rows in SCORED_ROWS}
        return [Scoring(rows, self.pages_for(self.max_model_len), self.max_logprobs) for rows in sorted(sizes)]

    def bucket_for(self, tokens: int, sequences: int) -> Bucket:
        """The smallest bucket that holds a step, preferring one of its own kind: decoding alone, or not."""
        return min(
            (bucket for bucket in self.buckets if bucket.tokens >= tokens and bucket.sequences >= sequences),
            key=lambda bucket: ((bucket.tokens == bucket.sequences) != (tokens == sequences), bucket),
        )


def choose_limits(
    config: ModelConfig,
    draft: ModelConfig | None = None,
    *,
    max_model_len: int | None,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    block_size: int,
    pages: int | None,
    affordable_tokens: int,
    max_logprobs: int = MAX_LOGPROBS,
) -> Limits:
    """Check the caller's limits against the model and each other. A default cache holds `affordable_tokens`."""
    max_num_seqs = expect_int("max_num_seqs", max_num_seqs, 1)
    budget = expect_int("max_num_batched_tokens", max_num_batched_tokens, 1)
    block_size = expect_int("block_size", block_size, 1)
    max_logprobs = expect_int("max_logprobs", max_logprobs, 1, MAX_K)
    if block_size % PAGE_MULTIPLE:
        raise ValueError(f"block_size must be a multiple of {PAGE_MULTIPLE}, got {block_size}")

    ceilings = {draft.rope.context: "the draft model's context"} if draft else {}
    ceilings[config.rope.context] = "the model's context"
    if pages is not None and config.paged_layers:
        pages = expect_int("num_gpu_blocks_override", pages, 1)
        ceilings[pages * block_size] = "what the pages of num_gpu_blocks_override hold"
    ceiling = min(ceilings)
    if max_model_len is None:
        max_model_len = min(ceiling, config.rope.usual_context, DEFAULT_MAX_MODEL_LEN)
    max_model_len = expect_int("max_model_len", max_model_len, 2)
    if max_model_len > ceiling:
        raise ValueError(f"max_model_len must be at most {ceiling} ({ceilings[ceiling]}), got {max_model_len}")

    if not config.paged_layers:  # Its pages hold nothing, so one for each sequence keeps the block table small.
        block_size, pages = max_model_len, max_num_seqs
    if pages is None:
        per_sequence = math.ceil(max_model_len / block_size)
        pages = max(per_sequence, min(per_sequence * max_num_seqs, affordable_tokens // block_size))
    budget = min(budget, max_num_seqs * max_model_len)
    return Limits(max_model_len, min(max_num_seqs, budget), budget, block_size, pages, max_logprobs=max_logprobs)


def _doublings(first: int, last: int) -> list[int]:
    return [first << power for power in range(last.bit_length()) if first << power < last] + [last]
