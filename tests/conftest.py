"""Rules for the whole suite: GPU tests are left out where there is no GPU, and nothing is ever skipped."""

import ctypes
import os

import pytest

# Both frameworks, and every xdist worker, share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def has_gpu():
    """Ask the driver, so that collecting tests needs neither framework."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; deselected where there is none")
    config.addinivalue_line("markers", "hub: downloads a model from Hugging Face")


def pytest_collection_modifyitems(config, items):
    if not has_gpu():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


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
