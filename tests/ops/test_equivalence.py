"""The backends against each other through DLPack, and each one called with the other's arrays."""

import jax

from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_jax, for_torch, to_jax, to_torch

from .harness import (
    THOROUGH,
    arrays_in,
    as_function,
    call,
    check,
    converted,
    expect_reference,
    expect_same,
    jax_array,
    over,
    torch_tensor,
)


@over(THOROUGH)
def test_the_backends_agree(case):
    arguments = case.build(0)
    # Each backend is fed from the other's framework, and has arrays of its own to overwrite.
    pallas = call(pallas_kernels, case.op, converted(arguments, lambda array: to_jax(torch_tensor(array))))
    triton = call(torch_kernels, case.op, converted(arguments, lambda array: to_torch(jax_array(array))))
    expect_same(case, [None if each is None else to_torch(each) for each in pallas], triton)
    expect_same(case, [None if each is None else to_jax(each) for each in triton], pallas)


@over(THOROUGH)
def test_pallas_on_torch_tensors(case):
    check(case, for_torch(pallas_kernels), torch_tensor)


@over(THOROUGH)
def test_triton_on_jax_arrays(case):
    check(case, for_jax(torch_kernels), jax_array)


@over(THOROUGH)
def test_triton_under_jax_jit(case):
    jitted = jax.jit(as_function(for_jax(torch_kernels), case.op, case.build(0)))
    for arguments in map(case.build, (0, 1)):
        expect_reference(case, arguments, jitted(converted(arrays_in(arguments), jax_array)))
