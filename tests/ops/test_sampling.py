"""What comparing single draws cannot show: the tokens follow the right distribution, whatever shares the batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cases.sampling import COMMON, sampling
from gemel.interop import reference

from .harness import BACKENDS, run

PROBABILITIES = np.array([0.1, 0.4, 0, 0.1, 0.3, 0.1])
# (temperature, top_k, top_p), and the weights that they leave. Among equals, the lower index is kept.
DISTRIBUTIONS = {
    "plain": ((1, 0, 1), [1, 4, 0, 1, 3, 1]),
    "cold": ((0.5, 0, 1), [1, 16, 0, 1, 9, 1]),
    "greedy": ((0, 0, 1), [0, 1, 0, 0, 0, 0]),
    "top_k": ((1, 3, 1), [1, 4, 0, 0, 3, 0]),
    "top_p": ((1, 0, 0.85), [1, 4, 0, 1, 3, 0]),
    "top_p_after_top_k": ((1, 3, 0.85), [0, 4, 0, 0, 3, 0]),
    "top_p_after_temperature": ((0.5, 0, 0.85), [0, 16, 0, 0, 9, 0]),
}


def repeated_draws(settings, seeds, steps):
    temperature, top_k, top_p = settings
    seeds, steps = np.array(np.broadcast_arrays(seeds, steps), np.int32)
    with np.errstate(divide="ignore"):
        logits = np.log(PROBABILITIES, dtype=np.float32) + 5
    return {
        "logits": np.tile(logits, (len(seeds), 1)),
        "temperature": np.full(len(seeds), temperature, np.float32),
        "top_k": np.full(len(seeds), top_k, np.int32),
        "top_p": np.full(len(seeds), top_p, np.float32),
        "seeds": seeds,
        "steps": steps,
    }


def expect_distribution(tokens, logprobs, weights):
    shares = np.divide(weights, sum(weights))
    expected = len(tokens) * shares
    # Four standard deviations of a binomial count, which is none for a token that must never be drawn.
    assert np.all(np.abs(np.bincount(tokens, minlength=len(shares)) - expected) <= 4 * np.sqrt(expected * (1 - shares)))
    assert_allclose(logprobs, np.log(PROBABILITIES[tokens]), atol=1e-5)


@pytest.mark.parametrize(("seeds", "steps"), [(np.arange(4000), 0), (0, np.arange(4000))], ids=["seeds", "steps"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_defined_noise_gives_the_distribution(name, seeds, steps):
    settings, weights = DISTRIBUTIONS[name]
    expect_distribution(*reference.sample(**repeated_draws(settings, seeds, steps)), weights)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["top_k", "top_p", "top_p_after_top_k"])
def test_the_kernels_draw_from_the_distribution(name, backend):
    settings, weights = DISTRIBUTIONS[name]
    arguments = repeated_draws(settings, seeds=7, steps=np.arange(48))
    tokens, logprobs = run(backend, "sample", arguments)
    expect_distribution(tokens, logprobs, weights)
    assert_array_equal(tokens, reference.sample(**arguments)[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_draws_the_same_alone_as_in_a_batch(backend):
    batch = sampling("batch", COMMON * 2, 77, "bfloat16").build(0)
    together = run(backend, "sample", batch)
    for row in range(len(COMMON) * 2):
        alone = run(backend, "sample", {name: array[row : row + 1] for name, array in batch.items()})
        assert [result[0] for result in alone] == [result[row] for result in together]
