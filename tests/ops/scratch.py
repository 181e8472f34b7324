"""What a call would allocate on Hopper, found without running it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import torch

from gemel import pallas_kernels, torch_kernels
from gemel.pallas_kernels.targets.mosaic import MosaicGpu
from gemel.torch_kernels import runtime


def allocated_by_pallas(function, *arrays):
    """The bytes of the new results of every kernel, and each kernel's grid."""
    grids, sizes = [], []

    def fresh(shape, dtype):
        array = jnp.zeros(shape, dtype)
        sizes.append(array.nbytes)
        return array

    def record(_, launch):
        grids.append(launch.grid)
        return launch.buffers(fresh=fresh)

    with mock.patch.object(MosaicGpu, "_run", record), pallas_kernels.targets.use("mosaic_gpu"):
        jax.jit(function).lower(*arrays)
    return sum(sizes), grids


def allocated_by_triton(function, *tensors):
    """The bytes of every tensor that is made."""
    with runtime.compile_only(90), mock.patch("triton.compile"), torch.profiler.profile(profile_memory=True) as profile:
        function(*tensors)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def launched_by_triton(function, *tensors):
    """Each kernel's grid."""
    hopper = runtime.Device(capability=90, processors=132)
    with mock.patch.object(runtime, "_INTERPRETER", hopper), mock.patch.object(runtime, "interpret") as interpret:
        function(*tensors)
    return [launch.args[1] for launch in interpret.call_args_list]


def allocated(backend, op, shapes, **options):
    """The same for an op whose arrays have these pairs of a shape and a dtype."""
    if backend == "jax":
        arrays = (jax.ShapeDtypeStruct(*each) for each in shapes)
        return allocated_by_pallas(functools.partial(getattr(pallas_kernels, op), **options), *arrays)[0]
    tensors = (torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in shapes)
    return allocated_by_triton(functools.partial(getattr(torch_kernels, op), **options), *tensors)
