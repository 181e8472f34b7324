"""Mamba token by token. A program keeps some rows of one head's state in its registers for a whole sequence."""

import triton
import triton.language as tl

from ....interop.contracts.mamba import Sizes
from ...activation import LOG2_E
from ...runtime import device_of, launch
from ...tiles import at, await_inputs, padded_range
from .pieces import COUNTS, Counts, Places, find_piece, find_sequence, pieces_of, store_state
from .terms import Terms, clear_results, load_gate, load_parameter, step_of, store_result

# A step is bound by moving the state: a program's elements of it, and its most rows, whose terms take registers too.
_STEP_ELEMENTS, _STEP_ROWS = 1024, 32
# A scan is bound by instructions, and has few states to share out. `_SCAN_TOKENS` are loaded at once.
_SCAN_ELEMENTS, _SCAN_TOKENS = 128, 8


def step(sizes: Sizes, terms: Terms, places: Places) -> None:
    """For a few tokens a sequence."""
    _launch(sizes, terms, places, min(_STEP_ELEMENTS, _STEP_ROWS * sizes.state_size), tokens_at_once=1)


def scan(sizes: Sizes, terms: Terms, places: Places) -> None:
    """For many."""
    _launch(sizes, terms, places, _SCAN_ELEMENTS, _SCAN_TOKENS)


def _launch(sizes: Sizes, terms: Terms, places: Places, elements: int, tokens_at_once: int) -> None:
    if not device_of(places.state.base).capability:  # The interpreter's time is by the operation, whatever its size.
        elements, tokens_at_once = 4096, min(tokens_at_once, 2)
    rows = triton.next_power_of_2(min(max(elements // triton.next_power_of_2(sizes.state_size), 1), sizes.head_size))
    launch(
        _mamba_tokens_kernel,
        (places.runs * sizes.heads * triton.cdiv(sizes.head_size, rows),),
        warps=1,  # Given more, Triton spreads each row over them, and its sum needs barriers.
        terms=terms,
        places=places,
        **places.counts(sizes.tokens)._asdict(),
        HEADS=sizes.heads,
        HEAD_SIZE=sizes.head_size,
        GROUPS=sizes.groups,
        STATE_SIZE=sizes.state_size,
        ROWS=rows,
        TOKENS=tokens_at_once,
    )


@triton.jit(do_not_specialize=COUNTS)
def _mamba_tokens_kernel(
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
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (HEAD_SIZE + ROWS - 1) // ROWS
    program, counts = tl.program_id(0), Counts(sequences, tokens, capacity, columns, checkpoints)
    head, rows = program // BLOCKS % HEADS, program % BLOCKS * ROWS + tl.arange(0, ROWS)
    row, column, group = rows[:, None], padded_range(STATE_SIZE)[None, :], head // (HEADS // GROUPS)
    has_rows = (rows < HEAD_SIZE) | (HEAD_SIZE % ROWS == 0)
    has_row, has_column = has_rows[:, None], column < STATE_SIZE
    await_inputs(PDL)
    sequence = find_sequence(places, counts, program // (BLOCKS * HEADS))
    if not sequence.is_live:
        clear_results(terms, sequence.first, sequence.end, head, rows[None, :], has_rows[None, :])
        return

    inside, share = has_row & has_column, (head, group, row, column, has_row, has_column)
    # Loaded first, these are in flight together with the state.
    loaded = _load_tokens(terms, share, sequence.first, sequence.end, TOKENS)
    bias, skip = load_parameter(terms.dt_bias, (head, row), has_row), load_parameter(terms.skip, (head, row), has_row)
    state = tl.load(at(places.state, (sequence.slot, head, row, column)), inside & sequence.resumes, 0.0)
    rate = load_parameter(terms.a, (head, row, column), inside)
    state, first = state.to(tl.float32), sequence.first
    first_piece, last_piece = pieces_of(places, counts, sequence)
    for piece in range(first_piece, last_piece + 1):
        end, slot = find_piece(places, counts, sequence, piece, last_piece)
        for start in range(first, end, TOKENS):
            for i in tl.static_range(TOKENS):
                x, dt, b, c, gate = loaded[i]
                token, is_real = tl.cast(start, tl.int64) + i, (start + i < end) | (i == 0)
                x, step = x.to(tl.float32), step_of(terms, dt, bias)
                advanced = tl.exp2(step * LOG2_E * rate) * state + (step * x) * b.to(tl.float32)
                state = tl.where(is_real, advanced, state)
                y = tl.sum(state * c.to(tl.float32), 1, keep_dims=True) + skip * x
                store_result(terms, (token, head, row), has_row & is_real, y, gate)
            loaded = _load_tokens(terms, share, tl.minimum(start + TOKENS, end), sequence.end, TOKENS)
        store_state(places, (slot, head, row, column), inside, state, (head * HEAD_SIZE + row) * STATE_SIZE + column)
        first = end


@triton.jit
def _load_tokens(terms: Terms, share: tl.tuple, first: tl.tensor, end: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """Each one's `x`, `dt`, `b`, `c` and gate, with zeros from `end` on."""
    head, group, row, column, has_row, has_column = share
    loaded: tl.tuple = ()
    for i in tl.static_range(TOKENS):
        token, is_real = tl.cast(first, tl.int64) + i, first + i < end
        if len(terms.dt.strides) == 2:
            dt = tl.load(at(terms.dt, (token, head)), is_real, 0.0)
        else:
            dt = tl.load(at(terms.dt, (token, head, row)), has_row & is_real, 0.0)
        x = tl.load(at(terms.x, (token, head, row)), has_row & is_real, 0.0)
        b = tl.load(at(terms.b, (token, group, column)), has_column & is_real, 0.0)
        c = tl.load(at(terms.c, (token, group, column)), has_column & is_real, 0.0)
        loaded += ((x, dt, b, c, load_gate(terms, (token, head, row), has_row & is_real)),)
    return loaded
