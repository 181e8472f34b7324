"""The noise that `interop/contracts/sampling.py` defines."""

import triton
import triton.language as tl

from ...interop.contracts import sampling as contracts

_GOLDEN = tl.constexpr(contracts.GOLDEN)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, contracts.MIX_MULTIPLIERS)


@triton.jit
def noise_keys(seed: tl.tensor, step: tl.tensor) -> tl.tuple:
    """What `gumbel` needs of a row."""
    inner = mix(seed.to(tl.uint32) + _GOLDEN)
    return inner, mix(inner ^ mix(step.to(tl.uint32) + _GOLDEN))


@triton.jit
def gumbel(ids: tl.tensor, keys: tl.tuple) -> tl.tensor:
    """Each token's noise."""
    inner, outer = keys
    bits = mix(mix(ids.to(tl.uint32) ^ inner) + outer)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # The winners have the smallest draws, where 1 - uniform would round their digits away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * _MIX_FIRST
    bits = (bits ^ (bits >> 13)) * _MIX_SECOND
    return bits ^ (bits >> 16)
