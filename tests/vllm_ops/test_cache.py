"""vLLM's cache writes and copies, beyond their recordings. Each layout is worked out here from its formula."""

import ctypes
import subprocess
import sys
from unittest import mock

import pytest
import torch
from ops.harness import TORCH_DEVICE

from gemel import torch_kernels
from gemel.interop.vllm import VllmOps, copies

from .harness import backend_calls, expect_refusal, integers, normal, recorded_call, recordings

RECORDINGS = recordings("attention", "reshape_and_cache|convert_fp8|swap_blocks")

# As vLLM 0.35 registers them.
SCHEMAS = [
    "reshape_and_cache_flash(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping,"
    " str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()",
    "reshape_and_cache(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping,"
    " str kv_cache_dtype, Tensor k_scale, Tensor v_scale, bool interleaved_v=False) -> ()",
    "convert_fp8(Tensor! dst_cache, Tensor src_cache, float scale, str kv_cache_dtype) -> ()",
    "swap_blocks(Tensor src, Tensor! dst, int block_size_in_bytes, Tensor block_mapping) -> ()",
    "swap_blocks_batch(Tensor src_ptrs, Tensor dst_ptrs, Tensor sizes, bool is_src_access_order_any=False) -> ()",
]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SLOTS = [21, -1, 2, 15]
WRITTEN = [(token, *divmod(slot, 8)) for token, slot in enumerate(SLOTS) if slot >= 0]


def floats(values):
    return torch.tensor(values, device=TORCH_DEVICE)


def poison(*shape):
    return torch.full(shape, 0xFF, dtype=torch.uint8, device=TORCH_DEVICE)


def random_bytes(*shape):
    return normal(*shape).view(torch.uint8)[..., 1::4].contiguous()


def codes_of(x, scale, dtype):
    top = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-top, top).to(dtype).view(torch.uint8)


@pytest.mark.parametrize(("name", "dtype", "held_as"), [("fp8", E4M3, E4M3), ("fp8_e5m2", E5M2, torch.uint8)])
def test_fp8_keys_and_values_packed_in_one_buffer(ops, name, dtype, held_as):
    (k, v), pages, scales = (300 * normal(2, 5, 3, 40)).half(), poison(3, 3, 8, 80), floats([[0.3, 3, 0.01], [1, 7, 2]])
    wanted = pages.clone()
    for token, page, row in WRITTEN:
        halves = [codes_of(x[token], scale[:, None], dtype) for x, scale in zip((k, v), scales, strict=True)]
        wanted[page, :, row] = torch.cat(halves, 1)
    ops.reshape_and_cache_flash(k, v, *pages.view(held_as).transpose(1, 2).chunk(2, 3), integers(SLOTS), name, *scales)
    assert torch.equal(pages, wanted)


