"""Running a tile's queries past one block of keys. With keys as rows, the sum over heads stays within four threads."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...interop.formats import FP8
from ..cache.codes import from_fp8
from ..targets import mosaic_rows
from ..targets.base import Program, Ref, iota
from ..targets.gpu import Access, GpuProgram
from ..targets.mosaic import MosaicProgram, swizzled
from .pages import PagedKeys, PlainKeys, Shape

type Keys = PagedKeys | PlainKeys
# Given a token and a function that returns its `[keys, heads]` products. What it loads first overlaps with them.
type Finish = Callable[[Array, Callable[[], Array]], None]

_SWIZZLE_BYTES, _STAGES = 128, 2


def suits_hopper(q: Array) -> bool:
    """Whether the tensor cores can read these queries as the copy engine leaves them."""
    _, heads, size = q.shape
    return q.dtype != jnp.float32 and size * q.dtype.itemsize % _SWIZZLE_BYTES == 0 and heads % 16 == 0


def portably(
    p: Program, q: Ref, keys: Keys, first: Array, tokens: tuple[Array, Array], shape: Shape, finish: Finish
) -> None:
    """On any target. fp8 is multiplied as bfloat16."""
    (_, heads, size), dtype = q.shape, jnp.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    if shape[1] == 1:  # A TPU's product with one column does not lower for 16-bit floats.
        dtype = jnp.float32
    width = p.padded((shape[0], size))[1] if isinstance(p, GpuProgram) else size
    block = _as_floats(keys.values(p, first, (shape[0], width)), dtype)

    def multiply(token: Array) -> Array:
        if isinstance(p, GpuProgram):
            head, column = iota((shape[1], width), 0), iota((shape[1], width), 1)
            inside = (head < heads) & (column < size) if (heads, size) != head.shape else None
            [queries] = p.gather(
                Access(q.ref, (shape[1], width), (token, head, column), inside, 16 // q.dtype.itemsize, 1)
            )
        else:
            queries = p.fetch(q.at[token], (heads, size))
        return p.dot(block, _as_floats(queries, dtype), transpose_b=True)

    pl.loop(*tokens)(lambda token: finish(token, lambda: multiply(token)))


def on_hopper(
    p: Program, q: Ref, keys: Keys, first: Array, tokens: tuple[Array, Array], shape: Shape, finish: Finish
) -> None:
    """The keys stay in shared memory, and the copy engine brings each token's queries ahead of their turn."""
    (_, heads, size), (begin, stop), vector = q.shape, tokens, 16 // q.dtype.itemsize
    loader = MosaicProgram((), (shape[0], _SWIZZLE_BYTES // q.dtype.itemsize), vector)

    def stream(block: Ref, ring: Ref, arrived: Ref) -> None:
        def slot_of(token: Array) -> Array:
            return lax.rem(token - begin, _STAGES)

        def fetch(token: Array) -> None:
            plgpu.copy_gmem_to_smem(q.ref.at[token], ring.at[slot_of(token)], arrived.at[slot_of(token)])

        def take_turn(token: Array, products: Ref) -> None:
            plgpu.barrier_wait(arrived.at[slot_of(token)])
            plgpu.wgmma(products, block, ring.at[slot_of(token)].transpose((1, 0)))
            finish(token, lambda: products[...])
            pl.when(token + _STAGES < stop)(lambda: fetch(token + _STAGES))

        pl.loop(begin, jnp.minimum(begin + _STAGES, stop))(fetch)
        values = keys.values(loader, first, (shape[0], size))
        if values.dtype == jnp.uint8:
            values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
        mosaic_rows.stage(
            loader, block, jnp.int32(0), values if values.dtype == q.dtype else values.astype(jnp.float32)
        )
        plgpu.commit_smem()

        @pl.loop(begin, stop)
        def _(token: Array) -> None:
            pl.run_scoped(lambda products: take_turn(token, products), plgpu.WGMMAAccumulatorRef(shape, jnp.float32))

    buffers = swizzled((shape[0], size), q.dtype), swizzled((_STAGES, heads, size), q.dtype)
    pl.run_scoped(stream, *buffers, plgpu.Barrier(num_barriers=_STAGES))


def _as_floats(tile: Array, dtype: jnp.dtype) -> Array:
    return (from_fp8(tile, FP8) if tile.dtype.itemsize == 1 else tile).astype(dtype)
