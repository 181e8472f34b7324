"""Calls small enough to work out on paper. These judge the reference as well as the kernels."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gemel.interop import reference

from .harness import BACKENDS, call, run


@pytest.fixture(params=["reference", *BACKENDS])
def answer(request):
    if request.param == "reference":
        return lambda op, **arguments: call(reference, op, arguments)
    return lambda op, **arguments: run(request.param, op, arguments)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def test_the_residual_is_added_once_and_normed(answer):
    normed, residual = answer(
        "add_rms_norm", x=floats([1, 3]), residual=floats([0, 4]), weight=floats(4, 9), eps=0.0, zero_centered=True
    )
    assert_array_equal(residual, [[1, 7]])
    assert_allclose(normed, [[1, 14]], rtol=1e-6)


def test_the_gate_is_the_first_half(answer):
    [result] = answer("gated_activation", x=floats([math.log(3), 0, 4, 5]))
    assert_allclose(result, [[3 * math.log(3), 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [-3, 2, 1, 4]), ({"interleaved": True}, [-2, 1, 3, 4]), ({"inverse": True}, [3, 2, -1, 4])],
    ids=["neox", "interleaved", "inverse"],
)
def test_a_quarter_turn_of_the_first_pair(answer, options, expected):
    table = floats([1, 1, 0, 0], [0, 1, 1, 0])
    q, _ = answer("apply_rope", q=floats([[1, 2, 3, 4]]), k=None, positions=ints(1), table=table, **options)
    assert_array_equal(q, [[expected]])


def test_a_padding_slot_does_not_wrap_to_the_last(answer):
    k, empty = floats([[7]], [[8]]), np.zeros((2, 4, 1, 1), np.float32)
    k_cache, v_cache = answer("write_cache", k=k, v=-k, k_cache=empty, v_cache=empty.copy(), slots=ints(5, -1))
    assert_array_equal(k_cache.ravel(), [0, 0, 0, 0, 0, 7, 0, 0])
    assert_array_equal(v_cache, -k_cache)


def test_equal_scores_average_the_visible_values(answer):
    k_cache, v_cache = np.full((2, 1, 16, 1, 16), np.nan, np.float32)
    k_cache[0, :3], v_cache[0, :3] = 1, floats(1, 2, 3)[:, None, None]
    attended, lse = answer(
        "paged_attention",
        q=np.zeros((3, 1, 16), np.float32),
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=ints([0], [0]),
        query_starts=ints(0, 1, 3),
        kv_lengths=ints(0, 3),
        return_lse=True,
    )
    assert_allclose(attended[:, 0].T, np.tile([0, 1.5, 2], (16, 1)), rtol=1e-6)
    assert_allclose(lse, [[-np.inf, math.log(2), math.log(3)]], rtol=1e-6)


WILD_STARTS = pytest.mark.parametrize("starts", [(-(2**31), 2, 2**31 - 1), (0, 2, 2**30), (-1, 2, 5)], ids=str)


@WILD_STARTS
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_takes_a_start_outside_the_rows_as_their_nearer_end(backend, starts):
    q, k = np.zeros((4, 4, 16), np.float32), np.zeros((4, 1, 16), np.float32)
    arguments = {"q": q, "k": k, "v": k + floats(1, 3, 5, 9)[:, None, None], "key_starts": ints(0, 2, 4)}
    [attended] = run(backend, "ragged_attention", arguments | {"query_starts": ints(*starts)})
    assert_allclose(attended.reshape(4, -1).T, np.tile([1, 2, 5, 7], (64, 1)), rtol=1e-6)


@WILD_STARTS
@pytest.mark.parametrize("backend", BACKENDS)
def test_so_does_a_convolution(backend, starts):
    arguments = {"x": floats([1], [3], [5], [9]), "weight": floats([1], [1]), "state": floats([[10]], [[20]])}
    arguments |= {"slots": ints(0, 1), "query_starts": ints(*starts), "activation": None}
    convolved, state = run(backend, "causal_conv", arguments)
    assert (convolved.ravel().tolist(), state.ravel().tolist()) == ([11, 4, 25, 14], [3, 9])


def mean_positions(answer, queries, length, **options):
    """With equal scores and each value its key's position, a query gets the weighted mean of the positions it sees."""
    k, v = np.zeros((length, 1, 16), np.float32), np.arange(length, dtype=np.float32)[:, None, None]
    starts = {"query_starts": ints(0, queries), "key_starts": ints(0, length)}
    [attended] = answer("ragged_attention", q=k[:queries], k=k, v=v + k, **starts, **options)
    return attended[:, 0, 0]


@pytest.mark.parametrize("queries", [1, 10])
def test_a_window_counts_the_querys_own_key(answer, queries):
    assert_allclose(mean_positions(answer, queries, 10, window=4)[-1], 7.5, rtol=1e-6)


HIDES_A_SIBLING = floats([0, 0, 0], [0, 0, 0], [0, -np.inf, 0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1.5, 2]),
        ({"causal": False}, [2, 2, 2]),
        ({"causal": False, "window": 2, "lookahead": 1}, [2, 3, 3.5]),
        ({"chunk_size": 3}, [1, 3, 3.5]),
        ({"window": 1, "kept_keys": ints(1)}, [1, 1.5, 2]),
        ({"window": 1, "prefix_ranges": ints([[1, 3]])}, [2, 2, 4]),
        ({"window": 1, "prefix_ranges": ints([[1, 3]]), "window_limits_ranges": True}, [2.5, 3, 4]),
        ({"sinks": floats(math.log(3))}, [3 / 6, 6 / 7, 10 / 8]),
        ({"alibi_slopes": floats(math.log(2))}, [10 / 7, 34 / 15, 98 / 31]),
        ({"tree_bias": HIDES_A_SIBLING}, [1, 1.5, 7 / 4]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_the_last_three_of_five_tokens_see(answer, options, expected):
    assert_allclose(mean_positions(answer, 3, 5, **options), expected, rtol=1e-5)
