"""The collectives on 2, 3 and 4 ranks: CPU devices in JAX, and processes over gloo in torch."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cases.compare import rounded_once, same_bits
from gemel.interop import reference
from gemel.interop.contracts import COLLECTIVES
from gemel.interop.vllm import REPLACES

from .table import BAD_CALLS, CALLS, SIZES, outcome

# The processes are started once.
pytestmark = pytest.mark.xdist_group("collectives")
each_size = pytest.mark.parametrize("ranks", SIZES)


def run_together(module, *arguments):
    """Start a process for each list of arguments, with no GPU in sight, and wait for them all."""
    local = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command, tests = [sys.executable, "-m", f"collectives.{module}"], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, *map(str, each)], cwd=tests, env=os.environ | local) for each in arguments]
    try:
        assert not any(process.wait(900) for process in processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def on_jax(tmp_path_factory):
    run_together("on_jax", [folder := tmp_path_factory.mktemp("jax")])
    return pickle.loads((folder / "jax").read_bytes())


@pytest.fixture(scope="module")
def on_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    run_together("on_torch", *([folder, rank] for rank in range(4)))
    found = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(4)]
    return {key: [each[key] for each in found if key in each] for key in found[-1]}


def expected(call, ranks):
    results = getattr(reference, call.op)(*call.by_argument(ranks), **dict(call.options))
    return [each if isinstance(each, tuple) else (each,) for each in results]


def expect_reference(call, ranks, found):
    compare = rounded_once if call.op == "sharded_qk_norm" else same_bits
    for results, wanted in zip(found, expected(call, ranks), strict=True):
        for got, want in zip(results, wanted, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            compare(got, want)


@each_size
@pytest.mark.parametrize("call", CALLS, ids=str)
@pytest.mark.parametrize("backend", ["on_jax", "on_torch"])
def test_every_rank_gets_the_references_result(backend, call, ranks, request):
    expect_reference(call, ranks, request.getfixturevalue(backend)[str(call), ranks])


@pytest.mark.parametrize("name", ["float32", "large_float32"])
def test_the_tables_sums_depend_on_their_order(name):
    [(terms,)] = [call.by_argument(3) for call in CALLS if str(call) == f"all_reduce.{name}"]
    assert not np.array_equal(reference.all_reduce(terms), reference.all_reduce(terms[::-1]))


@each_size
@pytest.mark.parametrize("call", BAD_CALLS, ids=str)
def test_a_bad_call_gets_the_same_error_everywhere(call, ranks, on_jax, on_torch):
    wanted = outcome(expected, call, ranks)
    assert call.error in str(wanted)
    assert {repr(error) for error in (on_jax[str(call), ranks], *on_torch[str(call), ranks])} == {repr(wanted)}


@each_size
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in COLLECTIVES for name in REPLACES[op]])
def test_vllms_name_gives_the_references_result(op, name, ranks, on_torch):
    expect_reference(next(call for call in CALLS if call.op == op), ranks, on_torch[name, ranks])


def test_a_small_sum_takes_one_exchange_and_a_large_one_moves_what_a_ring_does(on_jax, on_torch):
    assert (on_jax["small"][1], on_jax["large"][1]) == (["all_gather"], ["all_to_all", "all_gather"])
    assert (on_torch["small"], on_torch["large"]) == ([[4 * 32]] * 4, [[2**20, 2**20]] * 4)


@pytest.mark.parametrize("size", ["small", "large"])
def test_xla_keeps_the_roundings_on_both_sides_of_a_sum(size, on_jax):
    # Unrounded terms would give 1 + 2**-6, and an unrounded sum 2**-9 more than this.
    assert on_jax[size][0].tolist() == [1 + 2**-7]


def test_kernels_run_under_shard_maps_default_checks(on_jax):
    x, (normed, weight), claimed_replicated = on_jax["kernels"]
    rounded_once(weight, reference.rms_norm(reference.all_reduce(x[:, 0])[0]))
    rounded_once(normed, reference.rms_norm(x, weight))
    assert isinstance(claimed_replicated, ValueError) and "replicat" in str(claimed_replicated)
