"""The top k on a TPU, and in the interpreter. They cannot scatter, but hold a whole row, whose keys they bisect."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.plans.selection import ABSENT, WORST
from ..quantization.codes import bits_of
from ..targets.base import LIST, Block, Buffer, Program, Ref, Target, divide, iota
from .windows import key_of, window_of

_LINE = LIST[1]
# One running sum counts both the keys below the limit and, in these low bits, those equal to it.
_TIE_BITS = 16


def from_whole_rows(target: Target, logits: Array, bounds: Sequence[Array | None], k: int, queries: int) -> Array:
    """`select_top_k`, with `bounds` for its starts and ends."""
    rows, columns = logits.shape

    def select_top_k_kernel(p: Program, starts: Ref, ends: Ref, logits: Ref, out: Ref) -> None:
        (start, end), lane = window_of(starts, ends, p.ids[0], columns, queries), iota(LIST, 1)

        def keys_in(ref: Ref, first: Array | int) -> Array:
            column = first + iota(ref.shape, 1)
            return jnp.where(
                (column >= start) & (column < end), key_of(bits_of(p.load(ref).astype(jnp.float32))), ABSENT
            )

        def place_line(line: Array, before: Array) -> Array:
            keys = keys_in(_line(logits, line), line * _LINE)
            chosen, slot, after = _places(p, keys, limit, ties, before)
            # A line's slots are adjacent, so they fall in two lines of the result.
            first = divide(p.reduce("min", slot), _LINE)
            for target_line in (first, first + 1):
                target_line = jnp.minimum(target_line, out.shape[1] // _LINE - 1)
                wanted = jnp.broadcast_to(jnp.where(chosen, slot - target_line * _LINE, -1), (_LINE, _LINE)).T
                position = line * _LINE - start + iota(wanted.shape, 0)
                found = jnp.max(jnp.where(wanted == iota(wanted.shape, 1), position, -1), 0, keepdims=True)
                p.store(_line(out, target_line), jnp.maximum(p.load(_line(out, target_line)), found))
            return jnp.full_like(lane, p.reduce("max", after))

        limit, ties = _find_limit(p, keys_in(logits, 0), k)
        p.store(out, jnp.full(out.shape, -1, jnp.int32))
        lax.fori_loop(divide(start, _LINE), divide(end + _LINE - 1, _LINE), place_line, jnp.zeros_like(lane))

    def whole(array: Buffer) -> Block:
        return Block(array, (None, 1, pl.cdiv(array.shape[2], _LINE) * _LINE), lambda row, *_: (row, 0, 0))

    [positions] = target.launch(
        select_top_k_kernel,
        grid=(rows,),
        tile=LIST,
        scalars=bounds,
        inputs=[whole(logits.reshape(rows, 1, columns))],
        outputs=[whole(jax.ShapeDtypeStruct((rows, 1, k), jnp.int32))],
    )
    return positions.reshape(rows, k)


def _find_limit(p: Program, keys: Array, k: int) -> tuple[Array, Array]:
    """A key that at most k are below, and how many that equal it are to be chosen."""

    def narrow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = state
        pivot = (low & high) + ((low ^ high) >> 1)  # The mean, rounded down. The sum might overflow.
        count = p.reduce("sum", (keys <= pivot).astype(jnp.int32))
        return jnp.where(count > k, low, pivot + (count < k).astype(jnp.int32)), jnp.where(count < k, high, pivot)

    limit, _ = lax.while_loop(lambda state: state[0] < state[1], narrow, (jnp.int32(-WORST), jnp.int32(WORST)))
    return limit, k - p.reduce("sum", (keys < limit).astype(jnp.int32))


def _places(p: Program, keys: Array, limit: Array, ties: Array, earlier: Array) -> tuple[Array, Array, Array]:
    """Which of a line's keys are chosen, their slots in the result, and the running counts."""
    marks = ((keys < limit).astype(jnp.int32) << _TIE_BITS) + (keys == limit).astype(jnp.int32)
    after = earlier + p.prefix_sum(marks)
    tied = after - marks & (1 << _TIE_BITS) - 1
    chosen, slot = (
        (keys < limit) | (keys == limit) & (tied < ties),
        (after - marks >> _TIE_BITS) + jnp.minimum(tied, ties),
    )
    # Ties past those that are chosen need no counting, and a whole row's would overflow their bits.
    return chosen, slot, after - jnp.maximum((after & (1 << _TIE_BITS) - 1) - ties, 0)


def _line(row: Ref, line: Array) -> Ref:
    return row.at[:, pl.ds(pl.multiple_of(line * _LINE, _LINE), _LINE)]
