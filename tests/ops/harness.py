"""Takes a case's NumPy arguments to a backend, and judges what comes back. It uses none of Gemel's bridges."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from cases import CASES
from cases.compare import same_bits
from gemel import pallas_kernels, torch_kernels
from gemel.interop import reference
from gemel.interop.contracts import CONTRACTS
from gemel.interop.contracts.checks import dtype_name

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THOROUGH = [case for case in CASES if case.thorough]
# Called from torch, these Pallas ops compute outside their kernels.
NEED_XLA = {"latent_prefill", "chunked_delta_rule", "prepare_delta_chunks", "walk_delta_chunks"}


def over(cases):
    """Run a test once for each of these cases."""

    def marks(case):
        # A case's tests share a worker, and so the kernels that the first of them compiles.
        yield pytest.mark.xdist_group(str(case))
        if case.gpu:
            yield pytest.mark.gpu

    return pytest.mark.parametrize("case", [pytest.param(case, marks=[*marks(case)]) for case in cases], ids=str)


def arrays_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def converted(arguments, convert):
    """Convert every array. One that is passed under two names stays one."""
    distinct = {id(array): array for array in arrays_in(arguments).values()}
    done = {key: convert(array) for key, array in distinct.items()}
    return {name: done.get(id(value), value) for name, value in arguments.items()}


def jax_array(array):
    return jnp.array(array)


def torch_tensor(array):
    as_integers = torch.tensor(array.view(f"int{8 * array.itemsize}"), device=TORCH_DEVICE)
    return as_integers.view(getattr(torch, array.dtype.name))


def numpy_array(array):
    if isinstance(array, torch.Tensor):
        as_integers = array.view(getattr(torch, f"int{8 * array.itemsize}"))
        return as_integers.cpu().numpy().view(dtype_name(array)).copy()
    return np.array(array)


BACKENDS = {"jax": (pallas_kernels, jax_array), "torch": (torch_kernels, torch_tensor)}


def call(ops, op, arguments):
    """Call as users do, arrays by position and options by keyword. Always returns a tuple."""
    bound = inspect.signature(CONTRACTS[op]).bind(**arguments)
    results = getattr(ops, op)(*bound.args, **bound.kwargs)
    return results if isinstance(results, tuple) else (results,)


def as_function(ops, op, arguments):
    """The call as a function of a dict of its arrays, for a compiler. The options are closed over."""
    return lambda arrays: call(ops, op, arguments | arrays)


def run(backend, op, arguments):
    """NumPy in, NumPy out."""
    ops, convert = BACKENDS[backend]
    return [
        result if result is None else numpy_array(result) for result in call(ops, op, converted(arguments, convert))
    ]


def expect_same(case, results, wanted):
    for compare, got, want in zip(case.compare, results, wanted, strict=True):
        if want is None:
            assert got is None
        else:
            assert (tuple(got.shape), dtype_name(got)) == (tuple(want.shape), dtype_name(want))
            compare(numpy_array(got), numpy_array(want))


def expect_reference(case, arguments, results):
    expect_same(case, results, call(reference, case.op, arguments))


def expect_contract(case, arguments, given, results):
    """The reference's results; inputs as they were; and in torch, each overwritten tensor returned itself."""
    expect_reference(case, arguments, results)
    overwritten = set()
    for described, result in zip(CONTRACTS[case.op](**arguments), results, strict=True):
        if described and described.buffer:
            overwritten.add(id(given[described.buffer]))
            assert isinstance(result, jax.Array) or result is given[described.buffer]
    for name, array in arrays_in(arguments).items():
        if id(given[name]) not in overwritten:
            # JAX narrows int64.
            same_bits(numpy_array(given[name]).astype(array.dtype), array)


def check(case, ops, convert):
    """Run a case on `ops`, with arrays made by `convert`."""
    arguments = case.build(0)
    given = converted(arguments, convert)
    expect_contract(case, arguments, given, call(ops, case.op, given))


@contextlib.contextmanager
def poisoned_allocations():
    """Make torch fill what it allocates with NaN, which it does in its deterministic mode."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
