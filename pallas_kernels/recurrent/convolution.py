"""The causal convolution. Bound by memory: a program walks a piece of a sequence, and reads each input once.

Program `n` takes the first piece of sequence `n`, and it alone touches that sequence's slot. Each later program stands
at a multiple of the pieces' length, and takes the one further piece that may start before the next multiple.
"""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.contracts import convolution as contracts
from ...interop.plans import recurrent as recurrent_plan
from ..targets import dispatch
from ..targets.base import Block, Listed, Program, Ref, Target, divide, output_buffer
from .gates import silu
from .sequences import Sequences, as_scalars
from .window import Filter, as_stored, clear_rows, either, fetch_row, finish_reading, read_row, write_row

__all__ = ["causal_conv"]

# A GPU program's channels and tokens, and how many of those tokens' loads are in flight at once.
_CHANNELS, _PIECE, _AT_ONCE = 512, 32, 8


def causal_conv(
    x: Array,
    weight: Array,
    state: Array,
    slots: Array,
    *,
    bias: Array | None = None,
    activation: Literal["silu"] | None = "silu",
    query_starts: Array | None = None,
    has_state: Array | None = None,
    accepted: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array]:
    """Convolve float `x` `[tokens, channels]` with `weight` `[taps, channels]`. Overwrites `state` and `out`."""
    results = contracts.causal_conv(**locals())
    arrays = (x, weight, bias, state, slots, query_starts, has_state, accepted, out)
    return dispatch(_causal_conv, results, *arrays, activation=activation)


def _causal_conv(
    target: Target,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    slots: Array,
    query_starts: Array | None,
    has_state: Array | None,
    accepted: Array | None,
    out: Array | None,
    *,
    activation: str | None,
) -> list[Array]:
    (tokens, channels), sequences, history, speculative = x.shape, len(slots), len(weight) - 1, accepted is not None
    plan = recurrent_plan.pieces(tokens, sequences, query_starts is not None, _PIECE, whole=speculative)
    at_once = _AT_ONCE if target.is_gpu and plan.is_long else 1
    width = min(channels, _CHANNELS) if target.is_gpu else channels
    across = pl.cdiv(channels, width)

    def causal_conv_kernel(p: Program, *refs: Ref) -> None:
        batch = Sequences(refs[0], refs[1], refs[2], refs[3], sequences, tokens, len(state))
        piece, own = divide(p.ids[0], across), pl.ds(p.ids[0] % across * width if across > 1 else 0, width)
        x, weight, bias, out = (None if ref is None else ref.at[:, own] for ref in refs[4:8])
        leads, mark = piece < plan.leading, (piece - plan.leading + 1) * plan.length
        sequence = lax.cond(leads, lambda: piece, lambda: batch.sequence_at(mark)) if plan.further else piece
        (start, end), slot, column = batch.rows_of(sequence), batch.slot_of(sequence), batch.source_column(sequence)
        resumes = batch.resumes(sequence)
        first = start + jnp.where(leads, 0, divide(mark - start + plan.length - 1, plan.length) * plan.length)
        last = jnp.where(leads | (first > start), jnp.minimum(first + plan.length, end), first)
        runs = (slot >= 0) & (column >= 0) & (column <= state.shape[1] - history) & (first < last)

        def walk() -> None:
            held, convolve = refs[8].at[slot, :, own], Filter.of(p, weight, bias)

            def inputs_before(row: Array) -> list[Array]:
                def at(row: Array) -> Array:
                    new = as_stored(read_row(p, x, jnp.maximum(row, start)), held)
                    # A later piece must not read the slot, which the first is writing.
                    old = Listed(
                        None, column + history + row - start, 1, (column + history) * resumes.astype(jnp.int32)
                    )
                    return either(row >= start, new, p.load_listed(held, old).astype(jnp.float32))

                return [at(row - history + i) for i in range(history)]

            def advance(step: Array, inputs: list[Array]) -> list[Array]:
                rows = [first + step * at_once + i for i in range(at_once)]
                for row, new in zip(rows, [fetch_row(p, x, jnp.minimum(row, last - 1)) for row in rows], strict=True):
                    inputs = [*inputs[-history:], as_stored(new, held)]
                    sums = convolve(inputs)
                    p.store_listed(out, Listed(None, row, 1, last), silu(sums) if activation else sums)
                    if speculative:
                        room = jnp.minimum(history - 1 + last - start, state.shape[1])
                        p.store_listed(held, Listed(None, history - 1 + row - start, 1, room), inputs[-1])
                return inputs[-history:]

            inputs = inputs_before(first)
            kept = inputs[1:] if speculative else inputs_before(end)
            finish_reading(p)

            @pl.when(leads)
            def _() -> None:
                for place, each in enumerate(kept):
                    write_row(p, held, place, each)

            lax.fori_loop(0, divide(last - first + at_once - 1, at_once), advance, inputs)

        lax.cond(runs, walk, lambda: clear_rows(p, out, first, last))

    inputs: list[Any] = [x, weight, None if bias is None else bias[None]]
    return target.launch(
        causal_conv_kernel,
        grid=((plan.leading + plan.further) * across,),
        tile=(1, max(width, 128)),
        scalars=as_scalars(query_starts, slots, has_state, accepted),
        inputs=[None if array is None else Block(array) for array in inputs],
        outputs=[Block(output_buffer(out, x.shape, x.dtype)), Block(state)],
    )
