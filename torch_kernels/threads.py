"""Work thread by thread: every tensor has one element for each of a program's threads, which share some int32 words.

`shared` is the address of those words in shared memory. If they do not fit there, and in the interpreter, it points to
a row of a tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interop import thread_code
from .runtime import Strided, device_of, strided
from .tiles import at

_SUM_OF_EARLIER_LANES, _SUM_OF_WARP = map(tl.constexpr, (thread_code.SUM_OF_EARLIER_LANES, thread_code.SUM_OF_WARP))
_load_code, _store_code = map(triton.constexpr_function, (thread_code.load, thread_code.store))
_count_code, _append_code = map(triton.constexpr_function, (thread_code.count, thread_code.append))
_true_code, _lower_code = map(triton.constexpr_function, (thread_code.count_true, thread_code.lower))
_prefetch_code = triton.constexpr_function(thread_code.prefetch_row)
# The words that PTX can declare, those that Triton can be made to reserve on some cards, and those left to its own use.
_DECLARED, _RESERVED, _LEFT = tl.constexpr(47 * 256), tl.constexpr(2**15), tl.constexpr(256)
_ROOMY = (80, 90)


def spilled_words(like: Tensor, programs: int, words: int) -> Strided | None:
    """A row of main memory for each program's words, unless they fit in shared memory."""
    capability = device_of(like).capability
    room = _RESERVED.value - _LEFT.value if capability in _ROOMY else _DECLARED.value if capability else 0
    return None if words <= room else strided(like.new_empty((programs, words), dtype=torch.int32))


def lies_in_runs(tensor: Tensor) -> bool:
    """Whether its rows are whole, aligned runs of 16 bytes."""
    *leading, last = tensor.stride()
    sizes = (size * tensor.itemsize for size in (*leading, tensor.shape[-1]))
    return last == 1 and all(size % 16 == 0 for size in (*sizes, tensor.data_ptr()))


@triton.constexpr_function
def _declaration(words: int) -> str:
    return f"{{ .shared .align 16 .b32 words[{words}]; mov.u32 $0, words; }}"


@triton.constexpr_function
def _repeated(part: object, count: int) -> object:
    return part * count if isinstance(part, str) else (part,) * count


@triton.jit
def shared_words(spilled: Strided | None, WORDS: tl.constexpr) -> tl.tensor:
    """This program's `shared`. Call it once, in a kernel that reduces no tensor unless the words are spilled."""
    if spilled is not None:
        shared = at(spilled, (tl.program_id(0),))
    elif WORDS <= _DECLARED:
        shared = tl.inline_asm_elementwise(_declaration(WORDS), "=r", [], tl.int32, False, 1)
    else:
        # More must be asked for at the launch, which Triton does only for its own ops: here a gather that never runs.
        if tl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], tl.int32, False, 1):
            gathered = tl.gather(tl.arange(0, _RESERVED), tl.arange(0, 1024) * 3, 0)
            tl.inline_asm_elementwise("", "=r,r", [gathered], tl.int32, False, 1)
        shared = tl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], tl.int32, False, 1) + 4 * _LEFT
    return shared


