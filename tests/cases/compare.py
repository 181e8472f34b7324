"""Ways to compare a result with the reference's."""

import numpy as np

from .data import BF16, F16, F32, bits, is_poison, poison

# (atol, rtol), which are also what torch.testing allows each dtype.
TOLERANCES = {F32: (1e-5, 1.3e-6), BF16: (1e-3, 1.6e-2), F16: (1e-3, 1e-3)}


def same_bits(got, want):
    np.testing.assert_array_equal(bits(got), bits(want))


def within(atol, rtol):
    """Close, with the same NaNs and infinities. Poison that the reference leaves alone must keep its bits."""

    def compare(got, want):
        assert not np.isinf(atol), "a tolerance that follows an infinite result would pass anything"
        np.testing.assert_allclose(got.astype(np.float32), want.astype(np.float32), atol=atol, rtol=rtol)
        untouched = is_poison(want)
        same_bits(got[untouched], want[untouched])

    return compare


def rounded_once(got, want):
    """Float32 arithmetic and one rounding to nearest: in 16 bits, all but a few elements are the reference's."""
    within(*TOLERANCES[want.dtype.name])(got, want)
    if want.itemsize == 2:
        differ = np.count_nonzero((got != want) & ~np.isnan(want))
        assert differ <= 1 + want.size // 100, f"{differ} of {want.size} elements are rounded the other way"


def rounded_once_in(changed):
    """`rounded_once` at this index, and the same bits everywhere else."""

    def compare(got, want):
        rounded_once(got[changed], want[changed])
        kept = np.ones(want.shape, bool)
        kept[changed] = False
        same_bits(got[kept], want[kept])

    return compare


# One unit in the last place, at most, as a share of the value.
_ULP = {F32: 2.0**-23, BF16: 2.0**-7, F16: 2.0**-10}


def summed(got, want, roundings=1):
    """Float32 sums in any order. Terms cancel, so what is lost on the way counts against a typical value."""
    ulp, values = _ULP[want.dtype.name], want.astype(np.float32)
    typical = np.sqrt(np.mean(np.square(values[np.isfinite(values)]))) if np.isfinite(values).any() else 0
    within(atol=typical * (1e-5 + 2 * ulp * (roundings - 1)), rtol=ulp)(got, want)


def summed_twice(got, want):
    """Sums whose terms were themselves rounded to the result's dtype."""
    summed(got, want, roundings=2)


def summed_in_fp8(got, want):
    """Hopper's fp8 tensor cores keep some 14 bits of a sum, and truncate. That is bfloat16's error in any dtype."""
    as_bfloat16 = np.where(is_poison(want), poison(want.shape, BF16), want.astype(BF16))
    summed_twice(np.where(is_poison(got), poison(got.shape, BF16), got.astype(BF16)), as_bfloat16)


def requantized(got, want):
    """Sums of codes that were made on the way. A term near a tie takes either code, so a few rows are further off."""
    errors, values = got.astype(np.float32) - want.astype(np.float32), want.astype(np.float32)
    typical = np.sqrt(np.mean(np.square(values)))
    # Leaving the codes unrounded would be off by 3% in fp8.
    assert np.sqrt(np.mean(np.square(errors))) <= 0.015 * typical
    assert np.abs(errors).max() <= 0.25 * typical
