"""The pieces of a causal convolution that goes token by token, with its last inputs in registers."""

import triton
import triton.language as tl

from ..runtime import Strided
from ..tiles import at


@triton.jit
def read_filter(
    weight: Strided, bias: Strided | None, index: tl.tuple, inside: tl.tensor, TAPS: tl.constexpr
) -> tl.tuple:
    """The taps of the channels at `index`, and then their bias, as float32."""
    terms: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        terms += (tl.load(at(weight, (tap,) + index), inside, 0.0).to(tl.float32),)
    if bias is not None:
        terms += (tl.load(at(bias, index), inside, 0.0).to(tl.float32),)
    return terms


@triton.jit
def convolved(terms: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """Weigh an input for each tap, the oldest first, by what `read_filter` gave."""
    total = terms[0] * inputs[0]
    if len(terms) > len(inputs):
        total += terms[len(inputs)]
    for tap in tl.static_range(1, len(inputs)):
        total += terms[tap] * inputs[tap]
    return total


@triton.jit
def as_stored(x: tl.tensor, state: Strided) -> tl.tensor:
    """The float32 that would come back from `state`."""
    return x.to(state.base.dtype.element_ty).to(tl.float32)
