"""Each backend against the reference, on shapes, dtypes and options that the tables do not list."""

from effort import examples
from mappings import make_room_to_compile

from cases import STRATEGIES, drawn
from gemel import pallas_kernels
from gemel.interop.contracts import CONTRACTS

from .harness import arrays_in, check, jax_array, over
from .views import check_views, fused_slice

DRAWN = [drawn(op, number) for op in STRATEGIES for number in range(examples(3))]


@over(DRAWN)
def test_pallas(case):
    make_room_to_compile()
    check(case, pallas_kernels, jax_array)


@over(DRAWN)
def test_triton(case):
    check_views(case, fused_slice)


def test_every_op_is_drawn():
    assert {case.op for case in DRAWN} == set(CONTRACTS)


def test_every_op_with_tokens_is_drawn_with_none():
    def is_empty(case):
        arguments = case.build(0)
        arrays = [*arrays_in(arguments).values(), *filter(None, CONTRACTS[case.op](**arguments))]
        return any(0 in array.shape for array in arrays)

    # These take weights, or an entry for each expert.
    assert set(CONTRACTS) - {case.op for case in DRAWN if is_empty(case)} == {
        "dequantize",
        "align_batches",
        "describe_groups",
    }
