"""Runs the cases that are marked `on_gpu` or `thorough` under one of compute-sanitizer's tools, on both backends."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from .tools import TOOLS, is_clean

ROOT = Path(__file__).parents[2]


def run(tool, arguments):
    """Python's exit status and output under the tool, and the tool's own log."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "log")).touch()
        command = [*tool.command(log), sys.executable, *arguments]
        ran = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return ran.returncode, ran.stdout, log.read_text(errors="replace")


def control(tool, language):
    _, output, log = run(tool, ["-m", "tests.sanitized.controls", tool.name, language])
    caught = bool(re.search(tool.control_report, log))
    print(f"The control in {language} is caught." if caught else f"{output}{log}The control in {language} is MISSED.")
    return caught


def share(tool, index, count, for_pytest):
    plugin = ["-p", "tests.sanitized.share", "--share", str(index), str(count), *tool.for_pytest]
    status, output, log = run(tool, ["-m", "pytest", "-q", "tests/ops/test_results.py", *plugin, *for_pytest])
    print(output, log, sep="", flush=True)
    # With `-k`, a share may be empty.
    return None if status == pytest.ExitCode.NO_TESTS_COLLECTED else not status and is_clean(log)


def main():
    parser = argparse.ArgumentParser("python -m tests.sanitized", description=__doc__, epilog="The rest is pytest's.")
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("--jobs", type=int, default=8, help="processes, each under a sanitizer of its own")
    options, for_pytest = parser.parse_known_args()
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit")
    tool, jobs = TOOLS[options.tool], options.jobs
    os.environ |= tool.environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    with ThreadPoolExecutor(jobs + len(tool.controls)) as pool:
        controls = [pool.submit(control, tool, language) for language in tool.controls]
        shares = set(pool.map(lambda index: share(tool, index, jobs, for_pytest), range(jobs))) - {None}
    if shares != {True} or not all(each.result() for each in controls):
        sys.exit(f"{tool.name} is NOT clean.")
    print(f"{tool.name} is clean.")


main()
