"""What an op allocates on Hopper, and how many programs it starts, at ten times the batch. Nothing runs."""

import functools
import math

import jax
import pytest

from cases import SWEEPS
from gemel import pallas_kernels, torch_kernels

from .harness import arrays_in, as_function, call, converted, torch_tensor
from .scratch import allocated_by_pallas, allocated_by_triton, launched_by_triton

pytestmark = pytest.mark.no_gpu
# A smaller batch does not fill the device, and its keys are split among more programs the longer they are.
SIZES = (2560, 25600)
# These sweeps have a cache or a table of fixed size.
SMALLER = dict.fromkeys(("rope_and_cache", "write_cache", "unswizzle_scales"), (30, 300))
# Sizes are rounded up to tiles and powers of two.
SLACK = 1.6


@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
def test_memory_and_programs_grow_no_faster_than_the_arrays(sweep):
    later_axes = []

    def costs(size):
        case = sweep.case_of_size(size)
        arguments = case.build(0)
        arrays, function = arrays_in(arguments), as_function(pallas_kernels, case.op, arguments)
        job = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves((arrays, jax.eval_shape(function, arrays))))
        in_pallas, grids = allocated_by_pallas(function, arrays)
        on_torch = functools.partial(call, torch_kernels, case.op), converted(arguments, torch_tensor)
        in_triton = allocated_by_triton(*on_torch)
        later_axes.append(
            [max(math.prod(grid[1:]) for grid in each) for each in (grids, launched_by_triton(*on_torch))]
        )
        # A small call may need no scratch, and leave processors idle.
        return job, max(in_pallas, job), max(in_triton, job), max(sum(map(math.prod, grids)), 132)

    sizes = SMALLER.get(sweep.case_of_size(1).op, SIZES)
    job, *others = (large / small for small, large in zip(*map(costs, sizes), strict=True))
    assert max(others) <= SLACK * max(job, 10)
    # Only a grid's first axis may pass 65,535, so the others must not grow at all.
    assert all(large <= small for small, large in zip(*later_axes, strict=True))
