"""What racecheck is shown in place of one thread's arrival for its warps. `python -m tests.sanitized` runs it."""

import re

import pytest
import torch
from ops.harness import call, converted, torch_tensor
from ops.machine_code import disassembled
from sanitized.arrivals import KERNELS, by_every_thread, rewrite_when_compiling
from sanitized.controls import SIZE, in_gluon

from cases import CASES
from gemel import torch_kernels
from gemel.torch_kernels import runtime

ELECTED = "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r2];"


@pytest.mark.parametrize(
    ("meeting", "each"), [("bar.sync 2, 128;", 1), ("bar.sync 3, 64;", 2), ("bar.warp.sync -1;", 4)]
)
def test_the_threads_that_met_share_one_arrival(meeting, each):
    assert by_every_thread(f"@%p1 mbarrier.init.shared::cta.b64 [%r2], 3;\n{meeting}\n{ELECTED}").splitlines() == [
        "@%p1 mbarrier.init.shared::cta.b64 [%r2], 384;",
        meeting,
        f"mbarrier.arrive.shared::cta.b64 _, [%r2], {each};",
    ]


@pytest.mark.parametrize(
    ("guard", "arrival"),
    [
        ("@%p1 ", "mbarrier.arrive.expect_tx.shared.b64 _, [%r2], 4096;"),
        ("", "cp.async.mbarrier.arrive.noinc.shared.b64 [%r2];"),
    ],
)
def test_a_copys_arrival_is_made_up_to_a_whole_one_by_the_same_threads(guard, arrival):
    rest = "mbarrier.arrive.shared::cta.b64 _, [%r2], 127;"
    assert by_every_thread(guard + arrival).splitlines() == [guard + rest, guard + arrival]


@pytest.mark.parametrize(
    "between",
    [
        "st.shared.b32 [%r3], %r4;",
        "@%p2 ld.volatile.shared.b32 %r4, [%r3];",
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r3], {%r4, %r5, %r6, %r7};",
        "wgmma.wait_group.sync.aligned 0;",
        "$L__BB0_7:",
    ],
)
def test_a_real_race_is_not_rewritten_away(between):
    with pytest.raises(AssertionError, match="not just met"):
        by_every_thread(f"bar.sync 2, 128;\n{between}\n{ELECTED}")


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "name", ["ragged_attention-few_keys_prefill-2x2x192", "latent_attention-uneven-16x512x64-bfloat16"]
)
def test_a_rewritten_kernel_assembles_and_stays_out_of_the_real_ones_cache(name):
    case = next(case for case in CASES if str(case).startswith(name))

    def cubin():
        with runtime.compile_only(90) as compiled:
            call(torch_kernels, case.op, converted(case.build(0), torch_tensor))
        [kernel] = (kernel for kernel in compiled if KERNELS.search(kernel.asm["ptx"]))
        return kernel.asm["cubin"]

    with rewrite_when_compiling():
        rewritten = cubin()
    assert cubin() != rewritten


@pytest.mark.no_gpu
def test_the_control_is_rewritten_and_still_stores_after_it_arrives_and_not_by_stmatrix():
    with runtime.compile_only(90) as compiled:
        in_gluon(torch.zeros(2 * SIZE, dtype=torch.int32))
    code = disassembled(compiled[0].asm["cubin"])
    # One thread's arrival has a predicate, and counts a fixed 1 (A1T0) in place of a register.
    steps = re.findall(r"(@\S+ )?(SYNCS\.ARRIVE\S+|STS\.U8|STSM)", code)
    assert steps == [("", "SYNCS.ARRIVE.TRANS64.ART0"), ("", "STS.U8")]
