"""What the expert layers take from the sorts: functions that run inside an op, and so have no case of their own."""

from operator import attrgetter

import jax
import numpy as np
import pytest

from cases.compare import rounded_once, same_bits
from cases.data import BF16, INT32_MAX, normal, poison
from cases.sorting import routing
from gemel import pallas_kernels
from gemel.interop import reference
from gemel.interop.contracts.checks import Result
from gemel.interop.reference.sorting import local_experts
from gemel.pallas_kernels.targets import dispatch

from .harness import BACKENDS, numpy_array

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def run_inside(backend, module, name, wanted, *arrays, **options):
    """Call a backend's function as an op would, for results shaped like `wanted`."""
    ops, convert = BACKENDS[backend]
    function, arrays = attrgetter(f"{module}.{name}")(ops), [convert(array) for array in arrays]
    if ops is pallas_kernels:
        results = dispatch(function, tuple(Result(each.shape, each.dtype.name) for each in wanted), *arrays, **options)
    else:
        results = function(*arrays, **options)
    return [numpy_array(result) for result in jax.tree.leaves(results)]


def test_block_routes_is_align_routes(backend):
    arguments = routing(0, (21, 3), 4, 9)
    wanted = reference.align_routes(**arguments, block_size=8)
    arrays = arguments["ids"], arguments["expert_map"]
    results = run_inside(backend, "sorting.routes", "block_routes", wanted, *arrays, experts=4, block_size=8)
    for got, want in zip(results, wanted, strict=True):
        same_bits(got, want)


@pytest.mark.parametrize(
    ("offsets", "rows", "experts"),
    [
        ([1, 4, 4, 5], [1, 2, 3, 6, 4, 6, 6, 6], [0, 0, 2, -1]),
        ([-9, 1, INT32_MAX, INT32_MAX], [0, 6, 1, 2, 3, 4, 5, 6], [0, 1, 1, 1]),
        # Groups that overlap are cut off where the buffers end.
        ([0, 6, 0, 6], [0, 1, 2, 3, 4, 5, 0, 1], [0, 0, 0, 2]),
    ],
)
def test_block_groups_lists_the_rows_between_offsets(backend, offsets, rows, experts):
    lists = [rows, experts, [2 * sum(expert >= 0 for expert in experts)]]
    wanted = [np.int32(each) for each in lists]
    results = run_inside(backend, "sorting.groups", "block_groups", wanted, np.int32(offsets), rows=6, block_size=2)
    assert [result.tolist() for result in results] == lists


def test_sum_routes_skips_what_block_routes_drops(backend):
    ids, experts, expert_map = routing(0, (21, 3), 4, 9).values()
    local = local_experts(ids, expert_map, experts)
    y = normal(np.random.default_rng(0), (21, 3, 40), BF16)
    y[local < 0] = np.nan
    want = reference.combine_rows(y, ids=local)
    [got] = run_inside(backend, "rows", "sum_routes", [want], y, ids, expert_map, poison(want.shape, BF16), experts=4)
    rounded_once(got, want)
