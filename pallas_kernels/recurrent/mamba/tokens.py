"""Mamba token by token. A program keeps some rows of one head's state in its registers for a whole sequence."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ....interop.contracts.mamba import Sizes
from ....interop.polynomials import LOG2_E
from ...targets.base import Program, Ref, Target, divide, next_power_of_2, spread
from ...targets.gpu import GpuProgram
from ...targets.mosaic import MosaicProgram
from ...targets.transposed import load_column, store_column
from .pieces import Pieces, Plan
from .terms import Terms

# A step is bound by moving the state: a program's elements of it, and its most rows, whose terms take registers too.
_STEP_ELEMENTS, _STEP_ROWS = 4096, 128
# A scan is bound by instructions, and has few states to share out. `_SCAN_TOKENS` are loaded at once.
_SCAN_ELEMENTS, _SCAN_TOKENS = 512, 8
# A multiple of a TPU's lanes.
_BLOCKED_ROWS = 512


def step(target: Target, sizes: Sizes, dtype: jnp.dtype) -> Plan:
    """For a few tokens a sequence."""
    return _plan(target, sizes, min(_STEP_ELEMENTS, _STEP_ROWS * sizes.state_size), tokens_at_once=1)


def scan(target: Target, sizes: Sizes, dtype: jnp.dtype) -> Plan:
    """For many."""
    return _plan(target, sizes, _SCAN_ELEMENTS, _SCAN_TOKENS if target.is_gpu else 1)


def _plan(target: Target, sizes: Sizes, elements: int, tokens_at_once: int) -> Plan:
    if target.is_gpu:
        rows = next_power_of_2(min(max(elements // next_power_of_2(sizes.state_size), 1), sizes.head_size))
    else:
        rows = sizes.head_size if sizes.head_size % 128 else math.gcd(sizes.head_size, _BLOCKED_ROWS)
    return Plan(functools.partial(_by_tokens, tokens_at_once), rows, (rows, sizes.state_size))


def _by_tokens(at_once: int, p: Program, terms: Terms, pieces: Pieces) -> None:
    sizes = (terms.x.shape[1], terms.b.shape[1])
    if isinstance(p, MosaicProgram):
        # A warp's 16-byte accesses to the state are then adjacent.
        p = MosaicProgram(p.ids, sizes, 16 // pieces.places.state.dtype.itemsize)
    state = pieces.start(p)
    shape = (state.shape[0], state.shape[1])

    def column(ref: Ref | None, row: Array | int) -> Any:
        return None if ref is None else load_column(p, ref, row, shape)

    rate = p.fetch(terms.a, sizes).astype(jnp.float32) * LOG2_E
    bias, skip = column(terms.dt_bias, 0), column(terms.skip, 0)

    def load(token: Array) -> list[Array]:
        b, c = (p.fetch(ref.at[pl.ds(token, 1)], sizes) for ref in (terms.b, terms.c))
        return [column(terms.x, token), column(terms.dt, token), b, c, column(terms.gate, token)]

    def advance(first: Array, end: Array, state: Array) -> Array:
        def take(turn: Array | int, state: Array) -> Array:
            tokens = [first + turn * at_once + i for i in range(at_once)]
            # A token past the end repeats the last, which costs less than masking its loads. Its step is 0.
            loaded = [load(jnp.minimum(token, end - 1)) for token in tokens]
            for i, (token, (x, dt, b, c, gate)) in enumerate(zip(tokens, loaded, strict=True)):
                is_real, step = token < end if i else None, terms.step_of(dt, bias)
                step = step if is_real is None else step * is_real.astype(jnp.float32)
                state = jnp.exp2(step * rate) * state + (step * x) * b.astype(jnp.float32)
                y = spread(jnp.sum(state * c.astype(jnp.float32), 1), state)
                store = functools.partial(_store, p, token, is_real)
                terms.store_results(store, y if skip is None else y + skip * x, gate)
            return state

        turns = divide(end - first + at_once - 1, at_once)
        if at_once == 1 and isinstance(p, GpuProgram) and pieces.is_single:
            # Outside the loop, the first token's loads are in flight together with the state's.
            return lax.fori_loop(1, turns, take, take(0, state))
        return lax.fori_loop(0, turns, take, state)

    pieces.walk(p, advance, state)


def _store(p: Program, token: Array, is_real: Array | None, ref: Ref, tile: Array) -> None:
    store_column(p, ref, token, tile, is_real)
