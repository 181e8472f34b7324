"""Routes that can be worked out on paper, and the GPUs' schedule at every shape that an interpreter can take."""

import numpy as np
import pytest

from cases import routing
from cases.data import BF16, F32
from gemel import pallas_kernels
from gemel.interop import reference
from gemel.pallas_kernels import targets

from .harness import BACKENDS, call, check, jax_array, over, run


@pytest.fixture(params=["reference", *BACKENDS])
def route(request):
    def route(logits, dtype=F32, **options):
        arguments = {"logits": np.array(logits, dtype), **options}
        on_paper = request.param == "reference"
        weights, ids = call(reference, "route", arguments) if on_paper else run(request.param, "route", arguments)
        return weights, ids.tolist()

    return route


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "softplus_sqrt", "none"])
def test_a_row_of_nans_gets_distinct_experts_and_spoils_no_other(route, scoring):
    rising = np.arange(8)
    weights, ids = route([rising, [np.nan] * 8, rising], top_k=2, scoring=scoring, renormalize=True)
    assert ids == [[7, 6], [0, 1], [7, 6]]
    np.testing.assert_allclose(weights.sum(1), [1, 0, 1], rtol=1e-6)


@pytest.mark.parametrize(("experts", "second"), [(6, 4), (60, 33), (160, 128), (384, 300)])
def test_a_place_without_an_expert_never_wins(route, experts, second):
    logits = np.full((1, experts), -5)
    logits[0, [-1, second]] = -1, -2
    weights, ids = route(logits, top_k=2)
    assert ids == [[experts - 1, second]]
    np.testing.assert_allclose(weights[0], np.exp([-1, -2]) / np.exp(logits).sum(), rtol=2e-6)


def test_a_bias_stays_float32_in_a_bfloat16_model(route):
    weights, ids = route([[0, 0]], BF16, top_k=1, scoring="sigmoid", bias=np.float32([7.0, 7.01]))
    assert (weights.tolist(), ids) == ([[0.5]], [[1]])


@pytest.mark.parametrize("tokens", [1, 64, 1100])
def test_ties_go_to_the_lowest_id_at_any_batch_size(route, tokens):
    assert route([[5, 7, 5, 5]] * tokens, top_k=2)[1] == [[1, 0]] * tokens


def test_the_last_bit_of_a_score_decides(route):
    logits = np.ones((1, 256), F32)
    logits[0, 255] = np.nextafter(np.float32(1), np.float32(2))
    assert route(logits, top_k=2, scoring="none")[1] == [[255, 0]]


def test_saturated_sigmoids_tie(route):
    assert route([[0, 30, 40, 50]], top_k=2, scoring="sigmoid")[1] == [[1, 2]]


def test_groups_on_paper(route):
    nan, inf = np.nan, np.inf
    weights, ids = route(
        [
            [5, 0, 0, 3, 3, 0],  # A repeated best counts twice.
            [1, 4, 0, 2, 3, 0],  # Tied groups.
            [inf, 1, 3, 9, 9, 9],  # An infinity lifts its group, but is not chosen.
            [inf, inf, 3, 9, 9, 9],  # It fills a short row, with no weight.
            [9, nan, nan, nan, -inf, 9],  # No group has two numbers.
        ],
        top_k=2,
        scoring="none",
        bias=np.zeros(6, F32),
        groups=2,
        kept_groups=1,
        scale=2.0,
    )
    assert ids == [[3, 4], [1, 0], [2, 1], [2, 0], [0, 1]]
    assert weights.tolist() == [[6, 6], [8, 2], [6, 2], [6, 0], [0.5, 0.5]]


@pytest.mark.no_gpu
@over(case for case in routing.CASES if not case.gpu and not case.thorough)
def test_pallas_with_a_gpus_lanes(case):
    """A CPU gives each expert its own lane, so only this simulator has lanes sort, or leaves places empty."""
    with targets.use("triton_simulator"):
        check(case, pallas_kernels, jax_array)
