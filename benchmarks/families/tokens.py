"""Embeddings, n-gram hashes and the repetition penalty."""

import torch
from torch import Tensor

from gemel.interop.contracts.checks import Array

from ..frameworks import Framework
from ..peer import Call
from ..row import TOKENS, Row, normal

LONGEST, HASHES = 4, 4
# The share of the vocabulary that each of a request's two masks holds.
SEEN = 0.005


def plain_embed(f: Framework, ids: Array, weight: Array, start: int) -> Array:
    held = (ids >= start) & (ids < start + len(weight))
    return weight[f.xp.where(held, ids - start, 0)] * held[:, None]


def vllm_embed(ids: Tensor, weight: Tensor, start: int) -> Call:
    out, end = weight.new_empty(len(ids), weight.shape[1]), start + len(weight)

    def call() -> Tensor:
        torch.ops._C.vocab_parallel_embedding(out, ids, weight, start, end, 0, end, end)
        return out

    return call


def plain_hash_ngrams(
    f: Framework, history: Tensor, history_rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor, **rest: Tensor
) -> Tensor:
    """For sequences of one length, whose n-grams are all whole."""
    back = f.arange(LONGEST, out)
    columns = (positions[:, None] + f.arange(len(out) // len(positions), out))[..., None] - back
    terms = history[history_rows[:, None, None], columns].reshape(-1, 1, 1, LONGEST).long() * weights
    sums = (terms * (back <= back[1:, None, None])).sum(3)
    return (rest["offsets"] + sums % rest["moduli"]).int().reshape(out.shape)


def vllm_hash_ngrams(
    history: Tensor,
    history_rows: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    weights: Tensor,
    moduli: Tensor,
    offsets: Tensor,
    out: Tensor,
) -> Call:
    ends, rows = torch.nn.functional.pad(offsets.flatten(), (0, 1)), history_rows.long()

    def call() -> Tensor:
        hash_ngrams = torch.ops._C.ngram_compute_n_gram_ids
        hash_ngrams(LONGEST, HASHES, weights, moduli, ends, query_starts, history, rows, positions, out)
        return out

    return call


def plain_penalize_repeats(f: Framework, logits: Array, penalties: Array, seen: Array, also_seen: Array) -> Array:
    penalty = f.xp.where((seen | also_seen) != 0, penalties[:, None], 1.0)
    return f.xp.where(logits > 0, logits / penalty, logits * penalty)


def vllm_penalize_repeats(logits: Tensor, penalties: Tensor, seen: Tensor, also_seen: Tensor) -> Call:
    def call() -> Tensor:
        torch.ops._C.apply_repetition_penalties_(logits, seen.view(torch.bool), also_seen.view(torch.bool), penalties)
        return logits

    return call


def embedding(tokens: int, rows: int = 16032, width: int = 4096) -> Row:
    """The second of eight shards, which holds an eighth of the ids."""

    def build() -> dict[str, Tensor]:
        ids = torch.randint(8 * rows, (tokens,), dtype=torch.int32)
        ids[0] = rows
        return {"ids": ids, "weight": normal(rows, width)}

    shape, moved = f"an eighth of Llama-3-8B, {tokens} x {width}", 2 * (tokens + tokens // 8) * width
    return Row("tokens", "embed", shape, build, moved, plain_embed, vllm_embed, options={"start": rows}, max_calls=12)


def ngrams(sequences: int, length: int, vocabulary: int = 131072) -> Row:
    tokens, width = sequences * length, (LONGEST - 1) * HASHES

    def build() -> dict[str, Tensor]:
        moduli = 78 * vocabulary + 1 + 2 * torch.arange(width).view(-1, HASHES)
        arrays = {
            "history": torch.randint(vocabulary, (sequences, 1024 + length)),
            "history_rows": torch.randperm(sequences),
            "positions": torch.full((sequences,), 1024),
            "query_starts": length * torch.arange(sequences + 1),
            "weights": torch.randint(78 * vocabulary, (*moduli.shape, LONGEST)),
            "moduli": moduli,
            "offsets": moduli.flatten().cumsum(0).view_as(moduli) - moduli,
            "out": torch.zeros(tokens, width),
        }
        return {name: array.int() for name, array in arrays.items()}

    shape, moved = f"LongCat, {sequences} x {length}", 4 * tokens * (width + 1)
    # JAX has no 64-bit integers by default.
    return Row("tokens", "hash_ngrams", shape, build, moved, plain_hash_ngrams, vllm_hash_ngrams, without=("xla",))


def penalty(rows: int, vocabulary: int = 151936) -> Row:
    def build() -> dict[str, Tensor]:
        seen, also_seen = ((torch.rand(rows, vocabulary) < SEEN).byte() for _ in range(2))
        # Strong enough that leaving the few penalized logits alone would fail the check.
        penalties = 4 + torch.rand(rows)
        return {"logits": torch.randn(rows, vocabulary), "penalties": penalties, "seen": seen, "also_seen": also_seen}

    shape, moved = f"Qwen3-8B, {rows} x {vocabulary}", 2 * rows * vocabulary
    return Row("tokens", "penalize_repeats", shape, build, moved, plain_penalize_repeats, vllm_penalize_repeats)


ROWS = [*map(embedding, TOKENS), ngrams(1, 1), ngrams(64, 1), ngrams(1, 8192), penalty(1), penalty(64)]
