"""A plugin of pytest's that lets racecheck follow the hand-overs between Triton's warps.

The warps meet at a barrier, and then one thread arrives at an mbarrier for all. Racecheck credits an arrival with that
thread's own accesses alone. So the PTX is rewritten to have every thread arrive, with its part of the count.
"""

import contextlib
import hashlib
import re
from pathlib import Path
from unittest import mock

import pytest
from triton.backends.nvidia.compiler import CUDABackend

# What one arrival counts for. It divides among the threads of any partition.
UNIT = 128
# In these, threads read what another partition's threads have stored. The last is the control.
KERNELS = re.compile(r"\.entry (_prefill_kernel|latent_attention_kernel|gluon_race)\b")

_MEETING = re.compile(r"bar\.sync\s+\d+, (\d+);|bar\.warp\.sync")
# An access to shared memory, or a place that another path may come to.
_PARTING = re.compile(r"\b(ld|st|atom|red)\.[\w.]*shared|\b(ld|st)matrix|wgmma\.|cp\.async\.c[ag]|^\$L__BB")
_INIT = re.compile(r"(mbarrier\.init\S+ \[.+\], )(\d+)")
_ELECTED = re.compile(r"@%p\d+ mbarrier\.arrive\.shared::cta\.b64 _, (\[.+\]);")
# These count 1 whatever the unit is.
_FIXED = re.compile(r"(@%p\d+ )?(?:mbarrier\.arrive\.expect_tx\S+ _,|cp\.async\.mbarrier\.arrive\.noinc\S+)\s+(\[.+\])")


def by_every_thread(ptx):
    """Raises unless the threads have just met, since the new arrivals would then hide a race."""
    lines, met = [], None
    for line in ptx.splitlines():
        if meeting := _MEETING.search(line):
            met = int(meeting[1] or 32)
        elif _PARTING.search(line):
            met = None
        elif elected := _ELECTED.search(line):
            if not met:
                raise AssertionError(f"one thread arrives for others that it has not just met: {line.strip()}")
            line = _arrive(elected[1], UNIT // met)
        elif fixed := _FIXED.search(line):
            lines.append((fixed[1] or "") + _arrive(fixed[2], UNIT - 1))
        lines.append(_INIT.sub(lambda init: f"{init[1]}{int(init[2]) * UNIT}", line))
    return "\n".join([*lines, ""])


def _arrive(barrier, count):
    return f"mbarrier.arrive.shared::cta.b64 _, {barrier}, {count};"


@contextlib.contextmanager
def rewrite_when_compiling():
    assemble, key = CUDABackend.make_cubin, CUDABackend.hash
    # Triton's cache on disk must keep these kernels apart from the real ones.
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def rewriting(backend, ptx, *rest):
        return assemble(backend, by_every_thread(ptx) if KERNELS.search(ptx) else ptx, *rest)

    with mock.patch.multiple(CUDABackend, make_cubin=rewriting, hash=lambda backend: key(backend) + digest):
        yield


@pytest.fixture(scope="session", autouse=True)
def rewritten():
    with rewrite_when_compiling():
        yield
