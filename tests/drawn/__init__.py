"""Cases drawn from a seed. A strategy has its op's name, and goes from a `Draw` to a case of that op's table."""

import inspect
import random
from dataclasses import replace

from gemel.interop.contracts import CONTRACTS

from . import attention, caches, experts, quantized, recurrent, rowwise, selection
from .draw import Draw

STRATEGIES = {
    name: strategy
    for module in (attention, caches, experts, quantized, recurrent, rowwise, selection)
    for name, strategy in inspect.getmembers(module, inspect.isfunction)
    if name in CONTRACTS
}


def drawn(op, number):
    """The same case for the same `number`, whatever else is drawn. Every twentieth, from the first, has no tokens."""
    case = STRATEGIES[op](Draw(random.Random(f"{op} {number}"), empty=number % 20 == 0))
    return replace(case, name=f"{number}-{case.name}", build=lambda seed: case.build(seed + number))
