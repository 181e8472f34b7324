"""A copy keeps the bits that arithmetic would change, at shapes where XLA on a CPU has lost them."""

from dataclasses import replace

import pytest

from cases import latent_cache, latent_gather, residency, rows
from cases.case import edited
from cases.compare import same_bits
from cases.data import BF16, bits

from .harness import BACKENDS, arrays_in, check, over

SUBNORMAL, SIGNALLING_NAN = 0x0001, 0x7F81


def odd_bits(arguments):
    for array in arrays_in(arguments).values():
        if array.dtype.name == BF16:
            bits(array)[..., 0], bits(array)[..., -1] = SUBNORMAL, SIGNALLING_NAN


COPIES = [
    rows.scatter(5, 7, 64, BF16),
    rows.gather(6, 11, 9, BF16),
    residency.fetch(4, 20, 9, BF16),
    latent_cache.write(8, (1, 36), BF16, layers=(3,), wider=8),
    latent_cache.joined(2, 2, (1, 8), BF16, shared=True, values=128),
    latent_gather.gather([1, 0] * 35, BF16, width=8),
]


@pytest.mark.parametrize("backend", BACKENDS)
@over([replace(edited("odd_bits", case, odd_bits), compare=(same_bits,) * len(case.compare)) for case in COPIES])
def test_a_copy_keeps_subnormals_and_the_bits_of_nans(case, backend):
    check(case, *BACKENDS[backend])
