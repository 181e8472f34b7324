"""All that the device does in one step. Each runner compiles this same function."""

from ..interop.contracts.checks import Array
from . import decoder
from .batch import Batch
from .layer_cache import AnyCache
from .runner import ModelOps


def step(
    ops: ModelOps, params: decoder.Params, caches: list[AnyCache], batch: Batch, previous_tokens: Array
) -> tuple[Array, Array, list[AnyCache]]:
    """Run a batch and draw each sequence's next token. Returns `(tokens, logprobs, caches)`.

    `previous_tokens` is what the step before drew. It is read here because the host has not seen it yet.
    """
    token_ids = ops.where(batch.previous_rows < 0, batch.token_ids, previous_tokens[batch.previous_rows])
    hidden, caches = decoder.forward(ops, params, caches, batch._replace(token_ids=token_ids))
    logits = decoder.logits(ops, params, hidden[batch.last_rows])
    tokens, logprobs = ops.sample(logits, batch.temperature, batch.top_k, batch.top_p, batch.seeds, batch.steps)
    return tokens, logprobs, caches
