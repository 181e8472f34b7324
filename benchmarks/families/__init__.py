"""The rows, a module for each family.

Beside its `ROWS`, a module has what they are raced against. `plain_<op>` is the op in plain array code, which covers
the options that the rows use and no more. `vllm_<op>` does the set-up that vLLM does once a step, and returns the call.
"""

from . import activation, attention, cache, matmul, moe, norm, rope, routing, sampling, sorting

FAMILIES = (norm, rope, activation, cache, attention, sampling, routing, sorting, matmul, moe)
ROWS = [row for family in FAMILIES for row in family.ROWS]
