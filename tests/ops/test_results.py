"""Each backend against the reference, on whatever device is here."""

import numpy as np
import pytest

from cases import CASES
from cases.compare import same_bits
from cases.data import is_poison, poison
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
    numpy_array,
    over,
    poisoned_allocations,
    run,
    torch_tensor,
)


def fused_slice(shape):
    """Like a slice of a fused projection: every axis has gaps, but rows are dense and aligned."""
    return [slice(1, 1 + size) for size in shape[:-1]] + [slice(16, 16 + shape[-1])], 16


def scattered(shape):
    """No stride is 1 and nothing is aligned."""
    return [slice(1, 1 + size) for size in shape[:-1]] + [slice(1, 1 + 3 * shape[-1], 3)], 1


def check_views(case, placement):
    """Run a case on views into poisoned tensors, which must stay poisoned around them."""
    surroundings = []

    def as_view(array):
        window, margin = placement(array.shape or (1,))
        whole = poison((*(axis.stop for axis in window[:-1]), window[-1].stop + margin), array.dtype)
        whole[*window] = array
        surroundings.append((tensor := torch_tensor(whole), window))
        return tensor[*window] if array.ndim else tensor[*window][0]

    with poisoned_allocations():
        check(case, torch_kernels, as_view)
    for tensor, window in surroundings:
        intact = is_poison(numpy_array(tensor))
        intact[*window] = True
        assert intact.all()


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
