"""All that the device does: a step, and a scoring of some of its rows. Each runner compiles these same functions."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...interop.contracts.checks import Array, dtype_name
from ..layers import decoder
from ..layers.batch import Batch
from ..layers.caches import AnyCache
from ..layers.ops import ModelOps
from ..limits import Bucket, Limits, Program
from .packing import Field, Layout
from .scoring import Rows, score, scoring_layout


class Held(NamedTuple):
    """What stays on the device from one program to the next. Padding has index -1, and so writes to a spare row."""

    caches: list[AnyCache]
    token_ids: Array  # int32 [(pages + 1) * block_size]: each cache slot's token, so that penalties follow the pages.
    hidden: Array  # [max_num_batched_tokens, hidden_size], the last step's.
    drawn: Array  # int32 [max_num_seqs + 1, 2]: each state slot's last token, and the bits of its logprob.
    scores: Array  # What `score` last gave.

    @staticmethod
    def around(
        caches: list[AnyCache], params: decoder.Params, limits: Limits, zeros: Callable[[tuple[int, ...], str], Array]
    ) -> "Held":
        """`caches`, and the rest made by `zeros`."""
        return Held(
            caches,
            token_ids=zeros(((limits.pages + 1) * limits.block_size,), "int32"),
            hidden=zeros((limits.max_num_batched_tokens, params.config.hidden_size), dtype_name(params.embedding)),
            drawn=zeros((limits.max_num_seqs + 1, 2), "int32"),
            scores=zeros((limits.scorings[-1].rows, 2 * (1 + limits.max_logprobs)), "int32"),
        )

    def results_of(self, program: Program) -> Array:
        """What the host reads after a program."""
        return self.drawn if isinstance(program, Bucket) else self.scores


@cache
def batch_layout(bucket: Bucket) -> Layout:
    """Where the fields of a `Batch` lie in a bucket's buffer."""
    tokens, sequences = (bucket.tokens,), (bucket.sequences,)
    return Layout(
        dict.fromkeys(Batch._fields, Field(sequences))
        | dict.fromkeys(("token_ids", "positions", "sequences", "ends"), Field(tokens))
        | dict.fromkeys(("drawn_in", "slots"), Field(tokens, -1))
        | {
            "block_table": Field((bucket.sequences, bucket.table_width)),
            "query_starts": Field((bucket.sequences + 1,)),
            "state_slots": Field(sequences, -1),
            "temperature": Field(sequences, 0.0),
            "top_p": Field(sequences, 1.0),
        }
    )


def unpack(bucket: Bucket, ints: Array, floats: Array) -> Batch:
    """The `Batch` in a bucket's buffer, given as to `Layout.cut`."""
    return Batch(**batch_layout(bucket).cut(ints, floats))


def layout_of(program: Program) -> Layout:
    """How a program's inputs are packed."""
    return batch_layout(program) if isinstance(program, Bucket) else scoring_layout(program)


def run(
    ops: ModelOps, program: Program, block_size: int, params: decoder.Params, held: Held, ints: Array, floats: Array
) -> Held:
    """Run a program on its packed inputs, which `floats` holds too. It may overwrite `held`."""
    fields = layout_of(program).cut(ints, floats)
    if isinstance(program, Bucket):
        return _step(ops, params, held, Batch(**fields))
    return _scoring(ops, params, held, Rows(**fields), block_size, program.top)


def _step(ops: ModelOps, params: decoder.Params, held: Held, batch: Batch) -> Held:
    # The host has not yet seen what the step before drew.
    token_ids = ops.where(batch.drawn_in < 0, batch.token_ids, held.drawn[:, 0][batch.drawn_in])
    hidden, caches = decoder.forward(ops, params, held.caches, batch._replace(token_ids=token_ids))
    logits = decoder.logits(ops, params, hidden[batch.last_rows])
    tokens, logprobs = ops.sample(logits, batch.temperature, batch.top_k, batch.top_p, batch.seeds, batch.steps)
    draws = ops.hstack([tokens[:, None], logprobs.view(tokens.dtype)[:, None]])
    return held._replace(
        caches=caches,
        token_ids=ops.assign(held.token_ids, batch.slots, token_ids),
        hidden=ops.assign(held.hidden, slice(len(hidden)), hidden),
        drawn=ops.assign(held.drawn, batch.state_slots, draws),
    )


def _scoring(ops: ModelOps, params: decoder.Params, held: Held, rows: Rows, block_size: int, top: int) -> Held:
    history = held.token_ids.reshape(-1, block_size)[rows.block_table].reshape(len(rows.block_table), -1)
    scores = score(ops, decoder.logits(ops, params, held.hidden[rows.hidden_rows]), history, rows, top)
    return held._replace(
        drawn=ops.assign(held.drawn, rows.state_slots, scores[:, :: 1 + top]),
        scores=ops.assign(held.scores, slice(len(scores)), scores),
    )
