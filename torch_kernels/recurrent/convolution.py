"""The causal convolution. Bound by memory: a program walks a piece of a sequence, and reads each input once.

Program `n` takes the first piece of sequence `n`, and it alone touches that sequence's slot. Each later program stands
at a multiple of the pieces' length, and takes the one further piece that may start before the next multiple.
"""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from ...interop.contracts import convolution as contracts
from ...interop.plans import recurrent as recurrent_plan
from ...interop.replay import overlap, replayed
from ..runtime import Strided, allocate, launch, strided, torch_op, warps_for
from ..tiles import at, await_inputs
from .gates import silu
from .sequences import resumes, rows_of, sequence_at, slot_of, source_column
from .window import as_stored, convolved, read_filter

__all__ = ["causal_conv"]

# A program's channels and tokens, and how many of those tokens' loads are in flight at once.
_CHANNELS, _PIECE, _AT_ONCE = 512, 32, 8
_PER_THREAD = 4


@replayed
def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    query_starts: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolve float `x` `[tokens, channels]` with `weight` `[taps, channels]`. Overwrites `state` and `out`."""
    result, _ = contracts.causal_conv(
        x, weight, state, slots, bias=bias, activation=activation, query_starts=query_starts, has_state=has_state,
        accepted=accepted, out=out,
    )  # fmt: skip
    out = allocate(result, out, x)
    _causal_conv(x, weight, bias, state, slots, query_starts, has_state, accepted, out, activation is not None)
    return out, state


@torch_op("state", "out")
def _causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    slots: Tensor,
    query_starts: Tensor | None,
    has_state: Tensor | None,
    accepted: Tensor | None,
    out: Tensor,
    activates: bool,
) -> None:
    tokens, channels = x.shape
    # In place, a piece would overwrite the inputs that the next one starts from.
    whole = accepted is not None or (overlap(out, x) and out.data_ptr() == x.data_ptr())
    plan = recurrent_plan.pieces(tokens, len(slots), query_starts is not None, _PIECE, whole=whole)
    width = min(triton.next_power_of_2(channels), _CHANNELS)
    launch(
        _causal_conv_kernel,
        ((plan.leading + plan.further) * triton.cdiv(channels, width),),
        warps=warps_for(width, _PER_THREAD),
        x=strided(x),
        weight=strided(weight),
        bias=strided(bias),
        state=strided(state),
        slots=strided(slots),
        query_starts=strided(query_starts),
        has_state=strided(has_state),
        accepted=strided(accepted),
        out=strided(out),
        tokens=tokens,
        sequences=len(slots),
        capacity=len(state),
        length=plan.length,
        CHANNELS=channels,
        COLUMNS=state.shape[1],
        HISTORY=len(weight) - 1,
        ACTIVATES=activates,
        WIDTH=width,
        AT_ONCE=_AT_ONCE if plan.is_long else 1,
    )


@triton.jit(do_not_specialize=["tokens", "sequences", "capacity"])
def _causal_conv_kernel(
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    state: Strided,
    slots: Strided,
    query_starts: Strided | None,
    has_state: Strided | None,
    accepted: Strided | None,
    out: Strided,
    tokens: int,
    sequences: int,
    capacity: int,
    length: int,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HISTORY: tl.constexpr,
    ACTIVATES: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    piece, channel = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)
    inside = channel < CHANNELS if CHANNELS % WIDTH else tl.full((WIDTH,), True, tl.int1)
    leading = sequences + (query_starts is not None)
    leads, mark = piece < leading, (piece - leading + 1) * length
    await_inputs(PDL)
    terms = read_filter(weight, bias, (channel,), inside, HISTORY + 1)
    sequence = piece if leads else sequence_at(query_starts, mark, sequences, tokens)
    start, end = rows_of(query_starts, sequence, sequences, tokens)
    slot, column = slot_of(slots, sequence, sequences, capacity), source_column(accepted, sequence, sequences)
    held = (slot, column, resumes(has_state, sequence, sequences))
    first = start if leads else start + tl.cdiv(mark - start, length) * length
    last = tl.where(leads | (first > start), tl.minimum(first + length, end), first)

    if (slot >= 0) & (column >= 0) & (column <= COLUMNS - HISTORY) & (first < last):
        inputs = _inputs_before(first, start, x, state, held, channel, inside, HISTORY)
        if accepted is None:
            kept = _inputs_before(end, start, x, state, held, channel, inside & leads, HISTORY)
        else:
            kept = inputs[1:]
        # Several threads may read one element of the history.
        tl.debug_barrier()
        for i in tl.static_range(len(kept)):
            tl.store(at(state, (slot, i, channel)), kept[i], inside & leads)

        for row in range(first, last, AT_ONCE):
            new: tl.tuple = ()
            for i in tl.static_range(AT_ONCE):
                new += (tl.load(at(x, (row + i, channel)), inside & (row + i < last), 0.0),)
            for i in tl.static_range(AT_ONCE):
                window, wanted = inputs + (as_stored(new[i], state),), inside & (row + i < last)
                sums, inputs = convolved(terms, window), window[1:]
                tl.store(at(out, (row + i, channel)), silu(sums) if ACTIVATES else sums, wanted)
                if accepted is not None:
                    place = HISTORY - 1 + row + i - start
                    tl.store(at(state, (slot, place, channel)), window[HISTORY], wanted & (place < COLUMNS))
    else:
        for row in range(first, last):
            tl.store(at(out, (row, channel)), 0.0, inside)


@triton.jit
def _inputs_before(
    row: tl.tensor,
    start: tl.tensor,
    x: Strided,
    state: Strided,
    held: tl.tuple,
    channel: tl.tensor,
    inside: tl.tensor,
    HISTORY: tl.constexpr,
) -> tl.tuple:
    """Those before the sequence's `start` come from its slot. `held` is the slot, the column, and whether it counts."""
    slot, column, counts = held
    inputs: tl.tuple = ()
    for i in tl.static_range(HISTORY):
        source = row - HISTORY + i
        new = tl.load(at(x, (source, channel)), inside & (source >= start), 0.0)
        old = tl.load(at(state, (slot, column + row - start + i, channel)), inside & (source < start) & counts, 0.0)
        inputs += (tl.where(source >= start, new.to(old.dtype), old).to(tl.float32),)
    return inputs
