"""How each tool is started, and how its logs are read."""

import contextlib
import re
from typing import NamedTuple

import torch


class Tool(NamedTuple):
    name: str
    options: list[str]
    environment: dict[str, str]
    # Matches the report of what `controls.py` does wrong.
    control_report: str
    controls: tuple[str, ...] = ("Pallas", "Triton")
    for_pytest: tuple[str, ...] = ()

    def command(self, log):
        """What goes before a program. Collecting tests outlasts the usual wait for its first call of CUDA."""
        common = ["--target-processes", "application-only", "--launch-timeout", "0", "--show-backtrace", "device"]
        # Each of the sanitizers that run at once takes a port on this machine.
        own = ["--max-connections", "64", "--log-file", log]
        return ["compute-sanitizer", "--tool", self.name, *common, *own, *self.options]


MEMCHECK = Tool(
    "memcheck",
    [
        *("--padding", "1024", "--destroy-on-device-error", "kernel"),
        # Both frameworks probe the driver with calls that may fail.
        *("--report-api-errors", "no"),
        # With XLA's allocator, this reports even a JAX program that has none of Gemel's kernels.
        *("--track-stream-ordered-races", "no"),
    ],
    # Inside a framework's pool, every address would be valid. With XLA's "platform" allocator, the control is missed.
    {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"},
    r"Invalid __global__ read",
)
RACECHECK = Tool(
    "racecheck",
    # A kernel waits on the card while these threads follow its accesses.
    ["--racecheck-num-workers", "8"],
    # XLA's autotuner runs kernels of its own, which under racecheck can fill the host's memory.
    {"XLA_FLAGS": "--xla_gpu_autotune_level=0"},
    r"Race reported",
    controls=("Pallas", "Triton", "Gluon"),
    for_pytest=("-p", "tests.sanitized.arrivals"),
)
TOOLS = {tool.name: tool for tool in (MEMCHECK, RACECHECK)}


@contextlib.contextmanager
def reports_flushed():
    """Racecheck writes what it has found when torch waits for a stream, but not when JAX does."""
    torch.ones(1, device="cuda").sum().item()
    yield
    torch.ones(1, device="cuda").sum().item()


def is_clean(log):
    """Whether it says that all was well, and nothing else."""
    return bool(
        re.fullmatch(r"=+ COMPUTE-SANITIZER\n=+ (ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards.*)\n", log)
    )
