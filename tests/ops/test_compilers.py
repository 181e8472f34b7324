"""The ops under jax.jit, under torch.compile and in CUDA graphs, and how often they compile."""

import contextlib

import jax
import numpy as np
import pytest
import torch
import triton

from cases import SWEEPS
from cases.indices import INDEXED, indices_in
from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch, reference
from gemel.torch_kernels import runtime

from .harness import (
    NEED_XLA,
    THOROUGH,
    arrays_in,
    as_function,
    call,
    converted,
    expect_contract,
    expect_reference,
    jax_array,
    over,
    run,
    torch_tensor,
)

CAPTURED = list(dict.fromkeys([*THOROUGH, *INDEXED]))


@contextlib.contextmanager
def xla_compilations():
    compilations = []

    def record(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


@over(THOROUGH)
def test_jax_jit_compiles_once_for_any_data(case):
    jitted = jax.jit(as_function(pallas_kernels, case.op, case.build(0)))
    for seed, expected in ((0, 1), (1, 0)):
        arguments = case.build(seed)
        arrays = converted(arrays_in(arguments), jax_array)
        with xla_compilations() as compilations:
            results = jitted(arrays)
        assert len(compilations) == expected
        expect_reference(case, arguments, results)


@over(THOROUGH)
def test_eager_jax_compiles_nothing_for_new_data(case):
    run("jax", case.op, case.build(0))
    with xla_compilations() as compilations:
        run("jax", case.op, case.build(1))
    assert not compilations


@over(THOROUGH)
def test_torch_compile_takes_the_whole_op_once_for_any_data(case):
    torch.compiler.reset()
    compiled = torch.compile(getattr(torch_kernels, case.op), fullgraph=True)
    for seed, stance in ((0, "default"), (1, "fail_on_recompile")):
        arguments = case.build(seed)
        given = converted(arguments, torch_tensor)
        with torch.compiler.set_stance(stance):
            results = compiled(**given)
        expect_contract(case, arguments, given, results if isinstance(results, tuple) else (results,))


@pytest.mark.gpu
@over(CAPTURED)
def test_a_cuda_graph_replays_on_other_data_and_lengths(case):
    check_graph(case, torch_kernels)


@pytest.mark.gpu
@over(case for case in CAPTURED if case.op not in NEED_XLA)
def test_a_cuda_graph_captures_pallas(case):
    check_graph(case, for_torch(pallas_kernels))


def check_graph(case, ops):
    given = converted(arguments := case.build(0), torch_tensor)
    # As an engine captures. Some cases have the same lengths for every seed.
    for name in indices_in(arguments):
        given[name].zero_()
    call(ops, case.op, given)  # Kernels cannot load during a capture.
    graph = torch.cuda.CUDAGraph()
    # XLA's threads share this process, and must not void the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = call(ops, case.op, given)
    graph.replay()
    for arguments in map(case.build, (1, 2)):
        for name, array in arrays_in(arguments).items():
            given[name].copy_(torch_tensor(array))
        graph.replay()
        expect_contract(case, arguments, given, results)


@pytest.mark.no_gpu
@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
def test_all_batch_sizes_share_a_few_triton_kernels(sweep, monkeypatch):
    # What would be compiled is enough to count.
    monkeypatch.setattr(triton, "compile", lambda source, target, options: (source.hash(), str(options)))
    with runtime.compile_only(90) as compiled:
        for case in map(sweep.case_of_size, [*range(1, 34), *range(48, 301, 7)]):
            call(torch_kernels, case.op, converted(case.build(0), torch_tensor))
    assert 1 <= len(set(compiled)) <= sweep.kernels


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 72), (36, 128)])
def test_jit_takes_a_slice_at_any_address(shape):
    """XLA passes a slice of a round size in place, however its start is aligned."""
    rows = np.random.default_rng(0).standard_normal((70, 72), np.float32)
    normed = jax.jit(lambda rows: pallas_kernels.rms_norm(rows[3:67].reshape(shape)))(rows)
    np.testing.assert_allclose(normed, reference.rms_norm(rows[3:67].reshape(shape)), rtol=1e-5)
