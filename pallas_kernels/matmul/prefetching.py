"""Kernels that call their weights into L2 while the kernel before them still runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets import mosaic_threads as threads
from ..targets.base import Launch, Ref
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram
from ..targets.mosaic_threads import Place


@dataclasses.dataclass(frozen=True)
class EarlyStart(MosaicGpu):
    """For a body with a flat grid that calls `await_inputs` itself. Until then it may only prefetch."""

    def _run(self, launch: Launch) -> Sequence[Any]:
        def call(results: list[Ref]) -> None:
            plgpu.kernel(
                lambda *refs: MosaicProgram([lax.axis_index("program")], launch.tile).run(launch, [*refs, *results]),
                grid=launch.grid,
                grid_names=("program",),
                num_threads=self.warpgroups if self.warpgroups > 1 else None,
                thread_name=WARPGROUP_AXIS if self.warpgroups > 1 else None,
                kernel_name=launch.body.__name__,
                compiler_params=plgpu.CompilerParams(approx_math=True),
            )(*launch.operands)

        return pl.run_state(call)(launch.buffers(fresh=lax.empty))


def await_inputs() -> None:
    """Wait for the previous kernel's writes, then let the next kernel set itself up while this one runs."""
    plgpu.griddepcontrol_wait()
    plgpu.griddepcontrol_launch_dependents()


def prefetch_bytes(p: MosaicProgram, first: Place, count: Array, grain: int) -> None:
    """Call a multiple of 16 bytes into L2, or none."""
    if grain <= 128:
        threads.prefetch(p, first, count > 0)
    else:
        threads.instruction(p, "@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", [first, jnp.minimum(count, grain), count > 0])
