"""`to_jax` and `to_torch`: each way in which bare DLPack gives a wrong value is handled, or refused by name."""

import copy
import gc
import io
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from gemel import torch_kernels
from gemel.interop import to_jax, to_torch
from gemel.interop.bridges.dlpack import DTYPES
from gemel.interop.preallocation import share_gpu_memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU_PAUSE = 50_000_000  # cycles, or about 30 ms


def counting(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float32, device=DEVICE).reshape(shape)


def shared(tensor, array):
    return tensor.data_ptr() == array.unsafe_buffer_pointer()


def run_python(code, **settings):
    environment = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name} | settings
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@jax.jit
def slowly(x):
    """`x`, after enough work that the caller runs ahead."""
    size = 4096 if DEVICE == "cuda" else 256
    square = jnp.full((size, size), 1 / size) + x.ravel()[0] * 0
    square = jax.lax.fori_loop(0, 20, lambda _, product: product @ square, square)
    return jnp.where(square[0, 0] > 0, x, -1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses_bit_for_bit_without_a_copy(dtype):
    every_byte = (torch.arange(256, device=DEVICE) % (2 if dtype == "bool" else 256)).to(torch.uint8)
    tensor = every_byte.view(getattr(torch, dtype))
    with jax.enable_x64(tensor.itemsize >= 8):
        array = to_jax(tensor, copy=False)
        back = to_torch(array)
    assert (array.dtype.name, back.dtype) == (dtype, tensor.dtype)
    assert shared(tensor, array) and shared(back, array)
    assert np.asarray(array).tobytes() == bytes(every_byte.tolist())


@pytest.mark.parametrize(("wide", "narrow"), [(torch.int64, "int32"), (torch.uint64, "uint32")])
def test_64_bit_integers_narrow_only_if_they_fit(wide, narrow):
    array = to_jax(torch.tensor([0, 2**31 - 1], dtype=wide, device=DEVICE))
    assert (array.dtype.name, array.tolist()) == (narrow, [0, 2**31 - 1])
    with pytest.raises(ValueError, match=f"would wrap in {narrow}"):
        to_jax(torch.tensor([1, 2**32 + 5], dtype=wide, device=DEVICE))
    with pytest.raises(ValueError, match="copy=False: JAX's 64-bit mode is off"):
        to_jax(torch.tensor([1], dtype=wide, device=DEVICE), copy=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_64_bit_floats_are_never_rounded(dtype):
    with pytest.raises(TypeError, match=r"would be rounded .* jax_enable_x64"):
        to_jax(torch.tensor([1e300], dtype=dtype, device=DEVICE))


def test_4_bit_dtypes_are_refused_and_cross_as_bytes():
    packed = torch.tensor([0x21], dtype=torch.uint8, device=DEVICE)
    for dtype in ("float4_e2m1fn_x2", "int4", "uint4"):
        with pytest.raises(TypeError, match=f"{dtype}.* uint8"):
            to_jax(packed.view(getattr(torch, dtype)))
    for dtype in ("float4_e2m1fn", "int4", "uint4"):
        with pytest.raises(TypeError, match=f"{dtype}.* uint8"):
            to_torch(jax.device_put(np.zeros(2, dtype)))
    assert jax.lax.bitcast_convert_type(to_jax(packed), jnp.uint4).tolist() == [[1, 2]]


NEEDS_A_COPY = {
    "column slice": (lambda: counting(2, 3)[:, :2], [[0, 1], [3, 4]], "strides"),
    "stepped": (lambda: counting(6)[::2], [0, 2, 4], "strides"),
    "expanded": (lambda: counting(2).expand(2, 2), [[0, 1], [0, 1]], "strides"),
    "misaligned": (lambda: counting(4)[1:], [1, 2, 3], "address"),
    "negative bit": (lambda: torch._neg_view(counting(2) + 1), [-1, -2], "negative"),
    "conjugate bit": (lambda: torch.tensor([1 + 2j], device=DEVICE).conj(), [1 - 2j], "conjugate"),
}


@pytest.mark.parametrize(("make", "values", "reason"), NEEDS_A_COPY.values(), ids=NEEDS_A_COPY)
def test_what_jax_cannot_share_is_copied_or_refused(make, values, reason):
    assert (to_jax(make()) * 1).tolist() == values
    with pytest.raises(ValueError, match=f"copy=False: .*{reason}"):
        to_jax(make(), copy=False)


def test_a_permuted_tensor_is_shared_and_keeps_its_strides():
    tensor = counting(2, 3, 4).permute(2, 0, 1)
    array = to_jax(tensor, copy=False)
    assert shared(tensor, array) and (array + 0).tolist() == tensor.tolist()
    assert to_torch(array).stride() == tensor.stride() and to_torch(array).tolist() == tensor.tolist()


def test_one_row_of_a_column_slice_is_shared():
    tensor = counting(1, 8)[:, :3]
    assert to_jax(tensor, copy=False).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("shape", [(), (0,), (4, 0)])
def test_scalars_and_empty_arrays_cross(shape):
    tensor = torch.full(shape, 7, dtype=torch.bfloat16, device=DEVICE)
    torch.testing.assert_close(to_torch(to_jax(tensor) + 1), tensor + 1)


def test_a_parameter_is_detached():
    weight = torch.nn.Parameter(torch.ones(4, device=DEVICE))
    with torch.no_grad():
        array = to_jax(weight, copy=False)
    assert array.tolist() == [1] * 4 and weight.requires_grad


def test_what_is_no_array_is_refused():
    with pytest.raises(TypeError, match=r"must be a torch.Tensor, got PyCapsule"):
        to_jax(torch.ones(1).__dlpack__())
    with pytest.raises(TypeError, match="sparse"):
        to_jax(torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="got meta"):
        to_jax(torch.ones(1, device="meta"))
    with pytest.raises(TypeError, match=r"must be a jax.Array, got ndarray"):
        to_torch(np.ones(1))
    with pytest.raises(TypeError, match=r"tracer.*for_jax"):
        jax.jit(to_torch)(jnp.ones(1))
    array = jnp.ones(1)
    array.delete()
    with pytest.raises(ValueError, match="deleted"):
        to_torch(array)


WRITES = {
    "method": lambda t: t.add_(1),
    "operator": lambda t: t.__iadd__(1),
    "assignment": lambda t: t.__setitem__(..., 2),
    "out": lambda t: torch.add(torch.ones_like(t), 1, out=t),
    "inplace": lambda t: torch.nn.functional.threshold(t, 5, 2, inplace=True),
    "list": lambda t: torch._foreach_add_([t], 1),
    "aten op": lambda t: torch.ops.aten.add_(t, 1),
    "view": lambda t: t.detach().T.unbind()[0].as_strided((8,), (1,)).fill_(2),
    "gemel op": lambda t: torch_kernels.add_rms_norm(torch.ones_like(t), t),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing_to_the_tensor_leaves_the_array_alone(write):
    array = jnp.ones((2, 4))
    tensor = to_torch(array)
    row = tensor[1]
    assert type(tensor * 2) is torch.Tensor and shared(tensor, array)
    write(tensor)
    assert (array + 0).tolist() == [[1] * 4] * 2
    assert tensor.tolist() == [[2] * 4] * 2 and row.tolist() == [2] * 4


def test_a_borrowed_tensor_works_as_any_other():
    array = jnp.ones(4)
    file = io.BytesIO()
    torch.save(to_torch(array), file)
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [1] * 4
    assert copy.deepcopy(to_torch(array)).add_(1).tolist() == [2] * 4
    assert f"{to_torch(array)[0]:.1f}" == "1.0"
    weight = torch.nn.Parameter(to_torch(array))
    assert weight.sum().requires_grad
    weight.data = weight.data.half()
    assert weight.detach().add_(1).tolist() == [2] * 4
    assert torch.compile(lambda t: t[1:] * 3, fullgraph=True, backend="aot_eager")(to_torch(array)).tolist() == [3] * 3
    with torch.inference_mode():
        assert to_torch(array)[1:].add_(1).tolist() == [2] * 3
    assert array.tolist() == [1] * 4


def test_a_compiled_function_does_not_write_to_the_array():
    array = jnp.ones(4)
    with pytest.raises(Exception, match="copy=True"):
        torch.compile(lambda t: t.add_(1), fullgraph=True, backend="aot_eager")(to_torch(array))
    assert (array + 0).tolist() == [1] * 4


def test_copy_true_really_copies():
    tensor = counting(16)
    pending = slowly(to_jax(tensor, copy=True))
    tensor.zero_()
    assert pending.tolist() == list(range(16))
    owned = to_torch(pending, copy=True)
    assert type(owned) is torch.Tensor and not shared(owned, pending) and owned.tolist() == list(range(16))


def test_a_pending_result_arrives_complete():
    assert to_torch(slowly(jnp.ones(1000))).sum() == 1000


def test_a_view_outlives_its_source():
    array, tensor, moved = to_jax(counting(4096)), to_torch(jnp.arange(4096.0)), to_torch(jnp.arange(4096.0))
    round_trip = to_jax(moved)
    moved.zero_()
    gc.collect()
    reuse = [(torch.zeros(4096, device=DEVICE), jnp.zeros(4096)) for _ in range(8)]
    assert reuse and array.tolist() == tensor.tolist() == round_trip.tolist() == list(range(4096))


def test_a_shared_cpu_tensor_cannot_be_resized_away():
    tensor = torch.arange(16.0)
    array = to_jax(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(2**20)
    assert array.tolist() == list(range(16))


def test_donating_a_copy_leaves_the_tensor_alone():
    tensor = counting(16)
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(to_jax(tensor, copy=True)).tolist() == list(range(1, 17))
    assert tensor.tolist() == list(range(16))


def test_donating_a_cpu_array_leaves_its_tensor_alone():
    array = jax.device_put(np.ones(16, np.float32), jax.devices("cpu")[0]) * 1
    tensor = to_torch(array)
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(array).tolist() == [2] * 16
    assert tensor.tolist() == [1] * 16


def test_importing_loads_no_framework_and_mixed_use_turns_preallocation_off():
    run_python("""
import os, sys, gemel.interop
assert not {"jax", "torch"} & set(sys.modules) and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
from gemel.interop import for_jax, for_torch, to_jax, to_torch
import jax._src.xla_bridge, torch
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
assert not jax._src.xla_bridge.backends_are_initialized() and not torch.cuda.is_initialized()
""")


def test_a_sharded_array_is_refused():
    code = """
import jax, numpy, pytest
from gemel.interop import to_torch
sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
with pytest.raises(ValueError, match="must be on one CPU or GPU, got 2"):
    to_torch(jax.device_put(numpy.ones(2), sharding))
"""
    run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def test_a_missing_framework_is_named():
    run_python("""
import sys, pytest
sys.modules["jax"] = sys.modules["torch"] = None
with pytest.raises(ModuleNotFoundError, match="to_jax needs both JAX and torch"):
    from gemel.interop import to_jax
""")


@pytest.mark.parametrize("chosen", [{"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {"XLA_CLIENT_MEM_FRACTION": ".3"}])
def test_the_users_memory_setting_stands(chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(chosen))
    share_gpu_memory()
    assert os.environ == chosen


@pytest.mark.gpu
def test_jax_leaves_the_gpus_memory_to_torch():
    run_python("""
from gemel.interop import to_torch
import jax, torch
assert to_torch(jax.numpy.ones(4)).is_cuda
assert jax.devices()[0].memory_stats()["pool_bytes"] < torch.cuda.mem_get_info()[1] // 10
""")


@pytest.mark.gpu
def test_a_pinned_tensor_stays_on_the_cpu():
    array = to_jax(torch.ones(16).pin_memory())
    assert array.device.platform == "cpu" and array.tolist() == [1] * 16


@pytest.mark.gpu
def test_each_side_waits_for_the_other_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 11):
            tensor = torch.zeros(4096, device="cuda")
            torch.cuda._sleep(GPU_PAUSE)
            assert to_jax(tensor.fill_(value)).sum() == 4096 * value
            assert to_torch(slowly(jnp.full(4096, value, jnp.float32))).sum() == 4096 * value


@pytest.mark.gpu
def test_memory_is_not_reused_under_a_queued_read():
    for value in range(1, 11):
        tensor = to_torch(jnp.full(4096, value, jnp.float32))
        torch.cuda._sleep(GPU_PAUSE)
        total = tensor.sum()
        del tensor
        reuse = [jnp.zeros(4096) for _ in range(8)]
        assert total == 4096 * value

        pending = slowly(to_jax(torch.full((4096,), float(value), device="cuda")))
        reuse += [torch.zeros(4096, device="cuda") for _ in range(8)]
        assert pending.sum() == 4096 * value


@pytest.mark.parametrize("packages", ["pallas_kernels, torch_kernels", "torch_kernels, pallas_kernels"])
def test_importing_both_kernel_packages_turns_preallocation_off(packages):
    run_python(f"from gemel import {packages}; import os; assert os.getenv('XLA_PYTHON_CLIENT_PREALLOCATE') == 'false'")
