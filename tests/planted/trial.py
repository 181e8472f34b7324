"""Runs some tests on a temporary copy of the source, in a process of their own."""

import contextlib
import importlib
import io
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from .faults import ROOT

PACKAGES = ("interop", "models", "pallas_kernels", "torch_kernels")
# For tests that take no `backend`, the word in their names.
KERNELS = {"jax": "pallas", "torch": "triton"}


class Trial(NamedTuple):
    passed: bool
    # The test that failed on a wrong value. Any other failure leaves it None.
    witness: str | None
    output: str


class Watcher:
    """A pytest plugin that keeps the tests of a fault's family and backend, and tells a wrong value from an error."""

    def __init__(self, copy, fault):
        self.copy, self.fault, self.witness = copy, fault, None

    def pytest_collection_modifyitems(self, items):
        if self.fault:
            ops = {case.op for case in importlib.import_module(f"cases.{self.fault.family}").CASES}
            items[:] = [item for item in items if self.concerns(item, ops)]

    def concerns(self, item, ops):
        given, backend = item.callspec.params if hasattr(item, "callspec") else {}, self.fault.backend
        op = given["case"].op if "case" in given else given.get("op")
        is_own = op in ops or item.path.name == f"test_{self.fault.family}.py"
        return is_own and (backend in map(str, given.values()) or KERNELS[backend] in item.originalname)

    def pytest_runtest_makereport(self, item, call):
        if call.when == "call" and call.excinfo and call.excinfo.errisinstance(AssertionError):
            # An assertion that fails during an op is a crash.
            is_in_op = any(Path(entry.path).is_relative_to(self.copy) for entry in call.excinfo.traceback)
            self.witness = None if is_in_op else item.nodeid


def run_tests(copy, tests, fault):
    sys.path.insert(0, str(copy))
    watcher, output = Watcher(copy, fault), io.StringIO()
    with contextlib.chdir(ROOT), contextlib.redirect_stdout(output):
        status = pytest.main(["-n0", "-xq", "--tb=short", "-p", "no:cacheprovider", *tests], plugins=[watcher])
    assert Path(importlib.import_module("gemel.interop").__file__).is_relative_to(copy), "the copy was not tested"
    return Trial(status == pytest.ExitCode.OK, watcher.witness, output.getvalue())


def trial(tests, fault=None):
    """Run until the first failure. With a `fault`, it is planted, and only the tests that concern it are run."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for package in PACKAGES:
            shutil.copytree(ROOT / package, copy / "gemel" / package, ignore=shutil.ignore_patterns("__pycache__"))
        if fault:
            file = copy / "gemel" / fault.path
            before, after = file.read_text(encoding="utf-8").split(fault.right)
            file.write_text(before + fault.wrong + after, encoding="utf-8")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(run_tests, copy, tests, fault).result()
