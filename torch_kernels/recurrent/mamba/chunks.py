"""Mamba-2 on the tensor cores. A program walks one head's chunks with its state in registers, and needs no scratch.

`x` and the results have tokens as columns. The state and `x` are then left operands, which may come from registers.
"""

import triton
import triton.language as tl

from ....interop.contracts.mamba import Sizes
from ...activation import LOG2_E
from ...runtime import device_of, launch
from ...tiles import at, await_inputs
from .pieces import COUNTS, Counts, Places, find_piece, find_sequence, pieces_of, store_state
from .terms import Terms, clear_results, load_gate, load_parameter, step_of, store_result

# A chunk's tokens, a program's rows of the state, its warps, and the chunks whose operands are in shared memory.
_CHUNK, _ROWS, _WARPS, _STAGES = 64, 64, 4, 3
# The shortest side of a product.
_LEAST = 16


def scan(sizes: Sizes, terms: Terms, places: Places) -> None:
    """One launch, whatever the lengths."""
    rows = min(max(triton.next_power_of_2(sizes.head_size), _LEAST), _ROWS)
    width = max(triton.next_power_of_2(sizes.state_size), _LEAST)
    is_exact, is_roomy = terms.x.base.itemsize == 4, device_of(terms.x.base).capability >= 90 and width <= 128
    launch(
        _mamba_chunks_kernel,
        (places.runs * sizes.heads * triton.cdiv(sizes.head_size, rows),),
        warps=_WARPS if width <= 128 else 8,
        stages=1 if is_exact else _STAGES if is_roomy else 2,
        terms=terms,
        places=places,
        **places.counts(sizes.tokens)._asdict(),
        HEADS=sizes.heads,
        HEAD_SIZE=sizes.head_size,
        GROUPS=sizes.groups,
        STATE_SIZE=sizes.state_size,
        ROWS=rows,
        WIDTH=width,
        # Float32 has no tensor cores, so a shorter chunk is less work.
        CHUNK=_LEAST if is_exact else _CHUNK if width <= 128 else 32,
    )


@triton.jit(do_not_specialize=COUNTS)
def _mamba_chunks_kernel(
    terms: Terms,
    places: Places,
    sequences: int,
    tokens: int,
    capacity: int,
    columns: int,
    checkpoints: int,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (HEAD_SIZE + ROWS - 1) // ROWS
    program, counts = tl.program_id(0), Counts(sequences, tokens, capacity, columns, checkpoints)
    head, rows = program // BLOCKS % HEADS, program % BLOCKS * ROWS + tl.arange(0, ROWS)
    group, column, offsets = head // (HEADS // GROUPS), tl.arange(0, WIDTH)[None, :], tl.arange(0, CHUNK)
    has_rows, has_column = (rows < HEAD_SIZE) | (HEAD_SIZE % ROWS == 0), column < STATE_SIZE
    await_inputs(PDL)
    sequence = find_sequence(places, counts, program // (BLOCKS * HEADS))
    if not sequence.is_live:
        clear_results(terms, sequence.first, sequence.end, head, rows[None, :], has_rows[None, :])
        return

    inside = has_rows[:, None] & has_column
    state = tl.load(at(places.state, (sequence.slot, head, rows[:, None], column)), inside & sequence.resumes, 0.0)
    rate, bias = load_parameter(terms.a, (head,), None) * LOG2_E, load_parameter(terms.dt_bias, (head,), None)
    skip = load_parameter(terms.skip, (head, rows[:, None]), has_rows[:, None])
    state, first = state.to(tl.float32), sequence.first
    first_piece, last_piece = pieces_of(places, counts, sequence)
    for piece in range(first_piece, last_piece + 1):
        end, slot = find_piece(places, counts, sequence, piece, last_piece)
        ahead = _load_ahead(terms, first + offsets, end, head, rows, has_rows)
        for start in range(first, end, CHUNK):
            x, dt = ahead
            token = start + offsets
            ahead = _load_ahead(terms, token + CHUNK, end, head, rows, has_rows)
            index, is_real = (token[None, :], head, rows[:, None]), (token < end)[None, :] & has_rows[:, None]
            gate = load_gate(terms, index, is_real)
            b = tl.load(at(terms.b, (token[:, None], group, column)), (token < end)[:, None] & has_column, 0.0)
            c = tl.load(at(terms.c, (token[:, None], group, column)), (token < end)[:, None] & has_column, 0.0)
            # A step of 0 leaves the state as it is.
            step = tl.where(token < end, step_of(terms, dt, bias), 0.0)
            y, state = _advance(state, x, b, c, step, rate, offsets)
            if terms.skip is not None:
                y += skip * x.to(tl.float32)
            store_result(terms, index, is_real, y, gate)
        store_state(places, (slot, head, rows[:, None], column), inside, state, None)
        first = end


@triton.jit
def _load_ahead(
    terms: Terms, token: tl.tensor, end: tl.tensor, head: tl.tensor, rows: tl.tensor, has_rows: tl.tensor
) -> tl.tuple:
    """Triton copies `b` and `c` ahead by itself. It will not for `x`, which is used in two layouts, or narrow `dt`."""
    x = tl.load(at(terms.x, (token[None, :], head, rows[:, None])), (token < end)[None, :] & has_rows[:, None], 0.0)
    return x, tl.load(at(terms.dt, (token, head)), token < end, 0.0)


@triton.jit
def _advance(
    state: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, step: tl.tensor, rate: tl.tensor, offsets: tl.tensor
) -> tl.tuple:
    """A chunk's results, and the state after it."""
    elapsed = tl.cumsum(step * rate, 0)
    total = tl.sum(tl.where(offsets == offsets.shape[0] - 1, elapsed, 0.0), 0)
    scores = tl.dot(b, tl.trans(c), input_precision="ieee")
    y = tl.dot(state.to(x.dtype), tl.trans(c), input_precision="ieee") * tl.exp2(elapsed)[None, :]
    # The difference is taken before the power, since either factor alone may overflow.
    weights = scores * step[:, None] * tl.exp2(elapsed[None, :] - elapsed[:, None])
    weights = tl.where(offsets[None, :] >= offsets[:, None], weights, 0.0)
    y = tl.dot(x, weights.to(x.dtype), y, input_precision="ieee")
    remaining = x.to(tl.float32) * (tl.exp2(total - elapsed) * step)[None, :]
    return y, tl.dot(remaining.to(x.dtype), b, state * tl.exp2(total), input_precision="ieee")
