"""Offsets past 2^31 and grids past 65,535: a small case at the far end of huge arrays must keep its results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from cases import HUGE
from gemel import pallas_kernels, torch_kernels
from gemel.interop.contracts import CONTRACTS

from .harness import arrays_in, call, converted, expect_reference, jax_array, torch_tensor

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("huge", HUGE, ids=str)]


def shifted(huge, arguments):
    """Negative indices stay as they are, and those that overflow become negative: both still point at nothing."""
    return {
        name: np.where(array < 0, array, array + np.int32(huge.shift[name])) if name in huge.shift else array
        for name, array in arrays_in(arguments).items()
    }


def last_rows(ops, huge, arguments, arrays, prepend):
    """Put the filler in front of `arrays`, call the op, and return the rows that belong to the small case."""
    filled = {}
    for name, rows in huge.filler.items():
        axis = huge.axis.get(name, 0)
        filled[name] = prepend(arrays[name].swapaxes(0, axis), rows, huge.fill.get(name, 0)).swapaxes(0, axis)
    results = call(ops, huge.case.op, arguments | arrays | filled)
    small = CONTRACTS[huge.case.op](**arguments)
    return [described and result[-described.shape[0] :] for result, described in zip(results, small, strict=True)]


def prepend_in_jax(array, rows, value):
    return jnp.pad(array, [(rows, 0)] + [(0, 0)] * (array.ndim - 1), constant_values=value)


def prepend_in_torch(tensor, rows, value):
    whole = tensor.new_full((rows + len(tensor), *tensor.shape[1:]), value)
    whole[rows:] = tensor
    return whole


@pytest.fixture(scope="module")
def one_region():
    """JAX keeps every region that it grows by. Grown in steps, they would leave torch too little of an 80 GB card."""
    jnp.zeros((2**15, 2**20), jnp.uint8).block_until_ready()


# A group runs on one worker, so only one process of each kind ever holds these gigabytes.
@pytest.mark.xdist_group("huge_jax")
@pytest.mark.usefixtures("one_region")
def test_pallas(huge):
    arguments = huge.case.build(0)
    # Inside one jit, the huge buffers are updated in place.
    jitted = jax.jit(lambda arrays: last_rows(pallas_kernels, huge, arguments, arrays, prepend_in_jax))
    expect_reference(huge.case, arguments, jitted(converted(shifted(huge, arguments), jax_array)))


@pytest.mark.xdist_group("huge_torch")
def test_triton(huge):
    arguments = huge.case.build(0)
    tensors = converted(shifted(huge, arguments), torch_tensor)
    expect_reference(huge.case, arguments, last_rows(torch_kernels, huge, arguments, tensors, prepend_in_torch))
    torch.cuda.empty_cache()