@triton.jit
def load_shared(shared: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """1, 2 or 4 aligned words. A scalar index gives scalars."""
    if shared.dtype.is_ptr():
        words: tl.tuple = ()
        for i in tl.static_range(COUNT):
            words += (tl.load(shared + index + i),)
    else:
        LETTERS: tl.constexpr = _repeated("=r,", COUNT) + "r"
        words = tl.inline_asm_elementwise(
            _load_code(COUNT), LETTERS, [shared + 4 * index], _repeated(tl.int32, COUNT), False, 1
        )
    return words


@triton.jit
def store_shared(shared: tl.tensor, index: tl.tensor, words: tl.tuple, wanted: tl.tensor) -> None:
    """Write what `load_shared` reads."""
    if shared.dtype.is_ptr():
        for i in tl.static_range(len(words)):
            tl.store(tl.broadcast_to(shared + index + i, wanted.shape), words[i], wanted)
    else:
        LETTERS: tl.constexpr = "=r,b,r" + _repeated(",r", len(words))
        tl.inline_asm_elementwise(
            _store_code(len(words), 1), LETTERS, (wanted, shared + 4 * index) + words, tl.int32, False, 1
        )


@triton.jit
def append_shared(shared: tl.tensor, index: tl.tensor, words: tl.tuple, wanted: tl.tuple) -> None:
    """From `index`, write those entries that are `wanted`. `words` has the same number for each."""
    EACH: tl.constexpr = len(words) // len(wanted)
    if shared.dtype.is_ptr():
        for i in tl.static_range(len(words)):
            tl.store(shared + index, words[i], wanted[i // EACH])
            index += wanted[i // EACH].to(tl.int32)
    else:
        LETTERS: tl.constexpr = "=r,r" + _repeated(",b", len(wanted)) + _repeated(",r", len(words))
        operands = (shared + 4 * index,) + wanted + words
        tl.inline_asm_elementwise(_append_code(len(wanted), EACH, 1), LETTERS, operands, tl.int32, False, 1)


@triton.jit
def count_true(shared: tl.tensor, flags: tl.tuple) -> tl.tensor:
    """How many of each thread's flags are set."""
    if shared.dtype.is_ptr():
        total = 0
        for i in tl.static_range(len(flags)):
            total += flags[i].to(tl.int32)
    else:
        total = tl.inline_asm_elementwise(
            _true_code(len(flags)), "=r" + _repeated(",b", len(flags)), flags, tl.int32, True, 1
        )
    return total


@triton.jit
def count_shared(shared: tl.tensor, index: tl.tensor, BINS: tl.constexpr) -> None:
    """Add 1 to a word, if it is one of the first `BINS`. Sums of integers do not depend on their order."""
    if shared.dtype.is_ptr():
        tl.atomic_add(shared + index, 1, (index >= 0) & (index < BINS))
    else:
        tl.inline_asm_elementwise(_count_code(BINS, 1), "=r,r,r", [index, shared + 4 * index], tl.int32, False, 1)


@triton.jit
def lower_shared(shared: tl.tensor, index: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    """Bring words down to the least of the values that they are offered."""
    if shared.dtype.is_ptr():
        tl.atomic_min(shared + index, value, wanted, sem="relaxed")
    else:
        tl.inline_asm_elementwise(_lower_code(1), "=r,b,r,r", [wanted, shared + 4 * index, value], tl.int32, False, 1)


@triton.jit
def agreed(shared: tl.tensor, index: int, values: tl.tensor) -> tl.tensor:
    """The value that all threads have, as a scalar. It is a barrier, and uses a word as `sum_of_earlier` does."""
    store_shared(shared, index, (values,), tl.arange(0, values.shape[0]) == 0)
    tl.debug_barrier()
    return load_shared(shared, index, 1)[0]


@triton.jit
def sum_of_earlier(shared: tl.tensor, first: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Each thread's sum of the values before its own, and of all. It is a barrier.

    It uses 32 words from `first`, which must then be left alone until the next barrier.
    """
    thread = tl.arange(0, values.shape[0])
    if shared.dtype.is_ptr():
        tl.debug_barrier()
        before, total = tl.cumsum(values, 0) - values, tl.zeros_like(values) + tl.sum(values, 0)
    else:
        lane, warp = thread & 31, thread >> 5
        within = tl.inline_asm_elementwise(_SUM_OF_EARLIER_LANES, "=r,r", [values], tl.int32, False, 1)
        store_shared(shared, first + warp, (within,), lane == 31)
        tl.debug_barrier()
        of_warp = tl.where(lane < values.shape[0] // 32, load_shared(shared, first + lane, 1)[0], 0)
        before, total = within - values + _sum_of_warp(tl.where(lane < warp, of_warp, 0)), _sum_of_warp(of_warp)
    return before, total


@triton.jit
def load_four(pointers: tl.tensor) -> tl.tuple:
    """16 aligned bytes as four int32. As one tile, Triton might deal them to other threads."""
    code: tl.constexpr = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(code, "=r,=r,=r,=r,l", [pointers], _repeated(tl.int32, 4), False, 1)


@triton.jit
def store_four(pointers: tl.tensor, words: tl.tuple, wanted: tl.tensor) -> None:
    """Write what `load_four` reads."""
    tl.inline_asm_elementwise(
        _store_code(4, 1, "global"), "=r,b,l,r,r,r,r", (wanted, pointers) + words, tl.int32, False, 1
    )


@triton.jit
def call_row_into_l2(first: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Prefetch the row that starts at one pointer. It needs Hopper, and a tensor that `lies_in_runs`."""
    BYTES: tl.constexpr = WIDTH * first.dtype.element_ty.primitive_bitwidth // 8
    tl.inline_asm_elementwise(_prefetch_code(BYTES, 1), "=r,l", [first], tl.int32, False, 1)


@triton.jit
def call_into_l2(pointers: tl.tensor) -> None:
    """Prefetch elements. The interpreter cannot."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _sum_of_warp(values: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_SUM_OF_WARP, "=r,r", [values], tl.int32, False, 1)
