"""What `--quick` keeps: the costly tests still run on every op, backend and target, but on fewer cases."""

import collections
import re

from cases.case import Case

# The tests that give every case to each backend once are not among these.
COSTLY = re.compile(
    r"""
    ops/test_(absent_hardware|bounds|compilers|equivalence|gradients|lowered|replays)\.py
    | ops/test_results\.py::test_(triton_on_scattered_views|triton_on_dense_tensors|a_call_leaves)
    | collectives/test_ranks\.py
    | test_(\w+_models|models|invariance|kv_cache|quantized_checkpoints|quantizing_on_load|updating)\.py
    """,
    re.VERBOSE,
)
# A billion weights on the CPU take a quarter of an hour.
LEFT_OUT = "test_granite_gives_the_greedy_tokens_of_transformers"
# Parameters of which every value is kept.
KEPT = ("backend", "kernels", "target", "capability", "axis")
# One in this many of an op's cases is kept, or of a test's other parameters.
OF_AN_OP, OF_OTHERS = 4, 2


def thinned(items):
    """The first of each kind is always among them."""
    seen, kept = collections.Counter(), []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        op = case.op if isinstance(case := parameters.get("case"), Case) else None
        kind = (item.path, item.originalname, op, *(repr(parameters.get(name)) for name in KEPT))
        if not COSTLY.search(item.nodeid) or seen[kind] % (OF_AN_OP if op else OF_OTHERS) == 0:
            kept.append(item)
        seen[kind] += 1
    return [item for item in kept if item.originalname != LEFT_OUT]