def decoded_nvfp4(page, head, row, *, by_head, swizzled):
    """Take one row of 64 values out of a page of 8 tokens and 2 heads, and leave poison in its place."""
    codes, scales = page.split([16 * 32, 16 * 4])
    codes, scales = (x.view(2, 8, -1)[head] if by_head else x.view(8, 2, -1)[:, head] for x in (codes, scales))
    group = torch.arange(4)
    place = 16 * (row // 4) + 4 * group + row % 4 if swizzled else 4 * row + group
    values = FP4[torch.stack([codes[row] & 15, codes[row] >> 4], 1).long()].view(4, 16)
    values = values * scales[place // 4, place % 4].view(E4M3).float()[:, None]
    codes[row], scales[place // 4, place % 4] = 0xFF, 0xFF
    return values


@pytest.mark.parametrize("by_head", [False, True], ids=["NHD", "HND"])
def test_nvfp4_pages_decode_to_their_input_and_four_over_six_is_closer(ops, by_head):
    inputs, scales, errors = normal(2, 4, 2, 64).bfloat16(), (0.5, 0.03), {}
    for name in ("nvfp4", "nvfp4_4over6"):
        pages, errors[name] = poison(3, 2, 16 * 36), []
        views = pages.view(3, 2, 2, 8, 36).transpose(2, 3) if by_head else pages.view(3, 2, 8, 2, 36)
        ops.reshape_and_cache_flash(*inputs, *views.unbind(1), integers(SLOTS), name, *map(floats, scales))
        pages = pages.cpu()
        for side, head in ((0, 0), (0, 1), (1, 0), (1, 1)):
            for token, page, row in WRITTEN:
                given = inputs[side, token, head].float().cpu().view(4, 16)
                error = (
                    decoded_nvfp4(pages[page, side], head, row, by_head=by_head, swizzled=side) * scales[side] - given
                )
                # Half of the widest step, with room for the rounding of the scale.
                assert (error.abs() <= 0.19 * given.abs().amax(1, keepdim=True)).all()
                errors[name].append(error.square().sum(1))
        assert (pages == 0xFF).all()
    gain = torch.cat(errors["nvfp4"]) - torch.cat(errors["nvfp4_4over6"])
    assert gain.min() >= -1e-6 and gain.max() > 0.01


@pytest.mark.parametrize(
    ("name", "dtype"), [("auto", torch.float32), ("bfloat16", torch.bfloat16), ("fp8", torch.uint8)]
)
def test_reshape_and_cache_interleaves_values(ops, name, dtype):
    k, v = normal(2, 5, 2, 32).to(torch.float16 if name == "fp8" else dtype)
    run, slots, scale = 16 // dtype.itemsize, [53, -1, 2, 31], floats(0.3)
    k_cache, v_cache = normal(2, 2, 32 // run, 32, run).abs().to(dtype), normal(2, 2, 32, 32).abs().to(dtype)
    keys, values = (codes_of(x, scale[None, None], E4M3) if name == "fp8" else x for x in (k, v))
    wanted = k_cache.clone(), v_cache.clone()
    for token in (0, 2, 3):
        page, row = divmod(slots[token], 32)
        wanted[0][page, :, :, row] = keys[token].view(2, -1, run)
        wanted[1][page].view(2, -1)[:, row // run * 32 * run + torch.arange(32) * run + row % run] = values[token]
    ops.reshape_and_cache(k, v, k_cache, v_cache, integers(slots), name, scale, scale, True)
    assert torch.equal(k_cache, wanted[0]) and torch.equal(v_cache, wanted[1])


@pytest.mark.parametrize("recording", ["reshape_and_cache.auto", "reshape_and_cache.fp8"])
def test_reshape_and_cache_gives_the_backend_dense_caches_that_a_bridge_can_share(recording):
    op, arguments = recorded_call(recording)
    [(_, (_, _, *caches, _), _)] = backend_calls(op, arguments)
    for given, name in zip(caches, ("key_cache", "value_cache"), strict=True):
        assert given.is_contiguous() and given.data_ptr() == arguments[name].data_ptr()


def test_convert_fp8_there_and_back(ops):
    x, scale = 200 * normal(3, 5, 24), floats([[[0.7]]])
    codes, back = poison(3, 5, 24), torch.empty_like(x, dtype=torch.bfloat16)
    ops.convert_fp8(codes, x, 0.7, "fp8")
    ops.convert_fp8(back, codes.view(E4M3), 0.7, "fp8_e4m3")
    assert torch.equal(codes, codes_of(x, scale, E4M3))
    assert torch.equal(back, (codes.view(E4M3).float() * scale).bfloat16())


MAPPINGS = {
    "apart": [[0, 4], [1, 5], [0, 2]],
    "chained": [[0, 1], [1, 2], [2, 3]],
    "twice": [[0, 5], [1, 5], [3, 3], [4, 4]],
    "none": [],
}
PLACES = [
    "same",
    (TORCH_DEVICE, TORCH_DEVICE),
    *(pytest.param(pair, marks=pytest.mark.gpu) for pair in (("cpu", "cuda"), ("cuda", "cpu"))),
]


@pytest.mark.parametrize("devices", PLACES, ids=str)
@pytest.mark.parametrize("mapping", MAPPINGS.values(), ids=MAPPINGS)
def test_swap_blocks_copies_padded_blocks_in_order(ops, mapping, devices):
    src = random_bytes(7, 48) if devices == "same" else random_bytes(7, 48).to(devices[0])
    dst = src if devices == "same" else poison(7, 48).to(devices[1])
    wanted = dst.cpu().clone()
    for a, b in mapping:
        wanted[1 + b] = (wanted if devices == "same" else src)[1 + a]
    views = (blocks.view(torch.float16)[1:, :20] for blocks in (src, dst))
    ops.swap_blocks(*views, 48, torch.tensor(mapping, dtype=torch.int64).view(-1, 2))
    wait()
    assert torch.equal(dst.cpu(), wanted)


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def test_swap_blocks_batch_copies_ranges_both_ways(ops):
    device, host = random_bytes(100), torch.arange(100, dtype=torch.uint8)
    wanted = device.cpu().clone(), host.clone()
    wanted[0][3:10], wanted[1][60:93] = host[20:27], device[50:83]
    sources = torch.tensor([host.data_ptr() + 20, 0, device.data_ptr() + 50])
    destinations = torch.tensor([device.data_ptr() + 3, 0, host.data_ptr() + 60])
    ops.swap_blocks_batch(sources, destinations, torch.tensor([7, 0, 33]))
    wait()
    assert torch.equal(device.cpu(), wanted[0]) and torch.equal(host, wanted[1])


def test_swap_blocks_batch_queues_on_the_current_stream_and_reports_a_failure():
    assert copies._cuda_memcpy_async().argtypes[0] is ctypes.c_void_p
    memcpy = mock.Mock(side_effect=[0, 1])
    with (
        mock.patch.object(copies, "_cuda_memcpy_async", lambda: memcpy),
        mock.patch.multiple(torch.cuda, is_initialized=lambda: True, current_stream=lambda: mock.Mock(cuda_stream=9)),
        pytest.raises(RuntimeError, match="6 bytes from 0x8 to 0x10 gave CUDA error 1"),
    ):
        VllmOps(torch_kernels).swap_blocks_batch(*torch.tensor([[2**40, 8], [2**41, 16], [5, 6]]))
    assert memcpy.call_args_list[0] == mock.call(2**41, 2**40, 5, 4, 9)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (([8], [16], [1, 1]), r"sizes must have shape \[1\]"),
        (([8], [16], [-1]), "sizes must not be negative"),
        (([0], [16], [1]), "null"),
    ],
)
def test_swap_blocks_batch_refuses_what_it_can_see_is_wrong(vectors, message):
    with pytest.raises(ValueError, match=message):
        VllmOps(torch_kernels).swap_blocks_batch(*map(torch.tensor, vectors))


def test_torch_moves_only_the_named_pages_between_devices():
    """A second device is at hand only with a GPU, so the transfer is called directly."""
    source, destination = random_bytes(9, 5), poison(8, 5).cpu()
    wanted = destination.clone()
    wanted[2:7] = source[1:6]
    runs = torch.tensor([[1, 3, 8, -1], [2, 4, 0, 0], [2, 3, 2, 1]])
    (torch_kernels.copy_pages if source.is_cuda else torch_kernels.cache.copies._transfer)(source, destination, *runs)
    wait()
    assert torch.equal(destination, wanted)


JAX_TRANSFER = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from gemel import pallas_kernels

device, host, pages = jax.devices()[0], jax.devices("cpu")[1], np.arange(48, dtype=np.float32).reshape(6, 8)
cache, swap = jax.device_put(pages, device), jax.device_put(np.zeros((4, 8), np.float32), host)
swap = pallas_kernels.copy_pages(cache, swap, np.array([4, 1, 5]), np.array([0, 3, 2]), np.array([2, 1, 2]))
assert swap.devices() == {host} and np.array_equal(swap, [pages[4], pages[5], 0 * pages[0], pages[1]])
back = pallas_kernels.copy_pages(swap, cache, np.array([3]), np.array([0]))
assert back.devices() == {device} and cache.is_deleted() and np.array_equal(back, pages[[1, 1, 2, 3, 4, 5]])
"""


def test_jax_moves_pages_between_devices():
    subprocess.run([sys.executable, "-c", JAX_TRANSFER], check=True)


ONES, FLASH, FIRST = torch.ones(2), "reshape_and_cache_flash", "reshape_and_cache"
BAD_CALLS = [
    (f"{FLASH}.nhd", {"kv_cache_dtype": "int3"}, "kv_cache_dtype must be one of"),
    (f"{FLASH}.nhd", {"kv_cache_dtype": "fp8"}, "key_cache must be uint8 or"),
    (f"{FLASH}.nhd", {"slot_mapping": torch.arange(8)}, "slot_mapping must have at most the 7 tokens"),
    (f"{FLASH}.nhd", {"v_scale": ONES}, "v_scale must have shape [1]"),
    (f"{FLASH}.hnd", {"k_scale": ONES, "v_scale": ONES}, "k_scale must have 1 or 3 elements"),
    (f"{FLASH}.fp8", {"kv_cache_dtype": "auto"}, "key_cache must be bfloat16"),
    (f"{FLASH}.fp8", {"kv_cache_dtype": "nvfp4"}, "9 bytes for each 16 values"),
    (f"{FIRST}.fp8", {"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype must be one of"),
    (f"{FIRST}.auto", {"interleaved_v": True, "value_cache": torch.ones(3, 2, 80, 4).half()}, "a multiple of 8"),
    ("convert_fp8.encode", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be one of fp8, fp8_e4m3"),
    ("convert_fp8.encode", {"kv_cache_dtype": "auto"}, "kv_cache_dtype must be one of fp8, fp8_e4m3"),
    ("convert_fp8.decode", {"dst_cache": ONES}, "dst_cache must have shape [3, 2, 4, 16]"),
    ("swap_blocks.on_device", {"block_mapping": torch.tensor([[0, 1], [5, 0]])}, "the 5 blocks of src, got 5"),
    ("swap_blocks.on_device", {"block_mapping": torch.tensor([[0, 1]], device="meta")}, "must be on the CPU"),
]


@pytest.mark.parametrize(("recording", "changes", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_a_bad_call_is_refused_before_anything_is_written(ops, recording, changes, message):
    expect_refusal(ops, recording, changes, message)
