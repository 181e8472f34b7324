"""Run a torch backend on JAX arrays, eagerly or inside `jax.jit`, on XLA's own buffers and stream."""

import contextlib
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.buffer_callback import Buffer, ExecutionContext, buffer_callback

from ..contracts import Ops
from ..contracts.checks import no_gradient
from .sharing import torch_device, torch_view
from .signatures import Op, Signature, as_returned, bridge_each


def for_jax(backend: Ops) -> Ops:
    """Make a torch backend's ops callable with JAX arrays.

    The ops are pure, like those of `pallas_kernels`: no argument changes, and what the op overwrites comes back as a
    result. Inside a `jax.jit` that donates such an argument, it is updated in place.
    """
    return bridge_each(backend, _bridge)


def _bridge(signature: Signature, op: Op) -> Op:
    launch = jax.jit(functools.partial(_launch, signature, op), static_argnames=tuple(signature.options))

    def bridged(*args: Any, **kwargs: Any) -> Any:
        results = signature.contract(*args, **kwargs)
        arrays, options = signature.bind(args, kwargs)
        outputs = launch({name: _as_operand(name, array) for name, array in arrays.items()}, **options)
        return as_returned(results, outputs)

    return bridged


def _as_operand(name: str, array: object) -> jax.Array | np.ndarray:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(array).__name__}")
    if isinstance(array, np.ndarray) and array.dtype == np.int64:  # jit would wrap a wild index into range
        return array.clip(np.iinfo(np.int32).min, np.iinfo(np.int32).max).astype(np.int32)
    return array


def _launch(signature: Signature, op: Op, arrays: dict[str, jax.Array], **options: Any) -> list[jax.Array]:
    if "out" in signature.arrays and "out" not in arrays:
        # Torch then writes straight into XLA's memory. Zeros are what an op returns in the rows that it skips.
        first, *_ = signature.call(signature.contract, arrays, options)
        arrays = {**arrays, "out": jnp.zeros(first.shape, first.dtype)}
    results = signature.call(signature.contract, arrays, options)
    names = list(arrays)

    def callback(context: ExecutionContext, outputs: list[Buffer], *inputs: Buffer) -> None:
        with _on_xla_stream(context, torch_device(outputs[0])):
            targets = [torch_view(buffer) for buffer in outputs]
            tensors = {name: torch_view(buffer) for name, buffer in zip(names, inputs, strict=True)}
            tensors |= {result.buffer: target for result, target in zip(results, targets, strict=True) if result.buffer}
            for result, target, value in zip(results, targets, signature.call(op, tensors, options), strict=True):
                if result.buffer is None:
                    target.copy_(value)

    # Not command-buffer compatible: an op may allocate scratch, and compiles on first use.
    call = buffer_callback(
        callback,
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        input_output_aliases={names.index(result.buffer): i for i, result in enumerate(results) if result.buffer},
        vmap_method="sequential",
    )

    def differentiate(*_: Any) -> NoReturn:
        raise no_gradient(signature.name)

    guarded = jax.custom_jvp(call)
    guarded.defjvp(differentiate)
    return guarded(*arrays.values())


def _on_xla_stream(context: ExecutionContext, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.ExternalStream(context.stream, device))
