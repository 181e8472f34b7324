"""Rules for the whole suite: a test for other hardware is left out, and nothing is ever skipped."""

import ctypes
import os

import pytest
from mappings import make_room_to_compile

# Both frameworks, and every xdist worker, share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Code that one run compiled must not stand in for what a later test has patched.
os.environ["GEMEL_CACHE_DIR"] = ""
pytest.register_assert_rewrite("cases", "ops.harness", "ops.views", "vllm_ops.harness")


def has_gpu():
    """Ask the driver, so that collecting tests needs neither framework."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the costly tests on fewer cases, as CI does")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; deselected where there is none")
    config.addinivalue_line("markers", "no_gpu: stands in for hardware on a CPU; deselected where there is a GPU")
    config.addinivalue_line("markers", "hub: downloads a model from Hugging Face")


def pytest_collection_modifyitems(config, items):
    unfit = "no_gpu" if has_gpu() else "gpu"
    kept = [item for item in items if not item.get_closest_marker(unfit)]
    if config.getoption("quick"):
        from quick import thinned

        kept = thinned(kept)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture(scope="module", autouse=True)
def room_to_compile():
    make_room_to_compile()


def refuse_skips(report):
    if report.skipped or hasattr(report, "wasxfail"):
        reason = vars(report).pop("wasxfail", report.longrepr)
        report.outcome = "failed"
        report.longrepr = f"A test must pass or fail, and this one was skipped or expected to fail: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skips((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skips((yield))
