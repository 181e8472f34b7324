"""One interface on every backend: names, signatures, errors, and what importing does."""

import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from cases import BAD_CALLS, HUGE, SWEEPS
from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch, reference
from gemel.interop.contracts import CONTRACTS
from gemel.interop.vllm import VllmOps

from .harness import BACKENDS, THOROUGH, TORCH_DEVICE, call, run


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("backend", [reference, pallas_kernels, torch_kernels], ids=lambda module: module.__name__)
@pytest.mark.parametrize("op", CONTRACTS)
def test_an_op_has_its_contracts_signature(op, backend):
    assert parameters(getattr(backend, op)) == parameters(CONTRACTS[op])
    assert getattr(backend, op).__doc__


def test_every_op_is_in_every_table():
    assert {case.op for case in THOROUGH} == set(CONTRACTS)
    assert {bad.case.op for bad in BAD_CALLS} == set(CONTRACTS)
    assert {huge.case.op for huge in HUGE} == set(CONTRACTS)
    assert {sweep.case_of_size(1).op for sweep in SWEEPS} == set(CONTRACTS)


@pytest.mark.parametrize("bad", BAD_CALLS, ids=str)
def test_a_bad_call_gets_the_same_error_everywhere(bad):
    arguments = bad.case.build(0) | bad.changes
    with pytest.raises(bad.error, match=re.escape(bad.message)) as expected:
        call(reference, bad.case.op, arguments)
    for backend in BACKENDS:
        with pytest.raises(bad.error) as raised:
            run(backend, bad.case.op, arguments)
        assert str(raised.value) == str(expected.value)


def test_a_numpy_slot_past_int32_writes_nothing():
    row, cache = np.ones((1, 1, 16), np.float32), np.zeros((1, 16, 1, 16), np.float32)
    assert not np.any(pallas_kernels.write_cache(row, row, cache, cache, np.array([2**32 + 3])))


@pytest.mark.parametrize("backend", [torch_kernels, for_torch(pallas_kernels)], ids=["triton", "pallas"])
def test_torch_ops_refuse_an_expanded_output_and_tell_autograd_of_a_write(backend):
    x, residual, weight = (torch.ones(2, 8, device=TORCH_DEVICE) for _ in range(3))
    with pytest.raises(ValueError, match="out is overwritten, so it must not be expanded"):
        backend.rms_norm(x, out=residual[0].expand(2, 8))
    loss = (weight.requires_grad_() * residual).sum()
    backend.add_rms_norm(x, residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_pallas_ops_name_the_bridge_when_given_to_torch_code():
    with pytest.raises(TypeError, match="for_torch"):
        pallas_kernels.rms_norm(torch.ones(2, 8))
    with pytest.raises(TypeError, match="for_torch"):
        VllmOps(pallas_kernels)


IMPORTS = {
    "neither": """
        import gemel.interop, gemel.interop.reference, gemel.models
        assert not {"jax", "torch", "triton"} & set(sys.modules)
    """,
    "jax": """
        from gemel import pallas_kernels
        import jax._src.xla_bridge
        assert not jax._src.xla_bridge.backends_are_initialized()
        pallas_kernels.rms_norm(jax.numpy.ones((2, 128))).block_until_ready()
        assert not {"torch", "triton"} & set(sys.modules)
    """,
    "torch": """
        from gemel import torch_kernels
        import gemel.interop.vllm, torch
        assert not torch.cuda.is_initialized()
        torch_kernels.rms_norm(torch.ones(2, 128, device="cuda" if torch.cuda.is_available() else "cpu"))
        assert "jax" not in sys.modules
    """,
}


@pytest.mark.parametrize("framework", IMPORTS)
def test_importing_starts_no_device_and_no_other_framework(framework):
    subprocess.run([sys.executable, "-c", "import sys\n" + inspect.cleandoc(IMPORTS[framework])], check=True)
