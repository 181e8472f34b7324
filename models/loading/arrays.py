"""A caller's arrays, of whichever framework. None is imported here: an array's own is imported already."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import interop
from ...interop.contracts.checks import Array, dtype_name, expect
from ..runners.base import Device
from ..weights import NUMPY_DTYPES

# With safetensors' names for them.
FLOAT_NAMES = {"float64": "F64", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def expect_readable(name: str, array: Array) -> None:
    """Refuse all but an array of floats whose every value this process can read."""
    if not (isinstance(array, np.ndarray) or _is_torch(array) or _is_jax(array)):
        raise TypeError(f"{name} must be a JAX, torch or NumPy array, got {type(array).__name__}")
    expect(name, array, None, tuple(FLOAT_NAMES))
    if _is_torch(array):
        if hasattr(array, "full_tensor"):
            raise TypeError(f"{name} is a DTensor, but each rank needs all of it: pass its full_tensor()")
        if array.layout != sys.modules["torch"].strided or array.is_nested:
            raise TypeError(f"{name} must be a strided tensor, not a sparse or nested one")
        if array.is_meta or (array.numel() and not array.untyped_storage().nbytes()):
            raise ValueError(f"{name} holds no values: it is on the meta device, or its storage has been freed")
    elif _is_jax(array):
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{name} must be concrete, got a tracer: call this outside jax.jit")
        if array.is_deleted():
            raise ValueError(f"{name} has been deleted or donated")
        if not (array.is_fully_addressable or array.is_fully_replicated):
            raise ValueError(f"{name} is sharded over several processes, but each needs all of it: replicate it")


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under a trainer's `jax.set_mesh`, JAX would refuse to compute on one device alone."""
    return sys.modules["jax"].set_mesh(None) if "jax" in sys.modules else contextlib.nullcontext()


def plain(array: Array) -> Array:
    """Its values on one device, unseen by autograd. Only an array that is sharded or offloaded is copied."""
    if _is_torch(array):
        return array.detach()
    if _is_jax(array):
        jax, first = sys.modules["jax"], array.addressable_data(0)
        [device] = first.devices()
        place = jax.sharding.SingleDeviceSharding(device, memory_kind=device.default_memory().kind)
        return jax.device_put(first if array.is_fully_replicated else array, place)
    return np.asarray(array)


def share_on(device: Device, held: Array) -> Array:
    """One rank's own array, of what `Device.each_rank` joined."""
    if not _is_jax(held):
        return held
    return next(shard.data for shard in held.addressable_shards if shard.device == device.handle)  # type: ignore[attr-defined]


def on_host(array: Array) -> NDArray[Any]:
    """A `plain` array in NumPy. It may share the caller's memory."""
    if not _is_torch(array):
        return np.asarray(array)
    # As integers, because torch does not know NumPy's bfloat16. A copy, since it could never be resized again.
    bits = getattr(sys.modules["torch"], f"int{8 * array.itemsize}")
    return array.to("cpu", copy=True).view(bits).numpy().view(NUMPY_DTYPES.get(dtype_name(array), np.float64))


def are_equal(first: Array, second: Array) -> bool:
    """Whether two `plain` arrays of one shape hold the same numbers. Those on one device are compared there."""
    if _is_torch(first) and _is_torch(second) and first.device == second.device and first.is_set_to(second):
        return True
    if type(first) is not type(second) or (first.device, first.dtype) != (second.device, second.dtype):
        first, second = (on_host(array).astype(np.float32) for array in (first, second))
    return bool(((first == second) | ((first != first) & (second != second))).all())


def moved(array: Array, device: Device, like: Array, dtype: str) -> Array:
    """A `plain` array as `dtype`, on a rank's `device` and in the framework of `like`. It may share memory with it."""
    if isinstance(array, np.ndarray) or isinstance(like, np.ndarray) or not _can_go_directly(array, like):
        # Torch takes only writable arrays, and only strides that are not negative.
        return device.put(np.array(on_host(array), NUMPY_DTYPES[dtype], order="C"))
    if _is_torch(like):
        tensor = array if _is_torch(array) else interop.to_torch(array, copy=True)
        return tensor.to(like.device, getattr(sys.modules["torch"], dtype))
    # Sharing a tensor's memory would forbid its owner to resize it, as FSDP does.
    array = array if _is_jax(array) else interop.to_jax(array, copy=True)
    return sys.modules["jax"].device_put(array, like.device).astype(dtype)


def write(device: Device, held: Array, values: Array, corner: Sequence[int], view: Sequence[int]) -> Array:
    """Overwrite a block of `held.reshape(view)`, from `corner` on, with `values`. Use only what comes back."""
    if 0 in values.shape:
        return held
    if _is_jax(held):
        return _jax_writer()(held, values, tuple(corner), tuple(view))
    place = tuple(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True))
    if _is_torch(held):
        device.overwrite(held.view(view)[place], values)
    else:
        held.reshape(view, copy=False)[place] = values
    return held


@functools.cache
def _jax_writer() -> Callable[..., Array]:
    """The corner is data, so that all layers and experts share a few programs."""
    jax = sys.modules["jax"]

    def write_block(held: Array, values: Array, corner: tuple[int, ...], view: tuple[int, ...]) -> Array:
        return jax.lax.dynamic_update_slice(held.reshape(view), values.astype(held.dtype), corner).reshape(held.shape)

    return jax.jit(write_block, static_argnames="view", donate_argnames="held")


def _can_go_directly(array: Array, like: Array) -> bool:
    """Between frameworks, DLPack serves two GPUs or two CPUs. JAX has no float64 unless it is asked to."""
    if dtype_name(array) == "float64":
        return _is_torch(array) and _is_torch(like)
    return _is_torch(array) == _is_torch(like) or _platform(array) == _platform(like) in ("cpu", "gpu")


def _platform(array: Array) -> str:
    return array.device.type.replace("cuda", "gpu") if _is_torch(array) else array.device.platform


def _is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _is_jax(array: Array) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)
