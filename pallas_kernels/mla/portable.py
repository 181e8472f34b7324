"""The latent attention body that runs on every target."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ...interop.formats import FP8
from ...interop.plans.latent import E2M1, Piece
from ...interop.records import Record
from ..attention.softmax import Softmax
from ..cache.codes import from_fp8
from ..matmul.decoding import small_floats
from ..targets.base import Program, Ref, Target, divide, iota, spread
from ..targets.mosaic import MosaicGpu
from ..targets.sources import Keys, Strip, fold_source
from .problem import Problem, Refs
from .work import Work


def choose_tile(target: Target, tokens_per_sequence: int, heads: int) -> tuple[int, int, int]:
    """A program's rows, the keys in a block, and the most columns in a piece."""
    if isinstance(target, MosaicGpu):
        return 64, 64, 256
    if target.is_gpu:
        return 16, 16, 256
    # These targets move a token's heads together.
    return heads * max(min(tokens_per_sequence, 128 // heads), 1), 128, 512


def body(problem: Problem) -> Callable[..., None]:
    """The kernel for `problem`. Queries and sums are held piece by piece."""
    values = [piece for piece in problem.pieces if piece.first < problem.value_size]

    def latent_attention_kernel(p: Program, *arguments: Ref) -> None:
        work = Work.of(p, problem, Refs(*arguments))

        @pl.when(work.first_row < work.end_row)
        def _() -> None:
            queries, factor = [work.queries(p, each.first, each.width) for each in problem.pieces], work.score_factor()

            def attend(block: Keys, carry: tuple[Softmax, list[Array]]) -> tuple[Softmax, list[Array]]:
                (state, sums), tiles = carry, [_decoded(problem, block, piece) for piece in problem.pieces]
                products = sum(p.dot(*pair, transpose_b=True) for pair in zip(queries, tiles, strict=True))
                shape = (problem.plan.rows, problem.keys)
                seen = block.used(shape) if work.sequence is None else work.seen_in_sequence(block.first)
                weights, decay, state = state.advance(jnp.where(seen, products, -jnp.inf), factor)
                weights = weights.astype(problem.operands)
                return state, [own * spread(decay, own) + p.dot(weights, tiles[i]) for i, own in enumerate(sums)]

            state = work.first_state()
            sums = [jnp.zeros(query.shape, jnp.float32) for query in queries[: len(values)]]
            for source in work.sources:
                state, sums = fold_source(p, source, problem.keys, attend, (state, sums))
            factors = work.finish(p, state)
            for piece, own in zip(values, sums, strict=True):
                work.store(p, piece.first, piece.width, own, factors)

    return latent_attention_kernel


def _decoded(problem: Problem, block: Keys, piece: Piece) -> Array:
    """A piece of a block's rows, less any scale of the whole cache."""
    strip, record = problem.strips[0], problem.record
    if piece.stored == E2M1:
        pairs = block.read(strip, piece.width, lambda column: piece.start + (column >> 1)).astype(jnp.int32)
        tile = small_floats(pairs >> (iota(pairs.shape, 1) & 1) * 4 & 15, 4)
    elif record is not None and piece.stored != FP8:
        tile = _from_bytes(block, strip, piece.width, piece.stored, lambda column: piece.start + 2 * column)
    else:
        tile = block.read(strip, piece.width, piece.start)
        if tile.dtype == FP8 and problem.target.is_gpu:
            tile = tile.astype(jnp.float16)
        tile = from_fp8(tile, FP8) if piece.stored == FP8 else tile
    if record is not None and piece.scaled:
        tile *= _scales(record, block, problem.strips[-1], piece)
    return tile.astype(problem.operands)


def _scales(record: Record, block: Keys, strip: Strip, piece: Piece) -> Array:
    """Each code's scale, in its place."""
    field = record.scales

    def first_byte(column: Array) -> Array:
        return field.start + field.itemsize * record.scale_place(divide(piece.first + column, record.group))

    return _from_bytes(block, strip, piece.width, field.dtype, first_byte)


def _from_bytes(block: Keys, strip: Strip, width: int, dtype: str, first_byte: Callable[[Array], Array]) -> Array:
    """Elements of a record as float32. Those of uint8 are exponents."""

    def byte(place: int) -> Array:
        return block.read(strip, width, lambda column: first_byte(column) + place).astype(jnp.int32)

    size = jnp.dtype(dtype).itemsize
    bits = sum((byte(place) << 8 * place for place in range(1, size)), byte(0))
    if dtype == FP8:
        return from_fp8(bits, FP8)
    if dtype == "float16":
        return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)
    return lax.bitcast_convert_type(bits << (23 if dtype == "uint8" else 32 - 8 * size), jnp.float32)
