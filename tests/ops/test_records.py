"""Each record's bytes, worked out on paper. These judge the layouts, which the reference shares with the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cases.data import poison
from gemel.interop import reference

from .harness import BACKENDS, call, run

ONE, MINUS_TWO, BF16_THREE = 0x38, 0xC0, [0x40, 0x40]


@pytest.fixture(params=["reference", *BACKENDS])
def answer(request):
    if request.param == "reference":
        return lambda op, **arguments: call(reference, op, arguments)[-1]
    return lambda op, **arguments: run(request.param, op, arguments)[-1]


def page_with(answer, record, size, row):
    """The bytes of a page of two tokens, of which the second is `row`."""
    arguments = {"k_rope": None, "cache": poison((1, 2, size), "uint8"), "slots": np.array([1], np.int32)}
    return answer("write_latent_cache", latent=row[None].astype("bfloat16"), record=record, **arguments).ravel()


@pytest.mark.parametrize(
    ("record", "scales", "codes"),
    [
        ("fp8_g128", [1, 2**-13, 2, 2**-13], [0x7E, 0x7A]),
        ("fp8_g128_unrounded", [1, 2**-126, 10 / 7, 2**-126], [0x7E] * 2),
    ],
)
def test_the_656_bytes_are_codes_then_floats_then_the_rope_key(answer, record, scales, codes):
    row, want = np.zeros(576), np.zeros(656, np.uint8)
    row[[0, 1, 256, 575]] = 448, -2, 640, 3
    want[[0, 256, 1, 654, 655]] = *codes, MINUS_TWO, *BF16_THREE
    want[512:528] = np.array(scales, np.float32).view(np.uint8)
    assert_array_equal(page_with(answer, record, 656, row), [*[0xFF] * 656, *want])


def test_the_584_bytes_keep_their_exponents_at_the_end_of_the_page(answer):
    row, want = np.zeros(512), np.zeros(576, np.uint8)
    row[[64, 65, 448]] = 896, 2, 3
    want[[64, 65, 448, 449]] = 0x7E, ONE, *BF16_THREE
    # 1e-4 / 448 lies between 2**-23 and 2**-22.
    exponents = [105, 128, *[105] * 5, 0]
    assert_array_equal(page_with(answer, "fp8_g64", 584, row), [*[0xFF] * 576, *want, *[0xFF] * 8, *exponents])


def test_the_352_bytes_round_their_scales_up_and_transpose_them(answer):
    row, want = np.zeros(576), np.zeros(352, np.uint8)
    # Group 6 has a scale of 1. Group 1's would be 1.04, which is raised to 1.125 and not rounded to 1.
    row[[96, 97, 98, 99, 16, 513]] = 6, -0.75, 2.5, 5, 6.25, -2
    want[320:] = 1
    want[[48, 49, 8, 257, 320 + 8 * 2 + 1, 320 + 8]] = 0xA7, 0x64, 0x07, MINUS_TWO, ONE, ONE + 1
    assert_array_equal(page_with(answer, "fp4_g16", 352, row)[352:], want)


def test_an_nvfp4_slab_has_its_codes_then_its_scales_and_no_negative_zero(answer):
    qkv, one = np.zeros((1, 3, 32), np.float32), np.ones(32, np.float32)
    qkv[0, 2, 16:19] = 12, -0.1, -3
    cache = answer(
        "indexed_rope_and_cache", qkv=qkv, q_weight=one, k_weight=one, positions=np.zeros(1, np.int32), table=one[None],
        q_heads=1, kv_heads=1, slots=np.array([5], np.int32), k_scale=one[:1], v_scale=2 * one[:1],
        kv_cache=poison((1, 2, 8, 18), "uint8"),
    )  # fmt: skip
    keys, values = want = poison((2, 144), "uint8")
    want[:, 80:96] = 0
    keys[[128 + 10, 128 + 11]] = 1
    values[[88, 89, 128 + 8 + 1, 128 + 8 + 5]] = 0x07, 0x0B, 1, ONE
    assert_array_equal(cache.reshape(2, 144), want)
