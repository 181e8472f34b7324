"""Kernels that are wrong on purpose. A tool that does not report these would not report Gemel's either."""

import sys

import jax
import jax.numpy as jnp
import torch
import triton
import triton.language as tl
from jax.experimental.pallas import mosaic_gpu as plgpu
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from gemel.interop.contracts.checks import Result
from gemel.pallas_kernels.targets import dispatch
from gemel.torch_kernels import runtime
from gemel.torch_kernels.attention.streams import new_barriers
from gemel.torch_kernels.mla.producer import signal

from .arrivals import rewrite_when_compiling
from .tools import reports_flushed

SIZE = 128
BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


def pallas_overrun(x, out):
    out[0] = x[x[0]]


def pallas_race(x, out, word):
    warpgroup = jax.lax.axis_index("warpgroup")
    word[0] = x[0] + warpgroup  # Equal values would not be reported.
    out[warpgroup] = word[x[1] - SIZE]


@triton.jit
def triton_overrun(x):
    tl.store(x, tl.load(x + tl.load(x)))


@triton.jit
def triton_race(x):
    lane = tl.arange(0, 128)
    code: tl.constexpr = "{ .shared .b32 word; st.volatile.shared.b32 [word], $1; ld.volatile.shared.b32 $0, [word]; }"
    tl.store(x + lane, tl.inline_asm_elementwise(code, "=r,r", [lane], tl.int32, False, 1))


@gluon.jit
def gluon_race(x, PDL: gl.constexpr):
    # Words would be stored by `stmatrix`, which racecheck does not see.
    buffer = gl.allocate_shared_memory(gl.int8, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = (x, buffer, new_barriers(1, 1).index(0))
    gl.warp_specialize([(store_after_signal, shared), (load_after_wait, shared)], [4], [40])


@gluon.jit
def store_after_signal(x, buffer, stored):
    signal(stored)
    buffer.store(gl.load(x + gl.arange(0, 128, BY_THREAD)).to(gl.int8))


@gluon.jit
def load_after_wait(x, buffer, stored):
    mbarrier.wait(stored, 0)
    gl.store(x + 128 + gl.arange(0, 128, BY_THREAD), buffer.load(BY_THREAD))


def in_gluon(x):
    """Its arrival is rewritten as the real kernels' are, which must not blind racecheck."""
    with rewrite_when_compiling():
        runtime.launch(gluon_race, (1,), warps=4, registers=128, x=x)


def in_pallas(x, tool):
    """Launched as an op is. By JAX's own launch, racecheck reads the kernel's name from freed memory, and may crash."""

    def wrong(target, x):
        if tool == "memcheck":
            return plgpu.kernel(pallas_overrun, out_type=out)(x)
        threads = {"num_threads": 2, "thread_name": "warpgroup"}
        return plgpu.kernel(pallas_race, out_type=out, scratch_types=[plgpu.SMEM((1,), jnp.int32)], **threads)(x)

    out = jax.ShapeDtypeStruct((SIZE,), jnp.int32)
    return dispatch(wrong, (Result((SIZE,), "int32"),), x)


def main(tool, language):
    if language == "Pallas":
        # These kernels do not wait for the one before them.
        in_pallas(jnp.full(SIZE, SIZE).block_until_ready(), tool).block_until_ready()
    elif language == "Gluon":
        in_gluon(torch.arange(1, 1 + 2 * SIZE, dtype=torch.int32, device="cuda"))
    else:
        kernel = triton_overrun if tool == "memcheck" else triton_race
        kernel[(1,)](torch.full((SIZE,), SIZE, dtype=torch.int32, device="cuda"))


if __name__ == "__main__":
    with reports_flushed():
        main(*sys.argv[1:])
