"""What the case tables alone do not show of keeping rows on the host."""

import gc

import jax
import numpy as np
import pytest
import torch

from cases.residency import FETCH, RESOLUTIONS
from gemel import pallas_kernels, torch_kernels
from gemel.interop import device_view, for_torch
from gemel.pallas_kernels import targets

from .harness import check, converted, expect_reference, jax_array, over, torch_tensor


@pytest.mark.no_gpu
@over(case for case in RESOLUTIONS if not case.thorough and not case.gpu)
def test_the_resolver_with_a_gpus_threads(case):
    with targets.use("triton_simulator"):
        check(case, pallas_kernels, jax_array)


def test_an_array_that_is_not_pinned_is_its_own_view():
    for array in (torch_tensor(np.ones(2)), torch.ones(2), jax_array(np.ones(2)), np.ones(2)):
        assert device_view(array) is array


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [torch_kernels, for_torch(pallas_kernels)], ids=["triton", "pallas"])
def test_torch_fetches_from_pinned_memory_where_it_lies(backend):
    arguments = FETCH.build(0)
    given = converted(arguments, torch_tensor)
    host = torch.zeros(1 + len(given["source"]), 1024, dtype=torch.uint8).pin_memory()[1:]
    view = device_view(host)
    host.copy_(given["source"])
    assert view.is_cuda and view.data_ptr() == host.data_ptr()
    expect_reference(FETCH, arguments, [backend.fetch_rows(**given | {"source": view})])


@pytest.mark.gpu
def test_a_cuda_graph_fetches_what_a_pinned_tensor_holds_at_its_replay():
    first, second = FETCH.build(0), FETCH.build(0) | {"source": FETCH.build(1)["source"]}
    given, graph = converted(first, torch_tensor), torch.cuda.CUDAGraph()
    given["source"] = given["source"].cpu().pin_memory()
    expect_reference(FETCH, first, [torch_kernels.fetch_rows(**given)])
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        torch_kernels.fetch_rows(**given)
    given["source"].copy_(torch.from_numpy(second["source"]))
    graph.replay()
    expect_reference(FETCH, second, [given["cache"]])
    with pytest.raises(ValueError, match="source must be on the device of cache"):
        torch_kernels.fetch_rows(**given | {"source": torch.from_numpy(first["source"])})


@pytest.mark.gpu
def test_jax_fetches_from_pinned_memory_where_it_lies():
    arguments = FETCH.build(0)
    given, pinned = (
        converted(arguments, jax_array),
        jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host"),
    )
    host = jax.device_put(arguments["source"], pinned)
    with pytest.raises(ValueError, match="device_view"):
        jax.jit(pallas_kernels.fetch_rows)(**given | {"source": host})
    view = device_view(host)
    assert view.unsafe_buffer_pointer() == host.unsafe_buffer_pointer()
    del host
    gc.collect()
    jax.block_until_ready(jax.device_put(0 * arguments["source"], pinned))
    compiled = jax.jit(pallas_kernels.fetch_rows, donate_argnames="cache").lower(**given | {"source": view}).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < view.nbytes
    expect_reference(FETCH, arguments, [compiled(**given | {"source": view})])
