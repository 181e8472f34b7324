"""What the case tables alone do not show of the indexer's ops."""

import numpy as np
import pytest

from cases.indexer import SELECTIONS
from gemel import pallas_kernels
from gemel.pallas_kernels import targets

from .harness import BACKENDS, check, jax_array, over, run


@pytest.mark.no_gpu
@over(case for case in SELECTIONS if not case.thorough and not case.gpu)
def test_the_selection_that_only_gpus_run(case):
    with targets.use("triton_simulator"):
        check(case, pallas_kernels, jax_array)


@pytest.mark.parametrize("backend", BACKENDS)
def test_top_k_on_paper(backend):
    logits = np.array([[9, 5, 7, 5, 5], [9, np.nan, -np.inf, np.nan, -1], [9, -0.0, 0.0, 0.0, 9], [9] * 5], np.float32)
    starts, ends = np.array([[1, 1, 1, 4], [5, 5, 4, 5]], np.int32)
    [positions] = run(backend, "select_top_k", {"logits": logits, "ends": ends, "starts": starts, "k": 2})
    assert positions.tolist() == [[0, 1], [0, 3], [0, 1], [0, -1]]
