"""A plugin of pytest's that keeps one process's share of the tests that run under the sanitizer."""

import pytest

from .tools import reports_flushed

# In these, every array is an allocation of its own, so that its end is an edge.
TESTS = {"test_pallas", "test_pallas_as_on_older_gpus", "test_triton_on_dense_tensors"}


@pytest.fixture(autouse=True)
def flushed():
    with reports_flushed():
        yield


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, metavar=("INDEX", "COUNT"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    by_case = {}
    for item in items:
        if item.originalname in TESTS and ((case := item.callspec.params["case"]).thorough or case.gpu):
            by_case.setdefault(str(case), []).append(item)
    index, count = config.getoption("share")
    items[:] = [item for tests in list(by_case.values())[index::count] for item in tests]
