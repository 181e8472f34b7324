"""What the case table cannot list: any mix of attention's options, and what a call costs."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import examples
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mappings import make_room_to_compile

from cases.attention import draw_paged_attention, draw_ragged_attention
from cases.attention_inputs import attention
from cases.data import BF16
from cases.draw import Draw
from gemel import pallas_kernels, torch_kernels
from gemel.interop import tuning
from gemel.interop.plans.attention import MAX_SPLITS, plan_attention
from gemel.interop.plans.prefill import PrefillTiling
from gemel.pallas_kernels.targets.mosaic import MosaicGpu
from gemel.torch_kernels import runtime
from gemel.torch_kernels.attention.balance import balance

from .harness import (
    BACKENDS,
    call,
    converted,
    expect_contract,
    poisoned_allocations,
    torch_tensor,
)
from .machine_code import disassembled
from .scratch import allocated_by_pallas, allocated_by_triton

STRATEGIES = st.sampled_from([draw_paged_attention] * 3 + [draw_ragged_attention])
OPTIONS = {"window": 16, "chunk_size": 16, "soft_cap": 4.0} | dict.fromkeys(
    ["causal_sequences", "prefix_ranges", "alibi_slopes", "tree_bias", "sinks", "out_scale"], True
)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=examples(25), derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(strategy=STRATEGIES, random=st.randoms(), seed=st.integers(0, 99))
def test_any_options_pages_and_lengths(backend, strategy, random, seed):
    """The seed shuffles the pages. Every slot and table entry that must not be read is a trap."""
    make_room_to_compile()
    (ops, convert), case = BACKENDS[backend], strategy(Draw(random))
    arguments = case.build(seed)
    arrays = converted(arguments, convert)
    with poisoned_allocations():
        expect_contract(case, arguments, arrays, call(ops, case.op, arrays))


def test_one_long_sequence_gets_most_of_the_programs():
    lengths = [2048] * 7 + [131072] + [1024] * 8
    plan = plan_attention(tokens=16, sequences=16, group=4, kv_heads=8, max_keys=131072, rows=16, resident_programs=264)
    starts, kv_lengths = (torch_tensor(np.array(each, np.int32)) for each in (range(17), lengths))
    splits, leading = balance(plan, 16, starts, kv_lengths, 131072, paged=True).split([16, 33])
    assert splits.tolist() == [0] * 7 + [27] + [0] * 8
    assert leading.tolist() == [7 * MAX_SPLITS + split for split in range(27)] + [plan.tiles * MAX_SPLITS] * 6


def test_the_tiles_of_a_last_wave_are_split_among_all_the_programs():
    shapes = {"tokens": 19, "sequences": 19, "group": 16, "kv_heads": 1, "max_keys": 2048, "rows": 16}
    plan = plan_attention(**shapes, resident_programs=16, evens_waves=True)
    starts, kv_lengths = (torch_tensor(np.array(each, np.int32)) for each in (range(20), [2000] * 19))
    assert balance(plan, 19, starts, kv_lengths, 2048, paged=True)[:19].tolist() == [5] * 3 + [0] * 16


def launches(backend, tokens, sequences, context, **options):
    """All the bytes that a call on Hopper at Llama-3-8B's shape allocates, and the grid of each of its kernels."""
    shapes = [(tokens, 32, 128), *[(8, 16, 8, 128)] * 2, (sequences, context // 16), (sequences + 1,), (sequences,)]
    arrays = [np.zeros(shape, BF16 if len(shape) > 2 else np.int32) for shape in shapes]
    attend = functools.partial(BACKENDS[backend][0].paged_attention, **options)
    if backend == "jax":
        return allocated_by_pallas(attend, *arrays)
    grids, tensors = [], [torch_tensor(array).cpu() for array in arrays]
    with mock.patch.object(torch_kernels.attention, "launch", lambda _, grid, **__: grids.append(grid)):
        return allocated_by_triton(attend, *tensors), grids


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_window_is_launched_alike_in_any_context(backend):
    short, long = (launches(backend, 16, 16, context, window=4096) for context in (2**13, 2**17))
    assert short == long != launches(backend, 16, 16, 2**17)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (256, 256), (512, 9), (8192, 4)])
def test_scratch_is_bounded_whatever_the_context(backend, tokens, sequences):
    result, most_parts, counter = tokens * 32 * 128 * 2, 4096 * 32 * (128 + 1) * 4, 4
    long, longer = (launches(backend, tokens, sequences, context)[0] for context in (2**18, 2**20))
    assert result <= long == longer <= result + (1.01 * most_parts if tokens <= 512 else counter)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("capability", "specialized"), [(90, True), (80, False)])
def test_a_long_prefill_compiles_with_a_producer_only_for_hopper(capability, specialized):
    case = attention("long", [(512, 600)], (4, 1), 128, BF16, window=300, return_lse=True)
    with runtime.compile_only(capability) as compiled:
        torch_kernels.paged_attention(**converted(case.build(0), torch_tensor))
    [kernel] = compiled
    assert ("setmaxnreg" in kernel.asm["ptx"]) == specialized
    assert kernel.metadata.shared <= (227 if specialized else 163) * 1024


@pytest.mark.no_gpu
def test_three_consumers_fit_their_registers():
    """One spill, even in a producer, makes ptxas spill in the consumers' loops too."""
    case = attention("long", [(512, 600)], (4, 1), 128, BF16, return_lse=True)
    three = mock.patch.object(torch_kernels.attention, "choose_prefill", return_value=PrefillTiling(3, 128, 2))
    with runtime.compile_only(90) as compiled, three:
        torch_kernels.paged_attention(**converted(case.build(0), torch_tensor))
    kernel, _merge = compiled
    assert kernel.metadata.num_warps == 16
    assert "STL" not in disassembled(kernel.asm["cubin"])


@pytest.mark.no_gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_batch_invariant_call_takes_no_tuned_settings(batch_invariant):
    arguments = converted(attention("short", [(1, 20)], (2, 1), 64, BF16).build(0), torch_tensor)
    with tuning.trial({}) as offers:
        torch_kernels.paged_attention(**arguments, batch_invariant=batch_invariant)
    assert bool(offers) != batch_invariant


@functools.cache
def kernel_size(backend, option=None):
    """The operations in a decode's kernel for Hopper."""
    options = {option: OPTIONS[option]} if option else {}
    case = attention("sized", [(1, 100)] * 2, (4, 2), 64, BF16, page_size=16, **options)
    arguments = converted(case.build(0), BACKENDS[backend][1])
    if backend == "jax":
        run, kernels = MosaicGpu._run, []

        def record(target, launch):
            kernels.append(str(jax.make_jaxpr(lambda: run(target, launch))()))
            return launch.buffers(fresh=jnp.zeros)

        with mock.patch.object(MosaicGpu, "_run", record), pallas_kernels.targets.use("mosaic_gpu"):
            jax.jit(lambda: pallas_kernels.paged_attention(**arguments)).lower()
    else:
        with runtime.compile_only(90) as compiled:
            torch_kernels.paged_attention(**arguments)
        kernels = [kernel.asm["ttir"] for kernel in compiled]
    [kernel] = kernels
    return sum(" = " in line and not line.startswith("#") for line in kernel.splitlines())


@pytest.mark.no_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_that_is_off_is_not_compiled_in(backend, option):
    """One that was switched at run time would leave the kernel the same size."""
    assert kernel_size(backend) < kernel_size(backend, option)
