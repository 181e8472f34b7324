"""The contracts of the ops that look at token ids: embeddings, n-gram hashes and the repetition penalty."""

from typing import NamedTuple

from .checks import FLOATS, INDICES, Array, Results, dtype_name, expect, expect_count, output, updated
from .rows import COPYABLE
from .sorting import INT32_MAX

MASKS = ("bool", "uint8")
# A token is multiplied in two digits of this many bits, so that float32 can estimate each quotient.
DIGIT_BITS = 16


class Span(NamedTuple):
    """The ids from `start` up to `end`, whose rows begin at `row`."""

    start: int
    end: int
    row: int


def spans(rows: int, start: int, end: int | None, added_start: int, added_end: int, padding: int) -> tuple[Span, ...]:
    """The ids that `embed` finds in a weight of `rows` rows."""
    own = Span(start, start + rows if end is None else end, 0)
    added = Span(added_start, added_end, own.end - start + padding)
    return (own,) if added_end == added_start else (own, added)


def embed(
    ids: Array,
    weight: Array,
    *,
    start: int = 0,
    end: int | None = None,
    added_start: int = 0,
    added_end: int = 0,
    padding: int = 0,
    out: Array | None = None,
) -> Results:
    """Copy each token's row from one device's shard of an embedding, bit for bit.

    An id that the shard does not hold gives zeros, so the sum over the devices is the whole embedding.

    Args:
        ids: int `[tokens]`.
        weight: `[rows, width]`: float, float8, int8, uint8 or int32.
        start: the id of the first row.
        end: the id after the last of that run. By default it takes all the rows.
        added_start: the first id of a second run, for tokens that were added to the vocabulary.
        added_end: the id after its last. The runs must not overlap.
        padding: the unused rows between the two runs.
        out: a buffer for the result. It must not overlap `weight`.

    Returns:
        `[tokens, width]`, in the dtype of `weight`.
    """
    rows, width = expect("weight", weight, ("rows", "width"), COPYABLE)
    (tokens,) = expect("ids", ids, ("tokens",), INDICES)
    counts = {"start": start, "end": end or 0, "added_start": added_start, "added_end": added_end, "padding": padding}
    for name, count in counts.items():
        expect_count(name, count)
    held = spans(rows, start, end, added_start, added_end, padding)
    for prefix, (first, last, row) in zip(("", "added_"), held, strict=False):
        if not first <= last <= INT32_MAX:
            raise ValueError(f"{prefix}end must be from {prefix}start, {first}, to {INT32_MAX}, got {last}")
        if row + last - first > rows:
            raise ValueError(f"weight must have at least {row + last - first} rows to reach {prefix}end, got {rows}")
    if max(start, added_start) < min(held[0].end, added_end):
        raise ValueError(f"the added ids must not overlap [{start}, {held[0].end}), got [{added_start}, {added_end})")
    return (output(out, (tokens, width), dtype_name(weight)),)


def hash_ngrams(
    history: Array,
    history_rows: Array,
    positions: Array,
    query_starts: Array,
    weights: Array,
    moduli: Array,
    offsets: Array,
    out: Array,
) -> Results:
    """Hash the n-grams that end at each token into rows of an embedding, as LongCat does.

    For a token at column `c`, hash `h` of the n-grams of `n` tokens is
    `offsets[n - 2, h] + sum(history[row, c - j] * weights[n - 2, h, j] for j in range(n)) % moduli[n - 2, h]`. The sum
    is exact. It stops at the first entry that is negative or outside `history`, so a negated token ends a document.

    Args:
        history: int32 `[rows, columns]`, the sequences' tokens, this step's among them.
        history_rows: int `[sequences]`, each one's row of `history`.
        positions: int32 `[sequences]`, the column of each one's first token in this step.
        query_starts: int32 `[sequences + 1]`, rising from 0. Tokens from the last entry on are padding, and give 0.
        weights: int32 `[longest - 1, hashes, longest]`, none of them negative. `longest` is at least 2.
        moduli: int32 `[longest - 1, hashes]`. One below 1 counts as 1.
        offsets: int32, shaped like `moduli`.
        out: int32 `[tokens, (longest - 1) * hashes]`. Overwritten.

    Returns:
        `out`.
    """
    expect("history", history, ("rows", "columns"), ("int32",))
    (sequences,) = expect("history_rows", history_rows, ("sequences",), INDICES)
    expect("positions", positions, (sequences,), ("int32",))
    expect("query_starts", query_starts, (sequences + 1,), ("int32",))
    lengths, hashes, longest = expect("weights", weights, ("longest - 1", "hashes", "longest"), ("int32",))
    if longest != lengths + 1 or not lengths or not hashes:
        raise ValueError(f"weights must have shape [longest - 1, hashes, longest], not empty, got {[*weights.shape]}")
    expect("moduli", moduli, (lengths, hashes), ("int32",))
    expect("offsets", offsets, (lengths, hashes), ("int32",))
    expect("out", out, ("tokens", lengths * hashes), ("int32",))
    return (updated("out", out),)


def penalize_repeats(logits: Array, penalties: Array, seen: Array, also_seen: Array | None = None) -> Results:
    """Make the tokens that a row has seen less likely: divide a positive logit by the penalty, and multiply any other.

    Args:
        logits: float `[rows, vocabulary]`. Overwritten. Those of other tokens keep their bits.
        penalties: any float dtype, `[rows]`.
        seen: bool or uint8 `[rows, vocabulary]`, not 0 for a token that is penalized. JAX converts a bool array first.
        also_seen: a second mask, such as the prompt's. A token that is in both is penalized once.

    Returns:
        `logits`, computed in float32 and rounded once.
    """
    shape = expect("logits", logits, ("rows", "vocabulary"), FLOATS)
    expect("penalties", penalties, shape[:1], FLOATS)
    expect("seen", seen, shape, MASKS)
    if also_seen is not None:
        expect("also_seen", also_seen, shape, MASKS)
    return (updated("logits", logits),)


OPS = (embed, hash_ngrams, penalize_repeats)
