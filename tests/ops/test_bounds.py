"""Whatever its indices and lengths hold, and however long its rows are, a kernel stays inside its arrays."""

import functools
import mmap

import jax
import pytest
import torch
import triton
import triton.language as tl
from effort import examples
from triton.runtime.errors import InterpreterError

from cases import CASES
from cases.data import is_poison, poison
from cases.indices import INDEXED, indices_in, spoiled
from gemel import pallas_kernels, torch_kernels
from gemel.interop import for_torch
from gemel.interop.contracts import values
from gemel.pallas_kernels.targets.base import Block
from gemel.pallas_kernels.targets.triton import Triton
from gemel.torch_kernels import runtime

from .guards import guarded_pallas, guarded_triton
from .harness import THOROUGH, call, check, converted, jax_array, numpy_array, over, run, torch_tensor

# Elements of poison on each side of an array. It keeps the alignment, and so the compiled kernels.
MARGIN = 2**16
# Linux's, which Python names only from 3.13. The gaps between rows are never touched.
MAP_NORESERVE = 0x4000
# For Hopper's own bodies, which small cases may not reach.
ON_HOPPER = (
    "paged_attention-decode",
    "paged_attention-long_prefill",
    "ragged_attention-long",
    "latent_attention-uneven",
)
ON_HOPPER += ("sparse_latent_attention-decode", "chunked_delta_rule", "chunked_scan", "grouped_matmul")
REAL = [next(case for case in CASES if case.gpu and str(case).startswith(name)) for name in ON_HOPPER]
RECORDS = next(case for case in CASES if case.op == "latent_attention" and "fp8_g128" in case.name and not case.gpu)


def test_every_index_that_has_a_rule_is_spoiled():
    tried = {(case.op, name) for case, names in INDEXED.items() for name in names}
    assert not {(op, rule.name) for op, rules in values.RULES.items() for rule in rules} - tried


@pytest.mark.no_gpu
@over(INDEXED)
def test_triton_with_wild_indices(case):
    for arguments in spoiled(case, INDEXED[case], examples(2)):
        with guarded_triton():
            run("torch", case.op, arguments)


@pytest.mark.no_gpu
@over(INDEXED)
def test_pallas_with_good_and_wild_indices(case):
    with guarded_pallas():
        check(case, pallas_kernels, jax_array)
    for arguments in spoiled(case, INDEXED[case], examples(4)):
        with guarded_pallas():
            run("jax", case.op, arguments)


def check_margins(ops, op, arguments):
    buffers = []

    def inside_poison(array):
        whole = poison((array.size + 2 * MARGIN,), array.dtype)
        whole[MARGIN:-MARGIN] = array.ravel()
        buffers.append(tensor := torch_tensor(whole))
        return tensor[MARGIN:-MARGIN].view(array.shape)

    call(ops, op, converted(arguments, inside_poison))
    for tensor in buffers:
        assert is_poison(numpy_array(tensor[:MARGIN])).all() and is_poison(numpy_array(tensor[-MARGIN:])).all()


@pytest.mark.gpu
@pytest.mark.parametrize("ops", [torch_kernels, for_torch(pallas_kernels)], ids=["triton", "pallas"])
@over([*INDEXED, *REAL])
def test_compiled_kernels_with_wild_indices(case, ops):
    """A far access faults, and a near write shows in the margins."""
    for arguments in spoiled(case, INDEXED.get(case) or indices_in(case.build(0)), 3):
        check_margins(ops, case.op, arguments)


def with_far_rows(axis, array):
    """The later half of that axis lies past element 2^31, at a stride that fits in 32 bits."""
    tensor = torch_tensor(array)
    if array.ndim <= axis or (length := array.shape[axis]) < 3:
        return tensor
    strides = list(tensor.stride())
    strides[axis] = 2**31 // max(length // 2, 2) + array.size
    size = length * strides[axis] * array.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(array.shape, strides).copy_(tensor)


@pytest.mark.no_gpu
@pytest.mark.parametrize("axis", [0, 1])
@over([*{case.op: case for case in reversed(THOROUGH)}.values(), RECORDS])
def test_triton_with_every_array_past_2_to_the_31(case, axis):
    with guarded_triton():
        check(case, torch_kernels, functools.partial(with_far_rows, axis))


@triton.jit
def store_kernel(out, place, PDL: tl.constexpr):
    tl.store(out + place, 1.0)


@pytest.mark.no_gpu
@pytest.mark.parametrize("place", [-1, 4])
def test_a_stray_store_would_be_noticed(place):
    def store_in_triton(place):
        with guarded_triton():
            runtime.launch(store_kernel, (1,), warps=1, out=torch.zeros(4), place=place)

    def store_in_pallas(place):
        def kernel(p, out):
            p.store(out.at[p.ids[0] + place][:1], jax.numpy.ones((1, 8)))

        with guarded_pallas():
            out = Block(jax.numpy.zeros((4, 1, 8)))
            jax.block_until_ready(Triton(1, interpret=True).launch(kernel, grid=(1,), tile=(1, 8), outputs=[out]))

    for store, error in ((store_in_triton, InterpreterError), (store_in_pallas, AssertionError)):
        store(3)
        with pytest.raises(error, match="out of bounds"):
            store(place)
