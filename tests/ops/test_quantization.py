"""The quantizers: answers worked out on paper, and the paths that their few thorough cases do not reach."""

import re

import numpy as np
import pytest
import torch

from cases.compare import same_bits
from cases.quantization import CASES, quantize
from gemel import pallas_kernels, torch_kernels
from gemel.interop import reference, thread_code
from gemel.interop.formats import FP8
from gemel.pallas_kernels import targets
from gemel.pallas_kernels.quantization import gpu
from gemel.pallas_kernels.targets import mosaic, triton

from .harness import BACKENDS, TORCH_DEVICE, call, check, jax_array, numpy_array, over, run, torch_tensor
from .test_absent_hardware import compiled_kernels

# One case for each way in which Hopper cuts a matrix.
CUTS = ("fp8:tensor-37x131", "fp8:96", "fp8:512", "fp8:4x48", "uint4", "nvfp4:swizzled-150", "fp8:64", "fp8:128-21x")
everywhere = pytest.mark.parametrize("backend", ["reference", *BACKENDS])


def quantized(backend, x, format, **arrays):
    arguments = {"x": np.asarray(x, np.float32), "format": format, **arrays}
    return call(reference, "quantize", arguments) if backend == "reference" else run(backend, "quantize", arguments)


@everywhere
def test_fp8_rounds_every_bfloat16_to_nearest_and_saturates(backend):
    x = np.arange(2**16, dtype=np.uint16).view("bfloat16").astype(np.float32).reshape(16, -1)
    x[np.isnan(x)] = 465
    codes, _, _ = quantized(backend, x, "fp8:tensor", scales=np.ones((1, 1), np.float32))
    same_bits(codes, x.clip(-448, 448).astype(FP8))


@everywhere
def test_fp4_ties_go_to_the_even_code_and_the_first_code_lies_lowest(backend):
    x = [[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.26, -0.74, -1.26, -1.74, -2.6, -3.4, -5.1, -0.1]]
    codes, scales, _ = quantized(backend, x, "nvfp4")
    assert codes.tolist() == [[0x20, 0x42, 0x64, 0x76, 0x99, 0xBB, 0xDD, 0x8F]]
    assert scales.astype(float).tolist() == [[1]]


@everywhere
def test_mxfp4_steps_up_at_seven(backend):
    _, scales, _ = quantized(backend, np.repeat([[6, 6.99, 7, 1, 0]], 32, 1), "mxfp4")
    assert scales.tolist() == [[127, 127, 128, 125, 0]]


@everywhere
def test_a_swizzled_scale_lies_where_blackwell_reads_it(backend):
    x = np.zeros((34, 112))
    x[33, 5 * 16] = 6
    _, scales, _ = quantized(backend, x, "nvfp4:swizzled")
    assert scales.shape == (128, 8)
    assert np.flatnonzero(scales.view(np.uint8)).tolist() == [533]


@everywhere
def test_zero_points_serve_an_offset_a_constant_and_an_empty_row(backend):
    codes, scales, zeros = quantized(backend, [[100, 151, 355], [510, 510, 510], [0, 0, 0]], "int8:row:asymmetric")
    assert codes.tolist() == [[-128, -77, 127], [127] * 3, [-128] * 3]
    assert (scales.ravel().tolist(), zeros.ravel().tolist()) == ([1, 2, 0], [-228, -128, -128])


@everywhere
def test_an_unsigned_range_includes_zero(backend):
    codes, scales, zeros = quantized(backend, [[10, 30, 5, 20, -3, 12, 0, 1.5]], "uint4:4:asymmetric")
    assert (codes.tolist(), scales.tolist(), zeros.tolist()) == ([[0xF5, 0xA2, 0xF0, 0x53]], [[2, 1]], [[0, 3]])


@everywhere
def test_only_a_truncated_format_rounds_toward_zero(backend):
    x = [[127, 2.7, -2.7, 2.5]]
    assert quantized(backend, x, "int8:4")[0].tolist() == [[127, 3, -3, 2]]
    assert quantized(backend, x, "int8:4:truncated")[0].tolist() == [[127, 2, -2, 2]]


@pytest.mark.parametrize(
    "format", ["fp8:tensor", "fp8:row", "fp8:32", "int8:row", "uint4:32:asymmetric", "nvfp4", "mxfp4"]
)
def test_zeros_decode_to_zeros_and_overflow_stays_finite(format):
    """The backends are held to the reference's bytes by the cases."""
    assert not reference.dequantize(*quantized("reference", np.zeros((2, 32)), format), format=format).any()
    codes, scales, _ = quantized("reference", np.repeat([[np.inf, -np.inf], [3e38, 0]], 16, 1), format)
    assert np.isfinite(codes.astype(float)).all() and np.isfinite(scales.astype(float)).all()


def test_column_major_scales_leave_their_padding_alone():
    arguments = quantize("fp8:64", (5, 192)).build(0)
    padded = torch.full((3, 8), -1.0, device=TORCH_DEVICE)
    torch_kernels.quantize(torch_tensor(arguments["x"]), format="fp8:64", out_scales=padded.T[:5])
    same_bits(numpy_array(padded), np.pad(reference.quantize(**arguments)[1].T, ((0, 0), (0, 3)), constant_values=-1))


@pytest.mark.no_gpu
@over(next(case for case in CASES if case.name.startswith(cut)) for cut in CUTS)
def test_hoppers_tiles_in_the_simulator(case, monkeypatch):
    """Mosaic GPU cuts a matrix in its own way, and pads a tile to its layout."""
    plan, units = gpu._plan, []

    def as_on_hopper(job, elements, hopper):
        units.append((made := plan(job, elements, True)).launch_tile)
        return made

    monkeypatch.setattr(gpu, "_plan", as_on_hopper)
    monkeypatch.setattr(
        triton.TritonProgram, "padded", lambda _, shape: mosaic.MosaicProgram([], units[-1]).padded(shape)
    )
    # JAX must neither reuse nor keep a kernel that was traced otherwise.
    targets.selection._jitted.cache_clear()
    with targets.use("triton_simulator"):
        check(case, pallas_kernels, jax_array)
    assert units
    targets.selection._jitted.cache_clear()


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("format", ["fp8:tensor", "fp8:row", "nvfp4:swizzled"])
def test_triton_divides_exactly_and_converts_in_hardware_where_there_is_any(format, capability):
    *_, kernel = compiled_kernels(quantize(format, (3, 256)), capability)
    # An estimate is exact once Newton's step has corrected it.
    corrected = re.sub(r"\\\$\d", r"%\\w+", re.escape(thread_code.INVERSE))
    ptx = re.sub(corrected, "rcp.rn.f32", kernel.asm["ptx"])
    assert "div.rn.f32" in ptx or "rcp.rn.f32" in ptx
    assert not any(word in ptx for word in ("div.full", ".approx", ".f64"))
    assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == (capability == 90 and format.startswith("fp8"))
