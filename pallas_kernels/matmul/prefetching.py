"""Kernels that call their weights into L2 while the kernel before them still runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..targets.base import Launch, Ref
from ..targets.mosaic import WARPGROUP_AXIS, MosaicGpu, MosaicProgram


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
