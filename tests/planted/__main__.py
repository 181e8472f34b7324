"""Plants each fault in turn, and reports the test that catches it."""

import argparse
import os
import sys

from .faults import FAULTS, ROOT
from .trial import trial


def files_of(family):
    files = (f"tests/ops/test_{name}.py" for name in ("results", family, "drawn"))
    return [file for file in files if (ROOT / file).exists()]


def main():
    parser = argparse.ArgumentParser("python -m tests.planted", description=__doc__)
    parser.add_argument("word", nargs="*", help="plant only the faults whose names contain one of these")
    words = parser.parse_args().word or [""]
    faults = [fault for fault in FAULTS if any(word in str(fault) for word in words)]
    if not faults:
        parser.error(f"no fault is named so. They are {', '.join(map(str, FAULTS))}")
    # Some of the faults are in code that only the interpreters run.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

    witnesses = []
    for fault in faults:
        result = trial(files_of(fault.family), fault)
        if result.witness:
            witnesses.append(result.witness)
            print(f"caught    {fault}  by {result.witness.partition('::')[2]}", flush=True)
        elif result.passed:
            print(f"SURVIVED  {fault}  {result.output.splitlines()[-1]}", flush=True)
        else:
            print(f"ERROR     {fault}  failed, but not on a wrong value:\n{result.output}", flush=True)

    if witnesses and not (control := trial(witnesses)).passed:
        sys.exit(f"{control.output}\nThat test fails with no fault planted, so it caught nothing.")
    print(f"{len(witnesses)} of {len(faults)} caught, by tests that pass without them.")
    sys.exit(len(witnesses) < len(faults))


main()
