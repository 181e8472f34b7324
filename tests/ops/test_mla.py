"""Latent attention on paper, and on small cards."""

import math

import numpy as np
import pytest

from cases.attention_inputs import E4M3
from cases.data import BF16, F32, poison
from cases.mla import V3, dense
from gemel.interop import reference

from .harness import BACKENDS, call, run
from .test_absent_hardware import compiled_kernels

everywhere = pytest.mark.parametrize("backend", ["reference", *BACKENDS])


def results_of(backend, op, arguments):
    return call(reference, op, arguments) if backend == "reference" else run(backend, op, arguments)


def int32(values):
    return np.array(values, np.int32)


def one_page(values, ropes, dtype):
    """Rows of 16 equal values and 16 of rope, of which only the first is set. The other rows are NaN."""
    cache = poison((1, 16, 32), dtype)
    cache[0, : len(values)] = [[value] * 16 + [rope] + [0] * 15 for value, rope in zip(values, ropes, strict=True)]
    return cache


# It sees only the first element of a rope.
QUERY = np.eye(32, dtype=F32)[None, 16:17]


@everywhere
def test_an_fp8_caches_scale_applies_to_both_scores_and_values(backend):
    """The scores are 0 and log 3, so the weights are 1/4 and 3/4, of the values 2 and 6."""
    batch = {"block_table": int32([[0]]), "query_starts": int32([0, 1]), "kv_lengths": int32([2])}
    arguments = {"q": QUERY, "cache": one_page([4, 12], [0, 2], E4M3), "cache_scale": np.full(1, 0.5, F32), **batch}
    options = {"scale": math.log(3), "value_size": 16, "return_lse": True}
    attended, lse = results_of(backend, "latent_attention", arguments | options)
    np.testing.assert_allclose(attended, np.full((1, 1, 16), 5), rtol=1e-5)
    np.testing.assert_allclose(lse, [[math.log(4)]], rtol=1e-5)


@everywhere
def test_a_repeated_slot_counts_twice_and_a_sink_only_in_the_result(backend):
    """The weights are 1 for the value 2, twice 3 for the value 8, and 3 for the sink."""
    arguments = {"q": QUERY, "cache": one_page([2, 8], [0, 1], F32), "slots": int32([[1, -1, 0, 16, 1]])}
    options = {"scale": math.log(3), "value_size": 16, "return_lse": True, "return_max_scores": True}
    sinks = {"sinks": np.full(1, math.log(3), F32)}
    attended, lse, max_scores = results_of(backend, "sparse_latent_attention", arguments | options | sinks)
    np.testing.assert_allclose(attended, np.full((1, 1, 16), 5), rtol=1e-5)
    np.testing.assert_allclose([lse.item(), max_scores.item()], np.log([7, 3]), rtol=1e-5)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("dtype", "cache"), [(F32, None), (BF16, None), (BF16, "fp8_g128")])
def test_it_fits_the_99_kib_of_a_consumer_card(dtype, cache):
    [kernel] = compiled_kernels(dense("wide", [(1, 200)], 16, V3, dtype, cache=cache), 89)
    assert kernel.metadata.shared <= 99 * 1024
