"""What one call cannot show about Mamba's ops: splitting a sequence, long ones, and rounding at random."""

import itertools

import numpy as np
import pytest

from cases.data import BF16, F16, F32
from cases.mamba import chunks, in_chunks, scan
from gemel.interop import reference

from .harness import BACKENDS, call, run
from .scratch import allocated

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
BY_TOKEN = ("x", "dt", "b", "c")


@pytest.mark.parametrize(
    "case",
    [scan([10], (8,), 4, 1, F32, ragged=False), chunks([90], (2, 8), 4, 1, F32, ragged=False)],
    ids=lambda case: case.op,
)
def test_any_split_into_prefills_and_steps_gives_the_same_results(backend, case):
    arguments = case.build(0)
    wanted, tokens = call(reference, case.op, arguments), len(arguments["x"])
    for cuts in ([0, 3, 4, 5, tokens - 1, tokens], [0, 1, tokens - 2, tokens]):
        state, parts = arguments["state"], []
        for first, end in itertools.pairwise(cuts):
            # Padded to one size, as an engine would.
            part = {name: np.roll(arguments[name], -first, 0) for name in BY_TOKEN}
            part |= {"state": state, "query_starts": np.int32([0, end - first])}
            out, state, *_ = run(backend, "selective_step" if end - first <= 2 else case.op, arguments | part)
            parts.append(out[: end - first])
        in_chunks(F32)(np.concatenate(parts), wanted[0])
        in_chunks(F32)(state, wanted[1])


@pytest.mark.parametrize("tokens", [200, pytest.param(32768, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rate", [0, 1000], ids=["no_decay", "strong_decay"])
def test_a_long_sequence_stays_finite_and_accurate(backend, tokens, rate):
    """A state that was rounded between chunks would drift without decay, and a split power would overflow with it."""
    arguments = chunks([tokens], (2, 64), 64, 1, BF16, ragged=False, rate=rate).build(0)
    wanted = call(reference, "chunked_scan", arguments)
    for op in ("chunked_scan", "selective_scan") if tokens > 200 else ("chunked_scan",):
        for got, want in zip(run(backend, op, arguments), wanted, strict=False):
            in_chunks(BF16)(got, want)


@pytest.mark.no_gpu
@pytest.mark.parametrize("op", ["chunked_scan", "selective_scan"])
def test_a_scan_allocates_only_its_result(backend, op):
    x, b = ((2**15, 128, 64), "bfloat16"), ((2**15, 8, 128), "bfloat16")
    shapes = [x, ((2**15, 128), "float32"), ((128,), "float32"), b, b, ((2, 128, 64, 128), "float32"), ((1,), "int32")]
    assert allocated(backend, op, shapes) == 2**15 * 128 * 64 * 2


def test_rounding_at_random_gives_neighbours_and_is_unbiased(backend):
    """With no decay, a step of 1 and a `b` of 1, a row of the new state is 1024 draws of one value."""
    gaps = np.float32([2.0**-10, 2.0**-10, 2.0**-5, 2.0**-24, 2.0**-24, 2.0**-24, 2.0**-24, 2.0**-10])
    values = np.float32([1024.25, -2047.75, 1500.5, 0.125, -3.7, 1023.5, 1024.9, 1030]) * gaps
    x, ones = np.append(values, np.float32([np.nan, np.inf, 65510, -1e6]))[None], np.ones((1, 1, 1024), F32)
    arguments = {"x": x, "dt": np.ones_like(x), "a": np.zeros((12, 1024), F32), "b": ones, "c": ones}
    arguments |= {"state": np.zeros((1, 12, 1024), F16), "slots": np.int32([0])}
    states = [run(backend, "selective_step", arguments | {"rounding_key": np.int32([key])})[1][0] for key in range(8)]
    draws = np.concatenate(states, 1).astype(np.float64)
    np.testing.assert_array_equal(draws[8:], np.broadcast_to([[np.nan], [np.inf], [65504], [-np.inf]], draws[8:].shape))
    for value, gap, row in zip(values, gaps, draws, strict=False):
        assert set(row / gap) == {np.floor(value / gap), np.ceil(value / gap)}
        # Four standard deviations of the mean, at most.
        assert abs(row.mean() - value) <= 2 * gap / len(row) ** 0.5
    # An element goes up for some keys and down for others.
    assert 0.4 < np.mean(states[0][2] == states[1][2]) < 0.6
