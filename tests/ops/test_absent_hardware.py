"""What a CPU can show about the other targets: the kernels lower, compile, and give the right results simulated."""

import inspect
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.mosaic.gpu import dialect_lowering
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from jaxlib.mlir import ir

from cases import CASES
from cases.attention import attention
from cases.data import BF16, F32
from cases.indices import INDEXED
from gemel import pallas_kernels, torch_kernels
from gemel.interop.contracts import CONTRACTS
from gemel.pallas_kernels import targets
from gemel.torch_kernels import runtime

from .harness import THOROUGH, arrays_in, as_function, call, check, converted, jax_array, over, torch_tensor
from .machine_code import descriptors_unset_on_some_path, disassembled, instructions, is_suspect, left_operand_sources

pytestmark = pytest.mark.no_gpu

# Each target's device, its platform, and the custom call that its kernels become.
LOWERINGS = {
    "mosaic_gpu": ("NVIDIA H100", "cuda", "@mosaic_gpu"),
    "triton": ("NVIDIA A100", "cuda", "@__gpu$xla.gpu.triton"),
    "tpu": ("TPU v6e", "tpu", "@tpu_custom_call"),
}
SHARED_MEMORY = {90: 227 * 1024, 80: 163 * 1024}
# These ops make a product's left operand from masks, where a compiler can fold some of it.
WITH_BUILT_OPERANDS = ("chunked_delta_rule", "prepare_delta_chunks")


def has_tokens(case):
    leading = next(iter(inspect.signature(CONTRACTS[case.op]).parameters))
    return case.build(0)[leading].size > 0


def refusing_constant_tiles(lower):
    """Mosaic GPU lowers an `inline_mgpu` whose operand has folded to a constant tile, but then cannot compile it."""

    def checked(module, *arguments, **options):
        operands = []

        def note(operation):
            operands.extend(operation.operands if operation.name == "mosaic_gpu.custom_primitive" else ())
            return ir.WalkResult.ADVANCE

        module.operation.walk(note)
        tiles = (value for value in operands if isinstance(value.type, ir.VectorType))
        assert not [str(tile) for tile in tiles if getattr(tile.owner, "name", "") == "arith.constant"]
        return lower(module, *arguments, **options)

    return checked


def lowered_text(case, target):
    kind, platform, _ = LOWERINGS[target]
    arguments = case.build(0)
    with (
        targets.use(target),
        mock.patch.object(
            dialect_lowering, "lower_mgpu_dialect", refusing_constant_tiles(dialect_lowering.lower_mgpu_dialect)
        ),
        use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(kind, 1, platform))),
    ):
        traced = jax.jit(as_function(pallas_kernels, case.op, arguments)).trace(arrays_in(arguments))
        return traced.lower(lowering_platforms=(platform,)).as_text()


def compiled_kernels(case, capability):
    with runtime.compile_only(capability) as compiled:
        call(torch_kernels, case.op, converted(case.build(0), torch_tensor))
    return compiled


@pytest.mark.parametrize("target", LOWERINGS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_pallas_lowers_to_a_kernel_unless_there_are_no_tokens(case, target):
    *_, custom_call = LOWERINGS[target]
    assert (custom_call in lowered_text(case, target)) == has_tokens(case)


def saw_a_race(capfd):
    """The TPU simulator prints a race and carries on."""
    jax.effects_barrier()
    return "RACE DETECTED" in capfd.readouterr().out


@over(THOROUGH)
def test_pallas_in_the_tpu_simulator(case, capfd):
    with targets.use("tpu_simulator"):
        check(case, pallas_kernels, jax_array)
    assert not saw_a_race(capfd)


def test_a_race_would_be_noticed(capfd):
    """Every token is written to one slot."""
    rows, cache = np.ones((64, 1, 128), F32), np.zeros((1, 16, 1, 128), F32)
    with targets.use("tpu_simulator"):
        pallas_kernels.write_cache(rows, rows, cache, cache, np.zeros(64, np.int32))
    assert saw_a_race(capfd)


@over(case for case in THOROUGH if case not in INDEXED)
def test_pallas_in_the_gpu_simulator(case):
    """`test_bounds.py` simulates the others."""
    with targets.use("triton_simulator"):
        check(case, pallas_kernels, jax_array)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@over(THOROUGH)
def test_triton_compiles_and_fits(case, capability):
    kernels = compiled_kernels(case, capability)
    assert kernels
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]


@over(case for case in THOROUGH if case.op in WITH_BUILT_OPERANDS)
def test_no_wgmma_takes_a_literal_in_its_left_operand(case):
    code = [line for kernel in compiled_kernels(case, 90) for line in instructions(disassembled(kernel.asm["cubin"]))]
    sources = list(left_operand_sources(code))
    assert sources
    assert not list(filter(is_suspect, sources))


@over(case for case in CASES if not case.gpu and (case.thorough or case.op in WITH_BUILT_OPERANDS))
def test_every_path_to_a_wgmma_sets_its_descriptor(case):
    for kernel in compiled_kernels(case, 90):
        assert "wgmma" not in kernel.asm["ptx"] or not descriptors_unset_on_some_path(disassembled(kernel.asm["cubin"]))


def test_a_descriptor_that_is_set_only_before_a_loop_would_be_noticed():
    code = ["@P0 BRA `(.L_x_1)", "UMOV UR7, 0x40000040", ".L_x_1:", "HGMMA.64x16x8.F32.TF32 R24, R48, gdesc[UR4], R24"]
    for lines, unset in ((code, code[-1:]), (code[1:], [])):
        listing = "\n".join(line if line.startswith(".") else f"/*0000*/ {line} ;" for line in lines)
        assert descriptors_unset_on_some_path(listing) == unset


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize(("dtype", "head_size"), [(dtype, size) for dtype in (F32, BF16) for size in (128, 256, 512)])
def test_attention_fits_the_99_kib_of_a_consumer_card(queries, dtype, head_size):
    [kernel] = compiled_kernels(attention("wide", [(queries, 200)], (4, 1), head_size, dtype), 89)
    assert kernel.metadata.shared <= 99 * 1024


@over(case for case in THOROUGH if case.op in ("merge_attention", "convert_cache", "write_transposed_cache"))
def test_ada_does_not_round_to_fp8_through_float16(case):
    assert not any("cvt.rz.f16.f32" in kernel.asm["ptx"] for kernel in compiled_kernels(case, 89))


@over(case for case in CASES if not case.gpu and not has_tokens(case))
def test_triton_launches_nothing_for_no_tokens(case):
    assert compiled_kernels(case, 90) == []
