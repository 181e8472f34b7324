"""What one device can show of the collectives: their interface, their kernels on each target, and NCCL."""

import inspect

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from ops.harness import TORCH_DEVICE, numpy_array, torch_tensor
from ops.test_absent_hardware import LOWERINGS
from ops.test_interface import parameters

from cases.compare import same_bits
from cases.data import BF16, F32
from gemel import pallas_kernels, torch_kernels
from gemel.interop import reference
from gemel.interop.contracts import COLLECTIVES
from gemel.pallas_kernels import targets
from gemel.torch_kernels import runtime
from gemel.torch_kernels.collectives import _sum_in_order

from .table import BAD_CALLS, CALLS, terms
from .test_ranks import expect_reference

FIRST_CALLS = [next(call for call in CALLS if call.op == op) for op in COLLECTIVES]
NORMS = [call for call in CALLS if call.op == "sharded_qk_norm" and call.name != "empty"]


@pytest.fixture(scope="module")
def group():
    """A world of one: over NCCL where there is a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for engine in ("GLOO", "NCCL"):
            patch.setenv(f"{engine}_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "nccl" if TORCH_DEVICE == "cuda" else "gloo", store=dist.HashStore(), world_size=1, rank=0
        )
        yield dist.group.WORLD
        dist.destroy_process_group()


def as_function(ops, call, group):
    def function(*arrays):
        results = getattr(ops, call.op)(*arrays, group=group, **dict(call.options))
        return results if isinstance(results, tuple) else (results,)

    return function


def on_mesh(call, mesh, **options):
    specs = {"in_specs": jax.P("ranks"), "out_specs": jax.P("ranks")}
    return jax.jit(jax.shard_map(as_function(pallas_kernels, call, "ranks"), mesh=mesh, **specs, **options))


def expect_alone(call, results):
    expect_reference(call, 1, [list(map(numpy_array, results))])


@pytest.mark.parametrize("op", COLLECTIVES)
def test_an_op_has_its_contracts_signature_and_is_in_the_tables(op):
    for backend in (pallas_kernels, torch_kernels):
        assert op in backend.__all__
        assert parameters(getattr(backend, op)) == parameters(COLLECTIVES[op])
    assert all(f"\n    {name}: " in inspect.getdoc(COLLECTIVES[op]) for name, *_ in parameters(COLLECTIVES[op]))
    assert op in {call.op for call in BAD_CALLS}


def test_a_group_of_the_wrong_kind_is_refused():
    with pytest.raises(ValueError, match=r"group must name a mesh axis of the jax\.shard_map"):
        pallas_kernels.all_reduce(np.ones(2, F32), group="ranks")
    with pytest.raises(TypeError, match=r"group must be a torch\.distributed\.ProcessGroup"):
        torch_kernels.all_reduce(torch.ones(2), group="ranks")


@pytest.mark.parametrize("call", FIRST_CALLS + NORMS[1:], ids=str)
def test_both_backends_run_on_the_default_device(call, group):
    mesh = jax.make_mesh((1,), ("ranks",), (jax.sharding.AxisType.Auto,))
    expect_alone(call, on_mesh(call, mesh)(*call.arrays(0, 1)))
    expect_alone(call, as_function(torch_kernels, call, group)(*map(torch_tensor, call.arrays(0, 1))))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_triton_sums_eight_ranks_in_order_on_the_default_device(dtype):
    x = terms(np.random.default_rng(0), (8, 5001), dtype)
    same_bits(numpy_array(_sum_in_order(torch_tensor(x))), reference.all_reduce(x)[0])


@pytest.mark.parametrize("call", FIRST_CALLS, ids=str)
def test_torch_compile_traces_an_op_whole(call, group):
    compiled = torch.compile(as_function(torch_kernels, call, group), fullgraph=True, backend="aot_eager")
    expect_alone(call, compiled(*map(torch_tensor, call.arrays(0, 1))))


@pytest.mark.gpu
@pytest.mark.parametrize("call", FIRST_CALLS, ids=str)
def test_nccl_runs_eagerly_and_in_a_cuda_graph(call, group):
    given = list(map(torch_tensor, call.arrays(0, 1)))
    held = [torch.zeros_like(tensor) for tensor in given]
    run, graph = as_function(torch_kernels, call, group), torch.cuda.CUDAGraph()
    expect_alone(call, run(*given))
    try:
        with torch.cuda.graph(graph):
            results = run(*held)
        torch._foreach_copy_(held, given)
        graph.replay()
        expect_alone(call, results)
    finally:
        # NCCL waits for the graphs that hold a communicator before it frees one.
        graph.reset()


@pytest.mark.no_gpu
@pytest.mark.parametrize("target", LOWERINGS)
@pytest.mark.parametrize("call", NORMS, ids=str)
def test_the_norm_lowers_to_two_kernels_and_one_exchange(call, target):
    kind, platform, custom_call = LOWERINGS[target]
    mesh = AbstractMesh(
        (4,), ("ranks",), (jax.sharding.AxisType.Auto,), abstract_device=AbstractDevice(kind, 1, platform)
    )
    with targets.use(target), use_abstract_mesh(mesh):
        traced = on_mesh(call, mesh).trace(*map(np.concatenate, call.by_argument(4)))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert (text.count(custom_call), text.count("stablehlo.all_")) == (2, 1)


@pytest.mark.no_gpu
@pytest.mark.parametrize("simulator", ["tpu_simulator", "triton_simulator"])
@pytest.mark.parametrize("call", NORMS, ids=str)
def test_the_norm_in_a_simulator(call, simulator, capfd):
    mesh = jax.make_mesh((1,), ("ranks",), (jax.sharding.AxisType.Auto,))
    with targets.use(simulator):
        expect_alone(call, on_mesh(call, mesh, check_vma=False)(*call.arrays(0, 1)))
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", [80, 90])
def test_tritons_kernels_compile(capability, group):
    with runtime.compile_only(capability) as kernels:
        as_function(torch_kernels, NORMS[0], group)(*map(torch_tensor, NORMS[0].arrays(0, 1)))
        _sum_in_order(torch.ones(8, 100))
    assert len(kernels) == 4 and all(kernel.asm["cubin"] for kernel in kernels)
