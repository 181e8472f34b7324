"""Mosaic GPU, for Hopper. A program is one warpgroup of 128 threads, unless a body asks for more."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import mosaic_lists, mosaic_memory
from .base import Launch, Ref, Scalar, Target, next_power_of_2
from .gpu import Access, GpuProgram

WARPGROUP_AXIS = "warpgroup"
_THREADS, _LANES = 128, 32
_OPERAND_ALIGNMENT = 256


class MosaicProgram(GpuProgram):
    """All of a program's tiles share one layout, so they combine without moving between threads."""

    def __init__(self, ids: Sequence[Scalar], tile: tuple[int, int] | None, vector: int = 8) -> None:
        self.ids = ids
        self.layout: Any
        self.layout, self._unit = (plgpu.Layout.WGMMA, (64, 16)) if tile is None else _coalesced_layout(*tile, vector)

    def padded(self, shape: Sequence[int]) -> tuple[int, int]:
        rows, columns = (pl.cdiv(size, unit) * unit for size, unit in zip(shape, self._unit, strict=True))
        return rows, columns

    def gather(self, access: Access) -> Sequence[Array]:
        return mosaic_memory.gather(access, self.layout)

    def scatter(self, access: Access, tiles: Sequence[Array]) -> None:
        mosaic_memory.scatter(access, self.layout, tiles)

    def synchronize(self) -> None:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    def reduce(self, kind: Literal["sum", "max", "min"], tile: Array) -> Array:
        # Pallas would flatten the tile first, which its layout does not allow.
        scalar = plgpu.ShapeDtypeStruct((), tile.dtype, layout=plgpu.Layout.WG_SPLAT(()))

        @plgpu.inline_mgpu(arg_types=(self.layout, plgpu.RefType()), return_type=scalar)
        def across_warps(_: Any, tile: mgpu.FragmentedArray, scratch: Any) -> mgpu.FragmentedArray:
            return tile.reduce("add" if kind == "sum" else kind, (0, 1), scratch)

        return pl.run_scoped(lambda scratch: across_warps(tile, scratch), plgpu.SMEM((_THREADS // _LANES,), tile.dtype))

    def histogram(self, keys: Array, bins: int) -> Array:
        return mosaic_lists.histogram(self.layout, keys, bins)

    def prefix_sum(self, values: Array) -> Array:
        return mosaic_lists.prefix_sum(self.layout, values)

    def take(self, table: Array, index: Array) -> Array:
        return mosaic_lists.take(self.layout, table, index)

    def rank(self, keys: Array, bins: int) -> Array:
        return mosaic_lists.rank(self.layout, keys, bins)

    def dot(self, a: Array, b: Array, *, transpose_b: bool = False) -> Array:
        a_terms, b_terms = _tensor_core_terms(a), _tensor_core_terms(b)

        def multiply(total: Ref, *staged: Ref) -> Array:
            for ref, term in zip(staged, b_terms, strict=True):
                ref[...] = term
            plgpu.commit_smem()
            # Smallest products first. Those below float32's last bit are left out.
            for order in reversed(range(len(staged))):
                for a_term, ref in zip(a_terms, reversed(staged[: order + 1]), strict=False):
                    plgpu.wgmma(total, a_term, ref.transpose((1, 0)) if transpose_b else ref)
            return total[...]

        total = plgpu.WGMMAAccumulatorRef((a.shape[0], b.shape[0 if transpose_b else 1]), jnp.float32)
        return pl.run_scoped(multiply, total, *(swizzled(b.shape, term.dtype) for term in b_terms))


@dataclasses.dataclass(frozen=True)
class MosaicGpu(Target):
    """Every launch is a programmatic dependent one: it sets itself up while the kernel before it still runs."""

    warpgroups: int = 1
    # The shared memory that Pallas keeps for reductions across warps.
    reduction_bytes: int = 2048
    # Whether the body calls `await_inputs` itself. Until then it may only prefetch.
    early_start: bool = False

    is_gpu = True

    def admit(self, argument: Array) -> Array:
        """XLA hands a kernel a slice where it lies, but Mosaic GPU refuses an address that is not aligned.

        A barrier makes XLA copy the slice, and costs nothing otherwise. A cache of aligned pages goes without, since
        it may be one layer of a stack that must not be copied.
        """
        if argument.ndim == 4 and math.prod(argument.shape[1:]) * argument.dtype.itemsize % _OPERAND_ALIGNMENT == 0:
            return argument
        return lax.optimization_barrier(argument)

    def _run(self, launch: Launch) -> Sequence[Any]:
        names = tuple(f"axis{axis}" for axis in range(len(launch.grid)))
        itemsizes = {block.array.dtype.itemsize for block in (*launch.inputs, *launch.outputs)}
        vector = 16 if itemsizes == {1} else 8

        def call(results: list[Ref]) -> None:
            def kernel(*operands: Ref) -> None:
                if not self.early_start:
                    await_inputs()
                program = MosaicProgram([lax.axis_index(name) for name in names], launch.tile, vector)
                program.run(launch, [*operands, *results])

            plgpu.kernel(
                kernel,
                # Mosaic GPU makes the last axis CUDA's first, the only one that may pass 65,535.
                grid=launch.grid[::-1],
                grid_names=names[::-1],
                num_threads=self.warpgroups if self.warpgroups > 1 else None,
                thread_name=WARPGROUP_AXIS if self.warpgroups > 1 else None,
                kernel_name=launch.body.__name__,
                compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=self.reduction_bytes),
            )(*launch.operands)

        return pl.run_state(call)(launch.buffers(fresh=lax.empty))


def await_inputs() -> None:
    """Wait for the previous kernel's writes, then let the next kernel set itself up while this one runs."""
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()


def swizzled(shape: Sequence[int], dtype: Any) -> Any:
    """Shared memory that the tensor cores can read, with the widest swizzle that its rows allow."""
    bits = 8 * jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * bits)
    transforms = (plgpu.TilingTransform((8, 8 * swizzle // bits)), plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(tuple(shape), dtype, transforms=transforms)


def swizzled_type(ref: Ref) -> Any:
    """How `inline_mgpu` must take memory that `swizzled` describes."""
    return plgpu.RefType(swizzled(ref.shape, ref.dtype).transforms)


def _coalesced_layout(rows: int, columns: int, vector: int) -> tuple[Any, tuple[int, int]]:
    """Give each thread up to `vector` adjacent elements, and adjacent threads the next. Also returns the unit tile."""
    # Layout inference fails on a single column.
    rows, columns = next_power_of_2(rows), next_power_of_2(max(columns, 2))
    vector = min(vector, columns, max(rows * columns // _THREADS, 1))
    across = min(_THREADS, columns // vector)
    unit = (_THREADS // across, across * vector)
    warp = (max(_LANES // across, 1), min(across, _LANES) * vector)
    tiling = plgpu.Tiling((unit, warp, (vector,)))
    layout = mgpu.TiledLayout(tiling, (-5, -4), (-3, -2), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim), unit


def _tensor_core_terms(tile: Array) -> list[Array]:
    """16-bit tiles that sum to `tile`. The tensor cores have no true float32, but three bfloat16 hold one exactly."""
    if tile.dtype != jnp.float32:
        return [tile]
    terms = []
    for _ in range(3):
        terms.append(tile.astype(jnp.bfloat16))
        tile -= terms[-1].astype(jnp.float32)
    return terms
