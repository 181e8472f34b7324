"""A second look at some of a step's rows, for all that the step's own draw leaves out.

That is penalties, `min_p`, the likeliest tokens, the logprobs of a prompt, and a draw after each drafted token. It is
a program of its own, so that it costs the other requests nothing and doubles no bucket.
"""

import math
from functools import cache
from typing import NamedTuple

from ...interop.contracts.checks import Array
from ..layers.ops import ModelOps
from ..limits import Scoring
from .packing import Field, Layout


class Rows(NamedTuple):
    """Places as the device takes them. All but the block table are `[rows]`."""

    hidden_rows: Array
    given: Array  # The token to score, or -1 to draw one.
    state_slots: Array  # Where a drawn token replaces the step's own, or -1.
    top_ends: Array  # As `select_top_k` takes them: past the vocabulary, or 0 if no tokens are wanted.
    # The tokens that are penalized: where they lie, how many there are, and how many of them are the prompt.
    block_table: Array
    lengths: Array
    prompt_lengths: Array
    repetition: Array
    frequency: Array
    presence: Array
    margin: Array  # How far `min_p` lets a logit lie below the largest.
    # The arguments of `sample`.
    temperature: Array
    top_k: Array
    top_p: Array
    seeds: Array
    steps: Array


@cache
def scoring_layout(scoring: Scoring) -> Layout:
    """Where the fields of `Rows` lie in a scoring's buffer."""
    rows = (scoring.rows,)
    return Layout(
        dict.fromkeys(Rows._fields, Field(rows))
        | dict.fromkeys(("given", "state_slots"), Field(rows, -1))
        | dict.fromkeys(("frequency", "presence", "temperature"), Field(rows, 0.0))
        | dict.fromkeys(("repetition", "top_p"), Field(rows, 1.0))
        | {"margin": Field(rows, math.inf), "block_table": Field((scoring.rows, scoring.table_width))}
    )


def score(ops: ModelOps, logits: Array, history: Array, rows: Rows, top: int) -> Array:
    """int32 `[rows, 2 * (1 + top)]`: each row's token and its likeliest ones, then the bits of their logprobs.

    `history` is `[rows, length]`, the tokens before each row's, followed by anything.
    """
    logits, filters = ops.in_float32(logits), (rows.top_k, rows.top_p, rows.seeds, rows.steps)
    # A greedy draw gives the softmax's denominator, summed in an order that no batch changes.
    best, best_logprobs = ops.sample(logits, rows.temperature * 0, *filters)
    drawn, _ = ops.sample(_adjusted(ops, logits, history, rows), rows.temperature, *filters)
    tokens = ops.where(rows.given < 0, drawn, rows.given)
    ids = ops.hstack([tokens[:, None], ops.select_top_k(logits, rows.top_ends, k=top)])
    chosen = ops.take_along_rows(logits, ops.where(ids < 0, 0, ids))
    logprobs = chosen - ops.take_along_rows(logits, best[:, None]) + best_logprobs[:, None]
    return ops.hstack([ids, logprobs.view(ids.dtype)])


def _adjusted(ops: ModelOps, logits: Array, history: Array, rows: Rows) -> Array:
    """The logits after the penalties, with -inf for the tokens that `min_p` drops."""
    seen = ops.tally(history, rows.lengths, logits.shape[1])
    generated = seen - ops.tally(history, rows.prompt_lengths, logits.shape[1])
    repetition = rows.repetition[:, None]
    logits = ops.where(seen > 0, ops.where(logits > 0, logits / repetition, logits * repetition), logits)
    logits = logits - ops.where(generated > 0, rows.frequency[:, None] * generated + rows.presence[:, None], 0)
    return ops.where(logits < ops.row_peaks(logits) - rows.margin[:, None], -math.inf, logits)
