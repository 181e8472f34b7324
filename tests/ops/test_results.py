"""Each backend against the reference, on whatever device is here."""

import numpy as np
import pytest

from cases import CASES
from cases.compare import same_bits
from gemel import pallas_kernels, torch_kernels
from gemel.interop import reference
from gemel.interop.contracts import CONTRACTS
from gemel.pallas_kernels import targets

from .harness import (
    BACKENDS,
    THOROUGH,
    arrays_in,
    call,
    check,
    jax_array,
    over,
    poisoned_allocations,
    run,
    torch_tensor,
)
from .views import check_views, fused_slice, scattered


@over(CASES)
def test_pallas(case):
    check(case, pallas_kernels, jax_array)


@pytest.mark.gpu
@over(case for case in CASES if case.thorough or case.gpu)
def test_pallas_as_on_older_gpus(case):
    with targets.use("triton"):
        check(case, pallas_kernels, jax_array)


@over(case for case in CASES if not case.gpu)
def test_triton_on_slices(case):
    check_views(case, fused_slice)


@over(THOROUGH)
def test_triton_on_scattered_views(case):
    check_views(case, scattered)


@over(case for case in CASES if case.thorough or case.gpu)
def test_triton_on_dense_tensors(case):
    with poisoned_allocations():
        check(case, torch_kernels, torch_tensor)


@pytest.mark.parametrize("backend", BACKENDS)
@over(THOROUGH)
def test_a_call_leaves_nothing_for_the_next(case, backend):
    first, _, again = (run(backend, case.op, case.build(seed)) for seed in (0, 1, 0))
    for got, want in zip(again, first, strict=True):
        if got is not None or want is not None:
            same_bits(got, want)


@over(THOROUGH)
def test_the_reference_only_reads_its_arguments(case):
    arguments = case.build(0)
    arrays = arrays_in(arguments).values()
    for array in arrays:
        array.flags.writeable = False
    for result, described in zip(call(reference, case.op, arguments), CONTRACTS[case.op](**arguments), strict=True):
        if described is None:
            assert result is None
            continue
        assert (result.shape, result.dtype.name) == (described.shape, described.dtype)
        assert not any(np.shares_memory(result, array) for array in arrays)
