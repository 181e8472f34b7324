"""Mamba-2 on the tensor cores. A program walks one head's chunks with its state in registers, so there is no scratch.

This body runs on every target.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ....interop.contracts.mamba import Sizes
from ....interop.polynomials import LOG2_E
from ...targets.base import Listed, Program, Ref, Target, divide, iota
from ...targets.mosaic import MosaicGpu
from ...targets.products import for_products
from ...targets.transposed import load_columns
from ...targets.triton import TritonProgram
from . import hopper
from .decays import Decays, across, down
from .pieces import Pieces, Plan
from .terms import Terms

# A GPU's program takes as many rows of the state as a chunk has tokens.
_CHUNK = 64
# The shortest side of a product in Pallas-Triton. It has no tensor cores for float32, where a short chunk is less work.
_LEAST = 16


def scan(target: Target, sizes: Sizes, dtype: jnp.dtype) -> Plan:
    """One launch, whatever the lengths."""
    if isinstance(target, MosaicGpu) and hopper.supports(sizes, dtype):
        return Plan(hopper.by_chunks, hopper.CHUNK, None)
    chunk = _LEAST if target.is_gpu and dtype == jnp.float32 and not isinstance(target, MosaicGpu) else _CHUNK
    return Plan(functools.partial(_by_chunks, chunk), chunk if target.is_gpu else sizes.head_size, None)


def _by_chunks(chunk: int, p: Program, terms: Terms, pieces: Pieces) -> None:
    p = for_products(p) if isinstance(p, TritonProgram) else p
    (_, rows), dtype, square = terms.x.shape, terms.x.dtype, (chunk, chunk)

    def parameter(ref: Ref | None, shape: tuple[int, int]) -> Any:
        return None if ref is None else p.fetch(ref, shape).astype(jnp.float32)

    def turned(vector: Array) -> Array:
        """From an entry for each row to one for each column."""
        return jnp.sum(jnp.where(iota(square, 0) == iota(square, 1), down(vector, square), 0), 0)

    rate = jnp.max(parameter(terms.a, square), 1) * LOG2_E
    bias, skip = parameter(terms.dt_bias, square), parameter(terms.skip, (chunk, rows))

    def advance(first: Array, end: Array, state: Array) -> Array:
        def take(turn: Array, state: Array) -> Array:
            tokens = Listed(None, first + turn * chunk, chunk, end)
            x, b, c = (p.load_listed(ref, tokens) for ref in (terms.x, terms.b, terms.c))
            gate = None if terms.gate is None else p.load_listed(terms.gate, tokens)
            steps = terms.step_of(p.load_listed(terms.dt, tokens, chunk), bias)
            steps = jnp.max(jnp.where(tokens.first + iota(square, 0) < end, steps, 0), 1)
            decays = Decays.of(steps, across(turned(steps), square), rate)

            weights = p.dot(c, b, transpose_b=True) * decays.between(across(turned(decays.elapsed), square))
            y = p.dot(c, state.astype(dtype), transpose_b=True) * down(jnp.exp2(decays.elapsed), x.shape)
            y += p.dot(weights.astype(dtype), x)
            y = y if skip is None else y + skip * x.astype(jnp.float32)
            terms.store_results(lambda ref, tile: p.store_listed(ref, tokens, tile), y, gate)

            added = load_columns(p, terms.x, tokens.first, end, (rows, chunk))
            added *= across(turned(decays.remaining), added.shape)
            kept = jnp.exp2(decays.total)
            kept = down(kept, state.shape) if rows == chunk else kept[0]
            return state * kept + p.dot(added.astype(dtype), b)

        return lax.fori_loop(0, divide(end - first + chunk - 1, chunk), take, state)

    pieces.walk(p, advance, pieces.start(p))
