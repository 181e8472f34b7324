"""Polynomials that both backends evaluate, highest power first.

A GPU's own tanh has 11 bits, its logarithm has few near 1, and `1 + erf(x)` cancels below zero. Minimax fits keep their
relative accuracy.
"""

import math

# log2 of the normal distribution's mass beyond `x >= 0`. The mass is right to 6e-8, and to 7e-5 of itself up to x = 6.
# The fit falls for good after that, so it needs no clamp.
LOG2_NORMAL_TAIL = (
    -1.2061084e-08,
    4.3259485e-07,
    -6.462383e-06,
    5.0787137e-05,
    -0.00019416452,
    -0.00016892974,
    0.0071393866,
    -0.05255897,
    -0.45918748,
    -1.1511073,
    -1.0,
)

# tanh(x) = x * numerator(x²) / denominator(x²), to 3e-7 of itself. Past the reach, tanh rounds to 1.
TANH_NUMERATOR = (1.3419819e-08, 2.0661262e-05, 0.0034989961, 0.1338398, 1.0)
TANH_DENOMINATOR = (7.804729e-07, 0.00032910384, 0.025890207, 0.467173, 1.0)
TANH_REACH = 9.0


def tanh_under(cap: float) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """`cap * tanh(x / cap)` is `x` times the ratio of two polynomials in `(x * factor)²`: the factor, then those.

    It is 1, which saves a product, unless the coefficients would leave float32's range.
    """
    factor = 1.0 if 2**-10 < cap < 2**10 else 1 / cap
    numerator, denominator = (
        tuple(term / (cap * factor) ** (2 * power) for power, term in enumerate(terms[::-1]))[::-1]
        for terms in (TANH_NUMERATOR, TANH_DENOMINATOR)
    )
    return factor, numerator, denominator


# log(1 + x) / x for x from 0 to 1, to 1e-7 of itself.
LOG1P_RATIO = (0.005364724, -0.030065417, 0.07920397, -0.13753758, 0.19153637, -0.24857159, 0.3332132, -0.49999648, 1.0)

LOG2_E = math.log2(math.e)
# GELU's tanh form is x / (1 + 2 ** (x * this(x²))), exactly.
GELU_TANH_EXPONENT = tuple(-2 * math.sqrt(2 / math.pi) * LOG2_E * term for term in (0.044715, 1))
