"""Each of XLA's CPU programs holds dozens of memory mappings. At Linux's limit of 65,530, compiling crashes."""

import gc
import sys
from pathlib import Path


def make_room_to_compile():
    if "jax" in sys.modules and Path("/proc/self/maps").read_bytes().count(b"\n") > 20_000:
        sys.modules["jax"].clear_caches()
        gc.collect()
